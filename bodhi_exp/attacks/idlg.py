"""iDLG, improved deep leakage from gradients (Zhao et al., 2020): find the example that gives a gradient."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from bodhi_exp.attacks.base import Result
from bodhi_exp.attacks.effort import BUDGETS, Effort
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.messages.repeats import joined, redrawn
from bodhi_exp.attacks.pixels.decoder import Decoder
from bodhi_exp.attacks.pixels.reconstruction import Reconstruction, Scorer
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.scores import hit_rate, paired_mean
from bodhi_exp.client.pipeline import Request
from bodhi_exp.core.constraints import Count
from bodhi_exp.core.errors import require
from bodhi_exp.core.geometry import correspondence
from bodhi_exp.core.linear import moments
from bodhi_exp.core.progress import track
from bodhi_exp.core.streams import seeded_torch
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.training.learner import Learner
from bodhi_exp.vlm.layers import with_only
from bodhi_exp.vlm.sequences import Prompt

_FITTING_ERROR = 0.5  # of the tokens' spread
_LOSS_SCALES = (2.0**16, 2.0**12, 2.0**8, 2.0**4)

Gradient = dict[str, Tensor]
# From visual tokens, an answer and the adapters' names to their gradient.
Model = Callable[[Tensor, str, Sequence[str]], Gradient]


def scaled_gradient(
    loss: Tensor, inputs: Sequence[Tensor], *, half: bool, create_graph: bool
) -> list[Tensor]:
    """Return a loss's gradient. In float16 much of it rounds to zero, so the loss is scaled as far as stays finite."""
    for scale in _LOSS_SCALES if half else ():
        parts = torch.autograd.grad(loss * scale, inputs, retain_graph=True, create_graph=create_graph)
        if all(part.isfinite().all() for part in parts):
            return [part / scale for part in parts]
    return list(torch.autograd.grad(loss, inputs, create_graph=create_graph))


def gradient_of(
    learner: Learner, prompt: Prompt, tokens: Tensor, answer: str, names: Sequence[str]
) -> Gradient:
    """Return the gradient of an answer's loss in the adapters `names`, given these visual tokens.

    It is itself differentiable in `tokens`, shape (kept, width), if those require a gradient.
    """
    vlm, filled = learner.vlm, replace(prompt, visual=replace(prompt.visual, tokens=tokens))
    with sdpa_kernel(SDPBackend.MATH):  # eager attention: the fused kernels have no second derivative
        loss = vlm.loss([filled], [vlm.styled(answer)]).sum()
    adapters, half = [learner.trained[name] for name in names], vlm.dtype == "float16"
    parts = scaled_gradient(loss, adapters, half=half, create_graph=tokens.requires_grad)
    return dict(zip(names, parts, strict=True))


def _distance(guess: Gradient, observed: Gradient) -> Tensor:
    """Return one less the mean cosine, so that every adapter counts alike."""
    cosines = [
        functional.cosine_similarity(guess[n].flatten(), observed[n].flatten(), 0, 1e-20) for n in guess
    ]
    return 1 - torch.stack(cosines).mean()


def recover_answer(observed: Gradient, model: Model, blank: Tensor, candidates: Sequence[str]) -> str:
    """Return the candidate whose gradient in the last adapter, which depends least on the image, fits best."""
    last = [[name for name in observed if ".lora_B." in name][-1]]
    return min(candidates, key=lambda answer: float(_distance(model(blank, answer, last), observed)))


