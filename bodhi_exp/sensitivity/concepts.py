"""Scores for the user's concepts, from a model's text tower or its detector head."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from torch import Tensor

from bodhi_exp.backbones.base import Backbone, DetectionHead, TextSpace
from bodhi_exp.backbones.extractor import Extractor
from bodhi_exp.core.concepts import require_known
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.geometry import resample
from bodhi_exp.sensitivity.base import Subject
from bodhi_exp.sensitivity.detections import detection_scores
from bodhi_exp.sensitivity.text import BACKGROUND, text_scores


@dataclass(frozen=True, kw_only=True)
class Concepts:
    """Sensitivity scores from a model that knows the concepts: by text similarity, or by detection.

    Args:
        model: Take the scores from this model's top layer, in place of the audited backbone's own layers.
        fallback: The `model` for a backbone that has neither a text tower nor a detector head.
        method: For text towers: "contrast" against `background` prompts, or the paper's plain "cosine".
    """

    model: Backbone | None = None
    fallback: Backbone | None = None
    method: Literal["contrast", "cosine"] = "contrast"
    background: Sequence[str] = BACKGROUND
    _extractors: dict[int, Extractor] = field(default_factory=dict, init=False, repr=False, compare=False)

    def for_backbone(self, backbone: Backbone, concepts: Sequence[str]) -> "Concepts":
        """Return this source with its model settled, having checked that the model knows the concepts."""
        model = self.model or (None if isinstance(backbone, TextSpace | DetectionHead) else self.fallback)
        scorer = model or backbone
        if not isinstance(scorer, TextSpace | DetectionHead):
            advice = "use sensitivity=siglip, detr or annotations"
            raise InputError(f"{type(scorer).__name__} has no text tower or detector head: {advice}.")
        if self.method == "contrast" and set(self.background) <= set(concepts):
            raise InputError("sensitivity.background needs a prompt.")
        if isinstance(scorer, DetectionHead):
            remedy = " For free text, set sensitivity=siglip."
            require_known(concepts, set(scorer.labels()) - {"N/A"}, "The detector", remedy)
        return replace(self, model=model, fallback=None)

    def score(self, subject: Subject, concepts: Sequence[str]) -> list[Tensor]:
        """Return each cell's score from 0 to 1 for the concepts: one tensor (cells,) per layer."""
        extractor, features, layers = subject.extractor, subject.features, subject.features.layers
        if self.model is not None:
            extractor = self._extractors.setdefault(
                id(extractor.cache), Extractor(self.model, extractor.cache)
            )
            features = next(extractor.features([subject.photo]))
        if isinstance(extractor.backbone, DetectionHead):
            labels = extractor.backbone.labels()
            return [detection_scores(features.extras, labels, concepts, layer.grid) for layer in layers]
        background = self.background if self.method == "contrast" else None
        if self.model is None:
            return text_scores(extractor, layers, concepts, background)
        top = features.layers[-1]
        (scores,) = text_scores(extractor, [top], concepts, background)
        return [resample(scores, top.grid, layer.grid).clamp(0, 1) for layer in layers]
