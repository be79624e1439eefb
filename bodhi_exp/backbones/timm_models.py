"""Any timm model: the stages of a convolutional or hierarchical network, or the blocks of a ViT."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import Tensor

from bodhi_exp.backbones.base import Network, Pretrained
from bodhi_exp.core.errors import at_least, require
from bodhi_exp.core.hub import loading, locate, split_revision, weights_digest

_FINEST_STRIDE = 4  # a stem's map is little more than the pixels, and many times their size


@dataclass(frozen=True, kw_only=True)
class Timm(Pretrained):
    """A timm model, by Hub name, folder or timm name, such as resnet50. `size` defaults to its own."""

    name: str = "timm/resnet50.a1_in1k"
    size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(at_least("backbone.size", 1 if self.size is None else self.size, 1))

    @cached_property
    def _source(self) -> str:
        name, revision = split_revision(self.name)
        if "/" in name or Path(self.name).is_dir():
            return self.name
        import timm

        with loading(self.name):
            settings = timm.models.get_pretrained_cfg(name)
        require(
            (
                settings and settings.hf_hub_id,
                f"timm has no pretrained {self.name}: see timm.list_pretrained().",
            )
        )
        return f"{settings.hf_hub_id}@{revision}" if revision else str(settings.hf_hub_id)

    def fingerprint(self) -> str:
        return weights_digest(self._source)

    def load(self) -> Network:
        import timm

        source = f"local-dir:{locate(self._source)}"
        model = timm.create_model(source, pretrained=True)
        settings = model.pretrained_cfg
        rows, columns = (self.size, self.size) if self.size else settings["input_size"][1:]
        if self.size and settings.get("fixed_input_size"):
            model = timm.create_model(source, pretrained=True, img_size=self.size)
        if not hasattr(model, "forward_intermediates"):
            model = timm.create_model(source, pretrained=True, features_only=True)
        return Network(model, (rows, columns), settings["mean"], settings["std"])

    def forward(self, pixels: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        model = self.network.module
        if hasattr(model, "forward_intermediates"):  # it drops class tokens and reorders channels itself
            maps, layout = (
                model.forward_intermediates(pixels, output_fmt="NCHW", intermediates_only=True),
                "NCHW",
            )
        else:
            maps, layout = model(pixels), getattr(model, "output_fmt", "NCHW")
        maps = [values if layout == "NHWC" else values.permute(0, 2, 3, 1) for values in maps]
        coarse = [values for values in maps if (values.shape[1] - 1) * _FINEST_STRIDE < pixels.shape[2]]
        word = "block" if len({values.shape for values in coarse}) == 1 else "stage"
        return {f"{word}{index}": values for index, values in enumerate(coarse, start=1)}, {}
