import io
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.backbones.detr import Detr
from bodhi_exp.client.codecs import Codec, Pca
from bodhi_exp.client.evaluator import Evaluator
from bodhi_exp.client.pipeline import Request
from bodhi_exp.client.stages import Stages
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import InputError
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.plants import SECRET
from bodhi_exp.data.regions import Annotation, Region
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.mechanisms.noise import Noise, NoNoise
from bodhi_exp.pruning.baselines import Random
from bodhi_exp.pruning.peers import DivPrune
from bodhi_exp.redaction.annotations import Annotations
from bodhi_exp.redaction.base import Redaction, Several, painted
from bodhi_exp.redaction.detector import Detector
from bodhi_exp.redaction.downscale import Downscale
from bodhi_exp.redaction.shares import redaction_shares
from tests.training.small import questions
from tests.vlm.tiny import noise_image, tiny_vlm


@dataclass(frozen=True, kw_only=True)
class Given(Redaction):
    found: tuple = ()

    def find(self, picture, cache):
        return torch.tensor(self.found)


def photo_of(pixels, *boxes):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    regions = [Region("person", box) for box in boxes]
    return Photo("a.png", file.getvalue(), Annotation(*pixels.shape[1::-1], ["person"], regions))


@pytest.mark.parametrize(("policy", "cut"), [(Random(), 0), (DivPrune(), 0), (Random(), 2)])
@pytest.mark.parametrize("noise", [None, Noise(family="gaussian", scale=1.0)])
@torch.no_grad()
def test_given_the_regions_the_message_does_not_depend_on_their_pixels(vlm, policy, cut, noise):
    first, box = np.array(noise_image(0, (101, 75))), (13, 21, 40, 30)
    second = first.copy()
    second[21:51, 13:53] = np.array(noise_image(1, (40, 30)))

    def sent(redaction):
        stages = Stages(noise or NoNoise(), Codec(bits=3), "cut" if cut else "tokens")
        pipeline = VlmPipeline(vlm, policy, stages, cut=cut, redaction=redaction)
        asked = [Question("q", photo_of(pixels, box), "Who?", ("a",)) for pixels in (first, second)]
        parts = [pipeline.send([Request.of(question)]).message.parts for question in asked]
        return [{name: values.tolist() for name, values in one.items()} for one in parts]

    (one, other), (bare, other_bare) = sent(Annotations(margin=0)), sent(None)
    assert one == other and bare != other_bare


@given(st.lists(st.integers(0, 40), min_size=4, max_size=4), st.integers(1, 9), st.integers(1, 9))
def test_a_box_marks_exactly_the_places_that_it_touches(edges, rows, columns):
    (left, right), (top, bottom) = (sorted([a + 0.25, b + 0.5]) for a, b in (edges[:2], edges[2:]))
    marked = painted(torch.tensor([[left, top, right, bottom]]) / 41, (rows, columns))
    for (row, column), found in np.ndenumerate(marked):
        across = left / 41 < (column + 1) / columns and right / 41 > column / columns
        assert found == (across and top / 41 < (row + 1) / rows and bottom / 41 > row / rows)


def test_an_annotation_leaves_no_outline_and_nothing_else_is_touched():
    pixels = np.array(noise_image(0, (100, 50)))
    photo = photo_of(pixels, (10, 10, 30, 5), (10, 10, 5, 20))  # an L
    found = np.array(Annotations(margin=0.021).applied(Picture.of(photo), Cache()).load())
    pixels[8:32, 7:43] = 128
    assert np.array_equal(found, pixels)


def test_the_shares_count_pixels_and_the_images_that_are_missed():
    photos = [
        photo_of(np.array(noise_image(n, (40, 40))), (left, 0, 20, 10)) for n, left in enumerate([0, 15])
    ]
    half = Several(first=Given(found=(0, 0, 0.5, 1), margin=0), second=Given())
    shares = redaction_shares(half, photos, ["person"], Cache())
    assert shares["redacted_share"] == 0.5 and shares["annotated_missed_share"] == 0.5
    assert shares["annotated_left_share"] == pytest.approx(15 / 40)


def test_boxes_in_pixels_are_refused():
    with pytest.raises(InputError, match="as shares from 0 to 1"):
        Given(found=(10, 10, 30, 30)).applied(Picture.of(noise_image(0)), Cache())


