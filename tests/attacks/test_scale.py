"""Attacks on more images than memory should hold."""

import gc
import tempfile
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from weakref import WeakValueDictionary

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import bodhi_exp
from bodhi_exp.attacks import inversion, learning, oracle, room
from bodhi_exp.attacks.attribute import Attribute
from bodhi_exp.attacks.gallery.identities import IdentityGallery
from bodhi_exp.attacks.identity import Identity
from bodhi_exp.attacks.messages import descriptions, sender
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.messages.sender import CommonGrid
from bodhi_exp.attacks.pixels import optimisation, reconstruction
from bodhi_exp.attacks.pixels.gradients import WhiteBox
from bodhi_exp.attacks.probing import kernels
from bodhi_exp.attacks.reidentify import Reidentify
from bodhi_exp.backbones.plain import PlainBackbone
from bodhi_exp.core import cache
from bodhi_exp.core.arrays import stacked
from bodhi_exp.core.errors import InputError
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.tasks.study import Study
from bodhi_exp.training.paradigms import Centralized, Split
from tests.attacks.test_controls import DATA, PureNoise, staged
from tests.training.small import scene


@pytest.mark.parametrize("paradigm", [Centralized(), Split()])
def test_messages_come_back_from_disk_as_they_were(vlm, tmp_path, monkeypatch, paradigm):
    def messages():
        scenario = staged(vlm, tmp_path, paradigm, Noise(family="gaussian", scale=0.1), data=DATA[:6])
        return [vars(one) for one in scenario.overheard(scenario.images)], scenario

    expected, _ = messages()
    monkeypatch.setattr(sender, "MEMORY_BYTES", 20_000)
    found, scenario = messages()
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    # A message that stays in memory is the same object every time.
    readers = [own for _, own in scenario._sender._sent.values()]
    assert sum(read().values.nbytes for read in readers if read() is read()) <= 20_000


def test_a_fixed_gallery_scores_every_image_once_against_its_own_chance(vlm, tmp_path):
    attack = Reidentify(gallery=16, regions=False)
    plain, noise = (attack.run(staged(vlm, tmp_path, mechanism=m)) for m in (None, PureNoise()))
    assert (plain.images, plain.figures["gallery"], plain.main.baseline) == (60, 16, 1 / 16)
    assert plain.main.estimate.value > 0.8
    assert noise.main.estimate.low < 1 / 16 < noise.main.estimate.high


def test_folding_a_fine_grid_keeps_its_mask_and_its_size():
    cells = torch.tensor([0, 1, 35, 36, 34])
    folded = Received(torch.rand(5, 3), cells, (2, 35)).folded()
    assert (folded.grid, folded.own_grid) == ((1, 18), (2, 35))
    assert folded.kept.tolist() == [1, *[0] * 16, 0.5]


PICTURES = [scene(seed)[0] for seed in range(60)]


def encoder():
    torch.manual_seed(0)
    return nn.Conv2d(3, 6, 4, 4)


def study_of(model=None, **facts):
    study = Study.of(model or encoder(), PICTURES, facts, 16, None, "cpu")
    return study.scenario(study.client(None, None), 0)


def test_spilled_features_give_the_same_result_and_no_picture_is_encoded_twice(monkeypatch):
    def run():
        seen, model = Counter(), encoder()
        model.register_forward_pre_hook(lambda _, given: seen.update(float(one.sum()) for one in given[0]))
        options = {"labels": [0, 1] * 12, "size": 16, "attacks": ["reidentify", "attribute"]}
        return bodhi_exp.measure_leakage(model, PICTURES[:24], "int4", **options).metrics, seen

    expected, once = run()
    for module in (sender, cache):
        monkeypatch.setattr(module, "MEMORY_BYTES", 3000)
    assert run() == (expected, once)


