"""The most that any attack can score against a clip and noise."""

import math
from dataclasses import dataclass

import torch
from scipy import special

from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.scores import Score
from bodhi_exp.client.pipeline import Request
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.pruning.baselines import KeepAll


@dataclass(frozen=True)
class Ceiling:
    """An upper bound on every attack's score, from how far apart any two images' noised messages can be.

    Args:
        family: "gaussian" or "laplace".
        distance: The largest distance between two clipped messages, over the noise's scale.
    """

    family: str
    distance: float

    @classmethod
    def of(cls, scenario: Scenario) -> "Ceiling | None":
        """Return a scenario's ceiling, or None if the image decides more than clipped and noised values.

        A pruner's mask, the choice of the tokens to noise, a varying number of them, the text at a cut and
        a recording's repeats are not covered.
        """
        pipeline, stages = scenario.pipeline, scenario.pipeline.stages
        noises = [stages.codec.noise, stages.mechanism]
        noise = next((one for one in noises if type(one) is Noise and one.clip_norm is not None), None)
        covered = isinstance(pipeline.policy, KeepAll) and pipeline.sends_tokens and scenario.recorded is None
        if noise is None or noise.clip_norm is None or not covered or stages.regions is not None:
            return None
        with torch.no_grad():
            # As many as are noised: a later stage that pools them also averages their noise.
            counts = {len(pipeline.visual(Request.of(image)).pruned.cells) for image in scenario.images}
        if len(counts) > 1:
            return None
        parts = 1 if noise.clip_scope == "image" else counts.pop()
        parts *= scenario.queries
        return cls(noise.family, 2 * noise.clip_norm * parts ** (1 / noise.law.power) / noise.noise_scale)

    @property
    def name(self) -> str:
        """The usual symbol for `distance`: "mu" for Gaussian noise, and "epsilon" for Laplace noise."""
        return "mu" if self.family == "gaussian" else "epsilon"

    def on_success(self, chance: float) -> float:
        """Return the most often that any attack picks the right one, where a guess would `chance` of the time."""
        if self.family == "gaussian":
            return float(special.ndtr(special.ndtri(chance) + self.distance))
        return float(special.expit(special.logit(chance) + self.distance))

    def on(self, score: Score) -> float | None:
        """Return the highest expected value of a hit rate or an AUC, and None for any other score."""
        if score.name in ("top1", "top1_region", "recovered"):
            return self.on_success(score.baseline)
        if score.name == "auc" and self.family == "gaussian":
            return float(special.ndtr(self.distance / math.sqrt(2)))
        return self.on_success(0.5) if score.name == "auc" else None
