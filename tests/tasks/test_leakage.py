"""`measure_leakage`, as its users call it."""

import json
import random
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import bodhi_exp
from benchmarks.defences import cipher, lattice, rotation
from bodhi_exp.core.errors import InputError
from tests.training.small import scene

IMAGES = [scene(seed)[0] for seed in range(40)]
LABELS = [seed % 2 for seed in range(40)]
PEOPLE = [seed % 10 for seed in range(40)]
TARGETS = ["light" if np.asarray(image)[..., 2].mean() > 110 else "dark" for image in IMAGES]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 24, 4, 4), nn.BatchNorm2d(24), nn.ReLU())


def measure(encoder=None, images=IMAGES, *arguments, **options):
    return bodhi_exp.measure_leakage(
        network() if encoder is None else encoder, images, *arguments, size=32, **options
    )


def test_a_module_and_a_defence_give_attacks_utility_bytes_and_a_report(tmp_path):
    encoder, shapes = network(), set()

    def defence(x):
        shapes.add(x.shape)
        return (20 * x[:, :12]).round().to(torch.int8)

    result = measure(encoder, IMAGES, defence, labels=LABELS, targets=TARGETS)
    assert shapes == {(1, 24, 8, 8)} and result.bytes == 12 * 8 * 8 and result.utility > 0.8
    assert list(result) == ["reidentify", "inversion", "legibility", "attribute"]
    assert all(result[name].conclusion == "leaks" for name in ("reidentify", "inversion", "attribute"))
    metrics = result["reidentify"].metrics
    assert metrics["top1"] > 0.8 and metrics["top1_baseline"] == 1 / 40 and metrics["top1_undefended"] > 0.8
    assert encoder.training and not encoder[1].running_mean.any()  # the user's model is as it was

    report = result.save(tmp_path / "out").read_text()
    assert (
        "a network of 1,224 parameters" in report
        and "image/jpeg" in report
        and "image/jpeg" not in (tmp_path / "out/summary.html").read_text()
    )
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out/leakage.csv"), result.table)
    assert json.loads((tmp_path / "out/metrics.json").read_text())["reidentify_top1"] == metrics["top1"]
    with pytest.raises(InputError, match="already holds"):
        result.save(tmp_path / "out")


def test_overwhelming_noise_leaves_chance_and_no_utility_and_a_seed_repeats_it():
    first, again = (
        measure(None, IMAGES, lambda x: x + 1e4 * torch.randn_like(x), labels=LABELS, targets=TARGETS)
        for _ in range(2)
    )
    assert first["reidentify"].conclusion == first["inversion"].conclusion == "not detected"
    assert first["attribute"].metrics["auc_low"] < 0.5 and first.metrics == again.metrics
    assert (
        first.metrics["utility_low"] < first.metrics["utility_baseline"] < first.metrics["utility_undefended"]
    )


def with_class_token(x):
    tokens = nn.functional.unfold(x, 8, stride=8).mT
    return torch.cat([tokens.mean(dim=1, keepdim=True), tokens], dim=1)


@pytest.mark.parametrize(
    ("encoder", "defence", "size"),
    [
        (with_class_token, None, 17 * 192 * 4),
        (with_class_token, lambda x: x[:, 0], 192 * 4),
        (
            with_class_token,
            lambda x: torch.cat([x[:, :1], 1e4 * torch.randn_like(x[:, 1:])], 1),
            17 * 192 * 4,
        ),
        (lambda x: nn.functional.avg_pool2d(x, 8).flatten(1).numpy(), nn.Linear(48, 24), 24 * 4),
        (lambda x: x.repeat_interleave(2, 2).repeat_interleave(2, 3), lambda x: x.half(), 3 * 64 * 64 * 2),
        (network(), nn.AvgPool2d(2), 24 * 4 * 4 * 4),
        (network(), lambda x: x.flatten(2).mT[:, torch.rand(64) < 0.5], pytest.approx(24 * 32 * 4, rel=0.1)),
    ],
    ids=[
        "tokens",
        "only the class token",
        "a clean class token",
        "vectors",
        "a fine map",
        "a coarser map",
        "some tokens",
    ],
)
@pytest.mark.usefixtures("shared_controls")
def test_any_shape_of_features_or_of_message_is_attacked(encoder, defence, size):
    result = measure(encoder, IMAGES[:16], defence, labels=LABELS[:16])
    assert result.bytes == size and result["reidentify"].conclusion == "leaks"


