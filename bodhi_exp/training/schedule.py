"""The training schedule."""

import math
from dataclasses import dataclass

from bodhi_exp.core.errors import at_least, positive, require


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The length of a fine-tuning run, its batch size, and the settings of its AdamW optimiser.

    Args:
        steps: Optimiser steps in a round, shared out among the clients, so that every paradigm sees as
            many examples.
        accumulation: Micro-batches of `batch_size` in a step.
        warmup: The share of the run over which the rate rises, before it falls along a cosine.
        clip: The largest norm of a step's gradient, over all parties' adapters.
    """

    rounds: int = 3
    steps: int = 10
    batch_size: int = 4
    accumulation: int = 1
    learning_rate: float = 1e-4
    warmup: float = 0.05
    clip: float = 1.0
    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        require(
            *(
                at_least(f"schedule.{n}", getattr(self, n), 1)
                for n in ("rounds", "steps", "batch_size", "accumulation")
            ),
            positive("schedule.learning_rate", self.learning_rate),
            positive("schedule.clip", self.clip),
            (
                0 <= self.warmup < 1,
                f"schedule.warmup={self.warmup} is a share of the run: give 0 or more, below 1.",
            ),
            (
                0 <= self.weight_decay < math.inf,
                f"schedule.weight_decay={self.weight_decay} must be 0 or more.",
            ),
        )

    def steps_of(self, rank: int, clients: int) -> int:
        """Return how many of a round's steps fall to a client."""
        return len(range(rank - 1, self.steps, clients))

    def rate(self, round_index: int, step: int, steps: int) -> float:
        """Return the learning rate in the middle of one of a client's `steps` in a round."""
        progress = (round_index + (step + 0.5) / steps) / self.rounds
        if progress < self.warmup:
            return self.learning_rate * progress / self.warmup
        return self.learning_rate * (1 + math.cos(math.pi * (progress - self.warmup) / (1 - self.warmup))) / 2
