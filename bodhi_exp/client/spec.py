"""What a client is: its encoder and its defences, as settings. Every task builds its pipeline from one.

A defence is any of a client's parts but its encoder. The mechanism is the one that changes the tokens' values, and
the codec the one that shrinks them. Both run as `Stage` modules, so together they are the client's `Stages`.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch

from bodhi_exp.backbones.encoder import BackboneLayer, Encoder
from bodhi_exp.backbones.plain import as_backbone
from bodhi_exp.backbones.stored import StoredFeatures
from bodhi_exp.client.codecs import Codec
from bodhi_exp.client.pipeline import Pipeline
from bodhi_exp.client.public import PublicImages
from bodhi_exp.client.stages import Place, Stages
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.identity import name_of
from bodhi_exp.mechanisms.noise import NoNoise
from bodhi_exp.pruning.base import Policy
from bodhi_exp.pruning.baselines import KeepAll
from bodhi_exp.redaction.base import Redaction
from bodhi_exp.vlm.base import Vlm

Built = TypeVar("Built", bound=Pipeline)


@dataclass(frozen=True, kw_only=True)
class ClientSpec:
    """A client's parts, in the order in which a picture meets them. No model is loaded.

    Args:
        encoder: A VLM, a backbone, a plain module or function, or stored features.
        layer: Which of a backbone's layers is sent: its name, "middle", or None for the last.
        mechanism: Noise, or any stage, module or function.
        noise_regions: Confines the mechanism to the tokens under the boxes that it finds.
        noise_at: Whether the mechanism acts on the visual tokens, or at a cut in a VLM's decoder.
        denoise: The server filters the noise out.
        public_images: A folder on which the codec and the mechanism are fitted.
    """

    redaction: Redaction | None = None
    encoder: Any
    layer: str | None = None
    pruning: Policy = field(default_factory=KeepAll)
    mechanism: Any = None
    noise_regions: Redaction | None = None
    noise_at: Place = "tokens"
    codec: Codec | None = None
    denoise: bool = False
    public_images: str | None = None

    def __post_init__(self) -> None:
        self.stages().public.fingerprint()  # refuses stages that do not go together, and a missing folder

    @cached_property
    def _public(self) -> PublicImages:
        return PublicImages(self.public_images)

    def stages(self) -> Stages:
        """Return the mechanism and the codec as stages that are not yet fitted."""
        mechanism = NoNoise() if self.mechanism is None else self.mechanism
        codec = self.codec or Codec()
        return Stages(mechanism, codec, self.noise_at, self._public, self.noise_regions, self.denoise)

    def undefended(self) -> "ClientSpec":
        """Return the same encoder with no defence."""
        return ClientSpec(encoder=self.encoder, layer=self.layer, public_images=self.public_images)

    @property
    def label(self) -> str:
        """The defences in a few words, such as "ocr + divprune + int3"."""
        stages, parts = self.stages(), []
        if self.redaction:
            parts.append(self.redaction.label)
        if not isinstance(self.pruning, KeepAll):
            parts.append(self.pruning.label)
        if stages.has_mechanism:
            parts.append(name_of(self.mechanism).lower())
        if stages.has_codec:
            parts.append(stages.codec.label)
        return " + ".join(parts) or "none"

    def vlm_pipeline(self, cache: Cache, device: torch.device, seed: int) -> VlmPipeline:
        """Return the pipeline of a client whose encoder is a VLM."""
        return self._built(VlmPipeline, self.encoder.to(device), cache, seed)

    def pipeline(self, cache: Cache, device: torch.device, seed: int) -> Pipeline:
        """Return the pipeline from a picture to this client's message."""
        if isinstance(self.encoder, Vlm):
            return self.vlm_pipeline(cache, device, seed)
        if isinstance(self.encoder, StoredFeatures):
            return self._built(Pipeline, self.encoder, cache, seed)
        layer = BackboneLayer(as_backbone(self.encoder, device), self.layer, device)
        return self._built(Pipeline, layer, cache, seed)

    def _built(self, kind: type[Built], encoder: Encoder, cache: Cache, seed: int) -> Built:
        pipeline = kind(encoder, self.pruning, self.stages(), cache.with_memory(), seed, self.redaction)
        pipeline.check_policy()
        return pipeline
