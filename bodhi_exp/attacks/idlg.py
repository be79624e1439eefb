"""iDLG, improved deep leakage from gradients (Zhao et al., 2020): find the example that gives a gradient."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional

from bodhi_exp.attacks.base import Result
from bodhi_exp.attacks.effort import Effort
from bodhi_exp.attacks.finetuning.matching import (
    Gradient,
    Model,
    TokenPrior,
    gradient_of,
    leading_places,
    recover_answer,
    recover_tokens,
)
from bodhi_exp.attacks.finetuning.unmixing import token_span, unmix_tokens
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.messages.repeats import joined, redrawn
from bodhi_exp.attacks.oracle import as_own
from bodhi_exp.attacks.pixels.decoder import Decoder
from bodhi_exp.attacks.pixels.reconstruction import Fold, Reconstruction
from bodhi_exp.attacks.pixels.scorer import Scorer
from bodhi_exp.attacks.scenario import Scenario, requests_of
from bodhi_exp.attacks.scoring.scores import Score, hit_rate, paired_mean
from bodhi_exp.attacks.secrets.planted_codes import check_codes_can_be_read, with_codes_read
from bodhi_exp.client.pipeline import Request
from bodhi_exp.core.constraints import Count, CountOrZero
from bodhi_exp.core.errors import require
from bodhi_exp.core.geometry import correspondence
from bodhi_exp.core.progress import track
from bodhi_exp.core.streams import seeded_torch
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.training.learner import Learner
from bodhi_exp.vlm.layers import with_only
from bodhi_exp.vlm.sequences import Batch, Prompt

_FITTING_ERROR = 0.5  # of the tokens' spread
_SLIGHT_COSINE = 0.05


@torch.no_grad()
def _inputs_of(scenario: Scenario, asked: Request) -> tuple[Prompt, list[Received]]:
    """Return the decoder's input behind the defence, and for each query its visual tokens with their cells."""
    pipeline, requests, draws = scenario.vlm_pipeline, redrawn(asked, scenario.queries), []
    varies = len(requests) > 1 and pipeline.stages.are_on and scenario.can_join
    for request in requests if varies else requests[:1]:
        visual = pipeline.visual(request)
        prompt, cells = pipeline.prompt(visual), visual.pruned.cells
        tokens = prompt.visual.tokens
        require((len(cells) == len(tokens), "iDLG needs a defence that keeps the number of tokens."))
        draws.append(Received(tokens.float().cpu(), cells, visual.grid))
    return prompt, draws


def _own_tokens(scenario: Scenario, requests: Iterable[Request]) -> Iterator[Received]:
    """Yield what the decoder gets of the attacker's own pictures."""
    for request in requests:
        yield joined(_inputs_of(scenario, as_own(request))[1]).on(scenario.undefended.grid)


def _roughened(message: Received, error: Tensor | float) -> Received:
    """A fit is rough, and the model's norms hide each token's length, so a decoder learns from noisy directions."""
    values = message.values + error * torch.randn_like(message.values)
    return replace(message, values=functional.normalize(values))


def _mean_gradient(model: Model, draws: Sequence[Received], answer: str, names: Sequence[str]) -> Gradient:
    """Return what a server has once it has averaged the gradients of one example's queries."""
    total: Gradient = {}
    for one in draws:
        total = {name: total.get(name, 0) + part for name, part in model(one.values, answer, names).items()}
    return {name: part / len(draws) for name, part in total.items()}


@dataclass(frozen=True)
class _Recovery:
    """One victim's fitted tokens, and how the fit went.

    Args:
        cells: Each token's cell on the prior's grid.
    """

    tokens: Received
    cells: Tensor
    has_answer: bool
    is_unmixed: bool


def _shows_span(scenario: Scenario, victim: Question, learner: Learner) -> bool:
    """Tell whether a victim's gradient can be unmixed."""
    prompt, (truth, *_) = _inputs_of(scenario, Request.of(victim))
    observed = gradient_of(learner, prompt, truth.values, victim.answer, list(learner.trained))
    batch = learner.vlm.batch([prompt], [learner.vlm.styled(victim.answer)])
    return token_span(learner.vlm, observed, batch, torch.eye(truth.values.shape[1])) is not None


