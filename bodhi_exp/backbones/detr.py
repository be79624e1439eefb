"""DETR: its convolutional stages, its transformer encoder and its detections."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from bodhi_exp.backbones.base import IMAGENET_MEAN, IMAGENET_STD, LoadedModel, Pretrained, places_of
from bodhi_exp.backbones.towers import load_strictly, normalisation, read_config
from bodhi_exp.core.constraints import Count
from bodhi_exp.core.files import read_json
from bodhi_exp.core.hub import loading, locate, settings_folder


def corners(boxes: Tensor) -> Tensor:
    """Turn (centre x, centre y, width, height) into (left, top, right, bottom)."""
    centre, size = boxes.float().chunk(2, dim=-1)
    return torch.cat([centre - size / 2, centre + size / 2], dim=-1)


# A detector's coarsest stride is 32.
DetectorSize = Annotated[int, Field(gt=0, multiple_of=32, description="be a multiple of 32, such as 512")]


@dataclass(frozen=True, kw_only=True)
class Detr(Pretrained):
    """The DETR object detector, on images of `size` pixels a side."""

    name: str = "facebook/detr-resnet-50"
    size: DetectorSize = 512
    batch_size: Count = field(default=2, compare=False)

    def labels(self) -> list[str]:
        """Return the class name of each column of `confidences`, with "N/A" for unused ones."""
        config = read_json(settings_folder(self.name) / "config.json")
        names = config.get("id2label", {})
        return [names.get(str(index), "N/A") for index in range(1 + max(map(int, names), default=1))]

    @cached_property
    def layer_places(self) -> dict[str, int]:
        with loading(self.name):
            config = read_config(settings_folder(self.name), self.name, ("detr",))
        stages = len(config.backbone_config.out_indices)
        return places_of([*(f"stage{index}" for index in range(1, stages + 1)), "encoder"])

    def load(self) -> LoadedModel:
        folder = locate(self.name)
        config = read_config(folder, self.name, ("detr",))
        from transformers import DetrForObjectDetection

        model = load_strictly(DetrForObjectDetection, folder, config=config)
        return LoadedModel(
            model, (self.size, self.size), *normalisation(folder, (IMAGENET_MEAN, IMAGENET_STD))
        )

    def forward(self, pixels: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        model = self.network.module
        stages: list[Tensor] = []
        with model.model.backbone.register_forward_hook(lambda _, __, out: stages.extend(x for x, _ in out)):
            output = model(pixel_values=pixels)
        layers = {f"stage{index}": stage.permute(0, 2, 3, 1) for index, stage in enumerate(stages, start=1)}
        layers["encoder"] = output.encoder_last_hidden_state.unflatten(1, stages[-1].shape[2:])
        confidences = output.logits.float().softmax(dim=-1)[..., :-1]  # the last class is "no object"
        return layers, {"boxes": corners(output.pred_boxes), "confidences": confidences}
