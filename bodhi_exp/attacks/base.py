"""The base class of every attack, and the result that an attack returns."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar

import pandas as pd
from PIL import Image

from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.examples import Example
from bodhi_exp.attacks.scoring.scores import Score
from bodhi_exp.attacks.view import AttackerLog, AttackerView
from bodhi_exp.core.constraints import Checked
from bodhi_exp.core.errors import require
from bodhi_exp.core.streams import seeded_globally, stream
from bodhi_exp.data.vqa.base import Question

SEES_FEATURES = ("centralized", "split", "u_shaped")
NO_FEATURES = "a federated client sends adapters and no features. Try attack=span, idlg or membership"


@dataclass(frozen=True)
class Result:
    """The scores and the examples from one run of an attack.

    Args:
        scores: The first is the attack's own. One named like it, with "_region", is for the sensitive regions.
        images: How many victims were scored.
        pictures: For each of a few victims: the truth, the reconstruction and the baseline.
        examples: For a few victims of an attack that reads a secret: the truth and the guess.
        doubt: Why the main score's failure must not credit a defence, such as that part of the secret was read.
        compared: The names of further scores that are also measured with no defence.
        deciding: The names of further scores that show a leak by themselves.
        reconstructions: Each victim's redrawn picture, by the victim's id.
        chart: The eye chart's scores, with a row for each height.
        readings: For a few eye charts: the picture, and a line for each code on what was printed and read.
    """

    scores: Sequence[Score]
    images: int
    figures: Mapping[str, float | str | None] = field(default_factory=dict)
    notes: Sequence[str] = ()
    pictures: Sequence[Sequence[Image.Image]] = ()
    examples: Sequence[Example] = ()
    doubt: str = ""
    compared: Sequence[str] = ()
    deciding: Sequence[str] = ()
    reconstructions: Mapping[str, Image.Image] = field(default_factory=dict)
    chart: pd.DataFrame | None = None
    readings: Sequence[tuple[Image.Image, str]] = ()
    log: AttackerLog = field(default_factory=AttackerLog)

    @property
    def main(self) -> Score:
        """The score that reports lead with."""
        return self.scores[0]

    @property
    def decisive(self) -> list[Score]:
        """The main score, and any others that show a leak by themselves."""
        return [self.main, *(score for score in self.scores[1:] if score.name in self.deciding)]

    @property
    def works(self) -> bool:
        """Whether any of those beats its baseline."""
        return any(score.works for score in self.decisive)

    @property
    def region(self) -> Score | None:
        """The main score within the sensitive regions, if that was measured."""
        return next((score for score in self.scores if score.name == f"{self.main.name}_region"), None)

    def metrics(self) -> dict[str, Any]:
        """Return every score with its interval, baseline and lead, and the other figures, by metric name."""
        of_scores = {name: value for score in self.scores for name, value in score.metrics().items()}
        return {**of_scores, **self.figures}


@dataclass(frozen=True, kw_only=True)
class Attack(Checked, ABC):
    """An attack's settings, its threat model, and the experiment that scores it."""

    title: ClassVar[str]
    threat: ClassVar[str]
    reveals: ClassVar[str] = "succeed in this attack"  # completes "A server can ...", for a non-specialist
    baseline: ClassVar[str] = "The baseline is chance."
    labels: ClassVar[Mapping[str, str]] = {}  # the report's words for its own scores, by their names
    highlights: ClassVar[Sequence[str]] = ()  # further scores that the report's lead and the terminal give
    paradigms: ClassVar[Sequence[str]] = SEES_FEATURES
    elsewhere: ClassVar[str] = NO_FEATURES  # why it makes no sense against the other paradigms
    reads_recordings: ClassVar[bool] = True
    needs_vlm: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        if "title" not in vars(cls):
            cls.title = cls.__name__

    def __post_init__(self) -> None:
        super().__post_init__()
        for setting in fields(self):
            # Without the decorator and the annotation, the parent's default would silently win.
            given = vars(type(self)).get(setting.name, setting.default)
            advice = f"annotate it, and put @dataclass(frozen=True, kw_only=True) above {type(self).__name__}"
            require((given is setting.default, f"{setting.name}={given} is not a setting yet: {advice}."))

    def check(self, scenario: Scenario) -> None:
        """Raise if the attack makes no sense here. No model is loaded."""
        name, choices = scenario.paradigm.name, " or ".join(self.paradigms)
        advice = "leave backbone out, or choose reidentify, identity, inversion, legibility or attribute"
        require(
            (scenario.on_vlm or not self.needs_vlm, f"{self.title} attacks the training of a VLM: {advice}.")
        )
        require(
            (
                name in self.paradigms,
                f"{self.title} does not apply to paradigm={name}: {self.elsewhere}. It takes paradigm={choices}.",
            ),
            (
                self.reads_recordings or not scenario.recorded,
                f"{self.title} cannot work from recorded activations: give adapter=DIR in place of recording=DIR.",
            ),
        )

    def training_settings(self, *, tuned: bool) -> Sequence[str]:
        """Name the settings of `paradigm`, `schedule` and `lora` that the attack reads.

        `tuned` says that the victim's adapter is given. A group's name stands for all of its settings.
        """
        return "paradigm", "schedule", "lora"

    def sees_one_image_alone(self, scenario: Scenario) -> bool:
        """Tell whether the attacker has only a victim's visual features, so that a `Ceiling` can apply."""
        return False

    def has_control(self, scenario: Scenario) -> bool:
        """Tell whether the same attack can be run with the defence taken away. A recording cannot be made again."""
        return scenario.recorded is None

    def scorer_digest(self, scenario: Scenario) -> str:
        """Return a digest of any model that scores the attack, for the keys of cached scores."""
        return ""

    def strength(self, scenario: Scenario) -> dict[str, str | float]:
        """Return the metrics that say how the model under attack limits the attacker."""
        return {}

    def in_words(self, result: Result) -> str:
        """Complete "A server can ..." for a result that shows a leak."""
        return self.reveals

    def doubt_from(self, further: Sequence[Score]) -> str:
        """Return a `Result.doubt` if any of these scores works, since part of the secret is then still read."""
        working = [self.labels[score.name] for score in further if score.works]
        return f"{working[0]} still beats its baseline" if working else ""

    @abstractmethod
    def run(self, scenario: Scenario) -> Result:
        """Play the attacker against the scenario's client, and score its guesses beside their baselines."""


