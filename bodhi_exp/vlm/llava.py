"""LLaVA-1.5, the paper's model."""

from dataclasses import dataclass

from PIL import Image
from torch import Tensor

from bodhi_exp.core.errors import require
from bodhi_exp.core.geometry import Grid
from bodhi_exp.vlm.base import Dtype, EncodedImage, Vlm, recorded_heads


@dataclass(kw_only=True, eq=False)
class Llava(Vlm):
    """One visual token per CLIP patch. The image is stretched, where the stock processor crops it."""

    name: str = "llava-hf/llava-1.5-7b-hf"
    instruction: str = "\nAnswer the question using a single word or phrase."
    dtype: Dtype = "float16"

    model_type = "llava"

    @property
    def grid(self) -> Grid:
        config, vision = self.config, self.config.vision_config
        is_standard = (
            vision.model_type == "clip_vision_model"
            and config.vision_feature_select_strategy == "default"
            and isinstance(config.vision_feature_layer, int)
        )
        require(
            (is_standard, f"vlm.name={self.name} must take the patches of one CLIP layer, as LLaVA-1.5 does.")
        )
        side = vision.image_size // vision.patch_size
        return side, side

    def pixels(self, image: Image.Image) -> Tensor:
        side = self.config.vision_config.image_size
        square = image.resize((side, side), Image.Resampling.BICUBIC)
        inputs = self.processor.image_processor(
            square, do_resize=False, do_center_crop=False, return_tensors="pt"
        )
        pixels: Tensor = inputs.pixel_values
        return pixels

    def _encode(self, pixels: Tensor) -> EncodedImage:
        vision, depth = self.model.model.vision_tower, self.config.vision_feature_layer
        # Hidden state 0 is the embedding, so state d > 0 comes from layer d - 1.
        with recorded_heads(vision.encoder.layers[depth - (depth > 0)].self_attn) as heads:
            patches = vision(pixels, output_hidden_states=True).hidden_states[depth][0, 1:]
        queries, keys = heads
        from_cls = (queries[:, :1] @ keys.mT * keys.shape[-1] ** -0.5).softmax(dim=-1)
        return EncodedImage(
            tokens=self.model.model.multi_modal_projector(patches),
            features=patches.clone(),
            attention=from_cls.mean(dim=0)[0, 1:],
            keys=keys.mean(dim=0)[1:],
        )

    def _template(self, request: str) -> str:
        return f"USER: {self.processor.image_token}\n{request} ASSISTANT:"
