"""How often inversion and legibility find a leak in pure noise, or in a constant."""

from collections.abc import Iterator

import torch

from benchmarks.common import Row, coco_root, rate
from bodhi_exp.attacks.inversion import Inversion
from bodhi_exp.attacks.legibility import Legibility
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.backbones.timm_models import Timm
from bodhi_exp.client.spec import ClientSpec
from bodhi_exp.core.cache import Cache
from bodhi_exp.data.coco import Coco
from bodhi_exp.data.vqa.selection import questions_or_photos

SEEDS, SIDE = 15, 96


def measure() -> Iterator[Row]:
    images, cache = questions_or_photos(Coco(root=str(coco_root()))), Cache()
    backbone = Timm(name="timm/resnet18.a1_in1k", size=SIDE, device="cpu")
    for name, defence in {"pure noise": torch.randn_like, "a constant": torch.zeros_like}.items():
        client = ClientSpec(encoder=backbone, layer="layer2", mechanism=defence)
        scenarios = [
            Scenario(client.pipeline(cache, torch.device("cpu"), seed), images) for seed in range(SEEDS)
        ]
        for attack in (Inversion(side=SIDE, effort="quick"), Legibility(side=SIDE, effort="quick")):
            results = [attack.run(scenario) for scenario in scenarios]
            lead = sum(result.main.lead.value for result in results) / SEEDS
            improving = sum(result.log.still_improving for result in results)
            note = f"; mean lead {lead:.4f}; still improving in {improving}"
            alarms = [result.works for result in results]
            yield rate(f"{attack.title}: false alarms on {name}", alarms, 0.05, at_least=False, note=note)
