"""The newer families, with their published weights."""

import pytest
import torch

from bodhi_exp.data.sample import Sample
from bodhi_exp.pruning.baselines import KeepAll
from bodhi_exp.pruning.pruner import Pruner
from bodhi_exp.vlm.smolvlm import SmolVlm

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def test_smolvlm2_names_the_cat_from_its_tiles_as_the_stock_model_does(real_weights):
    real_weights(SMOLVLM2)
    vlm, question = SmolVlm(name=SMOLVLM2, tiles=2, max_new_tokens=4), "What animal is this?"
    (cat,) = (photo.load().resize((460, 220)) for photo in Sample().photos() if photo.name == "chelsea.png")
    prompt = Pruner(KeepAll(), vlm)(cat, question).prompt
    assert (prompt.visual.grid, len(prompt.visual.tokens)) == ((8, 16), 3 * 64)
    assert "cat" in vlm.generate([prompt])[0].lower()
    text = f"<|im_start|>User:<image>{question}{vlm.instruction}<end_of_utterance>\nAssistant:"
    inputs = vlm.processor(text=text, images=[cat], size={"longest_edge": 1024}, return_tensors="pt")
    with torch.no_grad():
        expected = vlm.model(**inputs).logits[0, -1]
        found = vlm.logits(vlm.hidden_states(vlm.batch([prompt]))[0, -1])
    assert found.tolist() == pytest.approx(expected.tolist(), abs=1e-3)
