"""Fill the cache with a data set's features, so that later runs need no encoder."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bodhi_exp.backbones.encoder import BackboneLayer, BatchEncoder, model_title
from bodhi_exp.backbones.extractor import Extractor
from bodhi_exp.backbones.plain import as_backbone
from bodhi_exp.core.constraints import Count, CountOrZero
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.filling import Filler
from bodhi_exp.core.progress import track
from bodhi_exp.data.photos import Photo, PhotoSource
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.plants import Plant, planted
from bodhi_exp.data.vqa.base import QuestionSource
from bodhi_exp.data.vqa.selection import questions_or_photos
from bodhi_exp.redaction.base import Redaction
from bodhi_exp.reporting.page import Page
from bodhi_exp.tasks.base import Context, Outcome, Task, ready
from bodhi_exp.tasks.unused import OF_QUESTIONS, Unused, because
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.smolvlm import SmolVlm


def _fill(context: Context, filler: Filler[Any, Any], items: Sequence[Any], of_all: int) -> tuple[int, float]:
    """Return how many of a shard's items had to be encoded, and the gigabytes that the whole set will take."""
    first, rest = items[: filler.batch_size], items[filler.batch_size :]
    encoded = filler.fill(first)
    sizes = [sum(values.nbytes for values in entry.values()) for entry in filler.entries(first)]
    needed = of_all * sum(sizes) / len(sizes) / 1e9
    if needed > context.cache.limit_gb:
        problem = (
            f"These {of_all} images need about {needed:.3g} GB, so the cache would drop the first to fit"
        )
        raise InputError(f"{problem} the last: raise cache_limit_gb, in the later runs too.")
    return encoded + filler.fill(track(rest, "Encoding", len(rest))), needed


@dataclass(frozen=True, kw_only=True)
class extract(Task):
    """Encodes one shard of the images. `conf/task/extract.yaml` explains the options."""

    dataset: QuestionSource | PhotoSource
    backbone: Any
    vlm: Vlm | None = None
    plant: Plant | None = None
    redaction: Redaction | None = None
    layer: str | None = None
    shards: Count = 1
    shard: CountOrZero = 0
    batch_size: Count = 8

    def conditions(self) -> list[tuple[object, str]]:
        problem = f"shard={self.shard} is not one of {self.shards} shards: give 0 to {self.shards - 1}."
        return [(self.shard < self.shards, problem)]

    @cached_property
    def _vlm(self) -> Vlm | None:
        """The VLM to encode with. A data set of questions takes the default one, unless a layer is named."""
        if self.vlm is None and self.layer is None and isinstance(self.dataset, QuestionSource):
            return SmolVlm()
        return self.vlm

    def unused(self) -> dict[str, Unused]:
        if self._vlm:
            in_its_place = "a vlm is encoded in its place, unless task.layer is set and no vlm"
            return {
                **because(in_its_place, "backbone"),
                **because("a vlm has one layer of tokens", "layer"),
                **because("the model is asked no question", *OF_QUESTIONS),
                **because("task.batch_size takes its place", "vlm.batch_size"),
            }
        return because(
            "the audit has no such setting", "plant", "redaction", "batch_size", when=not self.layer
        )

    def _encoder(self, context: Context) -> BatchEncoder | None:
        """Return the encoder of what a client sends, or None for all of a backbone's layers, as an audit reads."""
        if self._vlm:
            return self._vlm.to(context.device)
        if self.layer is None:
            return None
        layer = None if self.layer == "last" else self.layer
        return BackboneLayer(as_backbone(self.backbone, context.device), layer, context.device)

    def _photos(self, context: Context) -> tuple[list[Photo], int]:
        """Return this shard's photographs, and the number of all."""
        plant = None if "plant" in self.unused() else self.plant
        questions = planted(questions_or_photos(self.dataset), plant, context.seed)
        photos = list({id(question.photo): question.photo for question in questions}.values())
        problem = f"task.shards={self.shards} is more than the {len(photos)} images: give fewer."
        require((self.shards <= len(photos), problem))
        own = photos[self.shard :: self.shards]
        if self.redaction:
            self.redaction.check(own)
        return own, len(photos)

    def dry_run(self, context: Context) -> Outcome:
        self._encoder(context)
        return ready({"images": len(self._photos(context)[0])})

    def run(self, context: Context) -> Outcome:
        encoder, (photos, of_all) = self._encoder(context), self._photos(context)
        start, cache = time.perf_counter(), context.cache
        if encoder is None:
            title = model_title(self.backbone)
            extractor = Extractor(as_backbone(self.backbone, context.device), cache)
            encoded, needed = _fill(context, extractor.filler(), photos, of_all)
        else:
            pictures = [Picture.of(photo) for photo in track(photos, "Reading", len(photos))]
            if self.redaction:
                pictures = [self.redaction.applied(picture, cache) for picture in pictures]
            title = encoder.title
            encoded, needed = _fill(context, encoder.filler(cache, self.batch_size), pictures, of_all)
        metrics = {
            "images": len(photos),
            "encoded": encoded,
            "cache_gb": needed,
            "extract_seconds": time.perf_counter() - start,
        }
        sentence = f"The cache holds {title}'s features of {len(photos)} images, of which {encoded} were new."
        return Outcome({**metrics, "model": title}, Page("Extraction", [sentence]), ["model", *metrics])
