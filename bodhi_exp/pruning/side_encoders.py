"""The frozen encoders that a trained pruner runs beside the VLM, at most once per image or question."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from bodhi_exp.backbones.contrastive import Clip, Siglip
from bodhi_exp.backbones.towers import Dinov2
from bodhi_exp.core.cache import Cache, Entry
from bodhi_exp.core.code import code_digest
from bodhi_exp.core.errors import require
from bodhi_exp.core.files import read_json
from bodhi_exp.core.hub import settings_folder, weights_digest
from bodhi_exp.core.identity import digest
from bodhi_exp.data.pictures import Picture
from bodhi_exp.pruning.sentences import SentenceEncoder

_TEXT_ENCODERS: dict[str, type[Siglip | Clip | SentenceEncoder]] = {
    "siglip": Siglip,
    "clip": Clip,
    "bert": SentenceEncoder,
}


@dataclass(frozen=True)
class SideEncoders:
    """A text encoder for the question, and DINOv2 for the patches whose sensitivity is scored."""

    text_name: str
    patch_name: str
    device: str = "auto"

    @cached_property
    def _text(self) -> Siglip | Clip | SentenceEncoder:
        kind = read_json(settings_folder(self.text_name) / "config.json").get("model_type")
        advice = "name a SigLIP, a CLIP, or a BERT such as sentence-transformers/all-MiniLM-L6-v2"
        require((kind in _TEXT_ENCODERS, f"text_encoder={self.text_name} is a {kind} model: {advice}."))
        return _TEXT_ENCODERS[kind](name=self.text_name, device=self.device)

    @cached_property
    def _patch(self) -> Dinov2:
        return Dinov2(name=self.patch_name, device=self.device)

    @cached_property
    def text_identity(self) -> str:
        """A digest of the text encoder's code, weights and precision, for cache keys."""
        kind: type = type(self._text)
        return digest(code_digest(kind), weights_digest(self.text_name), self._text.dtype)

    @cached_property
    def patch_identity(self) -> str:
        """A digest of DINOv2's code, weights and precision, for cache keys."""
        return digest(code_digest(Dinov2), weights_digest(self.patch_name), self._patch.dtype)

    def question(self, cache: Cache, text: str) -> Tensor:
        """Return a question's embedding, shape (width,)."""
        key = digest(self.text_identity, text)
        return cache.fetch("questions", key, lambda: {"pooled": self._text.embed_text([text])[0]})["pooled"]

    def patches(self, cache: Cache, picture: Picture) -> Tensor:
        """Return the patches after DINOv2's last block, shape (rows, columns, width)."""

        def compute() -> Entry:
            layer = self._patch.encode([picture.load()])[0].layers[-1]
            return {"patches": layer.values.unflatten(0, layer.grid).half()}

        return cache.fetch("patches", digest(self.patch_identity, picture.content), compute)["patches"]
