"""A pruner's trained head as a source of sensitivity for the audit's grouping."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from bodhi_exp.core.concepts import concept_list
from bodhi_exp.core.errors import require
from bodhi_exp.data.pictures import Picture
from bodhi_exp.pruning.checkpoint import Checkpoint
from bodhi_exp.pruning.network import token_sensitivity
from bodhi_exp.pruning.side_encoders import SideEncoders
from bodhi_exp.sensitivity.base import Subject


@dataclass(frozen=True, kw_only=True)
class TrainedHead:
    """Sensitivity scores from a trained pruner's head on DINOv2 patches, whatever backbone is audited.

    Args:
        checkpoint: A folder made by task=train_dtp.
    """

    checkpoint: str
    device: str = field(default="auto", compare=False)

    @cached_property
    def _trained(self) -> Checkpoint:
        return Checkpoint.load(self.checkpoint, "sensitivity.checkpoint")

    @cached_property
    def _encoders(self) -> SideEncoders:
        made = self._trained.description
        made.patch_encoder.check(made.patch_encoder.name, "its patch encoder")
        return SideEncoders(made.text_encoder.name, made.patch_encoder.name, self.device)

    def fingerprint(self) -> str:
        """Return a digest of the checkpoint, for cache keys."""
        return self._trained.fingerprint()

    def score(self, subject: Subject, concepts: Sequence[str]) -> list[Tensor]:
        """Return the head's scores from 0 to 1, resampled to each layer's grid: each of shape (cells,)."""
        known = self._trained.description.concepts
        problem = f"The head was trained for concepts=[{','.join(known)}]: use those, or train another."
        require((concept_list(concepts) == known, problem))
        picture = Picture.of(subject.photo)
        head = self._trained.head_for(picture.content)
        patches = self._encoders.patches(subject.extractor.cache, picture)
        return [token_sensitivity(head, patches, layer.grid) for layer in subject.features.layers]
