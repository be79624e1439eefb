"""What the attackers that learn may spend, and the version of the attacks that a result records."""

from dataclasses import dataclass, replace
from typing import Literal

# Raise it when a built-in attack or a score changes, since results of two versions cannot be compared.
ATTACKS_VERSION = 2

Effort = Literal["quick", "standard", "thorough"]

FEWEST_VICTIMS = 12
_LEAST_SHARE, _FEWEST_STEPS = 0.25, 10


@dataclass(frozen=True)
class Budget:
    """The work of one effort. It is counted, and never timed, so that a faster machine gives the same result.

    Args:
        pictures, practice: How many pictures inversion generates and runs the client on, and how many eye charts
            the reader practises on.
        decoder_steps, reader_steps: Of training the image decoder, and the reader of digits.
        pixel_steps: Of optimising each victim's pixels.
        victims: For how many that is done, at most.
        charts: How many eye charts are scored.
        encoder_gflops: The costliest encoder, for one picture, that gets all of this.
    """

    pictures: int
    practice: int
    decoder_steps: int
    reader_steps: int
    pixel_steps: int
    victims: int
    charts: int
    encoder_gflops: float

    def share_for(self, gflops: float) -> float:
        """Return the share of its passes that so costly an encoder is given."""
        return self.encoder_gflops / max(self.encoder_gflops, gflops)

    def for_encoder(self, gflops: float) -> "Budget":
        """Return the budget with fewer passes through an encoder that is costlier than it allows for."""
        share = self.share_for(gflops)
        if share == 1:
            return self
        victims = max(min(self.victims, FEWEST_VICTIMS), round(share * self.victims))
        steps = round(share * self.pixel_steps * self.victims / victims)
        return replace(
            self,
            pictures=round(max(share, _LEAST_SHARE) * self.pictures),
            practice=round(max(share, _LEAST_SHARE) * self.practice),
            victims=victims,
            pixel_steps=steps if steps >= _FEWEST_STEPS else 0,
        )


BUDGETS: dict[Effort, Budget] = {
    "quick": Budget(64, 80, 80, 200, 15, victims=12, charts=48, encoder_gflops=13),
    "standard": Budget(500, 1000, 500, 1600, 70, victims=24, charts=120, encoder_gflops=13),
    "thorough": Budget(3000, 5000, 4000, 10000, 400, victims=48, charts=400, encoder_gflops=50),
}
