"""The sensitivity head: a small network that scores frozen DINOv2 patches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from bodhi_exp.core.progress import Watch, unwatched
from bodhi_exp.core.streams import stream

_HIDDEN = 128
_BATCH = 16
_MIN_STEPS = 100


class SensitivityHead(nn.Sequential):
    """A small network that tells from a patch's features whether it shows something sensitive."""

    def __init__(self, width: int) -> None:
        super().__init__(
            nn.LayerNorm(width, elementwise_affine=False),
            nn.Linear(width, _HIDDEN),
            nn.GELU(),
            nn.Linear(_HIDDEN, _HIDDEN),
            nn.GELU(),
            nn.Linear(_HIDDEN, 1),
        )

    def forward(self, input: Tensor) -> Tensor:
        """Map patches, shape (..., width), to logits, shape (...)."""
        logits: Tensor = super().forward(input.float())  # type: ignore[no-untyped-call]
        return logits[..., 0]


@dataclass(frozen=True)
class HeadExample:
    """One labelled image's patches, for training the sensitivity head.

    Args:
        patches: Shape (cells, width).
        sensitive: Whether the image shows anything sensitive.
        coverage: The sensitive share of each patch, shape (cells,), if the image has a mask.
    """

    patches: Tensor
    sensitive: bool
    coverage: Tensor | None = None


def initialise(network: nn.Module, seed: int, role: str) -> None:
    """Draw the linear layers' weights as PyTorch does, but from our own stream."""
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Linear):
            bound = layer.in_features**-0.5
            for part, values in layer.named_parameters():
                drawn = stream(seed, role, name, part).uniform(-bound, bound, tuple(values.shape))
                values.data.copy_(torch.from_numpy(drawn))


def _image_loss(logits: Tensor, example: HeadExample, pooled_share: float) -> Tensor:
    if example.coverage is not None:
        return functional.binary_cross_entropy_with_logits(logits, example.coverage.to(logits))
    top = logits.topk(max(1, round(pooled_share * len(logits)))).values.mean()
    return functional.binary_cross_entropy_with_logits(top, torch.full_like(top, example.sensitive))


def train_head(
    examples: Sequence[HeadExample], *, epochs: int, pooled_share: float, seed: int, watch: Watch = unwatched
) -> tuple[SensitivityHead, list[float]]:
    """Return a trained head and its loss in each epoch.

    An image with a mask supervises every patch. One without supervises the mean of its highest
    logits: `pooled_share` of them, or with 0 only the maximum, as in the paper.
    """
    head = SensitivityHead(examples[0].patches.shape[-1])
    initialise(head, seed, "head")
    steps = math.ceil(len(examples) / _BATCH)
    epochs = max(epochs, math.ceil(_MIN_STEPS / steps))
    optimiser = torch.optim.AdamW(head.parameters(), lr=2e-3, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs * steps)
    curve = []
    for epoch in range(epochs):
        total = 0.0
        order = torch.from_numpy(stream(seed, "head", epoch).permutation(len(examples)))
        for indices in order.tensor_split(steps):
            batch = [examples[index] for index in indices]
            logits = head(torch.stack([example.patches for example in batch]))
            losses = torch.stack(
                [_image_loss(*pair, pooled_share) for pair in zip(logits, batch, strict=True)]
            )
            optimiser.zero_grad()
            losses.mean().backward()
            optimiser.step()
            schedule.step()
            total += losses.sum().item()
        curve.append(total / len(examples))
        watch({"head_loss": curve})
    return head.eval().requires_grad_(False), curve


def patch_auroc(scores: Sequence[Tensor], coverages: Sequence[Tensor]) -> float:
    """Return the area under the ROC curve over all patches. Those at least half covered are positive."""
    from sklearn.metrics import roc_auc_score

    truth = torch.cat([*coverages, torch.empty(0)]) >= 0.5
    if truth.all() or not truth.any():
        return math.nan
    return float(roc_auc_score(truth.numpy(), torch.cat(list(scores)).numpy()))
