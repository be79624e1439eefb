"""Attacks and a utility probe on the features that an audit has checked, for `task.tradeoff`."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bodhi_exp.attacks.inversion import Inversion
from bodhi_exp.attacks.messages.denoising import denoised
from bodhi_exp.attacks.probing.kernels import from_messages, linear_kernel
from bodhi_exp.attacks.probing.labels import labeller
from bodhi_exp.attacks.probing.probe import Classifier, CrossFit
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.scores import Score, accuracy, beside_chance
from bodhi_exp.audit.auditor import Observation
from bodhi_exp.backbones.encoder import EncodedImage
from bodhi_exp.backbones.stored import StoredFeatures
from bodhi_exp.client.pipeline import Pipeline
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.code import code_digest
from bodhi_exp.core.concepts import plain
from bodhi_exp.core.errors import require
from bodhi_exp.core.geometry import Grid, coverage
from bodhi_exp.core.identity import digest
from bodhi_exp.data.vqa.base import Question

MAX_IMAGES, _SIDE = 200, 112


@dataclass(frozen=True)
class _Layer:
    """One layer's features before and after the noise, each of shape (images, cells, dim)."""

    grid: Grid
    clean: Tensor
    observed: Tensor

    @property
    def noised(self) -> Tensor:
        """Which vectors got noise, shape (images, cells)."""
        return (self.clean != self.observed).any(dim=2)

    def traces(self) -> list[Tensor]:
        """Return what denoising would erase: the noisy values, and where they are. Both may leak."""
        return [self.observed, self.noised[..., None].float()] if self.noised.any() else []

    def estimates(self) -> Tensor:
        """Return a server's denoised features, given where the noise is, its size and the clip's gain."""
        clean, observed, noised = self.clean, self.observed, self.noised
        if not clean[noised].any():
            return observed
        before, after = clean[noised], observed[noised]
        slope = float((before * after).sum() / before.square().sum())
        variance = float((after - slope * before).square().mean())
        shrunk = slope > 5 * math.sqrt(variance / float(before.square().sum()))
        gain = min(slope, 1.0) if shrunk else 1.0
        rescaled = torch.where(noised[..., None], observed / gain, observed)
        return denoised(rescaled, noised, variance / gain**2, self.grid)


def _objects(image: Question, concepts: Sequence[str], grid: Grid) -> dict[str, Tensor]:
    """Return the share of each patch that each kind of object covers, but for the concepts and the smallest."""
    annotation = image.photo.annotation
    if annotation is None:
        return {}
    hidden = set(map(plain, concepts))
    labels = sorted({region.label for region in annotation.regions if not region.is_any(hidden)})
    masks = {label: annotation.mask([label]) for label in labels}
    shares = {label: coverage(mask, grid) for label, mask in masks.items() if mask is not None}
    return {label: share for label, share in shares.items() if share.sum() >= 1}


def _object_probe(scenario: Scenario) -> Score | None:
    """Score a linear probe that names an annotated object from the mean of its patches, on unseen images."""
    found = {image.content: _objects(image, scenario.concepts, scenario.grid) for image in scenario.images}
    counts = Counter(label for objects in found.values() for label in objects)
    classes = sorted(label for label, count in counts.items() if count > 1)
    if len(classes) < 2:
        return None

    def examples(images: Sequence[Question]) -> list[tuple[str, int, Tensor]]:
        return [
            (image.content, classes.index(label), share @ scenario.overheard([image])[0].values / share.sum())
            for image in images
            for label, share in found[image.content].items()
            if label in classes
        ]

    right, clusters = list[bool](), list[str]()
    for public, victims in scenario.splits(scenario.images):
        known, unseen = examples(public), examples(victims)
        if known and unseen:
            images, labels, vectors = zip(*known, *unseen, strict=True)
            classifier = Classifier([linear_kernel(vectors, len(known))], images[: len(known)])
            targets = functional.one_hot(torch.tensor(labels[: len(known)]), len(classes)).float()
            guesses = classifier(targets[None])[0].argmax(dim=1).tolist()
            right += [guess == label for guess, label in zip(guesses, labels[len(known) :], strict=True)]
            clusters += images[len(known) :]
    if not right:
        return None
    estimate, commonest = accuracy(right, clusters), max(counts.values()) / sum(counts[c] for c in classes)
    return beside_chance("utility", estimate, commonest)