@dataclass(frozen=True, kw_only=True)
class FeatureAttack(Attack):
    """An attack on what is sent, from any encoder. `layer` (a name, or "middle") chooses one of a backbone's."""

    layer: str | None = None

    threat = (
        "The attacker sees the features that are sent, and can run the client, with and without its defence, on "
        "pictures of its own."
    )
    needs_vlm = False

    def sees_one_image_alone(self, scenario: Scenario) -> bool:
        return True

    def training_settings(self, *, tuned: bool) -> Sequence[str]:
        return ()


@dataclass(frozen=True, kw_only=True)
class GuessingAttack(FeatureAttack):
    """An attack in two parts. `guess` is the attacker, and `run` is the experiment that scores it."""

    @abstractmethod
    def guess(self, view: AttackerView) -> Iterable[Any]:
        """Return or yield one guess for each of `view.intercepted`, in their order."""

    def guesses(self, view: AttackerView, victims: Sequence[Question], seed: int) -> list[Any]:
        """Play the attacker on the victims' messages, and return a guess for each.

        It gets them in a random order, as theirs may follow the labels. It is a new copy every time, since one
        fold's public images are the next fold's victims, and it must not remember them.
        """
        random = stream(seed, "attacker", victims[0].content)
        order = random.permutation(len(victims))
        attacker = copy.deepcopy(self)
        with seeded_globally(random):
            returned = attacker.guess(replace(view, intercepted=view.intercepted.in_order(order)))
            guesses = list(returned) if isinstance(returned, Iterable) else []
        problem = f"{self.title}.guess gave {len(guesses)} guesses for {len(victims)} messages"
        require((len(guesses) == len(victims), f"{problem}: give one for each of view.intercepted."))
        return [guesses[place] for place in order.argsort()]
