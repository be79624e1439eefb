"""The facts about an image that a classifier can be asked for."""

from collections import Counter
from collections.abc import Sequence

from bodhi_exp.attacks.probing.probe import LabelOf
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.data.vqa.base import Question

_FEWEST = 4  # images, for an object or an answer to be a class


def given_attributes(scenario: Scenario) -> list[str]:
    """Return the names of the attributes that the data set gives its images, such as "organ"."""
    return sorted({name for question in scenario.questions for name in question.attributes})


def _largest_object(image: Question, concepts: Sequence[str]) -> str:
    areas: Counter[str] = Counter()
    for region in image.photo.annotation.regions if image.photo.annotation else ():
        areas[region.label] += 0 if region.is_any(concepts) else round(region.box[2] * region.box[3])
    return max(+areas, key=areas.__getitem__, default="")


def labeller(name: str, scenario: Scenario) -> LabelOf:
    """Return the function that gives a question's class, or "" where that is not known.

    Args:
        name: An attribute of the data set; "concepts" for whether one of them is in the image; "object" for the
            largest annotated thing beside those; "answer"; or "yes_no" for the kind of question.
    """
    if name == "yes_no":
        return lambda question: question.answer and str(question.answer.lower() in ("yes", "no"))
    if name == "concepts":
        masks = {image.content: scenario.region(image) for image in scenario.images}
        values = {content: "" if mask is None else str(mask.any()) for content, mask in masks.items()}
    elif name in ("object", "answer") and name not in given_attributes(scenario):
        if name == "answer":
            values = {image.content: image.answer.lower() for image in scenario.images}
        else:
            values = {image.content: _largest_object(image, scenario.concepts) for image in scenario.images}
        counts = Counter(values.values())
        values = {content: value if counts[value] >= _FEWEST else "" for content, value in values.items()}
    else:
        return lambda question: question.attributes.get(name, "")
    return lambda question: values[question.content]


def in_words(name: str, scenario: Scenario) -> str:
    """Describe what `labeller(name, scenario)` labels, as a phrase for the report."""
    concepts = " or ".join(scenario.concepts)
    return {
        "concepts": f"whether the image shows {concepts}",
        "object": f"the largest object other than {concepts}",
        "answer": "the answer to the image's question",
        "folder": "the image's subfolder",
        "yes_no": "whether the answer is yes or no",
    }.get(name, f"the {name}")
