"""Why a setting may be without effect, and which settings of the noise and of a client are."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from bodhi_exp.client.spec import ClientSpec
from bodhi_exp.core.code import is_ours
from bodhi_exp.core.identity import name_of
from bodhi_exp.data.photos import Photo
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.pruning.baselines import KeepAll
from bodhi_exp.pruning.dtp import Trained

OF_QUESTIONS = ("vlm.instruction", "vlm.max_new_tokens", "vlm.max_question_tokens")


@dataclass(frozen=True)
class Unused:
    """Why a setting has no effect on a run. `text` is a clause, such as "nothing is redacted".

    Args:
        misleads: To run would pass off the result as that of the setting, so the command is refused.
        misleads_if_swept: The same, if a sweep varies it.
        of_control: It misleads only because the user may not know that there is no mechanism.
    """

    text: str
    misleads: bool = False
    misleads_if_swept: bool = False
    of_control: bool = False


def because(reason: str, *names: str, when: object = True) -> dict[str, Unused]:
    """Return one harmless reason for several settings, if a condition holds."""
    return dict.fromkeys(names if when else (), Unused(reason))


def of_noise(name: str, noise: Any, *, explained: bool = False) -> dict[str, Unused]:
    """Return the settings of the built-in noise `name` that have no effect on it.

    If it is `explained`, a setting also counts as used if it changes what the report says of the budget.
    """
    if not isinstance(noise, Noise) or not is_ours(type(noise).__module__):
        return {}
    outright, analytic = noise.scale is not None, noise.calibration == "analytic"
    by_budget = analytic and not outright
    budgeted = noise.clip_norm is not None if explained else by_budget
    needs = "it needs clip_norm" if explained else "it needs calibration=analytic, and no scale"
    unused = because(needs, "delta", "adjacency", when=not budgeted)
    unused |= because("it needs clip_norm", "clip_scope", when=noise.clip_norm is None)
    unused |= because("Laplace noise has no delta", "delta", when=noise.family == "laplace" and not analytic)
    unused |= because("calibration=analytic takes its place", "c", when=analytic)
    unused |= because("scale takes its place", "c", "calibration", when=outright and not explained)
    if outright:
        agrees = abs(noise.epsilon_at(1) / noise.epsilon - 1) < 1e-3
        reason = f"scale={noise.noise_scale:g} takes its place. Leave one out, or set scale=null"
        unused["epsilon"] = Unused(reason, misleads=not agrees)
    return {f"{name}.{field}": why for field, why in unused.items()}


def of_client(client: ClientSpec, *, fits_more: bool = False) -> dict[str, Unused]:
    """Return the settings that a client does not use.

    Args:
        fits_more: Whether the task itself reads the public images.
    """
    stages, mechanism = client.stages(), client.mechanism
    needs_public = stages.may_use_public or fits_more
    unused = because("no codec or stage takes statistics", "public_images", when=not needs_public)
    unused |= because("there is no mechanism", "noise_at", "mechanism.family", when=not stages.has_mechanism)
    keeps_all = type(client.pruning) is KeepAll
    unused |= because(
        "no token is dropped", "pruning.min_tokens", "pruning.stage", "pruning.keep_positions", when=keeps_all
    )
    has_no_bonus = isinstance(client.pruning, Trained) and not client.pruning.diversity
    unused |= because("pruning.diversity is 0", "pruning.bonus", when=has_no_bonus)
    if not stages.has_mechanism:
        why = Unused("no noise is added: add mechanism=gaussian or mechanism=laplace", True, True, True)
    else:
        why = Unused(f"the mechanism, {name_of(mechanism)}, does not refer to it", misleads_if_swept=True)
    if not isinstance(mechanism, Noise):
        unused |= {field.name: why for field in fields(Noise)}
    return unused | of_noise("mechanism", mechanism)


def of_concepts(photos: Sequence[Photo]) -> dict[str, Unused]:
    """Return `concepts` as unused if no photograph is annotated. A detector that refers to them still uses them."""
    return because("the images have no annotations", "concepts", when=not any(p.annotation for p in photos))
