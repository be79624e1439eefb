"""The span test: which images and words a federated client trained on, from its LoRA gradients or update."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Annotated

import torch
from torch import Tensor

from bodhi_exp.attacks.base import Attack, Result
from bodhi_exp.attacks.finetuning.subspace import LoraTensors, SpanTest, by_module, change_in_a_round
from bodhi_exp.attacks.finetuning.updates import FederatedVictim, Observed, examples_in, rounds_in
from bodhi_exp.attacks.finetuning.words import Prior, Vocabulary
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.examples import EXAMPLES, example
from bodhi_exp.attacks.scoring.rates import paired_rate
from bodhi_exp.attacks.scoring.scores import Score
from bodhi_exp.client.pipeline import Request
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.constraints import Count, at_least
from bodhi_exp.core.errors import require
from bodhi_exp.core.progress import track
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.vlm.adapters import adapted
from bodhi_exp.vlm.sequences import VisualPrefix

_DRAWS = 16  # of a random defence, which the attacker averages
_PUBLIC_COUNTED = 1000
_PRIOR_WEIGHTS = {False: 0.5, True: 2.0}  # against the test's standard score, which says less after Adam
_WORDS_SHOWN = 14


@dataclass(frozen=True)
class _Shard:
    """The questions that go into one update, and public ones, which are about other images."""

    questions: Sequence[Question]
    public: Sequence[Question]


def _galleries(pipeline: VlmPipeline, images: Sequence[Question]) -> list[list[VisualPrefix]]:
    """Return the images as the attacker expects the decoder to get them: defended, on average, and undefended."""

    def through(client: VlmPipeline, draw: int = 0) -> list[VisualPrefix]:
        requests = (Request.of_picture(Request.of(q).picture, f"gallery {draw} {q.content}") for q in images)
        return [client.prompt(client.visual(request)).visual for request in requests]

    own = through(pipeline)
    galleries = [own]
    if pipeline.stages.are_on and not torch.equal(own[0].tokens, through(pipeline, 1)[0].tokens):
        sums = [one.tokens.float() for one in own]
        for draw in range(1, _DRAWS):
            pairs = zip(sums, through(pipeline, draw), strict=True)
            sums = [
                total + (one.tokens if one.tokens.shape == total.shape else total / draw)
                for total, one in pairs
            ]
        galleries.append([replace(one, tokens=total / _DRAWS) for one, total in zip(own, sums, strict=True)])
    return [*galleries, through(pipeline.undefended())] if pipeline.is_defended else galleries


def _priors(vocabulary: Vocabulary, shards: Sequence[_Shard]) -> Tensor:
    """Return the tokens' log-probabilities in each update's public questions, shape (updates, tokens)."""
    rows = []
    for public, fold in groupby(shards, key=lambda shard: shard.public):
        prior = Prior(vocabulary, [vocabulary.wording(q.text, q.answer) for q in public])
        rows += [prior.anywhere.log() for _ in fold]
    return torch.stack(rows)


def _image_scores(held: Sequence[set[int]], ranked: Tensor) -> list[Score]:
    """The attacker names as many images as an update holds, so each is named by chance `size / gallery` of the time."""
    size, count = len(held[0]), len(held)

    def score(name: str, named: int) -> Score:
        hits = [len(own & set(order[:named].tolist())) for own, order in zip(held, ranked, strict=True)]
        return paired_rate(
            name, hits, [named * size / ranked.shape[1]] * count, [named] * count, range(count)
        )

    return [score("top1", size), score("first_pick", 1)] if size > 1 else [score("top1", size)]


def _word_scores(
    vocabulary: Vocabulary, shards: Sequence[_Shard], ranked: Tensor, priors: Tensor
) -> tuple[list[Score], list[list[int]]]:
    """Return the recall of each update's words, if there are any, and the attacker's guesses."""
    # The template's tokens are in every update, whoever else uses them.
    tokenizer, vlm = vocabulary.vlm.processor.tokenizer, vocabulary.vlm
    template = set(tokenizer(vlm.prompt_text("")).input_ids)

    def first(order: Tensor, count: int) -> list[int]:
        usable = (token for token in map(int, order) if token not in template and vocabulary.is_word(token))
        return list(islice(usable, count))

    rows, guesses = [], []
    for shard, order, prior in zip(shards, ranked, priors, strict=True):
        words = torch.cat([vocabulary.wording(q.text, q.answer).words for q in shard.questions])
        truth = set(words.tolist()) - template
        guesses.append(first(order, len(truth)))
        common = first(prior.argsort(descending=True, stable=True), len(truth))
        rows.append((len(truth & set(guesses[-1])), len(truth & set(common)), len(truth)))
    hits, by_baseline, trials = zip(*rows, strict=True)
    scores = [paired_rate("token_recall", hits, by_baseline, trials, range(len(rows)))] if any(trials) else []
    return scores, guesses


@dataclass(frozen=True, kw_only=True)
class Span(Attack):
    """Tests a gallery's images and the vocabulary against what a federated client sends.

    Args:
        sees: The gradient of one "example" or of one "step" of the schedule, or the client's update after a "round".
        round: The round that is attacked. LoRA's B is 0 at the start of the first, unless there is an adapter.
        images: The largest size of the gallery, whose images are the victims.
    """

    sees: Observed = "example"
    round: Count = 2
    images: Annotated[int, at_least(4)] = 64

    title = "Span test"
    reveals = "tell what a client trained on"
    threat = (
        "A federated server gets LoRA's gradients or updates from each of several clients. It has the model, the "
        "adapters that they started from, the schedule, the defence, public questions, and a gallery that holds the "
        "clients' own photographs. It asks which of those, and which words, each client trained on."
    )
    baseline = (
        "The attacker names as many images and words as an update holds. The baselines are chance, and as many of the "
        "public questions' commonest words. Images in one update are not independent, so intervals are over updates."
    )
    labels = {  # noqa: RUF012
        "first_pick": "the share of updates whose best-ranked image is right",
        "token_recall": "the share of the user's distinct tokens named",
    }
    paradigms = ("federated",)
    elsewhere = "it reads the updates of the whole model's adapters, which only a federated server gets"
    reads_recordings = False

    def check(self, scenario: Scenario) -> None:
        super().check(scenario)
        rounds, answered = scenario.schedule.rounds, all(question.answers for question in scenario.questions)
        require(
            (answered, "attack=span needs questions with answers: choose a VQA data set."),
            (self.round <= rounds, f"attack.round={self.round} is after the last: schedule.rounds={rounds}."),
        )
        (_, gallery, shards), size = self._deal(scenario), examples_in(self.sees, scenario, self.round)
        problem = (
            f"attack.sees={self.sees} puts {size} images into an update, and a gallery of {len(gallery)} in "
            f"{scenario.folds} folds does not fill two"
        )
        advice = "add images and raise attack.images, or lower schedule.steps or schedule.batch_size"
        require((len(shards) >= 2, f"{problem}: {advice}."))

    def training_settings(self, *, tuned: bool) -> Sequence[str]:
        settings = ["paradigm.exact", "lora.dropout"]
        if not tuned:
            settings += ["lora.rank", "lora.alpha"]
        if self.sees == "round":
            settings += ["paradigm.clients", "paradigm.adapter_bits", "paradigm.average_every", "schedule"]
        elif self.round > 1:
            settings += ["paradigm.clients", "schedule"]
        elif self.sees == "step":
            settings += ["schedule.batch_size", "schedule.accumulation"]
        return settings

    def _deal(self, scenario: Scenario) -> tuple[list[Question], list[Question], list[_Shard]]:
        """Return the images of earlier rounds, the gallery, which has none of those, and its division into updates."""
        images = [image for _, fold in scenario.splits(scenario.images) for image in fold]
        rounds_before = rounds_in(self.sees, scenario, self.round)[0]
        spent = min(rounds_before * scenario.plan().examples_of(1), len(images) // 4)
        earlier, gallery = images[:spent], images[spent:][: self.images]
        size, shards = examples_in(self.sees, scenario, self.round), []
        for _, victims in scenario.splits(gallery):
            hidden = {scenario.cluster(victim) for victim in victims}
            public = [q for q in scenario.questions if scenario.cluster(q) not in hidden][:_PUBLIC_COUNTED]
            shards += [_Shard(victims[n : n + size], public) for n in range(0, len(victims) - size + 1, size)]
        # In an order that says nothing about the updates, since ties go to the first.
        return earlier, sorted(gallery, key=lambda image: image.content), shards

    def _observe(self, scenario: Scenario, victim: FederatedVictim, shard: _Shard) -> LoraTensors:
        """Return what the server gets for one shard, averaged over `queries` draws of the noise and the dropout."""
        total = victim.send(shard.questions)
        for _ in range(1, scenario.queries):
            total = {name: total[name].double() + part for name, part in victim.send(shard.questions).items()}
        sent = {name: values / scenario.queries for name, values in total.items()}
        finite = all(values.isfinite().all() for values in sent.values())
        require((finite, "The client's gradient is not finite: lower the noise, or use vlm.dtype=float32."))
        if self.sees == "round":
            sent = change_in_a_round(sent, victim.start.weights, victim.decay)
        return by_module({name: values.float() for name, values in sent.items()}, scenario.vlm.depth)

    def _note(self, scenario: Scenario, updates: Sequence[LoraTensors], gallery: int) -> str:
        size = examples_in(self.sees, scenario, self.round)
        kind = "updates after" if self.sees == "round" else "gradients at the start of"
        last = rounds_in(self.sees, scenario, self.round).stop
        seen = f"The server saw {len(updates)} {kind} round {last}, each on {size} of {gallery} images."
        if any(values.any() for (_, _, part), values in updates[0].items() if part == "A"):
            return seen
        cause = "is frozen" if scenario.paradigm.exact else "has no gradient while B is 0"
        return f"{seen} LoRA's A {cause}, so only B was read."

    def run(self, scenario: Scenario) -> Result:
        vlm, (earlier, gallery, shards) = scenario.vlm, self._deal(scenario)
        victim = FederatedVictim(scenario, self.sees, self.round, earlier)
        updates = [self._observe(scenario, victim, shard) for shard in track(shards, "Training", len(shards))]
        start, vocabulary = victim.start, Vocabulary(vlm)
        del victim  # and its copy of the model
        priors = _priors(vocabulary, shards)
        with torch.no_grad():
            galleries = _galleries(replace(scenario.vlm_pipeline, adapter=start), gallery)
            test = SpanTest(vlm, updates, by_module(start.weights, vlm.depth), by_adam=self.sees == "round")
            with adapted(vlm, start):
                word_evidence, image_evidence = test.words(galleries[0]), test.images(galleries)
        word_evidence += _PRIOR_WEIGHTS[test.by_adam] * priors
        # For each update, the gallery's images and the vocabulary's tokens, the likeliest first.
        images, words = (
            x.argsort(dim=1, descending=True, stable=True) for x in (image_evidence, word_evidence)
        )
        held = [{gallery.index(question) for question in shard.questions} for shard in shards]
        word_scores, guesses = _word_scores(vocabulary, shards, words, priors)
        scores = [*_image_scores(held, images), *word_scores]
        examples = []
        for shard, own, order, guess in zip(shards[:EXAMPLES], held, images.tolist(), guesses, strict=False):
            question, named = shard.questions[0], order[: len(own)]
            found = gallery.index(question)
            if found not in named:
                found = next(index for index in named if index not in own)
            truth = f"{question.text} | {question.answer}"
            read = " ".join(vocabulary.text(torch.tensor([token])) for token in guess[:_WORDS_SHOWN])
            examples.append(example(scenario, question, truth, read, gallery[found].photo.load()))

        doubt = self.doubt_from(scores[1:])
        if start.stages and not doubt:
            doubt = "the client also sends what its defence learns, which this attack does not read"
        return Result(
            scores,
            sum(map(len, held)),
            {"gallery": len(gallery), "updates": len(updates)},
            [self._note(scenario, updates, len(gallery))],
            examples=examples,
            doubt=doubt,
        )
