import pytest
import torch

from bodhi_exp.backbones.extractor import Extractor
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.layers import Features, Layer
from bodhi_exp.data.photos import Photo
from bodhi_exp.pruning.head_scores import TrainedHead
from bodhi_exp.sensitivity.base import Subject
from tests.pruning.small_run import picture


def test_the_head_scores_any_backbones_grids(checkpoint, tmp_path):
    picture(51).save(tmp_path / "a.png")
    layers = [Layer("fine", (4, 6), torch.zeros(24, 1)), Layer("coarse", (2, 2), torch.zeros(4, 1))]
    subject = Subject(Photo("a", tmp_path / "a.png"), Features(layers), Extractor(None, Cache(tmp_path)))
    fine, coarse = TrainedHead(checkpoint=checkpoint).score(subject, ["Person"])
    assert (len(fine), coarse.argmax()) == (24, 0)
    with pytest.raises(InputError, match=r"trained for concepts=\[person\]"):
        TrainedHead(checkpoint=checkpoint).score(subject, ["car"])
