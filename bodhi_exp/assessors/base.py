"""What an assessor is given, and what it returns."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from bodhi_exp.assessors.common_space import CommonSpace
from bodhi_exp.mechanisms.families import Floats

Result = TypeVar("Result")


@dataclass(frozen=True)
class Vectors:
    """A sample of one layer's sensitive vectors, shape (n, dim). `clean` has had any declared clip."""

    clean: Tensor
    observed: Tensor


@dataclass(frozen=True)
class Values:
    """A sample of single values from all vectors of all layers, each field of shape (m,).

    Args:
        base: `clean` after any declared clip.
        noised: Which values are declared to have noise.
        layer: Each value's layer, counted from 0.
    """

    clean: Floats
    base: Floats
    observed: Floats
    noised: NDArray[np.bool_]
    layer: NDArray[np.int64]


class Reference(Protocol):
    """What the same sample looks like under the declared noise, drawn `replicates` + 1 times."""

    def vectors(self, layer: str, space: CommonSpace, draws: int | None = None) -> Tensor:
        """Return draws of a layer's noised vectors in `space`, shape (draws, n, width); by default all."""

    def values(self) -> Floats:
        """Return every draw of the noised sample of single values, shape (replicates + 1, m)."""


@dataclass(frozen=True)
class Evidence:
    """A sample of the features, and the reference to compare it with.

    Args:
        simulated: The noise was added before the backbone, so its law on features is unknown.
        shortfall_at: If given, EMPA also finds the smallest shortfall of scale that it flags at this level.
    """

    layers: Mapping[str, Vectors]
    values: Values
    reference: Reference
    seed: int
    simulated: bool = False
    shortfall_at: float | None = None
    _memo: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def once(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Keep work on the reference, for copies of this evidence that differ only in what was observed."""
        if key not in self._memo:
            self._memo[key] = compute()
        result: Result = self._memo[key]
        return result


@dataclass(frozen=True)
class Assessment:
    """Named figures, overall and by layer. A figure's p-value is named `FIGURE_p_value`."""

    metrics: Mapping[str, float]
    layers: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    notes: Sequence[str] = ()


@runtime_checkable
class Assessor(Protocol):
    """Anything that measures how far observed features lie from those under the declared noise."""

    def assess(self, evidence: Evidence) -> Assessment:
        """Return figures and p-values that compare the observed sample with the reference's draws."""


@dataclass(frozen=True)
class Several:
    """An assessor that is made of several others."""

    members: Mapping[str, Assessor]

    def assess(self, evidence: Evidence) -> Assessment:
        """Return the figures and notes of all the members together."""
        parts = [member.assess(evidence) for member in self.members.values()]
        return Assessment(
            {name: value for part in parts for name, value in part.metrics.items()},
            {
                layer: {name: value for part in parts for name, value in part.layers.get(layer, {}).items()}
                for layer in evidence.layers
            },
            list(dict.fromkeys(note for part in parts for note in part.notes)),
        )
