"""The defences that the frontier compares."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import product

from bodhi_exp.core.errors import require
from bodhi_exp.mechanisms.base import Mechanism
from bodhi_exp.pruning.base import Policy
from bodhi_exp.pruning.baselines import KeepAll
from bodhi_exp.pruning.checkpoint import Checkpoint
from bodhi_exp.pruning.dtp import TrainedSettings


@dataclass(frozen=True, kw_only=True)
class SharedPruner(TrainedSettings):
    """The settings of every trained policy among the defences. With no checkpoint, one is trained."""

    def fingerprint(self) -> str:
        return Checkpoint.load(self.checkpoint).fingerprint() if self.checkpoint else "none"


@dataclass(frozen=True, kw_only=True)
class Defence:
    """One defence at every combination of its strengths.

    Args:
        pruning: A policy; or, with `_partial_`, a trained one that awaits the shared settings.
        keep: Shares of the tokens to keep. With none, the policy stays as it is set.
        noise: Standard deviations of the noise, as multiples of the visual tokens' spread.
        mechanism: In place of the run's. With `noise` it is a dataclass whose `scale` is set; without,
            it is applied as it is.
    """

    pruning: Policy | Callable[..., Policy] = field(default_factory=KeepAll)
    keep: Sequence[float] = ()
    noise: Sequence[float] = ()
    mechanism: Mechanism | None = None

    def __post_init__(self) -> None:
        require(
            (
                all(0 < share <= 1 for share in self.keep),
                f"A defence's keep={self.keep} must lie above 0, up to 1.",
            ),
            (
                all(0 < ratio < math.inf for ratio in self.noise),
                f"A defence's noise={self.noise} must lie above 0.",
            ),
        )

    @property
    def needs_pruner(self) -> bool:
        return not isinstance(self.pruning, Policy)

    def strengths(self, shared: SharedPruner) -> Iterator[tuple[str, Policy, float | None]]:
        """Yield a label, the policy and the noise of each."""
        policy = self.pruning if isinstance(self.pruning, Policy) else self.pruning(**asdict(shared))
        for share, ratio in product([*self.keep] or [0.0], [*self.noise] or [0.0]):
            words = [f"keep {share:.0%}"] * bool(share) + [f"noise {ratio:g}x"] * bool(ratio)
            yield ", ".join(words), policy.keeping(share) if share else policy, ratio or None
