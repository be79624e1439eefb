"""Attacks on more images than memory should hold."""

import pytest
import torch

from bodhi_exp.attacks.messages import sender
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.reidentify import Reidentify
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.training.paradigms import Centralized, Split
from tests.attacks.test_controls import DATA, PureNoise, staged


@pytest.mark.parametrize("paradigm", [Centralized(), Split()])
def test_messages_come_back_from_disk_as_they_were(vlm, tmp_path, monkeypatch, paradigm):
    def messages():
        scenario = staged(vlm, tmp_path, paradigm, Noise(family="gaussian", scale=0.1), data=DATA[:6])
        return [vars(one) for one in scenario.overheard(scenario.images)], scenario

    expected, _ = messages()
    monkeypatch.setattr(sender, "MEMORY_BYTES", 20_000)
    found, scenario = messages()
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    # A message that stays in memory is the same object every time.
    readers = [own for _, own in scenario._sender._sent.values()]
    assert sum(read().values.nbytes for read in readers if read() is read()) <= 20_000


def test_a_fixed_gallery_scores_every_image_once_against_its_own_chance(vlm, tmp_path):
    attack = Reidentify(gallery=16, regions=False)
    plain, noise = (attack.run(staged(vlm, tmp_path, mechanism=m)) for m in (None, PureNoise()))
    assert (plain.images, plain.figures["gallery"], plain.main.baseline) == (60, 16, 1 / 16)
    assert plain.main.estimate.value > 0.8
    assert noise.main.estimate.low < 1 / 16 < noise.main.estimate.high


def test_folding_a_fine_grid_keeps_its_mask_and_its_size():
    cells = torch.tensor([0, 1, 35, 36, 34])
    folded = Received(torch.rand(5, 3), cells, (2, 35)).folded()
    assert (folded.grid, folded.own_grid) == ((1, 18), (2, 35))
    assert folded.kept.tolist() == [1, *[0] * 16, 0.5]
