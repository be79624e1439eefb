"""Feature extraction and a whole cold audit, beside the stock model's bare forward pass."""

import tempfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import SiglipVisionModel, logging

from benchmarks.common import Row, coco_root, command, seconds
from bodhi_exp.backbones.contrastive import Siglip
from bodhi_exp.backbones.extractor import Extractor
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.hub import locate
from bodhi_exp.core.progress import batches
from bodhi_exp.data.coco import Coco


def measure() -> Iterator[Row]:
    root, backbone = coco_root(), Siglip()
    photos = Coco(root=str(root), split="train2017", limit=130).photos()
    logging.set_verbosity_error()  # or it lists every weight of the text tower as unexpected
    stock = backbone.placed(SiglipVisionModel.from_pretrained(locate(backbone.name)))
    stock.use_head = False  # the pooled vector is not among the features

    @torch.no_grad()
    def forward(pixels: torch.Tensor) -> float:
        return float(stock(pixel_values=pixels).last_hidden_state.sum())  # waits for a GPU

    bare = extraction = 0.0
    with tempfile.TemporaryDirectory() as folder:
        extractor = Extractor(backbone, Cache(Path(folder)))
        extractor.key(photos[0])  # reads the weights, which is part of loading the model
        forward(backbone.prepare([photos[0].load()]))
        backbone.encode([photos[0].load()])
        for some in batches(photos, 4 * backbone.batch_size):  # in turn, so that a slow spell hits both
            pixels = backbone.prepare([photo.load() for photo in some]).split(backbone.batch_size)
            bare += seconds(lambda: list(map(forward, pixels)))  # noqa: B023
            extraction += seconds(lambda: deque(extractor.features(some), 0))  # noqa: B023
    detail = f"{extraction:.1f} s, {bare:.1f} s"
    yield Row("Extraction, share of the bare throughput", bare / extraction, 0.95, True, detail)
    with tempfile.TemporaryDirectory() as folder:
        cold, _ = command(
            Path(folder),
            "dataset=coco",
            f"dataset.root='{root}'",
            "dataset.split=train2017",
            "dataset.limit=130",
        )
    detail = f"{cold:.1f} s for the whole process, with a new store"
    yield Row(f"Cold audit of {len(photos)} images, times the bare pass", cold / bare, 1.45, False, detail)
