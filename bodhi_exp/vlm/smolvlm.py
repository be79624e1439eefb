"""SmolVLM, SmolVLM2 and other models of the Idefics3 family."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

import torch
from PIL import Image
from pydantic import Field
from torch import Tensor

from bodhi_exp.core.geometry import Grid
from bodhi_exp.core.hub import loading, settings_folder
from bodhi_exp.vlm.base import EncodedImage, Vlm
from bodhi_exp.vlm.heads import received_attention, recorded_heads
from bodhi_exp.vlm.layout import VISUAL, TokenLayout
from bodhi_exp.vlm.prompts import chat_prompt

# The vocabulary has no marks for further rows or columns.
Tiles = Annotated[int, Field(ge=1, le=6, description="be 1 to 6")]


@dataclass(kw_only=True, eq=False)
class SmolVlm(Vlm):
    """SmolVLM or SmolVLM2, in which each visual token joins a square of patches.

    Args:
        tiles: Split an image into this many tiles along its longer side, and add an overview of the whole.
            With 1 the whole image is stretched over one tile.
    """

    name: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    instruction: str = "\nGive a very brief answer."
    tiles: Tiles = 1

    model_type = "idefics3"
    later_types = ("smolvlm",)

    @cached_property
    def processor(self) -> Any:
        # SmolVLM2's own class adds only video, for which it needs a further library.
        from transformers import Idefics3Processor

        with loading(self.name):
            return Idefics3Processor.from_pretrained(settings_folder(self.name))

    @property
    def _side(self) -> int:
        """The number of tokens along a tile's side."""
        vision = self.config.vision_config
        return int(vision.image_size // vision.patch_size // self.config.scale_factor)

    @property
    def grid(self) -> Grid:
        return self._side, self._side

    def _raster(self, tiles: Tensor, columns: int) -> Tensor:
        """Turn values of shape (tiles, a tile's tokens, ...) into one row for each cell of the whole grid."""
        squares: Tensor = tiles.unflatten(1, (self._side, self._side)).unflatten(0, (-1, columns))
        return squares.transpose(1, 2).flatten(0, 3)

    def layout(self, grid: Grid) -> TokenLayout | None:
        if self.tiles == 1:
            return None
        rows, columns, each = grid[0] // self._side, grid[1] // self._side, self._side**2
        text = self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
        # The template has the first and the last mark.
        ids = torch.tensor(self.processor.tokenizer(text, add_special_tokens=False).input_ids[1:-1])
        visual = ids == self.config.image_token_id
        by_tile = self._raster(torch.arange(rows * columns * each).view(-1, each), columns).argsort()
        cells = torch.zeros_like(ids).masked_scatter(visual, torch.cat([by_tile, torch.arange(-each, 0)]))
        return TokenLayout(cells, torch.arange(len(ids)), ids.masked_fill(visual, VISUAL))

    def pixels(self, image: Image.Image) -> Tensor:
        """Return one tile, shape (1, 3, side, side), or several, (rows + 1, columns, 3, side, side).

        The extra row repeats the overview of the whole image.
        """
        processor = self.processor.image_processor
        if self.tiles == 1:  # the stock processor then stretches the whole image to a square
            inputs = processor(images=[[image]], do_image_splitting=False, return_tensors="pt")
            whole: Tensor = inputs.pixel_values[0]
            return whole
        size = {"longest_edge": self.tiles * self.config.vision_config.image_size}
        inputs = processor(
            images=[[image]],
            do_image_splitting=True,
            size=size,
            return_row_col_info=True,
            return_tensors="pt",
        )
        tiles, columns = inputs.pixel_values[0], int(inputs["cols"][0][0])
        overviews = tiles[-1:].expand(columns - 1, -1, -1, -1)
        return torch.cat([tiles, overviews]).view(-1, columns, *tiles.shape[1:])

    def _encode(self, pixels: Tensor) -> EncodedImage:
        return self._encode_batch([pixels])[0]

    def _encode_batch(self, pixels: Sequence[Tensor]) -> list[EncodedImage]:
        if self.tiles > 1:  # an image's tiles are a batch already
            return [self._encode_split(one) for one in pixels]
        parts = self._encode_tiles(torch.cat(list(pixels)))
        return [EncodedImage(*own) for own in zip(*parts, strict=True)]

    def _encode_split(self, pixels: Tensor) -> EncodedImage:
        rows, columns = len(pixels) - 1, pixels.shape[1]
        parts = self._encode_tiles(pixels.flatten(0, 1)[: rows * columns + 1])
        tokens, features, attention, keys = (self._raster(part[:-1], columns) for part in parts)
        image = EncodedImage(tokens, features, attention, keys, (rows * self._side, columns * self._side))
        return replace(image, overview=parts[0][-1])

    def _encode_tiles(self, tiles: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the tokens, the features, the attention and the keys, each (tiles, a tile's tokens, ...)."""
        vision = self.model.model.vision_model
        with recorded_heads(vision.encoder.layers[-1].self_attn) as heads:
            patches = vision(tiles).last_hidden_state
        queries, keys = heads
        received = torch.stack(list(map(received_attention, queries, keys)))
        features, attention, keys = map(self._per_token, (patches, received, keys.mean(dim=1)))
        return self.model.model.connector(patches), features, attention[..., 0], keys

    def _per_token(self, patches: Tensor) -> Tensor:
        side, factor = self._side, self.config.scale_factor
        squares = patches.float().reshape(len(patches), side, factor, side, factor, -1)
        return squares.mean(dim=(2, 4)).flatten(1, 2)

    def styled(self, answer: str) -> str:
        return super().styled(answer).removesuffix(".") + "."

    def _template(self, request: str) -> str:
        image, edge = self.processor.image_token, self.processor.fake_image_token
        tag = self.processor.global_image_tag if self.tiles == 1 else ""
        return chat_prompt(self.processor, request).replace(image, f"{edge}{tag}{image}{edge}")
