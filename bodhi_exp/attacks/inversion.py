"""Inversion: reconstruct images with a decoder that is trained on public images and their features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from bodhi_exp.attacks.goals.pixels import PixelAttack
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.pixels.decoder import Decoder
from bodhi_exp.attacks.pixels.reconstruction import Fold, Reconstruction, Scorer
from bodhi_exp.attacks.view import AttackerView


@dataclass(frozen=True, kw_only=True)
class Inversion(PixelAttack):
    """Decodes each message to pixels."""

    title = "Inversion"
    threat = (
        "The attacker sees the features that are sent, and can run the client, with and without its defence, on public "
        "images. It learns to undo the defence, and trains a decoder on those pairs. Across a cut, a server can "
        "run the client because it gets the clients' adapters, unless paradigm.per_client is set."
    )
    baseline = Reconstruction.baseline

    def guess(self, view: AttackerView) -> Iterator[Tensor]:
        own, intercepted = view.undo_stages(view.intercepted)
        return map(Decoder(own, self.pixels(view.public, view.padding)), intercepted)

    def _score_fold(
        self, scorer: Scorer, fold: Fold, guesses: list[Tensor], sent: Sequence[Received]
    ) -> None:
        """Where a message says nothing, this decoder gives the mean image, so that is its only baseline."""
        scorer.add_fold(fold, guesses, sent)
