"""How often two seeds of one model trip `worse_than`, and how often taking its noise away does."""

from collections.abc import Iterator
from itertools import permutations, product

import torch

from benchmarks.common import Row, coco_root
from bodhi_exp.attacks.base import Attack
from bodhi_exp.attacks.legibility import Legibility
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.conclusion import judge
from bodhi_exp.attacks.scoring.gate import rises
from bodhi_exp.attacks.selection import built_in_attacks
from bodhi_exp.backbones.timm_models import Timm
from bodhi_exp.client.spec import ClientSpec
from bodhi_exp.core.cache import Cache
from bodhi_exp.data.coco import Coco
from bodhi_exp.data.vqa.selection import questions_or_photos
from bodhi_exp.mechanisms.noise import Noise

SEEDS, SIDE = 10, 96


def measure() -> Iterator[Row]:
    images, cache = questions_or_photos(Coco(root=str(coco_root()))), Cache()
    backbone = Timm(name="timm/resnet18.a1_in1k", size=SIDE, device="cpu")

    def results(attacks: dict[str, Attack], mechanism: Noise | None) -> list[dict]:
        client, found = ClientSpec(encoder=backbone, layer="layer2", mechanism=mechanism), []
        for seed in range(SEEDS):
            scenario, metrics = Scenario(client.pipeline(cache, torch.device("cpu"), seed), images), {}
            for name, attack in attacks.items():
                finding = judge(attack, scenario, attack.run(scenario), {})  # the gate needs no control
                metrics |= {f"{name}_{key}": value for key, value in finding.metrics.items()}
            found.append(metrics)
        return found

    known = built_in_attacks(SIDE, "quick")
    defaults = {name: known[name] for name in ("reidentify", "inversion", "legibility")}
    seeds = {
        "no defence": results(defaults, None),
        "noise": results(defaults, Noise(family="gaussian", scale=1.0)),
        "legibility alone, standard effort": results({"legibility": Legibility()}, None),
    }
    for name, runs in seeds.items():
        trips = [bool(rises(*pair)) for pair in permutations(runs, 2)]
        detail = f"{sum(trips)} of {len(trips)} pairs, which share their runs"
        yield Row(f"Two seeds trip the gate: {name}", sum(trips) / len(trips), 0.05, False, detail)
    trips = [bool(rises(*pair)) for pair in product(seeds["no defence"], seeds["noise"])]
    print(f"Taking the noise away trips the gate in {sum(trips)} of {len(trips)} pairs.")
