"""Policies that use QPriv-VL's trained Dynamic Threshold Predictor (DTP), at its ratio or a fixed one."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import torch
from torch import Tensor

from bodhi_exp.core.constraints import NonNegative
from bodhi_exp.pruning.base import AtRatio, Budget, Policy, Selection, Signals, View, kept_count
from bodhi_exp.pruning.checkpoint import Checkpoint
from bodhi_exp.pruning.network import ratio_of, token_sensitivity
from bodhi_exp.pruning.selection import diverse_top, representative_top, top
from bodhi_exp.pruning.side_encoders import SideEncoders
from bodhi_exp.vlm.base import Vlm

Bonus = Literal["explained", "volume"]


def budget_shift(logits: Tensor, budget: float, tokens: int, floor: int) -> float:
    """Return the least shift of the ratio logits at which the mean share kept is at most `budget`."""
    low, high = -30.0, 30.0
    for _ in range(40):
        middle = (low + high) / 2
        kept = ((1 - ratio_of(logits + middle)) * tokens).round().clamp(min=floor)
        low, high = (middle, high) if kept.mean() > budget * tokens else (low, middle)
    return high


@dataclass(frozen=True, kw_only=True)
class TrainedSettings:
    """The settings that all trained policies share.

    Args:
        checkpoint: A folder made by task=train_dtp.
        alpha, beta: The weights of a token's utility for the question, and of its sensitivity.
        diversity: The weight of a bonus for what a token adds to those already kept. 0 is plain top-k.
        bonus: For how much more of the useful tokens is "explained", or for the "volume" that is spanned.
        text_encoder: Where the question's encoder is now, if it is not where it was in training.
        patch_encoder: The same for DINOv2.
    """

    checkpoint: str | None = None
    alpha: NonNegative = 1.0
    beta: NonNegative = 1.0
    diversity: NonNegative = 0.5
    bonus: Bonus = "explained"
    text_encoder: str | None = None
    patch_encoder: str | None = None


@dataclass(frozen=True, kw_only=True)
class Trained(TrainedSettings, Policy):
    """A policy that ranks tokens by a trained network's alpha * utility - beta * sensitivity."""

    needs_vlm = True

    def conditions(self) -> list[tuple[object, str]]:
        return [
            *super().conditions(),
            (
                self.checkpoint,
                f"pruning={self.label} needs pruning.checkpoint=DIR: make one with task=train_dtp.",
            ),
            (
                self.alpha or self.beta or self.diversity,
                "alpha is 0, as are beta and diversity, which ranks nothing: raise one.",
            ),
        ]

    @cached_property
    def trained(self) -> Checkpoint:
        """The checkpoint, read on first use."""
        return Checkpoint.load(self.checkpoint or "")

    def fingerprint(self) -> str:
        """Return a digest of the checkpoint, for cache keys."""
        return self.trained.fingerprint()

    @cached_property
    def _encoders(self) -> dict[torch.device, SideEncoders]:
        return {}

    def encoders(self, device: torch.device) -> SideEncoders:
        """Return the question and patch encoders on a device, checked to be those used in training."""
        if device not in self._encoders:
            made = self.trained.description
            text = self.text_encoder or made.text_encoder.name
            patch = self.patch_encoder or made.patch_encoder.name
            made.text_encoder.check(text, "pruning.text_encoder")
            made.patch_encoder.check(patch, "pruning.patch_encoder")
            self._encoders[device] = SideEncoders(text, patch, str(device))
        return self._encoders[device]

    def check(self, vlm: Vlm) -> None:
        self.trained.description.vlm.check(vlm.name, "vlm.name")
        vlm.check_input(self.trained.description.training, "The pruner")
        self.encoders(vlm.device)

    def sensitivity(self, view: View) -> Tensor:
        """Return each token's sensitivity, shape (n,)."""
        head = self.trained.head_for(view.picture.origin)
        patches = self.encoders(view.vlm.device).patches(view.store, view.picture)
        return token_sensitivity(head, patches, view.encoded.grid)

    @abstractmethod
    def _count(self, view: View, member: int, logit: Tensor) -> int: ...

    def select(self, view: View, count: int | None = None) -> Selection:
        """Choose the tokens; `count` of them, if it is given."""
        member = self.trained.member_index(view.picture.origin)
        sensitivity = self.sensitivity(view)
        question = self.encoders(view.vlm.device).question(view.store, view.question)
        network = self.trained.members[member].network
        utility, logit = network(view.encoded.features[None], question[None], sensitivity[None])
        score = self.alpha * utility[0] - self.beta * sensitivity
        count = count or self._count(view, member, logit[0])
        rule = representative_top if self.bonus == "explained" else diverse_top
        kept = (
            rule(score, view.encoded.tokens, count, self.diversity) if self.diversity else top(score, count)
        )
        return Selection(kept, signals=Signals(sensitivity, utility[0], score))


@dataclass(frozen=True, kw_only=True)
class Fixed(Trained, AtRatio):
    """Keeps the tokens that the trained network ranks highest, at the same ratio for every question."""

    def _count(self, view: View, member: int, logit: Tensor) -> int:
        return self.count(view)


@dataclass(frozen=True, kw_only=True)
class Dtp(Trained):
    """Keeps the tokens that the trained network ranks highest, at the ratio that it predicts per question.

    Args:
        budget: Shift every ratio so that the training questions keep this share of the tokens on average.
            None leaves the ratios as they are predicted.
    """

    budget: Budget | None = 0.4

    def keeping(self, share: float) -> Self:
        return replace(self, budget=share)

    @cached_property
    def _shifts(self) -> dict[tuple[int, int], float]:
        return {}

    def _count(self, view: View, member: int, logit: Tensor) -> int:
        tokens = len(view.encoded.tokens)
        if self.budget == 1:
            return tokens
        if self.budget is not None and (member, tokens) not in self._shifts:
            logits = self.trained.members[member].ratio_logits
            self._shifts[member, tokens] = budget_shift(logits, self.budget, tokens, self.min_tokens)
        ratio = ratio_of(logit + self._shifts.get((member, tokens), 0.0))
        return kept_count(ratio.item(), tokens, self.min_tokens)