def vectors():
    """Wider than there are images, so that those alone cannot teach the attacker a map."""
    torch.manual_seed(0)
    return nn.Sequential(nn.AvgPool2d(16), nn.Flatten(), nn.Linear(12, 96), nn.ReLU())


def padded(x):
    return torch.cat([x + (pad := 30 * torch.randn_like(x)), pad], dim=1)


@pytest.mark.parametrize(
    ("encoder", "defence", "found"),
    [
        (vectors(), padded, True),
        (vectors(), lambda x: rotation(x + 100 * torch.randn_like(x) * (torch.arange(96) < 12)), True),
        (vectors(), lambda x: rotation(x.roll(int(torch.randint(96, ())), 1)), False),
        (network().bfloat16(), lambda x: x.float() + 1000, True),
        (network(), lambda x: (x + 0.2 * torch.randn_like(x)).permute(0, 2, 3, 1), True),
        (network(), lambda x: (x + 0.2 * torch.randn_like(x)).flatten(2), True),
        (network(), lambda x: torch.cat([cipher(x), 1e9 * torch.randn_like(x)], dim=1), False),
        (network(), lambda x: cipher(x).flatten(2).mT[:, torch.randperm(64)], False),
        (network(), lambda x: x - x.mean(dim=0), False),
        (network(), lattice, False),
    ],
    ids=["a pad", "noise in a subspace", "one of many rotations", "a wider type", "channels last", "transposed",
         "a cipher beside noise", "a shuffled cipher", "statistics of a batch", "a lattice"],
)  # fmt: skip
@pytest.mark.usefixtures("shared_controls")
def test_noise_that_can_be_removed_and_changes_of_form_earn_no_credit(encoder, defence, found):
    result = measure(encoder, IMAGES[:32], defence, ["reidentify", "inversion"])
    assert "not detected" not in set(result.table.conclusion), result
    assert not found or set(result.table.conclusion) == {"leaks"}, result


@pytest.mark.parametrize(
    "defence", [torch.zeros_like, lambda x: x + 20 * torch.randn_like(x)], ids=["zeros", "noise"]
)
@pytest.mark.parametrize("encoder", [vectors(), network()], ids=["vectors", "maps"])
@pytest.mark.usefixtures("shared_controls")
def test_a_defence_that_does_remove_the_image_is_credited(encoder, defence):
    assert measure(encoder, IMAGES[:32], defence, "inversion")["inversion"].conclusion == "not detected"


def test_the_printed_result_says_why_a_defence_gets_no_credit():
    result = measure(None, IMAGES[:16], lattice, "reidentify")
    assert "Re-identification: the defence's randomness is not plain noise" in repr(result)


def test_a_class_of_one_image_is_left_out_and_counted():
    result = measure(attacks="attribute", labels=[*LABELS[1:], 2], targets=[*TARGETS[:-1], "grey"])
    assert result["attribute"].metrics["images"] == result.metrics["utility_images"] == 39


def test_a_defence_that_removes_the_attribute_is_credited_for_that_alone():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(40, 16, 8)) + np.outer(LABELS, np.eye(8)[0])[:, None]
    result = measure(features, IMAGES, lambda x: x[..., 1:], "attribute", LABELS)
    assert (
        result["attribute"].conclusion == "not detected"
        and result["attribute"].metrics["auc_undefended"] > 0.95
    )


def test_files_a_folder_and_stored_features_agree_with_open_images(tmp_path):
    for number, image in enumerate(IMAGES):
        image.save(tmp_path / f"{number:02}.png")
    with torch.no_grad():
        pixels = np.stack([np.asarray(image.resize((32, 32))) for image in IMAGES])
        stored = network().eval()(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255).numpy()
    options = {"attacks": ["inversion", "attribute"], "labels": torch.tensor(LABELS)}
    expected = measure(**options).table
    for encoder, images in [(None, tmp_path), (None, sorted(map(str, tmp_path.iterdir())))]:
        pd.testing.assert_frame_equal(measure(encoder, images, **options).table, expected)
    result = measure(stored, labels=pd.Series(LABELS, dtype=float))
    pd.testing.assert_frame_equal(result.table[1:], expected[1:], rtol=1e-3)
    assert (
        result["inversion"].conclusion == "leaks"
        and "stored pairs" in result["inversion"].result.log.attacker
    )


