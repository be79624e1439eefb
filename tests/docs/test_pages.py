"""What holds for every page of the manual."""

import re

import pytest

from bodhi_exp.app.config.overrides import expand
from tests.docs.pages import PAGES, ROOT, blocks, commands

SOURCES = ROOT, ROOT / "bodhi_exp"
GUIDES = [
    page for page in sorted(ROOT.glob("docs/*.md")) if page.stem not in ("architecture", "how-it-works")
]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    """Return the headings' anchors, by GitHub's rule."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@every_page
def test_its_links_lead_somewhere(page):
    broken = [(to, at) for to, at in links(page) if not to.exists() or (at and at not in anchors(to))]
    assert not broken


def test_every_page_and_picture_is_linked_to():
    linked = {target for page in PAGES for target, _ in links(page) if target != page}
    assert {*PAGES, *ROOT.glob("docs/images/*")} - linked == {ROOT / "README.md"}


@pytest.mark.parametrize("guide", GUIDES, ids=lambda page: page.name)
def test_a_guide_is_short_and_opens_with_a_command_and_its_output(guide):
    opening = guide.read_text().partition("\n## ")[0]
    *_, command, output = (language for language, _ in blocks(opening))
    assert command in ("sh", "python") and output == "text"
    assert len(guide.read_text().split()) < 1200


def test_the_architectures_diagram_names_files_that_exist():
    (_, diagram), *_ = blocks((ROOT / "docs/architecture.md").read_text())
    named = re.findall(r"[\w/]+\.py", diagram)
    assert named and not [name for name in named if not (ROOT / "bodhi_exp" / name).is_file()]


@every_page
def test_the_source_files_that_it_names_exist(page):
    named = re.findall(r"`(\w+/[\w/]*(?:\.py|\.yaml)|\w+/\w+/)`", prose(page))
    ours = [name for name in named if any((top / name.split("/")[0]).is_dir() for top in SOURCES)]
    assert not [name for name in ours if "NAME" not in name and not any((t / name).exists() for t in SOURCES)]


@every_page
def test_its_commands_compose(page, compose):
    script = "\n".join(content for language, content in blocks(page.read_text()) if language in ("", "sh"))
    for words in commands(script):
        overrides = [word for word in words if word != "-m"]
        # Flags and Optuna's ranges have tests of their own, and NAME is the reader's choice.
        if all("=" in word and not word.endswith(("=optuna", "=NAME")) for word in overrides):
            presets = [word for word in overrides if word.startswith("experiment=")]
            swept = compose(presets).hydra.sweeper.params if presets else None
            assert compose(expand(overrides, dict(swept or {}))[-1]).task, words
