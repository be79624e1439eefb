"""Codecs, which shrink a message: a projection before the noise, and a rounding after it."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from bodhi_exp.client.rounding import Bits, Quantiser
from bodhi_exp.core.constraints import Checked, Count, CountOrZero
from bodhi_exp.core.errors import require
from bodhi_exp.core.files import read_json
from bodhi_exp.core.linear import principal_axes
from bodhi_exp.mechanisms.base import Site
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.mechanisms.stage import Stage


@dataclass(frozen=True, kw_only=True)
class Codec(Checked):
    """Rounds every value to `bits` bits, or with None sends it as it is. A subclass may add a projection."""

    bits: Bits | None = None

    @property
    def label(self) -> str:
        """The codec's name in a table, such as "pca + int4"."""
        parts = [] if type(self) is Codec else [type(self).__name__.lower()]
        if self.bits:
            parts.append(f"int{self.bits}")
        return " + ".join(parts) or "none"

    @property
    def pools(self) -> bool:
        """Whether a token's code depends on the other tokens."""
        return False

    @property
    def noise(self) -> Noise | None:
        """The clip and the noise with which the codec's own projection ends, if any."""
        return None

    def public_pictures(self, tokens: int, width: int) -> int:
        """Return the fewest public pictures that fit the codec well, if each has so many tokens of this width."""
        return 0

    def check_adapter(self, folder: Path) -> None:
        """Raise if the adapter in this folder was tuned behind another fit of the same codec."""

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

    def __init__(self, components: int | None, trainable: bool, trains_mean: bool) -> None:
        super().__init__()
        self._components, self._trainable, self._trains_mean = components, trainable, trains_mean

    def fit(self, public: Tensor) -> None:
        rows, width = public.shape
        count = self._components or max(1, min(width // 4, rows - 1))
        given = f"codec.components={count}"
        require(
            (count <= width, f"{given} is more than the tokens' width: give at most {width}."),
            (count < rows, f"{given} needs more than {rows} public tokens: add public_images."),
        )
        mean = public.mean(dim=0)
        axes = principal_axes((public - mean).double(), count)[0].float()
        if self._trains_mean:
            self.mean = nn.Parameter(mean)
        else:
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
        tokens_per_channel: Views of the public images are added until they give so many tokens for each channel.
    """

    components: Count | None = None
    trainable: bool = False
    tokens_per_channel: CountOrZero = 16

    def public_pictures(self, tokens: int, width: int) -> int:
        return math.ceil(self.tokens_per_channel * width / tokens)

    def check_adapter(self, folder: Path) -> None:
        for run in folder.resolve().parents[:2]:
            settings = read_json(run / "members.json")["settings"] if (run / "members.json").is_file() else {}
            tuned = settings.get("codec.tokens_per_channel", 0)
            same = settings.get("codec") != type(self).__name__ or tuned == self.tokens_per_channel
            problem = f"The adapter in {folder} was tuned behind another projection"
            require((same, f"{problem}: add codec.tokens_per_channel={tuned}."))

    def projection(self) -> Stage:
        # Trained axes are wrong about any other mean, so an adapter holds both. One without the mean has had no
        # views, and is thus refused wherever there are some.
        return Projection(self.components, self.trainable, self.trainable and self.tokens_per_channel > 0)