def test_identities_keep_a_classifier_from_passing_off_recognition_as_inference():
    rng, who = np.random.default_rng(0), np.repeat(np.arange(10), 4)
    features, labels = rng.normal(size=(10, 200))[who] + 0.01 * rng.normal(size=(40, 200)), who % 2
    mixed, apart = (
        measure(features, attacks="attribute", labels=labels, identities=i)["attribute"] for i in (None, who)
    )
    assert mixed.conclusion == "leaks" and apart.conclusion == "no conclusion"


def test_stored_features_in_another_order_are_named_as_the_likely_cause(tmp_path, capsys):
    stored = {}
    for number, image in enumerate(IMAGES[:16]):
        image.save(tmp_path / f"{number}.png")
        stored[str(number)] = np.asarray(image.resize((4, 4))).transpose(2, 0, 1) / 255
    assert measure(stored, tmp_path)["inversion"].conclusion == "leaks"
    assert "another order" not in capsys.readouterr().err
    reversed_rows = measure(np.stack([*stored.values()])[::-1], IMAGES[:16])
    assert "another order than the images" in repr(reversed_rows)


def test_the_callers_models_and_generators_are_as_they_were():
    encoder, norm = network(), nn.BatchNorm2d(24)

    def states():
        weights = [value.tolist() for part in (encoder, norm) for value in part.state_dict().values()]
        return weights, torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    wrapped = measure(lambda x: encoder(x), IMAGES[:12], lambda x: norm(x) + torch.randn_like(x))
    assert states() == before and encoder.training
    direct = measure(network().eval(), IMAGES[:12], lambda x: norm(x) + torch.randn_like(x))
    pd.testing.assert_frame_equal(wrapped.table, direct.table)


def test_repeated_images_are_counted():
    result = measure(None, [*IMAGES[:8], IMAGES[0].copy()], attacks="inversion")
    assert (result.metrics["images"], result.metrics["images_repeated"]) == (8, 1) and "repeat" in repr(
        result
    )


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"images": "absent"}, "images=absent is not a folder"),
        ({"images": IMAGES[:3]}, "give 4 or more"),
        ({"images": torch.rand(8, 3, 32, 32)}, "give a path or a PIL image"),
        ({"labels": [0, 1]}, "2 values for 40 images"),
        ({"labels": range(40)}, "two values or more, each in two images"),
        ({"targets": [0] * 40}, "needs two values"),
        ({"targets": PEOPLE, "identities": PEOPLE}, "values that several identities share"),
        ({"labels": PEOPLE, "identities": PEOPLE}, "values that several identities share"),
        ({"attacks": ["fsha"]}, "choose from reidentify, inversion, legibility, attribute"),
        ({"attacks": "attribute"}, "give labels"),
        ({"encoder": np.zeros((40, 8)), "attacks": "reidentify"}, "give the encoder itself"),
        ({"encoder": np.zeros((39, 8))}, "39 rows for 40 images"),
        ({"encoder": "resnet18"}, "give a module, a function, an ONNX file"),
        (
            {"encoder": lambda x: {"out": x, "aux": [x[:, 0]]}},
            r"\['out'\] of shape \(1, 3, 32, 32\), \['aux'\]\[0\]",
        ),
        ({"encoder": lambda x: x / 0}, "NaN or infinity"),
        ({"defence": lambda x: (x, 1.0)}, "returned a tuple"),
        ({"defence": torch.log}, "not finite"),
        ({"encoder": vectors(), "defence": nn.BatchNorm1d(96)}, "evaluation mode"),
        ({"defence": nn.Dropout}, "give a module, a function"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(options, said):
    with pytest.raises(InputError, match=said):
        measure(**options)


def test_it_needs_no_hydra_or_mlflow_nor_transformers_but_for_the_judge_and_writes_nothing(tmp_path):
    code = (
        "import sys, bodhi_exp; from PIL import Image\n"
        "from bodhi_exp.attacks.effort import BUDGETS, Budget\n"
        "BUDGETS['quick'] = Budget(6, 6, 1, 4, 2, 12, 8, 13)\n"
        "images = [Image.effect_noise((16, 16), 50) for _ in range(6)]\n"
        "bodhi_exp.measure_leakage(lambda x: x, images, None, ['reidentify', 'legibility'], size=8, effort='quick')\n"
        "assert not {'hydra', 'omegaconf', 'mlflow', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert not list(tmp_path.iterdir())
