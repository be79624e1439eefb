"""The manual's examples, run as a reader would type them, with small models under the real ones' names."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from timm.models.resnet import BasicBlock, ResNet

from benchmarks import depths
from bodhi_exp import compare_defences, load_results
from bodhi_exp.app.config.overrides import expand
from bodhi_exp.app.main import run
from bodhi_exp.backbones.plain import PlainBackbone
from bodhi_exp.core.geometry import render
from bodhi_exp.data.sample import Sample
from tests.backbones.graphs import Classifier, export
from tests.docs.pages import PAGES, ROOT, blocks, commands, parts_on, save
from tests.pruning.small_run import trained
from tests.vlm.tiny import tiny_folder

RESNET = "timm/resnet18.a1_in1k"
MODELS = {"google/siglip-base-patch16-224": "siglip", "facebook/dinov2-small": "dinov2"}
SMALLER = {"backbone=dinov2": ["backbone.size=48"], "backbone=timm": ["backbone.size=32"]}


def page(name, start="", end=None):
    text = (ROOT / name).read_text()
    return text[text.index(start) : text.index(end) if end else None]


def assert_labels_are_printed(text, printed):
    """A page shows what the real models print. Small ones give other figures, under the same labels."""
    shown = next(content for language, content in blocks(text) if language == "text")
    labels = re.findall(r"^│ ([a-z]\w+) ", shown, re.M)
    assert labels and not [label for label in labels if not re.search(rf"\b{label}\b", printed)]


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys, model_folder, empty_database):
    """Return a function that follows a page from top to bottom, and returns what each step printed.

    Its `extra` gives a command's further settings, or None to leave it out. One with a folder of the reader's
    own, such as DIR, is left out too. `test_pages.py` composes all of those.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setenv("PYTHONPATH", "")
    monkeypatch.setattr("bodhi_exp.backbones.plain.USUAL_SIDE", 64)  # for the examples' ResNets
    torch.manual_seed(0)
    for name, kind in MODELS.items():
        shutil.copytree(model_folder(kind), name)
    for number, photo in enumerate(Sample().photos()):
        folder = Path("photos", "indoor" if number % 2 else "outdoor")
        folder.mkdir(parents=True, exist_ok=True)
        photo.load().resize((128, 128)).save(folder / f"{number}.jpg")
    Path("outputs").mkdir()
    shutil.copy(empty_database, "outputs")

    def steps(text, extra=lambda words: [], status=0):
        save(parts_on(text), Path("my_parts"))
        for language, content in blocks(text):
            if language == "python" and not content.startswith("# my_parts"):
                exec(content, {})
                yield capsys.readouterr().out
            for words in commands(content) if language == "sh" else ():
                added = extra(words)
                if added is None or any(word.endswith("DIR") for word in words):
                    continue
                smaller = [setting for word in words for setting in SMALLER.get(word, [])]
                ended, printed = run([*words, *added, *smaller]), "".join(capsys.readouterr())
                assert ended == status, printed
                yield printed

    return lambda *arguments, **options: list(steps(*arguments, **options))


@pytest.fixture
def small_resnet(monkeypatch):
    """`timm.create_model` gives a small classifier with a `layer2`."""
    model = Classifier()
    model.layer2 = model.block
    del model.block
    model.forward = lambda pixels: model.head(model.layer2(model.stem(pixels)).mean(dim=(2, 3)))
    monkeypatch.setattr("timm.create_model", lambda *_, **__: model)


@pytest.fixture
def small_vlm(tmp_path_factory):
    name = tiny_folder(tmp_path_factory, "llava")
    return [
        "vlm=llava",
        f"vlm.name={name}",
        "vlm.dtype=float32",
        "vlm.system_prompt=''",
        "vlm.max_new_tokens=1",
    ]


@pytest.fixture
def arrays(follow):
    clean = np.random.default_rng(0).normal(size=(200, 32))
    np.savez("a.npz", layer=clean)
    np.savez("b.npz", layer=clean + np.random.default_rng(1).normal(0, 2, clean.shape))


def test_every_page_with_python_is_followed():
    followers = Path(__file__).read_text() + (ROOT / "tests/audit/test_blackbox.py").read_text()
    with_python = {path.relative_to(ROOT).as_posix() for path in PAGES if "```python" in path.read_text()}
    with_python.remove("docs/reference/python.md")  # its blocks are signatures
    assert not [name for name in with_python if f'"{name}"' not in followers]


def test_the_readme(follow, small_resnet, request):
    def extra(words):
        return ["dataset.limit=2", "replicates=0"] if "-m" in words else ["dry_run=true", "K=2", "seed=0"]

    sweep, grid, attack, audit = follow(page("README.md"), extra)
    assert "4 of 4 cells finished" in sweep and "9 of 9 cells are ready" in grid
    assert re.search(r"reidentify +leaks", attack) and audit == "consistent\n"
    swept = request.getfixturevalue("compose")(["experiment=ablation_grid"]).hydra.sweeper.params
    assert len(expand([], dict(swept))) == 135 and "135 runs" in page("README.md")


