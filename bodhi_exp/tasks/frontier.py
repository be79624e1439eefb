"""The frontier: accuracy, bytes, compute and leakage for every defence."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean
from typing import NamedTuple

from bodhi_exp.attacks.base import Attack, FeatureAttack
from bodhi_exp.attacks.comparison import Comparison, Control, around_mechanism
from bodhi_exp.attacks.defences import Defence
from bodhi_exp.attacks.identity import Identity
from bodhi_exp.attacks.probing.agreement import Agreement
from bodhi_exp.attacks.probing.utility import choose_target
from bodhi_exp.attacks.readout import Readout
from bodhi_exp.attacks.room import check_room
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.backbones.encoder import title_of
from bodhi_exp.client.evaluator import Evaluator
from bodhi_exp.client.pipeline import Pipeline
from bodhi_exp.client.vlm_pipeline import with_decoder
from bodhi_exp.core.concepts import concept_list
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.identity import digest
from bodhi_exp.core.progress import console, warn_once
from bodhi_exp.data.images import jpeg_bytes
from bodhi_exp.data.plants import SECRET, planted
from bodhi_exp.data.vqa.base import Question, QuestionSource
from bodhi_exp.data.vqa.selection import per_image
from bodhi_exp.mechanisms.noise import Noise, NoNoise
from bodhi_exp.pruning.base import Policy
from bodhi_exp.pruning.baselines import KeepAll
from bodhi_exp.pruning.dtp import Trained
from bodhi_exp.reporting.comparison.page import readable
from bodhi_exp.reporting.comparison.table import UNDEFENDED, Compared, row_settings
from bodhi_exp.reporting.folder import Row
from bodhi_exp.reporting.frontier import frontier_page
from bodhi_exp.tasks.base import Context, Latest, Metric, Outcome, ready
from bodhi_exp.tasks.client_task import pipeline_in
from bodhi_exp.tasks.frontier_settings import FrontierSettings
from bodhi_exp.tasks.train_dtp import train_dtp
from bodhi_exp.training.paradigms import Paradigm
from bodhi_exp.training.run import Run
from bodhi_exp.training.tuning import cached_adapter
from bodhi_exp.vlm.memory import memory_gb
from bodhi_exp.vlm.questions import check_questions


@dataclass(frozen=True)
class _Setting:
    """A defended client that has been checked, the noise that it declares, and any run that tunes it first."""

    pipeline: Pipeline
    paradigm: Paradigm
    declared: Noise | NoNoise | None
    tuning: Run | None


class _Group(NamedTuple):
    """What some rows have in common with their undefended one."""

    layer: str | None
    seed: int
    checkpoint: str | None


class _Planned(NamedTuple):
    """A defended row that is yet to be measured: an index into the strengths, and the clean tokens' spread."""

    group: _Group
    strength: int
    spread: float
    control: Control