def test_the_attackers_hold_no_more_messages_for_more_pictures(monkeypatch):
    """Each time that a message is made, the tensors of a message's shape that are alive are counted."""
    for module in (sender, cache):
        monkeypatch.setattr(module, "MEMORY_BYTES", 0)
    alive, counts, start = WeakValueDictionary(), [], Received.__init__

    def counting(message, *args, **kwargs):
        start(message, *args, **kwargs)
        if message.values.numel() > 5000:
            alive[id(message.values)] = message.values
            counts.append(len(alive))

    def most(count):
        counts.clear()
        model, options = (
            nn.Conv2d(3, 6, 1),
            {"labels": [0, 1] * (count // 2), "targets": [0, 1] * (count // 2)},
        )
        attacks = [Reidentify(gallery=16), "attribute"]
        bodhi_exp.measure_leakage(model, PICTURES[:count], torch.sin, attacks, size=32, **options)
        gc.collect()
        return max(counts)

    monkeypatch.setattr(Received, "__init__", counting)
    monkeypatch.setattr(kernels, "_BLOCK_VALUES", 50_000)
    monkeypatch.setattr(descriptions, "_MOST_VALUES", 20_000)
    monkeypatch.setattr(oracle, "_BATCH", 8)
    assert most(60) <= most(20) + 2


def test_the_default_gallery_is_bounded_and_the_report_says_so(monkeypatch):
    assert Reidentify().gallery == 128
    result = Reidentify(gallery=16).run(study_of())
    assert "matched against a random 16 candidates" in result.notes[0]
    assert Reidentify(gallery=60).run(study_of()).notes == []


def test_a_kernel_that_is_summed_in_blocks_is_the_whole_one(monkeypatch):
    values = torch.randn(9, 7, 5, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 6)
    standard = (values - values[:6].mean(dim=0)) / values[:6].std(dim=0, correction=0)
    expected = torch.einsum("nrc,mrc->nm", standard.clamp(-10, 10), standard[:6]) / 35
    monkeypatch.setattr(kernels, "_BLOCK_VALUES", 9 * 5 * 2)
    _, found = kernels.linear_kernels([Received(one, None, (1, 1)) for one in values], 6)
    torch.testing.assert_close(found.float(), expected)


def test_a_sample_of_labelled_pictures_keeps_a_rare_class_whole():
    scenario = study_of(labels=["rare"] * 6 + ["common"] * 54)
    attack = Attribute(attribute="label", examples=20)
    assert Counter(map(attack._folds(scenario)[1].label, attack._folds(scenario)[1].victims)) == {
        "rare": 6,
        "common": 14,
    }
    result = attack.run(scenario)
    assert result.images == 20 and "A random 20 of 60 examples" in result.notes[1]


def test_a_sample_takes_the_recorded_victims_first():
    scenario = study_of()
    recorded = {image.content: None for image in scenario.images[-5:]}
    assert {
        one.content for one in replace(scenario, recorded=recorded).sample(scenario.images, 8)[:5]
    } == set(recorded)


@pytest.mark.parametrize(("people", "sizes"), [(3, [6, 7, 7]), (12, [4] * 5), (30, [2] * 10)])
def test_a_sample_for_identity_leaves_each_several_photographs(people, sizes):
    scenario = study_of(identities=[number % people for number in range(60)])
    gallery = IdentityGallery.of(scenario, 20)
    assert sorted(map(len, gallery.photos.values())) == sizes and len(gallery.victims) == sum(sizes)
    if people == 3:
        assert "A random 20 of 60 photographs were used." in Identity(gallery=20).run(scenario).notes


def test_a_large_fold_scores_a_sample_and_learns_from_all_of_its_public_pictures(monkeypatch):
    monkeypatch.setattr(reconstruction, "_MOST_IN_FOLD", 12)
    features = torch.stack(
        [torch.tensor(np.array(one.resize((4, 4)))).permute(2, 0, 1) / 255 for one in PICTURES]
    )
    found = bodhi_exp.measure_leakage(features, PICTURES, size=16)["inversion"]
    assert (found.metrics["images"], found.metrics["public_images"]) == (24, 30)
    assert "30 stored pairs" in found.result.log.attacker


def test_a_sample_of_victims_keeps_the_few_that_have_a_region(monkeypatch):
    scenario = study_of()
    marked = {image.content for image in scenario.images[:8]}
    monkeypatch.setattr(reconstruction, "_MOST_IN_FOLD", 16)
    monkeypatch.setattr(type(scenario), "region", lambda _, image: np.full((2, 2), image.content in marked))
    assert marked <= {
        one.content for fold in inversion.Inversion(side=16).folds(scenario) for one in fold.victims
    }


def test_too_many_classes_for_a_sample_are_left_out_whole():
    scenario = study_of(labels=[number % 20 for number in range(60)])
    folds = Attribute(attribute="label", examples=18)._folds(scenario)[1]
    assert set(Counter(map(folds.label, folds.victims)).values()) == {3} and len(folds.classes) == 6


def test_a_gallery_of_one_identity_is_still_scored():
    assert Reidentify(gallery=16).run(study_of(identities=["rare"] + ["common"] * 59)).images == 60


def test_the_temporary_files_go_when_the_call_ends(monkeypatch):
    opened, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: opened.append(make()) or opened[-1])
    for module in (sender, cache):
        monkeypatch.setattr(module, "MEMORY_BYTES", 0)
    gc.disable()
    try:
        bodhi_exp.measure_leakage(encoder(), PICTURES[:8], "int4", "reidentify", size=16)
    finally:
        gc.enable()
    assert opened and all(file.closed for file in opened)


@pytest.mark.parametrize(
    ("free", "memory", "message"),
    [
        (60_000, 10**9, r"60 pictures would need .* Give at most 22 pictures.* TMPDIR"),
        (10**9, 10**5, "a later layer"),
    ],
)
def test_what_cannot_fit_is_refused_after_one_picture(monkeypatch, free, memory, message):
    monkeypatch.setattr(room, "free_bytes", lambda: free)
    monkeypatch.setattr(room.psutil, "virtual_memory", lambda: SimpleNamespace(total=memory))
    calls, model = [], encoder()
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    with pytest.raises(InputError, match=message):
        bodhi_exp.measure_leakage(model, PICTURES, size=16)
    assert len(calls) <= 4  # with the probes


GRIDS = st.tuples(st.integers(1, 40), st.integers(1, 40))


@given(GRIDS, st.integers(0, 2), st.integers(1, 4))
def test_the_optimiser_arranges_tokens_as_a_message_is(grid, leading, coarser):
    cells = torch.arange(-leading, grid[0] * grid[1])
    message = Received(torch.randn(len(cells), 3, generator=torch.Generator().manual_seed(0)), cells, grid)
    common = CommonGrid(grid, message.folded().grid)
    target = tuple(max(1, side // coarser) for side in common.folded)
    expected = optimisation._on_cells(common.move(message), target)[0]
    layout = optimisation._Layout(grid, common, target, torch.device("cpu"))
    found = layout(message.values[None])[0] @ layout.reordered(torch.eye(expected.shape[1]))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("affine", [True, False])
def test_the_quick_batch_norm_has_the_true_gradient(monkeypatch, affine):
    monkeypatch.setattr(learning, "_has_bfloat16", lambda: False)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, affine=affine), nn.Tanh()).eval()
    for values in (*model[1].parameters(), model[1].running_mean, model[1].running_var):
        values.data.uniform_(0.5, 2)
    pixels = torch.rand(2, 3, 6, 6).requires_grad_()
    outputs = WhiteBox(model, (6, 6), (4, 4), torch.device("cpu"))(pixels), model(pixels)
    torch.testing.assert_close(*(torch.autograd.grad(one.square().sum(), pixels) for one in outputs))


@pytest.mark.parametrize(
    ("function", "is_batched"),
    [
        (lambda images: images[:, :, ::4, ::4], True),
        (lambda images: images - images.min(), False),
        (lambda images: images / images.max(), False),
        (lambda images: images - images.mean(dim=0), False),
        (lambda images: images + 0.001 * torch.rand_like(images), False),
        (lambda images: images * (torch.rand(()) < 0.999), False),
        (lambda images: images[0].flatten(1)[None], False),
        (lambda images: images.view(1, 3, 256), False),
    ],
)
def test_pictures_are_batched_only_where_that_changes_nothing(function, is_batched):
    backbone = PlainBackbone(function, 16, "cpu")
    assert (backbone.batch_size > 1) == is_batched
    together = backbone.encode(PICTURES[:4])
    for picture, found in zip(PICTURES, together, strict=False):
        assert found.layers[0].values.equal(backbone.encode([picture])[0].layers[0].values)


def test_the_encoder_gets_batches_and_the_defence_one_picture_at_a_time():
    encoded, defended, model = Counter(), Counter(), encoder()
    model.register_forward_pre_hook(lambda _, given: encoded.update([len(given[0])]))

    def defence(features):
        defended[len(features)] += 1
        return features.round()

    bodhi_exp.measure_leakage(
        lambda images: model(images).round(decimals=2), PICTURES, defence, "reidentify", size=16
    )
    assert encoded[4] >= 28 and set(defended) == {1}


@given(st.integers(1, 6), st.integers(1, 6))
def test_tensors_that_are_stacked_as_they_come_are_torchs_stack(count, most):
    tensors = list(torch.arange(6 * count).view(count, 2, 3))
    assert stacked(iter(tensors), most).equal(torch.stack(tensors[:most]))
