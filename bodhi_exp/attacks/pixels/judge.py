"""The judge of reconstructions: a pretrained model that takes no part in the attack, and is not the attacked one."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn import functional

from bodhi_exp.attacks.scoring.scores import Score, paired_mean
from bodhi_exp.backbones.base import IMAGENET_MEAN, IMAGENET_STD
from bodhi_exp.backbones.encoder import BackboneLayer, Encoder
from bodhi_exp.backbones.plain import PlainBackbone
from bodhi_exp.backbones.towers import load_strictly, normalisation, read_config
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.geometry import resized
from bodhi_exp.core.hub import loading, locate, weights_digest
from bodhi_exp.core.tensorfile import tensor_digest

USUAL, OTHER = "facebook/dinov2-small", "google/vit-base-patch16-224"
MARGIN = 0.02  # a smaller lead is too slight to count
_SIZE, _SMALLEST_REGION = (224, 224), 1 / 14  # of the picture's side
_FEWEST_IDENTITIES = 4
_KINDS = "dinov2", "dinov2_with_registers", "vit"


def judge_for(encoder: Encoder) -> str:
    """Return the judge's name. Pixels that were optimised for DINOv2's features would flatter DINOv2."""
    backbone = encoder.backbone if isinstance(encoder, BackboneLayer) else encoder
    names = (
        backbone.model_names()
        if isinstance(backbone, PlainBackbone)
        else [repr(type(backbone)), encoder.title]
    )
    return OTHER if any("dino" in name.lower() for name in names) else USUAL


@dataclass(frozen=True)
class Judge:
    """Embeds pictures by the class token of a DINOv2 or a ViT, given by its Hub name or its folder."""

    name: str
    device: torch.device = field(default=torch.device("cpu"), compare=False)
    _embedded: Cache = field(default_factory=Cache, init=False, compare=False)

    def fingerprint(self) -> str:
        """Return a digest of the weights, which downloads them if need be."""
        return weights_digest(self.name)

    @cached_property
    def _network(self) -> tuple[Any, Tensor, Tensor]:
        from transformers import AutoModel

        with loading(self.name):
            folder = locate(self.name)
            is_vit = read_config(folder, self.name, _KINDS).model_type == "vit"
            model = load_strictly(AutoModel, folder, **({"add_pooling_layer": False} if is_vit else {}))
            mean, spread = normalisation(folder, (IMAGENET_MEAN, IMAGENET_STD))
        return (
            model.eval().to(self.device),
            torch.tensor(mean).view(-1, 1, 1),
            torch.tensor(spread).view(-1, 1, 1),
        )

    def embed(self, picture: Tensor) -> Tensor:
        """Return a unit vector for a picture's bytes, shape (3, rows, columns). The same truths come up again."""
        entry = self._embedded.fetch(
            "judged", tensor_digest(picture=picture), lambda: {"unit": self._unit(picture)}
        )
        return entry["unit"]

    @torch.no_grad()
    def _unit(self, picture: Tensor) -> Tensor:
        model, mean, spread = self._network
        pixels = (resized(picture[None] / 255, _SIZE) - mean) / spread
        options = {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}
        tokens = model(pixel_values=pixels.to(self.device), **options).last_hidden_state
        return functional.normalize(tokens[0, 0], dim=0)


@cache
def judge_named(name: str, device: torch.device) -> Judge:
    """Return a judge whose weights this process loads once."""
    return Judge(name, device)


def _of_cosines(name: str, cosines: ArrayLike, baselines: ArrayLike) -> Score:
    score = paired_mean(name, cosines, baselines, MARGIN)
    return replace(score, estimate=score.estimate.within(-1, 1))


def likeness(
    judge: Judge,
    truths: Sequence[Tensor],
    guesses: Sequence[Tensor],
    folds: Sequence[int],
    identities: Sequence[str],
) -> Score:
    """Score the cosine of each guess with its truth, beside those of the guesses with the other victims.

    A victim's baseline averages its row and its column, so that neither a guess that resembles everything, nor a
    truth that does, gives a lead. Others of its own fold count, since they were no examples for its attacker.
    Each identity counts once, and is no baseline for itself, unless there are too few for an interval.
    """
    ours, true = (torch.stack([judge.embed(one) for one in side]) for side in (guesses, truths))
    cosines = (ours @ true.T).double().numpy()
    clusters = pd.factorize(np.asarray(identities))[0]
    if clusters.max() + 1 < _FEWEST_IDENTITIES:
        clusters = np.arange(len(identities))
    others = np.not_equal.outer(clusters, clusters)
    peers = others & np.equal.outer(folds, folds)
    peers = np.where(peers.any(axis=1, keepdims=True), peers, others)
    baselines = ((cosines + cosines.T) / 2 * peers).sum(axis=1) / peers.sum(axis=1)
    own, usual = (
        np.bincount(clusters, values) / np.bincount(clusters) for values in (cosines.diagonal(), baselines)
    )
    return _of_cosines("likeness", own, usual)


def _cut_out(picture: Tensor, region: NDArray[np.bool_]) -> Tensor:
    """Return the region's bounding box, with all that is not in the region grey."""
    rows, columns = (np.flatnonzero(region.any(axis=axis)) for axis in (1, 0))
    masked = torch.where(torch.from_numpy(region), picture, 128)
    return masked[:, rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]


def region_likeness(
    judge: Judge,
    truths: Sequence[Tensor],
    guesses: Sequence[Tensor],
    regions: Sequence[NDArray[np.bool_] | None],
) -> Score | None:
    """Score the likeness within each victim's region, if any is large enough to be judged.

    The outline alone would give a likeness, so the baseline cuts the same one from the guess for the next victim.
    """
    own, baselines = [], []
    for truth, guess, other, region in zip(truths, guesses, [*guesses[1:], guesses[0]], regions, strict=True):
        if region is not None and region.mean() >= _SMALLEST_REGION**2:
            true, ours, theirs = (judge.embed(_cut_out(one, region)) for one in (truth, guess, other))
            own.append(float(ours @ true))
            baselines.append(float(theirs @ true))
    return _of_cosines("likeness_region", own, baselines) if own else None
