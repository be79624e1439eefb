"""What a client does after pruning: its settings, and the two links that they make."""

import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from torch import nn

from bodhi_exp.client.codecs import Codec
from bodhi_exp.client.link import Link
from bodhi_exp.client.public import PublicImages
from bodhi_exp.core.errors import require
from bodhi_exp.core.identity import name_of
from bodhi_exp.mechanisms.noise import Noise, NoNoise
from bodhi_exp.mechanisms.stage import as_stage

Place = Literal["tokens", "cut"]
PREFIX = "stages."  # of their parameters' names, among the adapters


class Links(nn.Module):
    """The link on the visual tokens, and the one at the cut. The codec is in the last that there is."""

    def __init__(self, tokens: Link, cut: Link) -> None:
        super().__init__()
        self.tokens, self.cut = tokens, cut

    def trainable(self) -> dict[str, nn.Parameter]:
        return {PREFIX + name: p for name, p in self.named_parameters() if p.requires_grad}

    def trained_by(self, *, server: bool) -> dict[str, nn.Parameter]:
        """A server trains the decoders at the cut, and a client all the rest."""
        theirs = self.cut.decoder_parameters()
        return {name: p for name, p in self.trainable().items() if (p in theirs) == server}

    def own_copy(self) -> "Links":
        """Return links that may be trained or loaded without touching these."""
        return copy.deepcopy(self) if self.state_dict() else self


@dataclass(frozen=True)
class Stages:
    """A mechanism and a codec. They are fitted once, so one object serves one encoder.

    Args:
        mechanism: A `Mechanism`, a `Stage`, or a plain module or function.
        noise_at: Where the mechanism acts. The codec always acts on what leaves the device.
    """

    mechanism: Any = field(default_factory=NoNoise)
    codec: Codec = field(default_factory=Codec)
    noise_at: Place = "tokens"
    public: PublicImages = field(default_factory=PublicImages)

    def __post_init__(self) -> None:
        as_stage(self.mechanism)
        advice = "subclass bodhi_exp.client.codecs.Codec, or give it as the mechanism"
        require((isinstance(self.codec, Codec), f"The codec is a {name_of(self.codec)}: {advice}."))
        self.public.fingerprint()

    @classmethod
    def of(
        cls, mechanism: Any, codec: Codec | None, public_images: str | None, noise_at: Place = "tokens"
    ) -> "Stages":
        """Return the stages of a task's settings, any of which may be absent."""
        applied = NoNoise() if mechanism is None else mechanism
        return cls(applied, Codec() if codec is None else codec, noise_at, PublicImages(public_images))

    @property
    def has_mechanism(self) -> bool:
        return not isinstance(self.mechanism, NoNoise)

    @property
    def has_codec(self) -> bool:
        return self.codec != Codec()

    @property
    def are_on(self) -> bool:
        return self.has_mechanism or self.has_codec

    @property
    def may_use_public(self) -> bool:
        return self.has_codec or not isinstance(self.mechanism, Noise | NoNoise)

    @cached_property
    def fitted(self) -> dict[int, Links]:
        """The links that a pipeline has fitted, by its cut."""
        return {}

    def unfitted(self, *, has_cut: bool) -> Links:
        stage = as_stage(self.mechanism, on_cpu=self.noise_at == "tokens") if self.has_mechanism else None
        if stage is not None and (stage is self.mechanism or stage.state_dict()):
            stage = copy.deepcopy(stage)  # fitting or running it may change it, and a sweep uses it again
        inside = has_cut and self.noise_at == "tokens"
        last = Link(self.codec.projection(), None if inside else stage, self.codec.rounding())
        return Links(Link(mechanism=stage if inside else None), last) if has_cut else Links(last, Link())

    def sentences(self) -> list[str]:
        """Describe them for a report."""
        place, lines = "at the cut" if self.noise_at == "cut" else "to the tokens", []
        if isinstance(noise := self.mechanism, Noise):
            lines.append(f"The client adds {noise.family} noise of scale {noise.noise_scale:.4g} {place}.")
        elif self.has_mechanism:
            lines.append(f"The client applies {name_of(self.mechanism)} {place}.")
        if self.has_codec:
            source = "the built-in photographs" if self.public.root is None else "public_images"
            lines.append(f"The codec is {self.codec.label}, with statistics from {source}.")
        return lines
