"""Scores from the similarity between patches and free text."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from bodhi_exp.backbones.base import TextSpace
from bodhi_exp.backbones.extractor import Extractor
from bodhi_exp.core.code import code_digest
from bodhi_exp.core.concepts import plain
from bodhi_exp.core.identity import digest
from bodhi_exp.core.layers import Layer

BACKGROUND = (
    "sky", "wall", "floor", "ground", "grass", "tree", "water", "road",
    "building", "furniture", "food", "animal", "vehicle", "object", "text", "background",
)  # fmt: skip
_TEMPLATE = "a photo of a {}."
_SHARPNESS = 50.0


def _prototypes(extractor: Extractor, space: TextSpace, words: Sequence[str]) -> Tensor:
    prompts = [_TEMPLATE.format(plain(word)) for word in words]  # SigLIP 2 knows only lower case

    def embed() -> dict[str, Tensor]:
        return {"prototypes": functional.normalize(space.embed_text(prompts), dim=1)}

    key = digest(extractor.identity, code_digest(text_scores), prompts)
    return extractor.cache.fetch("text", key, embed)["prototypes"]


def text_scores(
    extractor: Extractor, layers: Sequence[Layer], concepts: Sequence[str], background: Sequence[str] | None
) -> list[Tensor]:
    """Return each patch's share of a softmax between concepts and background, averaged over 3 x 3 patches.

    With no `background`, return the paper's score: the best concept's cosine, moved into [0, 1].
    """
    space = extractor.backbone
    assert isinstance(space, TextSpace)
    words = [*concepts, *(word for word in background or () if plain(word) not in concepts)]
    prototypes = _prototypes(extractor, space, words)
    embedded = space.embed_patches(torch.cat([layer.values for layer in layers]))
    lengths = torch.linalg.vector_norm(embedded, dim=1, keepdim=True).clamp(min=1e-12)
    by_layer = (embedded @ prototypes.T / lengths).split([len(layer.values) for layer in layers])
    scores = []
    for layer, cosines in zip(layers, by_layer, strict=True):
        if background is None:
            scores.append((cosines.amax(dim=1) + 1) / 2)
            continue
        shares = (_SHARPNESS * cosines).softmax(dim=1)[:, : len(concepts)].sum(dim=1).view(1, *layer.grid)
        scores.append(
            functional.avg_pool2d(shares, 3, stride=1, padding=1, count_include_pad=False).flatten()
        )
    return [score.clamp(0, 1) for score in scores]
