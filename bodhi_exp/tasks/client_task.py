"""The settings that describe a client and its pictures, for the tasks that run one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bodhi_exp.backbones.contrastive import Siglip, UnchosenSiglip
from bodhi_exp.client.codecs import Codec
from bodhi_exp.client.pipeline import Pipeline
from bodhi_exp.client.spec import ClientSpec
from bodhi_exp.client.stages import Place
from bodhi_exp.client.vlm_pipeline import with_decoder
from bodhi_exp.core.errors import InputError
from bodhi_exp.data.plants import Plant
from bodhi_exp.pruning.base import Policy
from bodhi_exp.redaction.base import Redaction
from bodhi_exp.tasks.base import Context, Task
from bodhi_exp.training.paradigms import Centralized, Paradigm
from bodhi_exp.vlm.base import Vlm


@dataclass(frozen=True, kw_only=True)
class ClientTask(Task):
    """A task that sends pictures through one client. `ClientSpec` explains the client's settings.

    Args:
        plant: Draws a random secret into each picture.
        concepts: What counts as sensitive in the pictures' annotations.
    """

    vlm: Vlm
    pruning: Policy
    redaction: Redaction | None = None
    mechanism: Any = None
    noise_regions: Redaction | None = None
    codec: Codec | None = None
    denoise: bool = False
    public_images: str | None = None
    plant: Plant | None = None
    concepts: str | Sequence[str] = ("person",)

    def client_of(self, encoder: Any, *, layer: str | None = None, noise_at: Place = "tokens") -> ClientSpec:
        """Return the client that has this task's defences behind an encoder."""
        return ClientSpec(
            redaction=self.redaction,
            encoder=encoder,
            layer=layer,
            pruning=self.pruning,
            mechanism=self.mechanism,
            noise_regions=self.noise_regions,
            noise_at=noise_at,
            codec=self.codec,
            denoise=self.denoise,
            public_images=self.public_images,
        )


def is_chosen(backbone: Any, layer: str | None) -> bool:
    """Tell whether the user has put a backbone in the VLM's place, by naming it, its weights or a layer."""
    is_default = backbone is None or (isinstance(backbone, UnchosenSiglip) and backbone.name == Siglip.name)
    return layer is not None or not is_default


def pipeline_in(paradigm: Paradigm, client: ClientSpec, context: Context) -> Pipeline:
    """Return a client's pipeline, with the cut at which the paradigm's clients send."""
    pipeline = client.pipeline(context.cache, context.device, context.seed)
    if pipeline.has_decoder:
        return paradigm.client(with_decoder(pipeline))
    if not isinstance(paradigm, Centralized):
        advice = "leave backbone out, or choose attack=reidentify, inversion or attribute with paradigm=centralized"
        raise InputError(f"A backbone has no decoder for paradigm={paradigm.name}: {advice}.")
    pipeline.check()
    return pipeline
