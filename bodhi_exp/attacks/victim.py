"""How the victim of an attack trains."""

from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.training.plan import Plan


def victim_plan(scenario: Scenario) -> Plan:
    """Return the plan by which a scenario's client trains. No model is loaded."""
    pipeline = scenario.vlm_pipeline
    return Plan(
        pipeline=pipeline, paradigm=scenario.paradigm, schedule=scenario.schedule,
        lora=scenario.lora.continuing(pipeline.adapter), folder=scenario.folder, settings={},
    )  # fmt: skip
