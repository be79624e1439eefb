"""The span test: how far some candidate inputs lie in the rows of LoRA's gradients.

A layer computes B A x. With d_t the gradient of its output at token t, A's gradient is the sum of (B' d_t) x_t', and
B's the sum of d_t (A x_t)'. So A's rows are combinations of the inputs x_t, and B's rows of their projections A x_t.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from bodhi_exp.attacks.finetuning.regression import whitening
from bodhi_exp.core.errors import require
from bodhi_exp.core.progress import batches
from bodhi_exp.core.tensorfile import Tensors
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.layers import run_layers
from bodhi_exp.vlm.sequences import Prompt, VisualPrefix

_ADAPTER = re.compile(r"\.layers\.(\d+)\.(.+)\.lora_([AB])\.")
_LAYERS = 15  # neighbours say much the same, so more add little
_SHRINKAGE = 0.4  # dropout and Adam put noise on every channel, which a full whitening would blow up
_FLOOR = 1e-6  # of the largest eigenvalue: below it lies rounding
_WEIGHT_OF_B = 0.4  # it sees only a projection of the inputs
_COMMON_TOKENS = 3000

# By the layer's number, the module's path in it, and "A" or "B".
LoraTensors = dict[tuple[int, str, str], Tensor]


def by_module(weights: Mapping[str, Tensor], depth: int) -> LoraTensors:
    """Return LoRA's tensors in the layers that the test reads, which are spread over the decoder."""
    every, found = math.ceil(depth / _LAYERS), {}
    for name, values in weights.items():
        match = _ADAPTER.search(name)
        if match and int(match[1]) % every == 0:
            found[int(match[1]), match[2], match[3]] = values
    return found


def change_in_a_round(sent: Tensors, start: Tensors, decay: float) -> Tensors:
    """Return what the gradients did to each weight. A weight that only decayed gets exactly 0."""
    changes = {}
    for name in sent.keys() & start:
        change = (sent[name].double() - decay * start[name].double()).float()
        rounding = 16 * torch.finfo(torch.float32).eps * start[name].norm()
        changes[name] = change if change.norm() > rounding else torch.zeros_like(change)
    return changes


def span_score(rows: Tensor, candidates: Tensor) -> Tensor:
    """Score how well each candidate x lies in the span of the rows R: -log(x' (R'R + floor)^-1 x) + constant.

    With fewer rows than channels, that rises with the share of x in their span. With more, the span is everything,
    and it rises as x avoids the directions in which the rows are weak.

    Args:
        rows: R, shape (rows, width).
        candidates: Of unit length, shape (n, width).
    """
    wide, few = rows.double(), len(rows) < rows.shape[1]
    gram = wide @ wide.T if few else wide.T @ wide
    floor, identity = _FLOOR * torch.linalg.eigvalsh(gram)[-1], torch.eye(len(gram), dtype=gram.dtype)
    root = torch.linalg.cholesky(gram + floor * identity)
    axes = torch.linalg.solve_triangular(root, wide if few else floor.sqrt() * identity, upper=False)
    lengths = (candidates @ axes.float().T).square().sum(dim=1)
    # With few rows, Woodbury's identity gives the inverse from the smaller Gram matrix.
    inverse: Tensor = (1 - lengths).clamp(min=_FLOOR) if few else lengths
    # A padding token's input is 0, which says nothing.
    return -torch.where(inverse > 0, inverse, inverse.median()).log()


def _standardised(scores: Tensor) -> Tensor:
    """Give each row a mean of 0 and a spread of 1, unless it is constant."""
    require((scores.isfinite().all(), "The span test's scores are not finite: use vlm.dtype=float32."))
    centred = scores - scores.mean(dim=1, keepdim=True)
    return functional.normalize(centred, dim=1, eps=1e-12) * math.sqrt(scores.shape[1])


def _of_unit_norm(matrix: Tensor) -> Tensor:
    norm: Tensor = matrix.norm()
    return matrix / norm.clamp(min=1e-30)


