"""A few victims for the report: the picture, what was sent of it, and what the server read."""

from dataclasses import dataclass

from PIL import Image

from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.pruning.pruner import blank

EXAMPLES = 6  # how many a report shows
_SIDE = 384


@dataclass(frozen=True)
class Example:
    """One victim as the report shows it: its picture, its secret and the server's guess.

    Args:
        sent: The picture with what was blanked, and the cells whose tokens were dropped, in grey.
        truth, read: The secret and the server's guess, in words.
        found: A picture that the server picked, if its guess is one.
    """

    picture: Image.Image
    sent: Image.Image
    truth: str
    read: str
    found: Image.Image | None = None


def _small(picture: Image.Image) -> Image.Image:
    copy = picture.copy()
    copy.thumbnail((_SIDE, _SIDE))
    return copy


def example(
    scenario: Scenario, victim: Question, truth: str, read: str, found: Image.Image | None = None
) -> Example:
    """Return the `Example` of a victim, with thumbnails of its picture and of what was sent."""
    picture = _small(victim.photo.load())
    sent = _small(scenario.pipeline.view(Picture.of(victim.photo), victim.text).picture.load())
    return Example(picture, blank(sent, *scenario.kept(victim)), truth, read, found and _small(found))
