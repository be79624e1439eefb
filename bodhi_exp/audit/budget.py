"""The budget that the measured noise gives, and what an epsilon means under each declaration."""

import math

from bodhi_exp.audit.verdict import Judgement
from bodhi_exp.mechanisms.noise import Noise


def measured_budget(noise: Noise, judgement: Judgement, releases: int | None) -> dict[str, float]:
    """Return the accountant's epsilon at the weakest noise that was found, where a clip makes that finite.

    Args:
        releases: How many separately clipped parts an image has, if that is known.
    """
    if noise.clip_norm is None or not judgement.weakest > 0:
        return {}
    budget = {"epsilon_hat_per_vector": noise.accounted(judgement.weakest)}
    if releases:
        budget["epsilon_hat_per_image"] = noise.accounted(judgement.weakest, releases)
    return budget


def budget_sentences(noise: Noise, judgement: Judgement, releases: int | None) -> list[str]:
    """Say what the noise does and does not bound. The first sentence is the one to lead with."""
    budget, sentences = measured_budget(noise, judgement, releases), []
    if budget:
        where = "Where it is weakest, the" if judgement.varies else "The"
        unit, parts = ("layer", "layers") if noise.clip_scope == "image" else ("vector", "vectors")
        per_image = ""
        if releases:
            per_image = (
                f", and {budget['epsilon_hat_per_image']:.4g} per image, over its {releases:,} noised {parts}"
            )
        sentences.append(
            f"{where} measured noise gives epsilon {budget['epsilon_hat_per_vector']:.3g} per {unit}{per_image} "
            f"({noise.terms})."
        )
    elif noise.clip_norm is not None and not math.isnan(judgement.ratio):
        sentences.append(
            "No budget follows from the measured scale, as that assumes the declared clip and noise."
        )
    if noise.calibration == "analytic" and noise.scale is None:
        sentences.append(f"The setting is epsilon={noise.epsilon:g}.")
    elif noise.calibration == "ratio" and not math.isnan(judgement.ratio):
        setting = f", for the setting epsilon={noise.epsilon:g}" if noise.scale is None else ""
        sentences.append(
            f"That scale gives an epsilon_hat of {noise.epsilon_at(judgement.ratio):.4g}{setting}. As in the Bodhi "
            "VLM paper, this epsilon only sets the noise's scale, and is no privacy budget."
        )
    return sentences


def budget_limits(noise: Noise, releases: int | None) -> str:
    """Return the report's note on what no budget covers: unclipped vectors, or those without noise."""
    if noise.clip_norm is None:
        return "The budget per image is unbounded: no clipping limits what one vector can reveal."
    advice = "" if releases else " Give every layer as (images, tokens, dim) for the budget per image."
    return f"Vectors that are sent without noise are covered by no budget.{advice}"
