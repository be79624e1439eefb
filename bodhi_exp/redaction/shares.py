"""How much a redaction blanks, and how much of what is annotated it leaves."""

from collections.abc import Sequence

import numpy as np

from bodhi_exp.core.cache import Cache
from bodhi_exp.core.intervals import Estimate, binomial_interval, bounded_ratio
from bodhi_exp.core.progress import track
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.vqa.content import content_of
from bodhi_exp.redaction.base import Redaction, painted

REDACTION_HEADLINE = ("redacted_share", "annotated_left_share")


def redaction_shares(
    redaction: Redaction | None, photos: Sequence[Photo], concepts: Sequence[str], cache: Cache
) -> dict[str, float]:
    """Return the mean share of an image that is blanked, and the share of annotated pixels that is left.

    The second needs masks. Large regions outweigh small ones in it, so the shares of images with over half, and
    over a tenth, of their region left are given too.
    """
    if redaction is None:
        return {}
    blanked, annotated, left = [], [], []
    distinct = list({content_of(photo): photo for photo in photos}.values())
    for photo in track(distinct, "Redacting", len(distinct)):
        width, height = photo.upright_size()
        grey = painted(redaction.boxes(Picture.of(photo), cache), (height, width))
        blanked.append(grey.mean())
        if (mask := photo.mask(concepts)) is not None and mask.any():
            annotated.append(mask.mean())
            left.append((mask & ~grey).mean())
    figures = {"redacted_share": float(np.mean(blanked))}
    if count := len(annotated):
        share = bounded_ratio(left, annotated, 0)
        figures |= share.named("annotated_left_share") | {"annotated_images": count}
        for name, least in {"annotated_missed_share": 0.5, "annotated_exposed_share": 0.1}.items():
            images = int((np.divide(left, annotated) > least).sum())
            figures |= Estimate(images / count, *binomial_interval(images, count)).named(name)
    return figures
