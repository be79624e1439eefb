"""What an audit says of the region left clean, of leakage, of utility, and of EMPA's power."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from bodhi_exp.assessors.auditor import AuditSettings
from bodhi_exp.assessors.empa import Empa
from bodhi_exp.attacks.messages.denoising import denoised
from bodhi_exp.audit.auditor import Auditor
from bodhi_exp.audit.features import observations
from bodhi_exp.data.synthetic import Synthetic
from bodhi_exp.mechanisms.faults import WrongScale
from bodhi_exp.mechanisms.noise import Noise

COLOURS = {"apple": (200, 30, 30), "leaf": (30, 200, 30), "lake": (30, 30, 200)}


def patches():
    """An encoder that sends each 8 x 8 patch's mean colour."""
    return torch.nn.AvgPool2d(28)


@pytest.fixture
def scenes(tmp_path):
    """Overrides for 24 pictures: a 'person' of a random colour on the left half, and an object on the right."""
    rng, images, regions = np.random.default_rng(0), [], []
    (tmp_path / "val2017").mkdir()
    for number in range(24):
        pixels, kind = np.zeros((64, 64, 3), np.uint8), number % 3
        pixels[:, :32], pixels[:, 32:] = (
            rng.integers(256, size=3),
            list(COLOURS.values())[kind] + rng.integers(20, size=3),
        )
        Image.fromarray(pixels).save(tmp_path / f"val2017/{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": 64, "height": 64})
        for category, left in [(3, 0), (kind, 32)]:
            regions.append({"image_id": number, "category_id": category, "bbox": [left, 0, 32, 64]})
    names = [{"id": number, "name": name} for number, name in enumerate([*COLOURS, "person"])]
    (tmp_path / "annotations").mkdir()
    document = {"images": images, "annotations": regions, "categories": names}
    (tmp_path / "annotations/instances_val2017.json").write_text(json.dumps(document))
    encoder = ["~backbone", f"+backbone={{_target_:{__name__}.patches}}"]
    return ["dataset=coco", f"dataset.root={tmp_path}", *encoder, "sensitivity=annotations", "replicates=0"]


def test_noise_on_the_region_hides_it_only_when_strong_and_spares_the_other_objects(bodhi, scenes):
    result = bodhi("-m", *scenes, "task.tradeoff=true", "noise_on=annotations", "epsilon=1e4,1e-3")
    weak, strong = pd.read_csv(result.folder / "cells.csv").itertuples()
    assert weak.annotated_clean_share == strong.annotated_clean_share == 0
    assert weak.annotated_clean_share_baseline == pytest.approx(0.5)
    assert (
        weak.psnr_region == pytest.approx(weak.psnr_region_undefended, abs=1)
        and weak.psnr_region_lead_low > 10
    )
    assert strong.psnr_region_lead < 0.5  # there is nothing to find
    assert strong.utility == strong.utility_undefended == 1 and strong.utility_baseline == pytest.approx(
        1 / 3
    )
    assert strong.psnr_lead_low > 1  # noise on one half must not blind the attacker to the other


def test_the_clean_share_counts_what_was_really_changed(run_task, scenes):
    options = [*scenes, "noise_on=annotations", "task.tradeoff=true"]
    bare = run_task(*options, "mechanism=none").metrics
    assert bare["annotated_clean_share"] == 1 and bare["psnr_region"] == bare["psnr_region_undefended"]
    partly = run_task(*options[:-1], "mechanism=partial_coverage", "mechanism.share=0.7").metrics
    assert partly["annotated_clean_share_low"] < 0.3 < partly["annotated_clean_share_high"] < 0.4


def test_localisation_has_its_baselines(run_task, scenes):
    metrics = run_task(*scenes, "grouping=random").metrics
    assert metrics["localization_auroc_own"] == 1 and metrics["localization_auroc_centre"] == 0.5
    assert (
        metrics["localization_auroc_top_copy"]
        == metrics["localization_auroc"]
        == pytest.approx(0.5, abs=0.06)
    )


