"""Prune, add noise, or both? Accuracy, bytes and leakage for every defence."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import torch

from bodhi_exp.assessors.auditor import Auditor, AuditSettings
from bodhi_exp.assessors.empa import Empa
from bodhi_exp.assessors.features import observations
from bodhi_exp.attacks.base import Attack, Result
from bodhi_exp.attacks.defences import Defence, SharedPruner
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.system import VlmSystem
from bodhi_exp.core.concepts import concept_list
from bodhi_exp.core.errors import InputError, at_least, require
from bodhi_exp.core.progress import console
from bodhi_exp.core.streams import stream
from bodhi_exp.data.pairs import pair_layers
from bodhi_exp.data.vqa.base import Question, QuestionSource, by_image
from bodhi_exp.mechanisms.base import Mechanism
from bodhi_exp.mechanisms.noise import Noise, NoNoise
from bodhi_exp.pruning.answers import Answerer
from bodhi_exp.pruning.baselines import KeepAll
from bodhi_exp.pruning.dtp import Trained
from bodhi_exp.pruning.encoders import Store
from bodhi_exp.pruning.evaluation import Evaluation
from bodhi_exp.pruning.intervals import clustered_mean
from bodhi_exp.pruning.pruner import Pruner
from bodhi_exp.reporting.frontier import Leak, frontier_page
from bodhi_exp.sensitivity.head_data import SensitivityData
from bodhi_exp.tasks.base import Context, Metric, Outcome
from bodhi_exp.tasks.train_dtp import train_dtp
from bodhi_exp.tasks.vqa import dry_run, questions_of
from bodhi_exp.training.examiner import Examiner
from bodhi_exp.training.noising import Noising
from bodhi_exp.training.paradigms import Paradigm
from bodhi_exp.vlm.base import Vlm


def frontier(
    context: Context,
    *,
    vlm: Vlm,
    dataset: QuestionSource,
    sensitivity_data: SensitivityData,
    pruning: SharedPruner,
    mechanism: Mechanism,
    reference: Noise | NoNoise,
    paradigm: Paradigm,
    defences: Mapping[str, Defence | None],
    attacks: Mapping[str, Attack | None],
    concepts: str | Sequence[str] = ("person",),
    questions_per_image: int | None = 1,
    folds: int = 2,
    batch_size: int = 32,
) -> Outcome:
    """Attack the undefended system, and then every defence with the attacks that worked.

    `conf/task/frontier.yaml` explains the options.
    """
    chosen = {name: defence for name, defence in defences.items() if defence is not None}
    require(
        at_least("task.questions_per_image", 1 if questions_per_image is None else questions_per_image, 1),
        at_least("task.batch_size", batch_size, 1),
        *(
            (
                isinstance(defence, Defence),
                f"task.defences.{name} needs _target_: {Defence.__module__}.Defence.",
            )
            for name, defence in chosen.items()
        ),
    )
    require(
        *(
            (
                isinstance(reference, Noise) and hasattr(defence.mechanism or mechanism, "scale"),
                f"task.defences.{name} scales its noise, so it needs a mechanism with a scale, and a reference.",
            )
            for name, defence in chosen.items()
            if defence.noise
        )
    )
    questions = _sample(questions_of(dataset, "all"), questions_per_image, context.seed)
    pruner = Pruner(KeepAll(), vlm.to(context.device), Store(context.cache), context.seed)
    system, names = VlmSystem(pruner, Noising(), paradigm), concept_list(concepts)
    plain = Scenario(system, questions, context.folder, context.cache, names, folds, context.seed)
    active = _applicable({name: attack for name, attack in attacks.items() if attack is not None}, plain)
    facts: dict[str, float] = {"images": len(plain.images), "questions": len(questions)}
    if context.dry_run:
        return dry_run(facts, vlm, [])

    if pruning.checkpoint is None and any(defence.needs_pruner for defence in chosen.values()):
        encoders: dict[str, Any] = {
            n: v for n in ("text_encoder", "patch_encoder") if (v := getattr(pruning, n))
        }
        trained = train_dtp(context, vlm, dataset, sensitivity_data, concepts, folds=folds, **encoders)
        pruning = replace(pruning, checkpoint=str(trained.metrics["checkpoint"]))
    settings = [(name, d, *strength) for name, d in chosen.items() for strength in d.strengths(pruning)]
    pruners = [replace(pruner, policy=policy) for *_, policy, _ in settings]  # each checks its policy now
    learned = [one.policy.trained for one in pruners if isinstance(one.policy, Trained)]
    facts["questions_on_pruner_images"] = sum(any(c.has_seen(q.content) for c in learned) for q in questions)
    facts["spread"] = float(_tokens(system, plain.images).float().var(dim=0).mean().sqrt())
    evaluation = Evaluation(questions, Answerer(vlm, pruner.store, batch_size), names)
    blind = evaluation.without_image(), evaluation.by_first_word()
    facts["accuracy_question_only"] = max(run["score"].mean() for run in blind)

    results = {name: attack.run(plain) for name, attack in active.items()}
    for result in results.values():
        facts |= {name: value for name, value in result.metrics().items() if name == "auc_question_only"}
    leaks = [
        Leak(f"{name}_{score.name}", active[name], score)
        for name, result in results.items()
        for score in filter(None, [result.main, result.region])
    ]
    working = {
        name: attack
        for name, attack in active.items()
        if any(k.attack is attack and k.undefended.works for k in leaks)
    }
    rows = [{"defence": "none", "strength": "", "verdict": "no noise"} | _figures(plain, results, batch_size)]
    for (name, defence, label, _, ratio), own in zip(settings, pruners, strict=True):
        console.print(f"Setting {len(rows)} of {len(settings)}: {name} {label}")
        applied, declared = _noise(defence, ratio and ratio * facts["spread"], mechanism, reference)
        defended = replace(system, pruner=own, noising=Noising(applied, seed=context.seed))
        scenario = replace(plain, system=defended)
        row = {"defence": name, "strength": label, "verdict": _verdict(defended, plain.images, declared)}
        rows.append(
            row | _figures(scenario, {n: attack.run(scenario) for n, attack in working.items()}, batch_size)
        )
    table = pd.DataFrame(rows)
    metrics: dict[str, Metric] = {**facts, "settings": len(rows), "working_attacks": len(working)}
    metrics |= {name: rows[0][name] for name in ("accuracy", *(leak.column for leak in leaks))}
    headline = ["settings", "working_attacks", "images", "questions"]
    return Outcome(metrics, frontier_page(table, leaks, facts), headline)


def _sample(questions: Sequence[Question], each: int | None, seed: int) -> list[Question]:
    """Return a seeded few of each image's questions. Attacks use the first."""
    return [
        group[index]
        for group in by_image(questions)
        for index in stream(seed, "questions", group[0].content).permutation(len(group))[:each]
    ]


