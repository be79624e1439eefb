"""Published pruners that need no training and can run on the client."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from bodhi_exp.pruning.base import AtRatio, Selection, View
from bodhi_exp.pruning.selection import cosines, farthest_first, greedy_volume, top

# VisionZip's published split of 192 tokens into 162 dominant and 30 merged ones.
_MERGED_SHARE = 30 / 192


@dataclass(frozen=True, kw_only=True)
class DivPrune(AtRatio):
    """Repeatedly adds the token that is farthest, by cosine, from those chosen."""

    def select(self, view: View) -> Selection:
        return Selection(farthest_first(cosines(view.encoded.tokens), self.count(view)))


@dataclass(frozen=True, kw_only=True)
class CdPruner(AtRatio):
    """Greedily maximises log det(diag(r) S diag(r)), for the tokens' cosines S and their relevance r.

    Relevance is the cosine with the question's mean embedding in the decoder's input space, rescaled to
    span 0 to 1. That needs no text tower, which SmolVLM lacks.
    """

    needs_vlm = True

    def select(self, view: View) -> Selection:
        tokens = view.encoded.tokens.float()
        question = view.vlm.embed_text(view.question).detach().float().mean(dim=0).cpu()
        relevance = functional.cosine_similarity(tokens, question[None])
        relevance = (relevance - relevance.min() + 1e-6) / (relevance.max() - relevance.min() + 1e-6)
        return Selection(greedy_volume(functional.normalize(tokens), relevance.log(), self.count(view)))


def zip_tokens(attention: Tensor, keys: Tensor, count: int) -> Selection:
    """Keep the most attended tokens, and average the rest into a few by the likeness of their keys."""
    total = len(attention)
    merged = round(_MERGED_SHARE * count)
    dominant = top(attention, count - merged)
    if not merged or count == total:
        return Selection(top(attention, count))
    everything = torch.arange(total)
    rest = everything[~torch.isin(everything, dominant)]
    targets = rest[torch.arange(merged) * (len(rest) // merged)]
    homes = everything.clone()
    homes[rest] = targets[cosines(keys)[rest][:, targets].argmax(dim=1)]
    homes[targets] = targets
    kept = torch.cat([dominant, targets]).sort().values
    members = (homes == kept[:, None]).float()
    return Selection(kept, members / members.sum(dim=1, keepdim=True))


@dataclass(frozen=True, kw_only=True)
class VisionZip(AtRatio):
    """Its merged tokens carry the content of all that it drops."""

    needs_vlm = True

    def conditions(self) -> list[tuple[object, str]]:
        problem = (
            "visionzip merges the tokens that it drops, so nothing can be blanked: use pruning.stage=after."
        )
        return [*super().conditions(), (self.stage != "before", problem)]

    def select(self, view: View) -> Selection:
        return zip_tokens(view.encoded.attention, view.encoded.keys, self.count(view))
