"""The attackers that learn and match, on the device and on the CPU."""

from collections.abc import Iterator

import torch
from torch import nn

from benchmarks.gpu.results import Check, Figure, Result
from benchmarks.gpu.workspace import CPU, Workspace
from bodhi_exp.attacks.inversion import Inversion
from bodhi_exp.attacks.legibility import Legibility
from bodhi_exp.attacks.reidentify import Reidentify
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.backbones.plain import PlainBackbone
from bodhi_exp.client.codecs import Codec
from bodhi_exp.client.spec import ClientSpec
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.streams import seeded_torch
from bodhi_exp.data.vqa.base import Question

_PICTURES = 24
# How far a score may fall short of the CPU's: other rounding sends a training run another way.
_SLACK = {"top1": 0.1, "psnr": 1.0, "digits": 0.05}


def _stem() -> nn.Module:
    """The first layers of a ResNet, whose every kind the pixel optimiser treats in a way of its own."""
    with seeded_torch(0, "stem"):
        layers = nn.Conv2d(3, 64, 7, 2, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        return nn.Sequential(*layers, nn.Conv2d(64, 128, 3, 2, 1))


def measure(space: Workspace) -> Iterator[Result]:
    side, images = space.sizes.siglip.side, [Question(one.name, one) for one in space.photos[:_PICTURES]]
    attacks = {
        "top1": Reidentify(),
        "psnr": Inversion(side=side, effort="quick", judge=space.model("DINOv2")),
        "digits": Legibility(effort="quick"),
    }

    def scored(name: str, device: torch.device) -> tuple[float, float]:
        client = ClientSpec(encoder=PlainBackbone(_stem(), side, str(device)), codec=Codec(bits=4))
        scenario, found = Scenario(client.pipeline(Cache(), device, 0), images), {}
        seconds = space.seconds(lambda: found.update(attacks[name].run(scenario).metrics()))
        return found[name], seconds

    for name, attack in attacks.items():
        (expected, on_cpu), (found, seconds) = scored(name, CPU), scored(name, space.device)
        yield Check(
            f"{attack.title}, {name} short of the CPU's {expected:.3g}", expected - found, _SLACK[name]
        )
        detail = f"{on_cpu / seconds:.1f} times as fast as the CPU's {on_cpu:.3g} s"
        yield Figure(f"{attack.title} of {len(images)} pictures", seconds, "s", detail)
