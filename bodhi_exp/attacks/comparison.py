"""A comparison's rows: what each setting costs and gives away, beside the undefended client."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from bodhi_exp.attacks.base import Attack
from bodhi_exp.attacks.probing.agreement import Agreement
from bodhi_exp.attacks.probing.utility import Utility, probe
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.conclusion import Finding, judge, main_scores, measure
from bodhi_exp.attacks.scoring.scores import Score, change
from bodhi_exp.audit.features import verdict_on
from bodhi_exp.client.evaluator import Evaluator
from bodhi_exp.client.pipeline import Pipeline, Request
from bodhi_exp.client.summary import gain
from bodhi_exp.client.timing import client_seconds
from bodhi_exp.client.vlm_pipeline import with_decoder
from bodhi_exp.core.cache import Entry
from bodhi_exp.core.code import code_digest
from bodhi_exp.core.identity import describe, digest
from bodhi_exp.core.intervals import Estimate, clustered_rate, clustered_share
from bodhi_exp.core.tensorfile import tensor_digest
from bodhi_exp.mechanisms.noise import Noise, NoNoise
from bodhi_exp.redaction.shares import redaction_shares

Metrics = dict[str, Any]

_FEWEST_IMAGES, _MOST_VALUES = 16, 16_000_000  # whose noise is audited
_UNDEFINED = Estimate(math.nan, math.nan, math.nan)


@torch.no_grad()
def around_mechanism(scenario: Scenario) -> tuple[Tensor, Tensor]:
    """Return the tokens that enter the mechanism and those that leave it, each of shape (tokens, width).

    They are those of a random part of the images, if all would be too many.
    """
    pipeline, images, pairs, count = scenario.pipeline, scenario.images, [], 0
    if len(images) * pipeline.view(Request.of(images[0]).picture).encoded.tokens.numel() > _MOST_VALUES:
        images = scenario.shuffled(images, "audited")
    for image in images:
        one = pipeline.visual(Request.of(image))
        own = slice(None) if one.site.sensitive is None else one.site.sensitive
        pairs.append((one.passage.clean.cpu()[own], one.passage.noised.cpu()[own]))
        count += pairs[-1][0].numel()
        if count >= _MOST_VALUES and len(pairs) >= _FEWEST_IMAGES:
            break
    clean, noised = map(torch.cat, zip(*pairs, strict=True))
    return clean, noised


def _verdict(scenario: Scenario, declared: Noise | NoNoise | None) -> str:
    """Audit the very tokens that the attacks saw, if the mechanism claims to be noise."""
    stages = scenario.pipeline.stages
    if not stages.has_mechanism:
        return "not audited" if stages.codec.noise else "no noise"
    clean, noised = around_mechanism(scenario)
    if declared is None or clean.shape != noised.shape or not len(clean):
        return "not audited"
    return verdict_on(clean, noised, declared if isinstance(declared, Noise) else None, scenario.seed)


def _working(scores: Mapping[str, Score]) -> set[str]:
    return {name for name, score in scores.items() if score.works}


def _leaks(findings: Mapping[str, Finding], *, changes: bool) -> Metrics:
    """Return the attacks' part of a row. With `changes`, also how far each main score moved from its control."""
    row: Metrics = {}
    for name, finding in findings.items():
        figures = {key: value for key, value in finding.metrics.items() if "_lead" not in key}
        for key, score in main_scores(finding.result).items():
            if changes and key in finding.controls:
                figures |= change(score, finding.controls[key]).named(f"{key}_change")
        row |= {f"{name}_{key}": value for key, value in figures.items()}
        if finding.ceiling:
            row[f"ceiling_{finding.ceiling.name}"] = finding.ceiling.distance
    return row


@dataclass(frozen=True)
class Control:
    """What the undefended client gave. Every other row is set against it, in whichever process.

    Args:
        scores: Each attack's main scores, by the attack's name.
        answers, blind: A VLM's per-question records, and those of the better baseline that has no image.
    """

    scores: Mapping[str, Mapping[str, Score]]
    answers: pd.DataFrame = field(default_factory=pd.DataFrame)
    blind: pd.DataFrame = field(default_factory=pd.DataFrame)
    row: Metrics = field(default_factory=dict)


