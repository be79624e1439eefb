"""Fill the cache with a data set's features, so that later runs need no encoder."""

import time
from collections.abc import Sequence
from typing import Any

from bodhi_exp.backbones.encoder import BackboneLayer, BatchEncoder, model_title
from bodhi_exp.backbones.extractor import Extractor
from bodhi_exp.backbones.plain import as_backbone
from bodhi_exp.core.errors import at_least, require
from bodhi_exp.core.filling import Filler
from bodhi_exp.core.progress import track
from bodhi_exp.data.photos import Photo, PhotoSource
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.plants import Plant, planted
from bodhi_exp.data.vqa.base import QuestionSource
from bodhi_exp.data.vqa.selection import questions_or_photos
from bodhi_exp.redaction.base import Redaction
from bodhi_exp.reporting.page import Page
from bodhi_exp.tasks.base import Context, Outcome, ready
from bodhi_exp.tasks.unused import Unused, because
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.smolvlm import SmolVlm


def _model(vlm: Vlm | None, dataset: QuestionSource | PhotoSource, layer: str | None) -> Vlm | None:
    return vlm or (SmolVlm() if isinstance(dataset, QuestionSource) and layer is None else None)


def unused(vlm: Vlm | None, dataset: Any, layer: str | None, **_: Any) -> dict[str, Unused]:
    """Return the settings that these arguments leave unused."""
    of_vlm = _model(vlm, dataset, layer) is not None
    return {
        **because(
            "a vlm is encoded in its place, unless task.layer is set and no vlm", "backbone", when=of_vlm
        ),
        **because("a vlm has one layer of tokens", "task.layer", when=of_vlm),
        **because(
            "the audit has no such setting",
            "plant",
            "redaction",
            "task.batch_size",
            when=not of_vlm and not layer,
        ),
    }


def _fill(context: Context, filler: Filler[Any, Any], items: Sequence[Any], of_all: int) -> tuple[int, float]:
    """Return how many of a shard's items had to be encoded, and the gigabytes that the whole set will take."""
    encoded = filler.fill(first := items[: filler.batch_size])
    sizes = [sum(values.nbytes for values in entry.values()) for entry in filler.entries(first)]
    needed = of_all * sum(sizes) / len(sizes) / 1e9
    problem = (
        f"These {of_all} images need about {needed:.3g} GB, so the cache would drop the first to fit the last"
    )
    require((needed <= context.cache.limit_gb, f"{problem}: raise cache_limit_gb, in the later runs too."))
    return encoded + filler.fill(track(items[len(first) :], "Encoding", len(items) - len(first))), needed


def extract(
    context: Context,
    *,
    dataset: QuestionSource | PhotoSource,
    backbone: Any,
    vlm: Vlm | None = None,
    plant: Plant | None = None,
    redaction: Redaction | None = None,
    layer: str | None = None,
    shards: int = 1,
    shard: int = 0,
    batch_size: int = 8,
) -> Outcome:
    """Encode one shard of the images. `conf/task/extract.yaml` explains the options."""
    require(
        at_least("task.shards", shards, 1),
        at_least("task.batch_size", batch_size, 1),
        (0 <= shard < shards, f"task.shard={shard} is not one of {shards} shards: give 0 to {shards - 1}."),
    )
    questions = planted(questions_or_photos(dataset), plant, context.seed)
    photos: list[Photo] = list({id(question.photo): question.photo for question in questions}.values())
    require(
        (shards <= len(photos), f"task.shards={shards} is more than the {len(photos)} images: give fewer.")
    )
    own, vlm = photos[shard::shards], _model(vlm, dataset, layer)
    if redaction:
        redaction.check(own)
    encoder: BatchEncoder | None = vlm.to(context.device) if vlm else None
    if encoder is None and layer is not None:
        name = None if layer == "last" else layer
        encoder = BackboneLayer(as_backbone(backbone, context.device), name, context.device)
    if context.dry_run:
        return ready({"images": len(own)})

    start, cache = time.perf_counter(), context.cache
    if encoder is None:
        title, items = model_title(backbone), list[Any](own)
        filler: Filler[Any, Any] = Extractor(as_backbone(backbone, context.device), cache).filler()
    else:
        pictures = map(Picture.of, track(own, "Reading", len(own)))
        items = [redaction.applied(picture, cache) if redaction else picture for picture in pictures]
        title, filler = encoder.title, encoder.filler(cache, batch_size)
    encoded, needed = _fill(context, filler, items, len(photos))
    metrics = {
        "images": len(own),
        "encoded": encoded,
        "cache_gb": needed,
        "extract_seconds": time.perf_counter() - start,
    }
    sentence = f"The cache holds {title}'s features of {len(own)} images, of which {encoded} were new."
    return Outcome({**metrics, "model": title}, Page("Extraction", [sentence]), ["model", *metrics])
