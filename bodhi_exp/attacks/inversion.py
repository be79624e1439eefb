"""Inversion: reconstruct images with a decoder that is trained on public images and their features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from bodhi_exp.attacks.base import FeatureAttack, Result
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.pixels.decoder import Decoder
from bodhi_exp.attacks.pixels.reconstruction import Reconstruction, Scorer
from bodhi_exp.attacks.scenario import Scenario


def invert(sent: Sequence[Received], queried: Sequence[Received], public: Tensor) -> Iterator[Tensor]:
    """Yield an image for each that was sent, given the client's replies to the public images."""
    return map(Decoder(queried, public), sent)


@dataclass(frozen=True, kw_only=True)
class Inversion(Reconstruction, FeatureAttack):
    """Decodes each message to pixels."""

    title = "Inversion"
    threat = (
        "The attacker sees the features that are sent, and can run the client, with and without its defence, on public "
        "images. It learns to undo the defence, and trains a decoder on those pairs. Across a cut, a server can "
        "run the client because it gets the clients' adapters, unless paradigm.per_client is set."
    )

    def run(self, scenario: Scenario) -> Result:
        scorer = Scorer(self, scenario)
        for fold in self.folds(scenario):
            own, sent = scenario.adapted(fold.public, scenario.intercept(fold.victims))
            scorer.add_fold(fold, invert(sent, own, fold.images), sent)
        return scorer.result()
