"""The manual's examples, run as a reader would type them, with small models under the real ones' names."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from bodhi_exp import load_results
from bodhi_exp.app.main import run
from bodhi_exp.core.geometry import render
from bodhi_exp.data.sample import Sample
from tests.backbones.graphs import Classifier, export
from tests.docs.pages import ROOT, blocks, commands, parts_on, save

RESNET = "timm/resnet18.a1_in1k"
MODELS = {"google/siglip-base-patch16-224": "siglip", "facebook/dinov2-small": "dinov2"}


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys, model_folder, empty_database):
    """Return a function that follows a page from top to bottom, and returns what each step printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setenv("PYTHONPATH", "")
    monkeypatch.setattr("bodhi_exp.backbones.plain.USUAL_SIDE", 96)  # for the examples' real ResNet
    torch.manual_seed(0)
    for name, kind in MODELS.items():
        shutil.copytree(model_folder(kind), name)
    for number, photo in enumerate(Sample().photos()):
        (folder := Path("photos", "indoor" if number % 2 else "outdoor")).mkdir(parents=True, exist_ok=True)
        photo.load().save(folder / f"{number}.jpg")
    Path("outputs").mkdir()
    shutil.copy(empty_database, "outputs")

    def steps(text, extra=lambda words: []):
        save(parts_on(text), Path("my_parts"))
        for language, content in blocks(text):
            if language == "python" and not content.startswith("# my_parts"):
                exec(content, {})
                yield capsys.readouterr().out
            for words in commands(content) if language == "sh" else ():
                status, printed = run([*words, *extra(words)]), "".join(capsys.readouterr())
                assert status == 0, printed
                yield printed

    return lambda *arguments: list(steps(*arguments))


def test_the_readme(follow, real_weights):
    real_weights(RESNET)
    page = (ROOT / "README.md").read_text()
    attack, audit, sweep, grid = follow(page, lambda words: ["dry_run=true"] * ("-m" not in words))
    assert re.search(r"reidentify +leaks", attack) and audit == "consistent\n"
    assert "4 of 4 cells finished" in sweep and "135 of 135 cells are ready" in grid


def test_the_walkthrough(follow):
    first, faulty, attack, _, table, own = follow(
        (ROOT / "docs/walkthrough.md").read_text(),
        lambda words: ["backbone.size=48"] * ("backbone=dinov2" in words),
    )
    promised = re.search(r"^Consistent.*", (ROOT / "README.md").read_text(), re.M)[0]
    assert promised in first and Path("first/report.html").is_file()
    assert "Mismatch" in faulty and "seed reused" in " ".join(faulty.split())
    assert all(re.search(rf"\b{line}\b", attack) for line in ("top1", "top1_baseline", "conclusion"))
    assert all(Path("noise", name).is_file() for name in ("report.html", "summary.pdf", "summary.tex"))
    assert "Conclusion" in Path("noise/summary.tex").read_text()
    assert len(re.findall(r"\b(?:1|16) +[01]\.\d", table)) == 6
    assert re.search(r"conclusion\W+leaks", own)
    sizes = [
        json.loads(path.read_text()).get("bytes") for path in Path("outputs/runs").glob("*/metrics.json")
    ]
    small, large = sorted(filter(None, sizes))
    assert large == 4 * small


def test_attacking_ones_own_encoder(follow, real_weights):
    real_weights(RESNET)
    page = (ROOT / "docs/attacks.md").read_text()
    in_python, command = follow(page[page.index("## Your own encoder") : page.index("## Threat models")])
    assert re.search(r"reidentify +leaks", in_python) and Path("leakage/report.html").is_file()
    assert re.search(r"top1_baseline\W+0.125", command)


def test_shipping_a_model(follow):
    export("camera.onnx", ("n", 3, 28, 48))
    Path("messages").mkdir()
    for path in Path("photos").glob("*/*.jpg"):
        maps = Classifier().stem(render(Image.open(path), (28, 48)) / 255).detach()
        np.save(f"messages/{path.stem}.npy", (50 * maps).to(torch.int8).numpy())
    page = (ROOT / "docs/shipping.md").read_text().replace("layer2", "stem").replace("layer3", "block")
    job, _, _, gated = follow(page)
    assert (
        "block, int4" in job and 0 <= float(job.split()[-1]) <= 1 and Path("choices/comparison.tex").is_file()
    )
    assert "No score is higher" in gated
    exec(next(source for _, source in blocks(page) if "def test_" in source), names := {})
    names["test_the_model_leaks_no_more_than_the_approved_one"]()


def test_comparing_a_new_defence_over_three_seeds(follow, monkeypatch):
    model = Classifier()
    model.layer2 = model.block
    del model.block
    model.forward = lambda pixels: model.head(model.layer2(model.stem(pixels)).mean(dim=(2, 3)))
    monkeypatch.setattr("timm.create_model", lambda *_, **__: model)
    page = (ROOT / "docs/frontier.md").read_text().replace('effort="quick"', 'size=16, attacks="reidentify"')
    (printed,) = follow(page[: page.index("## From the command line")])
    assert "mine" in printed and len(load_results("paper")) == 12
    assert all(Path("paper", f"comparison.{kind}").is_file() for kind in ("csv", "tex", "pdf"))
