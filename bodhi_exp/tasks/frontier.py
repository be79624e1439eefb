"""Prune, add noise, or both? Accuracy, bytes and leakage for every defence."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import torch

from bodhi_exp.attacks.base import Attack, FeatureAttack
from bodhi_exp.attacks.conclusion import Finding, judge, main_scores, measure
from bodhi_exp.attacks.defences import Defence, SharedPruner, with_the_runs_own
from bodhi_exp.attacks.labels import in_words
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.utility import choose_target, probe
from bodhi_exp.attacks.victim import one_model, victim_pipeline
from bodhi_exp.audit.features import verdict_on
from bodhi_exp.client.codecs import Codec
from bodhi_exp.client.evaluator import Evaluator
from bodhi_exp.client.pipeline import Pipeline, Request
from bodhi_exp.client.stages import Stages
from bodhi_exp.core.concepts import concept_list
from bodhi_exp.core.errors import InputError, at_least, require
from bodhi_exp.core.intervals import Estimate, clustered_rate
from bodhi_exp.core.progress import console, warn
from bodhi_exp.data.photos import PhotoSource
from bodhi_exp.data.vqa.base import Question, QuestionSource
from bodhi_exp.data.vqa.selection import per_image, questions_of, questions_or_photos
from bodhi_exp.mechanisms.noise import Noise, NoNoise
from bodhi_exp.pruning.baselines import KeepAll
from bodhi_exp.pruning.dtp import Trained
from bodhi_exp.reporting.frontier import Leak, Usefulness, frontier_page
from bodhi_exp.sensitivity.head_data import SensitivityData
from bodhi_exp.tasks.base import Context, Metric, Outcome, ready
from bodhi_exp.tasks.train_dtp import train_dtp
from bodhi_exp.tasks.unused import Unused, because
from bodhi_exp.training.paradigms import Paradigm
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.memory import memory_gb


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
    fitted = shared.may_use_public or any(d.codec is not None or d.mechanism is not None for d in chosen)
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
    codec: Codec | None = None,
    public_images: str | None = None,
    concepts: str | Sequence[str] = ("person",),
    target: str = "auto",
    questions_per_image: int | None = 1,
    folds: int = 2,
    batch_size: int = 32,
) -> Outcome:
    """Attack the undefended client, and then every defence with the attacks that worked.

    `conf/task/frontier.yaml` explains the options.
    """
    require(
        at_least("task.questions_per_image", 1 if questions_per_image is None else questions_per_image, 1),
        at_least("task.batch_size", batch_size, 1),
        (
            vlm is None or target == "auto",
            "task.target is for a backbone's probe: a VLM is scored on its answers.",
        ),
    )
    shared = Stages.of(mechanism, codec, public_images)
    chosen = with_the_runs_own(defences, shared, reference, on_vlm=vlm is not None)
    available = questions_or_photos(dataset) if vlm is None else questions_of(dataset, "all")
    questions = per_image(available, questions_per_image, context.seed)
    client = victim_pipeline(
        vlm, backbone, layer, paradigm,
        policy=KeepAll(), stages=Stages(), cache=context.cache, device=context.device, seed=context.seed,
    )  # fmt: skip
    plain = Scenario(client, questions, context.folder, concept_list(concepts), folds, paradigm=paradigm)
    active = _applicable({name: attack for name, attack in attacks.items() if attack is not None}, plain)
    probed = None if vlm else choose_target(plain, target)
    facts: dict[str, float] = {"images": len(plain.images), "questions": len(questions)}
    if context.dry_run:
        return ready(facts, memory_gb(vlm) if vlm else None)

    if vlm and pruning.checkpoint is None and any(defence.needs_pruner for defence in chosen.values()):
        assert isinstance(dataset, QuestionSource)
        encoders: dict[str, Any] = {
            n: v for n in ("text_encoder", "patch_encoder") if (v := getattr(pruning, n))
        }
        trained = train_dtp(context, vlm, dataset, sensitivity_data, concepts, folds=folds, **encoders)
        pruning = replace(pruning, checkpoint=str(trained.metrics["checkpoint"]))
    settings = [(name, d, *strength) for name, d in chosen.items() for strength in d.strengths(pruning)]
    for *_, policy, _ in settings:
        replace(client, policy=policy).check()
    learned = [policy.trained for *_, policy, _ in settings if isinstance(policy, Trained)]
    facts["questions_on_pruner_images"] = sum(any(c.has_seen(q.content) for c in learned) for q in questions)
    facts["spread"] = float(_around_mechanism(client, plain.images)[0].float().var(dim=0).mean().sqrt())
    evaluator = Evaluator(questions, batch_size)
    if vlm:
        facts["accuracy_question_only"] = max(run["score"].mean() for run in evaluator.question_only(client))
        usefulness = Usefulness("Accuracy", "question only", facts["accuracy_question_only"])
    else:
        facts["accuracy_baseline"] = probe(plain, probed).baseline if probed else torch.nan
        about = in_words(probed, plain) if probed else ""
        usefulness = Usefulness(
            "Linear probe's accuracy", "commonest class", facts["accuracy_baseline"], about
        )

    controls = {name: measure(attack, plain) for name, attack in active.items()}
    for finding in controls.values():
        facts |= {
            name: value for name, value in finding.result.metrics().items() if name == "auc_question_only"
        }
    leaks = [Leak(name, f.attack, score) for name, f in controls.items() for score in f.controls.values()]
    working = {leak.name: leak.attack for leak in leaks if leak.undefended.works}
    rows = [
        {"defence": "none", "strength": "", "verdict": "no noise"}
        | _figures(plain, controls, evaluator, probed)
    ]
    for name, defence, label, policy, ratio in settings:
        console.print(f"Setting {len(rows)} of {len(settings)}: {name} {label}")
        stages, declared = defence.stages(ratio and ratio * facts["spread"], shared, reference)
        scenario = replace(plain, pipeline=replace(client, policy=policy, stages=stages), control=plain)
        findings = {
            n: judge(a, scenario, a.run(scenario), main_scores(controls[n].result))
            for n, a in working.items()
        }
        row = {"defence": name, "strength": label, "verdict": _verdict(scenario, declared)}
        rows.append(row | _figures(scenario, findings, evaluator, probed))
    metrics: dict[str, Metric] = {**facts, "settings": len(rows), "working_attacks": len(working)}
    metrics |= {name: rows[0][name] for name in ("accuracy", "bytes", *(leak.column for leak in leaks))}
    setting = [f"The model is {client.encoder.title}."]
    setting += [f"Every defence that has no codec of its own uses {shared.codec.label}."] * shared.has_codec
    return Outcome(
        metrics | {"model": client.encoder.title},
        frontier_page(pd.DataFrame(rows), leaks, facts, usefulness, setting),
        ["settings", "working_attacks", "images", "questions"],
    )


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


@torch.no_grad()
def _around_mechanism(pipeline: Pipeline, images: Sequence[Question]) -> tuple[torch.Tensor, torch.Tensor]:
    passages = [pipeline.visual(Request.of(image)).passage for image in images]
    return torch.cat([one.clean for one in passages]).cpu(), torch.cat([one.noised for one in passages]).cpu()


def _verdict(scenario: Scenario, declared: Noise | NoNoise | None) -> str:
    """Audit the very tokens that the attacks saw, if the mechanism claims to be noise."""
    if not scenario.pipeline.stages.has_mechanism:
        return "no noise"
    clean, noised = _around_mechanism(scenario.pipeline, scenario.images)
    audited = declared is not None and clean.shape == noised.shape
    return (
        verdict_on(clean, noised, declared if isinstance(declared, Noise) else None, scenario.seed)
        if audited
        else "not audited"
    )


def _figures(
    scenario: Scenario, findings: Mapping[str, Finding], evaluator: Evaluator, target: str | None
) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    if isinstance(scenario.pipeline.encoder, Vlm):
        records = evaluator.records(scenario.pipeline)
        figures |= clustered_rate(records["score"], records["image_digest"]).named("accuracy")
        figures |= {name: records[name].mean() for name in ("tokens", "bytes")}
    else:
        figures |= (probe(scenario, target).accuracy if target else Estimate(*[torch.nan] * 3)).named(
            "accuracy"
        )
        figures |= {"tokens": scenario.mean_tokens, "bytes": scenario.mean_bytes}
    for name, finding in findings.items():
        figures |= {
            f"{name}_{key}": value for key, value in finding.result.metrics().items() if "_lead" not in key
        }
        figures |= {f"{name}_{key}_ceiling": value for key, value in finding.ceilings.items()}
        figures |= {f"ceiling_{finding.ceiling.name}": finding.ceiling.distance} if finding.ceiling else {}
        figures[f"{name}_conclusion"], figures[f"{name}_doubt"] = finding.conclusion, finding.doubt
    return figures
