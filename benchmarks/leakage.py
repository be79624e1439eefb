"""What the parts of `measure_leakage` cost beside the encoder's own passes."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import Normalize

from benchmarks.common import Row, best_times, coco_root
from bodhi_exp.attacks.learning import fast_precision
from bodhi_exp.attacks.pixels.optimisation import PixelOptimiser
from bodhi_exp.attacks.scenario import Scenario, requests_of
from bodhi_exp.backbones.base import IMAGENET_MEAN, IMAGENET_STD
from bodhi_exp.client.pipeline import Request
from bodhi_exp.data.pictures import Picture
from bodhi_exp.tasks.study import Study

_STEPS, _CPU = 20, torch.device("cpu")


def resnet(name: str, **options: object) -> nn.Module:
    model = timm.create_model(f"{name}.a1_in1k", pretrained=True, **options)
    return nn.Sequential(Normalize(IMAGENET_MEAN, IMAGENET_STD), model).eval()


def pictures() -> list[Path]:
    return sorted((coco_root() / "val2017").glob("*.jpg"))[:48]


def noise(scale: float) -> Callable[[Tensor], Tensor]:
    return lambda features: features + scale * torch.randn_like(features)


def _scenario(model: nn.Module, images: Sequence[Path], layer: str | None = None) -> Scenario:
    study = Study.of(model, images, {}, None, None, "cpu")
    return study.scenario(study.client(layer, None), 0)


def _encoding(name: str, images: Sequence[Path]) -> Row:
    """From the files to the messages. The bare pass starts from tensors, at its best size of batch."""
    model, pixels = resnet(name, num_classes=0, global_pool=""), torch.rand(len(images), 3, 224, 224)
    scenarios = [_scenario(model, images) for _ in range(3)]
    for (
        scenario
    ) in scenarios:  # the model's fingerprint and its trial of batches are paid once, whatever follows
        scenario.pipeline.encode_ahead([Request.of_picture(Picture.of(Image.new("RGB", (1, 1))), "")])

    def send() -> None:
        scenario = scenarios.pop()
        scenario.as_sent(scenario.images)

    @torch.no_grad()
    def forward(size: int) -> None:
        deque(map(model, pixels.split(size)), 0)

    ours, *bare = best_times(send, *(partial(forward, size) for size in (4, 16)))
    detail = f"{ours:.2f} s, {min(bare):.2f} s"
    return Row(f"Encoding with {name}, share of the bare throughput", min(bare) / ours, 0.9, True, detail)


def _pixel_steps(images: Sequence[Path]) -> Iterator[Row]:
    model = resnet("resnet18")
    scenario = _scenario(model, images[:12], "layer2")
    view = scenario.view(requests_of(scenario.images[4:]), scenario.intercept(scenario.images[:4]))
    own, pixels = list(view.practise(view.public)), torch.rand(4, 3, 224, 224)
    optimiser = PixelOptimiser(view.white_box(), view.common_grid(), own, own)
    front = nn.Sequential(model[0], *list(model[1].children())[:6])

    def passes(*, as_attacker: bool) -> None:
        layout = torch.channels_last if as_attacker else torch.contiguous_format
        batch = pixels.clone(memory_format=layout).requires_grad_()
        for _ in range(_STEPS):
            with fast_precision(_CPU) if as_attacker else torch.enable_grad():
                output = front(batch)
            torch.autograd.grad(output.float().square().sum(), batch)

    ours, *bare = best_times(
        lambda: optimiser(list(pixels), list(view.intercepted), _STEPS),
        partial(passes, as_attacker=False),
        partial(passes, as_attacker=True),
    )
    for kind, taken in zip(
        ("as the model is given", "in the attacker's precision and layout"), bare, strict=True
    ):
        detail = f"{1e3 * ours / _STEPS:.0f} ms, {1e3 * taken / _STEPS:.0f} ms"
        yield Row(f"A step on the pixels, times the bare passes {kind}", ours / taken, 1.15, False, detail)


def measure() -> Iterator[Row]:
    images = pictures()
    yield _encoding("resnet50", images)
    yield _encoding("resnet18", images)
    yield from _pixel_steps(images)
