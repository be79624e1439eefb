"""Inversion: learn from pairs of public images and their features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from bodhi_exp.attacks.base import Result
from bodhi_exp.attacks.decoder import Decoder
from bodhi_exp.attacks.reconstruction import Reconstruction, Tally
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.system import Sent


def invert(sent: Sequence[Sent], queried: Sequence[Sent], public: Tensor) -> Iterator[Tensor]:
    """Yield an image for each that was sent, given the client's replies to the public images."""
    return map(Decoder(queried, public), sent)


@dataclass(frozen=True, kw_only=True)
class Inversion(Reconstruction):
    """With `layer` (a name, or "middle"), the victim is that layer of the audit's `backbone`."""

    layer: str | None = None

    title = "Inversion"
    threat = (
        "The attacker sees the features that are sent, and can run the client's model, with its defence, on public "
        "images. It trains a decoder on those pairs."
    )

    def run(self, scenario: Scenario) -> Result:
        tally = Tally(self, scenario)
        for public, victims in scenario.splits(scenario.images):
            images, sent = self.pixels(public), scenario.intercept(victims)
            tally.add(victims, invert(sent, scenario.query(public), images), images, sent)
        return tally.result()
