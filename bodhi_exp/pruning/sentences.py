"""A sentence encoder of the BERT family, which can embed a trained pruner's questions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bodhi_exp.backbones.towers import load_strictly, read_config
from bodhi_exp.core.devices import choose_device
from bodhi_exp.core.hub import loading, locate


@dataclass(frozen=True, kw_only=True)
class SentenceEncoder:
    """Embeds a text as the mean of its last hidden states, as sentence-transformers does."""

    name: str
    device: str = "auto"

    dtype = "float32"

    @cached_property
    def _parts(self) -> tuple[Any, Any]:
        from transformers import AutoTokenizer, BertModel

        folder = locate(self.name)
        with loading(self.name):
            config = read_config(folder, self.name, ("bert",))
            model = load_strictly(BertModel, folder, config=config, add_pooling_layer=False)
            return AutoTokenizer.from_pretrained(folder), model.to(choose_device(self.device))

    @torch.no_grad()
    def embed_text(self, prompts: Sequence[str]) -> Tensor:
        """Return one vector for each text, shape (texts, width)."""
        tokenizer, model = self._parts
        longest = model.config.max_position_embeddings
        tokens = tokenizer(
            list(prompts), padding=True, truncation=True, max_length=longest, return_tensors="pt"
        ).to(model.device)
        real = tokens["attention_mask"][..., None]
        pooled: Tensor = (model(**tokens).last_hidden_state * real).sum(dim=1) / real.sum(dim=1)
        return pooled.cpu()
