"""Recovering one example's visual tokens from the gradients of LoRA's A, with no second derivative.

Each row of A's gradient is a weighted sum of the module's inputs. In the first layer those are the tokens themselves,
so with enough rows their span is known, and only their mixture is not. An MLP's hidden units are not linear in the
tokens, so only the true tokens give inputs whose span holds that module's rows too.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn import functional

from bodhi_exp.attacks.learning import descend
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.layers import run_layers
from bodhi_exp.vlm.sequences import Batch

_LAYERS, _RATE, _PLACE_EVERY = 3, 1.5, 25
_GAP = 5.0  # between the last singular value that a token explains and the first that rounding does
_RIDGE = 1e-5


def _rows(observed: Mapping[str, Tensor], layer: int, modules: str) -> list[Tensor]:
    """Return A's gradient, scaled to length 1, in those of a layer's modules that match a pattern and have one."""
    name = re.compile(rf"\.layers\.{layer}\.{modules}\.lora_A\.")
    found = [values.cpu().double() for key, values in observed.items() if name.search(key) and values.any()]
    return [values / values.norm() for values in found]


def _orthonormal(rows: Tensor) -> Tensor:
    basis: Tensor = torch.linalg.svd(rows, full_matrices=False).Vh
    return basis


@torch.no_grad()
def token_span(vlm: Vlm, observed: Mapping[str, Tensor], batch: Batch, whitening: Tensor) -> Tensor | None:
    """Return a basis for the first layer's whitened inputs, or None if a gradient does not show the visual ones."""
    parts = _rows(observed, 0, r"self_attn\.[qkv]_proj")
    if not parts:
        return None
    rows = torch.cat(parts)
    norm, count = vlm.decoder.layers[0].input_layernorm, int(batch.is_visual.sum())
    if batch.embeddings.shape[2] != rows.shape[1] or not norm.weight.all():
        return None
    # The last position predicts nothing, and so has no gradient.
    words = norm(batch.embeddings[0, :-1][~batch.is_visual[0, :-1]]).cpu().double().unique(dim=0)
    if count >= len(rows) or count + len(words) >= rows.shape[1]:
        return None
    whitening = whitening.double() / norm.weight.cpu().double()[:, None]
    text, rows = _orthonormal(words @ whitening), rows @ whitening
    _, values, visual = torch.linalg.svd(rows - rows @ text.T @ text, full_matrices=False)
    return torch.cat([visual[:count], text]).float() if values[count - 1] > _GAP * values[count] else None


def _hidden_units(vlm: Vlm, batch: Batch, layers: int) -> list[Tensor]:
    """Return the input of each of the first layers' last projection, shape (positions, hidden units)."""
    found = []

    def keep(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        found.append(arguments[0][0, :-1].float().cpu())

    with ExitStack() as hooks:
        for layer in vlm.decoder.layers[:layers]:
            hooks.enter_context(layer.mlp.down_proj.register_forward_pre_hook(keep))
        run_layers(vlm, range(layers), batch)
    return found


def _share_outside(basis: Tensor, inputs: Tensor) -> Tensor:
    """Return how much of some orthonormal rows lies outside the span of the inputs, from 0 to 1."""
    inputs = functional.normalize(inputs)
    root = torch.linalg.cholesky(inputs @ inputs.T + _RIDGE * torch.eye(len(inputs)))
    inside: Tensor = torch.linalg.solve_triangular(root, inputs @ basis.T, upper=False)
    return (1 - inside.square().sum(dim=0)).mean().clamp(min=1e-7)


def unmix_tokens(
    vlm: Vlm,
    observed: Mapping[str, Tensor],
    batch_of: Callable[[Tensor], Batch],
    usual: Tensor,
    whitening: Tensor,
    steps: int,
) -> Tensor | None:
    """Return the visual tokens, shape (kept, width), or None if the gradient does not show their span.

    The tokens come out well, but their order only roughly: it is guessed from what each cell usually holds.

    Args:
        observed: One example's gradient, by the adapters' names.
        batch_of: Gives that example's decoder input for some visual tokens.
        usual: The mean public token at each kept cell, shape (kept, width).
        whitening: Makes the public tokens' deviations from those means uncorrelated, shape (width, width).
    """
    layers = min(_LAYERS, vlm.depth - 1)  # the last one's visual positions have no gradient
    later = [rows for layer in range(layers) for rows in _rows(observed, layer, r"mlp\.down_proj")]
    span = token_span(vlm, observed, batch_of(usual), whitening)
    if span is None or not later or len(later) < layers:
        return None
    bases, to_tokens = [_orthonormal(rows).float() for rows in later], span @ torch.linalg.inv(whitening)
    centre = usual.mean(dim=0)
    cell_signs = (usual - centre) @ whitening

    # Start from distinct tokens, each as long as a whitened one is, and as near to its cell's mean as can be.
    count, mixture = len(usual), usual @ whitening @ span.T
    left, _, right = torch.linalg.svd(mixture[:, :count])
    mixture[:, :count] = left @ right * len(whitening) ** 0.5
    mixture, lengths = mixture.requires_grad_(), usual.norm(dim=1).log().requires_grad_()
    optimiser = torch.optim.Adam([{"params": mixture}, {"params": lengths, "lr": 0.03}], _RATE, (0.9, 0.95))

    def tokens() -> Tensor:
        directions: Tensor = functional.normalize(mixture @ to_tokens)
        return directions.mul(lengths.exp()[:, None])

    @torch.no_grad()
    def placed() -> Tensor:
        directions = functional.normalize(tokens()) * centre.norm()
        fit = cell_signs @ functional.normalize((directions - centre) @ whitening).T
        return torch.from_numpy(linear_sum_assignment(fit, maximize=True)[1])

    order = torch.arange(count)
    for step in descend([optimiser], range(steps), steps, warm_up=1):
        if step and step % _PLACE_EVERY == 0:
            order = placed()
        inputs = _hidden_units(vlm, batch_of(tokens()[order]), layers)
        loss = torch.stack(list(map(_share_outside, bases, inputs))).log().mean()
        mixture.grad, lengths.grad = torch.autograd.grad(loss, [mixture, lengths])
    return tokens().detach()[placed()]
