"""The network of the Dynamic Threshold Predictor (DTP): 1,707,395 parameters at QPriv-VL's sizes."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from bodhi_exp.core.geometry import Grid, resample
from bodhi_exp.sensitivity.head import SensitivityHead

MAX_RATIO = 0.95
INITIAL_SHARPNESS = 3.0
_ATTENTION_WIDTH = 256
_HIDDEN = 512


@dataclass(frozen=True)
class Widths:
    """The channels of the network's inputs: image features, the pooled question and DINOv2's patches."""

    image: int
    question: int
    patch: int


def ratio_of(logits: Tensor) -> Tensor:
    """Turn ratio logits into shares of tokens to drop, from 0 to `MAX_RATIO`."""
    return logits.sigmoid().clamp(max=MAX_RATIO)


def soft_mask(score: Tensor, sharpness: Tensor | float) -> Tensor:
    """Return a differentiable weight from 0 to 1 for keeping each token: sigmoid(sharpness * score)."""
    return (sharpness * score).sigmoid()


def token_sensitivity(head: SensitivityHead, patches: Tensor, grid: Grid) -> Tensor:
    """Score patches of shape (rows, columns, width), and move the scores to the token grid."""
    return resample(head(patches).sigmoid().flatten(), (patches.shape[0], patches.shape[1]), grid)


class ThresholdPredictor(nn.Module):
    """Gives each token a utility, and each image and question the share of tokens to drop."""

    feature_mean: Tensor
    feature_scale: Tensor

    def __init__(self, widths: Widths) -> None:
        super().__init__()
        self.head = SensitivityHead(widths.patch)
        self.query = nn.Linear(widths.question, _ATTENTION_WIDTH, bias=False)
        self.key = nn.Linear(widths.image, _ATTENTION_WIDTH, bias=False)
        self.ratio = nn.Sequential(
            nn.Linear(widths.image + widths.question + 3, _HIDDEN),
            nn.GELU(),
            nn.Linear(_HIDDEN, _HIDDEN),
            nn.GELU(),
            nn.Linear(_HIDDEN, 1),
        )
        self.sharpness = nn.Parameter(torch.tensor(INITIAL_SHARPNESS))
        self.register_buffer("feature_mean", torch.zeros(widths.image))
        self.register_buffer("feature_scale", torch.ones(widths.image))

    def forward(self, features: Tensor, question: Tensor, sensitivity: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's utility, shape (batch, n), and each ratio's logit, shape (batch,).

        The utility of features v for a question t is sigmoid((W_q t) . (W_k v) / sqrt(256)).

        Args:
            features: Shape (batch, n, image width).
            question: Shape (batch, question width).
            sensitivity: Shape (batch, n).
        """
        features = (functional.normalize(features.float(), dim=-1) - self.feature_mean) / self.feature_scale
        question = functional.normalize(question, dim=-1) * question.shape[-1] ** 0.5
        # Carrying the query back through W_k saves projecting every token.
        probe = self.query(question) @ self.key.weight / _ATTENTION_WIDTH**0.5
        utility = (features @ probe[..., None])[..., 0].sigmoid()
        summary = torch.stack(
            [sensitivity.mean(-1), sensitivity.amax(-1), (sensitivity > 0.5).float().mean(-1)], -1
        )
        return utility, self.ratio(torch.cat([features.mean(dim=1), question, summary], dim=-1))[:, 0]
