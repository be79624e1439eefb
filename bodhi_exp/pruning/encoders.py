"""The frozen encoders that a client runs, each at most once per image or question."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from PIL import Image
from torch import Tensor

from bodhi_exp.backbones.contrastive import Clip, Siglip
from bodhi_exp.backbones.towers import Dinov2
from bodhi_exp.core.cache import Cache, Entry
from bodhi_exp.core.errors import require
from bodhi_exp.core.files import read_json
from bodhi_exp.core.hub import locate, weights_digest
from bodhi_exp.core.identity import digest
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.vqa.content import content_of, pixel_digest
from bodhi_exp.vlm.base import EncodedImage, Vlm

# Raise this when the same weights and input would give other values.
VERSION = 1
_MEMORY_BYTES = 500_000_000


@dataclass(frozen=True)
class Picture:
    """An image that is decoded only if its features are not cached."""

    content: str
    load: Callable[[], Image.Image]

    @classmethod
    def of(cls, image: Photo | Image.Image) -> "Picture":
        if isinstance(image, Photo):
            return cls(content_of(image), image.load)
        return cls(pixel_digest(image), lambda: image)


class Store:
    """The disk cache, if there is one, behind a bounded one in memory."""

    def __init__(self, cache: Cache | None = None) -> None:
        self._cache = cache
        self._recent: OrderedDict[str, Entry] = OrderedDict()
        self._bytes = 0

    def get(self, kind: str, key: str) -> Entry | None:
        if key in self._recent:
            self._recent.move_to_end(key)
            return self._recent[key]
        found = self._cache.get(kind, key) if self._cache else None
        # A copy, because every mapped file would count against the system's limit on mappings.
        return None if found is None else self._remember(key, {n: v.clone() for n, v in found.items()})

    def put(self, kind: str, key: str, tensors: Mapping[str, Tensor]) -> Entry:
        return self._remember(key, self._cache.put(kind, key, tensors) if self._cache else dict(tensors))

    def fetch(self, kind: str, key: str, compute: Callable[[], Mapping[str, Tensor]]) -> Entry:
        return self.get(kind, key) or self.put(kind, key, compute())

    def _remember(self, key: str, entry: Entry) -> Entry:
        def size(tensors: Entry) -> int:
            return sum(tensor.nbytes + 1000 for tensor in tensors.values())

        self._bytes += size(entry) - size(self._recent.pop(key, {}))
        self._recent[key] = entry
        while self._bytes > _MEMORY_BYTES:
            self._bytes -= size(self._recent.popitem(last=False)[1])
        return entry


def vlm_identity(vlm: Vlm) -> list[object]:
    """Return what, beside its input, decides a model's output."""
    return [VERSION, vlm.fingerprint(), vlm.dtype, vlm.device.type]


def encoded_image(vlm: Vlm, store: Store, picture: Picture) -> EncodedImage:
    key = digest("tokens", vlm_identity(vlm), picture.content)
    return EncodedImage(**store.fetch("visual_tokens", key, lambda: vars(vlm.encode(picture.load()))))


@dataclass(frozen=True)
class SideEncoders:
    """What DTP runs beside the VLM: a text tower for the question, and DINOv2 for sensitivity."""

    text_name: str
    patch_name: str
    device: str = "auto"

    @cached_property
    def _text(self) -> Siglip | Clip:
        kind = read_json(locate(self.text_name) / "config.json").get("model_type")
        require(
            (
                kind in ("siglip", "clip"),
                f"text_encoder={self.text_name} is a {kind} model: name a SigLIP or CLIP.",
            )
        )
        return (Siglip if kind == "siglip" else Clip)(name=self.text_name, device=self.device)

    @cached_property
    def _patch(self) -> Dinov2:
        return Dinov2(name=self.patch_name, device=self.device)

    @cached_property
    def text_identity(self) -> str:
        return digest("question", VERSION, digest(weights_digest(self.text_name), self._text.dtype))

    @cached_property
    def patch_identity(self) -> str:
        return digest("patches", VERSION, digest(weights_digest(self.patch_name), self._patch.dtype))

    def question(self, store: Store, text: str) -> Tensor:
        """Return the pooled question, shape (width,)."""
        key = digest(self.text_identity, text)
        return store.fetch("questions", key, lambda: {"pooled": self._text.embed_text([text])[0]})["pooled"]

    def patches(self, store: Store, picture: Picture) -> Tensor:
        """Return the last block's patches, shape (rows, columns, width)."""

        def compute() -> Entry:
            layer = self._patch.encode([picture.load()])[0].layers[-1]
            return {"patches": layer.values.unflatten(0, layer.grid).half()}

        return store.fetch("patches", digest(self.patch_identity, picture.content), compute)["patches"]
