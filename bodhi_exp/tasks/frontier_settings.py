"""The settings of `task=frontier`, and the client, the defences and the attacks that they choose."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

from bodhi_exp.attacks.base import Attack
from bodhi_exp.attacks.defences import Defence, SharedPruner, add_run_defences, defence_named
from bodhi_exp.attacks.effort import Effort
from bodhi_exp.attacks.readout import Readout
from bodhi_exp.attacks.selection import built_in_attacks
from bodhi_exp.client.codecs import Codec
from bodhi_exp.client.spec import ClientSpec
from bodhi_exp.core.constraints import Count, CountOrZero, Fraction, at_least
from bodhi_exp.core.errors import one_of, require
from bodhi_exp.core.geometry import USUAL_SIDE
from bodhi_exp.data.photos import PhotoSource
from bodhi_exp.data.plants import Plant
from bodhi_exp.data.vqa.base import Question, QuestionSource
from bodhi_exp.data.vqa.selection import questions_of, questions_or_photos
from bodhi_exp.mechanisms.noise import Noise, NoNoise
from bodhi_exp.redaction.base import Redaction
from bodhi_exp.reporting.comparison.table import UNDEFENDED
from bodhi_exp.sensitivity.head_data import SensitivityData
from bodhi_exp.tasks.base import Task
from bodhi_exp.tasks.client_task import is_chosen
from bodhi_exp.tasks.unused import Unused, because, of_concepts
from bodhi_exp.training.adapters import Lora
from bodhi_exp.training.paradigms import Paradigm
from bodhi_exp.training.schedule import Schedule
from bodhi_exp.vlm.base import Vlm

_BUDGET = ("epsilon", "c", "scale", "calibration", "delta", "adjacency")


@dataclass(frozen=True, kw_only=True)
class FrontierSettings(Task):
    """What a frontier compares. `conf/task/frontier.yaml` explains the options."""

    vlm: Vlm
    backbone: Any = None
    layer: str | None = None
    layers: Sequence[str] | None = None
    seeds: Count = 1
    compare: Sequence[str] | None = None
    against: Sequence[str] | None = None
    effort: Effort = "standard"
    dataset: QuestionSource | PhotoSource
    plant: Plant | None = None
    concepts: str | Sequence[str] = ("person",)
    defences: Mapping[str, Defence | None]
    attacks: Mapping[str, Attack | None]
    redaction: Redaction | None = None
    pruning: SharedPruner
    sensitivity_data: SensitivityData
    mechanism: Any
    reference: Noise | NoNoise
    codec: Codec | None = None
    public_images: str | None = None
    paradigm: Paradigm
    schedule: Schedule = field(default_factory=Schedule)
    lora: Lora = field(default_factory=Lora)
    target: str = "auto"
    questions_per_image: Count | None = 1
    folds: Annotated[int, at_least(2)] = 2
    batch_size: Count = 32
    tuning_share: Fraction = 0.5
    timed_questions: CountOrZero = 1

    def conditions(self) -> list[tuple[object, str]]:
        problem = "target is for a backbone's probe: a VLM is scored on its answers."
        lists = {"layers": self.layers, "compare": self.compare, "against": self.against}
        return [
            (not self._on_vlm or self.target == "auto", problem),
            (
                self.layer is None or self.layers is None,
                "layers takes the place of layer: give only one of them.",
            ),
            *(
                (names is None or names, f"{key} is empty: name at least one.")
                for key, names in lists.items()
            ),
        ]

    @property
    def _layers(self) -> list[str | None]:
        return [*dict.fromkeys(self.layers)] if self.layers else [self.layer]

    @property
    def _on_vlm(self) -> bool:
        return not is_chosen(self.backbone, self._layers[0])

    @cached_property
    def _shared(self) -> ClientSpec:
        """The client with the run's own redaction, mechanism and codec, from which each defence starts."""
        return ClientSpec(
            redaction=self.redaction,
            encoder=self.vlm if self._on_vlm else self.backbone,
            mechanism=self.mechanism,
            codec=self.codec,
            public_images=self.public_images,
        )

    @cached_property
    def _listed(self) -> Mapping[str, Defence | None]:
        if self.compare is None:
            return self.defences
        return {name: defence_named(name, self.defences) for name in self.compare if name != UNDEFENDED}

    @cached_property
    def _attacks(self) -> dict[str, Attack]:
        listed = {name: attack for name, attack in self.attacks.items() if attack is not None}
        if self.against is None:
            return listed
        known = built_in_attacks(USUAL_SIDE, self.effort) | listed
        require(*(one_of("against", name, known) for name in self.against))
        return {name: known[name] for name in self.against}

    @cached_property
    def _defences(self) -> dict[str, Defence]:
        stages = self._shared.stages()
        return add_run_defences(self._listed, stages, self.reference, self.redaction, on_vlm=self._on_vlm)

    def _all_questions(self) -> list[Question]:
        return questions_of(self.dataset, "all") if self._on_vlm else questions_or_photos(self.dataset)

    def unused(self) -> dict[str, Unused]:
        listed = [defence for defence in self._listed.values() if isinstance(defence, Defence)]
        prunes = self._on_vlm and any(defence.needs_pruner for defence in listed)
        tunes = self._on_vlm and any(defence.is_tuned for defence in listed)
        trains_pruner = prunes and not self.pruning.checkpoint
        reads_public = (
            self._shared.stages().may_use_public
            or any(d.codec or d.mechanism is not None or d.denoise or d.regulariser for d in listed)
            or any(isinstance(attack, Readout) for attack in self._attacks.values())
        )
        left_out = [
            f"defences.{name}" for name, one in self.defences.items() if one and name not in self._listed
        ]
        unused = because("compare leaves it out", *left_out)
        left_out = [
            f"attacks.{name}" for name, one in self.attacks.items() if one and name not in self._attacks
        ]
        unused |= because("against leaves it out", *left_out)
        has_effort = any(hasattr(attack, "effort") for attack in self._attacks.values())
        unused |= because("no attack has an effort", "effort", when=not has_effort)
        if isinstance(self.mechanism, Noise):
            scales = [f"{part}.{name}" for part in ("mechanism", "reference") for name in _BUDGET]
            unused |= because("the defences set the noise, as multiples of the tokens' spread", *scales)
            is_noisy = any(defence.noise for defence in listed)
            unused |= because("no defence adds noise", "mechanism", "reference", when=not is_noisy)
        if not (self.plant or trains_pruner):
            unused |= of_concepts([question.photo for question in self._all_questions()])
        return unused | {
            **because("no noise is declared", "reference.family", when=isinstance(self.reference, NoNoise)),
            **because("a VLM is scored on its answers", "target", when=self._on_vlm),
            **because("no defence is tuned", "schedule", "lora", "tuning_share", when=not tunes),
            **because("no defence has a trained pruner", "pruning", when=not prunes),
            **because("no pruner is trained", "sensitivity_data", when=not trains_pruner),
            **because("no codec or stage takes statistics", "public_images", when=not reads_public),
            **because("the backbone is attacked in its place", "vlm", "batch_size", when=not self._on_vlm),
            **because("the VLM is attacked in its place", "backbone", when=self._on_vlm),
        }
