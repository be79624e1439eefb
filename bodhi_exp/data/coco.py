"""COCO instances, in the official layout."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from bodhi_exp.core.concepts import plain, require_known
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import check_size, existing_folder, read_json
from bodhi_exp.data.photos import Photo, PhotoSource
from bodhi_exp.data.regions import Annotation, Region


def _numbers(values: Sequence[Any]) -> list[float]:
    numbers = [float(value) for value in values]
    if not all(map(math.isfinite, numbers)):
        raise ValueError("a coordinate is not finite")
    return numbers


def _outline(segmentation: Any, height: int, width: int) -> list[list[float]] | dict[str, Any] | None:
    """Return the RLE or the polygons that enclose an area, or None if only the box is usable."""
    if not segmentation:
        return None
    if isinstance(segmentation, dict):
        counts = segmentation["counts"]
        if not counts:
            return None
        size = [int(side) for side in segmentation["size"]]
        if size != [height, width] or (isinstance(counts, list) and sum(counts) != height * width):
            raise ValueError(f"its RLE mask does not fill its image, which is {width} x {height}")
        return {"size": size, "counts": counts}
    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    return [_numbers(polygon) for polygon in polygons if len(polygon) >= 6] or None


def _identifier(value: Any) -> str:
    """Exporters write the same id as 7, 7.0 or "7"."""
    return str(value).strip().removesuffix(".0")


@dataclass(frozen=True, kw_only=True)
class Coco(PhotoSource):
    """Reads `root/SPLIT/` and `root/annotations/instances_SPLIT.json`.

    Args:
        regions: Take "masks" or "boxes" as the ground truth, or "none" to ignore the annotations.
        max_file_gb: Refuse a larger annotation file.
    """

    root: str
    split: str = "val2017"
    regions: Literal["masks", "boxes", "none"] = "masks"
    max_file_gb: float = 2.0

    def listing(self) -> list[Photo]:
        return self._contents[0]

    def check_concepts(self, concepts: Sequence[str]) -> None:
        if self.regions != "none":
            remedy = " To audit it without ground truth, set dataset.regions=none."
            require_known(concepts, self._contents[1], "This COCO data set", remedy)

    def counts(self) -> dict[str, int]:
        regions = [
            region for photo in self.photos() if photo.annotation for region in photo.annotation.regions
        ]
        boxes = sum(region.outline is None for region in regions) if self.regions == "masks" else 0
        return {**super().counts(), "box_fallbacks": boxes}

    @cached_property
    def _contents(self) -> tuple[list[Photo], frozenset[str]]:
        root = existing_folder(self.root, "dataset.root")
        file = root / "annotations" / f"instances_{self.split}.json"
        splits = [
            path.stem.removeprefix("instances_") for path in sorted(file.parent.glob("instances_*.json"))
        ]
        advice = f"Set dataset.split to {' or '.join(splits)}." if splits else "Check dataset.root."
        require((file.is_file(), f"{file} does not exist. {advice}"))
        check_size(file, self.max_file_gb, "dataset.max_file_gb")
        document = read_json(file)
        folder = root / self.split if (root / self.split).is_dir() else root / "images" / self.split
        try:
            return self._parse(document, folder)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            cause = f"a record lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{file} is not a valid COCO instances file: {cause}.") from None

    def _parse(self, document: Any, folder: Path) -> tuple[list[Photo], frozenset[str]]:
        names = {_identifier(category["id"]): plain(category["name"]) for category in document["categories"]}
        labels = frozenset(names.values())
        images = {_identifier(image["id"]): image for image in document["images"]}
        if any(images[_identifier(image["id"])] != image for image in document["images"]):
            raise ValueError("two different images share an id")
        regions = defaultdict(list)
        for record in document.get("annotations") or []:
            if (image_id := _identifier(record["image_id"])) in images:  # subsets often keep all annotations
                regions[image_id].append(self._region(record, images[image_id], names))
        # Test splits list images and no annotations, which does not mean that they show nobody.
        annotated = self.regions != "none" and "annotations" in document
        photos = []
        for image_id, image in sorted(images.items(), key=lambda item: item[1]["file_name"]):
            annotation = Annotation(int(image["width"]), int(image["height"]), labels, regions[image_id])
            name = image["file_name"].replace("\\", "/")
            photos.append(Photo(name, folder / name, annotation if annotated else None, self.max_pixels))
        return photos, labels

    def _region(self, record: Any, image: Any, names: dict[str, str]) -> Region:
        try:
            if (category := _identifier(record["category_id"])) not in names:
                raise ValueError(f"its category {category} is not listed")
            segmentation = record.get("segmentation") if self.regions == "masks" else None
            outline = _outline(segmentation, int(image["height"]), int(image["width"]))
            box = (record.get("bbox") or [0, 0, 0, 0]) if outline else record["bbox"]
            left, top, width, height = _numbers(box)
        except (ValueError, TypeError) as error:
            raise ValueError(f"annotation {record.get('id')} is unusable ({error})") from None
        return Region(names[category], (left, top, width, height), outline)
