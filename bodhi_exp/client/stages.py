"""The defences that follow pruning, a noise mechanism and a codec, and their arrangement into links."""

import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from torch import nn

from bodhi_exp.client.codecs import Codec
from bodhi_exp.client.denoiser import Denoiser
from bodhi_exp.client.link import Link
from bodhi_exp.client.public import PublicImages
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.identity import name_of
from bodhi_exp.mechanisms.noise import Noise, NoNoise
from bodhi_exp.mechanisms.stage import as_stage
from bodhi_exp.redaction.base import Redaction

Place = Literal["tokens", "cut"]
PREFIX = "stages."  # sets the stages' parameters apart from LoRA's


class Links(nn.Module):
    """A client's two links: on the visual tokens, and at the cut. The codec is in the last one in use."""

    def __init__(self, tokens: Link, cut: Link) -> None:
        super().__init__()
        self.tokens, self.cut = tokens, cut

    def trainable(self) -> dict[str, nn.Parameter]:
        """Return the parameters that fine-tuning trains, under the names that an adapter stores."""
        return {PREFIX + name: p for name, p in self.named_parameters() if p.requires_grad}

    def trained_by(self, *, server: bool) -> dict[str, nn.Parameter]:
        """Return one party's parameters: the decoders at the cut for a server, the rest for a client."""
        theirs = self.cut.decoder_parameters()
        return {name: p for name, p in self.trainable().items() if (p in theirs) == server}

    def own_copy(self) -> "Links":
        """Return links that may be trained or loaded without touching these."""
        return copy.deepcopy(self) if self.state_dict() or list(self.buffers()) else self


@dataclass(frozen=True)
class Stages:
    """A client's noise mechanism and codec. They are fitted once, so one object serves one encoder.

    Args:
        mechanism: A `Mechanism`, a `Stage`, or a plain module or function.
        noise_at: Where the mechanism acts. The codec always acts on what leaves the device.
        regions: If given, the mechanism acts only on the tokens whose cells touch the boxes that it finds.
        denoise: The server filters the noise out, as far as a linear estimate can.
    """

    mechanism: Any = field(default_factory=NoNoise)
    codec: Codec = field(default_factory=Codec)
    noise_at: Place = "tokens"
    public: PublicImages = field(default_factory=PublicImages)
    regions: Redaction | None = None
    denoise: bool = False
    # The links that pipelines have fitted so far, by the number of layers before their cut.
    fitted: dict[int, Links] = field(default_factory=dict, init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        as_stage(self.mechanism)
        if not isinstance(self.codec, Codec):
            advice = "subclass bodhi_exp.client.codecs.Codec, or give it as the mechanism"
            raise InputError(f"The codec is a {name_of(self.codec)}: {advice}.")
        if self.regions is not None and not (self.has_mechanism and self.noise_at == "tokens"):
            advice = "add mechanism=gaussian, and no task.noise_at"
            raise InputError(f"noise_regions needs a mechanism on the visual tokens: {advice}.")
        if self.regions is not None and self.regions.longest_side:
            raise InputError(
                "noise_regions only marks regions, and cannot downscale: use redaction=downscale."
            )
        if self.denoise and not isinstance(self.mechanism, Noise):
            raise InputError("task.denoise needs noise of a known scale: add mechanism=gaussian or laplace.")

    @property
    def has_mechanism(self) -> bool:
        """Whether noise, or a user's own defence, is applied."""
        return not isinstance(self.mechanism, NoNoise)

    @property
    def has_codec(self) -> bool:
        """Whether the values are projected or rounded."""
        return self.codec != Codec()

    @property
    def are_on(self) -> bool:
        """Whether there is a mechanism or a codec."""
        return self.has_mechanism or self.has_codec

    @property
    def may_use_public(self) -> bool:
        """Whether the public images can affect the result, and so count among a run's settings."""
        return self.has_codec or self.denoise or not isinstance(self.mechanism, Noise | NoNoise)

    def unfitted(self, *, has_cut: bool) -> Links:
        """Return new links that hold the mechanism and the codec in their places, not yet fitted."""
        stage = as_stage(self.mechanism, on_cpu=self.noise_at == "tokens") if self.has_mechanism else None
        if stage is not None and (stage is self.mechanism or stage.state_dict()):
            stage = copy.deepcopy(stage)  # fitting or running it may change it, and a sweep uses it again
        projection, rounding = self.codec.projection(), self.codec.rounding()
        selective = self.regions is not None
        denoiser = partial(Denoiser, noise=self.mechanism, selective=selective) if self.denoise else None
        if has_cut and self.noise_at == "tokens":
            return Links(Link(None, stage, None, denoiser), Link(projection, None, rounding))
        last = Link(projection, stage, rounding, denoiser)
        return Links(Link(), last) if has_cut else Links(last, Link())

    def sentences(self) -> list[str]:
        """Describe the mechanism and the codec for a report."""
        place, lines = "at the cut" if self.noise_at == "cut" else "to the tokens", []
        place += f" under the regions from {self.regions.label}" if self.regions else ""
        noise = self.mechanism
        if isinstance(noise, Noise):
            lines.append(f"The client adds {noise.family} noise of scale {noise.noise_scale:.4g} {place}.")
        elif self.has_mechanism:
            lines.append(f"The client applies {name_of(self.mechanism)} {place}.")
        if self.denoise:
            lines.append("The server denoises.")
        if self.has_codec:
            source = "the built-in photographs" if self.public.root is None else "public_images"
            lines.append(f"The message is compressed by the codec {self.codec.label}, fitted on {source}.")
        return lines
