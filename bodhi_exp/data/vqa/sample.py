"""Model-labelled questions on the built-in photographs. They show how a run works; no more."""

from dataclasses import dataclass

from bodhi_exp.data.sample import Sample
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.data.vqa.source import Division, Subsets, VqaSource

_QUESTIONS: dict[str, list[tuple[str, ...]]] = {
    "astronaut.png": [
        ("What color is the suit?", "orange"),
        ("Which country's flag is this?", "usa", "united states", "american", "america", "us"),
        ("Is the woman smiling?", "yes"),
    ],
    "camera.png": [
        ("What is the camera standing on?", "tripod"),
        ("What covers the ground?", "grass"),
        ("Is the man indoors?", "no"),
    ],
    "chelsea.png": [("What animal is this?", "cat"), ("Are its eyes closed?", "no")],
    "coffee.png": [
        ("What is in the cup?", "coffee", "espresso"),
        ("What utensil is on the saucer?", "spoon"),
    ],
    "motorcycle_left.png": [("What color is the motorcycle?", "red"), ("Is anyone riding it?", "no")],
    "rocket.jpg": [("What stands between the towers?", "rocket"), ("Are the lights on?", "yes")],
    "coins.png": [("What are these objects?", "coins"), ("How many rows are there?", "4")],
    "page.png": [
        ("Is there text in the picture?", "yes"),
        ("What is the last word of the title?", "segmentation"),
    ],
}


@dataclass(frozen=True, kw_only=True)
class VqaSample(VqaSource):
    """Eighteen questions on eight photographs: too few to split, so all are used by default."""

    split: Division = "all"

    def subsets(self) -> Subsets:
        questions = [
            Question(f"{photo.name}-{number}", photo, text, tuple(answers))
            for photo in Sample(max_pixels=self.max_pixels).listing()
            for number, (text, *answers) in enumerate(_QUESTIONS[photo.name])
        ]
        return {"all": questions.copy}
