"""YOLO detectors through Ultralytics: the pyramid levels that enter the head, and its detections."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from bodhi_exp.backbones.base import LoadedModel, Pretrained
from bodhi_exp.backbones.detr import DetectorSize, corners
from bodhi_exp.core.constraints import Count
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.extras import missing_extra
from bodhi_exp.core.hub import download, is_hub_name
from bodhi_exp.core.identity import file_digest

_DETECTIONS = 1000


def _ultralytics() -> Any:
    # Offline, it neither probes the network on import nor sends usage events.
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    os.environ.setdefault("ULTRALYTICS_SAFE_LOAD", "true")
    try:
        from ultralytics.nn import tasks
    except ImportError as error:
        raise missing_extra("backbone=yolo", "yolo", f"{error}; Ultralytics is AGPL-3.0") from None
    return tasks


@dataclass(frozen=True, kw_only=True)
class Yolo(Pretrained):
    """A YOLO detector. `name` is a `.pt` file, or a folder or Hub repository that holds exactly one."""

    size: DetectorSize = 640
    batch_size: Count = field(default=4, compare=False)

    @cached_property
    def _file(self) -> Path:
        path = Path(self.name).expanduser()
        if is_hub_name(self.name) and path.suffix != ".pt":
            path = download(self.name, ["*.pt"])
        files = [path] if path.is_file() else sorted(path.glob("*.pt"))
        if len(files) != 1:
            raise InputError(f"backbone.name={self.name} must be a .pt file, or a folder with just one.")
        return files[0]

    def fingerprint(self) -> str:
        return file_digest(self._file)

    def labels(self) -> list[str]:
        """Return the class name of each column of `confidences`."""
        names = self.network.module.names
        return [str(names[index]) for index in range(len(names))]

    def load(self) -> LoadedModel:
        tasks = _ultralytics()
        model, _ = tasks.load_checkpoint(str(self._file))
        require((isinstance(model.model[-1], tasks.Detect), f"{self.name} is not a YOLO detector."))
        # An end-to-end head would otherwise keep one class per box and drop the rest.
        model.model[-1].postprocess = lambda predictions: predictions.transpose(1, 2)
        return LoadedModel(model, (self.size, self.size), (0.0,), (1.0,))

    def forward(self, pixels: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        head = self.network.module.model[-1]
        levels: list[Tensor] = []
        with head.register_forward_pre_hook(lambda _, inputs: levels.extend(inputs[0])):
            output = self.network.module(pixels)
        while not isinstance(output, Tensor):
            output = output[0]
        anchors = output[:, : 4 + head.nc].transpose(1, 2)
        best = anchors[..., 4:].amax(dim=-1).topk(min(_DETECTIONS, anchors.shape[1])).indices
        kept = anchors.take_along_dim(best[..., None], dim=1)
        boxes = kept[..., :4] if head.end2end or head.xyxy else corners(kept[..., :4])
        names = [f"P{(self.size // level.shape[-1]).bit_length() - 1}" for level in levels]
        layers = {name: level.permute(0, 2, 3, 1) for name, level in zip(names, levels, strict=True)}
        return layers, {"boxes": boxes / self.size, "confidences": kept[..., 4:]}
