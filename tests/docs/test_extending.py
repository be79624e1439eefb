"""The manual's own attack, run as a reader would."""

import re
from pathlib import Path

import pandas as pd

from tests.docs.pages import ROOT
from tests.docs.test_examples import follow  # noqa: F401


def test_ones_own_attack(follow):  # noqa: F811
    page = (ROOT / "docs/extending.md").read_text()
    few = ["task.attacks.reidentify=null", "task.attacks.attribute=null", "task.defences.divprune=null"]
    few += ["task.defences.random=null", "task.defences.noise.noise=[100]", "+task.attacks.mine.side=32"]
    in_python, command, _ = follow(
        page[page.index("## Your own attack") :],
        lambda words: ["backbone.size=48", *(few if "task=frontier" in words else [])],
    )
    assert re.fullmatch(r"leaks \d\d\.\d+\n", in_python)
    assert all(
        re.search(rf"\b{line}\b", command) for line in ("conclusion", "psnr_baseline", "psnr_undefended")
    )
    (table,) = map(pd.read_csv, Path("outputs/runs").glob("*/frontier.csv"))
    assert table["mine_psnr"][0] > table["mine_psnr"][1]
