"""Telling the masks and label maps that lie in a data set's folder from its photographs.

They are the pictures in Pascal VOC's SegmentationClass and SegmentationObject, in Cityscapes' gtFine and gtCoarse,
and in trimaps. Elsewhere, a picture's path must have a word such as mask, label, annotations or gt.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import numpy as np

from bodhi_exp.core.errors import InputError
from bodhi_exp.core.progress import track
from bodhi_exp.data.decoders import Samples
from bodhi_exp.data.images import MAX_PIXELS, open_picture, size_if_readable

# Pascal VOC, Cityscapes and Oxford-IIIT Pet keep nothing else in these folders.
_LABEL_FOLDER = re.compile(r"segmentation(class|object)\w*|gt(fine|coarse)|trimaps", re.IGNORECASE)
_WORD = (
    r"(mask|label|labelmap|labelid|annotation|ann|anno|annot|seg|segm|segmentation|gt|groundtruth|truth|"
    r"trimap|matte|panoptic|semantic|instance|instanceid|pixelmap)s?"
)
_ENDING = re.compile(rf"[-_. ]({_WORD}|leftimg8bit|image|img|sat|l)([-_. ]\w+)?$", re.IGNORECASE)
_BEGINNING = re.compile(rf"^({_WORD}|image|img)[-_. ]", re.IGNORECASE)
_FEW_VALUES, _FLAT_SHARE, _TWO_TONE_SHARE = 32, 0.9, 0.95


def _has_label_word(name: PurePosixPath) -> bool:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name.with_suffix("")))
    return any(re.fullmatch(_WORD, word) for word in re.findall("[a-z]+", spaced.lower()))


def _subject(name: PurePosixPath) -> str:
    """Return what "0001.jpg", "0001_mask.png" and "mask_0001.png" share."""
    return _BEGINNING.sub("", _ENDING.sub("", name.stem)).lower()


def _is_flat(path: Path) -> bool:
    """Tell whether a picture consists of areas of one value, as no photograph does."""
    try:
        with open_picture(path, MAX_PIXELS) as opened:
            decoded = opened.decode()
            values = np.atleast_3d(decoded.bands if isinstance(decoded, Samples) else np.asarray(decoded))
    except InputError:
        return False  # it is reported with the photographs
    if opened.lossy:
        return bool(((values < 16) | (values > 239)).all(axis=2).mean() >= _TWO_TONE_SHARE)
    same = (values[:, 1:] == values[:, :-1]).all(axis=2)
    return bool(same.sum() >= _FLAT_SHARE * same.size or len(np.unique(values)) <= _FEW_VALUES)


def label_pictures(pictures: Mapping[str, Path]) -> list[str]:
    """Return the names of the pictures that only annotate others.

    A folder called "masks" may hold photographs of masks, so its name is not enough. A label picture must
    also be flat, and have the name and the size of another picture.
    """
    labels, doubtful, others = [], [], defaultdict(list)
    for name, path in pictures.items():
        parts = PurePosixPath(name)
        if any(map(_LABEL_FOLDER.fullmatch, parts.parent.parts)):
            labels.append(name)
            continue
        others[_subject(parts)].append(path)
        if _has_label_word(parts):
            doubtful.append(name)
    paired = [name for name in doubtful if len(others[_subject(PurePosixPath(name))]) > 1]
    flat = {
        pictures[name]: name
        for name in track(paired, "Finding masks", len(paired))
        if _is_flat(pictures[name])
    }
    for path, name in flat.items():
        size = size_if_readable(path)
        partners = (other for other in others[_subject(PurePosixPath(name))] if other not in flat)
        if any(size_if_readable(other) == size for other in partners):
            labels.append(name)
    return sorted(labels)
