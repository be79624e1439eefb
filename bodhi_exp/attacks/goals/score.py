"""Attacks that bring their own measure of a guess."""

import copy
import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from bodhi_exp.attacks.base import GuessingAttack, Result
from bodhi_exp.attacks.scenario import Scenario, requests_of
from bodhi_exp.attacks.scoring.rates import in_pairs
from bodhi_exp.attacks.scoring.scores import beside_partners
from bodhi_exp.client.pipeline import Request
from bodhi_exp.core.errors import require


@dataclass(frozen=True, kw_only=True)
class ScoredAttack(GuessingAttack):
    """Each guess is anything that `score` can judge."""

    baseline = "The baseline is the score of the same guesses when the victims swap them in pairs."

    @abstractmethod
    def score(self, guess: Any, victim: Request) -> float:
        """Return how well a guess fits a victim. Higher is better. It is also asked about the wrong victims."""

    def check(self, scenario: Scenario) -> None:
        super().check(scenario)
        fewest = min(len(victims) for _, victims in scenario.splits(scenario.images))
        problem = f"{self.title} swaps guesses between the victims of a fold, and one fold has only one"
        require((fewest > 1, f"{problem}: add images, or lower the number of folds."))

    def _finite_score(self, guess: Any, victim: Request) -> float:
        value = float(self.score(guess, victim))
        require((math.isfinite(value), f"{self.title}.score gave {value}: give a finite number."))
        return value

    def run(self, scenario: Scenario) -> Result:
        scorer = copy.deepcopy(self)  # it sees the victims, so no attacker may be copied from it
        own, swapped, pairs = [], [], []
        for public, victims in scenario.splits(scenario.images):
            view = scenario.view(requests_of(public), scenario.intercept(victims))
            contents = [victim.content for victim in victims]
            guesses = dict(zip(contents, self.guesses(view, victims, scenario.seed), strict=True))
            # At random, since a fold lists each identity's images together.
            partners = in_pairs([victim.content for victim in scenario.shuffled(victims, "pairs")])
            for content, victim in zip(contents, requests_of(victims), strict=True):
                partner, pair = partners[content]
                own.append(scorer._finite_score(guesses[content], victim))
                swapped.append(scorer._finite_score(guesses[partner], victim))
                pairs.append(pair)
        return Result([beside_partners("score", own, swapped, pairs)], len(own))
