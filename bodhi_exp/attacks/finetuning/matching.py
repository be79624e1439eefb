"""Gradient matching: finding the answer and the visual tokens whose gradient is the observed one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.core.linear import moments
from bodhi_exp.training.learner import Learner
from bodhi_exp.vlm.sequences import Prompt

_SHRINKAGE = 0.01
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


def distance(guess: Gradient, observed: Gradient) -> Tensor:
    """Return one less the mean cosine, so that every adapter counts alike."""
    cosines = [
        functional.cosine_similarity(guess[n].flatten(), observed[n].flatten(), 0, 1e-20) for n in guess
    ]
    return 1 - torch.stack(cosines).mean()


def recover_answer(observed: Gradient, model: Model, blank: Tensor, candidates: Sequence[str]) -> str:
    """Return the candidate whose gradient in the last adapter, which depends least on the image, fits best."""
    last = [[name for name in observed if ".lora_B." in name][-1]]
    return min(candidates, key=lambda answer: float(distance(model(blank, answer, last), observed)))


def _root(covariance: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(covariance)
    root: Tensor = (vectors * values.clamp(min=0).sqrt()) @ vectors.T
    return root


def leading_places(one: Received) -> int:
    """Return how many places come before the cells: one for a class token, or an overview's."""
    return 1 if one.cells is None else max([1, *(-one.cells).tolist()])


class TokenPrior:
    """A Gaussian model of public images' tokens, over channels and cells. It guides the fit of tokens."""

    def __init__(self, public: Sequence[Received]) -> None:
        # A token carries its position, so each cell has a mean of its own. Those at negative cells come last.
        size = len(public[0].mask) + max(leading_places(one) for one in public)
        places = [one.cells % size for one in public if one.cells is not None]
        masks = torch.stack([torch.zeros(size).index_fill(0, own, 1) for own in places])
        tokens, cells = torch.cat([one.values for one in public]), torch.cat(places)
        sums = tokens.mean(dim=0).repeat(masks.shape[1], 1).index_add(0, cells, tokens)
        self._means = sums / (masks.sum(dim=0)[:, None] + 1)
        residuals, products = tokens - self._means[cells], torch.eye(masks.shape[1])
        self._channels, self.spread = _root(residuals.T @ residuals / len(tokens)), moments(residuals)[1]
        by_image = (residuals / self.spread).split(list(map(len, places)))
        for own, standard in zip(places, by_image, strict=True):
            products[own[:, None], own] += standard @ standard.T / len(self.spread)
        self._cells = products / (masks.T @ masks + 1)

    @cached_property
    def whitening(self) -> Tensor:
        """A matrix that gives tokens' deviations a spread of about 1 in every direction, shape (width, width)."""
        covariance = self._channels @ self._channels
        floor = _SHRINKAGE * covariance.diagonal().mean() * torch.eye(len(covariance))
        inverse: Tensor = torch.linalg.inv(_root(covariance + floor))
        return inverse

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
        mismatch = distance(model(tokens(normal), answer, names), observed)
        value = mismatch.clamp(min=1e-7).log() + normal.square().mean()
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
