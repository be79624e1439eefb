"""The newer families, with their published weights."""

import pytest

from bodhi_exp.data.sample import Sample
from bodhi_exp.pruning.baselines import KeepAll
from bodhi_exp.pruning.pruner import Pruner
from bodhi_exp.vlm.layout import VISUAL
from bodhi_exp.vlm.smolvlm import SmolVlm

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


@pytest.fixture(scope="module")
def cat():
    return next(photo for photo in Sample().photos() if photo.name == "chelsea.png").load().resize((460, 220))


def test_smolvlm2_names_the_cat_and_lays_its_tiles_out_as_the_stock_processor_does(real_weights, cat):
    real_weights(SMOLVLM2)
    answer = Pruner(KeepAll(), SmolVlm(name=SMOLVLM2, max_new_tokens=4)).answer(cat, "What animal is this?")
    assert "cat" in answer.lower()
    vlm = SmolVlm(name=SMOLVLM2, tiles=2)
    ids = vlm.processor(text="<image>", images=[cat], size={"longest_edge": 1024}).input_ids[0][1:-1]
    assert vlm.layout((8, 16)).ids.tolist() == [
        VISUAL if one == vlm.config.image_token_id else one for one in ids
    ]
