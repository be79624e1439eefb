"""Qwen2.5-VL and Qwen3-VL."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from bodhi_exp.core.constraints import Count
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.geometry import Grid
from bodhi_exp.vlm.base import EncodedImage, Vlm
from bodhi_exp.vlm.heads import received_attention
from bodhi_exp.vlm.layout import VISUAL, TokenLayout
from bodhi_exp.vlm.loading import Dtype
from bodhi_exp.vlm.prompts import chat_prompt


def _with_deepstack(
    forward: Callable[..., Tensor], width: int, hidden: Tensor, *arguments: Any, **options: Any
) -> Tensor:
    """Run a decoder layer, add the next DeepStack feature to its output, and pass the later ones on."""
    output = forward(hidden[..., :width], *arguments, **options)
    if hidden.shape[-1] == width:
        return output
    return torch.cat([output + hidden[..., width : 2 * width], hidden[..., 2 * width :]], dim=-1)


@dataclass(kw_only=True, eq=False)
class QwenVl(Vlm):
    """Qwen2.5-VL or Qwen3-VL, which keep an image's shape, so that its number of tokens varies.

    Each token has a position on three axes: time, rows and columns.

    Qwen3-VL adds features from inner layers of the vision encoder to its first decoder layers (DeepStack).
    Here they are further channels of each token until they are used, so they are pruned, noised, counted and
    attacked with it.

    Args:
        max_tokens: Shrink an image that would give more. None keeps the limit of the model's own processor.
    """

    name: str = "Qwen/Qwen2.5-VL-3B-Instruct"
    instruction: str = "\nAnswer the question using a single word or phrase."
    dtype: Dtype = "bfloat16"
    max_tokens: Count | None = None

    model_type = "qwen2_5_vl"
    later_types = ("qwen3_vl",)
    position_axes = 3

    @property
    def _deepstack(self) -> int:
        return len(getattr(self.config.vision_config, "deepstack_visual_indexes", ()))

    def width_at(self, cut: int) -> int:
        return super().width_at(cut) * (1 + max(0, self._deepstack - cut))

    @cached_property
    def decoder(self) -> Any:
        decoder = self.model.get_decoder()
        problem = f"vlm.name={self.name} has sliding-window attention, which pruned prompts do not support."
        require((not getattr(decoder, "has_sliding_layers", False), problem))
        for layer in decoder.layers[: self._deepstack]:
            layer.forward = partial(_with_deepstack, layer.forward, decoder.config.hidden_size)
        return decoder

    def layout(self, grid: Grid) -> TokenLayout:
        cells = torch.arange(grid[0] * grid[1])
        offsets = torch.stack([torch.zeros_like(cells), cells // grid[1], cells % grid[1]], dim=1)
        return TokenLayout(cells, offsets, torch.full_like(cells, VISUAL))

    def pixels(self, image: Image.Image) -> Tensor:
        """Return the patches of each token, shape (rows, columns, patches, values)."""
        processor, options = self.processor.image_processor, {}
        if self.max_tokens is not None:
            most = self.max_tokens * (processor.patch_size * processor.merge_size) ** 2
            options["size"] = {"shortest_edge": min(processor.size.shortest_edge, most), "longest_edge": most}
        try:
            inputs = processor(images=[image], return_tensors="pt", **options)
        except ValueError as error:
            raise InputError(f"Qwen-VL cannot take an image of {image.size} pixels: {error}.") from None
        rows, columns = (inputs.image_grid_thw[0, 1:] // processor.merge_size).tolist()
        patches: Tensor = inputs.pixel_values.unflatten(0, (rows, columns, -1))
        return patches

    def _encode(self, pixels: Tensor) -> EncodedImage:
        return self._encode_batch([pixels])[0]

    def _encode_batch(self, pixels: Sequence[Tensor]) -> list[EncodedImage]:
        tower, grids = self.model.model.visual, [(one.shape[0], one.shape[1]) for one in pixels]
        side, counts = tower.spatial_merge_size, [rows * columns for rows, columns in grids]
        sizes = torch.tensor(
            [(1, side * rows, side * columns) for rows, columns in grids], device=self.device
        )
        output, queries, keys = self._run_tower(torch.cat([one.flatten(0, 2) for one in pixels]), sizes)
        order = self._raster_order(sizes, sum(counts))
        tokens = torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)
        patches = (
            x.float().unflatten(0, (-1, side**2))[order] for x in (output.last_hidden_state, queries, keys)
        )
        images = []
        for grid, own, features, queries, keys in zip(
            grids, *(part.split(counts) for part in (tokens, *patches)), strict=True
        ):
            received = received_attention(*(part.flatten(0, 1).transpose(0, 1) for part in (queries, keys)))
            attention = received.view(len(own), -1).mean(dim=1)
            images.append(EncodedImage(own, features.mean(dim=1), attention, keys.mean(dim=(1, 2)), grid))
        return images

    def _run_tower(self, patches: Tensor, sizes: Tensor) -> tuple[Any, Tensor, Tensor]:
        """Return the tower's output, and its last queries and keys, each (patches, heads, head width)."""
        from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import apply_rotary_pos_emb_vision

        tower, found = self.model.model.visual, dict[str, Any]()
        attention = tower.blocks[-1].attn

        def record(_: nn.Module, __: object, output: Tensor) -> None:
            found["heads"] = output.unflatten(1, (3, attention.num_heads, -1))

        with (
            attention.register_forward_pre_hook(lambda _, __, given: found.update(given), with_kwargs=True),
            attention.qkv.register_forward_hook(record),
        ):
            output = tower(patches, grid_thw=sizes)
        queries, keys, _ = found["heads"].unbind(dim=1)
        return output, *apply_rotary_pos_emb_vision(queries, keys, *found["position_embeddings"])

    def _raster_order(self, sizes: Tensor, tokens: int) -> Tensor:
        """Inside Qwen2.5-VL's tower the tokens go window by window. Return the order that undoes that."""
        from transformers.vision_utils import get_vision_window_index

        tower = self.model.model.visual
        if not hasattr(tower, "window_size"):
            return torch.arange(tokens)
        windows, _ = get_vision_window_index(
            sizes, tower.spatial_merge_size, tower.window_size, tower.patch_size
        )
        order: Tensor = windows.argsort()
        return order

    def _template(self, request: str) -> str:
        return chat_prompt(self.processor, request)
