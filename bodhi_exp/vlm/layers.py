"""Loading and running only a range of a decoder's layers."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.loading import load_weights
from bodhi_exp.vlm.sequences import Batch
from bodhi_exp.vlm.thinning import run_decoder


def with_only(vlm: Vlm, layers: Collection[int], device: torch.device, *, front: bool, head: bool) -> Vlm:
    """Return a copy of a model that loads only these decoder layers, as one party of split training does.

    Args:
        front: Keep the vision encoder, its projector and the word embeddings.
        head: Keep the final norm and the output layer.
    """
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    stock: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(vlm.config)]
    tied = any(getattr(c, "tie_word_embeddings", False) for c in (vlm.config, vlm.config.text_config))

    def build(model: Any, config: Any) -> None:
        stock.__init__(model, config)
        decoder = model.get_decoder()
        for index in set(range(len(decoder.layers))) - set(layers):
            decoder.layers[index] = nn.Identity()  # which leaves the others their names
        if not front:
            for name, child in list(model.model.named_children()):
                setattr(model.model, name, child if child is decoder else nn.Identity())
        if not head:
            decoder.norm = nn.Identity()
        if not tied:
            decoder.embed_tokens = decoder.embed_tokens if front else nn.Identity()
            model.lm_head = model.lm_head if head else nn.Identity()
        model._keys_to_ignore_on_load_unexpected = {".*"}

    # transformers looks up a class by its name and module, to rename the weights of older files.
    trimmed = type(stock.__name__, (stock,), {"__init__": build, "__module__": stock.__module__})
    own = vlm.unloaded().to(device)
    own.model = load_weights(trimmed, vlm.name, vlm.dtype, config=own.config).to(device)
    return own


def run_layers(vlm: Vlm, layers: range, batch: Batch) -> Batch:
    """Return a batch after some of the decoder's layers, without the final norm."""
    return run_decoder(vlm.decoder, layers, batch)
