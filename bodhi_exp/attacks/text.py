"""The text attack: read the question and the answer from the activations at a cut."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Annotated

import torch
from torch import Tensor

from bodhi_exp.attacks.base import Attack, Result
from bodhi_exp.attacks.finetuning.reader import Activations, KnownMessage, Reader
from bodhi_exp.attacks.finetuning.words import Prior, Vocabulary, Wording
from bodhi_exp.attacks.messages.received import Received, numbers
from bodhi_exp.attacks.messages.repeats import redrawn
from bodhi_exp.attacks.messages.restoration import Restorer
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.examples import EXAMPLES, example
from bodhi_exp.attacks.scoring.rates import paired_rate
from bodhi_exp.attacks.scoring.scores import Score
from bodhi_exp.client.message import Message
from bodhi_exp.client.pipeline import Request, Sent
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.constraints import Count, at_least
from bodhi_exp.core.errors import require
from bodhi_exp.core.progress import track
from bodhi_exp.core.streams import stream
from bodhi_exp.data.vqa.base import Question

_STRING_TOKENS, _ANSWER_TOKENS = 96, 8
_TRIALS = 4  # random strings that weigh the evidence
_PUBLIC_SENT, _PUBLIC_COUNTED = 64, 1000  # the most public questions that are run, and that make the prior


def _activations(pipeline: VlmPipeline, message: Message) -> list[Activations]:
    """Return each example of a message, without any labels."""
    start = pipeline.vlm.image_start
    return [
        Activations(one.embeddings, one.positions, slice(start, start + int(one.is_visual.sum())))
        for one in message.segments(numbers(pipeline, message))
    ]


def _averaged(repeats: Sequence[Activations]) -> Activations:
    alike = [one.values for one in repeats if torch.equal(one.positions, repeats[0].positions)]
    return replace(repeats[0], values=torch.stack(alike).mean(dim=0))


def _send(pipeline: VlmPipeline, request: Request, queries: int) -> tuple[Activations, list[Sent]]:
    """Send a request as often as `queries` says, and return the server's average and the client's own records."""
    first, *repeats = redrawn(request, queries)
    sent = [pipeline.send([first])]
    # With nothing random before the cut, the client's layers would give the same again.
    front = (lambda batch: sent[0].batch or batch) if pipeline.links.tokens.is_empty else None
    sent += [pipeline.send([one], front=front) for one in repeats]
    return _averaged([_activations(pipeline, one.message)[0] for one in sent]), sent


def _training_examples(
    pipeline: VlmPipeline, vocabulary: Vocabulary, requests: Sequence[Request], queries: int
) -> tuple[list[KnownMessage], bool]:
    """Run the attacker's own requests through the client. Also tell whether the defence shuffles the rows."""
    examples, pairs = [], []
    for request in track(requests, "Running the attacker's own questions", len(requests)):
        seen, sent = _send(pipeline, request, queries)
        states = torch.stack([one.batch.unpadded().float().cpu() for one in sent if one.batch]).mean(dim=0)
        visual = torch.stack([pipeline.prompt(one.visuals[0]).visual.tokens.float().cpu() for one in sent])
        wording = vocabulary.wording(request.question or "", request.answer or "")
        examples.append(KnownMessage(seen, states[seen.image.stop :], visual.mean(dim=0), wording))
        pairs.append(
            [Received(rows, torch.arange(len(rows)), (1, len(rows))) for rows in (seen.values, states)]
        )
    if not pipeline.links.cut.steps:
        return examples, False
    restorer = Restorer(*zip(*pairs, strict=True))
    ordered = [
        replace(one, sent=replace(one.sent, values=restorer.sorted_like(*pair).values))
        for one, pair in zip(examples, pairs, strict=True)
    ]
    return ordered, restorer.displaced


