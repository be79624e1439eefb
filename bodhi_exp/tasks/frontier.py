"""The frontier: accuracy, bytes, compute and leakage for every defence."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import pandas as pd

from bodhi_exp.attacks.base import Attack, FeatureAttack
from bodhi_exp.attacks.comparison import Comparison, Row, around_mechanism
from bodhi_exp.attacks.defences import Defence, SharedPruner, with_the_runs_own
from bodhi_exp.attacks.identity import Identity
from bodhi_exp.attacks.probing.labels import in_words
from bodhi_exp.attacks.probing.utility import choose_target, probe
from bodhi_exp.attacks.readout import Readout
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.victim import one_model, victim_pipeline
from bodhi_exp.client.codecs import Codec
from bodhi_exp.client.evaluator import Evaluator
from bodhi_exp.client.pipeline import Pipeline
from bodhi_exp.client.stages import Stages
from bodhi_exp.core.concepts import concept_list
from bodhi_exp.core.errors import InputError, at_least, fraction, require
from bodhi_exp.core.identity import digest
from bodhi_exp.core.progress import console, warn
from bodhi_exp.data.images import jpeg_bytes
from bodhi_exp.data.photos import PhotoSource
from bodhi_exp.data.plants import SECRET, Plant, planted
from bodhi_exp.data.vqa.base import Question, QuestionSource
from bodhi_exp.data.vqa.selection import per_image, questions_of, questions_or_photos
from bodhi_exp.mechanisms.noise import Noise, NoNoise
from bodhi_exp.pruning.base import Policy
from bodhi_exp.pruning.baselines import KeepAll
from bodhi_exp.pruning.dtp import Trained
from bodhi_exp.redaction.base import Redaction
from bodhi_exp.reporting.frontier import frontier_page
from bodhi_exp.reporting.tradeoffs import Leak, Usefulness
from bodhi_exp.sensitivity.head_data import SensitivityData
from bodhi_exp.tasks.base import Context, Metric, Outcome, ready
from bodhi_exp.tasks.train_dtp import STUDENT, train_dtp
from bodhi_exp.tasks.unused import Unused, because
from bodhi_exp.training.adapters import Lora
from bodhi_exp.training.paradigms import Paradigm
from bodhi_exp.training.run import Run
from bodhi_exp.training.schedule import Schedule
from bodhi_exp.training.tuning import cached_adapter
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.memory import memory_gb
from bodhi_exp.vlm.questions import check_questions

# A client, its paradigm, the noise that it declares, and any run that tunes it first.
_Setting = tuple[Pipeline, Paradigm, Noise | NoNoise | None, Run | None]


def prepare(**components: Any) -> dict[str, Any]:
    """Drop the model that is not under attack."""
    return one_model(components, components["layer"])


def unused(
    vlm: Vlm | None, pruning: SharedPruner, defences: Mapping[str, Any], mechanism: Any, **arguments: Any
) -> dict[str, Unused]:
    """Return the settings that these arguments leave unused."""
    chosen = [defence for defence in defences.values() if isinstance(defence, Defence)]
    prunes = vlm is not None and any(defence.needs_pruner for defence in chosen)
    shared = Stages.of(mechanism, arguments["codec"], None)
    fitted = shared.may_use_public or any(
        d.codec or d.mechanism is not None or d.denoise or d.regulariser for d in chosen
    )
    fitted |= any(isinstance(attack, Readout) for attack in arguments["attacks"].values())
    tunes = vlm is not None and any(defence.is_tuned for defence in chosen)
    budget = ("epsilon", "c", "scale", "calibration", "delta", "adjacency")
    scaled = [f"{part}.{name}" for part in ("mechanism", "reference") for name in budget]
    noisy = any(defence.noise for defence in chosen)
    return {
        **because(
            "the defences set the noise, as multiples of the tokens' spread",
            *scaled,
            when=isinstance(mechanism, Noise),
        ),
        **because(
            "no defence adds noise", "mechanism", "reference", when=not noisy and isinstance(mechanism, Noise)
        ),
        **because("no defence is tuned", "schedule", "lora", "task.tuning_share", when=not tunes),
        **because("no defence has a trained pruner", "pruning", when=not prunes),
        **because("no pruner is trained", "sensitivity_data", when=not prunes or pruning.checkpoint),
        **because("no codec or stage takes statistics", "public_images", when=not fitted),
        **because("the backbone is attacked in its place", "vlm", "task.batch_size", when=vlm is None),
    }


def frontier(
    context: Context,
    *,
    vlm: Vlm | None,
    dataset: QuestionSource | PhotoSource,
    sensitivity_data: SensitivityData,
    pruning: SharedPruner,
    mechanism: Any,
    reference: Noise | NoNoise,
    paradigm: Paradigm,
    defences: Mapping[str, Defence | None],
    attacks: Mapping[str, Attack | None],
    backbone: Any = None,
    layer: str | None = None,
    plant: Plant | None = None,
    redaction: Redaction | None = None,
    codec: Codec | None = None,
    schedule: Schedule | None = None,
    lora: Lora | None = None,
    public_images: str | None = None,
    concepts: str | Sequence[str] = ("person",),
    target: str = "auto",
    questions_per_image: int | None = 1,
    folds: int = 2,
    batch_size: int = 32,
    tuning_share: float = 0.5,
    timed_questions: int = 1,
) -> Outcome:
    """Attack the undefended client, and then every defence with the attacks that worked.

    `conf/task/frontier.yaml` explains the options.
    """
    require(
        at_least("task.questions_per_image", 1 if questions_per_image is None else questions_per_image, 1),
        at_least("task.batch_size", batch_size, 1),
        at_least("task.timed_questions", timed_questions, 0),
        fraction("task.tuning_share", tuning_share, 0.5),
        (
            vlm is None or target == "auto",
            "task.target is for a backbone's probe: a VLM is scored on its answers.",
        ),
    )
    shared = Stages.of(mechanism, codec, public_images)
    chosen = with_the_runs_own(defences, shared, reference, redaction, on_vlm=vlm is not None)
    available = questions_or_photos(dataset) if vlm is None else questions_of(dataset, "all")
    tunes = any(defence.is_tuned for defence in chosen.values())
    lessons, available = _set_aside(planted(available, plant, context.seed), tuning_share if tunes else 0)
    questions = per_image(available, questions_per_image, context.seed)
    if vlm:
        check_questions(vlm, [*lessons, *questions])
    client = victim_pipeline(
        vlm, backbone, layer, paradigm,
        policy=KeepAll(), stages=Stages(public=shared.public), cache=context.cache, device=context.device,
        seed=context.seed,
    )  # fmt: skip
    plain = Scenario(
        client, questions, context.folder, concept_list(concepts), folds, paradigm=paradigm, plant=plant
    )
    active = _applicable({name: attack for name, attack in attacks.items() if attack is not None}, plain)
    probed = None if vlm else choose_target(plain, target)
    comparison = Comparison(plain, active, Evaluator(questions, batch_size), probed, timed_questions)

    def built(defence: Defence, policy: Policy, deviation: float | None) -> _Setting:
        """Return a setting that has been checked. Nothing is loaded."""
        stages, declared = defence.stages(deviation, shared, reference)
        own, run = defence.paradigm or paradigm, None
        pipeline = replace(client, policy=policy, stages=stages, redaction=defence.redaction)
        (pipeline := own.client(pipeline) if vlm else pipeline).check()
        pipeline.check_photos([question.photo for question in (*lessons, *questions)])
        for attack in active.values():
            Attack.check(attack, replace(plain, paradigm=own))
        if defence.is_tuned:
            training: dict[str, Any] = {"schedule": schedule or Schedule(), "lora": lora or Lora()}
            run = Run.of(
                lessons, pipeline, context.folder, paradigm=own, regulariser=defence.regulariser, **training
            )
        return pipeline, own, declared, run

    for defence in chosen.values():
        built(
            defence,
            defence.pruning if isinstance(defence.pruning, Policy) else KeepAll(),
            1.0 if defence.noise else None,
        )
        if pruning.checkpoint or not defence.needs_pruner:
            for _, policy, _ in defence.strengths(pruning):
                replace(client, policy=policy).check()
    facts: dict[str, float] = {"images": len(plain.images), "questions": len(questions)}
    facts |= {"tuning_questions": len(lessons)} if tunes else {}
    if context.dry_run:
        plan = (
            f"The defences are {', '.join(chosen) or 'none'}.",
            f"The attacks are {', '.join(active) or 'none'}.",
        )
        return ready(facts, memory_gb(vlm, copies=1 + 2 * tunes, questions=questions) if vlm else None, *plan)

    if vlm and pruning.checkpoint is None and any(defence.needs_pruner for defence in chosen.values()):
        assert isinstance(dataset, QuestionSource)
        encoders: dict[str, Any] = {
            n: v for n in ("text_encoder", "patch_encoder") if (v := getattr(pruning, n))
        }
        # No labelled image has a plant.
        known = [name for name in plain.concepts if name != SECRET] or ["person"]
        trained = train_dtp(
            context, vlm, dataset, sensitivity_data, known, folds=folds, **encoders, **STUDENT
        )
        pruning = replace(pruning, checkpoint=str(trained.metrics["checkpoint"]))
    settings = [(name, d, *strength) for name, d in chosen.items() for strength in d.strengths(pruning)]
    for *_, policy, _ in settings:
        replace(client, policy=policy).check()
    learned = [policy.trained for *_, policy, _ in settings if isinstance(policy, Trained)]
    facts["questions_on_pruner_images"] = sum(any(c.has_seen(q.origin) for c in learned) for q in questions)
    facts["spread"] = float(around_mechanism(client, plain.images)[0].float().var(dim=0).mean().sqrt())
    facts["jpeg_bytes"] = fmean(jpeg_bytes(image.photo.load()) for image in plain.images)
    usefulness = _usefulness(comparison)
    facts["accuracy_question_only" if vlm else "accuracy_baseline"] = usefulness.baseline
    for finding in comparison.controls.values():
        facts |= {
            name: value for name, value in finding.result.metrics().items() if name == "auc_question_only"
        }

    leaks = [Leak(name, f.attack, s) for name, f in comparison.controls.items() for s in f.controls.values()]
    leaks.sort(
        key=lambda leak: not (plant and isinstance(leak.attack, Readout | Identity))
    )  # the secret first
    rows: list[Row] = [{"defence": "none", "strength": "", "tuned": False} | comparison.undefended()]
    for name, defence, label, policy, ratio in settings:
        console.print(f"Setting {len(rows)} of {len(settings)}: {name} {label}")
        pipeline, own, declared, run = built(defence, policy, ratio and ratio * facts["spread"])
        scenario = comparison.scenario_of(
            replace(pipeline, adapter=cached_adapter(run) if run else None), paradigm=own
        )
        named = {"defence": name + pipeline.policy.caveat, "strength": label, "tuned": bool(run)}
        rows.append(named | comparison.row(scenario, declared))
    working = {leak.name for leak in leaks if leak.undefended.works}
    metrics: dict[str, Metric] = {**facts, "settings": len(rows), "working_attacks": len(working)}
    metrics |= {name: rows[0][name] for name in ("accuracy", "bytes", *(leak.column for leak in leaks))}
    setting = [f"The model is {client.encoder.title}."]
    setting += [f"Every defence that has no codec of its own uses {shared.codec.label}."] * shared.has_codec
    setting += (
        [f"Every defence that has no redaction of its own uses {redaction.label}."] if redaction else []
    )
    return Outcome(
        metrics | {"model": client.encoder.title},
        frontier_page(pd.DataFrame(rows), leaks, facts, usefulness, setting),
        ["settings", "working_attacks", "images", "questions"],
    )


def _usefulness(comparison: Comparison) -> Usefulness:
    plain, target = comparison.plain, comparison.target
    if isinstance(plain.pipeline.encoder, Vlm):
        return Usefulness("Accuracy", "question only", comparison.blind["score"].mean())
    baseline, about = (probe(plain, target).baseline, in_words(target, plain)) if target else (math.nan, "")
    return Usefulness("Linear probe's accuracy", "commonest class", baseline, about)


def _applicable(attacks: Mapping[str, Attack], scenario: Scenario) -> dict[str, Attack]:
    """Refuse a wrong pairing. An attack that only lacks labels in this data set is left out, with a warning."""
    usable = {}
    for name, attack in attacks.items():
        Attack.check(attack, scenario)
        one_layer = not isinstance(attack, FeatureAttack) or attack.layer is None
        require((one_layer, f"task.attacks.{name} names a layer, and all attacks share one: set layer=NAME."))
        try:
            attack.check(scenario)
            usable[name] = attack
        except InputError as error:
            warn(f"task.attacks.{name} is left out. {error}")
    return usable


def _set_aside(questions: Sequence[Question], share: float) -> tuple[list[Question], list[Question]]:
    """Return the questions about a share of the images, and those about the others."""
    images = sorted({question.origin for question in questions}, key=lambda origin: digest("tuning", origin))
    aside = set(images[: math.ceil(share * len(images))])
    return [q for q in questions if q.origin in aside], [q for q in questions if q.origin not in aside]
