"""How long the default `measure_leakage` takes on ResNet-18's layer2, behind noise, with 48 pictures."""

from collections.abc import Iterator

import timm
import torch
from torchvision.transforms import Normalize

import bodhi_exp
from benchmarks.common import Row, coco_root, seconds

BOUNDS = {"standard": 200, "quick": 35}  # in seconds, on two cores with bfloat16


def measure() -> Iterator[Row]:
    images = sorted((coco_root() / "val2017").glob("*.jpg"))[:48]
    classifier = timm.create_model("resnet18.a1_in1k", pretrained=True)
    model = torch.nn.Sequential(Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), classifier)

    def noise(features: torch.Tensor) -> torch.Tensor:
        return features + 0.5 * torch.randn_like(features)

    for effort in reversed(BOUNDS):
        taken = seconds(
            lambda e=effort: bodhi_exp.measure_leakage(model, images, noise, effort=e, layer="layer2")
        )
        yield Row(
            f"Seconds for measure_leakage, effort={effort}", taken, BOUNDS[effort], False, "48 pictures"
        )
