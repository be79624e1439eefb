"""Whole models that are cut at a layer, ONNX files, and frames that are not square."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto
from torch import nn

from bodhi_exp.backbones.encoder import BackboneLayer
from bodhi_exp.backbones.onnx_file import Onnx
from bodhi_exp.backbones.plain import PlainBackbone
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.geometry import render
from bodhi_exp.core.rows import from_rows, to_rows
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.sample import Sample
from tests.backbones.graphs import Classifier, export
from tests.backbones.test_contract import make

CPU, PHOTO = torch.device("cpu"), Sample().listing()[0]


def layer_of(model, layer=None, size=None):
    return BackboneLayer(PlainBackbone(model, size, "cpu"), layer, CPU)


def sent(encoder):
    return encoder.encoded(Picture.of(PHOTO), Cache())


@torch.no_grad()
def assert_halves_give_the_models_own_outputs(encoder, frame):
    model, pixels, image = Classifier(), render(PHOTO.load(), frame)[None] / 255, sent(encoder)
    assert image.grid == (frame[0] // 4, frame[1] // 4)
    torch.testing.assert_close(
        image.tokens, model.block(model.stem(pixels))[0].flatten(1).T, atol=1e-5, rtol=0
    )
    torch.testing.assert_close(encoder.server().run(image.tokens), model(pixels), atol=1e-5, rtol=0)
    assert encoder.server().has_linear_head


@pytest.mark.parametrize(
    "wrap", [lambda m: m, lambda m: nn.Sequential(nn.Identity(), m), lambda m: lambda x: m(x)]
)
def test_a_module_is_cut_however_it_is_wrapped_and_is_left_as_it_was(wrap):
    model, late = Classifier(), []
    encoder = layer_of(wrap(model), "block", (24, 40))
    with model.head.register_forward_hook(lambda *_: late.append(1)):
        sent(encoder)
    assert not late and encoder.title == "Classifier, cut at block, at 40 x 24 pixels"
    assert_halves_give_the_models_own_outputs(encoder, (24, 40))
    assert model.training and not any(part._forward_hooks for part in model.modules())


@pytest.mark.parametrize(
    ("shape", "kind", "size", "layer"),
    [
        (("n", 3, 24, 40), TensorProto.FLOAT, None, "late"),
        ((1, 3, 24, 40), TensorProto.FLOAT, (24, 40), "block"),
        ((4, 3, "h", "w"), TensorProto.FLOAT, (24, 40), "/block/Relu"),
        ((2, 24, 40, 3), TensorProto.UINT8, None, "late"),
    ],
)
def test_an_onnx_file_gives_what_its_module_does(tmp_path, shape, kind, size, layer):
    file = export(tmp_path / "camera.onnx", shape, kind=kind, save_as_external_data=True, size_threshold=100)
    encoder = layer_of(Onnx(file), layer, size)
    assert_halves_give_the_models_own_outputs(encoder, (24, 40))
    assert encoder.title == f"camera.onnx, cut at {layer}, at 40 x 24 pixels"
    assert sent(layer_of(Onnx(file), None, size)).tokens.shape == (1, 5)


@torch.no_grad()
def test_an_onnx_file_may_expect_normalised_pixels_and_counts_by_its_weights(tmp_path):
    file, pixels = export(tmp_path / "a.onnx"), torch.rand(2, 3, 32, 32)
    mean, std = torch.tensor([0.1, 0.2, 0.3]), torch.tensor([0.5, 1, 2])
    expected = Classifier()((pixels - mean[:, None, None]) / std[:, None, None])
    torch.testing.assert_close(Onnx(file, mean=mean.tolist(), std=std.tolist())(pixels), expected)
    others = (
        Onnx(export(tmp_path / "moved.onnx")),
        Onnx(export(tmp_path / "b.onnx", outputs=["late"])),
        Onnx(file, std=[2]),
    )
    own = PlainBackbone(Onnx(file)).fingerprint()
    assert [PlainBackbone(one).fingerprint() == own for one in others] == [True, False, False]


def test_one_of_several_outputs_is_chosen_by_its_name(tmp_path):
    file = Onnx(export(tmp_path / "two.onnx", outputs=["late", "logits"]))
    with pytest.raises(InputError, match=r"late of shape \(1, 12, 8, 8\), logits of shape \(1, 5\): name"):
        sent(layer_of(file))
    assert_halves_give_the_models_own_outputs(layer_of(file, "late"), (32, 32))


@pytest.mark.parametrize(
    ("shape", "layer", "size", "said"),
    [
        (None, "layer9", 32, "layer=layer9 is not known: choose from stem, block, block.inner, head"),
        (None, "inner", 32, "a skip connection goes past it"),
        (None, None, 2, r"fails on an input of shape \(1, 3, 2, 2\).*give size="),
        (None, None, (2, 3, 4), "size=.* a height and a width"),
        (
            ("n", 3, 32, 32),
            "layer9",
            None,
            r"not in m.onnx: choose from stem, block\.",
        ),
        (("n", 3, 32, 32), "change", None, "a skip connection goes past it"),
        (("n", 3, 32, 32), None, 64, r"takes pictures of size=\(32, 32\), and not \(64, 64\)"),
        (("n", 4, "h", "w"), None, None, "cannot load|export it with one input"),
        (("n", 3, "h", "w"), None, 2, r"m.onnx fails on an input of shape \(1, 3, 2, 2\)"),
    ],
)
def test_a_wrong_layer_or_shape_gets_a_short_error_with_the_choices(tmp_path, shape, layer, size, said):
    model = Onnx(export(tmp_path / "m.onnx", shape)) if shape else Classifier()
    with pytest.raises(InputError, match=said) as error:
        sent(layer_of(model, layer, size))
    assert len(str(error.value)) < 400


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n", None])
def test_a_file_that_is_no_model_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(InputError, match=r"m\.onnx"):
        sent(layer_of(Onnx(tmp_path / "m.onnx")))


def test_a_layer_that_runs_twice_or_never_is_refused():
    model = nn.Sequential(shared := nn.Conv2d(3, 3, 1), shared)
    with pytest.raises(InputError, match="twice"):
        layer_of(model, "0", 8)
    model = Classifier()
    with pytest.raises(InputError, match="never runs layer=head"):
        layer_of(lambda pixels: model.stem(pixels), "head", 8)


@given(st.sampled_from([(180, 320), (320, 180), (96, 128), (256, 448)]), st.sampled_from([8, 16]), st.data())
def test_every_layout_of_a_frame_that_is_not_square_keeps_its_grid(frame, patch, data):
    grid = frame[0] // patch, frame[1] // patch
    layouts = {
        "first": lambda maps: maps,
        "last": lambda maps: maps.permute(1, 2, 0),
        "sequence": lambda maps: torch.cat([maps[:, 0, :1], maps.flatten(1)], dim=1).T,
    }
    layout = data.draw(st.sampled_from(list(layouts)))
    maps = torch.rand(
        grid[0] if layout == "first" else 384, *grid
    )  # as many channels as rows must not mislead
    output = layouts[layout](maps)
    rows, found = to_rows(output, frame=frame)
    assert found == grid and rows[-grid[0] * grid[1] :].equal(maps.flatten(1).T)
    assert from_rows(rows, grid, output.ndim + 1, tuple(output.shape))[0].equal(output)


@pytest.mark.parametrize(
    ("kind", "layer"), [("resnet", "layer2"), ("swin", "stage2"), ("siglip", "block1"), ("detr", None)]
)
@torch.no_grad()
def test_the_rest_of_a_built_in_backbone_gives_its_own_answer(model_folder, kind, layer):
    backbone = make(kind, model_folder)
    encoder, pixels = BackboneLayer(backbone, layer, CPU), backbone.prepare([PHOTO.load()])
    if kind in ("resnet", "swin"):
        expected = backbone.network.module(pixels)
    else:
        expected = backbone.encode([PHOTO.load()])[0].layers[-1].values.mean(dim=0)
    found = encoder.server().run(sent(encoder).tokens)
    torch.testing.assert_close(found.flatten(), expected.flatten(), atol=1e-4, rtol=1e-4)


def test_a_skip_connection_is_found_though_the_answer_is_always_empty():
    model = Classifier()

    def detector(pixels):
        scores = model(pixels)
        return scores[scores > 1e9]

    assert layer_of(detector, "block", 8).server()
    with pytest.raises(InputError, match="skip connection"):
        layer_of(detector, "inner", 8)


def test_middle_and_output_are_first_the_models_own_names():
    model = nn.Sequential()
    model.middle, model.output, model.last = nn.Conv2d(3, 4, 4, 4), nn.Conv2d(4, 6, 1), nn.Conv2d(6, 2, 1)
    assert [sent(layer_of(model, name, 8)).tokens.shape[1] for name in ("middle", "output", None)] == [
        4,
        6,
        2,
    ]
    assert sent(layer_of(Classifier(), "output", 8)).tokens.shape == (1, 5)
    with pytest.raises(InputError, match="layer=middle is not known"):
        layer_of(Classifier(), "middle", 8)