def test_a_detector_blanks_the_stock_models_boxes(model_folder):
    from transformers import DetrForObjectDetection

    model, image, seen = Detr(name=str(model_folder("detr"))), noise_image(0, (90, 60)), []
    hook = torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, output: seen.append(output) if isinstance(module, DetrForObjectDetection) else None
    )
    with hook:
        model.encode([image])
    chances, (x, y, width, height) = seen[0].logits[0].softmax(dim=1)[:, 1], seen[0].pred_boxes[0].T
    threshold = float(chances.min()) - 1e-4
    expected = torch.stack([x - width / 2, y - height / 2, x + width / 2, y + height / 2], dim=1)
    detector = Detector(model=model, threshold=threshold)
    torch.testing.assert_close(detector.find(Picture.of(image), Cache()), expected)
    assert not len(replace(detector, threshold=float(chances.max()) + 1e-4).find(Picture.of(image), Cache()))
    with pytest.raises(InputError, match=r"Set redaction\.concepts"):
        replace(detector, concepts=[SECRET]).check([])


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 200))
def test_downscaling_keeps_the_proportions_and_never_enlarges(width, height, side):
    sent = Downscale(side=side).applied(Picture.of(noise_image(0, (width, height))), Cache()).load()
    scale = min(1, side / max(width, height))
    assert max(sent.size) <= side and sent.size == pytest.approx((scale * width, scale * height), abs=1.5)


def test_downscaling_averages_fine_detail_away_and_follows_any_blanking():
    stripes = Image.fromarray(np.tile(np.uint8([0, 255]), (64, 32))).convert("RGB")
    assert np.ptp(np.array(Downscale(side=16).applied(Picture.of(stripes), Cache()).load())[:, 2:-2]) <= 2
    both = Several(first=Downscale(side=16), second=Given(found=((0.0, 0.0, 0.5, 1.0),)))
    first, second = (np.array(noise_image(seed, (64, 64))) for seed in (0, 1))
    second[:, 32:] = first[:, 32:]
    sent = [both.applied(Picture.of(Image.fromarray(pixels)), Cache()) for pixels in (first, second)]
    assert sent[0].content == sent[1].content and sent[0].load().size == (16, 16)


def test_an_attacker_practises_without_the_blanking_but_with_the_downscaling(vlm):
    def practised(redaction):
        return Scenario(VlmPipeline(vlm, redaction=redaction), questions(4)).unblanked.pipeline.redaction

    assert practised(Given()) is None
    assert practised(Several(first=Given(), second=Downscale(side=9))) == Downscale(side=9)


def test_downscaling_marks_no_region_for_noise():
    with pytest.raises(InputError, match="cannot downscale"):
        Stages(Noise(scale=1.0), regions=Downscale())


def test_a_region_is_exposed_from_a_tenth_and_missed_from_half():
    photos = [
        photo_of(np.full((10, 100, 3), n, np.uint8), (0, 0, end, 10)) for n, end in enumerate((21, 30, 60))
    ]
    shares = redaction_shares(Given(found=((0.0, 0.0, 0.2, 1.0),), margin=0), photos, ["person"], Cache())
    assert (shares["annotated_exposed_share"], shares["annotated_missed_share"]) == (2 / 3, 1 / 3)


def test_an_attacker_practises_with_the_stages_as_they_were_trained(vlm):
    pipeline = VlmPipeline(
        vlm, stages=Stages(codec=Pca(trainable=True, tokens_per_channel=0)), redaction=Given()
    )
    for weights in pipeline.links.trainable().values():
        weights.data.fill_(7)
    practised = Scenario(pipeline, questions(4)).unblanked.pipeline.links.trainable()
    assert practised and all((weights == 7).all() for weights in practised.values())


def test_a_smaller_picture_gives_qwen_fewer_tokens_and_its_regions_follow(tmp_path_factory):
    pipeline, evaluator = (
        VlmPipeline(tiny_vlm(tmp_path_factory, "qwen3")),
        Evaluator(questions(2), concepts=["person"]),
    )
    whole, small = (evaluator.records(replace(pipeline, redaction=one)) for one in (None, Downscale(side=32)))
    assert (small["tokens"] < whole["tokens"]).all() and (small["annotated_sent"] <= small["tokens"]).all()
