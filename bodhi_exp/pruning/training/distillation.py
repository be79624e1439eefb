"""Training the pruner's network on the teacher's masks and on the teacher's and the oracle's ratios."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from bodhi_exp.core.progress import Watch, unwatched
from bodhi_exp.core.streams import stream
from bodhi_exp.pruning.network import INITIAL_SHARPNESS, ThresholdPredictor, soft_mask
from bodhi_exp.sensitivity.head import initialise


@dataclass(frozen=True)
class Examples:
    """The network's inputs and targets, with one row per question.

    Args:
        features: Returns a row's image features, shape (n, width). All of them would not fit in memory.
        teacher_utility: NaN where a row teaches the ratio alone.
        teacher_ratio: NaN where a row teaches the mask alone.
        oracle_ratio: NaN where the oracle was not asked.
    """

    images: Sequence[str]
    features: Callable[[int], Tensor]
    question: Tensor
    sensitivity: Tensor
    teacher_utility: Tensor
    teacher_ratio: Tensor
    oracle_ratio: Tensor


@dataclass(frozen=True)
class StudentSchedule:
    """Training settings. `validation` is the share of images set aside to choose the best epochs."""

    epochs: int
    batch_size: int
    learning_rate: float
    validation: float


def _predict(network: ThresholdPredictor, examples: Examples, rows: Tensor) -> tuple[Tensor, Tensor]:
    features = torch.stack([examples.features(row) for row in rows.tolist()])
    utility, logits = network(features, examples.question[rows], examples.sensitivity[rows])
    return utility, logits


def _mean_error(error: Callable[..., Tensor], predicted: Tensor, target: Tensor) -> Tensor:
    """Average over the targets that are known. With none, it is 0."""
    known = ~target.isnan()
    return error(predicted[known], target[known], reduction="sum") / known.sum().clamp(min=1)


def distillation_losses(network: ThresholdPredictor, examples: Examples, rows: Tensor) -> Tensor:
    """Return two losses, shape (2,): the mask's cross-entropy and the ratio's squared error.

    The ratio's is the mean of the errors against the teacher and against the oracle.
    """
    utility, logits = _predict(network, examples, rows)
    sensitivity, ratios = examples.sensitivity[rows], (examples.teacher_ratio, examples.oracle_ratio)
    target = soft_mask(examples.teacher_utility[rows] - sensitivity, INITIAL_SHARPNESS)
    mask = soft_mask(utility - sensitivity, network.sharpness)
    to_teacher, to_oracle = (_mean_error(functional.mse_loss, logits.sigmoid(), r[rows]) for r in ratios)
    mask_loss = _mean_error(functional.binary_cross_entropy, mask, target)
    return torch.stack([mask_loss, (to_teacher + to_oracle) / 2])


@torch.no_grad()
def _start(network: ThresholdPredictor, examples: Examples, rows: Tensor, seed: int) -> None:
    """Begin at the best constant prediction, so that few examples cannot make it worse by much."""
    for name in ("query", "ratio"):
        initialise(getattr(network, name), seed, name)
    moments = torch.zeros(2, len(network.feature_mean), dtype=torch.float64)
    for row in rows.tolist():
        features = functional.normalize(examples.features(row).double(), dim=-1)
        moments += torch.stack([features.mean(dim=0), features.square().mean(dim=0)]) / len(rows)
    network.feature_mean.copy_(moments[0])
    network.feature_scale.copy_((moments[1] - moments[0] ** 2).clamp(min=1e-8).sqrt())
    means = torch.stack([examples.teacher_ratio[rows].nanmean(), examples.oracle_ratio[rows].nanmean()])
    usual, last = means.nanmean(), network.ratio[-1]
    assert isinstance(last, nn.Linear)
    network.key.weight.zero_()
    last.weight.zero_()
    last.bias.fill_(usual.logit(eps=0.01))


def _curves(losses: list[Tensor], checks: list[Tensor]) -> dict[str, list[float]]:
    curves = {}
    for prefix, epochs in {"": losses, "validation_": checks}.items():
        if epochs:
            curves[f"{prefix}mask_loss"], curves[f"{prefix}ratio_loss"] = torch.stack(epochs).T.tolist()
    return curves


@torch.no_grad()
def _mean_losses(network: ThresholdPredictor, examples: Examples, rows: Tensor, batch_size: int) -> Tensor:
    sums = [distillation_losses(network, examples, some) * len(some) for some in rows.split(batch_size)]
    return torch.stack(sums).sum(dim=0) / len(rows)


def distil(
    network: ThresholdPredictor,
    examples: Examples,
    schedule: StudentSchedule,
    seed: int,
    watch: Watch = unwatched,
) -> tuple[Tensor, dict[str, list[float]]]:
    """Train the network, apart from its sensitivity head; return each row's ratio logit and the curves."""
    images = sorted(set(examples.images))
    shuffled = stream(seed, "validation").permutation(len(images))
    aside = {images[index] for index in shuffled[: int(schedule.validation * len(images))]}
    is_aside = torch.tensor([image in aside for image in examples.images])
    training, validation = (~is_aside).nonzero()[:, 0], is_aside.nonzero()[:, 0]
    _start(network, examples, training, seed)
    network.head.requires_grad_(False)
    steps = math.ceil(len(training) / schedule.batch_size)
    optimiser = torch.optim.AdamW(
        [p for p in network.parameters() if p.requires_grad], lr=schedule.learning_rate, fused=True
    )
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, schedule.epochs * steps)

    losses, checks, best = [], [], [network, network]
    for epoch in range(schedule.epochs):
        order = training[stream(seed, "student", epoch).permutation(len(training))]
        losses.append(torch.zeros(2))
        for rows in order.tensor_split(steps):
            optimiser.zero_grad()
            loss = distillation_losses(network, examples, rows)
            loss.sum().backward()
            optimiser.step()
            decay.step()
            losses[-1] += loss.detach() * len(rows) / len(training)
        if len(validation):
            checks.append(_mean_losses(network, examples, validation, schedule.batch_size))
            # The two branches share no weights, and overfit at different times.
            for branch in (torch.stack(checks).argmin(dim=0) == epoch).nonzero()[:, 0].tolist():
                best[branch] = copy.deepcopy(network)
        watch(_curves(losses, checks))
    ratio = copy.deepcopy(best[1].ratio.state_dict())
    network.load_state_dict(best[0].state_dict())
    network.ratio.load_state_dict(ratio)
    network.eval().requires_grad_(False)

    everything = torch.arange(len(examples.images)).split(schedule.batch_size)
    return torch.cat([_predict(network, examples, rows)[1] for rows in everything]), _curves(losses, checks)