def test_the_grid_still_runs_where_nothing_can_be_attacked(run_task):
    axes = ["epsilon=0.1", "tau=0.9", "K=2", "seed=0", "replicates=19"]
    result = run_task("experiment=ablation_grid", "dataset=synthetic", "assessor=rmse", *axes)
    assert result.status == 0 and "task.tradeoff is not used" in result.output
    assert "task.settings.shortfall is not used" in result.output


def test_cells_that_share_a_pass_equal_runs_of_their_own(bodhi, small_siglip):
    options = [*small_siglip, "task.settings.shortfall=true"]
    cells = bodhi("-m", *options, "tau=0.8,0.9", "K=2,3").folder
    shared, alone = json.loads((cells / "cell003/metrics.json").read_text()), bodhi(*options, "K=3").metrics
    assert shared == alone and alone["empa_shortfall"] > 0


def test_the_filter_comes_near_the_best_possible_estimate_and_leaves_the_rest():
    torch.manual_seed(0)
    spreads = torch.tensor([3.0, 1.0, 0.2])
    clean, noised = torch.randn(200, 16, 3) * spreads + 5, torch.rand(200, 16) < 0.3
    observed = clean + noised[..., None] * torch.randn_like(clean)
    estimate = denoised(observed, noised, 1.0, (4, 4))
    errors = (estimate - clean)[noised].square().mean(dim=0)
    assert errors.tolist() == pytest.approx((spreads**2 / (spreads**2 + 1)).tolist(), rel=0.15)
    assert torch.equal(estimate[~noised], clean[~noised])


def test_empa_flags_noise_at_its_smallest_shortfall_and_seldom_at_a_third_of_it():
    noise, settings, empa = Noise(scale=5), AuditSettings(shortfall=True, replicates=39), Empa(components=2)

    def assess(mechanism, seed):
        auditor = Auditor(noise, settings, 0)
        for observation in observations(Synthetic().pairs(0), mechanism, seed):
            auditor.add(observation)
        return auditor.evidence(torch.device("cpu"))

    shortfall = empa.assess(assess(noise, 0)).metrics["empa_shortfall"]
    settings = AuditSettings(replicates=39)
    caught = [
        sum(
            empa.assess(assess(WrongScale(scale=5, factor=1 - share), seed)).metrics["bas_p_value"] <= 0.05
            for seed in range(20)
        )
        for share in (shortfall, shortfall / 3)
    ]
    assert caught[0] >= 16 and caught[1] <= 8


@pytest.mark.parametrize("noise", ["mechanism=broadcast", "mechanism=reused_seed", "scale=[0.001,50,50]"])
def test_noise_that_the_attacker_would_misread_gets_no_leakage_figure(run_task, scenes, noise):
    result = run_task(*scenes, "noise_on=annotations", "task.tradeoff=true", noise)
    assert "task.tradeoff is not used" in result.output and "psnr_region" not in result.metrics


def test_noise_that_goes_only_where_a_concept_is_gives_its_presence_away(run_task, scenes, tmp_path):
    path = tmp_path / "annotations/instances_val2017.json"
    document = json.loads(path.read_text())
    document["annotations"] = [
        r for r in document["annotations"] if r["category_id"] < 3 or r["image_id"] % 2
    ]
    path.write_text(json.dumps(document))
    metrics = run_task(*scenes, "noise_on=annotations", "task.tradeoff=true", "epsilon=1e-3").metrics
    assert metrics["auc"] == 1 and metrics["auc_undefended"] < 0.8  # the pixels themselves tell nothing


def test_an_effort_shows_what_is_still_seen_and_read(run_task, scenes):
    options = [
        *scenes,
        "noise_on=annotations",
        "task.tradeoff=true",
        "task.tradeoff_effort=quick",
        "epsilon=1e-3",
    ]
    result = run_task(*options)
    found = result.metrics
    assert found["likeness_region_lead_low"] < 0 < found["likeness_lead_low"]  # only the region is hidden
    assert found["likeness_region_undefended"] > 0.9 and found["digits_baseline"] == 0.1
    assert "What the server still sees" in (result.folder / "report.html").read_text()
    assert "What the server still sees" not in (result.folder / "summary.html").read_text()
