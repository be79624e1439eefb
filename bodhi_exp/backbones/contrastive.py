"""SigLIP and CLIP: vision towers whose patches can be compared with text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bodhi_exp.backbones.towers import HALVES, Tower, load_part, load_strictly, read_config
from bodhi_exp.core.errors import require
from bodhi_exp.core.hub import loading, locate, weights_digest


@lru_cache(maxsize=4)
def _tokenizer(name: str, _fingerprint: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(locate(name))


def load_tokenizer(name: str) -> Any:
    """Return the tokenizer of a Hub model or a folder, or raise if its files are missing."""
    with loading(name):
        tokenizer = _tokenizer(name, weights_digest(name))
    # Without its files a tokenizer still loads, and reads every prompt as the same unknown tokens.
    has_words = len(tokenizer) > len(tokenizer.all_special_tokens) + 1
    require((has_words, f"{name} has no tokenizer files: save the tokenizer beside the model."))
    return tokenizer


def _tokens(name: str, prompts: Sequence[str], length: int, padding: str) -> Any:
    tokenizer = load_tokenizer(name)
    with loading(name):
        return tokenizer(
            list(prompts), padding=padding, truncation=True, max_length=length, return_tensors="pt"
        )


@dataclass(frozen=True, kw_only=True)
class Siglip(Tower):
    """SigLIP's vision tower, with the text tower by which patches are scored for concepts."""

    name: str = "google/siglip-base-patch16-224"
    kinds = ("siglip",)
    default_normalisation = HALVES, HALVES

    def fingerprint(self) -> str:
        """Return a digest of all the weights, since the text tower's decide the scores too."""
        return weights_digest(self.name)

    @cached_property
    def _text_tower(self) -> Any:
        from transformers import SiglipTextModel

        folder = locate(self.name)
        with loading(self.name):
            config = read_config(folder, self.name, self.kinds).text_config
            return self.placed(load_part(SiglipTextModel, config, folder, "text_model"))

    @torch.no_grad()
    def embed_text(self, prompts: Sequence[str]) -> Tensor:
        """Return one vector per prompt in the joint image-text space, shape (prompts, width)."""
        tower = self._text_tower
        # SigLIP was trained on text padded to full length, with no attention mask.
        tokens = _tokens(self.name, prompts, tower.config.max_position_embeddings, "max_length")
        pooled: Tensor = tower(input_ids=tokens["input_ids"].to(tower.device)).pooler_output
        return pooled.float().cpu()

    @cached_property
    def _value_path(self) -> tuple[Tensor, Tensor]:
        """Attention over a single patch returns its value, so the two projections fold into one."""
        attention = self.network.module.head.attention
        weight, bias = attention.in_proj_weight.chunk(3)[2], attention.in_proj_bias.chunk(3)[2]
        return attention.out_proj.weight @ weight, attention.out_proj(bias)

    @torch.no_grad()
    def embed_patches(self, values: Tensor) -> Tensor:
        """Map patches, shape (..., dim), to the text space, each alone through the pooling attention.

        The head's MLP is left out: it costs as much as the whole tower, and localises no better.
        """
        tower = self.network.module
        pooled = functional.linear(
            tower.post_layernorm(values.to(tower.device, tower.dtype)), *self._value_path
        )
        return pooled.float().cpu()


@dataclass(frozen=True, kw_only=True)
class UnchosenSiglip(Siglip):
    """The default `backbone`, as a class apart, so that a task can tell that the user chose none.

    Such a task uses the VLM, unless the user names this backbone's weights.
    """


@dataclass(frozen=True, kw_only=True)
class Clip(Tower):
    """CLIP's vision tower, with the text tower by which patches are scored for concepts."""

    name: str = "openai/clip-vit-base-patch32"
    kinds = ("clip",)

    def fingerprint(self) -> str:
        """Return a digest of all the weights, since the text tower's decide the scores too."""
        return weights_digest(self.name)

    @cached_property
    def _whole(self) -> Any:
        from transformers import CLIPModel

        with loading(self.name):
            return self.placed(load_strictly(CLIPModel, locate(self.name)))

    @torch.no_grad()
    def embed_text(self, prompts: Sequence[str]) -> Tensor:
        """Return one vector per prompt in the joint image-text space, shape (prompts, width)."""
        model = self._whole
        tokens = _tokens(self.name, prompts, model.config.text_config.max_position_embeddings, "longest")
        output = model.text_model(**{k: tokens[k].to(model.device) for k in ("input_ids", "attention_mask")})
        projected: Tensor = model.text_projection(output.pooler_output)
        return projected.float().cpu()

    @torch.no_grad()
    def embed_patches(self, values: Tensor) -> Tensor:
        """Map patches, shape (..., dim), to the text space, through the last block's value projection.

        The rest of that block is left out: patch cosines after all of it are reported to be inverted.
        """
        model = self._whole
        block = model.vision_model.encoder.layers[-1]
        normed = block.layer_norm1(values.to(model.device, model.dtype))
        attended = block.self_attn.out_proj(block.self_attn.v_proj(normed))
        projected: Tensor = model.visual_projection(model.vision_model.post_layernorm(attended))
        return projected.float().cpu()
