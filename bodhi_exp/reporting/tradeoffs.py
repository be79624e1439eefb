"""The frontier's axes, and which settings no other beats on them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bodhi_exp.attacks.base import Attack
from bodhi_exp.attacks.scoring.scores import Score
from bodhi_exp.reporting.attack import MEASURES


@dataclass(frozen=True)
class Leak:
    """One measure of leakage: its attack, that attack's name in the table, and its score without any defence."""

    name: str
    attack: Attack
    undefended: Score

    @property
    def column(self) -> str:
        """The frontier's column for this score, such as "reidentify_top1"."""
        return f"{self.name}_{self.undefended.name}"

    @property
    def label(self) -> str:
        """The attack and its score in words, for an axis or a header."""
        measure = self.undefended.name.removesuffix("_region")
        region = measure != self.undefended.name
        part = ", sensitive regions" if region else ""
        title = "Same-photo region matching" if region and measure == "top1" else self.attack.title + part
        words = {**self.attack.labels, **MEASURES, "recovered": "share recovered"}
        return f"{title}: {words.get(measure, measure)}"

    def doubted(self, table: pd.DataFrame) -> "pd.Series[bool]":
        """Mark the settings at which a low score would mislead, as the defence earns no credit."""
        return table[f"{self.name}_doubt"].fillna("") != ""

    def credited(self, table: pd.DataFrame) -> "pd.Series[float]":
        """Return the scores, but no less than the undefended one where a low score would mislead."""
        scores = table[self.column]
        return scores.mask(self.doubted(table), scores.clip(lower=self.undefended.estimate.value))


@dataclass(frozen=True)
class Usefulness:
    """The frontier's axis of accuracy: its label, and its baseline with nothing sent.

    `target` says in words what a linear probe predicts, if the accuracy is a probe's.
    """

    label: str
    baseline_name: str
    baseline: float
    target: str = ""


def unbeaten(accuracy: "pd.Series[float]", costs: Sequence["pd.Series[float]"]) -> NDArray[np.bool_]:
    """Mark the settings that no other matches on every axis and betters on one. Intervals play no part."""
    points = np.nan_to_num(np.column_stack([-accuracy, *costs]).astype(float), nan=np.inf)
    as_good, better = (points[:, None] <= points).all(axis=2), (points[:, None] < points).any(axis=2)
    return np.asarray(~(as_good & better).any(axis=0))
