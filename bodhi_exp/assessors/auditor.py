"""The settings of an audit and of its assessors. Configs name this module."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

from bodhi_exp.core.arrays import PRECISIONS
from bodhi_exp.core.errors import at_least, fraction, one_of, positive, require


@dataclass(frozen=True, kw_only=True)
class AuditSettings:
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

    alpha: float = 0.05
    replicates: int = 99
    max_vectors: int = 512
    precision: str | None = None
    grid: float | None = None
    tolerance: float | Sequence[float] = (0.0, 0.01)
    shortfall: bool = False

    def __post_init__(self) -> None:
        require(
            fraction("alpha", self.alpha, 0.05),
            at_least("replicates", self.replicates, 0),
            at_least("max_vectors", self.max_vectors, 1),
            one_of("precision", self.precision or "float32", PRECISIONS),
            positive("grid", 1 if self.grid is None else self.grid),
            (
                len(shares := self._shares) == 2
                and all(isinstance(x, Real) and 0 <= float(x) < 1 for x in shares),
                f"tolerance={self.tolerance} must be a share below 1, or two: too little and too much, as in [0,0.01].",
            ),
        )

    @property
    def _shares(self) -> Sequence[float]:
        return self.tolerance if isinstance(self.tolerance, Sequence) else (self.tolerance, self.tolerance)

    @property
    def forgiven(self) -> tuple[float, float]:
        """The least and the most multiple of the declared scale that count as correct."""
        return 1 - self._shares[0], 1 + self._shares[1]
