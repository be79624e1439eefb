"""Read-out: the server has the decoder, so it asks its own questions of the tokens that it was sent."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Annotated

from bodhi_exp.attacks.base import Attack, Result
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.examples import EXAMPLES, example
from bodhi_exp.attacks.scoring.rates import in_pairs, paired_rate
from bodhi_exp.attacks.secrets import quiz
from bodhi_exp.attacks.secrets.asking import AskingServer, Reading, readings
from bodhi_exp.attacks.secrets.code_reader import TRIAL_PICTURES
from bodhi_exp.attacks.secrets.planted_codes import CODE_LABELS, read_codes
from bodhi_exp.attacks.secrets.quiz import Probe
from bodhi_exp.client.pipeline import Request
from bodhi_exp.core.constraints import CountOrZero, at_least
from bodhi_exp.core.errors import require
from bodhi_exp.core.intervals import clustered_change
from bodhi_exp.data.plants import SECRET, Address, Code
from bodhi_exp.redaction.shares import redaction_shares
from bodhi_exp.vlm.adapters import adapted
from bodhi_exp.vlm.answers import Answerer
from bodhi_exp.vlm.scoring import SCORES, word_recall
from bodhi_exp.vlm.sequences import Prompt, VisualPrefix

_MAPPED_MESSAGES, _TRIAL_QUESTIONS = 64, 16
_KINDS = ("auto", "code", "dataset")


def _answerer(scenario: Scenario) -> Answerer:
    pipeline = scenario.vlm_pipeline
    return Answerer(
        pipeline.vlm, pipeline.cache, variant=pipeline.adapter.fingerprint() if pipeline.adapter else ""
    )


def _are_blanked(scenario: Scenario) -> bool:
    """Tell whether a redaction blanks nearly all of every secret, which leaves a better reader nothing to gain."""
    pipeline, photos = scenario.pipeline, [image.photo for image in scenario.images]
    shares = redaction_shares(pipeline.redaction, photos, [SECRET], pipeline.cache)
    return shares.get("annotated_exposed_share") == 0


def _best_reading(scenario: Scenario, server: AskingServer, public: Sequence[Probe]) -> Reading:
    """The attacker: take the reading that answers its own questions best, or else with the lowest loss."""
    spread = list({probe.sent.content: probe for probe in public}.values())  # a map is judged between images
    options = list(readings(server, [Request.of(probe.sent) for probe in spread[:_MAPPED_MESSAGES]]))
    trial = spread[:_TRIAL_QUESTIONS]
    messages, answers = list(scenario.overheard([p.sent for p in trial])), [p.asked.answer for p in trial]

    def merit(reading: Reading) -> tuple[float, float]:
        prompts = [Prompt(reading(one), p.asked.text) for one, p in zip(messages, trial, strict=True)]
        with adapted(scenario.vlm, scenario.vlm_pipeline.adapter):
            read, losses = _answerer(scenario)(prompts), _answerer(scenario).losses(prompts, answers)
        marks = (SCORES[p.asked.score](one.text, p.asked.answers) for one, p in zip(read, trial, strict=True))
        return fmean(marks), -fmean(losses)

    return max(options, key=merit) if len(options) > 1 else options[0]


@dataclass(frozen=True, kw_only=True)
class Readout(Attack):
    """Asks the server's decoder for what the client did not mean to send, such as a code in the picture.

    Args:
        questions: "code" for a planted code; "dataset" for each image's other questions; a list of the user's
            own; or "auto" for a planted code or address if there is one, and else the data set's.
        practice: How many codes the attacker plants in public images of its own.
        epochs: How often it goes through those to tune its decoder, unless it reads them untuned.
    """

    questions: str | Sequence[str] = "auto"
    practice: Annotated[int, at_least(TRIAL_PICTURES)] = 512
    epochs: CountOrZero = 1

    title = "Read-out"
    reveals = "answer its own questions about these pictures"
    threat = (
        "The server sees the features that are sent, has the whole decoder, and asks its own questions. It can run the "
        "client, with and without its defence, on public images, from which it learns to undo the defence and to treat "
        "the holes that pruning leaves. It knows how a planted label looks, and may tune its decoder to read a code."
    )
    baseline = "The baseline is the same question, asked of another image's message."
    labels = {  # noqa: RUF012
        **CODE_LABELS,
        "word_recall": "the share of the undefended answer's words that are given",
        "asked_accuracy": "the accuracy when the message was sent for the question",
    }
    highlights = ("digit_accuracy", "asked_accuracy")

    def conditions(self) -> list[tuple[object, str]]:
        given = self.questions
        usable = given in _KINDS if isinstance(given, str) else given and all(text.strip() for text in given)
        advice = f"""give {", ".join(_KINDS)}, or a list such as 'attack.questions=["Is there a person?"]'"""
        return [(usable, f"questions={given} names no question: {advice}.")]

    def training_settings(self, *, tuned: bool) -> Sequence[str]:
        return ()

    def reads_codes(self, plant: object) -> bool:
        """Tell whether the attack is after a planted code, and not the answers to questions."""
        return self.questions == "code" or (self.questions == "auto" and isinstance(plant, Code))

    def _reads_addresses(self, scenario: Scenario) -> bool:
        return self.questions == "auto" and isinstance(scenario.plant, Address)

    def sees_one_image_alone(self, scenario: Scenario) -> bool:
        return self.reads_codes(scenario.plant)

    def check(self, scenario: Scenario) -> None:
        super().check(scenario)
        if self.reads_codes(scenario.plant):
            require((isinstance(scenario.plant, Code), "attack.questions=code needs a code: add plant=code."))
        elif isinstance(self.questions, str):
            asked = [probe.asked for probe in self._probes(scenario)]
            count = len({q.content for _, victims in scenario.splits(asked) for q in victims})
            advice = "add plant=code, list attack.questions, or choose a data set of questions"
            problem = f"Read-out needs two images or more with a question that was not sent: {advice}."
            require((count > 1, problem))

    def run(self, scenario: Scenario) -> Result:
        return self._codes(scenario) if self.reads_codes(scenario.plant) else self._questions(scenario)

    def _codes(self, scenario: Scenario) -> Result:
        victims = [q for q in scenario.images if scenario.recorded is None or q.content in scenario.recorded]
        server = AskingServer.of(scenario.unblanked)
        return read_codes(scenario, victims, scenario.intercept(victims), server, self.practice, self.epochs)

    def _probes(self, scenario: Scenario) -> list[Probe]:
        if not isinstance(self.questions, str):
            return quiz.of_list(scenario, self.questions)
        return quiz.of_addresses(scenario) if self._reads_addresses(scenario) else quiz.of_dataset(scenario)

    @staticmethod
    def _with_readings(scenario: Scenario, probes: Sequence[Probe]) -> Iterator[tuple[Probe, Reading]]:
        """Yield each victim's probes, with the reading that was chosen on the other folds."""
        server = AskingServer.of(scenario)
        for public, victims in scenario.splits([probe.asked for probe in probes]):
            sides = ({question.content for question in side} for side in (public, victims))
            own, theirs = ([probe for probe in probes if probe.asked.content in side] for side in sides)
            reading = _best_reading(scenario, server, own)
            yield from ((probe, reading) for probe in theirs)

    def _questions(self, scenario: Scenario) -> Result:
        is_planted = self._reads_addresses(scenario)
        practised = scenario.unblanked if is_planted else scenario
        probes, ways = zip(*self._with_readings(practised, self._probes(scenario)), strict=True)
        asked = [probe.asked for probe in probes]

        def tokens(messages: Sequence[Received]) -> list[VisualPrefix]:
            return [reading(one) for reading, one in zip(ways, messages, strict=True)]

        def answers(prefixes: Sequence[VisualPrefix]) -> list[str]:
            prompts = [Prompt(prefix, q.text) for prefix, q in zip(prefixes, asked, strict=True)]
            with adapted(scenario.vlm, scenario.vlm_pipeline.adapter):
                return [answer.text for answer in _answerer(scenario)(prompts)]

        def marks(texts: Sequence[str]) -> list[float]:
            return [SCORES[q.score](text, q.answers) for text, q in zip(texts, asked, strict=True)]

        def recalls(texts: Sequence[str]) -> list[float]:
            return [word_recall(text, q.answers) for text, q in zip(texts, asked, strict=True)]

        own = tokens(scenario.intercept([probe.sent for probe in probes]))
        of_image = {q.content: prefix for q, prefix in zip(asked, own, strict=True)}
        pairs = in_pairs(list(of_image))
        groups, trials = [pairs[q.content][1] for q in asked], [1] * len(asked)
        read, elsewhere = answers(own), answers([of_image[pairs[q.content][0]] for q in asked])
        blind = marks(elsewhere)
        scores = [paired_rate("recovered", marks(read), blind, trials, groups)]
        figures: dict[str, float] = {"questions": len(asked)}
        doubt = ""
        note = "Each question is asked of the message that was sent for another, and has the data set's own score."
        if not isinstance(self.questions, str):
            scores.append(paired_rate("word_recall", recalls(read), recalls(elsewhere), trials, groups))
            doubt = "the answers are only reworded" if scores[-1].works and not scores[0].works else ""
            note = (
                "An answer is recovered if it is the one that the model gives with no defence, true or not."
            )
        elif is_planted:
            doubt = "" if _are_blanked(scenario) else "the decoder was not tuned to read addresses"
            note = "Each of a label's four secret words counts: two of the name, the house number and the street."
        elif scenario.recorded is None:
            meant = marks(answers(tokens(scenario.intercept(asked))))
            scores.append(paired_rate("asked_accuracy", meant, blind, trials, groups))
            figures |= clustered_change(meant, marks(read), groups).named("unasked_gap")
        shown = range(0, len(asked), math.ceil(len(asked) / EXAMPLES))
        examples = [
            example(scenario, probes[n].sent, f"{asked[n].text} {asked[n].answer}", read[n]) for n in shown
        ]
        return Result(scores, len(of_image), figures, [note], examples=examples, doubt=doubt)