def test_the_first_picture_shows_what_the_reader_read(tmp_path, monkeypatch, capsys):
    backbone = PlainBackbone(Classifier(), size=32)
    monkeypatch.setitem(depths.MODELS, "resnet18", (backbone, ["stem"]))
    drawn, figure_of = [], depths.figure_of
    monkeypatch.setattr(depths, "figure_of", lambda panels: drawn.append(figure_of(panels)) or drawn[0])
    depths.main(tmp_path / "new/depths.jpg")
    printed, read = (re.sub(r"\D", "", line) for line in capsys.readouterr().out.splitlines()[:2])
    digits = drawn[0].axes[-1].texts[1:]
    assert "".join(digit.get_text() for digit in digits) == read != printed
    assert [digit.get_color() == "black" for digit in digits] == list(map(str.__eq__, read, printed))
    assert Image.open(tmp_path / "new/depths.jpg").format == "JPEG"


def test_checking_noise(follow, arrays):
    text = page("docs/check-noise.md")
    features, files, faulty, black_box = follow(
        text,
        lambda words: ["replicates=0"] if "dataset=arrays" in words else ["replicates=0", "dataset.limit=2"],
    )
    assert f"```text\n{features}```" in text and "Consistent" in files
    assert "Mismatch" in faulty and "seed reused" in " ".join(faulty.split())
    assert black_box.startswith("violated")
    (default,) = follow("```sh\npython run.py dataset.limit=2 replicates=0 hydra.run.dir=first\n```")
    assert re.search(r"^Consistent.*", page("README.md"), re.M)[0] in default
    assert "annotated_clean_share" in default and Path("first/report.html").is_file()


def test_reading_print_from_a_built_in_encoder(follow, real_weights):
    real_weights(RESNET)
    text = page("docs/leakage.md", end="## Attack your own")
    (printed,) = follow(text)
    assert_labels_are_printed(text, printed)


def test_attacking_ones_own_encoder_and_captured_messages(follow, small_vlm, monkeypatch):
    def narrow_resnet(name, pretrained, **options):
        return ResNet(BasicBlock, (1, 1, 1, 1), channels=(8, 8, 16, 16), **options)

    monkeypatch.setattr("timm.create_model", narrow_resnet)
    Path("messages").mkdir()
    for path in Path("photos").glob("*/*.jpg"):
        maps = Classifier().stem(render(Image.open(path), (28, 48)) / 255).detach()
        np.save(f"messages/{path.stem}.npy", (50 * maps).to(torch.int8).numpy())
    text = page("docs/leakage.md", "## Attack your own").replace("+ torch.randn", "+ 0.001 * torch.randn")
    own, captured, _ = follow(text, lambda words: [*small_vlm, "dry_run=true"])
    assert re.search(r"reidentify +leaks", own) and Path("leakage/report.html").is_file()
    assert "inversion" in captured
    (by_file,) = follow(page("docs/reference/models.md", "## Your own encoder"))
    assert re.search(r"top1_baseline\W+0.125", by_file)
    assert run(["--config-dir", "my_parts", "task=attack", "backbone=mine_384", "dry_run=true"]) == 0


def test_choosing_a_cut(follow, real_weights, monkeypatch):
    real_weights(RESNET)
    monkeypatch.setattr("bodhi_exp.client.codecs.Pca.public_pictures", lambda *_: 0)  # adds no views
    text = page("docs/choose-defence.md", end="## Which defence")
    (printed,) = follow(text, lambda words: ["task.timed_questions=0", "dataset.limit=4"])
    (table,) = map(pd.read_csv, Path("outputs/runs").glob("*/frontier.csv"))
    header, _, *rows = re.findall(r"^\|(.*)\|$", text, re.M)
    assert set(re.findall(r"`(\w+)`", header)) <= set(table) and "Legibility" in printed
    assert [row.split()[:3:2] for row in rows] == table[["layer", "defence"]].to_numpy().tolist()


def test_looking_at_a_redaction_and_comparing_a_new_defence(follow, small_resnet):
    Image.new("RGB", (64, 64), "white").save("receipt.jpg")
    text = page("docs/choose-defence.md", "## Which defence", "## Read the table")
    _, printed = follow(text.replace('effort="quick"', 'size=16, attacks="reidentify"'))
    assert Image.open("sent.png").size == (64, 64)
    assert "mine" in printed and len(load_results("paper")) == 12
    assert all(Path("paper", f"comparison.{kind}").is_file() for kind in ("csv", "tex", "pdf"))


