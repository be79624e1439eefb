"""Attacks and a utility probe on the features that an audit has checked, for `task.tradeoff`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from bodhi_exp.attacks.base import Result
from bodhi_exp.attacks.effort import ATTACKS_VERSION, Effort
from bodhi_exp.attacks.inversion import Inversion
from bodhi_exp.attacks.messages.audited_layer import AuditedLayer
from bodhi_exp.attacks.probing.kernels import from_messages, linear_kernel
from bodhi_exp.attacks.probing.labels import labeller
from bodhi_exp.attacks.probing.probe import Classifier, CrossFit
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.conclusion import main_scores
from bodhi_exp.attacks.scoring.scores import Score, accuracy, beside_chance
from bodhi_exp.attacks.secrets.audited_charts import AuditedCharts, FirstLayers
from bodhi_exp.audit.auditor import Observation
from bodhi_exp.backbones.encoder import EncodedImage
from bodhi_exp.backbones.stored import StoredFeatures
from bodhi_exp.client.pipeline import Pipeline
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.code import code_digest
from bodhi_exp.core.concepts import plain
from bodhi_exp.core.geometry import Grid, coverage
from bodhi_exp.core.identity import digest
from bodhi_exp.data.vqa.base import Question

MAX_IMAGES, _SIDE = 200, 112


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
        rows = []
        for image in images:
            for label, share in found[image.content].items():
                if label in classes:
                    mean = share @ scenario.overheard([image])[0].values / share.sum()
                    rows.append((image.content, classes.index(label), mean))
        return rows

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


class Tradeoff(NamedTuple):
    """The attacks' metrics, and for a few victims the picture and its reconstruction."""

    metrics: Mapping[str, Any]
    pictures: Sequence[Sequence[Image.Image]]


@dataclass
class AuditedFeatures:
    """Collects the first and the last layer of an audit's first images, and then attacks them.

    Args:
        images: Every image of the audit, in its order.
        identity: A fingerprint of the clean features, under which their own scores are cached.
        effort: With one, the pictures are judged and an eye chart is read. That takes far longer.
        first_layers: Audits further photographs in the same way, for the eye chart.
    """

    images: Sequence[Question]
    concepts: Sequence[str]
    seed: int
    cache: Cache
    identity: str
    effort: Effort | None
    first_layers: FirstLayers
    device: torch.device
    _first: dict[int, Observation] = field(default_factory=dict)
    _last: dict[int, Observation] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.images = self.images[:MAX_IMAGES]

    def add(self, seen: Observation) -> None:
        """Keep one layer of one image, if it is that image's first or its latest so far."""
        number = int(seen.origins[0, 0])
        if number < len(self.images):
            self._first.setdefault(number, seen)
            self._last[number] = seen

    def _scenario(self, features: Tensor, grid: Grid) -> Scenario:
        stored = {
            q.content: EncodedImage.of(rows, grid) for q, rows in zip(self.images, features, strict=True)
        }
        pipeline = Pipeline(StoredFeatures(stored, self.device), seed=self.seed)
        return Scenario(pipeline, self.images, concepts=self.concepts)

    def _redrawn(self, features: Tensor, grid: Grid) -> Result:
        if self.effort is None:
            return Inversion(side=_SIDE, effort="quick", judge=None).run(self._scenario(features, grid))
        return Inversion(effort=self.effort).run(self._scenario(features, grid))

    def _scores(self, redrawn: Result, last: Scenario, *traces: Scenario) -> dict[str, Score]:
        scores = {
            **main_scores(redrawn),
            "utility": _object_probe(replace(last, folds=min(10, len(last.images)))),
            "auc": _presence([last, *traces]),
        }
        return {name: score for name, score in scores.items() if score}

    def attack(self) -> Tradeoff:
        """Return each attack's and the probe's score, with its baseline and its score on the clean features."""
        first, last = AuditedLayer.of([*self._first.values()]), AuditedLayer.of([*self._last.values()])
        self._first, self._last = {}, {}
        estimates = last.estimates()
        views = [self._scenario(features, last.grid) for features in (estimates, *last.traces())]
        redrawn = self._redrawn(first.estimates(), first.grid)
        scores = self._scores(redrawn, *views)
        metrics: dict[str, Any] = {"attacked_images": float(len(self.images))}
        charts = None
        if self.effort:
            charts = AuditedCharts.of(views[0], self.effort, self.first_layers)
            read = charts.read(noised=True)
            scores["digits"] = read.main
            metrics |= {"smallest_read": read.figures["smallest_read"], "judge": redrawn.figures["judge"]}
            metrics |= {"effort": self.effort, "attacks_version": ATTACKS_VERSION}

        def undefended() -> Mapping[str, Tensor]:
            clean = self._scores(
                self._redrawn(first.clean, first.grid), self._scenario(last.clean, last.grid)
            )
            if charts:
                clean["digits"] = charts.read(noised=False).main
            return {name: torch.tensor(s.estimate.value, dtype=torch.float64) for name, s in clean.items()}

        judge = Inversion().scorer_digest(views[0]) if self.effort else ""
        key = digest(
            self.identity,
            self.concepts,
            self.seed,
            self.effort,
            judge,
            self.device.type,
            code_digest(AuditedFeatures),
        )
        clean_scores = self.cache.fetch("undefended", key, undefended)
        for name, score in scores.items():
            metrics |= score.metrics() | {f"{name}_undefended": float(clean_scores[name])}
        lost = (estimates - last.clean).square().mean() / last.clean.var(dim=(0, 1), correction=0).mean()
        metrics["restored_share"] = float(np.clip(1 - float(lost), 0, 1))
        return Tradeoff(metrics, [row[:2] for row in redrawn.pictures] if self.effort else ())
