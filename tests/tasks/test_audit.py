import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from bodhi_exp.backbones.contrastive import Siglip
from bodhi_exp.backbones.extractor import Extractor
from bodhi_exp.core.cache import Cache
from bodhi_exp.data.sample import Sample
from bodhi_exp.grouping.grouper import Grouper
from bodhi_exp.grouping.strategies import Tda
from bodhi_exp.grouping.threshold import Threshold
from bodhi_exp.sensitivity.concepts import Concepts
from bodhi_exp.tasks.calibration import _paper_flags

REQUIRED = [
    "verdict",
    "flagged",
    "scale_ratio",
    "epsilon_hat",
    "bas",
    "bias",
    "bas_p_value",
    "deviation",
    "rmse",
    "images",
]
WORK = ("images_encoded", "images_scored", "images_grouped")
# Not read from the classes: a wrong default must fail a test, not skip it.
WEIGHTS = {"siglip": "google/siglip-base-patch16-224", "detr": "facebook/detr-resnet-50"}


def results(metrics):
    return {name: value for name, value in metrics.items() if name not in WORK}


@pytest.fixture
def shared_cache(run_task, tmp_path_factory):
    """SigLIP takes seconds to embed the prompts, so the tests on its real weights do that once."""
    (folder := tmp_path_factory.getbasetemp() / "audit cache").mkdir(exist_ok=True)
    (run_task.workdir / "cache").symlink_to(folder)


def test_the_default_run_marks_the_astronauts_face_and_not_the_flag(run_task, real_weights, shared_cache):
    real_weights(WEIGHTS["siglip"])
    result = run_task("dataset.limit=1")
    assert result.metrics["verdict"] == "consistent" and result.output.startswith("Consistent")
    extractor = Extractor(Siglip(), Cache(run_task.workdir / "cache"))
    grouper = Grouper(extractor, Concepts(), Tda(), Threshold(), ("person",), seed=0)
    ((_, grouped),) = grouper(Sample(limit=1).photos())
    masks = torch.stack([group.sensitive for group in grouped.groups]).view(13, 14, 14)
    assert masks[:, 2:5, 5:7].all() and not masks[:, :5, :2].any()
    assert grouper.grouped == 0  # so these are the run's own groups


@pytest.mark.parametrize(("backbone", "images"), [("siglip", 8), ("detr", 4)])
def test_tda_finds_the_people_in_coco(run_task, real_data, real_weights, shared_cache, backbone, images):
    real_weights(WEIGHTS[backbone])
    coco = ["dataset=coco", f"dataset.root='{real_data}/coco'", f"dataset.limit={images}"]
    metrics = run_task(*coco, f"backbone={backbone}", "replicates=0").metrics
    assert metrics["localization_auroc"] > 0.8 and metrics["recall"] > 2 * metrics["random_recall"]


def test_a_warm_run_repeats_the_numbers_and_redoes_only_what_changed(run_task, small_siglip):
    cold, warm = run_task(*small_siglip).metrics, run_task(*small_siglip, "backbone.batch_size=1").metrics
    assert all(cold[name] is not None for name in REQUIRED) and results(cold) == results(warm)
    runs = [
        cold,
        warm,
        *(
            run_task(*small_siglip, *more).metrics
            for more in (["epsilon=1", "K=2", "seed=1"], ["tau=0.8"], ["concepts=[car]"])
        ),
    ]
    assert [[run[name] for name in WORK] for run in runs] == [
        [3, 3, 3],
        [0, 0, 0],
        [0, 0, 0],
        [0, 0, 3],
        [0, 3, 3],
    ]
    assert "localization_auroc" not in runs[-1]  # nobody annotated cars


def test_random_groups_follow_the_seed(run_task, small_siglip):
    values = [
        run_task(*small_siglip, "grouping=random", f"seed={n}").metrics["localization_auroc"]
        for n in (0, 1, 0)
    ]
    assert values[0] == values[2] != values[1]


