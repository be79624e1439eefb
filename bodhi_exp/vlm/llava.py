"""LLaVA-1.5, the model of the QPriv-VL paper."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from PIL import Image
from torch import Tensor

from bodhi_exp.core.cache import Entry
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.geometry import Colour, Grid, to_square
from bodhi_exp.vlm.base import EncodedImage, Vlm
from bodhi_exp.vlm.heads import recorded_heads
from bodhi_exp.vlm.loading import Dtype

Aspect = Literal["pad", "stretch"]

VICUNA_V1 = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
# What a run, a checkpoint or an adapter was made with, if it does not record these settings.
UNRECORDED_INPUT = {"system_prompt": "", "aspect": "stretch"}


@dataclass(frozen=True)
class ClipImage(EncodedImage):
    """An encoded image with CLIP's class token, shape (1, feature width), which LLaVA itself discards."""

    class_feature: Tensor = field(kw_only=True)


@dataclass(kw_only=True, eq=False)
class Llava(Vlm):
    """LLaVA-1.5, with one visual token per CLIP patch. The defaults are those of its authors' evaluation.

    Args:
        system_prompt: Comes before the conversation.
        aspect: "pad" an image to a square with CLIP's mean colour, or "stretch" it. It is never cropped.
    """

    name: str = "llava-hf/llava-1.5-7b-hf"
    instruction: str = "\nAnswer the question using a single word or phrase."
    dtype: Dtype = "float16"
    system_prompt: str = VICUNA_V1
    aspect: Aspect = "pad"

    model_type = "llava"

    @property
    def input_settings(self) -> dict[str, str]:
        return {"system_prompt": self.system_prompt, "aspect": self.aspect}

    def recorded_input(self, record: Mapping[str, object]) -> dict[str, object]:
        return {name: record.get(name, earlier) for name, earlier in UNRECORDED_INPUT.items()}

    def padding(self) -> Colour | None:
        if self.aspect == "stretch":
            return None
        return tuple(int(255 * mean) for mean in self.processor.image_processor.image_mean)

    @property
    def grid(self) -> Grid:
        config, vision = self.config, self.config.vision_config
        is_standard = (
            vision.model_type == "clip_vision_model"
            and config.vision_feature_select_strategy == "default"
            and isinstance(config.vision_feature_layer, int)
        )
        if not is_standard:
            raise InputError(
                f"vlm.name={self.name} must take the patches of one CLIP layer, as LLaVA-1.5 does."
            )
        side = vision.image_size // vision.patch_size
        return side, side

    def pixels(self, image: Image.Image) -> Tensor:
        side = self.config.vision_config.image_size
        colour = self.padding()
        padded = image if colour is None else to_square(image, colour)
        square = padded.resize((side, side), Image.Resampling.BICUBIC)
        inputs = self.processor.image_processor(
            square, do_resize=False, do_center_crop=False, return_tensors="pt"
        )
        pixels: Tensor = inputs.pixel_values
        return pixels

    def _encode(self, pixels: Tensor) -> EncodedImage:
        return self._encode_batch([pixels])[0]

    def _encode_batch(self, pixels: Sequence[Tensor]) -> list[EncodedImage]:
        vision, depth = self.model.model.vision_tower, self.config.vision_feature_layer
        # Hidden state 0 is the embedding, so state d > 0 comes from layer d - 1.
        with recorded_heads(vision.encoder.layers[depth - (depth > 0)].self_attn) as heads:
            states = vision(torch.cat(list(pixels)), output_hidden_states=True).hidden_states[depth]
        (queries, keys), patches = heads, states[:, 1:]
        from_cls = (queries[:, :, :1] @ keys.mT * keys.shape[-1] ** -0.5).softmax(dim=-1)
        tokens = self.model.model.multi_modal_projector(patches)
        parts = tokens, patches, from_cls.mean(dim=1)[:, 0, 1:], keys.mean(dim=1)[:, 1:]
        return [
            ClipImage(*own, class_feature=first) for first, *own in zip(states[:, :1], *parts, strict=True)
        ]

    @property
    def gives_clip_features(self) -> bool:
        """Whether `encode` gives a `ClipImage`, which a subclass with its own encoding need not."""
        return all(getattr(type(self), name) is getattr(Llava, name) for name in ("encode", "_encode"))

    def _from_entry(self, entry: Entry) -> EncodedImage:
        image = super()._from_entry(entry)
        if not self.gives_clip_features:
            return image
        return ClipImage(**vars(image), class_feature=entry["class_feature"])

    @torch.no_grad()
    def project(self, features: Tensor) -> Tensor:
        """Map vision features, shape (n, feature width), to visual tokens, shape (n, width), on the CPU."""
        tokens: Tensor = self.model.model.multi_modal_projector(features.to(self.device, self.model.dtype))
        require((tokens.isfinite().all(), f"{self.name} overflows in {self.dtype}: use vlm.dtype=float32."))
        return tokens.cpu()

    def _template(self, request: str) -> str:
        system = f"{self._tokenizer.escaped(self.system_prompt)} " if self.system_prompt else ""
        return f"{system}USER: {self.processor.image_token}\n{request} ASSISTANT:"
