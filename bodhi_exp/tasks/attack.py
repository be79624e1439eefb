"""Run one attack against a defence, and against the same client without it."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import torch

from bodhi_exp.attacks.base import Attack, FeatureAttack
from bodhi_exp.attacks.messages.replay import check_recording, replaying
from bodhi_exp.attacks.readout import Readout
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.conclusion import LEAKS, measure
from bodhi_exp.attacks.victim import one_model, victim_pipeline
from bodhi_exp.client.codecs import Codec
from bodhi_exp.client.stages import Place, Stages
from bodhi_exp.core.code import code_digest
from bodhi_exp.core.concepts import concept_list
from bodhi_exp.core.errors import require
from bodhi_exp.core.identity import describe, digest
from bodhi_exp.data.photos import PhotoSource, scale_metrics
from bodhi_exp.data.plants import Plant, planted
from bodhi_exp.data.recording import ServerRecording
from bodhi_exp.data.vqa.base import QuestionSource
from bodhi_exp.data.vqa.selection import questions_or_photos
from bodhi_exp.pruning.base import Policy
from bodhi_exp.redaction.base import Redaction
from bodhi_exp.redaction.shares import REDACTION_HEADLINE, redaction_shares
from bodhi_exp.reporting.attack import attack_page
from bodhi_exp.tasks.base import Context, Outcome, ready
from bodhi_exp.tasks.unused import Unused, because, of_stages
from bodhi_exp.training.adapters import Lora
from bodhi_exp.training.paradigms import Paradigm, Split, UShaped
from bodhi_exp.training.schedule import Schedule
from bodhi_exp.vlm.adapters import Adapter
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.memory import memory_gb
from bodhi_exp.vlm.questions import check_questions

_TRAINING = ("paradigm", "schedule", "lora")


def _layer(attack: Attack) -> str | None:
    return attack.layer if isinstance(attack, FeatureAttack) else None


def prepare(**components: Any) -> dict[str, Any]:
    """Drop the model that is not under attack, and open the adapter and the recording."""
    components = one_model(components, _layer(components["attack"]))
    adapter, recording = components["adapter"], components["recording"]
    problem = (
        "A backbone has no adapter or recording: leave those out, or leave out backbone and attack.layer."
    )
    require((components["vlm"] is not None or (adapter is None and recording is None), problem))
    if recording is not None:
        recording = ServerRecording(recording)
        first, *second = recording.manifest["cuts"]
        components["paradigm"] = UShaped(cut=first, second_cut=second[0]) if second else Split(cut=first)
        tuned = recording.folder.parent / "adapter"
        adapter = adapter or (tuned if (tuned / "adapter_config.json").is_file() else None)
    return components | {"recording": recording, "adapter": adapter and Adapter.load(adapter)}


def unused(
    attack: Attack, vlm: Vlm | None, adapter: Any, recording: Any, **arguments: Any
) -> dict[str, Unused]:
    """Return the settings that these arguments leave unused."""
    training = [f"{part}.{field.name}" for part in _TRAINING for field in fields(arguments[part])]
    read = (*attack.training_settings(tuned=adapter is not None), "paradigm.cut", "paradigm.second_cut")
    idle = [name for name in training if name not in read and name.partition(".")[0] not in read]
    idle += [part for part in ("schedule", "lora") if not any(name.startswith(part) for name in read)]
    stages, asks = of_stages(**arguments), isinstance(attack, Readout)
    if practises := isinstance(attack, Readout) and attack.reads_codes(arguments["plant"]):
        stages.pop("public_images", None)
    return stages | {
        **because("no code is read", "attack.practice", "attack.epochs", when=asks and not practises),
        **because("this attack trains no victim with it", *idle),
        **because("the recording decides it", "paradigm", when=recording is not None),
        **because("the backbone is attacked in its place", "vlm", when=vlm is None),
    }


def attack(
    context: Context,
    *,
    attack: Attack,
    dataset: QuestionSource | PhotoSource,
    vlm: Vlm | None,
    backbone: Any,
    pruning: Policy,
    mechanism: Any,
    paradigm: Paradigm,
    schedule: Schedule,
    lora: Lora,
    plant: Plant | None = None,
    redaction: Redaction | None = None,
    noise_regions: Redaction | None = None,
    denoise: bool = False,
    codec: Codec | None = None,
    public_images: str | None = None,
    adapter: Adapter | str | None = None,
    recording: ServerRecording | str | None = None,
    concepts: str | Sequence[str] = ("person",),
    noise_at: Place = "tokens",
    folds: int = 2,
    queries: int = 1,
    fail_on_violation: bool = False,
) -> Outcome:
    """Attack the VLM or, with none, the backbone. `conf/task/attack.yaml` explains the options."""
    assert not isinstance(adapter, str) and not isinstance(recording, str)  # `prepare` has opened them
    pipeline = victim_pipeline(
        vlm, backbone, _layer(attack), paradigm, policy=pruning,
        stages=Stages.of(mechanism, codec, public_images, noise_at, noise_regions, denoise), redaction=redaction,
        cache=context.cache, device=context.device, seed=context.seed,
    )  # fmt: skip
    questions, names = planted(questions_or_photos(dataset), plant, context.seed), concept_list(concepts)
    if vlm and (pipeline.cut or isinstance(attack, Readout) or not isinstance(attack, FeatureAttack)):
        check_questions(vlm, questions)  # the other attacks give the model no question
    if vlm and adapter:
        adapter.check(vlm)
    pipeline.check_photos(photos := [question.photo for question in questions])
    scenario = Scenario(
        replace(pipeline, adapter=adapter), questions, context.folder, names, folds,
        paradigm=paradigm, schedule=schedule, lora=lora, queries=queries, plant=plant,
    )  # fmt: skip
    attack.check(check_recording(scenario, recording) if recording else scenario)
    if context.dry_run:
        return ready(
            {"images": len(scenario.images), "questions": len(questions)},
            memory_gb(vlm, copies=3, questions=questions) if vlm else None,
        )

    scenario = replaying(scenario, recording) if recording else scenario
    lora_weights = adapter and adapter.without_stages().fingerprint()
    victim = [dataset, plant, pipeline.encoder, paradigm, schedule, lora, lora_weights, names]
    causes = describe([attack, *victim, folds, queries, pipeline.stages.public.fingerprint()])
    code = code_digest(measure, victim_pipeline, questions_or_photos, planted)
    finding = measure(
        attack, scenario, digest(causes, code, context.seed, context.device.type, torch.__version__)
    )
    name = finding.result.main.name
    return Outcome(
        finding.metrics
        | redaction_shares(redaction, photos, names, pipeline.cache)
        | scale_metrics(photos)
        | {"model": pipeline.encoder.title},
        attack_page(finding, scenario),
        [
            "conclusion",
            name,
            f"{name}_baseline",
            f"{name}_ceiling",
            f"{name}_undefended",
            f"{name}_region",
            *(other for other in attack.highlights if other != name),
            "bytes",
            *REDACTION_HEADLINE,
        ],
        violation=fail_on_violation and finding.conclusion == LEAKS,
    )