def test_mlflow_gets_the_run_and_nothing_private(bodhi, small_siglip, tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    shutil.copy(Sample().photos()[0].source, folder / "=secret <&>.png")
    result = bodhi(*small_siglip, "dataset=folder", f"dataset.root={folder}")
    (run,) = bodhi.store.search("")
    assert run.info.status == "FINISHED" and run.data.tags["verdict"] == result.metrics["verdict"]
    assert {
        "epsilon": "0.1",
        "K": "4",
        "tau": "0.9",
        "seed": "0",
        "backbone": "siglip",
    }.items() <= run.data.params.items()
    assert {"fingerprint.dataset", "fingerprint.backbone", "version.torch"} <= run.data.tags.keys()
    history = bodhi.store.client.get_metric_history(run.info.run_id, "layer/bas")
    assert [point.value for point in history] == pytest.approx(
        pd.read_csv(result.folder / "layers.csv").bas.tolist()
    )
    uploaded = [path for path in (bodhi.workdir / "artifacts").rglob("*") if path.is_file()]
    assert "summary.html" in {path.name for path in uploaded}
    assert not any(b"secret" in path.read_bytes() or b"image/jpeg" in path.read_bytes() for path in uploaded)
    report = (result.folder / "report.html").read_text()
    assert (
        "=secret &lt;&amp;&gt;.png" in report
        and "image/jpeg" in report
        and "not a differential-privacy" in report
    )
    assert "'=secret" in (result.folder / "images.csv").read_text()


def test_a_work_directory_inside_the_folder_is_not_audited(run_task, small_siglip, tmp_path):
    shutil.copy(Sample().photos()[0].source, tmp_path)
    assert [
        run_task(*small_siglip, "dataset=folder", f"dataset.root={tmp_path}").metrics["images"] for _ in "ab"
    ] == [1, 1]


def test_thresholds_over_the_data_set_spare_images_with_nobody(run_task, small_siglip):
    for scope in ("dataset", "absolute"):
        result = run_task(
            *small_siglip, "sensitivity=annotations", "grouping.mdav=false", f"threshold={scope}", "tau=0.8"
        )
        assert result.metrics["precision"] == result.metrics["localization_auroc"] == 1
        assert pd.read_csv(result.folder / "images.csv").deviation.isna().tolist() == [False, False, True]


def test_no_sensitive_vector_is_inconclusive_with_undefined_figures(run_task, small_siglip):
    metrics = run_task(*small_siglip, "sensitivity=cosine", "threshold=absolute", "tau=0.999").metrics
    assert (metrics["verdict"], metrics["epsilon_hat"], metrics["bas"], metrics["precision"]) == (
        "inconclusive",
        None,
        None,
        None,
    )


def test_groups_that_the_noise_missed_fail_only_below_the_users_threshold(run_task, small_siglip):
    lenient, strict = (
        run_task(
            *small_siglip,
            "sensitivity=annotations",
            "tau=0.3",
            "noise_on=annotations",
            f"min_group_coverage={share}",
        ).metrics
        for share in (0, 0.99)
    )
    assert 0 < lenient["group_coverage"] < 0.99 and (lenient["verdict"], strict["verdict"]) == (
        "consistent",
        "under_noised",
    )


def test_noise_can_be_set_by_the_features_spread(run_task, small_siglip):
    assert run_task(*small_siglip, "task.noise_to_feature=2").metrics["noise_to_feature"] == pytest.approx(
        2, rel=0.1
    )


@pytest.mark.parametrize(
    ("overrides", "verdict"),
    [
        (["mechanism=gaussian"], "consistent"),
        (["mechanism=none"], "under_noised"),
        (["mechanism=gaussian", "reference=laplace"], "mismatch"),
        (["mechanism.epsilon=0.05"], "over_noised"),
        (["mechanism=reused_seed", "mechanism.family=gaussian"], "mismatch"),
        (["reference=none"], "over_noised"),
        (["assessor=paper_bas", "dataset.layers=1", "dataset.vectors=10"], "inconclusive"),
    ],
)
def test_only_a_consistent_verdict_passes_fail_on_violation(run_task, overrides, verdict):
    result = run_task("dataset=synthetic", "fail_on_violation=true", *overrides)
    assert (result.metrics["verdict"], result.status) == (verdict, int(verdict != "consistent"))
    json.loads((result.folder / "metrics.json").read_text(), parse_constant=pytest.fail)


def test_a_users_arrays_are_audited_with_no_model(run_task, tmp_path):
    rng = np.random.default_rng(0)
    clean = rng.standard_normal((10, 40, 50))
    np.savez(tmp_path / "a.npz", **{"$x_1 <b>": clean})
    np.savez(tmp_path / "b.npz", **{"$x_1 <b>": clean + rng.laplace(0, 8, clean.shape)})
    files = [f"dataset.clean={tmp_path}/a.npz", f"dataset.observed={tmp_path}/b.npz"]
    result = run_task("dataset=arrays", *files, "backbone.name=/absent", "assessor=all", "replicates=39")
    assert (result.status, result.metrics["verdict"], result.metrics["images"]) == (0, "under_noised", 10)
    assert (
        result.metrics["epsilon_hat"] == pytest.approx(0.125, rel=0.03) and "self-test" not in result.output
    )
    assert all(
        result.metrics[f"{name}_p_value"] <= 0.05 for name in ("bas", "wass1", "noise_mle", "moment_reg")
    )


@pytest.mark.parametrize(
    ("overrides", "verdict"),
    [
        (["scale=0.05"], "consistent"),
        (["scale=0.05", "mechanism.scale=0.025"], "under_noised"),
        (["scale=1000"], "inconclusive"),
    ],
)
def test_noise_on_pixels(run_task, small_siglip, overrides, verdict):
    metrics = run_task(
        *small_siglip, "noise_space=pixels", "noise_on=annotations", "seed=1", *overrides
    ).metrics
    assert metrics["verdict"] == verdict and metrics["images_simulated"] == 2
    if verdict == "consistent":
        assert metrics["psnr_epsilon_hat"] == pytest.approx(20, rel=0.03) and 0 < metrics["sift_matches"] < 1
        assert metrics["scale_ratio"] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("scale", "verdict"), [(0.05, "consistent"), (0.025, "under_noised")])