def _random_strings(
    vocabulary: Vocabulary, public: Sequence[Question], count: int, seed: int
) -> Iterator[Request]:
    """Yield questions and answers of random tokens, since public questions hold few of a vocabulary's words."""
    vlm, chances = vocabulary.vlm, vocabulary.frequencies.double().numpy()
    # A third, since a token may come apart when its text is read again.
    room = (vlm.max_question_tokens - sum(map(len, vocabulary.template))) // 3
    for number, question in enumerate(islice(cycle(public), count)):
        rng = stream(seed, "random string", number)
        text, answer = (
            vocabulary.text(torch.from_numpy(rng.choice(len(chances), size, p=chances / chances.sum())))
            for size in (max(1, min(_STRING_TOKENS, room)), _ANSWER_TOKENS)
        )
        text, answer = (part.replace("\ufffd", "").strip() or "a" for part in (text, answer))
        yield Request(Request.of(question).picture, text, f"{question.key} string {number}", answer)


def _recorded(scenario: Scenario) -> dict[str, list[Activations]]:
    """Return a recording's messages, the latest first, by the key of their question."""
    assert scenario.recording
    found = defaultdict[str, list[Activations]](list)
    for parts, truth in scenario.recording.messages():
        examples = _activations(scenario.vlm_pipeline, Message(parts))
        for (content, text), one in zip(truth, examples, strict=True):
            found[f"{content} {text}"].insert(0, one)
    return found


@dataclass(frozen=True)
class _Reading:
    """A victim's tokens after the image: the true ones, those that were read, and the baseline's guess."""

    victim: Question
    truth: Wording
    read: Tensor
    baseline: Tensor


def _in_place(truth: Wording, guess: Tensor, part: slice) -> tuple[int, int]:
    """Return how many of a part's words are right, and how many it has."""
    return int(((truth.ids == guess) & truth.is_word)[part].sum()), int(truth.is_word[part].sum())


def _tallies(truth: Wording, guess: Tensor) -> dict[str, tuple[int, int]]:
    """Return the hits and the trials of each score."""
    right, words = _in_place(truth, guess, slice(None))
    beyond_template = Counter(guess.tolist()) - Counter(truth.ids[~truth.is_word].tolist())
    return {
        "token_accuracy": (right, words),
        "question_accuracy": _in_place(truth, guess, truth.question),
        "answer_accuracy": _in_place(truth, guess, truth.answer),
        "read_in_full": (int(0 < right == words), int(words > 0)),
        "token_recall": ((beyond_template & Counter(truth.words.tolist())).total(), words),
    }


def _scores(scenario: Scenario, readings: Sequence[_Reading]) -> list[Score]:
    ours = [_tallies(one.truth, one.read) for one in readings]
    theirs = [_tallies(one.truth, one.baseline) for one in readings]
    clusters, scores = [scenario.cluster(one.victim) for one in readings], []
    for name in ours[0]:
        hits, trials = zip(*(one[name] for one in ours), strict=True)
        if any(trials):
            scores.append(paired_rate(name, hits, [one[name][0] for one in theirs], trials, clusters))
    require((scores, "The victims' questions and answers hold no words: give a data set with text."))
    return scores


