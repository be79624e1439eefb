"""The victim of an attack: its model, which is the VLM unless a backbone was chosen, and how it trains."""

from typing import Any

import torch

from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.backbones.contrastive import Siglip, UnchosenSiglip
from bodhi_exp.backbones.encoder import BackboneLayer
from bodhi_exp.backbones.plain import as_backbone
from bodhi_exp.client.pipeline import Pipeline
from bodhi_exp.client.stages import Stages
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import require
from bodhi_exp.pruning.base import Policy
from bodhi_exp.redaction.base import Redaction
from bodhi_exp.training.paradigms import Centralized, Paradigm
from bodhi_exp.training.plan import Plan
from bodhi_exp.vlm.base import Vlm


def one_model(components: dict[str, Any], layer: str | None) -> dict[str, Any]:
    """Return a task's components without the model that is not under attack."""
    backbone = components["backbone"]
    unchosen = backbone is None or (isinstance(backbone, UnchosenSiglip) and backbone.name == Siglip.name)
    return components | {"backbone" if unchosen and layer is None else "vlm": None}


def victim_pipeline(
    vlm: Vlm | None,
    backbone: Any,
    layer: str | None,
    paradigm: Paradigm,
    *,
    policy: Policy,
    stages: Stages,
    cache: Cache,
    device: torch.device,
    seed: int,
    redaction: Redaction | None = None,
) -> Pipeline:
    """Return the client of a VLM in a paradigm or, with no VLM, that of a backbone's layer."""
    if vlm is not None:
        return paradigm.client(
            Pipeline(vlm.to(device), policy, stages, cache.with_memory(), seed, redaction=redaction)
        )
    advice = (
        "leave backbone out, or choose attack=reidentify, inversion or attribute with paradigm=centralized"
    )
    require(
        (
            isinstance(paradigm, Centralized),
            f"A backbone has no decoder for paradigm={paradigm.name}: {advice}.",
        )
    )
    encoder = BackboneLayer(as_backbone(backbone, device), layer, device)
    (pipeline := Pipeline(encoder, policy, stages, cache.with_memory(), seed, redaction=redaction)).check()
    return pipeline


def victim_plan(scenario: Scenario) -> Plan:
    """Return the plan by which a scenario's client trains. No model is loaded."""
    pipeline = scenario.pipeline
    return Plan(
        pipeline=pipeline, paradigm=scenario.paradigm, schedule=scenario.schedule,
        lora=scenario.lora.continuing(pipeline.adapter), folder=scenario.folder, settings={},
    )  # fmt: skip
