"""A comparison's table: a row for each layer and defence, over its seeds. It is made from the runs' metrics alone."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bodhi_exp.attacks.scoring.gate import attacks_in
from bodhi_exp.attacks.scoring.scores import LEAKS, NO_CONCLUSION, NOT_DETECTED
from bodhi_exp.reporting.folder import Row, plain_metrics
from bodhi_exp.reporting.spread import Spread, bounds
from bodhi_exp.reporting.tables import has_values
from bodhi_exp.reporting.words import MEASURES, quantity

KEYS = "layer", "defence", "strength"
UNDEFENDED, LAST_LAYER = "none", "last"
UTILITIES = {"utility": "Linear probe's accuracy", "agreement": "Agreement", "accuracy": "Accuracy"}


def row_settings(
    layer: str | None, defence: str, seed: int | str, strength: str = ""
) -> dict[str, str | int]:
    """Return the settings that name one of a comparison's rows."""
    return {"layer": layer or LAST_LAYER, "defence": defence, "strength": strength, "seed": seed}


@dataclass(frozen=True)
class Leak:
    """One measure of leakage: its attack's name and title, and the score's name."""

    name: str
    title: str
    score: str

    @property
    def column(self) -> str:
        """The table's column for this score, such as "reidentify_top1"."""
        return f"{self.name}_{self.score}"

    @property
    def label(self) -> str:
        """The attack and its score in words, for an axis or a header."""
        measure = self.score.removesuffix("_region")
        title = self.title
        if measure != self.score:
            title = "Same-photo region matching" if measure == "top1" else f"{title}, sensitive regions"
        return f"{title}: {MEASURES.get(measure) or quantity(measure).words}"


def _over_seeds(name: str, runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return a metric's mean and interval or, where a mean would flatter the defence, its worst value."""
    values = [run[name] for run in runs if name in run]
    if name.endswith("conclusion"):
        return {name: next(one for one in (LEAKS, NO_CONCLUSION, NOT_DETECTED) if one in values)}
    if name.endswith("smallest_read"):
        return {name: min(values)}
    if len(runs) == 1:
        return {name: values[0]}
    if not all(isinstance(value, Real) for value in values):
        return {name: "; ".join(dict.fromkeys(filter(None, map(str, values))))}
    spread, (low, high) = Spread.of(runs, name), bounds(name)
    if not any(low in run for run in runs):
        return {name: values[0] if len(set(values)) == 1 else spread.mean}
    spread = spread.with_own_intervals(runs, name)
    return {name: spread.mean, low: spread.ci_low, high: spread.ci_high}


def unbeaten(utility: "pd.Series[float]", costs: Sequence["pd.Series[float]"]) -> NDArray[np.bool_]:
    """Mark the settings that no other matches on every axis and betters on one. Intervals play no part."""
    points = np.nan_to_num(np.column_stack([-utility, *costs]).astype(float), nan=np.inf)
    as_good, better = (points[:, None] <= points).all(axis=2), (points[:, None] < points).any(axis=2)
    return np.asarray(~(as_good & better).any(axis=0))


@dataclass(frozen=True)
class Compared:
    """Clients under the same attacks.

    Args:
        rows: One for each client and seed. Their settings are `KEYS` and `seed`.
        first: The names of the attacks that come first.
        preferred: Which of `UTILITIES` to rank by. By default, the first that was measured.
    """

    rows: Sequence[Row]
    first: Sequence[str] = ()
    preferred: str | None = None

    @cached_property
    def _means(self) -> pd.DataFrame:
        groups = defaultdict(list)
        for row in self.rows:
            metrics = {name: value for name, value in plain_metrics(row.metrics).items() if value is not None}
            groups[tuple(row.settings[key] for key in KEYS)].append(metrics)
        lines = []
        for key, runs in groups.items():
            line: dict[str, Any] = dict(zip(KEYS, key, strict=True)) | {"seeds": len(runs)}
            for name in dict.fromkeys(name for run in runs for name in run):
                if name not in line:
                    line |= _over_seeds(name, runs)
            lines.append(line)
        columns = dict.fromkeys(
            [*KEYS, "seeds", "bytes", *(name for row in self.rows for name in row.metrics)]
        )
        table = pd.DataFrame(lines).reindex(columns=list(columns))
        return table.astype({"tuned": bool}) if "tuned" in table else table

    @cached_property
    def leaks(self) -> list[Leak]:
        """Every measure of leakage, with each attack's main one before its others."""
        found = {}
        for row in self.rows:
            for name, metrics in attacks_in(row.metrics).items():
                for score in metrics["scores"].split(","):
                    found[name, score] = Leak(name, metrics["attack_title"], score)
        return sorted(found.values(), key=lambda leak: leak.name not in self.first)

    @cached_property
    def working(self) -> list[Leak]:
        """Those that show a leak somewhere. A score that never does credits no defence."""
        return [leak for leak in self.leaks if self._means[f"{leak.column}_works"].any()]

    @property
    def main_leaks(self) -> list[Leak]:
        """The first of each attack's working measures."""
        firsts: dict[str, Leak] = {}
        for leak in self.working:
            firsts.setdefault(leak.name, leak)
        return list(firsts.values())

    @cached_property
    def utility(self) -> str | None:
        """The column of utility, if any was measured."""
        names = [self.preferred] if self.preferred else UTILITIES
        return next((name for name in names if has_values(self._means, name)), None)

    def doubted(self, leak: Leak) -> "pd.Series[bool]":
        """Mark the rows in which a low score would mislead, as the defence has earned no credit."""
        has_doubt = self._means[f"{leak.name}_doubt"].fillna("").ne("")
        return has_doubt | self._means[f"{leak.name}_conclusion"].eq(NO_CONCLUSION)

    def credited(self, leak: Leak) -> "pd.Series[float]":
        """Return the scores, but the highest of all where a low one would mislead."""
        scores = self._means[leak.column]
        return scores.mask(self.doubted(leak), scores.max())

    @cached_property
    def why_unranked(self) -> str:
        """The reason why no row can be called unbeaten, or "" if there is none."""
        if self.utility is None:
            return "no utility was measured"
        table = self._means
        plain = table[table["defence"] == UNDEFENDED]
        rows = plain if len(plain) else table
        if not (rows[f"{self.utility}_low"] > rows[f"{self.utility}_baseline"]).any():
            return "the utility cannot be told from its baseline, even with no defence"
        return "" if self.working else "no attack works, even with no defence"

    @cached_property
    def table(self) -> pd.DataFrame:
        """Every figure of every client. A score's interval spans that over the seeds and that over the pictures."""
        if self.why_unranked:
            return self._means.assign(unbeaten=False)
        table = self._means
        best = unbeaten(table[self.utility], [table["bytes"], *map(self.credited, self.working)])
        return table.assign(unbeaten=best & table[self.utility].notna())

    def names(self) -> list[str]:
        """Return each row's name: what tells it from the others."""
        has_layers, names = self._means["layer"].nunique() > 1, []
        for layer, defence, strength in self._means[list(KEYS)].astype(str).itertuples(index=False):
            is_implied = strength.startswith(f"{defence} ")  # as "noise" is by "noise 2x"
            parts = layer if has_layers else "", "" if is_implied else defence, strength
            names.append(", ".join(filter(None, parts)))
        return names