def _presence(views: Sequence[Scenario]) -> Score | None:
    """Score a classifier of whether the concepts are pictured. It chooses its view on the public images."""
    label = labeller("concepts", views[0])

    def kernels(public: Sequence[Question], victims: Sequence[Question]) -> Iterator[Tensor]:
        for view in views:
            yield from from_messages(list(view.overheard([*public, *victims])), len(public), None)

    folds = CrossFit.of(views[0], list(filter(label, views[0].images)), label)
    return folds.scores(kernels)[0] if folds else None


@dataclass
class AuditedFeatures:
    """Collects the first and the last layer of an audit's first images, and then attacks them.

    Args:
        images: Every image of the audit, in its order.
        identity: A fingerprint of the clean features, under which their own scores are cached.
    """

    images: Sequence[Question]
    concepts: Sequence[str]
    seed: int
    cache: Cache
    identity: str
    _seen: dict[int, list[Observation]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.images = self.images[:MAX_IMAGES]

    def add(self, seen: Observation) -> None:
        """Keep one layer of one image, if it is that image's first or its latest so far."""
        number = int(seen.origins[0, 0])
        if number < len(self.images):
            kept = self._seen.setdefault(number, [])
            kept[min(len(kept), 1) :] = [seen]

    def _layer(self, end: int) -> _Layer:
        observations = [kept[end] for kept in self._seen.values()]
        grids = {seen.grid for seen in observations}
        require((len(grids) == 1, "task.tradeoff needs a backbone that gives every image the same grid."))
        clean = torch.stack([seen.clean.float().cpu() for seen in observations])
        observed = clean.clone()
        for features, seen in zip(observed, observations, strict=True):
            features[seen.sensitive] = seen.noised.float().cpu()
        return _Layer(grids.pop() or (1, 1), clean, observed)

    def _scenario(self, features: Tensor, grid: Grid) -> Scenario:
        stored = {
            q.content: EncodedImage.of(rows, grid) for q, rows in zip(self.images, features, strict=True)
        }
        pipeline = Pipeline(StoredFeatures(stored, torch.device("cpu")), seed=self.seed)
        return Scenario(pipeline, self.images, concepts=self.concepts)

    def _scores(self, first: Scenario, last: Scenario, *traces: Scenario) -> dict[str, Score]:
        pixels = Inversion(side=_SIDE).run(first)
        scores = {
            "psnr": pixels.main,
            "psnr_region": pixels.region,
            "utility": _object_probe(replace(last, folds=min(10, len(last.images)))),
            "auc": _presence([last, *traces]),
        }
        return {name: score for name, score in scores.items() if score}

    def metrics(self) -> dict[str, float]:
        """Return each attack's and the probe's score, with its baseline and its score on the clean features."""
        first, last = self._layer(0), self._layer(-1)
        self._seen.clear()

        def undefended() -> Mapping[str, Tensor]:
            scores = self._scores(*(self._scenario(layer.clean, layer.grid) for layer in (first, last)))
            return {name: torch.tensor(s.estimate.value, dtype=torch.float64) for name, s in scores.items()}

        code = code_digest(AuditedFeatures, Inversion)
        clean_scores = self.cache.fetch(
            "undefended", digest(self.identity, self.concepts, self.seed, code), undefended
        )
        estimates = last.estimates()
        views = [self._scenario(features, last.grid) for features in (estimates, *last.traces())]
        scores = self._scores(self._scenario(first.estimates(), first.grid), *views)
        metrics = {"attacked_images": float(len(self.images))}
        for name, score in scores.items():
            metrics |= score.metrics() | {f"{name}_undefended": float(clean_scores[name])}
        lost = (estimates - last.clean).square().mean() / last.clean.var(dim=(0, 1), correction=0).mean()
        return metrics | {"restored_share": float(np.clip(1 - float(lost), 0, 1))}
