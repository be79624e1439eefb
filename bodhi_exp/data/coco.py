"""COCO instances, in the official layout or as an annotation tool exports them.

- COCO: annotations/instances_SPLIT.json, with the images in SPLIT/.
- CVAT: the same file, with the images in images/SPLIT/ or images/.
- Roboflow: SPLIT/_annotations.coco.json, with the images beside it.
- Label Studio: result.json, with the images in images/.
- FiftyOne: labels.json or SPLIT/labels.json, with the images in data/ beside it.
- Others: any JSON file in the root or in annotations/, whose name is the split's.

The data set consists of the images that the file lists. One that is listed twice gets the objects of both entries.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from bodhi_exp.core.concepts import plain
from bodhi_exp.core.errors import InputError, some
from bodhi_exp.core.files import check_size, read_json
from bodhi_exp.core.progress import warn_once
from bodhi_exp.data.annotated import AnnotatedSource, matching_files
from bodhi_exp.data.coco_objects import Categories, identifier, read_region
from bodhi_exp.data.images import UnreadableImageError, size_if_readable, unlisted_images
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.regions import Annotation, are_corners, are_shares

# The first that matches a file is the layout.
_LAYOUTS = (
    "annotations/instances_*.json",  # the official one, and CVAT
    "*/_annotations.coco.json",  # Roboflow
    "_annotations.coco.json",
    "result.json",  # Label Studio
    "labels.json",  # FiftyOne
    "*/labels.json",
    "annotations/*.json",
    "*.json",
    "*/annotations.json",
)
_PROBES = 20  # images that are looked for, to tell where they all are


class _Contents(NamedTuple):
    photos: list[Photo]
    categories: Categories
    folder: Path  # of the images


@dataclass(frozen=True, kw_only=True)
class Coco(AnnotatedSource):
    """Reads a COCO file and its images. `annotations` names the file, and `images` their folder."""

    def splits(self) -> dict[str, Path]:
        for layout in _LAYOUTS:
            files = matching_files(self._root, layout)
            if files:
                by_folder = layout.startswith("*/")
                return {f.parent.name if by_folder else f.stem.removeprefix("instances_"): f for f in files}
        return {}

    def listing(self) -> list[Photo]:
        return self._contents.photos

    def photos(self) -> list[Photo]:
        try:
            return super().photos()
        except UnreadableImageError as error:
            if any(isinstance(p.source, Path) and p.source.exists() for p in self.listing()[:_PROBES]):
                raise
            raise InputError(f"{error} If the images are in another folder, set dataset.images.") from None

    def check_concepts(self, concepts: Sequence[str]) -> None:
        super().check_concepts(concepts)
        if self.regions == "none":
            return
        for concept in map(plain, concepts):
            children = [name for name, line in self._contents.categories.ancestors.items() if concept in line]
            if children:
                warn_once(
                    f"'{concept}' is a supercategory in this data set, so it covers {some(children, 12)}."
                )

    @cached_property
    def _unlisted(self) -> list[str]:
        photos, _, folder = self._contents
        tops = {photo.name.partition("/")[0] if "/" in photo.name else "" for photo in photos} - {".."}
        # The root also holds other splits, and previews with the objects drawn in.
        folders = [folder / top for top in tops] if folder == self._root else [folder]
        return unlisted_images(folders, (folder / photo.name for photo in photos))

    def _concepts(self) -> Collection[str]:
        return self._contents.categories.labels | self._contents.categories.parents

    @cached_property
    def _contents(self) -> _Contents:
        if self.annotations is not None:
            file = self._located("annotations", self.annotations, "file")
            split = self.split or file.stem.removeprefix("instances_")
        else:
            splits, advice = self.splits(), "Check dataset.root, or name the file in dataset.annotations."
            if not splits:
                raise InputError(
                    f"{self._root} has no COCO file, such as annotations/instances_*.json. {advice}"
                )
            split = self._chosen(splits)
            file = splits[split]
        check_size(file, self.max_file_gb, "dataset.max_file_gb")
        document = read_json(file, self.encoding)
        try:
            if not isinstance(document, dict):
                raise ValueError("it has no images and categories, so export it in the COCO format")
            return self._parse(document, self._folders(file, split))
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            cause = f"a record lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{file} is not a valid COCO instances file: {cause}.") from None

    def _folders(self, file: Path, split: str) -> list[Path]:
        """Return the folders that may hold the images, the likeliest first."""
        if self.images is not None:
            return [self._located("images", self.images, "folder")]
        beside = [place / name for place in (file.parent, self._root) for name in ("", "images", "data")]
        return [
            path for path in (self._root / split, self._root / "images" / split, *beside) if path.is_dir()
        ]

    def _parse(self, document: Any, folders: Sequence[Path]) -> _Contents:
        categories, entries = Categories.of(document), _images_and_objects(document)
        folder, names = _find([image["file_name"].replace("\\", "/") for image, _ in entries], folders)
        # Test splits list images and no annotations, which does not mean that they show nobody.
        annotated = self.regions != "none" and document.get("annotations") is not None
        photos = []
        for (image, objects), name in zip(entries, names, strict=True):
            annotation = self._annotation(image, objects, folder / name, categories) if annotated else None
            photos.append(Photo(name, folder / name, annotation, self.max_pixels))
        annotations = [photo.annotation for photo in photos if photo.annotation]
        if are_shares([region.box for one in annotations for region in one.regions]):
            raise ValueError("every box is within one pixel, so give pixels and not shares of the image")
        if are_corners(annotations):
            warn_once(
                "Many of the COCO file's boxes leave their images, and all would fit as left, top, right, bottom. "
                "They are read as COCO's left, top, width, height: convert them if they are corners."
            )
        return _Contents(photos, categories, folder)

    def _annotation(
        self, image: Any, objects: Sequence[Any], path: Path, categories: Categories
    ) -> Annotation:
        width, height = (int(float(image.get(side) or 0)) for side in ("width", "height"))
        size = (width, height) if width and height else size_if_readable(path, self.max_pixels)
        outlines = self.regions == "masks" and all(size)
        regions = [read_region(record, size, categories, outlines=outlines) for record in objects]
        return Annotation(*size, categories.labels, regions, categories.parents)


def _images_and_objects(document: Any) -> list[tuple[Any, list[Any]]]:
    """Return each image's record and those of its objects, in the order of the files' names."""
    images = {identifier(image["id"]): image for image in document["images"]}
    if any(images[identifier(image["id"])] != image for image in document["images"]):
        raise ValueError("two different images share an id")
    objects = defaultdict(list)  # subsets often keep the annotations of all images
    for record in document.get("annotations") or []:
        objects[identifier(record["image_id"])].append(record)
    if objects and images and not objects.keys() & images.keys():
        warn_once("None of the COCO file's annotations has the id of one of its images.")
    by_name: dict[str, tuple[Any, list[Any]]] = {}
    for key, image in images.items():  # a picture is listed once for each annotator or merged task
        by_name.setdefault(image["file_name"], (image, []))[1].extend(objects[key])
    return [by_name[name] for name in sorted(by_name)]


def _find(names: list[str], folders: Sequence[Path]) -> tuple[Path, list[str]]:
    """Return the folder that holds the images, and their names in it.

    Label Studio writes the paths that they had on its server, so a name's last part is tried too.
    """
    last_parts = [name.rpartition("/")[2] for name in names]
    spellings = [names, last_parts] if len(set(last_parts)) == len(set(names)) else [names]
    places = [(folder, spelling) for spelling in spellings for folder in folders]
    step = len(names) // _PROBES + 1
    return max(places, key=lambda place: sum((place[0] / name).is_file() for name in place[1][::step]))
