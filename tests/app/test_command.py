import os
import subprocess
import sys
import zipfile

import pytest
from omegaconf import OmegaConf

from bodhi_exp.app.config.builder import Builder
from bodhi_exp.app.config.sources import CONF
from bodhi_exp.app.tracking.store import safe_key
from tests.docs.pages import ROOT, parts_on, save


def test_every_bad_setting_is_reported_at_once_before_any_model_loads(bodhi):
    bad = [
        "epsilon=-1",
        "tau=90",
        "K=0",
        "alpha=abc",
        "epsilonn=3",
        "+seeed=1",
        "grouping=tdaa",
        "grouping.k=2.5",
    ]
    result = bodhi(*bad, "backbone.name=/absent")
    assert result.status == 2 and "Traceback" not in result.output and "/absent" not in result.output
    assert len(result.output.splitlines()) == 1 + len(bad)
    assert all(setting.lstrip("+").partition("=")[0] in result.output for setting in bad)
    assert "Nearest: epsilon" in result.output and not result.folder.exists()


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["dataset=folder"], "add dataset.root="),
        (["dataset=folder", "dataset.root=/absent"], "dataset.root=/absent is not a folder"),
        (["dataset=folder", "dataset.root=/données"], "inner quotes"),
        (["backbone.name=/absent"], "model folder /absent does not exist"),
        (["epsilon=0.1,0.2"], "Add -m"),
        (["epsilon=true"], "not a switch"),
        (["epsilon=nan"], "finite"),
        (["epsilon=${nothing}"], "nothing"),
        (["dataset=synthetic", "device=cuda:99"], "not available"),
        (["dataset=synthetic", "+dataset.colour=1"], "dataset.colour is not a setting"),
        (["dataset=synthetic", "mechanism=skipped_clip"], "set clip_norm"),
        (["mechanism._target_=nowhere.Noise"], "cannot import nowhere.Noise"),
        (["experiment=table44"], "table4"),
        (["-m", "epsilon=0,-1"], "above 0"),
        (["task=prune", "alpha=0.5"], "set pruning.alpha"),
        (["task=report"], "no sweep"),
    ],
)
def test_a_mistake_gets_advice_and_status_2(bodhi, arguments, advice):
    result = bodhi(*arguments)
    assert result.status == 2 and advice in result.output and "Traceback" not in result.output
    assert "Error executing job" not in result.output


def test_the_documented_component_works_from_outside_the_repository(bodhi, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setenv("PYTHONPATH", "")
    save(
        parts_on((ROOT / "docs/reference/components.md").read_text()) | {"grouping/tda.yaml": "{}"},
        tmp_path / "parts",
    )
    options = ["--config-dir", tmp_path / "parts", "dataset=synthetic", "mechanism=uniform"]
    result = bodhi(*options)
    assert result.metrics["verdict"] == "mismatch" and "tda.yaml has a built-in's name" in result.output
    assert "mechanism.width=wide is not valid" in bodhi(*options, "mechanism.width=wide").output
    assert "write +mechanism.depth=2" in bodhi(*options, "mechanism.depth=2").output


class Crashing:
    def apply(self, values, site):
        raise ZeroDivisionError("a bug")


def test_a_crash_has_status_3_and_a_failed_run(bodhi):
    result = bodhi(
        "dataset=synthetic", "mechanism=none", "~mechanism.family", f"mechanism._target_={__name__}.Crashing"
    )
    (run,) = bodhi.store.search("")
    assert result.status == 3 and "Traceback" in result.output
    assert run.info.status == "FAILED" and "a bug" in (result.folder / "error.txt").read_text()


def test_the_cache_can_be_seen_bounded_and_cleared(bodhi, small_siglip):
    bodhi(*small_siglip)
    sizes = [
        bodhi("task=cache", *more).metrics["bytes"]
        for more in ([], ["cache_limit_gb=0.00003"], ["task.clear=true"])
    ]
    assert sizes[0] > 30_000 >= sizes[1] > sizes[2] == 0


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from bodhi_exp.app.main import main\ntry: main()\nfinally: "
        "print({'torch', 'mlflow'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True, check=True)
    assert "siglip" in done.stdout and done.stdout.endswith("set()\n")


def test_a_built_wheel_runs_from_any_directory(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    code = "from bodhi_exp.app import launch, main; assert 'site' in launch.CONF.parts; main.main()"
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    subprocess.run(
        [sys.executable, "-c", code, "experiment=figure9"], cwd=tmp_path, env=environment, check=True
    )
    assert list(tmp_path.glob("outputs/sweeps/*/features.png"))
    assert {path.name for path in tmp_path.iterdir() if path.is_dir()} == {"site", "outputs"}


def test_every_option_of_the_audit_builds(compose):
    for group in ("backbone", "sensitivity", "grouping", "mechanism", "reference", "assessor"):
        for path in set((CONF / group).glob("*.yaml")) - {
            CONF / "sensitivity/head.yaml"
        }:  # needs a checkpoint
            source = "path" if path.stem == "onnx" else "name"
            config, builder = (
                compose([f"{group}={path.stem}", "clip_norm=1", f"backbone.{source}=any"]),
                Builder({}, {}, {}),
            )
            builder.build(group, OmegaConf.to_container(config[group], resolve=True))
            assert not builder.problems, path


def test_keys_that_mlflow_refuses_are_made_safe():
    from mlflow.utils.validation import _validate_metric_name

    names = ["a@b[0]=1,+%", "../x", "layer/", "a//b", "./a"]
    for name in names:
        _validate_metric_name(safe_key(name))
    assert safe_key("layer/bas_p-value 0.5") == "layer/bas_p-value 0.5"