def _token_cosine(
    scenario: Scenario, fold: Fold, recoveries: Sequence[_Recovery], prior: TokenPrior
) -> Score:
    """Score the fitted tokens against the clean ones, each less the usual token of its own kind.

    Noise in the public tokens' mean would otherwise be shared by both sides, and pass for a leak.
    """
    bare, cosines = scenario.without_stages, []
    clean = prior
    if scenario.pipeline.stages.are_on:
        clean = TokenPrior(list(_own_tokens(bare, requests_of(fold.public))))
    for victim, one in zip(fold.victims, recoveries, strict=True):
        true = _inputs_of(bare, Request.of(victim))[1][0].values - clean.usual(one.cells)
        fitted = one.tokens.values - prior.usual(one.cells)
        cosines.append(float(functional.cosine_similarity(fitted / clean.spread, true / clean.spread).mean()))
    return paired_mean("token_cosine", cosines, [0.0] * len(cosines), _SLIGHT_COSINE)


@dataclass(frozen=True, kw_only=True)
class Idlg(Reconstruction):
    """Fits one example's answer and visual tokens to its gradient.

    Args:
        images: How many victims to attack.
        earlier_steps: With no adapter, the model first trains for so many steps on public examples. Before the
            first, LoRA's B is 0 and A has no gradient, which hides much.
        unmixing_steps: For each victim whose tokens' span the gradient shows. Each runs three layers.
        steps: Of gradient matching, for any other victim. Each takes a second derivative of the whole decoder.
        candidates: How many of the public questions' commonest answers to try.
    """

    images: Count = 12
    earlier_steps: CountOrZero = 4
    unmixing_steps: Count = 300
    steps: Count = 30
    candidates: Count = 8
    effort: Effort = "standard"

    title = "iDLG"
    threat = (
        "A federated server sees the adapters' gradient for a single example, without dropout. It has the model and "
        "public images, and knows the defence. As a worst case it is also given the question and the kept cells, which "
        "a federated client does not send. It fits the visual tokens, and decodes them as inversion does."
    )
    paradigms = ("federated",)
    elsewhere = "it reads a gradient of the whole model's adapters, which only a federated server gets"
    reads_recordings = False

    def check(self, scenario: Scenario) -> None:
        super().check(scenario)
        answered = all(question.answers for question in scenario.images)
        require((answered, "iDLG needs questions with answers: choose a VQA data set."))

    def training_settings(self, *, tuned: bool) -> Sequence[str]:
        if tuned:
            return ("paradigm.exact",)
        settings = ["paradigm.exact", "lora.rank", "lora.alpha"]
        if self.earlier_steps:
            settings += ["schedule.learning_rate", "schedule.clip", "schedule.weight_decay"]
        return settings

    def _learner(self, scenario: Scenario, public: Sequence[Question]) -> Learner:
        """Return the model that the server has sent to the victim, with its adapters."""
        pipeline, vlm = scenario.vlm_pipeline, scenario.vlm
        config = replace(scenario.lora.continuing(pipeline.adapter), dropout=0.0).config(vlm.name)
        whole = with_only(vlm, range(vlm.depth), vlm.device, front=True, head=True)
        schedule = replace(scenario.schedule, accumulation=1)
        learner = Learner(whole, config, schedule, scenario.seed, frozen_a=scenario.paradigm.exact)
        if pipeline.adapter:
            pipeline.adapter.fill(learner.adapters, whole=True)
            return learner
        for question in islice(cycle(public), self.earlier_steps):
            prompt, _ = _inputs_of(scenario, Request.of(question))
            learner.add_loss(whole.loss([prompt], [whole.styled(question.answer)]).sum())
            learner.step(schedule.learning_rate)
        return learner

    def _recovery(
        self,
        scenario: Scenario,
        victim: Question,
        learner: Learner,
        prior: TokenPrior,
        answers: Sequence[str],
    ) -> _Recovery:
        """Compute a victim's gradient, and play the attacker on it. `answers` are those that it tries."""
        vlm, grid = learner.vlm, scenario.undefended.grid
        prompt, draws = _inputs_of(scenario, Request.of(victim))
        truth = draws[0]
        moved = torch.cat([correspondence(grid, truth.grid), torch.arange(-leading_places(truth), 0)])
        cells = moved[truth.cells]
        usual = prior.usual(cells)

        def prompt_of(tokens: Tensor) -> Prompt:
            return replace(prompt, visual=replace(prompt.visual, tokens=tokens))

        def batch_of(tokens: Tensor) -> Batch:
            return vlm.batch([prompt_of(tokens)], [vlm.styled(victim.answer)])

        model = partial(gradient_of, learner, prompt_of(usual))
        observed = _mean_gradient(model, draws, victim.answer, list(learner.trained))
        has_answer = recover_answer(observed, model, usual, answers) == victim.answer
        # An average of several draws has too many tokens in its span.
        first = observed if len(draws) == 1 else model(truth.values, victim.answer, list(learner.trained))
        tokens = unmix_tokens(vlm, first, batch_of, usual, prior.whitening, self.unmixing_steps)
        is_unmixed = tokens is not None
        if tokens is None:
            half = vlm.dtype == "float16"
            tokens = recover_tokens(observed, model, victim.answer, prior, cells, self.steps, half=half)

        return _Recovery(replace(truth, values=tokens), cells, has_answer, is_unmixed)

    def _doubt(self, scenario: Scenario, fold: Fold, learner: Learner, *, unmixed: int, cosine: Score) -> str:
        """Say why a failure would credit no defence, if there is a reason."""
        if cosine.works:
            return "the fitted tokens still resemble the true ones"
        if unmixed and scenario.queries > 1 and scenario.pipeline.stages.are_on:
            return "only one of each victim's gradients was unmixed"
        if unmixed < len(fold.victims) and _shows_span(scenario.undefended, fold.victims[0], learner):
            return "the defence stopped the unmixing, and matching the whole gradient is far weaker"
        return ""

    def run(self, scenario: Scenario) -> Result:
        check_codes_can_be_read(scenario)
        fold, budget = next(self.folds(scenario)), scenario.oracle.budget(self.effort)
        fold = replace(fold, victims=fold.victims[: self.images])
        public, send = requests_of(fold.public), partial(_own_tokens, scenario)
        own, generated = list(send(public)), list(self.practice(public, budget.pictures, send))
        learner, prior = self._learner(scenario, fold.peers), TokenPrior(own)
        answers = [answer for answer, _ in Counter(q.answer for q in fold.peers).most_common(self.candidates)]
        recoveries = [
            self._recovery(scenario, victim, learner, prior, answers)
            for victim in track(fold.victims, "Matching gradients")
        ]
        recovered = [one.tokens.on(scenario.undefended.grid) for one in recoveries]

        scorer, error = Scorer(self, scenario), _FITTING_ERROR * prior.spread
        with seeded_torch(scenario.seed, "idlg"):
            examples = ((_roughened(message, error), picture) for message, picture in generated)
            noisy = [_roughened(one, error) for one in own]
            decoder = Decoder(noisy, fold.images, budget.decoder_steps, scenario.vlm.device, examples)
            scorer.add_fold(fold, (decoder(_roughened(one, 0)) for one in recovered), recovered)
        result = scorer.result()

        right, unmixed = [one.has_answer for one in recoveries], sum(one.is_unmixed for one in recoveries)
        by_chance = fmean(victim.answer == answers[0] for victim in fold.victims)
        note = (
            f"The gradient gave away {sum(right)} of {len(right)} answers, chosen among {len(answers)} common ones. "
            f"The other {len(right) - sum(right)} were given to the attacker. It showed the span of the visual tokens "
            f"for {unmixed} victims."
        )
        cosine = _token_cosine(scenario, fold, recoveries, prior)
        figures = hit_rate("answers_recovered", right, by_chance).metrics() | {"images_unmixed": unmixed}
        result = replace(
            result,
            scores=[*result.scores, cosine],
            figures={**result.figures, **figures},
            notes=[*result.notes, note],
            doubt=result.doubt or self._doubt(scenario, fold, learner, unmixed=unmixed, cosine=cosine),
        )
        return with_codes_read(result, fold.victims, recovered, scenario.without_stages, self.effort)