@dataclass(frozen=True, kw_only=True)
class Text(Attack):
    """Reads the question and the answer from the activations at a cut.

    Args:
        questions: The most victims' questions to read.
        strings: How many strings of random tokens the attacker sends through the client, beside public questions.
        shortlist: How many candidates for a position forward passes check, unless none fits. With 1, none is checked.
    """

    questions: Annotated[int, at_least(2)] = 200
    strings: Annotated[int, at_least(2)] = 48
    shortlist: Count = 32

    title = "Text at the cut"
    reveals = "read the users' questions and answers"
    threat = (
        "The attacker sees the activations at the cut, with their positions and which are visual. It has the client's "
        "layers, and their adapter, as a server does unless paradigm.per_client is set. It can run the client and its "
        "defence on public images with any text. It has neither the victim's image nor any labels."
    )
    baseline = (
        "The baseline is the likeliest token at each position, given the public questions and the message's length. "
        "Only the user's tokens count: not the prompt's template, spaces or punctuation."
    )
    labels = {  # noqa: RUF012
        "token_accuracy": "the share of the user's tokens read",
        "question_accuracy": "the share of the question's tokens read",
        "answer_accuracy": "the share of the answer's tokens read",
        "read_in_full": "questions read in full, with their answer",
        "token_recall": "the share of the user's tokens read, in any order",
    }
    paradigms = ("split", "u_shaped")
    elsewhere = (
        "it reads activations at a cut. A centralized server is sent the question as it is; for a federated one, "
        "try attack=span"
    )

    def check(self, scenario: Scenario) -> None:
        super().check(scenario)
        answered = all(question.answers for question in scenario.questions)
        require((answered, "attack=text needs questions with answers: choose a VQA data set."))
        problem = "attack=text cannot tell the marks between an image's tiles from the text: use vlm.tiles=1."
        require((getattr(scenario.vlm_pipeline.encoder, "tiles", 1) == 1, problem))

    def training_settings(self, *, tuned: bool) -> Sequence[str]:
        return ()

    def _reader(
        self, pipeline: VlmPipeline, vocabulary: Vocabulary, public: Sequence[Question], queries: int
    ) -> Reader:
        """The attacker: it has the client and public questions, and nothing of the victims."""
        strings = list(_random_strings(vocabulary, public, self.strings + _TRIALS, pipeline.seed))
        requests = [*strings, *map(Request.of, public[:_PUBLIC_SENT])]
        examples, shuffled = _training_examples(pipeline, vocabulary, requests, queries)
        trials, examples = examples[:_TRIALS], examples[_TRIALS:]
        # A new label would change the draws.
        order = stream(pipeline.seed, "lessons").permutation(len(examples))
        examples = [examples[index] for index in order]
        return Reader(vocabulary, pipeline.cut, examples, trials, shortlist=self.shortlist, shuffled=shuffled)

    def _readings(
        self, scenario: Scenario, vocabulary: Vocabulary, queries: int, *, joins: bool
    ) -> Iterator[_Reading]:
        pipeline = scenario.vlm_pipeline
        recorded = _recorded(scenario) if scenario.recording else None
        known = {question.key: question for question in scenario.questions}
        absent = len((recorded or {}).keys() - known.keys())
        advice = "give the run's, with no limit"
        require((not absent, f"{absent} recorded questions are not in the data set: {advice}."))
        for public, victims in scenario.splits(list(known.values())):
            victims = [one for one in victims if recorded is None or one.key in recorded]
            victims = victims[: math.ceil(self.questions / scenario.folds)]
            if recorded:
                sent = [_averaged(recorded[one.key]) if joins else recorded[one.key][0] for one in victims]
            else:
                sent = [_send(pipeline, Request.of(one), queries)[0] for one in victims]
            prior = Prior(
                vocabulary, [vocabulary.wording(q.text, q.answer) for q in public[:_PUBLIC_COUNTED]]
            )
            reader = self._reader(pipeline, vocabulary, public, queries)
            for victim, one in track(zip(victims, sent, strict=True), "Reading the text", len(sent)):
                truth = vocabulary.wording(victim.text, victim.answer)
                problem = f"The recorded answer to '{victim.text}' is not the data set's"
                require((len(one.text) == len(truth.ids), f"{problem}: give the run's data set."))
                likely = prior.at_length(len(one.text))
                yield _Reading(victim, truth, reader(one, likely), likely.argmax(dim=1))

    @torch.no_grad()
    def run(self, scenario: Scenario) -> Result:
        pipeline, vocabulary = scenario.vlm_pipeline, Vocabulary(scenario.vlm)
        # Asked here, since finding it out attaches the adapter too.
        joins = (scenario.queries > 1 or scenario.recording is not None) and scenario.can_join
        queries = scenario.queries if joins and pipeline.stages.are_on else 1
        with pipeline.running():
            readings = list(self._readings(scenario, vocabulary, queries, joins=joins))
        scores = _scores(scenario, readings)

        def spelled(truth: Wording, ids: Tensor) -> str:
            return " | ".join(vocabulary.text(ids[part]) for part in (truth.question, truth.answer))

        one_each = list({one.victim.content: one for one in readings}.values())
        notes = [f"{len(readings):,} questions were read."]
        if pipeline.sends_labels:
            notes.append(
                "The attack ignores the labels, but in plain split learning they give the server the answer anyway."
            )
        return Result(
            scores,
            len(one_each),
            {"questions": len(readings)},
            notes,
            examples=[
                example(scenario, one.victim, spelled(one.truth, one.truth.ids), spelled(one.truth, one.read))
                for one in one_each[:EXAMPLES]
            ],
            doubt=self.doubt_from(scores[1:]),
        )
