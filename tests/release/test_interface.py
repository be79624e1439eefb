"""What a release's configs and manual name still works."""

import json
import re
import shlex
import shutil
import sys

import pytest
import transformers
import yaml
from hydra.utils import get_object

from bodhi_exp.app.config.builder import parameters
from bodhi_exp.app.config.overrides import expand
from bodhi_exp.app.config.sources import CONF, PRESETS
from tests.docs.pages import parts_on, save
from tests.release.commands import DATA, DTP, MODEL


def manual(release):
    return "\n".join(page.read_text() for page in sorted(release.glob("docs/*.md")))


def nodes(tree):
    if isinstance(tree, dict):
        yield tree
        for value in tree.values():
            yield from nodes(value)


def test_every_option_and_target_exists_and_takes_its_settings(release):
    files = [*release.glob("conf/**/*.yaml"), *release.glob("experiments/*.yaml")]
    for path in files:
        top, *rest = path.relative_to(release).parts
        assert (CONF if top == "conf" else PRESETS).joinpath(*rest).is_file()
        for node in nodes(yaml.safe_load(path.read_text())):
            if "_target_" in node:
                assert {key for key in node if key[0] != "_"} - {"defaults"} <= set(
                    parameters(get_object(node["_target_"]))
                )
    assert len(files) > 100


def test_every_path_that_the_manual_names_can_be_imported(release):
    text = manual(release)
    paths = set(re.findall(r"bodhi_exp(?:\.\w+)+", text))
    paths |= {f"bodhi_exp.{module.replace('/', '.')}" for module in re.findall(r"`(\w+/\w+)\.py`", text)}
    assert len(paths) > 12 and all(get_object(path) for path in paths)


def test_every_command_of_the_manual_composes(release, compose):
    text = re.sub(r"\\\n\s*", "", manual(release))
    for name, value in re.findall(r'^(\w+)="(.*?)"', text, re.M):
        text = text.replace(f"${name}", value)
    commands = [
        shlex.split(line, comments=True)
        for line in re.findall(r"^(?:python run.py|bodhi-exp) ([\w-]*=?.*)", text, re.M)
    ]
    commands = [
        words
        for words in commands
        if "--config-dir" not in words and all("=" in w or w == "-m" for w in words)
    ]
    for words in commands:
        overrides = [word for word in words if word != "-m"]
        preset = compose([o for o in overrides if o.startswith("experiment=")]).hydra.sweeper.params
        assert compose(expand(overrides, dict(preset or {}))[-1]).task, words
    assert len(commands) > 30


def test_its_python_examples_run(release, capsys, monkeypatch):
    readme, pruning = ((release / "docs" / name).read_text() for name in ("README.md", "pruning.md"))
    exec(re.search(r"```python\n(.*?)```", readme, re.S)[1], {})
    assert capsys.readouterr().out.startswith("mismatch")

    # The example's files and model, at a small size.
    origin = json.loads((release / "origin.json").read_text())["root"]
    config = shutil.copytree(release / "runs/pruner/checkpoint", release / "dtp") / "config.json"
    config.write_text(config.read_text().replace(f"{origin}/", f"{release}/"))
    shutil.copy(release / "data/labels/other/0.png", release / "photo.jpg")
    load = transformers.AutoModelForImageTextToText.from_pretrained
    monkeypatch.setattr(
        transformers.AutoModelForImageTextToText, "from_pretrained", lambda _: load("models/llava")
    )
    exec(re.search(r"```python\n(.*?)```", pruning, re.S)[1], names := {})
    assert names["pruned"].prompt.visual.tokens.shape == (names["pruned"].mask.sum(), 32)
    assert names["pruner"].vlm.token_count == len(names["pruned"].mask) and callable(names["pruner"].apply)
    assert names["pruner"].vlm.generate([names["pruned"].prompt]) == [
        names["pruner"].answer("photo.jpg", "What is on the table?")
    ]


@pytest.fixture
def parts(release, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setenv("PYTHONPATH", "")
    save(parts_on(manual(release)), release / "my_parts")
    return ["--config-dir", "my_parts"]


def test_its_own_mechanism_and_its_own_defence_run(bodhi, parts):
    assert bodhi(*parts, "dataset=synthetic", "mechanism=uniform").metrics["verdict"] == "mismatch"
    others = ("random", "fixed", "divprune", "dtp_blanked", "noise", "dtp_noise")
    fewer = [
        *(f"task.defences.{name}=null" for name in others),
        "task.attacks.inversion=null",
        "task.defences.dtp.keep=[0.4]",
    ]
    frontier = ["experiment=frontier", *MODEL, *DATA, *DTP[1:], *fewer]
    assert bodhi(*parts, *frontier, "+defence@task.defences.mine=zip_and_noise").metrics["settings"] == 6
