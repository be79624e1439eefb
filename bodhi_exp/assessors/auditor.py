"""The settings of an audit and of its assessors. Configs name this module."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from bodhi_exp.core.arrays import PRECISIONS
from bodhi_exp.core.constraints import Checked, Count, CountOrZero, Fraction, Positive, ShareBelowOne
from bodhi_exp.core.errors import one_of

Alpha = Annotated[Fraction, Field(description="lie strictly between 0 and 1, such as alpha=0.05")]
Tolerance = Annotated[
    ShareBelowOne | Annotated[Sequence[ShareBelowOne], Field(min_length=2, max_length=2)],
    Field(description="be a share below 1, or two: too little and too much, as in [0,0.01]"),
]


@dataclass(frozen=True, kw_only=True)
class AuditSettings(Checked):
    """How strict an audit is, and how much it samples.

    Args:
        alpha: The most that correct noise may be flagged.
        replicates: Draws of the reference for the assessors' p-values; 0 skips them.
        max_vectors: The assessors' sample of each layer. The residual checks see every vector.
        precision: The format that the noised values were rounded to. By default it is detected.
        grid: The widest step of any even grid that they were rounded to. By default it is detected.
        tolerance: The shares of too little and of too much noise that are forgiven, or one share for both.
        shortfall: Also find the smallest shortfall of scale that EMPA flags.
    """

    alpha: Alpha = 0.05
    replicates: CountOrZero = 99
    max_vectors: Count = 512
    precision: str | None = None
    grid: Positive | None = None
    tolerance: Tolerance = (0.0, 0.01)
    shortfall: bool = False

    def conditions(self) -> list[tuple[object, str]]:
        return [one_of("precision", self.precision or "float32", PRECISIONS)]

    @property
    def _shares(self) -> Sequence[float]:
        return self.tolerance if isinstance(self.tolerance, Sequence) else (self.tolerance, self.tolerance)

    @property
    def forgiven(self) -> tuple[float, float]:
        """The least and the most multiple of the declared scale that count as correct."""
        return 1 - self._shares[0], 1 + self._shares[1]
