"""What a server sees and reads at each depth of four encoders. It measures no speed, and takes hours in all.

python -m benchmarks.seeing resnet18 resnet50 siglip dinov2   # or resnet18/layer2; a row for each defence
python -m benchmarks.seeing --defences rotation projection int8 -- resnet18/layer2
"""

import argparse
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.common import coco_root
from bodhi_exp.attacks.inversion import Inversion
from bodhi_exp.attacks.legibility import Legibility
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.backbones.contrastive import Siglip
from bodhi_exp.backbones.timm_models import Timm
from bodhi_exp.backbones.towers import Dinov2
from bodhi_exp.client.codecs import Codec
from bodhi_exp.client.spec import ClientSpec
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.devices import choose_device
from bodhi_exp.core.linear import principal_axes
from bodhi_exp.data.coco import Coco
from bodhi_exp.data.vqa.selection import questions_or_photos
from bodhi_exp.mechanisms.noise import Noise

MODELS = {
    "resnet18": (Timm(name="timm/resnet18.a1_in1k"), ["layer1", "layer2", "layer3", "layer4"]),
    "resnet50": (Timm(name="timm/resnet50.a1_in1k"), ["layer2", "layer3", "layer4"]),
    "siglip": (Siglip(), ["block1", "block6", "block12"]),
    "dinov2": (Dinov2(), ["block1", "block6", "block12"]),
}


def defences(tokens: torch.Tensor) -> dict[str, dict]:
    """Return each defence's part of a client, given some of the clean tokens."""
    centred, width = tokens - tokens.mean(dim=0), tokens.shape[1]
    axes, variances = principal_axes(centred, width)
    leading = axes[:, : int((variances.cumsum(0) < 0.99 * variances.sum()).sum()) + 1]
    rotation = torch.linalg.qr(torch.randn(width, width, generator=torch.Generator().manual_seed(0)))[0]

    def times(matrix):
        return {"mechanism": lambda features: features @ matrix.to(features)}

    return {
        "none": {},
        "int4": {"codec": Codec(bits=4)},
        "noise": {"mechanism": Noise(family="gaussian", scale=float(centred.std()))},
        "rotation": times(rotation),
        "projection": times(leading),
        "int8": {"codec": Codec(bits=8)},
    }


def row(scenario: Scenario, effort: str) -> list[str]:
    seen, read = (attack(effort=effort).run(scenario) for attack in (Inversion, Legibility))
    figures = seen.metrics() | read.metrics()

    def score(name: str) -> str:
        value, low, high, baseline = (figures[name + end] for end in ("", "_low", "_high", "_baseline"))
        return f"{value:.2f} [{low:.2f}, {high:.2f}]" + ("" if name == "digits" else f" / {baseline:.2f}")

    shown = [score("likeness"), score("likeness_region"), f"{figures['psnr']:.1f}", score("digits")]
    flags = [f"{name} works" for name, one in (("inversion", seen), ("legibility", read)) if one.works]
    flags += [
        f"{name} improving"
        for name, one in (("inversion", seen), ("legibility", read))
        if one.log.still_improving
    ]
    return [*shown, f"{figures['codes']:.2f}", str(figures["smallest_read"]), ", ".join(flags)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--defences", nargs="+", default=["none", "int4", "noise"])
    parser.add_argument("--effort", default="standard")
    options = parser.parse_args()
    images, device = questions_or_photos(Coco(root=str(coco_root()))), choose_device("auto")
    for wanted in options.models:
        name, _, only = wanted.partition("/")
        backbone, layers = MODELS[name]
        for layer in [only] if only else layers:
            with TemporaryDirectory() as folder:
                plain, cache = ClientSpec(encoder=backbone, layer=layer), Cache(Path(folder))
                clean = Scenario(plain.pipeline(cache, device, 0), images)
                tokens = torch.cat(
                    [clean.pipeline.view(p).encoded.tokens for p in plain.stages().public.pictures()]
                )
                for defence in options.defences:
                    client = replace(plain, **defences(tokens.float())[defence])
                    cells = row(Scenario(client.pipeline(cache, device, 0), images), options.effort)
                    print("|", " | ".join([name, layer, defence, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
