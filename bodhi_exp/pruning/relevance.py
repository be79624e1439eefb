"""CDPruner's relevance of LLaVA's tokens to a question, by the CLIP that LLaVA's vision encoder came from."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bodhi_exp.backbones.contrastive import Clip, load_tokenizer
from bodhi_exp.backbones.towers import read_config
from bodhi_exp.core.code import code_digest
from bodhi_exp.core.errors import require
from bodhi_exp.core.files import read_json
from bodhi_exp.core.hub import loading, settings_folder
from bodhi_exp.core.identity import digest
from bodhi_exp.pruning.base import View
from bodhi_exp.vlm.base import Vlm

LLAVAS_CLIP = "openai/clip-vit-large-patch14-336"
_SIZES = ("hidden_size", "num_hidden_layers", "image_size", "patch_size")
_SAME_WEIGHTS = 0.99  # a cosine that allows for half precision and for light tuning


@dataclass(frozen=True, kw_only=True)
class ClipRelevance(Clip):
    """The whole CLIP model `name`, which supplies the text tower and the projections that LLaVA lacks."""

    def _require_source(self, holds: object, vlm: Vlm) -> None:
        problem = f"pruning.text_encoder={self.name} is not the CLIP of {vlm.title}'s vision encoder"
        require((holds, f"{problem}: name that one, which for LLaVA-1.5 is {LLAVAS_CLIP}."))

    def check(self, vlm: Vlm) -> None:
        """Raise if the model is no CLIP, or one of another size. No weights are loaded."""
        folder = settings_folder(self.name)
        self._require_source(read_json(folder / "config.json").get("model_type") in self.kinds, vlm)
        with loading(self.name):
            config = read_config(folder, self.name, self.kinds)
        ours, theirs = config.vision_config, vlm.config.vision_config
        self._require_source(all(getattr(ours, size) == getattr(theirs, size) for size in _SIZES), vlm)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self.name)

    def _pieces(self, question: str) -> Tensor:
        """Embed each piece of a question that fits the text tower, shape (pieces, width)."""
        model = self._whole
        ids = self._tokenizer(question, return_tensors="pt", verbose=False).input_ids.to(model.device)
        pieces = ids.split(model.config.text_config.max_position_embeddings, dim=1)
        return torch.cat([model.text_projection(model.text_model(piece).pooler_output) for piece in pieces])

    @torch.no_grad()
    def _negated_cosines(self, view: View) -> Tensor:
        model, towers = self._whole, (self._whole.vision_model, view.vlm.model.model.vision_tower)
        ours, theirs = (tower.embeddings.patch_embedding.weight.flatten().float().cpu() for tower in towers)
        self._require_source(functional.cosine_similarity(ours, theirs, dim=0) > _SAME_WEIGHTS, view.vlm)
        features = view.encoded.features.to(model.device, model.dtype)
        patches = model.visual_projection(model.vision_model.post_layernorm(features))
        patches, text = (
            functional.normalize(part.float()) for part in (patches, self._pieces(view.question))
        )
        return -(patches @ text.T).mean(dim=1).cpu()

    @cached_property
    def _identity(self) -> str:
        return digest(code_digest(ClipRelevance), self.fingerprint(), self.dtype)

    def relevance(self, view: View) -> Tensor:
        """Return minus the cosine of each patch with the question, in CLIP's joint space, shape (n,)."""
        key = digest(self._identity, view.vlm.identity("encode"), view.picture.content, view.question)
        return view.store.fetch("relevance", key, lambda: {"values": self._negated_cosines(view)})["values"]
