"""Run one attack against a defence, and against the same client without it."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Annotated, Any

import torch

from bodhi_exp.attacks.base import Attack, FeatureAttack
from bodhi_exp.attacks.messages.replay import check_recording, replaying
from bodhi_exp.attacks.probing.agreement import Agreement
from bodhi_exp.attacks.readout import Readout
from bodhi_exp.attacks.room import check_room
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.conclusion import measure, terms_of
from bodhi_exp.attacks.scoring.gate import counterpart, rises
from bodhi_exp.attacks.scoring.scores import LEAKS
from bodhi_exp.client.spec import ClientSpec
from bodhi_exp.client.stages import Place
from bodhi_exp.client.vlm_pipeline import with_decoder
from bodhi_exp.core.code import code_digest
from bodhi_exp.core.concepts import concept_list
from bodhi_exp.core.constraints import Count, at_least
from bodhi_exp.core.identity import describe, digest
from bodhi_exp.data.photos import PhotoSource, scale_metrics
from bodhi_exp.data.plants import planted
from bodhi_exp.data.recording import ServerRecording
from bodhi_exp.data.vqa.base import QuestionSource
from bodhi_exp.data.vqa.selection import questions_or_photos
from bodhi_exp.redaction.shares import REDACTION_HEADLINE, redaction_shares
from bodhi_exp.reporting.folder import saved_metrics
from bodhi_exp.reporting.leakage import gate_sentence, leakage_page
from bodhi_exp.tasks.base import Context, Outcome, ready
from bodhi_exp.tasks.client_task import ClientTask, is_chosen, pipeline_in
from bodhi_exp.tasks.unused import OF_QUESTIONS, Unused, because, of_client, of_concepts
from bodhi_exp.training.adapters import Lora
from bodhi_exp.training.paradigms import Centralized, Paradigm, Split, UShaped
from bodhi_exp.training.schedule import Schedule
from bodhi_exp.vlm.adapters import Adapter
from bodhi_exp.vlm.memory import memory_gb
from bodhi_exp.vlm.questions import check_questions


@dataclass(frozen=True, kw_only=True)
class attack(ClientTask):
    """Attacks the VLM or, if one is chosen, the backbone. `conf/task/attack.yaml` explains the options."""

    attack: Attack
    dataset: QuestionSource | PhotoSource
    backbone: Any = None
    paradigm: Paradigm
    schedule: Schedule
    lora: Lora
    adapter: str | None = None
    recording: str | None = None
    noise_at: Place = "tokens"
    folds: Annotated[int, at_least(2)] = 2
    queries: Count = 1
    fail_on_violation: bool = False
    worse_than: str | None = None

    def conditions(self) -> list[tuple[object, str]]:
        problem = (
            "A backbone has no adapter or recording: leave those out, or leave out backbone and attack.layer."
        )
        return [(not (self._on_backbone and (self.adapter or self.recording)), problem)]

    @property
    def _layer(self) -> str | None:
        return self.attack.layer if isinstance(self.attack, FeatureAttack) else None

    @property
    def _on_backbone(self) -> bool:
        return is_chosen(self.backbone, self._layer)

    @cached_property
    def _client(self) -> ClientSpec:
        encoder = self.backbone if self._on_backbone else self.vlm
        return self.client_of(encoder, layer=self._layer, noise_at=self.noise_at)

    @cached_property
    def _recording(self) -> ServerRecording | None:
        return ServerRecording(self.recording) if self.recording else None

    @cached_property
    def _adapter(self) -> Adapter | None:
        """The victim's adapter: the one that is given, or else the one that a recorded run ended with."""
        if self.adapter:
            return Adapter.load(self.adapter)
        if self._recording and (self._recording.folder.parent / "adapter/adapter_config.json").is_file():
            return Adapter.load(self._recording.folder.parent / "adapter")
        return None

    @cached_property
    def _paradigm(self) -> Paradigm:
        if self._recording is None:
            return self.paradigm
        first, *second = self._recording.manifest["cuts"]
        return UShaped(cut=first, second_cut=second[0]) if second else Split(cut=first)

    @property
    def _asks_the_model(self) -> bool:
        """Whether a question goes through the VLM's decoder, and not only an image through its encoder."""
        on_tokens = isinstance(self.attack, FeatureAttack) and isinstance(self._paradigm, Centralized)
        return not self._on_backbone and (isinstance(self.attack, Readout) or not on_tokens)

    @cached_property
    def _earlier(self) -> dict[str, Any] | None:
        return None if self.worse_than is None else saved_metrics(self.worse_than, "worse_than")

    def inputs(self) -> dict[str, Any]:
        stored = {"adapter": self._adapter, "recording": self._recording, "worse_than": self._earlier}
        return super().inputs() | stored

    def _unused_in_training(self) -> list[str]:
        read = {*self.attack.training_settings(tuned=self._adapter is not None)}
        read |= {"paradigm.cut", "paradigm.second_cut"}
        unused = []
        for group in ("paradigm", "schedule", "lora"):
            if group not in read:
                names = [f"{group}.{field.name}" for field in fields(getattr(self, group))]
                unused += [name for name in names if name not in read]
                if not any(name.startswith(group) for name in read):
                    unused.append(group)
        return unused

    def unused(self) -> dict[str, Unused]:
        asks = isinstance(self.attack, Readout)
        reads_codes = isinstance(self.attack, Readout) and self.attack.reads_codes(self.plant)
        # Only training runs the server's side. The read-out tries a denoiser whether or not the server has one.
        runs_server = bool(self.attack.training_settings(tuned=False))
        client = replace(self._client, denoise=self.denoise and runs_server)
        photos = [question.photo for question in questions_or_photos(self.dataset)]
        return {
            **of_client(client, fits_more=asks),
            **({} if self.plant else of_concepts(photos)),
            **because(
                "this attack reads the message, and not the server's output", "denoise", when=not runs_server
            ),
            **because("no code is read", "attack.practice", "attack.epochs", when=asks and not reads_codes),
            **because("the adapter is the victim's model", "attack.earlier_steps", when=self._adapter),
            **because("LoRA's A is frozen", "attack.unmixing_steps", when=self._paradigm.exact),
            **because("this attack trains no victim with it", *self._unused_in_training()),
            **because("the model is asked no question", *OF_QUESTIONS, when=not self._asks_the_model),
            **because("the recording decides it", "paradigm", when=self.recording),
            **because("the backbone is attacked in its place", "vlm", when=self._on_backbone),
            **because("the VLM is attacked in its place", "backbone", when=not self._on_backbone),
        }

    def _scenario(self, context: Context) -> Scenario:
        """Return the client and its victims, checked against each other and against the attack."""
        pipeline = pipeline_in(self._paradigm, self._client, context)
        questions = planted(questions_or_photos(self.dataset), self.plant, context.seed)
        if self._asks_the_model:
            check_questions(self.vlm, questions)
        if self._adapter:
            self._adapter.check(self.vlm)
            pipeline = replace(with_decoder(pipeline), adapter=self._adapter)
        pipeline.check_photos([question.photo for question in questions])
        scenario = Scenario(
            pipeline,
            questions,
            context.folder,
            concept_list(self.concepts),
            self.folds,
            paradigm=self._paradigm,
            schedule=self.schedule,
            lora=self.lora,
            queries=self.queries,
            plant=self.plant,
        )
        self.attack.check(check_recording(scenario, self._recording) if self._recording else scenario)
        return scenario

    def _control_key(self, scenario: Scenario) -> str:
        """A digest of all that decides the undefended scores, which a sweep over defences needs in every cell."""
        victim = [self.dataset, self.plant, self.concepts, self._paradigm, self.schedule, self.lora]
        experiment = describe(
            [self.attack, *victim, self.folds, self.queries, self.attack.scorer_digest(scenario)]
        )
        client = scenario.pipeline.undefended()
        machine = client.encoder.device.type, torch.__version__
        return digest(client.key(), experiment, code_digest(measure), machine)

    def dry_run(self, context: Context) -> Outcome:
        scenario = self._scenario(context)
        counts = {"images": len(scenario.images), "questions": len(scenario.questions)}
        memory = None if self._on_backbone else memory_gb(self.vlm, copies=3, questions=scenario.questions)
        return ready(counts, memory, f"The defence is {self._client.label}.")

    def run(self, context: Context) -> Outcome:
        scenario = self._scenario(context)
        photos, pipeline = [question.photo for question in scenario.questions], scenario.pipeline
        check_room(pipeline, scenario.images)
        if self._recording:
            scenario = replaying(scenario, self._recording)
        if self._earlier:  # before the attack is spent
            counterpart(terms_of(self.attack, scenario), self._earlier)
        finding = measure(self.attack, scenario, self._control_key(scenario))
        agreement = Agreement.of(scenario.undefended)

        metrics: dict[str, Any] = {
            **finding.metrics,
            **(agreement.metrics(scenario) if agreement else {}),
            **redaction_shares(self.redaction, photos, scenario.concepts, pipeline.cache),
            **scale_metrics(photos),
            "model": pipeline.encoder.title,
        }
        if self._on_backbone:
            metrics["bytes_undefended"] = scenario.undefended.mean_bytes
        risen, page = [], leakage_page({"": finding}, scenario, metrics)
        if self._earlier:
            risen = rises(metrics, self._earlier)
            metrics["worse"], page = int(bool(risen)), replace(page, lead=[gate_sentence(risen), *page.lead])
        name = finding.result.main.name
        scores = [name + suffix for suffix in ("", "_baseline", "_ceiling", "_undefended", "_region")]
        scores += ["smallest_read"] if finding.chart is not None else []
        scores += ["psnr", "psnr_baseline", "psnr_undefended"] if name == "likeness" else []
        scores += [other for other in self.attack.highlights if other not in scores]
        return Outcome(
            metrics,
            page,
            ["conclusion", *scores, "worse", "agreement", "bytes", *REDACTION_HEADLINE],
            violation=bool(risen) or (self.fail_on_violation and finding.conclusion == LEAKS),
        )
