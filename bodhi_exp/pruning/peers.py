"""Published pruners that need no training and can run on the client."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Self

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from bodhi_exp.backbones.encoder import Encoder
from bodhi_exp.core.code import code_digest
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.hub import weights_digest
from bodhi_exp.core.identity import digest
from bodhi_exp.core.tensorfile import tensor_digest
from bodhi_exp.pruning.base import AtRatio, Rows, Selection, View
from bodhi_exp.pruning.relevance import LLAVAS_CLIP, ClipRelevance
from bodhi_exp.pruning.selection import cosines, farthest_first, greedy_coverage, greedy_volume, top
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.llava import ClipImage, Llava

# VisionZip's published split of 192 tokens into 162 dominant and 30 merged ones.
_MERGED_SHARE = 30 / 192
# MMTok's published temperatures, and the weight of covering the image against covering the question.
_TEXT_TEMPERATURE, _IMAGE_TEMPERATURE, _IMAGE_WEIGHT = 0.02, 0.2, 0.5


@dataclass(frozen=True, kw_only=True)
class DivPrune(AtRatio):
    """DivPrune: repeatedly keeps the token that is farthest, by cosine, from those already kept."""

    def select(self, view: View) -> Selection:
        return Selection(farthest_first(cosines(view.encoded.tokens), self.count(view)))


@dataclass(frozen=True, kw_only=True)
class MmTok(AtRatio):
    """MMTok: keeps the tokens that best cover both the question's words and the image's other tokens.

    A word is covered by the kept token whose cosine with it is highest, after a softmax over all tokens. So is a
    token, by the cosines before the projector.
    """

    needs_vlm = True

    def select(self, view: View) -> Selection:
        words = functional.normalize(view.vlm.embed_text(view.question).detach().float().cpu())
        tokens = functional.normalize(view.encoded.tokens[:, : words.shape[1]].float())
        of_text = (words @ tokens.T / _TEXT_TEMPERATURE).softmax(dim=1) / len(words)
        of_image = (cosines(view.encoded.features) / _IMAGE_TEMPERATURE).softmax(dim=1) / len(tokens)
        return Selection(greedy_coverage(torch.cat([of_text, _IMAGE_WEIGHT * of_image]), self.count(view)))


def _has_clip(encoder: Encoder) -> bool:
    return isinstance(encoder, Llava) and encoder.gives_clip_features


@dataclass(frozen=True, kw_only=True)
class Adaptable(AtRatio):
    """A pruner whose published rule needs LLaVA's CLIP encoder.

    Args:
        adapted: True runs our adaptation, which serves any VLM, and False the published rule. None runs the
            published rule where it can.
    """

    adapted: Annotated[bool | None, Field(description="be true, false or null")] = None

    needs_vlm = True

    @property
    def caveat(self) -> str:
        return " (adapted)" if self.adapted else ""

    @abstractmethod
    def _is_adapted(self, encoder: Encoder) -> bool: ...

    def on(self, encoder: Encoder) -> Self:
        return replace(self, adapted=self._is_adapted(encoder)) if self.adapted is None else self


@dataclass(frozen=True, kw_only=True)
class CdPruner(Adaptable):
    """CDPruner: keeps tokens that are both diverse and relevant to the question.

    It greedily maximises log det(diag(r) S diag(r)), for the tokens' cosines S and their relevance r.

    As published, relevance is minus the cosine of patch and question in CLIP's joint space. Adapted, it is
    the cosine with the question's mean embedding in the decoder's input space. Either is rescaled to 0 to 1.

    Args:
        text_encoder: The CLIP that LLaVA's vision encoder came from. Naming it chooses the published rule.
    """

    text_encoder: str | None = None

    def conditions(self) -> list[tuple[object, str]]:
        return [
            *super().conditions(),
            (
                self.text_encoder or self.adapted is not False,
                f"cdpruner as published needs CLIP: for LLaVA-1.5, give pruning.text_encoder={LLAVAS_CLIP}.",
            ),
            (
                not (self.text_encoder and self.adapted),
                "The adapted cdpruner uses no CLIP: leave pruning.text_encoder or pruning.adapted out.",
            ),
        ]

    def _is_adapted(self, encoder: Encoder) -> bool:
        return not self.text_encoder

    def fingerprint(self) -> str | None:
        """Return a digest of the weights of `text_encoder`, or None if there is none."""
        return weights_digest(self.text_encoder) if self.text_encoder else None

    @cached_property
    def _clips(self) -> dict[torch.device, ClipRelevance]:
        return {}

    def _clip(self, name: str, vlm: Vlm) -> ClipRelevance:
        return self._clips.setdefault(vlm.device, ClipRelevance(name=name, device=str(vlm.device)))

    def check(self, vlm: Vlm) -> None:
        if self.text_encoder:
            problem = f"cdpruner as published needs LLaVA's CLIP encoder, which {vlm.title} lacks"
            require((_has_clip(vlm), f"{problem}: leave pruning.text_encoder out, or use vlm=llava."))
            self._clip(self.text_encoder, vlm).check(vlm)

    def select(self, view: View) -> Selection:
        tokens = view.encoded.tokens.float()
        if self.text_encoder:
            relevance = self._clip(self.text_encoder, view.vlm).relevance(view)
        else:
            question = view.vlm.embed_text(view.question).detach().float().mean(dim=0).cpu()
            relevance = functional.cosine_similarity(tokens[:, : len(question)], question[None])
        relevance = (relevance - relevance.min() + 1e-6) / (relevance.max() - relevance.min() + 1e-6)
        return Selection(greedy_volume(functional.normalize(tokens), relevance.log(), self.count(view)))


def _merge(keys: Tensor, dominant: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Spread `count` targets evenly over the other tokens. Return them, and each token's nearest by key."""
    everything = torch.arange(len(keys))
    rest = everything[~torch.isin(everything, dominant)]
    targets = rest[torch.arange(count) * (len(rest) // count)]
    homes = everything.clone()
    homes[rest] = targets[cosines(keys)[rest][:, targets].argmax(dim=1)]
    homes[targets] = targets
    return targets, homes


def zip_tokens(attention: Tensor, keys: Tensor, count: int) -> Selection:
    """Apply the adapted VisionZip: keep the most attended tokens, and average the rest by like keys."""
    merged = round(_MERGED_SHARE * count)
    if not merged or count == len(attention):
        return Selection(top(attention, count))
    dominant = top(attention, count - merged)
    targets, homes = _merge(keys, dominant, merged)
    kept = torch.cat([dominant, targets]).sort().values
    members = (homes == kept[:, None]).float()
    return Selection(kept, members / members.sum(dim=1, keepdim=True))


def zip_features(attention: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Apply the published VisionZip: return the cells that are sent, and every cell's weight in each.

    The most attended cells come first, then the targets of merging. The weights have shape (count - 1, n).
    The class token counts as one of `count`. A target becomes itself + the mean of those merged into it.
    """
    merged = round(_MERGED_SHARE * count)
    cells = top(attention, count - merged - 1)
    homes = torch.arange(len(attention))
    if merged:
        targets, homes = _merge(keys, cells, merged)
        cells = torch.cat([cells, targets])
    own = torch.arange(len(attention)) == cells[:, None]
    others = ((homes == cells[:, None]) & ~own).float()
    return cells, own + others / others.sum(dim=1, keepdim=True).clamp(min=1)


def _zipped_before_projector(view: View, count: int) -> Selection:
    vlm, image = view.vlm, view.encoded
    assert isinstance(vlm, Llava) and isinstance(image, ClipImage)
    cells, mixing = zip_features(image.attention, image.keys, count)
    dominant = len(cells) - round(_MERGED_SHARE * count)

    def project() -> dict[str, Tensor]:
        merged = mixing[dominant:] @ image.features.float()
        return {"tokens": vlm.project(torch.cat([image.class_feature.float(), merged]))}

    # Through the cache, so that a client in training loads no second model.
    causes = code_digest(_zipped_before_projector), vlm.identity("encode"), vlm.identity("project")
    key = digest(causes, view.picture.content, tensor_digest(mixing=mixing))
    made = view.store.fetch("merged_tokens", key, project)["tokens"]
    tokens = torch.cat([made[:1], image.tokens[cells[:dominant]], made[1:]])
    kept, order = cells.sort()
    return Selection(kept, mixing[order], rows=Rows(tokens, functional.pad(cells, (1, 0), value=-1)))


@dataclass(frozen=True, kw_only=True)
class VisionZip(Adaptable):
    """VisionZip: keeps the most attended tokens and merges the rest, whose content is thus still sent.

    As published, it also sends CLIP's class token, and merges before the projector. Adapted, it sends no
    class token, and averages after the projector.
    """

    def conditions(self) -> list[tuple[object, str]]:
        problem = (
            "visionzip merges the tokens that it drops, so nothing can be blanked: use pruning.stage=after."
        )
        return [*super().conditions(), (self.stage != "before", problem)]

    def _is_adapted(self, encoder: Encoder) -> bool:
        return not _has_clip(encoder) if self.adapted is None else self.adapted

    def check(self, vlm: Vlm) -> None:
        if not self._is_adapted(vlm) and not _has_clip(vlm):
            problem = f"visionzip as published needs LLaVA's CLIP encoder, which {vlm.title} lacks"
            raise InputError(f"{problem}: use pruning.adapted=true, or vlm=llava.")

    def select(self, view: View) -> Selection:
        image, count = view.encoded, self.count(view)
        if self._is_adapted(view.encoder) or count == len(image.tokens):
            return zip_tokens(image.attention, image.keys, count)
        return _zipped_before_projector(view, count)
