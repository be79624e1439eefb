"""Any timm model: the stages of a convolutional or hierarchical network, or the blocks of a ViT."""

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from bodhi_exp.backbones.base import LoadedModel, Pretrained, places_of
from bodhi_exp.core.constraints import Count
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.hub import loading, locate, settings_folder, split_revision, weights_digest

_FINEST_STRIDE = 4  # a stem's map is little more than the pixels, and many times their size


def _maps(model: Any, pixels: Tensor) -> list[Tensor]:
    """Return a model's feature maps, each of shape (images, rows, columns, dim)."""
    if hasattr(model, "forward_intermediates"):  # it drops class tokens and reorders channels itself
        maps, layout = model.forward_intermediates(pixels, output_fmt="NCHW", intermediates_only=True), "NCHW"
    else:
        maps, layout = model(pixels), getattr(model, "output_fmt", "NCHW")
    return [values if layout == "NHWC" else values.permute(0, 2, 3, 1) for values in maps]


def _coarse(maps: list[Tensor], rows: int) -> dict[str, Tensor]:
    """Name the maps of an image with so many rows, but for the finest."""
    coarse = [values for values in maps if (values.shape[1] - 1) * _FINEST_STRIDE < rows]
    word = "block" if len({values.shape for values in coarse}) == 1 else "stage"
    return {f"{word}{index}": values for index, values in enumerate(coarse, start=1)}


@dataclass(frozen=True, kw_only=True)
class Timm(Pretrained):
    """A timm model, by Hub name, folder or timm name, such as resnet50. `size` defaults to its own."""

    name: str = "timm/resnet50.a1_in1k"
    size: Count | None = None

    @cached_property
    def _source(self) -> str:
        name, revision = split_revision(self.name)
        if "/" in name or Path(self.name).is_dir():
            return self.name
        import timm

        with loading(self.name):
            settings = timm.models.get_pretrained_cfg(name)
        if not settings or not settings.hf_hub_id:
            raise InputError(f"timm has no pretrained {self.name}: see timm.list_pretrained().")
        return f"{settings.hf_hub_id}@{revision}" if revision else str(settings.hf_hub_id)

    def fingerprint(self) -> str:
        return weights_digest(self._source)

    def _built(self, folder: Path, *, pretrained: bool) -> LoadedModel:
        import timm

        create = partial(timm.create_model, f"local-dir:{folder}", pretrained=pretrained)
        model = create()
        settings = model.pretrained_cfg
        rows, columns = (self.size, self.size) if self.size else settings["input_size"][1:]
        if self.size and settings.get("fixed_input_size"):
            model = create(img_size=self.size)
        if not hasattr(model, "forward_intermediates"):
            model = create(features_only=True)
        return LoadedModel(model, (rows, columns), settings["mean"], settings["std"])

    def load(self) -> LoadedModel:
        return self._built(locate(self._source), pretrained=True)

    @cached_property
    def layer_places(self) -> dict[str, int]:
        with loading(self.name), torch.device("meta"):  # where tensors have shapes and no values
            network = self._built(settings_folder(self._source), pretrained=False)
            maps = _maps(network.module.to("meta").eval(), torch.empty(1, 3, *network.size))
        layers = _coarse(maps, network.size[0])
        info = getattr(network.module, "feature_info", [])
        modules = info.module_name() if hasattr(info, "module_name") else [one["module"] for one in info]
        # The maps that are too fine come first.
        own = modules[len(maps) - len(layers) :] if len(modules) == len(maps) else []
        return places_of(own) | places_of(layers)

    def forward_to(self, pixels: Tensor, place: int) -> Tensor:
        model = self.network.module
        if not hasattr(model, "forward_intermediates"):
            return super().forward_to(pixels, place)
        from_end = place - self.layer_count
        (layer,) = model.forward_intermediates(
            pixels, indices=[from_end], stop_early=True, output_fmt="NCHW", intermediates_only=True
        )
        return cast(Tensor, layer).permute(0, 2, 3, 1)

    def module_at(self, place: int) -> nn.Module | None:
        modules = dict(self.network.module.named_modules())
        names = [name for name, index in self.layer_places.items() if index == place and name in modules]
        return modules[names[0]] if names else None

    @property
    def classifies(self) -> bool:
        """A classifier that reads a class token has nothing to read, as that token is not sent."""
        model = self.network.module
        return bool(getattr(model, "num_classes", 0)) and not getattr(model, "num_prefix_tokens", 0)

    def answer(self, pixels: Tensor) -> Tensor:
        return cast(Tensor, self.network.module(pixels)) if self.classifies else super().answer(pixels)

    def forward(self, pixels: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        return _coarse(_maps(self.network.module, pixels), pixels.shape[2]), {}
