"""LLaVA-1.5 gets the prompt and the picture of its authors' evaluation, and masks follow the picture."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from bodhi_exp.attacks.inversion import Inversion
from bodhi_exp.attacks.pixels.scorer import Scorer
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.geometry import from_square, mask_to_square, render, to_square
from bodhi_exp.core.tensorfile import to_bytes
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.pruning.annotated import Annotated
from bodhi_exp.pruning.base import View
from bodhi_exp.pruning.pruner import prune
from bodhi_exp.training.adapters import Lora
from bodhi_exp.vlm.adapters import WEIGHTS, Adapter, adapted, attach
from bodhi_exp.vlm.llava import Llava
from tests.vlm.tiny import noise_image, tiny_folder, tiny_vlm

MEAN = 122, 116, 104


def test_the_prompt_is_vicuna_v1_in_python_and_on_the_command_line(tmp_path_factory):
    vlm = Llava(name=tiny_folder(tmp_path_factory, "llava"))
    assert vlm.prompt_text("Why?") == (
        "A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, "
        "detailed, and polite answers to the user's questions. USER: <image>\nWhy?\n"
        "Answer the question using a single word or phrase. ASSISTANT:"
    )
    assert (
        vlm.input_settings.items()
        <= yaml.safe_load((Path(__file__).parents[2] / "conf/vlm/llava.yaml").read_text()).items()
    )


@pytest.mark.parametrize("size", [(91, 40), (33, 72), (50, 50)])
def test_the_pixels_are_the_stock_processors_of_the_padded_square(tmp_path_factory, size):
    vlm, image, side = tiny_vlm(tmp_path_factory), noise_image(0, size), max(size)
    square = np.full((side, side, 3), MEAN, dtype=np.uint8)
    left, top = ((side - length) // 2 for length in size)
    square[top : top + size[1], left : left + size[0]] = image
    expected = vlm.processor.image_processor(Image.fromarray(square), return_tensors="pt").pixel_values
    torch.testing.assert_close(vlm.pixels(image), expected, atol=0.04, rtol=0)  # two levels, by the resizer


@given(st.integers(1, 40), st.integers(1, 40))
def test_a_mask_is_padded_as_its_picture_is(width, height):
    mask = np.random.default_rng(width).random((height, width)) < 0.5
    white = np.asarray(to_square(Image.fromarray(mask).convert("RGB"), MEAN))[..., 0] == 255
    assert np.array_equal(mask_to_square(mask), white)


@pytest.mark.parametrize("size", [(200, 100), (60, 180)])
def test_the_picture_is_recovered_from_its_square(size):
    image = Image.radial_gradient("L").crop((0, 0, *size)).convert("RGB")
    recovered = from_square(render(to_square(image, MEAN), (64, 64)), size)
    assert (recovered - render(image, (64, 64)))[:, 4:-4, 4:-4].abs().max() < 4


@pytest.mark.parametrize("stage", ["after", "before"])
@pytest.mark.parametrize(("aspect", "rows"), [("pad", [2]), ("stretch", [0, 1])])
def test_the_tokens_that_are_dropped_are_those_that_show_the_annotation(
    tmp_path_factory, aspect, rows, stage
):
    vlm, image = tiny_vlm(tmp_path_factory, aspect=aspect), noise_image(0, (128, 64))
    mask = np.zeros((64, 128), dtype=bool)
    mask[4:12, 4:12] = True
    other = np.array(image)
    other[mask] = 0
    moved = (vlm.pixels(image) != vlm.pixels(Image.fromarray(other))).any(dim=1)[0]
    shows = moved.view(8, 8, 8, 8).any(dim=3).any(dim=1)
    view = View(Picture("0" * 32, lambda: image, lambda _: mask), "Why?", vlm, Cache())
    pruned = prune(Annotated(min_tokens=1, stage=stage), view)
    assert (~pruned.mask).view(8, 8).equal(shows) and shows.nonzero()[:, 0].tolist() == rows
    assert view.picture.origin == "0" * 32


def test_cached_tokens_follow_the_geometry(tmp_path_factory):
    cache, picture = Cache(), Picture.of(image := noise_image(0, (90, 40)))
    for aspect in ("pad", "stretch"):
        vlm = tiny_vlm(tmp_path_factory, aspect=aspect)
        assert vlm.encoded(picture, cache).tokens.equal(vlm.encode(image).tokens)
        assert vlm.filler(cache, 1).fill([View(picture, "", vlm, cache).picture]) == 0


def test_an_adapter_is_used_only_with_the_input_that_it_was_trained_on(tmp_path_factory, tmp_path):
    vlm, stretching = (tiny_vlm(tmp_path_factory, aspect=aspect) for aspect in ("pad", "stretch"))
    config = Lora(rank=2).config(vlm.name)
    weights = {name: p.detach() for name, p in attach(vlm.unloaded().model, config)[1].items()}
    Adapter(config, weights, made_with=vlm.input_settings).save(tmp_path)
    Adapter.load(tmp_path).check(vlm)
    with (
        pytest.raises(InputError, match=r"set vlm\.aspect='pad'"),
        adapted(stretching, Adapter.load(tmp_path)),
    ):
        pass
    (tmp_path / WEIGHTS).write_bytes(to_bytes(weights, {"format": "pt"}))  # with no record
    Adapter.load(tmp_path).check(stretching)
    with pytest.raises(InputError, match=r"set vlm\.system_prompt='' vlm\.aspect='stretch'"):
        Adapter.load(tmp_path).check(Llava(name=vlm.name))


def test_a_reconstruction_is_trained_on_the_square_and_scored_on_the_picture(tmp_path_factory):
    questions = []
    for number in range(8):
        smooth = noise_image(number, (4, 2)).resize((128, 64), Image.Resampling.BICUBIC)
        smooth.save(file := io.BytesIO(), "PNG")
        questions.append(Question(str(number), Photo(str(number), file.getvalue()), "Why?", ("no",)))
    scenario, attack = Scenario(VlmPipeline(tiny_vlm(tmp_path_factory)), questions), Inversion(side=64)
    scorer = Scorer(attack, scenario)
    for fold in attack.folds(scenario):
        assert (255 * torch.stack([*fold.images])[:, :, 0, 0]).round().unique(dim=0).tolist() == [list(MEAN)]
        scorer.add_fold(fold, attack.pixels(fold.victims, MEAN), scenario.intercept(fold.victims))
    assert scorer.psnr("psnr").estimate.value > 35
