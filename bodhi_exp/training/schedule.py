"""The training schedule."""

import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from bodhi_exp.core.constraints import Checked, Count, NonNegative, Positive, ShareBelowOne


@dataclass(frozen=True, kw_only=True)
class Schedule(Checked):
    """The length of a fine-tuning run, its batch size, and the settings of its AdamW optimiser.

    Args:
        steps: Optimiser steps in a round, shared out among the clients, so that every paradigm sees as
            many examples.
        accumulation: Micro-batches of `batch_size` in a step.
        warmup: The share of the run over which the rate rises, before it falls along a cosine.
        clip: The largest norm of a step's gradient, over all parties' adapters.
    """

    rounds: Count = 3
    steps: Count = 10
    batch_size: Count = 4
    accumulation: Count = 1
    learning_rate: Positive = 1e-4
    warmup: Annotated[ShareBelowOne, Field(description="be a share of the run, from 0 to below 1")] = 0.05
    clip: Positive = 1.0
    weight_decay: NonNegative = 0.01

    def steps_of(self, rank: int, clients: int) -> int:
        """Return how many of a round's steps fall to a client."""
        return len(range(rank - 1, self.steps, clients))

    def rate(self, round_index: int, step: int, steps: int) -> float:
        """Return the learning rate in the middle of one of a client's `steps` in a round."""
        progress = (round_index + (step + 0.5) / steps) / self.rounds
        if progress < self.warmup:
            return self.learning_rate * progress / self.warmup
        return self.learning_rate * (1 + math.cos(math.pi * (progress - self.warmup) / (1 - self.warmup))) / 2