def _root(covariance: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(covariance)
    root: Tensor = (vectors * values.clamp(min=0).sqrt()) @ vectors.T
    return root


def _leading(one: Received) -> int:
    """Return how many places come before the cells: one for a class token, or an overview's."""
    return 1 if one.cells is None else max([1, *(-one.cells).tolist()])


class TokenPrior:
    """A Gaussian model of public images' tokens, over channels and cells. It guides the fit of tokens."""

    def __init__(self, public: Sequence[Received]) -> None:
        # A token carries its position, so each cell has a mean of its own. Those at negative cells come last.
        size = len(public[0].mask) + max(_leading(one) for one in public)
        places = [one.cells % size for one in public if one.cells is not None]
        masks = torch.stack([torch.zeros(size).index_fill(0, own, 1) for own in places])
        tokens, cells = torch.cat([one.values for one in public]), torch.cat(places)
        sums = tokens.mean(dim=0).repeat(masks.shape[1], 1).index_add(0, cells, tokens)
        self._means = sums / (masks.sum(dim=0)[:, None] + 1)
        residuals, products = tokens - self._means[cells], torch.eye(masks.shape[1])
        self._channels, self.spread = _root(residuals.T @ residuals / len(tokens)), moments(residuals)[1]
        for own, standard in zip(
            places, (residuals / self.spread).split(list(map(len, places))), strict=True
        ):
            products[own[:, None], own] += standard @ standard.T / len(self.spread)
        self._cells = products / (masks.T @ masks + 1)

    def usual(self, cells: Tensor) -> Tensor:
        """Return the mean public token at each of these cells, shape (cells, width)."""
        return self._means[cells]

    def over(self, cells: Tensor) -> Callable[[Tensor], Tensor]:
        """Return the map from standard normal values to tokens at these cells."""
        mixing = _root(self._cells[cells][:, cells])
        return lambda normal: self._means[cells] + mixing @ normal @ self._channels


def recover_tokens(
    observed: Gradient, model: Model, answer: str, prior: TokenPrior, cells: Tensor, steps: int, *, half: bool
) -> Tensor:
    """Fit the visual tokens by gradient matching, shape (kept, width). `half` says that the model is in float16."""
    names = [name for name, values in observed.items() if values.any()]  # while B is zero, A has no gradient
    tokens, normal = prior.over(cells), torch.zeros(len(cells), len(prior.spread), requires_grad=True)

    def objective() -> Tensor:
        distance = _distance(model(tokens(normal), answer, names), observed)
        value = distance.clamp(min=1e-7).log() + normal.square().mean()
        (normal.grad,) = scaled_gradient(value, [normal], half=half, create_graph=False)
        return value.detach()

    if names:
        torch.optim.LBFGS(
            [normal],
            max_iter=steps,
            max_eval=steps,
            tolerance_grad=0,
            tolerance_change=0,
            line_search_fn="strong_wolfe",
        ).step(objective)
    return tokens(normal).detach()


def decode(
    recovered: Sequence[Received], own: Sequence[Received], public: Tensor, prior: TokenPrior, steps: int
) -> list[Tensor]:
    """Return an image for each set of recovered tokens, from a decoder trained on `own` and their images.

    A fit is rough, and the model's norms hide each token's length, so it learns from noisy directions.
    """

    def rough(sent: Received, error: float) -> Received:
        values = sent.values + error * prior.spread * torch.randn_like(sent.values)
        return replace(sent, values=functional.normalize(values))

    decoder = Decoder([rough(one, _FITTING_ERROR) for one in own], public, steps)
    return [decoder(rough(one, 0)) for one in recovered]


@torch.no_grad()
def _inputs_of(scenario: Scenario, question: Question) -> tuple[Prompt, list[Received]]:
    """Return the decoder's input behind the defence, and for each query its visual tokens with their cells."""
    pipeline, requests, draws = scenario.vlm_pipeline, redrawn(Request.of(question), scenario.queries), []
    varies = len(requests) > 1 and pipeline.stages.are_on and scenario.can_join
    for request in requests if varies else requests[:1]:
        visual = pipeline.visual(request)
        prompt, cells = pipeline.prompt(visual), visual.pruned.cells
        tokens = prompt.visual.tokens
        require((len(cells) == len(tokens), "iDLG needs a defence that keeps the number of tokens."))
        draws.append(Received(tokens.float().cpu(), cells, visual.grid))
    return prompt, draws


def _mean_gradient(model: Model, draws: Sequence[Received], answer: str, names: Sequence[str]) -> Gradient:
    """Return what a server has once it has averaged the gradients of one example's queries."""
    total: Gradient = {}
    for one in draws:
        total = {name: total.get(name, 0) + part for name, part in model(one.values, answer, names).items()}
    return {name: part / len(draws) for name, part in total.items()}


@dataclass(frozen=True, kw_only=True)
class Idlg(Reconstruction):
    """Fits one example's answer and visual tokens to its gradient.

    Args:
        images: How many victims to attack. Each takes `steps` passes with a second derivative.
        candidates: How many of the public questions' commonest answers to try.
    """

    images: Count = 4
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
        return "paradigm.exact", *(() if tuned else ("lora.rank", "lora.alpha"))

    def run(self, scenario: Scenario) -> Result:
        pipeline, fold, grid = scenario.vlm_pipeline, next(self.folds(scenario)), scenario.undefended.grid
        fold, vlm = replace(fold, victims=fold.victims[: self.images]), pipeline.vlm
        victims, half = fold.victims, vlm.dtype == "float16"
        lora = replace(scenario.lora.continuing(pipeline.adapter), dropout=0.0)
        whole = with_only(vlm, range(vlm.depth), vlm.device, front=True, head=True)
        learner = Learner(
            whole, lora.config(vlm.name), scenario.schedule, scenario.seed, frozen_a=scenario.paradigm.exact
        )
        if pipeline.adapter:
            pipeline.adapter.fill(learner.adapters, whole=True)
        own = [joined(_inputs_of(scenario, question)[1]).on(grid) for question in fold.public]
        prior = TokenPrior(own)
        candidates = [
            answer for answer, _ in Counter(q.answer for q in fold.peers).most_common(self.candidates)
        ]
        recovered, right, cosines = [], [], []
        for victim in track(victims, "Matching gradients"):
            prompt, draws = _inputs_of(scenario, victim)
            truth = draws[0]
            moved = torch.cat([correspondence(grid, truth.grid), torch.arange(-_leading(truth), 0)])
            cells = moved[truth.cells]
            blank = prior.usual(cells)
            model = partial(
                gradient_of, learner, replace(prompt, visual=replace(prompt.visual, tokens=blank))
            )
            observed = _mean_gradient(model, draws, victim.answer, list(learner.trained))
            right.append(recover_answer(observed, model, blank, candidates) == victim.answer)
            tokens = recover_tokens(observed, model, victim.answer, prior, cells, self.steps, half=half)
            recovered.append(replace(truth, values=tokens).on(grid))
            clean = _inputs_of(scenario.without_stages, victim)[1][0].values
            fitted, true = ((values - blank) / prior.spread for values in (tokens, clean))
            cosines.append(float(functional.cosine_similarity(fitted, true).mean()))
        scorer = Scorer(self, scenario)
        with seeded_torch(scenario.seed, "idlg"):
            scorer.add_fold(
                fold,
                decode(recovered, own, fold.images, prior, BUDGETS[self.effort].decoder_steps),
                recovered,
            )
        result = scorer.result()
        figures = hit_rate(
            "answers_recovered", right, fmean([v.answer == candidates[0] for v in victims])
        ).metrics()
        note = (
            f"The gradient gave away {sum(right)} of {len(right)} answers, chosen among {len(candidates)} common ones. "
            f"The other {len(right) - sum(right)} were given to the attacker."
        )
        scores = [*result.scores, paired_mean("token_cosine", cosines, [0.0] * len(cosines))]
        return replace(
            result, scores=scores, figures={**result.figures, **figures}, notes=[*result.notes, note]
        )
