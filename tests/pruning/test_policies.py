"""One contract for every policy, and what is particular to some."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import special, stats
from scipy.spatial.distance import cdist

from bodhi_exp.client.settings import differences, settings_of
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.geometry import coverage
from bodhi_exp.pruning.base import Selection
from bodhi_exp.pruning.baselines import KeepAll, Random, Uniform
from bodhi_exp.pruning.dtp import Dtp, Fixed, Trained, budget_shift
from bodhi_exp.pruning.peers import CdPruner, DivPrune, MmTok, VisionZip
from bodhi_exp.pruning.pruner import Pruner, blank, prune
from tests.pruning.small_run import picture, trained
from tests.vlm.tiny import noise_image, tiny_folder, tiny_vlm


@pytest.fixture(params=[Random, Uniform, DivPrune, MmTok, CdPruner, VisionZip, Fixed, Dtp])
def policy(request, checkpoint):
    if request.param is VisionZip:  # as published it sends a class token too, which test_published.py checks
        return VisionZip(adapted=True)
    return request.param(checkpoint=checkpoint) if issubclass(request.param, Trained) else request.param()


@pytest.mark.parametrize(("share", "count"), [(0.01, 16), (0.4, 26), (1.0, 64)])
def test_the_budget_and_the_floor_hold(vlm, policy, share, count):
    result = Pruner(policy.keeping(share), vlm)(picture(50), "What is this?")
    visual = result.prompt.visual
    assert abs(len(visual.tokens) - count) <= (3 if isinstance(policy, Dtp) and share == 0.4 else 0)
    assert visual.positions.tolist() == result.mask.nonzero()[:, 0].tolist()
    if isinstance(policy, VisionZip):
        assert result.sent.all()
    else:
        assert torch.equal(visual.tokens, vlm.encode(picture(50)).tokens[result.mask])
        assert torch.equal(result.sent, result.mask)


def test_a_choice_does_not_depend_on_earlier_calls(vlm, policy):
    used = Pruner(policy, vlm)
    used(picture(51), "Who?")
    assert torch.equal(used(picture(52), "Why?").mask, Pruner(replace(policy), vlm)(picture(52), "Why?").mask)


def test_mmtok_follows_its_published_rule_and_the_question(vlm):
    image, pruner = vlm.encode(picture(50)), Pruner(MmTok(ratio=0.75), vlm)
    words = vlm.embed_text("Who is it?").detach()
    of_text = special.softmax((1 - cdist(words, image.tokens, "cosine")) / 0.02, axis=1)
    of_image = special.softmax((1 - cdist(image.features, image.features, "cosine")) / 0.2, axis=1)

    def covered(kept):
        return of_text[:, kept].max(axis=1).mean() + 0.5 * of_image[:, kept].max(axis=1).mean()

    kept = []
    while len(kept) < 16:
        kept.append(max(sorted(set(range(64)) - set(kept)), key=lambda new: covered([*kept, new])))
    mask = pruner(picture(50), "Who is it?").mask
    assert mask.nonzero()[:, 0].tolist() == sorted(kept) and not mask.equal(pruner(picture(50), "42!").mask)


def test_what_a_release_stored_with_a_trained_pruner_asks_for_its_bonus(checkpoint):
    def changed(**options):
        current = settings_of(pruning=Dtp(checkpoint=checkpoint, **options))
        return differences({name: value for name, value in current.items() if "bonus" not in name}, current)

    assert changed() == "pruning.bonus=volume (now explained)"
    assert changed(bonus="volume") == changed(diversity=0) == ""


def test_renumbering_hides_the_mask(vlm):
    visual = Pruner(Random(keep_positions=False), vlm)(picture(0), "Why?").prompt.visual
    assert (visual.positions.tolist(), visual.span) == (list(range(26)), 26)


def test_none_keeps_everything(vlm):
    assert Pruner(KeepAll(), vlm)(picture(0), "Why?").mask.all()


def test_random_is_an_independent_fair_draw_for_each_seed_and_image_whatever_the_question(vlm):
    pruner = Pruner(Random(), vlm)
    views = [
        replace(pruner.view(picture(image), "Why?"), seed=seed) for image in range(3) for seed in range(8)
    ]
    masks = torch.stack([prune(pruner.policy, view).mask for view in views]).double()
    shared = (masks @ masks.T)[tuple(torch.triu_indices(24, 24, offset=1))]
    chance = stats.hypergeom(64, 26, 26)  # the tokens that two independent draws of 26 have in common
    assert shared.mean().item() == pytest.approx(chance.mean(), abs=0.5) and shared.max() <= chance.isf(1e-6)
    assert pruner(picture(0), "Who?").mask.double().equal(masks[0])


def test_uniform_is_exact_and_even_at_every_count(vlm):
    for count in range(1, 65):
        mask = Pruner(Uniform(ratio=1, min_tokens=count), vlm)(picture(0), "Why?").mask
        assert mask.sum() == count
        if count >= 16:
            quarters = mask.reshape(2, 4, 2, 4).sum(dim=(1, 3))
            assert (quarters - count / 4).abs().max() <= 3.5


def test_beta_drops_sensitive_tokens_and_alpha_keeps_useful_ones(vlm, checkpoint):
    private = Pruner(Fixed(checkpoint=checkpoint, alpha=0, diversity=0), vlm)(picture(51), "Why?")
    assert private.signals.sensitivity[private.mask].max() <= private.signals.sensitivity[~private.mask].min()
    assert not private.mask.reshape(8, 8)[:3, :3].any()
    useful = Pruner(Fixed(checkpoint=checkpoint, beta=0, diversity=0), vlm)(picture(51), "Why?")
    assert useful.signals.utility[useful.mask].min() >= useful.signals.utility[~useful.mask].max()


@torch.no_grad()
def test_the_utility_is_the_trained_attention_from_the_stock_clips_question(
    vlm, checkpoint, tmp_path_factory
):
    pruner, folder = Pruner(Dtp(checkpoint=checkpoint), vlm), tiny_folder(tmp_path_factory, "clip")
    clip, tokenizer = hf.CLIPModel.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)
    network, features = pruner.policy.trained.members[0].network, vlm.encode(picture(50)).features
    keys = network.key(
        (features / features.norm(dim=1, keepdim=True) - network.feature_mean) / network.feature_scale
    )
    found = {text: pruner(picture(50), text).signals.utility for text in ("Why?", "What color is it?")}
    for text, utility in found.items():
        (asked,) = clip.text_projection(
            clip.text_model(torch.tensor([tokenizer(text).input_ids])).pooler_output
        )
        expected = (keys @ network.query(asked / asked.square().mean().sqrt()) / 16).sigmoid()
        torch.testing.assert_close(utility, expected)
    assert not torch.allclose(*found.values(), atol=1e-4)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 100), st.floats(0.26, 0.99))
def test_a_budget_is_met_on_average(seed, budget):
    logits = torch.randn(200, generator=torch.Generator().manual_seed(seed))
    ratios = (logits + budget_shift(logits, budget, 64, 16)).sigmoid()
    assert (
        -0.05 < np.mean([max(16, round((1 - ratio) * 64)) for ratio in ratios.tolist()]) - 64 * budget < 0.01
    )


@pytest.mark.parametrize("kind", ["smolvlm", "llava"])
def test_with_blanking_what_is_sent_ignores_the_dropped_pixels(tmp_path_factory, kind):
    vlm, kept = tiny_vlm(tmp_path_factory, kind), torch.arange(32)
    first, second = noise_image(0, (101, 75)), noise_image(1, (101, 75))
    second.paste(first.crop((0, 0, 101, 37)))  # row 37 lies half in a dropped cell

    def sent(image, stage):
        pruner = Pruner(KeepAll(stage=stage), vlm)
        return prune(pruner.policy, pruner.view(image, "Why?"), Selection(kept)).prompt.visual.tokens

    assert torch.equal(sent(first, "before"), sent(second, "before"))
    assert not torch.equal(sent(first, "after"), sent(second, "after"))


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(1, 50), st.integers(1, 50), st.lists(st.booleans(), min_size=12, max_size=12))
def test_no_pixel_of_a_dropped_cell_survives(width, height, keep):
    mask = torch.tensor(keep)
    survivors = np.array(blank(Image.new("RGB", (width, height)), mask, (3, 4)))[..., 0] == 0
    assert not coverage(survivors, (3, 4))[~mask].any()
    assert survivors.all() == all(keep)


@pytest.mark.parametrize("mode", ["RGBA", "CMYK", "I;16", "P"])
def test_an_image_in_memory_is_read_as_its_file_is(vlm, tmp_path, mode):
    image = (
        Image.fromarray(np.arange(4096, dtype=np.uint16).reshape(64, 64) * 16)
        if mode == "I;16"
        else picture(0).convert(mode)
    )
    image.save(tmp_path / "image.tif")
    pruner = Pruner(KeepAll(), vlm)
    assert (
        pruner.view(image, "Why?").picture.content
        == pruner.view(tmp_path / "image.tif", "Why?").picture.content
    )


def test_all_bad_values_are_reported_at_once_and_then_all_that_disagree():
    with pytest.raises(InputError, match=r"(?s)min_tokens=0.*beta=-1.*budget=40"):
        Dtp(min_tokens=0, beta=-1, budget=40)
    with pytest.raises(InputError, match=r"(?s)pruning\.checkpoint=DIR.*ranks nothing"):
        Dtp(alpha=0, beta=0, diversity=0)
    with pytest.raises(InputError, match="ratio=60"):
        VisionZip(ratio=60, stage="before")
    with pytest.raises(InputError, match="stage=after"):
        VisionZip(stage="before")


def test_a_training_image_is_pruned_by_its_own_folds_network(tmp_path_factory, checkpoint):
    loaded, questions = Dtp(checkpoint=checkpoint).trained, trained(tmp_path_factory)[1].questions()
    members = [loaded.member_index(question.content) for question in questions]
    assert [len(member.ratio_logits) for member in loaded.members] == [
        20,
        20 - members.count(1),
        20 - members.count(2),
    ]
    assert loaded.member_index("0" * 32) == 0