@dataclass(frozen=True)
class Comparison:
    """Measures the accuracy, the cost and the leakage of defended clients, beside one undefended client.

    Args:
        target: What a backbone's linear probe predicts.
        timed: On how many questions the client's work is timed.
        agreement: Runs the rest of a backbone, if that is known.
    """

    plain: Scenario
    attacks: Mapping[str, Attack]
    evaluator: Evaluator
    target: str | None
    timed: int
    agreement: Agreement | None = None
    # The scores that work with no defence, by attack and cut.
    _at_cuts: dict[tuple[str, int], set[str]] = field(default_factory=dict, init=False)

    def control(self) -> Control:
        """Measure the client with no defence."""
        findings = {name: measure(attack, self.plain) for name, attack in self.attacks.items()}
        control = Control({name: main_scores(finding.result) for name, finding in findings.items()})
        if self.plain.on_vlm:
            pipeline = self.plain.vlm_pipeline
            blind = max(self.evaluator.question_only(pipeline), key=lambda run: run["score"].mean())
            control = replace(control, answers=self.evaluator.records(pipeline), blind=blind)
        row = {"verdict": "no noise"} | self._costs(self.plain, control) | _leaks(findings, changes=False)
        return replace(control, row=row)

    def row(self, scenario: Scenario, declared: Noise | NoNoise | None, control: Control) -> Metrics:
        """Return a defended client's row. `declared` is the noise to audit it against.

        With a cache on disk the row is kept there, so a stopped comparison resumes.
        """

        def measured() -> Metrics:
            findings = {name: self._finding(name, scenario, control.scores[name]) for name in self.attacks}
            row = {"verdict": _verdict(scenario, declared)} | self._costs(scenario, control)
            return row | _leaks(findings, changes=True)

        def compute() -> Entry:
            text = json.dumps(measured(), default=float)
            return {"row": torch.tensor(list(text.encode()), dtype=torch.uint8)}

        if scenario.pipeline.cache.folder is None:
            return measured()
        stored = scenario.pipeline.cache.fetch("frontier", self._key(scenario, declared), compute)
        return dict(json.loads(bytes(stored["row"].tolist())))

    def _finding(self, name: str, scenario: Scenario, controls: Mapping[str, Score]) -> Finding:
        """An attack that fails at another cut even with no defence credits nothing there."""
        attack = self.attacks[name]
        finding = judge(attack, scenario, attack.run(scenario), controls)
        failed = _working(controls) - _working(main_scores(finding.result))
        if finding.doubt or not failed or not scenario.on_vlm:
            return finding
        pipeline = scenario.vlm_pipeline
        if pipeline.cut == self.plain.vlm_pipeline.cut:
            return finding
        place = name, pipeline.cut
        if place not in self._at_cuts:
            bare = self.scenario_of(replace(pipeline.undefended(), adapter=None), paradigm=scenario.paradigm)
            self._at_cuts[place] = _working(main_scores(attack.run(bare)))
        doubt = "" if failed <= self._at_cuts[place] else "the attack fails at this cut with no defence"
        return replace(finding, doubt=doubt)

    @torch.no_grad()
    def _key(self, scenario: Scenario, declared: Noise | NoNoise | None) -> str:
        """Two messages count too, since a user's defence may keep its settings anywhere."""
        pipeline = scenario.pipeline
        sent = [pipeline.send([Request.of(image)]).message.parts for image in scenario.images[:2]]
        questions = [
            (
                q.key,
                q.answers,
                q.score,
                dict(q.attributes),
                q.photo.annotation and repr(q.photo.annotation.regions),
            )
            for q in scenario.questions
        ]
        client = [
            pipeline.encoder,
            pipeline.redaction,
            pipeline.policy,
            pipeline.stages,
            scenario.paradigm,
            declared,
        ]
        terms = [
            dict(self.attacks),
            [attack.scorer_digest(scenario) for attack in self.attacks.values()],
            self.plain.paradigm,
            scenario.plant,
            scenario.concepts,
            scenario.folds,
            self.target,
            self.timed,
            self.agreement and self.agreement.kind,
        ]
        adapter = scenario.vlm_pipeline.adapter if scenario.on_vlm else None
        tuned = adapter and adapter.fingerprint()
        machine = pipeline.seed, pipeline.encoder.device.type, torch.__version__, self.evaluator.batch_size
        behaviour = [tensor_digest(**parts) for parts in sent]
        return digest(
            describe([client, terms]), questions, tuned, behaviour, machine, code_digest(Comparison)
        )

    def _costs(self, scenario: Scenario, control: Control) -> Metrics:
        pipeline = scenario.pipeline
        photos = [image.photo for image in scenario.images]
        row: Metrics = {"client_seconds": client_seconds(pipeline, scenario.images[: self.timed])}
        row |= redaction_shares(pipeline.redaction, photos, scenario.concepts, pipeline.cache)
        utility = (
            self._vlm_utility(scenario, control) if scenario.on_vlm else self._backbone_utility(scenario)
        )
        return utility | row

    def _backbone_utility(self, scenario: Scenario) -> Metrics:
        useful = probe(scenario, self.target) if self.target else Utility(_UNDEFINED, math.nan, 0)
        row = self.agreement.metrics(scenario) if self.agreement else {}
        row |= useful.accuracy.named("accuracy") | {"accuracy_baseline": useful.baseline}
        return row | {"tokens": scenario.mean_tokens, "bytes": scenario.mean_bytes}

    def _vlm_utility(self, scenario: Scenario, control: Control) -> Metrics:
        records = self.evaluator.records(scenario.vlm_pipeline)
        scores, images = records["score"], records["image_digest"]
        plain, blind = control.answers["score"], control.blind["score"]
        contribution = _UNDEFINED  # a share of nothing means nothing
        if plain.mean() > blind.mean():
            contribution = clustered_share(scores, plain, images, floor=blind)
        return {
            **clustered_rate(scores, images).named("accuracy"),
            "accuracy_baseline": blind.mean(),
            **gain("accuracy_change", records, control.answers),
            **clustered_share(scores, plain, images).within(0, None).named("retained"),
            **contribution.named("contribution"),
            **{name: fmean(records[name]) for name in ("tokens", "bytes")},
        }

    def scenario_of(self, pipeline: Pipeline, **changes: Any) -> Scenario:
        """Return the undefended scenario with another client in its place, and any other `changes`.

        The undefended messages are reused only for a client that has the same cut and the same weights.
        """
        alike = True
        if pipeline.has_decoder:
            client = with_decoder(pipeline)
            alike = client.cut == self.plain.vlm_pipeline.cut and not (client.cut and client.adapter)
        return replace(self.plain, pipeline=pipeline, control=self.plain if alike else None, **changes)
