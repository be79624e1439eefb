"""The manual's example of a task runs as it is written."""

import sys

import bodhi_exp
from tests.docs.pages import ROOT, parts_on, save


def test_the_example_runs_in_a_sweep_and_checks_its_settings(bodhi, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setenv("PYTHONPATH", "")
    save(parts_on((ROOT / "docs/own-task.md").read_text()), tmp_path / "my_parts")
    command = ["--config-dir", tmp_path / "my_parts", "task=sizes", f"backbone.name={model_folder('siglip')}"]
    result = bodhi("-m", *command, "codec=none,int4", "epsilon=3")
    sizes = bodhi_exp.load_results(result.folder).set_index("codec")["bytes"]
    assert sizes["none"] > 5 * sizes["int4"] > 0 and "epsilon is not used" in result.output
    assert "task.images=0 must be a whole number" in bodhi(*command, "task.images=0").output