def test_gating_on_the_command_line(follow, real_weights):
    real_weights(RESNET)
    text = page("docs/gate.md", end="## Gate a model")
    follow(text, lambda words: None if "worse_than=approved" in words else [])
    # The tests' attackers are too weak to tell two layers apart, so the approved score is lowered.
    metrics = json.loads(Path("approved/metrics.json").read_text())
    shutil.rmtree("approved")
    lowered = metrics | {"digits": -1, "digits_low": -1, "digits_high": -1}
    save({"metrics.json": json.dumps(lowered)}, Path("approved"))
    (printed,) = follow(text, lambda words: [] if "worse_than=approved" in words else None, status=1)
    assert "It leaks more than the earlier result" in printed
    assert_labels_are_printed(text, printed)


def test_gating_an_onnx_file_and_noise(follow, arrays):
    export("camera.onnx", ("n", 3, 28, 48))
    text = page("docs/gate.md", "## Gate a model").replace("layer3", "block")
    result, _, audit, black_box = follow(
        text, lambda words: ["task.trials=500" if "task=audit_mechanism" in words else "replicates=0"]
    )
    assert "camera" in result and "Consistent" in audit and "not_refuted" in black_box
    exec(next(source for _, source in blocks(text) if "def test_" in source), names := {})
    names["test_the_model_leaks_no_more_than_the_approved_one"]()
    cuts = compare_defences("camera.onnx", "photos", ["int4"], ["stem", "block"], attacks="reidentify").table
    assert len(cuts) == 4 and cuts["agreement"].between(0, 1).all()


def test_pruning_and_fine_tuning(follow, small_vlm, tmp_path_factory):
    shutil.copytree(trained(tmp_path_factory)[0], "dtp")
    shutil.copytree(tiny_folder(tmp_path_factory, "llava"), "HuggingFaceTB/SmolVLM-256M-Instruct")
    shutil.copy("photos/indoor/1.jpg", "photo.jpg")
    text = page("docs/prune-and-tune.md")
    quick = ["dataset.limit=2", "task.timed_questions=0", "task.examples=0"]
    pruned, own_model, tuned = follow(
        text, lambda words: [*small_vlm, *(quick if "task=prune" in words else ["dry_run=true"])]
    )
    assert_labels_are_printed(text, pruned)
    assert "torch.Size" in own_model and "estimated_memory_gb" in tuned


def test_a_sweep_to_a_figure(follow):
    sweep, table = follow(page("docs/sweeps.md"), lambda words: [] if "task=attack" in words else None)
    assert "6 of 6 cells finished, with backbone=dinov2" in sweep
    assert all(Path("noise", name).is_file() for name in ("report.html", "summary.pdf", "summary.tex"))
    assert "Conclusion" in Path("noise/summary.tex").read_text()
    assert len(re.findall(r"\b(?:1|16) +[01]\.\d", table)) == 6


def test_ones_own_defence_and_attack(follow):
    few = ["task.attacks.reidentify=null", "task.attacks.attribute=null", "task.attacks.inversion=null"]
    few += ["compare=[noise]", "task.defences.noise.noise=[100]", "+task.attacks.mine.side=32"]
    text = page("docs/extending.md")
    signs, in_python, command, _ = follow(
        text, lambda words: few if "task=frontier" in words else ["+attack.side=32"] * ("codec=int4" in words)
    )
    assert_labels_are_printed(text, signs)
    assert re.search(r"conclusion\W+leaks", signs) and re.fullmatch(r"leaks \d\d\.\d+\n", in_python)
    assert all(
        re.search(rf"\b{line}\b", command) for line in ("conclusion", "psnr_baseline", "psnr_undefended")
    )
    (table,) = map(pd.read_csv, Path("outputs/runs").glob("*/frontier.csv"))
    assert table["mine_psnr"][0] > table["mine_psnr"][1]
    sizes = [json.loads(path.read_text())["bytes"] for path in Path("outputs/runs").glob("*/metrics.json")]
    assert max(sizes) / 4 in sizes


def test_ones_own_policy_row_and_task(follow, small_vlm, bodhi):
    """The page's mechanism and its stage are run in `test_command.py` and `test_own_parts.py`."""

    def extra(words):
        if "task=prune" in words:
            return [*small_vlm, "dataset.limit=2", "task.timed_questions=0", "task.examples=0"]
        if "experiment=frontier" in words:
            return [*small_vlm, "compare=[mine]", "dry_run=true"]
        return ["epsilon=3", "hydra.sweep.dir=sizes"]

    pruned, rows, task = follow(page("docs/reference/components.md", "## A pruning policy"), extra)
    assert "longest" in pruned.lower() and "mine" in rows and "epsilon is not used" in task
    sizes = load_results("sizes").set_index("codec")["bytes"]
    assert sizes["none"] > 5 * sizes["int4"] > 0
    refused = bodhi("--config-dir", "my_parts", "task=sizes", "task.images=0")
    assert "task.images=0 must be a whole number" in refused.output
