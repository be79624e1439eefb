"""A small residual classifier, as a PyTorch module and as an ONNX file with the same weights."""

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Conv2d(12, 12, 3, padding=1)

    def forward(self, maps):
        return (maps + self.inner(maps)).relu_()


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.block, self.head = nn.Conv2d(3, 12, 4, 4), Block(), nn.Linear(12, 5, bias=False)
        self.stem.bias.data = -0.45 * self.stem.weight.data.sum(dim=(1, 2, 3))  # so that the classes vary
        self.block.inner.bias.data.zero_()
        self.head.weight.data -= self.head.weight.data.mean(dim=1, keepdim=True)

    def forward(self, pixels):
        return self.head(self.block(self.stem(pixels)).mean(dim=(2, 3)))


def export(path, shape=("n", 3, 32, 32), outputs=("logits",), kind=TensorProto.FLOAT, **saving):
    """Write the classifier. A last axis of 3 puts the channels last, and bytes are divided by 255."""
    node = helper.make_node
    order = [0, 3, 1, 2] if shape[-1] == 3 else list(range(len(shape)))
    weights = {name: value.numpy() for name, value in Classifier().state_dict().items()}
    weights["most"] = np.float32(255 if kind == TensorProto.UINT8 else 1)
    nodes = [
        node("Cast", ["image"], ["floats"], to=TensorProto.FLOAT),
        node("Div", ["floats", "most"], ["scaled"]),
        node("Transpose", ["scaled"], ["pixels"], perm=order),
        node("Conv", ["pixels", "stem.weight", "stem.bias"], ["early"], "/stem/Conv", strides=[4, 4]),
        node(
            "Conv",
            ["early", "block.inner.weight", "block.inner.bias"],
            ["change"],
            "/block/inner/Conv",
            pads=[1] * 4,
        ),
        node("Add", ["early", "change"], ["sum"], "/block/Add"),
        node("Relu", ["sum"], ["late"], "/block/Relu"),
        node("ReduceMean", ["late"], ["pooled"], axes=[2, 3], keepdims=0),
        node("Gemm", ["pooled", "head.weight"], ["logits"], transB=1),
    ]
    graph = helper.make_graph(
        nodes,
        "classifier",
        [helper.make_tensor_value_info("image", kind, shape)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()],
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path, **saving
    )
    return path