@dataclass(frozen=True, kw_only=True)
class frontier(FrontierSettings):
    """Attacks the undefended client, and then every defence, at each layer and with each seed."""

    has_pieces = True

    def _set_up(
        self, context: Context, layer: str | None
    ) -> tuple[Comparison, list[Question], dict[str, float]]:
        """Return the comparison with the undefended client, the questions for tuning, and their counts."""
        tunes = any(defence.is_tuned for defence in self._defences.values())
        available = planted(self._all_questions(), self.plant, context.seed)
        for_tuning, available = _set_aside(available, self.tuning_share if tunes else 0)
        questions = per_image(available, self.questions_per_image, context.seed)
        if self._on_vlm:
            check_questions(self.vlm, [*for_tuning, *questions])
        client = pipeline_in(self.paradigm, replace(self._shared, layer=layer).undefended(), context)
        concepts = concept_list(self.concepts)
        plain = Scenario(
            client, questions, context.folder, concepts, self.folds, paradigm=self.paradigm, plant=self.plant
        )
        attacks = _applicable(self._attacks, plain)
        target = None if self._on_vlm else choose_target(plain, self.target)
        comparison = Comparison(
            plain, attacks, Evaluator(questions, self.batch_size), target, self.timed_questions
        )

        for defence in self._defences.values():  # so that a wrong one is refused before hours are spent
            policy = defence.pruning if isinstance(defence.pruning, Policy) else KeepAll()
            self._setting(
                context, layer, comparison, for_tuning, defence, policy, 1.0 if defence.noise else None
            )
            if self.pruning.checkpoint or not defence.needs_pruner:
                for _, policy, _ in defence.strengths(self.pruning):
                    replace(client, policy=policy).check()
        counts: dict[str, float] = {"images": len(plain.images), "questions": len(questions)}
        if tunes:
            counts["tuning_questions"] = len(for_tuning)
        return comparison, for_tuning, counts

    def _setting(
        self,
        context: Context,
        layer: str | None,
        comparison: Comparison,
        for_tuning: Sequence[Question],
        defence: Defence,
        policy: Policy,
        deviation: float | None,
    ) -> _Setting:
        """Return a defence with one policy and one standard deviation of noise. Nothing is loaded."""
        plain, paradigm = comparison.plain, defence.paradigm or self.paradigm
        stages, declared = defence.stages(deviation, self._shared.stages(), self.reference)
        client = replace(
            self._shared,
            layer=layer,
            redaction=defence.redaction,
            pruning=policy,
            mechanism=stages.mechanism,
            noise_regions=stages.regions,
            codec=stages.codec,
            denoise=stages.denoise,
        )
        pipeline = pipeline_in(paradigm, client, replace(context, cache=plain.pipeline.cache))
        pipeline.check_photos([question.photo for question in (*for_tuning, *plain.questions)])
        for attack in comparison.attacks.values():
            Attack.check(attack, replace(plain, paradigm=paradigm))
        if not defence.is_tuned:
            return _Setting(pipeline, paradigm, declared, None)
        tuning = Run.of(
            for_tuning,
            with_decoder(pipeline),
            context.folder,
            paradigm=paradigm,
            regulariser=defence.regulariser,
            schedule=self.schedule,
            lora=self.lora,
        )
        return _Setting(pipeline, paradigm, declared, tuning)

    def _train_pruner(self, context: Context, _: None) -> str:
        """Return the checkpoint of a pruner that is trained now."""
        assert isinstance(self.dataset, QuestionSource)
        training = train_dtp(
            vlm=self.vlm,
            dataset=self.dataset,
            sensitivity_data=self.sensitivity_data,
            # No labelled image has a plant.
            concepts=[name for name in concept_list(self.concepts) if name != SECRET] or ["person"],
            folds=self.folds,
            text_encoder=self.pruning.text_encoder or train_dtp.text_encoder,
            patch_encoder=self.pruning.patch_encoder or train_dtp.patch_encoder,
        )
        return str(training.run(context).metrics["checkpoint"])

    def _checkpoint(self, context: Context) -> str | None:
        """Return the trained pruners' checkpoint, which is trained if one is needed and none is given."""
        if self.pruning.checkpoint or not any(defence.needs_pruner for defence in self._defences.values()):
            return self.pruning.checkpoint
        return context.each(self._train_pruner, [None])[0]

    def _strengths(self, checkpoint: str | None) -> list[tuple[str, str, Policy, float | None]]:
        """Return each defence at each strength: its name, a label, its policy and any multiple of noise."""
        pruner = replace(self.pruning, checkpoint=checkpoint)
        return [(name, *one) for name, defence in self._defences.items() for one in defence.strengths(pruner)]

    def dry_run(self, context: Context) -> Outcome:
        comparison, for_tuning, counts = [self._set_up(context, layer) for layer in self._layers][-1]
        copies, questions = 3 if for_tuning else 1, comparison.plain.questions
        return ready(
            counts,
            memory_gb(self.vlm, copies=copies, questions=questions) if self._on_vlm else None,
            f"The defences are {', '.join(self._defences) or 'none'}.",
            f"The attacks are {', '.join(comparison.attacks) or 'none'}.",
        )

    def _set_up_for(
        self, context: Context, group: _Group
    ) -> tuple[Comparison, list[Question], dict[str, float]]:
        """Return what `_set_up` does, with the agreement. Rows that follow each other in a process share it."""

        def set_up() -> tuple[Comparison, list[Question], dict[str, float]]:
            comparison, for_tuning, counts = self._set_up(replace(context, seed=group.seed), group.layer)
            check_room(comparison.plain.pipeline, comparison.plain.images)
            return replace(comparison, agreement=Agreement.of(comparison.plain)), for_tuning, counts

        return context.latest.fetch(repr(group), set_up)

    def _control(self, context: Context, group: _Group) -> tuple[Control, dict[str, float]]:
        """Measure the undefended client. Also return the figures that all rows share."""
        console.print(f"With no defence: {Row(row_settings(group.layer, UNDEFENDED, group.seed), {}).name}")
        comparison, _, counts = self._set_up_for(context, group)
        policies = [policy for _, _, policy, _ in self._strengths(group.checkpoint)]
        for policy in policies:
            replace(comparison.plain.pipeline, policy=policy).check()
        control = comparison.control()
        return control, counts | _facts(comparison.plain, control, policies)

    def _row(self, context: Context, planned: _Planned) -> Row:
        """Measure one defence at one strength."""
        layer, seed, checkpoint = planned.group
        strengths = self._strengths(checkpoint)
        name, label, policy, ratio = strengths[planned.strength]
        named = row_settings(layer, name + policy.caveat, seed, label)
        console.print(f"Defence {planned.strength + 1} of {len(strengths)}: {Row(named, {}).name}")
        comparison, for_tuning, _ = self._set_up_for(context, planned.group)
        context, deviation = replace(context, seed=seed), ratio and ratio * planned.spread
        setting = self._setting(
            context, layer, comparison, for_tuning, self._defences[name], policy, deviation
        )
        pipeline = setting.pipeline
        if setting.tuning:
            pipeline = replace(setting.tuning.plan.pipeline, adapter=cached_adapter(setting.tuning))
        scenario = comparison.scenario_of(pipeline, paradigm=setting.paradigm)
        metrics = comparison.row(scenario, setting.declared, planned.control)
        return Row(named, {"tuned": int(bool(setting.tuning))} | metrics)

    def _rows(self, context: Context) -> tuple[list[Row], dict[str, float]]:
        """Return every row, each layer's and seed's after its undefended one, and the figures that they share."""
        checkpoint, seeds = self._checkpoint(context), range(context.seed, context.seed + self.seeds)
        groups = [_Group(layer, seed, checkpoint) for layer in self._layers for seed in seeds]
        controls, count = context.each(self._control, groups), len(self._strengths(checkpoint))
        planned = [
            _Planned(group, strength, facts["spread"], control)
            for group, (control, facts) in zip(groups, controls, strict=True)
            for strength in range(count)
        ]
        defended, rows = iter(context.each(self._row, planned)), []
        for group, (control, _) in zip(groups, controls, strict=True):
            rows.append(Row(row_settings(group.layer, UNDEFENDED, group.seed), {"tuned": 0} | control.row))
            rows += islice(defended, count)
        return rows, controls[0][1]

    def run(self, context: Context) -> Outcome:
        context = replace(context, cache=context.cache.with_memory(), latest=Latest())
        checked = [self._set_up(context, layer)[0] for layer in self._layers]  # before hours are spent
        rows, facts = self._rows(context)

        attacks = checked[0].attacks
        secrets = [
            name for name, attack in attacks.items() if self.plant and isinstance(attack, Readout | Identity)
        ]
        compared = Compared(rows, secrets, None if self.target == "auto" else "accuracy")
        model = title_of([comparison.plain.pipeline.encoder for comparison in checked])
        plain = compared.table.iloc[0]
        metrics: dict[str, Metric] = {
            **facts,
            "accuracy_question_only" if self._on_vlm else "accuracy_baseline": plain["accuracy_baseline"],
            "settings": len(compared.table),
            "working_attacks": len(compared.main_leaks),
            **({"agreement": plain["agreement"]} if "agreement" in plain else {}),
            **{
                name: plain[name] for name in ("accuracy", "bytes", *(leak.column for leak in compared.leaks))
            },
            "model": model,
        }
        page = frontier_page(compared, checked[0], self._defences, self._shared, facts, model)
        headline = ["settings", "working_attacks", "images", *(["questions"] if self._on_vlm else [])]
        return Outcome(metrics, page, headline, rows=rows, table=readable(compared, compared.main_leaks))


def _facts(plain: Scenario, control: Control, policies: Sequence[Policy]) -> dict[str, float]:
    """Return the figures that all rows share."""
    checkpoints = [policy.trained for policy in policies if isinstance(policy, Trained)]
    tokens = around_mechanism(plain)[0]
    facts = {
        "questions_on_pruner_images": sum(
            any(c.has_seen(q.origin) for c in checkpoints) for q in plain.questions
        ),
        "spread": float(tokens.float().var(dim=0).mean().sqrt()),
        "jpeg_bytes": fmean(jpeg_bytes(image.photo.load()) for image in plain.images),
    }
    for name in control.scores:
        if f"{name}_auc_question_only" in control.row:
            facts["auc_question_only"] = control.row[f"{name}_auc_question_only"]
    return facts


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
            warn_once(f"task.attacks.{name} is left out. {error}")
    return usable


def _set_aside(questions: Sequence[Question], share: float) -> tuple[list[Question], list[Question]]:
    """Return the questions about a share of the images, and those about the others."""
    images = sorted({question.origin for question in questions}, key=lambda origin: digest("tuning", origin))
    aside = set(images[: math.ceil(share * len(images))])
    return [q for q in questions if q.origin in aside], [q for q in questions if q.origin not in aside]
