"""What an auditor and its assessors are set to. Configs name this module."""

from dataclasses import dataclass

from bodhi_exp.core.arrays import PRECISIONS
from bodhi_exp.core.errors import at_least, fraction, one_of, require


@dataclass(frozen=True, kw_only=True)
class AuditSettings:
    """How strict an audit is, and how much it samples.

    Args:
        alpha: The most that correct noise may be flagged.
        replicates: Draws of the reference for the assessors' p-values; 0 skips them.
        max_vectors: The assessors' sample of each layer. The residual checks see every vector.
        precision: The format that the noised values were rounded to. By default it is detected.
        shortfall: Also find the smallest shortfall of scale that EMPA flags.
    """

    alpha: float = 0.05
    replicates: int = 99
    max_vectors: int = 512
    precision: str | None = None
    shortfall: bool = False

    def __post_init__(self) -> None:
        require(
            fraction("alpha", self.alpha, 0.05),
            at_least("replicates", self.replicates, 0),
            at_least("max_vectors", self.max_vectors, 1),
            one_of("precision", self.precision or "float32", PRECISIONS),
        )