def test_a_users_pairs_of_pictures(run_task, small_siglip, tmp_path, scale, verdict):
    rng, mask = np.random.default_rng(0), np.arange(96 * 96).reshape(96, 96) < 5000
    for photo in Sample(limit=3).photos():
        clean = np.asarray(photo.load().resize((96, 96)))
        noised = (clean + mask[..., None] * rng.laplace(0, 255 * scale, clean.shape)).clip(0, 255).round()
        for role, pixels, suffix in (
            ("root", clean, ".png"),
            ("observed", noised, ".bmp"),
            ("masks", mask, ".png"),
        ):
            (tmp_path / role).mkdir(exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save((tmp_path / role / photo.name).with_suffix(suffix))
    folders = [f"dataset.{role}={tmp_path / role}" for role in ("root", "observed", "masks")]
    assert (
        run_task(*small_siglip, "dataset=image_pairs", *folders, "scale=0.05").metrics["verdict"] == verdict
    )
    (tmp_path / "observed" / "camera.bmp").unlink()
    assert "0 pictures for camera.png" in run_task(*small_siglip, "dataset=image_pairs", *folders).output


def test_a_dry_run_estimates_and_records_nothing(bodhi, small_siglip):
    metrics = bodhi(*small_siglip, "dry_run=true").metrics
    assert metrics["cache_gb"] == pytest.approx(3 * 3 * 36 * 32 * 4 / 1e9) and not bodhi.store.search("")


def test_the_calibration_study_tabulates_every_assessor_and_fault(run_task, small_siglip):
    result = run_task(
        "experiment=calibration", small_siglip[0], "dataset.limit=3", "task.trials=4", "replicates=39"
    )
    assert result.metrics["lowest_power"] >= 0.75
    rates = (
        pd.read_csv(result.folder / "calibration.csv").set_index(["features", "condition", "assessor"]).rate
    )
    assert len(rates) == 2 * (14 * 9 + 6)  # faults by assessors, and the further correct pipelines
    assert rates["synthetic", "skipped layer", "empa"] == 1
    assert rates.xs("correct", level="condition").mean() < 0.25
    assert "paper_bas" not in rates.index.levels[2] and "BAS is left out" in " ".join(result.output.split())


def test_the_papers_score_is_flagged_in_either_tail():
    scores = {"correct": np.arange(100.0), "too low": np.full(100, -1.0), "too high": np.full(100, 100.0)}
    rows = [(name, trial, score) for name, own in scores.items() for trial, score in enumerate(own)]
    trials = pd.DataFrame(rows, columns=["condition", "trial", "score"]).assign(features="", family="")
    rates = _paper_flags(trials, 0.05).groupby(trials.condition, sort=False).mean()
    assert rates.to_numpy().tolist() == [[0.04, 0.05], [1, 0], [1, 1]]
