"""Which attacks `measure_leakage` runs: built-in ones by name, and any others as objects."""

import re
from collections.abc import Sequence

from bodhi_exp.attacks.attribute import Attribute
from bodhi_exp.attacks.base import Attack, FeatureAttack
from bodhi_exp.attacks.effort import Effort
from bodhi_exp.attacks.gallery.identities import IdentityGallery
from bodhi_exp.attacks.goals.gallery import GalleryAttack
from bodhi_exp.attacks.goals.label import Labelling
from bodhi_exp.attacks.identity import Identity
from bodhi_exp.attacks.inversion import Inversion
from bodhi_exp.attacks.legibility import Legibility
from bodhi_exp.attacks.probing.labels import given_attributes
from bodhi_exp.attacks.reidentify import Reidentify
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.backbones.stored import StoredFeatures
from bodhi_exp.core.errors import InputError, one_of, require


def _missing_input(attack: Attack, scenario: Scenario) -> str:
    """Say what an attack needs and was not given, as the end of a sentence, or return ""."""
    if isinstance(attack, GalleryAttack | Legibility) and isinstance(
        scenario.pipeline.encoder, StoredFeatures
    ):
        return "runs the encoder on other pictures: give the encoder itself"
    if isinstance(attack, Labelling) and "label" not in given_attributes(scenario):
        return "needs the attribute to infer: give labels"
    if isinstance(attack, Identity) and len(IdentityGallery.of(scenario).photos) < 2:
        return "needs two identities or more, each in two images: give identities"
    if isinstance(attack, FeatureAttack) and attack.layer is not None:
        return "names a layer, and this encoder has only its output: leave layer out"
    return ""


def _name(attack: Attack) -> str:
    return re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", type(attack).__name__).lower()


def built_in_attacks(size: int, effort: Effort) -> dict[str, Attack]:
    """Return the attacks that serve any encoder, by name. The arguments are `select_attacks`'s."""
    inversion, legibility = Inversion(side=max(size, 8), effort=effort), Legibility(effort=effort)
    offered = Reidentify(), inversion, legibility, Attribute(attribute="label"), Identity()
    return {_name(attack): attack for attack in offered}


def select_attacks(
    given: str | Attack | Sequence[str | Attack] | None, scenario: Scenario, size: int, effort: Effort
) -> dict[str, Attack]:
    """Return the attacks by name, checked against the scenario. None stands for all built-in ones that apply.

    Args:
        size: The longer side of the encoder's input, at which "inversion" is scored.
        effort: That of the attacks that are given by name.
    """
    built_in = built_in_attacks(size, effort)
    if given is None:
        given = [attack for attack in built_in.values() if not _missing_input(attack, scenario)]
    chosen: dict[str, Attack] = {}
    for attack in [given] if isinstance(given, str | Attack | type) else given:
        if isinstance(attack, str):
            require(one_of("attacks", attack, built_in))
            attack = built_in[attack]
        if not isinstance(attack, Attack):
            advice = (
                "give a name, or an instance of a subclass of one of bodhi_exp.attacks.goals, as in Mine()"
            )
            raise InputError(f"attacks holds {attack!r}, which is no attack: {advice}.")
        name, missing = _name(attack), _missing_input(attack, scenario)
        require(
            (not missing, f"The attack {name} {missing}."),
            (chosen.get(name, attack) is attack, f"Two attacks are named {name}: make one a subclass."),
        )
        attack.check(scenario)
        chosen[name] = attack
    require((chosen, "attacks is empty: name at least one."))
    return chosen
