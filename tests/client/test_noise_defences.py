"""Noise on the sensitive tokens, the denoiser and the bottleneck."""

from dataclasses import replace

import pytest
import torch
from scipy import stats

from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.ceiling import Ceiling
from bodhi_exp.client.bottleneck import Bottleneck
from bodhi_exp.client.denoiser import Denoiser
from bodhi_exp.client.pipeline import Request
from bodhi_exp.client.stages import Stages
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.errors import InputError
from bodhi_exp.mechanisms.base import Site
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.pruning.baselines import KeepAll, Random
from bodhi_exp.pruning.peers import VisionZip
from bodhi_exp.redaction.annotations import Annotations
from tests.training.small import questions

pytestmark = pytest.mark.usefixtures("without_gradients")
GAUSSIAN = Noise(family="gaussian", scale=2.0)


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("policy", [KeepAll(), Random()])
def test_only_the_tokens_under_a_region_are_noised(vlm, policy):
    pipeline = VlmPipeline(vlm, policy, Stages(GAUSSIAN, regions=Annotations(margin=0)))
    for question in questions(2):
        visual, mask = pipeline.visual(Request.of(question)), question.photo.mask(["person"])
        touched = torch.from_numpy(mask.reshape(8, 8, 8, 8).any(axis=(1, 3))).flatten()[visual.pruned.mask]
        added = visual.message.parts["values"] - visual.pruned.prompt.visual.tokens
        assert added.any(dim=1).equal(touched)
    assert stats.kstest(added[touched].flatten() / 2, "norm").pvalue > 0.01


def test_selective_noise_gets_no_ceiling_and_refuses_merged_tokens(vlm):
    stages = Stages(replace(GAUSSIAN, clip_norm=1.0))
    selective = VlmPipeline(vlm, stages=replace(stages, regions=Annotations()))
    assert Ceiling.of(Scenario(VlmPipeline(vlm, stages=stages), questions(4)))
    assert Ceiling.of(Scenario(selective, questions(4))) is None
    coded = replace(selective.stages, codec=Bottleneck(width=4, steps=1))
    assert Ceiling.of(Scenario(replace(selective, stages=coded), questions(4))) is None
    with pytest.raises(InputError, match="merges tokens"):
        replace(selective, policy=VisionZip()).visual(Request.of(questions(1)[0]))


def correlated(count):
    """Return rows of a known Gaussian, and its covariance."""
    generator = torch.Generator().manual_seed(0)
    mixing = torch.randn(16, 16, generator=generator) * torch.logspace(0, -1.5, 16)[:, None]
    return 3 + torch.randn(count, 16, generator=generator) @ mixing, mixing.T @ mixing


def test_the_denoiser_is_the_gaussian_posterior_mean():
    rows, covariance = correlated(20_000)
    noised = GAUSSIAN.apply(rows[:200], Site(0, "a"))
    expected = 3 + (noised - 3) @ torch.linalg.solve(covariance + 4 * torch.eye(16), covariance)
    found = Denoiser(rows.split(100), GAUSSIAN, selective=False)(noised)
    assert (found - expected).std() < 0.03 * expected.std()


def test_a_selective_denoiser_leaves_clean_tokens_alone():
    rows = correlated(4000)[0]
    noised = GAUSSIAN.apply(rows[:100], Site(0, "a"))
    found = Denoiser(rows.split(100), GAUSSIAN, selective=True)(torch.cat([noised, rows[:100]]))
    assert found[100:].equal(rows[:100]) and (found[:100] - rows[:100]).std() < 0.6 * 2


def test_a_denoising_server_gets_the_same_message_and_better_tokens(vlm):
    request, errors, messages = Request.of(questions(1)[0]), [], []
    for denoise in (False, True):
        visual = (pipeline := VlmPipeline(vlm, stages=Stages(GAUSSIAN, denoise=denoise))).visual(request)
        errors.append((pipeline.prompt(visual).visual.tokens - visual.passage.clean).norm())
        messages.append(visual.message.parts["values"])
    assert messages[0].equal(messages[1]) and errors[1] < 0.5 * errors[0]


@pytest.mark.parametrize(("scope", "mu"), [("image", 4), ("vector", 4 * 64**0.5)])
def test_the_bottlenecks_messages_are_as_close_as_its_ceiling_says(vlm, scope, mu):
    codec = Bottleneck(width=4, mu=4, clip_scope=scope, steps=5)
    pipeline = VlmPipeline(vlm, stages=Stages(codec=codec))
    assert Ceiling.of(Scenario(pipeline, questions(4))) == Ceiling("gaussian", mu)
    tokens = pipeline.visual(Request.of(questions(1)[0])).pruned.prompt.visual.tokens
    # The same draw for two opposite and huge inputs leaves the distance between their codes.
    codes = [pipeline.links.tokens(sign * 1e6 * tokens, Site(0, "a")).values for sign in (1, -1)]
    noise = (pipeline.links.tokens(1e6 * tokens, Site(0, "b")).values - codes[0]) / 2**0.5
    assert noise.std() == pytest.approx(0.5, rel=0.15)
    assert (codes[0] - codes[1]).norm() / 0.5 == pytest.approx(mu, rel=1e-3)


def test_a_bottleneck_learns_to_give_the_tokens_back(vlm):
    def error(codec):
        pipeline = VlmPipeline(vlm, stages=Stages(codec=codec))
        visual = pipeline.visual(Request(pipeline.stages.public.pictures()[0], "What?", "a"))
        assert visual.message.nbytes == 64 * 16 * 4
        return (pipeline.prompt(visual).visual.tokens - visual.pruned.prompt.visual.tokens).norm()

    assert error(Bottleneck(mu=None, steps=100)) < 0.6 * error(Bottleneck(mu=None, steps=1))


def test_pooling_after_the_bottleneck_does_not_lower_its_ceiling(vlm):
    codec = Bottleneck(width=4, mu=4, clip_scope="vector", steps=1)
    pooled = Stages(lambda tokens: tokens.mean(dim=1, keepdim=True), codec)
    assert Ceiling.of(Scenario(VlmPipeline(vlm, stages=pooled), questions(4))) == Ceiling("gaussian", 32)


def test_a_denoiser_is_refused_where_the_client_would_have_to_run_it(vlm):
    with pytest.raises(InputError, match="noise_at=cut"):
        VlmPipeline(vlm, stages=Stages(GAUSSIAN, denoise=True), cut=1).check()