def _applicable(attacks: Mapping[str, Attack], scenario: Scenario) -> dict[str, Attack]:
    """Refuse a wrong pairing. An attack that only lacks labels in this data set is left out, with a warning."""
    usable = {}
    for name, attack in attacks.items():
        Attack.check(attack, scenario)
        try:
            attack.check(scenario)
            usable[name] = attack
        except InputError as error:
            console.print(f"Warning: task.attacks.{name} is left out. {error}")
    return usable


def _noise(
    defence: Defence, deviation: float | None, mechanism: Any, reference: Noise | NoNoise
) -> tuple[Mechanism, Noise | NoNoise]:
    """Return what is applied and what is declared. A defence's own `Noise` declares itself."""
    if isinstance(own := defence.mechanism, Noise):
        reference = Noise(**{field.name: getattr(own, field.name) for field in dataclasses.fields(Noise)})
    if deviation is None or isinstance(reference, NoNoise):
        return own or NoNoise(), reference
    scale = deviation / math.sqrt(reference.law.variance)
    mechanism = own or mechanism
    return replace(mechanism, scale=scale), replace(reference, scale=scale)


def _tokens(system: VlmSystem, questions: Sequence[Question]) -> torch.Tensor:
    return torch.cat([system.pruned(question).prompt.visual.tokens for question in questions])


def _verdict(system: VlmSystem, questions: Sequence[Question], declared: Noise | NoNoise) -> str:
    """Audit the very tokens that the attacks saw."""
    if not system.noising.is_on:
        return "no noise"
    auditor = Auditor(
        declared if isinstance(declared, Noise) else None, AuditSettings(replicates=0), system.noising.seed
    )
    pairs = pair_layers(
        _tokens(replace(system, noising=Noising()), questions), _tokens(system, questions), None
    )
    for observation in observations(pairs, NoNoise(), system.noising.seed):
        auditor.add(observation)
    return str(auditor.result(Empa(), auditor.evidence(torch.device("cpu"))).verdict)


def _figures(scenario: Scenario, results: Mapping[str, Result], batch_size: int) -> dict[str, Any]:
    system = scenario.client
    examiner = Examiner(system.pruner, system.noising, system.layout, batch_size)
    records = examiner.records(scenario.questions, None, losses=False)
    figures = clustered_mean(records["score"], records["image_digest"]).within(0, 1).named("accuracy")
    figures |= {name: records[name].mean() for name in ("tokens", "bytes")}
    for name, result in results.items():
        figures |= {f"{name}_{key}": value for key, value in result.metrics().items() if "_lead" not in key}
    return figures
