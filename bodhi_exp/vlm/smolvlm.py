"""SmolVLM, and other models of the Idefics3 family."""

from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from bodhi_exp.core.geometry import Grid
from bodhi_exp.vlm.base import EncodedImage, Vlm, recorded_heads


@dataclass(kw_only=True, eq=False)
class SmolVlm(Vlm):
    """Sees the image as one tile, without splitting. Each visual token joins a square of patches."""

    name: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    instruction: str = "\nGive a very brief answer."

    model_type = "idefics3"

    @property
    def grid(self) -> Grid:
        vision = self.config.vision_config
        side = vision.image_size // vision.patch_size // self.config.scale_factor
        return side, side

    def pixels(self, image: Image.Image) -> Tensor:
        # Without splitting, the stock processor stretches the whole image to a square.
        inputs = self.processor.image_processor(
            images=[[image]], do_image_splitting=False, return_tensors="pt"
        )
        pixels: Tensor = inputs.pixel_values[0]
        return pixels

    def _encode(self, pixels: Tensor) -> EncodedImage:
        vision = self.model.model.vision_model
        with recorded_heads(vision.encoder.layers[-1].self_attn) as heads:
            patches = vision(pixels).last_hidden_state
        queries, keys = heads
        # There is no CLS token, so a patch counts by the attention that all patches pay it.
        received = [
            (query @ key.T * query.shape[-1] ** -0.5).softmax(dim=-1).mean(dim=0)
            for query, key in zip(queries, keys, strict=True)
        ]
        return EncodedImage(
            tokens=self.model.model.connector(patches)[0],
            features=self._per_token(patches[0]),
            attention=self._per_token(torch.stack(received).mean(dim=0))[:, 0],
            keys=self._per_token(keys.mean(dim=0)),
        )

    def _per_token(self, patches: Tensor) -> Tensor:
        (rows, columns), side = self.grid, self.config.scale_factor
        return patches.float().reshape(rows, side, columns, side, -1).mean(dim=(1, 3)).flatten(0, 1)

    def styled(self, answer: str) -> str:
        return super().styled(answer).removesuffix(".") + "."

    def _template(self, request: str) -> str:
        content = [{"type": "image"}, {"type": "text", "text": request}]
        text: str = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        image, edge = self.processor.image_token, self.processor.fake_image_token
        return text.replace(image, f"{edge}{self.processor.global_image_tag}{image}{edge}")
