"""What a section reports: a check that can fail, a figure, or something that was not run."""

from dataclasses import dataclass

from torch import Tensor

# The relative error that rounding alone explains. cuDNN convolves float32 in TF32, which has float16's digits.
TOLERANCES = {"float32": 5e-3, "float16": 2e-2, "bfloat16": 1e-1}


@dataclass(frozen=True)
class Check:
    """Passes if the error is at most the limit. NaN never does."""

    subject: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit

    def __str__(self) -> str:
        return f"{'passed ' if self.passed else 'FAILED '} {self.subject}: {self.error:.2g} (at most {self.limit:g})"


@dataclass(frozen=True)
class Figure:
    """A measurement. It has no target, since it depends on the card and on the host's processor."""

    work: str
    value: float
    unit: str
    detail: str

    def __str__(self) -> str:
        return f"figure  {self.work}: {self.value:.3g} {self.unit} ({self.detail})"


@dataclass(frozen=True)
class NotRun:
    """Something that this machine cannot show."""

    subject: str
    reason: str

    def __str__(self) -> str:
        return f"not run {self.subject}: {self.reason}"


Result = Check | Figure | NotRun


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Return the norm of the difference, as a share of the expected norm."""
    found, expected = (values.detach().cpu().double() for values in (found, expected))
    return float((found - expected).norm() / expected.norm())
