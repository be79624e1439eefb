"""Re-identification of real features behind defences that lose little, and behind overwhelming noise."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from benchmarks.common import ROOT, Row, coco_root
from benchmarks.defences import LOSE_LITTLE, overwhelming_noise
from bodhi_exp.attacks.reidentify import Reidentify
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.backbones.encoder import BackboneLayer
from bodhi_exp.backbones.timm_models import Timm
from bodhi_exp.client.pipeline import Pipeline
from bodhi_exp.client.stages import Stages
from bodhi_exp.core.cache import Cache
from bodhi_exp.data.coco import Coco
from bodhi_exp.data.vqa.selection import questions_or_photos
from bodhi_exp.vlm.smolvlm import SmolVlm


def measure() -> Iterator[Row]:
    photos = questions_or_photos(Coco(root=str(coco_root()), split="val2017", regions="none"))
    resnet = BackboneLayer(Timm(name="timm/resnet18.a1_in1k", device="cpu"), None, torch.device("cpu"))
    for name, encoder in {"ResNet-18": resnet, "SmolVLM": SmolVlm()}.items():
        plain = Scenario(Pipeline(encoder, cache=Cache(ROOT / "outputs/cache", memory=True)), photos)
        for defence in (*LOSE_LITTLE, overwhelming_noise):
            scenario = replace(plain, pipeline=replace(plain.pipeline, stages=Stages(defence)), control=plain)
            value, low, high = (score := Reidentify().run(scenario).main).estimate
            work, detail = (
                f"Top-1, {name}, {defence.__name__}",
                f"{low:.2f} to {high:.2f}, {len(photos)} images",
            )
            if defence is overwhelming_noise:
                yield Row(work, value, score.baseline, False, detail, benefit=low)
            else:
                yield Row(work, value, 0.9, True, detail)
