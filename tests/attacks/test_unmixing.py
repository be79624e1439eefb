"""iDLG's recovery of tokens from the span of LoRA's gradients, against the true tokens."""

from dataclasses import dataclass, replace

import pytest
import torch
from scipy.optimize import linear_sum_assignment
from torch.nn import functional

from bodhi_exp.attacks.finetuning.matching import gradient_of
from bodhi_exp.attacks.finetuning.unmixing import unmix_tokens
from bodhi_exp.attacks.idlg import Idlg
from bodhi_exp.client.stages import Stages
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.training.adapters import Lora
from bodhi_exp.training.paradigms import Federated
from bodhi_exp.vlm.sequences import Prompt, VisualPrefix
from tests.attacks.test_controls import DATA, staged
from tests.vlm.tiny import tiny_vlm

WIDTH = 96


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    return staged(tiny_vlm(tmp_path_factory, "wide"), None, Federated(), data=DATA[:12])


def unmixed(scenario, earlier_steps=2, draws=1, steps=150):
    """Return six random tokens, which say nothing of their places, and what their gradient gives away."""
    generator = torch.Generator().manual_seed(0)
    learner = Idlg(earlier_steps=earlier_steps)._learner(scenario, DATA[:2])
    usual, *true = torch.randn(1 + draws, 6, WIDTH, generator=generator)

    def prompt(tokens):
        return Prompt(VisualPrefix.of(tokens), "Why?")

    gradients = [gradient_of(learner, prompt(one), one, "no", list(learner.trained)) for one in true]
    observed = {name: sum(one[name] for one in gradients) for name in gradients[0]}

    def batch_of(tokens):
        return learner.vlm.batch([prompt(tokens)], ["No"])

    return true[0], unmix_tokens(learner.vlm, observed, batch_of, usual, torch.eye(WIDTH), steps)


def test_the_tokens_are_found_in_some_order(scenario):
    true, found = unmixed(scenario)
    cosines = functional.normalize(true) @ functional.normalize(found).T
    assert cosines[linear_sum_assignment(cosines, maximize=True)].mean() > 0.9


def test_it_declines_where_the_gradient_does_not_show_the_span(scenario):
    assert unmixed(scenario, earlier_steps=0)[1] is None  # B is 0
    assert unmixed(replace(scenario, paradigm=Federated(exact=True)))[1] is None  # A is frozen
    assert unmixed(replace(scenario, lora=Lora(rank=2)))[1] is None  # as many rows as tokens
    assert unmixed(scenario, draws=2)[1] is None  # more tokens than the server expects


def test_idlg_unmixes_where_it_can_and_says_so(scenario):
    attack = Idlg(side=16, images=2, steps=1, unmixing_steps=2, candidates=1)
    assert attack.run(scenario).figures["images_unmixed"] == 2
    assert replace(attack, earlier_steps=0).run(scenario).figures["images_unmixed"] == 0


@dataclass(frozen=True)
class Flattening:
    """Keeps two directions, so that the tokens' span is smaller than their number."""

    def apply(self, values, site):
        return values * (torch.arange(WIDTH) < 2)


def behind(scenario, mechanism, **changes):
    return replace(scenario, pipeline=replace(scenario.pipeline, stages=Stages(mechanism)), **changes)


def test_a_defence_that_only_hampers_the_unmixing_earns_nothing(scenario):
    attack = Idlg(side=16, images=2, steps=1, unmixing_steps=2, candidates=1)
    repeated = attack.run(behind(scenario, Noise(family="gaussian", scale=100.0), queries=2))
    assert repeated.figures["images_unmixed"] == 2 and "only one" in repeated.doubt
    flat = attack.run(behind(scenario, Flattening()))
    assert flat.figures["images_unmixed"] == 0 and "stopped the unmixing" in flat.doubt


def test_fitted_tokens_do_not_resemble_the_true_ones_behind_overwhelming_noise(scenario):
    attack = Idlg(side=16, images=6, unmixing_steps=2, candidates=1)
    result = attack.run(behind(scenario, Noise(family="gaussian", scale=100.0)))
    assert abs(result.metrics()["token_cosine"]) < 0.1 and not result.doubt
