"""Read-out: the server has the decoder, so it asks its own questions of the tokens that it was sent."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from bodhi_exp.attacks import quiz
from bodhi_exp.attacks.asking import Reading, readings
from bodhi_exp.attacks.base import Attack, Result
from bodhi_exp.attacks.code_reader import TRIAL_PICTURES, CodeReader
from bodhi_exp.attacks.examples import EXAMPLES, example
from bodhi_exp.attacks.practice import practice_photos
from bodhi_exp.attacks.quiz import Probe
from bodhi_exp.attacks.rates import paired_rate
from bodhi_exp.attacks.received import Received
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scores import Score, hit_rate, share_of_trials
from bodhi_exp.client.pipeline import Request
from bodhi_exp.core.errors import at_least, require
from bodhi_exp.core.intervals import clustered_mean
from bodhi_exp.data.plants import Code, Planted
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.vlm.adapters import adapted
from bodhi_exp.vlm.answers import Answerer
from bodhi_exp.vlm.scoring import SCORES
from bodhi_exp.vlm.sequences import Prompt, VisualPrefix

_MAPPED_MESSAGES, _TRIAL_QUESTIONS = 64, 16
_KINDS = ("auto", "code", "dataset")

Intercept = Callable[[Sequence[Question]], list[Received]]


def _answerer(scenario: Scenario) -> Answerer:
    pipeline = scenario.pipeline
    return Answerer(
        pipeline.vlm, pipeline.cache, variant=pipeline.adapter.fingerprint() if pipeline.adapter else ""
    )


def _best_reading(scenario: Scenario, public: Sequence[Probe]) -> Reading:
    """The attacker: take the reading under which the answers to its own questions are likeliest."""
    options = list(readings(scenario, [Request.of(probe.sent) for probe in public[:_MAPPED_MESSAGES]]))
    trial = public[:_TRIAL_QUESTIONS]
    messages, answers = scenario.overheard([p.sent for p in trial]), [p.asked.answer for p in trial]

    def loss(reading: Reading) -> float:
        prompts = [Prompt(reading(one), p.asked.text) for one, p in zip(messages, trial, strict=True)]
        with adapted(scenario.pipeline.vlm, scenario.pipeline.adapter):
            return fmean(_answerer(scenario).losses(prompts, answers))

    return min(options, key=loss) if len(options) > 1 else options[0]


@dataclass(frozen=True, kw_only=True)
class Readout(Attack):
    """Asks the decoder for what the client did not mean to send.

    Args:
        questions: "code" for a planted code; "dataset" for each image's other questions; a list of the user's
            own; or "auto" for the code if one is planted, and else the data set's.
        practice: How many codes the attacker plants in public images of its own.
        epochs: How often it goes through those to tune its decoder, unless it reads them untuned.
    """

    questions: str | Sequence[str] = "auto"
    practice: int = 512
    epochs: int = 1

    title = "Read-out"
    threat = (
        "The server sees the features that are sent, has the whole decoder, and asks its own questions. It can run the "
        "client, with and without its defence, on public images, from which it learns to undo the defence and to treat "
        "the holes that pruning leaves. It knows what a planted label looks like, and may tune its decoder to read one."
    )
    baseline = "The baseline is the same question, asked of another image's message."
    labels = {  # noqa: RUF012
        "recovered": "the share recovered",
        "digit_accuracy": "the share of digits read in their places",
        "asked_accuracy": "the accuracy when the message was sent for the question",
    }
    highlights = ("digit_accuracy", "asked_accuracy")

    def __post_init__(self) -> None:
        given = self.questions
        usable = given in _KINDS if isinstance(given, str) else given and all(text.strip() for text in given)
        advice = f"""give {", ".join(_KINDS)}, or a list such as 'attack.questions=["Is there a person?"]'"""
        require(
            (usable, f"attack.questions={given} names no question: {advice}."),
            at_least("attack.practice", self.practice, TRIAL_PICTURES),
            at_least("attack.epochs", self.epochs, 0),
        )

    def training_settings(self, *, tuned: bool) -> Sequence[str]:
        return ()

    def reads_codes(self, plant: object) -> bool:
        return self.questions == "code" or (self.questions == "auto" and isinstance(plant, Code))

    def check(self, scenario: Scenario) -> None:
        super().check(scenario)
        if self.reads_codes(scenario.plant):
            require((isinstance(scenario.plant, Code), "attack.questions=code needs a code: add plant=code."))
        elif isinstance(self.questions, str):
            asked = [probe.asked for probe in quiz.of_dataset(scenario)]
            count = len({q.content for _, victims in scenario.splits(asked) for q in victims})
            advice = "add plant=code, list attack.questions, or choose a data set of questions"
            problem = f"Read-out needs two images or more with a question that was not sent: {advice}."
            require((count > 1, problem))

    def run(self, scenario: Scenario) -> Result:
        return self._run(scenario, scenario.intercept)

    def after_restoring(self, scenario: Scenario) -> Score:
        def restored(victims: Sequence[Question]) -> list[Received]:
            messages: dict[str, Received] = {}
            for public, fold in scenario.splits(victims):
                found = scenario.restored(public[:_MAPPED_MESSAGES], fold)[1]
                messages.update(zip((victim.key for victim in fold), found, strict=True))
            return [messages[victim.key] for victim in victims]

        return self._run(scenario.without_stages, restored).main

    def _run(self, scenario: Scenario, intercept: Intercept) -> Result:
        return (self._codes if self.reads_codes(scenario.plant) else self._questions)(scenario, intercept)

    def _codes(self, scenario: Scenario, intercept: Intercept) -> Result:
        plant = scenario.plant
        assert isinstance(plant, Code)
        victims = [q for q in scenario.images if scenario.recorded is None or q.content in scenario.recorded]
        truths = [q.photo.secret.text for q in victims if isinstance(q.photo, Planted)]
        practice = practice_photos(scenario.pipeline.stages.public.photos, plant, self.practice)
        reader = CodeReader.after(scenario, practice, self.epochs)
        guesses = reader(intercept(victims), plant.digits)

        # The codes are independent, so chance is exact, and one that is read in full is no accident.
        right = np.array(list(map(list, guesses))) == np.array(list(map(list, truths)))
        digits = share_of_trials("digit_accuracy", right, 0.1)
        whole = hit_rate("recovered", right.all(axis=1).tolist(), 0.1**plant.digits)
        elsewhere = fmean(
            guess == truth for guess, truth in zip(guesses[1:] + guesses[:1], truths, strict=True)
        )
        note = "A code is recovered if every digit is right. Leads are over chance, which is exact here."
        return Result(
            [replace(whole, baseline=max(whole.baseline, elsewhere)), digits],
            len(victims),
            {"decoder_tuned": int(reader.adapter is not None)},
            [note, *(["The server tuned its decoder on codes of its own."] if reader.adapter else [])],
            examples=[
                example(scenario, *row) for row in zip(victims[:EXAMPLES], truths, guesses, strict=False)
            ],
            doubt="single digits are still read more often than chance" if digits.works else "",
        )

    @staticmethod
    def _with_readings(scenario: Scenario, probes: Sequence[Probe]) -> Iterator[tuple[Probe, Reading]]:
        """Yield each victim's probes, with the reading that was chosen on the other folds."""
        for public, victims in scenario.splits([probe.asked for probe in probes]):
            sides = ({question.content for question in side} for side in (public, victims))
            own, theirs = ([probe for probe in probes if probe.asked.content in side] for side in sides)
            reading = _best_reading(scenario, own)
            yield from ((probe, reading) for probe in theirs)

    def _questions(self, scenario: Scenario, intercept: Intercept) -> Result:
        listed = not isinstance(self.questions, str)
        every = quiz.of_list(scenario, self.questions) if listed else quiz.of_dataset(scenario)
        probes, ways = zip(*self._with_readings(scenario, every), strict=True)
        asked = [probe.asked for probe in probes]

        def tokens(messages: Sequence[Received]) -> list[VisualPrefix]:
            return [reading(one) for reading, one in zip(ways, messages, strict=True)]

        def answers(prefixes: Sequence[VisualPrefix]) -> list[str]:
            prompts = [Prompt(prefix, q.text) for prefix, q in zip(prefixes, asked, strict=True)]
            with adapted(scenario.pipeline.vlm, scenario.pipeline.adapter):
                return [answer.text for answer in _answerer(scenario)(prompts)]

        def marks(texts: Sequence[str]) -> list[float]:
            return [SCORES[q.score](text, q.answers) for text, q in zip(texts, asked, strict=True)]

        own = tokens(intercept([probe.sent for probe in probes]))
        of_image = {q.content: prefix for q, prefix in zip(asked, own, strict=True)}
        pairs = quiz.in_pairs(list(of_image))
        groups = [pairs[q.content][1] for q in asked]
        read, blind = answers(own), marks(answers([of_image[pairs[q.content][0]] for q in asked]))
        scores = [paired_rate("recovered", marks(read), blind, [1] * len(asked), groups)]
        figures: dict[str, float] = {"questions": len(asked)}
        if not listed and scenario.recorded is None:
            meant = marks(answers(tokens(intercept(asked))))
            scores.append(paired_rate("asked_accuracy", meant, blind, [1] * len(asked), groups))
            figures |= clustered_mean(np.subtract(meant, marks(read)), groups).named("unasked_gap")
        shown = range(0, len(asked), -(-len(asked) // EXAMPLES))
        note = (
            "An answer is recovered if it is the one that the model gives with no defence, true or not."
            if listed
            else "Each question is asked of the message that was sent for another, and has the data set's own score."
        )
        examples = [
            example(scenario, probes[n].sent, f"{asked[n].text} {asked[n].answer}", read[n]) for n in shown
        ]
        return Result(scores, len(of_image), figures, [note], examples=examples)
