"""An image that is sent several times."""

from dataclasses import dataclass, replace

import pytest
import torch

from benchmarks import defences
from bodhi_exp.attacks.credit.evidence import doubt
from bodhi_exp.attacks.scoring.ceiling import Ceiling
from bodhi_exp.core.streams import stream
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.pruning.base import Selection
from bodhi_exp.pruning.baselines import Random
from tests.attacks.test_controls import DATA, staged

FEW = DATA[:12]


def values(scenario):
    return torch.stack([one.values for one in scenario.intercept(FEW)])


@pytest.mark.parametrize("queries", [1, 4, 16])
def test_fresh_noise_averages_out_and_the_ceiling_rises_with_it(vlm, queries):
    scenario = replace(
        staged(vlm, None, mechanism=Noise(family="gaussian", scale=2.0), data=FEW), queries=queries
    )
    assert (values(scenario) - values(scenario.undefended)).std() == pytest.approx(2 / queries**0.5, rel=0.03)
    assert scenario.mean_bytes == 64 * 32 * 4
    for family, expected in (("gaussian", (64 * queries) ** 0.5), ("laplace", 64 * queries)):
        clipped = staged(vlm, None, mechanism=Noise(family=family, scale=2.0, clip_norm=1.0), data=FEW)
        assert Ceiling.of(replace(clipped, queries=queries)).distance == pytest.approx(expected)


@dataclass(frozen=True, kw_only=True)
class ByQuestion(Random):
    def select(self, view):
        return Selection(torch.from_numpy(stream(0, view.question).permutation(64)[:32]).sort().values)


@pytest.mark.parametrize("placed", [True, False])
def test_masks_that_follow_the_question_add_up(vlm, placed):
    once = staged(vlm, None, policy=ByQuestion(keep_positions=placed), data=FEW)
    often = replace(once, queries=16)
    torch.testing.assert_close(values(often), values(once.undefended))
    assert (often.intercept(FEW)[0].cells is not None) == placed
    assert (once.kept(FEW[0])[0].sum(), often.kept(FEW[0])[0].sum()) == (32, 64)
    assert len(values(replace(staged(vlm, None, policy=Random(ratio=0.5), data=FEW), queries=4))[0]) == 32


@pytest.mark.parametrize(
    "defence", [defences.fresh_signs, defences.token_shuffle, defences.fresh_channel_shuffle]
)
def test_more_messages_never_wash_out_what_one_gives_away(vlm, defence):
    once = staged(vlm, None, mechanism=defence, data=FEW)
    assert torch.equal(values(often := replace(once, queries=8)), values(once))
    assert "could not join" in doubt(often, lambda _: True)


@pytest.mark.parametrize(
    "defence",
    [lambda x: x.flip(1), lambda x: x[:, ::3], defences.mixed_cells],
    ids=["reversed", "thinned", "mixed"],
)
def test_rows_of_different_tokens_are_never_averaged(vlm, defence):
    once = staged(vlm, None, mechanism=defence, policy=ByQuestion(), data=FEW)
    assert torch.equal(values(often := replace(once, queries=4)), values(once)) and not often.can_join


def test_noisy_rows_are_joined_across_masks(vlm):
    noisy = staged(vlm, None, mechanism=Noise(family="gaussian", scale=0.1), policy=ByQuestion(), data=FEW)
    assert values(replace(noisy, queries=16)).shape == (12, 64, 32)
