"""Codecs, which shrink a message: a projection before the noise, and a rounding after it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bodhi_exp.client.rounding import BITS, Quantiser
from bodhi_exp.core.errors import at_least, one_of, require
from bodhi_exp.core.linear import principal_axes
from bodhi_exp.mechanisms.base import Site
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.mechanisms.stage import Stage


@dataclass(frozen=True, kw_only=True)
class Codec:
    """Rounds every value to `bits` bits, or with None sends it as it is. A subclass may add a projection."""

    bits: int | None = None

    def __post_init__(self) -> None:
        require(*([] if self.bits is None else [one_of("codec.bits", self.bits, BITS)]))

    @property
    def label(self) -> str:
        """The codec's name in a table, such as "pca + int4"."""
        name = [] if type(self) is Codec else [type(self).__name__.lower()]
        return " + ".join(name + [f"int{self.bits}"] * bool(self.bits)) or "none"

    @property
    def pools(self) -> bool:
        """Whether a token's code depends on the other tokens."""
        return False

    @property
    def noise(self) -> Noise | None:
        """The clip and the noise with which the codec's own projection ends, if any."""
        return None

    def projection(self) -> Stage | None:
        """Return a new, unfitted stage that narrows the tokens, or None to keep their width."""
        return None

    def rounding(self) -> Quantiser | None:
        """Return a new, unfitted quantiser, or None to send the values as they are."""
        return Quantiser(self.bits) if self.bits else None


class Projection(Stage):
    """A stage that gives each token's coordinates along the public tokens' leading principal axes."""

    mean: Tensor
    keeps_precision = True

    def __init__(self, components: int | None, trainable: bool) -> None:
        super().__init__()
        self._components, self._trainable = components, trainable

    def fit(self, public: Tensor) -> None:
        rows, width = public.shape
        count = self._components or max(1, min(width // 4, rows - 1))
        require(
            (
                count <= width,
                f"codec.components={count} is more than the tokens' width: give at most {width}.",
            ),
            (
                count < rows,
                f"codec.components={count} needs more than {rows} public tokens: add public_images.",
            ),
        )
        mean = public.mean(dim=0)
        axes = principal_axes((public - mean).double(), count)[0].float()
        self.register_buffer("mean", mean)
        self.axes = nn.Parameter(axes.contiguous())
        self.decoder = nn.Linear(count, width, device="meta")
        self.decoder.load_state_dict({"weight": axes.contiguous().clone(), "bias": mean.clone()}, assign=True)
        self.requires_grad_(self._trainable)

    def forward(self, values: Tensor, site: Site) -> Tensor:
        return ((values.float() - self.mean) @ self.axes).to(values.dtype)

    def loss(self, before: Tensor, after: Tensor) -> Tensor:
        """Return a penalty that keeps trained axes orthonormal, lest they grow to outweigh the noise."""
        if not self._trainable:
            return super().loss(before, after)
        gram = self.axes.T @ self.axes
        return (gram - torch.eye(len(gram), device=gram.device)).square().sum()


@dataclass(frozen=True, kw_only=True)
class Pca(Codec):
    """A codec that sends each token's leading principal components.

    Args:
        components: How many; by default a quarter of the tokens' width.
        trainable: Let fine-tuning move the axes and the server's decoder.
    """

    components: int | None = None
    trainable: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(at_least("codec.components", 1 if self.components is None else self.components, 1))

    def projection(self) -> Stage:
        return Projection(self.components, self.trainable)
