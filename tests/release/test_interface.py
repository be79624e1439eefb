"""What a release's configs and manual name still works."""

import inspect
import json
import math
import re
import shutil
import sys
from pkgutil import resolve_name

import pytest
import transformers
import yaml
from hydra.utils import get_object

import bodhi_exp
from bodhi_exp.app.config.builder import parameters
from bodhi_exp.app.config.overrides import expand
from bodhi_exp.app.config.sources import CONF, PRESETS
from tests.docs.pages import PAGES, blocks, commands, parts_on, save
from tests.docs.reference_tables import headed, listed, quoted
from tests.docs.test_examples import RESNET, follow  # noqa: F401
from tests.release.commands import DATA, DTP, MODEL
from tests.release.conftest import FIRST, SECOND, of


def manual(release):
    return "\n".join(page.read_text() for page in sorted(release.glob("docs/**/*.md")))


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


def commands_on(text):
    script = "\n".join(content for language, content in blocks(text) if language in ("", "sh", "bash"))
    return {tuple(words) for words in commands(script)}


def test_every_command_of_the_manual_composes(release, compose):
    """Today's manual has the same test, so the commands that it still holds are left to that."""
    found = commands_on(manual(release))
    for words in sorted(found - commands_on("".join(page.read_text() for page in PAGES))):
        overrides = [word for word in words if word != "-m"]
        if all("=" in word and not word.endswith(("=optuna", "=NAME")) for word in overrides):
            preset = compose([o for o in overrides if o.startswith("experiment=")]).hydra.sweeper.params
            assert compose(expand(overrides, dict(preset or {}))[-1]).task, words
    assert len(found) > 30


@of(FIRST)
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
    assert math.prod(names["pruner"].vlm.grid) == len(names["pruned"].mask) and callable(
        names["pruner"].apply
    )
    assert names["pruner"].vlm.generate([names["pruned"].prompt]) == [
        names["pruner"].answer("photo.jpg", "What is on the table?")
    ]


@of(SECOND)
def test_the_functions_and_members_in_its_reference_take_the_same_arguments(release):
    text = (release / "docs/reference/python.md").read_text()
    signatures = re.findall(r"```python\n(def (\w+).*?)```", text, re.S)
    for source, name in signatures:
        exec(source, written := {})
        old, new = (inspect.signature(f).parameters for f in (written[name], getattr(bodhi_exp, name)))
        for place, (key, parameter) in enumerate(old.items()):
            assert key in new and (parameter.kind == parameter.KEYWORD_ONLY or list(new)[place] == key), name
        assert all(new[key].default is not new[key].empty for key in new.keys() - old.keys()), name
    classes = [part for section in headed(text, 2).values() for part in headed(section, 3).values()]
    for part in classes:
        kind = resolve_name(quoted(part)[0])
        annotated = {name for base in kind.__mro__ for name in inspect.get_annotations(base)}
        for name in (entry.partition("(")[0] for entry in listed(part, "Member")):
            assert hasattr(kind, name) or name in annotated, (kind, name)
    assert len(signatures) == 9 and len(classes) > 20


@of(SECOND)
def test_the_examples_that_the_manual_has_changed_since_still_run(release, request, real_weights):
    """The manual's own tests run the others. A fragment, which imports nothing, cannot run by itself."""
    today, pages = "".join(page.read_text() for page in PAGES), manual(release)
    for name, source in parts_on(pages).items():
        if name.endswith(".py") and source not in today:
            exec(source, {"__name__": __name__})
    save(parts_on(pages), release.parent / "my_parts")  # where `follow` works
    for page in sorted(release.glob("docs/*.md")):
        for language, source in blocks(page.read_text()):
            if language == "python" and re.match("(import|from) ", source) and source not in today:
                if "resnet" in source or "load_encoder" in source:
                    real_weights(RESNET)
                assert all(request.getfixturevalue("follow")(f"```python\n{source}```")), source


@pytest.fixture
def parts(release, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setenv("PYTHONPATH", "")
    save(parts_on(manual(release)), release / "my_parts")
    return ["--config-dir", "my_parts"]


@of(FIRST)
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
