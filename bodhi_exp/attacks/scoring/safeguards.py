"""Signs that a defence has only encoded the features, in a way that an attack missed."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from bodhi_exp.attacks.base import Attack
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.messages.repeats import agreement, changes_form, covariance
from bodhi_exp.attacks.messages.restoration import WHOLLY, Restorer
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.client.pipeline import Request
from bodhi_exp.core.linear import moments
from bodhi_exp.mechanisms.base import Site
from bodhi_exp.mechanisms.stage import PlainStage
from bodhi_exp.pruning.pruner import prune

_IMAGES = 32
_MOST_UNEXPLAINED = 0.5


def is_only_encoded(
    restorer: Restorer, first: Sequence[Received], second: Sequence[Received], bare: Sequence[Received]
) -> bool:
    """Tell whether the image decides much of its message in a way that the attacker has not learned.

    Args:
        first, second: Two draws of the same images' messages.
        bare: Their messages without the stages.
    """
    draws = [list(map(restorer.sorted_like, side, bare)) for side in (first, second)]
    spread = moments(torch.cat([one.values for one in draws[0]]).double())[1]

    if changes_form(*draws):
        return True

    def left_by(forward: Callable[[Received, Received], Tensor]) -> float:
        pairs = (zip(side[: restorer.judged], bare, strict=False) for side in draws)
        return covariance(*([(one.values - forward(one, b)) / spread for one, b in side] for side in pairs))

    # A row that stands for many cells is predicted from their mean, so whatever else it holds may be their detail.
    merged = any(len(one.values) < len(b.values) for one, b in zip(first, bare, strict=True))
    most = (1 - WHOLLY if merged else _MOST_UNEXPLAINED) * left_by(lambda one, _: torch.zeros(()))
    return agreement(*draws) > 0 and all(left_by(forward) > most for forward in restorer.forward_maps())


def _needs_a_batch(scenario: Scenario) -> bool:
    pipeline = scenario.pipeline
    if pipeline.cut or pipeline.stages.has_codec:
        return False
    first, second = (pipeline.view(Request.of(q).picture, q.text).encoded for q in scenario.images[:2])
    site = Site(pipeline.seed, "batch", grid=first.grid, rank=first.rank)
    tokens = [image.tokens.to(pipeline.encoder.device) for image in (first, second)]
    return any(
        s.needs_a_batch(*tokens, site=site) for s in pipeline.links.modules() if isinstance(s, PlainStage)
    )


def thinning_doubt(scenario: Scenario) -> str:
    """Return why no failure credits a client that drops tokens inside its own layers, or "" if it drops none."""
    pipeline = scenario.pipeline
    inside = pipeline.thins_before_cut or (pipeline.thinning and scenario.paradigm.name == "federated")
    return (
        "the text's positions have read the dropped tokens, and the attack makes little use of that"
        if inside
        else ""
    )


def _overview_doubt(scenario: Scenario) -> str:
    """Return why no failure credits stages on an image's overview, or "" if none is sent."""
    pipeline, request = scenario.pipeline, Request.of(scenario.images[0])
    view = pipeline.view(request.picture, request.question)
    is_sent = len(view.encoded.overview) and prune(pipeline.policy, view).mask.all()
    return (
        "the message holds an overview of the image, and the attack makes little use of that"
        if is_sent
        else ""
    )


def doubt(attack: Attack, scenario: Scenario) -> str:
    """Return why this attack's failure must not credit the stages, or "" if no reason is found."""
    if reason := _overview_doubt(scenario):
        return reason
    if _needs_a_batch(scenario):
        return "the defence takes statistics over a batch, and a client sends one image at a time"
    if scenario.queries > 1 and not scenario.can_join:
        return "the attacker could not join an image's messages, whose form or order differs"
    if (score := attack.after_restoring(scenario)) and score.works:
        return "a map learned on public images restores what the undefended attack needs"
    restorer, images = scenario.restorer(scenario.images), scenario.images[:_IMAGES]
    assert restorer
    again = [replace(one, noise_key=f"{one.noise_key} again") for one in map(Request.of, images)]
    if is_only_encoded(
        restorer, scenario.query(images), scenario.query(again), scenario.without_stages.query(images)
    ):
        return "the image decides its message in a way that the attacker could not learn, so it may only be encoded"
    return ""