def _keep_input(inputs: Tensors, name: str, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
    inputs[name] = arguments[0]


@dataclass(frozen=True)
class SpanTest:
    """Scores images and tokens by how well they explain the clients' LoRA updates, as a federated server can.

    The model must have the adapters `start` while this is used.

    Args:
        updates: Two or more clients' gradients, or their changes in a round.
        start: The adapters that the clients began with.
        by_adam: Whether they are changes. Adam divides each entry by its size, which loses the channels' scales.
    """

    vlm: Vlm
    updates: Sequence[LoraTensors]
    start: LoraTensors
    by_adam: bool

    def _scores(self, rows: Sequence[Tensor], candidates: Tensor, white: Tensor) -> Tensor:
        candidates = functional.normalize(candidates @ white)
        nothing = candidates.new_zeros(len(candidates))
        return torch.stack([span_score(one @ white, candidates) if one.any() else nothing for one in rows])

    def _evidence(self, layer: int, modules: Sequence[str], candidates: Tensor, usual: Tensor) -> Tensor:
        """Return what A and what B say in modules that share their input, shape (2, updates, candidates).

        Args:
            candidates: Inputs to test, shape (candidates, width).
            usual: Inputs such as a client's, by which all are whitened, shape (n, width).
        """
        found = torch.zeros(2, len(self.updates), len(candidates))
        if (layer, modules[0], "A") in self.updates[0]:
            scales = usual.square().mean(dim=0).sqrt() if self.by_adam else 1
            rows = [
                scales * torch.cat([_of_unit_norm(one[layer, m, "A"]) for m in modules])
                for one in self.updates
            ]
            found[0] = _standardised(self._scores(rows, candidates, whitening(usual, _SHRINKAGE)))
        for module in modules:
            down, rows = self.start[layer, module, "A"].T, [one[layer, module, "B"] for one in self.updates]
            found[1] += _standardised(self._scores(rows, candidates @ down, whitening(usual @ down)))
        return found

    def _inputs(self, gallery: Sequence[VisualPrefix]) -> Iterator[tuple[int, tuple[str, ...], Tensor]]:
        """Yield a layer's number, modules that share their input, and that input at all the gallery's tokens.

        The image comes before the text, so these do not depend on the question.
        """
        states = [self.vlm.batch([Prompt(one, "") for one in some]) for some in batches(gallery, 8)]
        for layer in range(1 + max(number for number, _, _ in self.start)):
            inputs, latest = defaultdict(list), dict[str, Tensor]()
            with ExitStack() as hooks:
                for module in sorted({module for number, module, _ in self.start if number == layer}):
                    adapted = self.vlm.decoder.layers[layer].get_submodule(module)
                    hooks.enter_context(
                        adapted.register_forward_pre_hook(partial(_keep_input, latest, module))
                    )
                for number, batch in enumerate(states):
                    states[number] = run_layers(self.vlm, range(layer, layer + 1), batch)
                    for values in {id(values): values for values in latest.values()}.values():
                        sharing = tuple(module for module in latest if latest[module] is values)
                        inputs[sharing].append(values[batch.is_visual].float().cpu())
            for modules, parts in inputs.items():
                yield layer, modules, torch.cat(parts)

    def images(self, galleries: Sequence[Sequence[VisualPrefix]]) -> Tensor:
        """Score every image for every update, shape (updates, images), by the version of it that fits best."""
        scores = []
        for gallery in galleries:
            layers = [self._evidence(layer, modules, x, x) for layer, modules, x in self._inputs(gallery)]
            evidence = sum(layers[1:], layers[0])
            # Some candidates score high in every update, so only the excess over their mean counts.
            of_a, of_b = (_standardised(part - part.mean(dim=0)) for part in evidence)
            of_tokens = (of_a + _WEIGHT_OF_B * of_b).split([len(one.tokens) for one in gallery], dim=1)
            scores.append(_standardised(torch.stack([part.mean(dim=1) for part in of_tokens], dim=1)))
        return torch.stack(scores).amax(dim=0)

    def words(self, gallery: Sequence[VisualPrefix]) -> Tensor:
        """Score the vocabulary for every update, shape (updates, tokens), in the first layer, which has no context."""
        table, norm = self.vlm.model.get_input_embeddings().weight, self.vlm.decoder.layers[0].input_layernorm
        vocabulary = norm(table).float().cpu()
        _, modules, visual = next(self._inputs(gallery))
        usual = torch.cat([vocabulary[:_COMMON_TOKENS], visual])
        of_a, of_b = map(_standardised, self._evidence(0, modules, vocabulary, usual))
        return _standardised(of_a + _WEIGHT_OF_B * of_b)
