"""A BERT sentence encoder can read DTP's questions."""

import torch
import transformers as hf

from bodhi_exp.core.cache import Cache
from bodhi_exp.pruning.sentences import SentenceEncoder
from bodhi_exp.pruning.side_encoders import SideEncoders
from tests.vlm.tiny import SIZES, tokenizer


def test_a_question_is_the_mean_of_its_own_tokens(tmp_path):
    model, words = hf.BertModel(hf.BertConfig(**SIZES, vocab_size=263)).eval(), tokenizer()
    for part in (model, words):
        part.save_pretrained(tmp_path)
    expected = model(**words("Why?", return_tensors="pt")).last_hidden_state[0].mean(dim=0)
    found = SideEncoders(str(tmp_path), "unused", "cpu").question(Cache(), "Why?")
    padded = SentenceEncoder(name=str(tmp_path), device="cpu").embed_text(["Why?", "A longer question?"])[0]
    torch.testing.assert_close(torch.stack([found, padded]), expected.expand(2, -1))
