"""The interface of a pruning policy. A ratio is always the share of tokens that is dropped."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field
from torch import Tensor

from bodhi_exp.backbones.encoder import EncodedImage, Encoder, framed
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.constraints import Checked, Count, PositiveShare, Share
from bodhi_exp.core.errors import InputError
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.pictures import Picture
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.sequences import Thinning

Ratio = Annotated[Share, Field(description="be the share of tokens to drop, from 0 to 1, such as 0.6")]
Budget = Annotated[
    PositiveShare, Field(description="be the share of tokens to keep, above 0 to 1, such as 0.4")
]


@dataclass(frozen=True)
class View:
    """A policy's input: the picture, the question and the encoder, but no answer."""

    picture: Picture
    question: str
    encoder: Encoder
    store: Cache
    seed: int = 0

    def __post_init__(self) -> None:
        # Masks, boxes and other encoders' patches then lie on the tokens' grid.
        object.__setattr__(self, "picture", framed(self.encoder, self.picture))

    @cached_property
    def encoded(self) -> EncodedImage:
        """The picture's tokens and features, through the cache."""
        return self.encoder.encoded(self.picture, self.store)

    @property
    def vlm(self) -> Vlm:
        """The encoder, for a policy that needs a whole vision-language model. Any other is an error."""
        if not isinstance(self.encoder, Vlm):
            raise InputError("This pruning policy needs a VLM: leave backbone out, or choose another policy.")
        return self.encoder


@dataclass(frozen=True)
class Signals:
    """The trained pruner's values for each token, each of shape (n,). It ranks by `score`."""

    sensitivity: Tensor
    utility: Tensor
    score: Tensor


@dataclass(frozen=True)
class Rows:
    """Tokens that a policy has made itself, in its own order.

    Args:
        tokens: Shape (rows, width).
        cells: The kept cell that each stands for, or -1 for a class token, shape (rows,).
    """

    tokens: Tensor
    cells: Tensor


@dataclass(frozen=True)
class Selection:
    """The tokens that a policy has chosen for one image and question.

    Args:
        kept: The tokens that stay, in ascending order, shape (kept,).
        mixing: If tokens are merged, each one's weight in each token that is sent, shape (kept, n).
        rows: What is sent, if `kept` and `mixing` alone do not give it.
    """

    kept: Tensor
    mixing: Tensor | None = None
    signals: Signals | None = None
    rows: Rows | None = None


def kept_count(ratio: float, tokens: int, floor: int) -> int:
    """Return how many of `tokens` remain when the share `ratio` is dropped, but no fewer than `floor`."""
    return min(tokens, max(floor, round((1 - ratio) * tokens)))


@dataclass(frozen=True, kw_only=True)
class Policy(Checked, ABC):
    """A rule that chooses which visual tokens are kept.

    Args:
        min_tokens: Never keep fewer.
        stage: "after" drops tokens after the vision encoder, which has already mixed their content
            into the others. "before" also blanks their pixels and encodes the image again.
        keep_positions: Leave the kept tokens at their positions, which shows the server the mask.
    """

    min_tokens: Count = 16
    stage: Literal["after", "before"] = "after"
    keep_positions: bool = True

    needs_vlm: ClassVar[bool] = False  # or can it prune a backbone's tokens too?

    @property
    def label(self) -> str:
        """The policy's name in a table."""
        return type(self).__name__.lower() + self.caveat

    @property
    def caveat(self) -> str:
        """A suffix for the policy's name in a table, such as " (adapted)"."""
        return ""

    def on(self, encoder: Encoder) -> Self:
        """Return the policy with the settings that depend on the model filled in."""
        return self

    def check(self, vlm: Vlm) -> None:
        """Raise if the policy cannot serve this model."""

    def check_photos(self, photos: Sequence[Photo]) -> None:
        """Raise if the policy cannot serve these photographs."""

    def thinning(self, depth: int) -> Thinning | None:
        """Return the drops that follow inside a decoder of so many layers. A policy with some `needs_vlm`."""
        return None

    @abstractmethod
    def select(self, view: View) -> Selection:
        """Choose the tokens to keep for one image and question."""

    @abstractmethod
    def keeping(self, share: float) -> Self:
        """Return the same policy, set to keep this share of the tokens."""


@dataclass(frozen=True, kw_only=True)
class AtRatio(Policy):
    """A policy that drops the share `ratio` of every image's tokens."""

    ratio: Ratio = 0.6

    def keeping(self, share: float) -> Self:
        return replace(self, ratio=1 - share)

    def count(self, view: View) -> int:
        """Return how many of this image's tokens to keep."""
        return kept_count(self.ratio, len(view.encoded.tokens), self.min_tokens)
