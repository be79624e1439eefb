"""Gradients that float16 would round to zero still reach the attacks, as they do in float32."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from bodhi_exp.attacks.finetuning import matching
from bodhi_exp.client.pipeline import Request
from bodhi_exp.training.client import Client
from bodhi_exp.training.in_process import run_in_process
from bodhi_exp.training.paradigms import Centralized, Split
from bodhi_exp.training.server import Server
from tests.training.small import small_run

FAINT = 1e-5  # of the head's weights, and so of every gradient, as in a model that is sure of its answers


def across_a_cut(vlm):
    """The client's gradient in training, which FORA's victim and FSHA's pilot and victim all go through."""
    run = small_run(vlm, None, Split(clients=1))
    client, server = Client(run.plan, 1, run.shards[0], vlm.device), Server(run.plan, vlm.device)
    server.learner.vlm.model.lm_head.weight.mul_(FAINT)
    run_in_process(
        {0: lambda end: server.accumulate(end, 1, ""), 1: lambda end: client.accumulate(end, 0, 0)}
    )
    return torch.cat([parameter.grad.flatten() for parameter in client.learner.trained.values()])


def in_gradient_matching(vlm):
    """The direction in which iDLG moves its guess, which takes a second derivative."""
    run = small_run(vlm, None, Centralized())
    client = Client(run.plan, 1, [], vlm.device)
    client.learner.vlm.model.lm_head.weight.mul_(FAINT)
    true, guess = (client.pipeline.visual(Request.of(q)).pruned.prompt for q in run.shards[0][:4:2])
    model, tokens = (
        partial(matching.gradient_of, client.learner, true),
        guess.visual.tokens.float().requires_grad_(),
    )
    names = [name for name in client.learner.trained if "_B" in name]
    distance = matching.distance(model(tokens, "yes", names), model(true.visual.tokens, "yes", names))
    return matching.scaled_gradient(distance, [tokens], half=vlm.dtype == "float16", create_graph=False)[
        0
    ].flatten()


@pytest.mark.parametrize(
    ("gradient", "scale", "none"),
    [
        (across_a_cut, "bodhi_exp.training.learner._HALF_PRECISION_SCALE", 1.0),
        (in_gradient_matching, "bodhi_exp.attacks.finetuning.matching._LOSS_SCALES", ()),
    ],
)
def test_only_loss_scaling_keeps_a_faint_gradient(vlm, monkeypatch, gradient, scale, none):
    expected, half = gradient(vlm), replace(vlm, dtype="float16")
    assert torch.cosine_similarity(gradient(half), expected, 0, 1e-30) > 0.99
    monkeypatch.setattr(scale, none)
    assert not torch.cosine_similarity(gradient(half), expected, 0, 1e-30) > 0.9
