"""Running an ONNX graph, whole or in two parts. It runs on the CPU."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bodhi_exp.backbones.cut import MOST_CHOICES, Cut, UnknownLayerError, differ, outermost, place_of, sums_of
from bodhi_exp.core.errors import InputError, some
from bodhi_exp.core.extras import onnx_runtime

Feed = dict[str, NDArray[Any]]

_LINEAR = {"Gemm", "MatMul", "QGemm", "QLinearMatMul", "MatMulInteger"}
_NOT_LINEAR = {"Conv", "QLinearConv", "BatchNormalization", "LayerNormalization"}
_SHAPE_ONLY = {"Shape", "Size"}


def cause_of(error: Exception) -> str:
    """Return a library's message in one short line."""
    return " ".join(str(error).split())[:240].rstrip(".")


class Graph:
    """An ONNX model in a session of ONNX Runtime. `name` is its file's, for messages."""

    def __init__(self, model: Any, name: str) -> None:
        onnxruntime = onnx_runtime(name)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        # The attackers need the cores.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.model, self.name = model, name
        try:
            self.session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # its errors share no base
            raise InputError(f"ONNX Runtime cannot load {name}: {cause_of(error)}.") from None

    def first_of(self, feed: Feed) -> dict[str, Tensor]:
        """Return each output for the first picture of a batch, as a batch of one."""
        try:
            outputs = self.session.run(None, feed)
        except Exception as error:
            shape = next(iter(feed.values())).shape
            raise InputError(f"{self.name} fails on an input of shape {shape}: {cause_of(error)}.") from None
        batch, names = len(next(iter(feed.values()))), [one.name for one in self.session.get_outputs()]
        return {
            name: torch.tensor(values[:1] if values.shape[:1] == (batch,) else values)
            for name, values in zip(names, outputs, strict=True)
            if isinstance(values, np.ndarray)
        }


def _downstream(graph: Any, start: str, without: str = "") -> set[str]:
    """Return the tensors whose values follow from this one's, by any way but through `without`."""
    found = {start}
    for node in graph.node:
        if node.op_type not in _SHAPE_ONLY and not found.isdisjoint(node.input):
            found.update(set(node.output) - {without})
    return found


def _narrows(graph: Any, picture: str) -> list[str]:
    """Return the tensors that alone carry the picture to the rest of the graph."""
    carrying = _downstream(graph, picture)
    last_use = {
        name: place
        for place, node in enumerate(graph.node)
        if node.op_type not in _SHAPE_ONLY
        for name in node.input
    }
    alive, found = {picture}, list[str]()
    for place, node in enumerate(graph.node):
        alive = {
            name for name in (*alive, *node.output) if name in carrying and last_use.get(name, -1) > place
        }
        if len(alive) == 1:
            found += alive.intersection(node.output)
    return found


def _scopes(node: Any) -> list[str]:
    """Return the PyTorch submodules that a node was exported from, such as "layer2" and "layer2.0".

    The newer exporter lists them in the node's metadata, and the older names the node "/layer2/layer2.0/Conv".
    """
    for one in node.metadata_props:
        if one.key == "pkg.torch.onnx.name_scopes":
            return re.findall(r"'([^']*)'", one.value)[1:-1]  # between the whole model and the node
    paths = [""]
    for part in node.name.split("/")[1:-1] if node.name.startswith("/") else ():
        paths.append(f"{paths[-1]}.{part.rpartition('.')[2]}")
    return [path[1:] for path in paths[1:]]


@dataclass(frozen=True)
class GraphCut(Cut):
    """A graph that is divided at a tensor.

    Args:
        feed: From a picture to the graph's input.
        layer: The name of a tensor, of a node, or of the PyTorch submodule that some nodes were exported from.
    """

    whole: Graph
    feed: Callable[[Tensor], Feed]
    layer: str

    @cached_property
    def _submodules(self) -> dict[str, str]:
        """Each submodule's last tensor that follows from the picture, by the submodule's path."""
        graph = self.whole.model.graph
        carrying = _downstream(graph, self.whole.session.get_inputs()[0].name)
        return {
            path: node.output[0]
            for node in graph.node
            if node.output[0] in carrying
            for path in _scopes(node)
        }

    @cached_property
    def _place(self) -> tuple[int, str]:
        """The node that gives the layer's output, and that tensor's name."""
        nodes = self.whole.model.graph.node
        places = {name: place for place, node in enumerate(nodes) for name in node.output}
        name = {node.name: node.output[0] for node in nodes}.get(self.layer, self.layer)
        if name not in places and (index := place_of(name, list(self._submodules))) is not None:
            name = list(self._submodules.values())[index]
        if name not in places:
            raise UnknownLayerError(
                f"layer={self.layer} is not in {self.whole.name}: choose from {some(self.choices(), MOST_CHOICES)}."
            )
        return places[name], name

    @cached_property
    def _front(self) -> Graph:
        (place, name), model = self._place, copy.deepcopy(self.whole.model)
        del model.graph.node[place + 1 :], model.graph.output[:]
        model.graph.output.add().name = name
        return Graph(model, self.whole.name)

    @cached_property
    def _outputs(self) -> list[str]:
        """What the server computes. If the layer is one of several outputs, it is taken to be sent alone."""
        graph, name = self.whole.model.graph, self._place[1]
        outputs = [one.name for one in graph.output]
        if name not in outputs:
            return outputs
        later = _downstream(graph, name) - {name}
        return [one for one in outputs if one in later] or [name]

    @cached_property
    def _back(self) -> Graph:
        """The whole graph, with the layer's output as a second input. The first still gives any shapes."""
        import onnx

        (place, name), model = self._place, copy.deepcopy(self.whole.model)
        outputs = model.graph.node[place].output
        outputs[list(outputs).index(name)] = f"{name} unused"
        kind = self._front.session.get_outputs()[0].type.removeprefix("tensor(").removesuffix(")")
        number = onnx.TensorProto.DataType.Value(kind.upper())
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, number, None))
        return Graph(model, self.whole.name)

    def front(self, pixels: Tensor) -> Tensor:
        return self._front.first_of(self.feed(pixels))[self._place[1]]

    def back(self, pixels: Tensor, features: Tensor) -> Mapping[str, Tensor] | Tensor:
        feed = self.feed(pixels)
        values = features.cpu().numpy().repeat(len(next(iter(feed.values()))), axis=0)
        found = self._back.first_of(feed | {self._place[1]: values})
        outputs = {name: one for name, one in found.items() if name in self._outputs}
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    def is_bypassed(self, pictures: Sequence[Tensor], features: Tensor) -> bool:
        around = _downstream(self.whole.model.graph, self.whole.session.get_inputs()[0].name, self._place[1])
        # A branch or a loop may read a tensor that is not among its inputs, so the pictures are tried too.
        return not around.isdisjoint(self._outputs) or differ(
            *(sums_of(self.back(one, features)) for one in pictures)
        )

    def has_linear_head(self, pixels: Tensor) -> bool:
        if self._outputs == ["logits"]:
            return True
        kinds = [
            node.op_type for node in self.whole.model.graph.node if node.op_type in _LINEAR | _NOT_LINEAR
        ]
        return bool(kinds) and kinds[-1] in _LINEAR

    def choices(self) -> list[str]:
        tensors = _narrows(self.whole.model.graph, self.whole.session.get_inputs()[0].name)
        return outermost([path for path, name in self._submodules.items() if name in tensors]) or tensors
