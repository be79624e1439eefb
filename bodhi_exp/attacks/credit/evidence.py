"""Why an attack's failure does not credit a defence, unless the defence is shown to destroy information.

Built-in noise, codecs, pruning and redaction destroy it by construction. Anything else must prove to be a linear
map of each token plus plain noise, and the attack must also fail behind the best linear decoder of that map.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from bodhi_exp.attacks.credit.decoding import Decoded, is_drowned, linear_map
from bodhi_exp.attacks.credit.noise import noise_deviations
from bodhi_exp.attacks.credit.trials import Unproven, run_trials
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.client.link import Link
from bodhi_exp.client.pipeline import Request
from bodhi_exp.client.stages import Place, Stages
from bodhi_exp.core.code import is_ours
from bodhi_exp.core.progress import warn
from bodhi_exp.mechanisms.base import Site
from bodhi_exp.mechanisms.stage import PlainStage
from bodhi_exp.pruning.pruner import prune

_FEWEST_TRIALS, _MOST_TRIALS, _VALUES = 8, 32, 2**20


def thinning_doubt(scenario: Scenario) -> str:
    """Return why no failure credits a client that drops tokens inside its own layers, or "" if it drops none."""
    if not scenario.on_vlm:
        return ""
    pipeline = scenario.vlm_pipeline
    if pipeline.thins_before_cut or (pipeline.thinning and scenario.paradigm.name == "federated"):
        return "the text's positions have read the dropped tokens, and the attack makes little use of that"
    return ""


def _check_attack_saw_all(scenario: Scenario) -> None:
    pipeline, request = scenario.pipeline, Request.of(scenario.images[0])
    view = pipeline.view(request.picture, request.question)
    if pipeline.stages.are_on and len(view.encoded.overview) and prune(pipeline.policy, view).mask.all():
        raise Unproven("the message holds an overview of the image, and the attack makes little use of that")
    if scenario.queries > 1 and not scenario.can_join:
        raise Unproven("the attacker could not join an image's messages, whose form or order differs")


def _check_pruning(scenario: Scenario) -> None:
    policy = scenario.pipeline.policy
    if is_ours(type(policy).__module__):
        return
    for request in map(Request.of, scenario.images):
        selection = policy.select(scenario.pipeline.view(request.picture, request.question))
        if selection.mixing is not None or selection.rows is not None:
            raise Unproven(
                "the pruning policy changes the tokens that it keeps, so it may only scramble them"
            )


def _inputs(scenario: Scenario, link: Link) -> list[tuple[Tensor, Site]]:
    """Return what a random few victims put into a link, with the sites of their real draws."""
    pipeline, inputs = scenario.pipeline, list[tuple[Tensor, Site]]()
    # In a folder's own order, neighbours may be frames of one video, which any defence would seem to drown.
    images = scenario.shuffled(scenario.images, "credit")
    recording = link.register_forward_pre_hook(lambda _, given: inputs.append(given))
    with recording, pipeline.running():
        for image in images[:_MOST_TRIALS]:
            pipeline.send([Request.of(image)])
            if len(inputs) >= _FEWEST_TRIALS and len(inputs) * inputs[0][0].numel() >= _VALUES:
                break
    return [(features, replace(site, sensitive=None)) for features, site in inputs]


def _decoded(scenario: Scenario, link: Link) -> Decoded | None:
    """Return a link behind its best decoder, or None if there is nothing to decode. Or raise `Unproven`."""
    if not link.has_built_in_rounding:
        raise Unproven("the codec's rounding is not the built-in one, so it may only encode the features")
    device, inputs = scenario.pipeline.encoder.device, _inputs(scenario, link)

    def defence(features: Tensor, site: Site) -> Tensor:
        return link.before_rounding(features.to(device), site)

    trials = run_trials(defence, inputs)
    deviations = noise_deviations(trials, device, scenario.queries)
    mixing = None
    if not is_drowned([trial.signal_change for trial in trials], trials, deviations, scenario.queries):
        mixing = linear_map(defence, inputs[0], trials, deviations, scenario.queries)

    features, site = inputs[0]
    other = trials[0].features[1].to(features)
    for stage in link.modules():
        if isinstance(stage, PlainStage) and stage.batch_effect(features, other, site) > deviations.min():
            raise Unproven(
                "the defence takes statistics over a batch, and a client sends one image at a time"
            )
    return None if mixing is None else Decoded.of(defence, mixing, trials, deviations)


def _with_decoded_link(scenario: Scenario, decoded: Decoded, place: Place) -> Scenario:
    """Return the scenario with a decoded link as its only stage. Leaving the others out can only help an attack."""
    pipeline = scenario.pipeline
    regions = pipeline.stages.regions if place == "tokens" else None
    stages = Stages(decoded, noise_at=place, public=pipeline.stages.public, regions=regions)
    client = replace(pipeline.without_stages(), stages=stages)
    return replace(scenario, pipeline=client, control=scenario.undefended)


def _noised_tokens_erased(scenario: Scenario) -> Scenario:
    """A server can tell which tokens have noise. Left in, loud ones would hide the others from an attack."""
    client = scenario.pipeline.without_stages()
    stages = replace(scenario.pipeline.stages, mechanism=torch.zeros_like, denoise=False)
    return replace(scenario, pipeline=replace(client, stages=stages), control=scenario.undefended)


def doubt(scenario: Scenario, still_fails: Callable[[Scenario], bool]) -> str:
    """Return why an attack's failure must not credit the defence, or "" if the evidence is there.

    Args:
        still_fails: Runs the attack on another scenario, and tells whether it fails there as well.
    """
    try:
        with torch.no_grad():
            _check_attack_saw_all(scenario)
            _check_pruning(scenario)
            links = scenario.pipeline.links
            places: dict[Place, Link] = {"tokens": links.tokens, "cut": links.cut}
            decoded = {
                place: _decoded(scenario, link) for place, link in places.items() if not link.is_built_in
            }
        for place, mechanism in decoded.items():
            if mechanism is not None and not still_fails(_with_decoded_link(scenario, mechanism, place)):
                return "undoing the defence's linear map restores what the attack needs"
        if scenario.pipeline.stages.regions and not still_fails(_noised_tokens_erased(scenario)):
            return "the tokens that get no noise hold what the attack needs"
    except Unproven as reason:
        return str(reason)
    # A user's code can raise anything, and a check that did not run is no evidence.
    except Exception as error:
        warn(f"the defence could not be checked, so it earns no credit. {type(error).__name__}: {error}")
        return f"a check of the defence raised {type(error).__name__}"
    return ""
