"""From image files to the cache, beside the model's bare forward pass."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from benchmarks.gpu.results import TOLERANCES, Check, Figure, Result, relative_error
from benchmarks.gpu.workspace import Workspace
from bodhi_exp.backbones.contrastive import Siglip
from bodhi_exp.backbones.extractor import Extractor
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.progress import batches
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.pictures import Picture


def _share(
    space: Workspace,
    work: str,
    photos: Sequence[Photo],
    extract: Callable[[Cache], object],
    tower: torch.nn.Module,
    prepare: Callable[[Sequence[Photo]], Tensor],
) -> Figure:
    """The bare pass takes batches that are on the device already. Extraction starts from an empty cache."""
    inputs: list[Tensor] = []
    reading = space.seconds(lambda: inputs.extend(map(prepare, batches(photos, Siglip.batch_size))))
    with torch.no_grad():
        bare = space.median_seconds(lambda: deque((tower(pixel_values=pixels) for pixels in inputs), 0))
    whole = space.median_seconds(lambda: extract(Cache(space.new_folder())))
    each = [1e3 * seconds / len(photos) for seconds in (whole, reading, bare)]
    detail = "an image takes {:.3g} ms, decoding and resizing {:.3g} ms, the bare pass {:.3g} ms".format(
        *each
    )
    return Figure(f"Extraction with {work}", bare / whole, "of the bare throughput", detail)


def _backbone(space: Workspace) -> Iterator[Result]:
    photos, name = space.photos, space.model("SigLIP")
    backbone, reference = Siglip(name=name, device=str(space.device)), Siglip(name=name, device="cpu")
    dtype = str(backbone.dtype).removeprefix("torch.")
    found, expected = (one.encode([photos[0].load()])[0].layers for one in (backbone, reference))
    errors = torch.tensor([relative_error(a.values, b.values) for a, b in zip(found, expected, strict=True)])
    yield Check(f"SigLIP in {dtype}, error of the worst layer", float(errors.max()), TOLERANCES[dtype])
    yield _share(
        space,
        f"SigLIP in {dtype}",
        photos,
        lambda cache: deque(Extractor(backbone, cache).features(photos), 0),
        backbone.network.module,
        lambda batch: backbone.prepare([photo.load() for photo in batch]),
    )


def _vlm(space: Workspace, model: str, tower: str) -> Figure:
    vlm, photos = space.vlm(model), space.photos[: space.sizes.vlm_photos]
    return _share(
        space,
        f"the tower of {model.split()[0]} in {vlm.dtype}",
        photos,
        lambda cache: vlm.filler(cache, Siglip.batch_size).fill(map(Picture.of, photos)),
        vlm.model.get_submodule(tower),
        lambda batch: torch.cat([vlm.pixels(p.load()) for p in batch]).to(space.device, vlm.model.dtype),
    )


def measure(space: Workspace) -> Iterator[Result]:
    yield from _backbone(space)
    yield _vlm(space, "SmolVLM", "model.vision_model")
    yield _vlm(space, "LLaVA with 2 layers", "model.vision_tower")
