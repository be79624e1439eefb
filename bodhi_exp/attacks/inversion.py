"""Inversion: decode each message to a picture and, where the encoder has gradients, optimise its pixels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from torch import Tensor

from bodhi_exp.attacks.effort import FEWEST_VICTIMS, Effort
from bodhi_exp.attacks.goals.pixels import PixelAttack
from bodhi_exp.attacks.messages.sender import Messages
from bodhi_exp.attacks.pixels.decoder import Decoder
from bodhi_exp.attacks.pixels.optimisation import PixelOptimiser
from bodhi_exp.attacks.pixels.reconstruction import Fold
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.view import AttackerView

_FITTED_ON = 48
_FEWEST_PUBLIC = 256
_MOST_VALUES = 150_000_000  # in the public pictures' messages; a decoder has room for no more


@dataclass(frozen=True, kw_only=True)
class Inversion(PixelAttack):
    """Redraws each victim's picture, by the strongest of three attackers that the encoder allows."""

    effort: Effort = "standard"

    draws_padding = True
    title = "Inversion"
    threat = (
        "The attacker sees the features that are sent, and has the messages for pictures of its own. "
        "It trains a decoder on those pairs, and uses the encoder's gradients if there are any."
    )

    def strength(self, scenario: Scenario) -> dict[str, str | float]:
        oracle = scenario.oracle
        access = "gradients" if oracle.white_box and oracle.budget(self.effort).pixel_steps else "queries"
        return {
            "attacker_access": access if oracle.can_query else "stored pairs",
            "budget_share": oracle.budget_share(self.effort),
        }

    def folds(self, scenario: Scenario) -> Iterator[Fold]:
        """Yield as many folds and victims as the effort pays for. Stored pairs are cheap, so there all folds count."""
        folds, oracle = super().folds(scenario), scenario.oracle
        if not oracle.can_query:
            yield from folds
            return
        budget, count = oracle.budget(self.effort), 0
        for fold in folds:
            if oracle.white_box and budget.pixel_steps:
                fold = replace(fold, victims=scenario.interleaved(fold.victims)[: budget.victims])
            yield fold
            count += len(fold.victims)
            if count >= max(FEWEST_VICTIMS, budget.victims // 2):
                return

    def _decoder(self, view: AttackerView) -> tuple[Decoder, str]:
        """Train the decoder, and say what it learned from."""
        budget = view.budget(self.effort)
        public = view.public[: max(_FEWEST_PUBLIC, _MOST_VALUES // view.intercepted[0].values.numel())]
        own, images = Messages.stored(view.practise(public)), self.each_picture(public, view.padding)
        generated = self.practice(public, budget.pictures, view.practise) if view.can_query else ()
        source = "generated pictures" if view.can_query else f"{len(own):,} stored pairs"
        decoder = Decoder(own, images, budget.decoder_steps, view.device, generated)
        return decoder, f"a decoder that learned from {source}"

    def guess(self, view: AttackerView) -> Sequence[Tensor]:
        decoder, attacker = self._decoder(view)
        intercepted, budget = view.restored(view.intercepted), view.budget(self.effort)
        guesses = list(map(decoder, intercepted))
        if not view.can_query:
            view.log.describe(attacker, decoder.improving)
            return guesses
        encoder = view.white_box()
        if encoder is None or not budget.pixel_steps:
            why = "it gives no gradients" if encoder is None else f"it is too costly for effort={self.effort}"
            view.log.describe(f"{attacker}, and only queried the encoder, as {why}", decoder.improving)
            return guesses

        fitted_on = [
            *view.public[:_FITTED_ON],
            *islice(self.generated(view.public, budget.pictures), _FITTED_ON),
        ]
        own, bare = list(view.practise(fitted_on)), list(view.practise(fitted_on, stages=False))
        optimiser = PixelOptimiser(encoder, view.common_grid(), own, bare)
        if not optimiser.has_signal:
            view.log.describe(
                f"{attacker}, as the messages hold too little to optimise for", decoder.improving
            )
            return guesses
        guesses = optimiser(guesses, list(map(decoder.maps.located, intercepted)), budget.pixel_steps)
        attacker += f", and then {budget.pixel_steps} steps on each victim's pixels"
        view.log.describe(attacker, decoder.improving or optimiser.improving)
        return guesses
