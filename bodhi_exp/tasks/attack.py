"""Run one attack against a defence, and against the same system without it."""

from collections.abc import Sequence
from typing import Any

import torch

from bodhi_exp.attacks.attribute import NEUTRAL
from bodhi_exp.attacks.base import Attack, Result
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scores import Score
from bodhi_exp.attacks.system import BackboneSystem, VlmSystem
from bodhi_exp.backbones.base import Backbone
from bodhi_exp.backbones.extractor import Extractor
from bodhi_exp.core.concepts import concept_list
from bodhi_exp.core.errors import require
from bodhi_exp.core.identity import code_digest, describe, digest
from bodhi_exp.data.photos import PhotoSource
from bodhi_exp.data.recording import ServerRecording
from bodhi_exp.data.vqa.base import Question, QuestionSource
from bodhi_exp.mechanisms.base import Mechanism
from bodhi_exp.pruning.base import Policy
from bodhi_exp.pruning.baselines import KeepAll
from bodhi_exp.pruning.encoders import Store
from bodhi_exp.pruning.intervals import Estimate
from bodhi_exp.pruning.pruner import Pruner
from bodhi_exp.reporting.attack import attack_page, conclude
from bodhi_exp.reporting.page import Page
from bodhi_exp.tasks.base import Context, Metric, Outcome
from bodhi_exp.tasks.vqa import dry_run, questions_of
from bodhi_exp.training.adapters import Adapter, Lora
from bodhi_exp.training.noising import Noising, Place
from bodhi_exp.training.paradigms import Paradigm, Split, UShaped
from bodhi_exp.training.schedule import Schedule
from bodhi_exp.vlm.base import Vlm


def prepare(**components: Any) -> dict[str, Any]:
    """Open the adapter and the recording, and drop the model that is not under attack."""
    adapter, recording = components["adapter"], components["recording"]
    if getattr(components["attack"], "layer", None) is not None:
        plain = isinstance(components["pruning"], KeepAll) and adapter is None and recording is None
        require(
            (
                plain,
                "attack.layer inverts a backbone, which has no pruning, adapter or recording: leave them out.",
            )
        )
        return components | {"vlm": None}
    if recording is not None:
        recording = ServerRecording(recording)
        first, *second = recording.manifest["cuts"]
        components["paradigm"] = UShaped(cut=first, second_cut=second[0]) if second else Split(cut=first)
        tuned = recording.folder.parent / "adapter"
        adapter = adapter or (tuned if (tuned / "adapter_config.json").is_file() else None)
    return components | {
        "backbone": None,
        "recording": recording,
        "adapter": adapter and Adapter.load(adapter),
    }


def attack(
    context: Context,
    *,
    attack: Attack,
    dataset: QuestionSource | PhotoSource,
    vlm: Vlm | None,
    backbone: Backbone | None,
    pruning: Policy,
    mechanism: Mechanism,
    paradigm: Paradigm,
    schedule: Schedule,
    lora: Lora,
    adapter: Adapter | str | None = None,
    recording: ServerRecording | str | None = None,
    concepts: str | Sequence[str] = ("person",),
    noise_at: Place = "tokens",
    folds: int = 2,
) -> Outcome:
    """`conf/task/attack.yaml` explains the options."""
    assert not isinstance(adapter, str) and not isinstance(recording, str)  # `prepare` has opened them
    noising = Noising(mechanism, noise_at, context.seed)
    system: VlmSystem | BackboneSystem
    if vlm is None:
        assert backbone is not None
        system = BackboneSystem(Extractor(backbone, context.cache), getattr(attack, "layer", ""), noising)
    else:
        pruner = Pruner(pruning, vlm.to(context.device), Store(context.cache), context.seed)
        system = VlmSystem(pruner, noising, paradigm, adapter)
    questions, names = questions_or_photos(dataset), concept_list(concepts)
    scenario = Scenario(
        system, questions, context.folder, context.cache, names, folds, context.seed, schedule, lora
    )
    scenario = scenario.replaying(recording) if recording else scenario
    attack.check(scenario)
    if isinstance(system, VlmSystem):
        noising.check(system.layout)
    if context.dry_run:
        counts = {"images": len(scenario.images), "questions": len(questions)}
        ready = Outcome(counts, Page("Dry run", ["The settings and the data are usable."]), ["images"])
        return dry_run(counts, vlm, [], copies=3) if vlm else ready

    result = attack.run(scenario)
    causes = [
        attack,
        dataset,
        vlm,
        backbone,
        paradigm,
        schedule,
        lora,
        adapter and adapter.fingerprint(),
        names,
    ]
    key = digest(
        describe(causes), folds, context.seed, context.device.type, code_digest(__name__), torch.__version__
    )
    controls = _undefended(attack, scenario, result, key)
    name, control = result.main.name, controls.get(result.main.name)
    metrics: dict[str, Metric] = {"conclusion": conclude(result.main, control), "images": result.images}
    metrics |= result.metrics() | {f"{n}_undefended": score.estimate.value for n, score in controls.items()}
    metrics |= {"works": int(result.main.works), "works_undefended": int(control.works) if control else None}
    page = attack_page(
        attack,
        result,
        controls,
        place=paradigm.name if vlm else "backbone",
        setting=_setting(scenario, pruning),
        defended=system.is_defended,
    )
    return Outcome(
        metrics, page, ["conclusion", name, f"{name}_baseline", f"{name}_undefended", f"{name}_region"]
    )


def questions_or_photos(dataset: QuestionSource | PhotoSource) -> list[Question]:
    """Return all questions. A data set of photographs gets a neutral one for each."""
    if isinstance(dataset, PhotoSource):
        return [Question(photo.name, photo, NEUTRAL, ()) for photo in dataset.photos()]
    return questions_of(dataset, "all")


def _undefended(attack: Attack, scenario: Scenario, result: Result, key: str) -> dict[str, Score]:
    """Return the main scores without the defence. They are cached, since a sweep needs them in every cell."""
    defended, usual = scenario.system.is_defended, scenario.system.undefended().shows_cells
    cache = (
        scenario.cache
        if scenario.recorded is None and (defended or scenario.system.shows_cells == usual)
        else None
    )
    if defended and not attack.has_control(scenario):
        return {}
    entry = cache.get("undefended", key) if cache and defended else None
    if entry is None:
        plain = attack.run(scenario.undefended()) if defended else result
        scores = filter(None, [plain.main, plain.region])
        entry = {
            s.name: torch.tensor([*s.estimate, s.baseline, *s.lead, s.margin], dtype=torch.float64)
            for s in scores
        }
        entry = cache.put("undefended", key, entry) if cache else entry
    rows = {name: values.tolist() for name, values in entry.items()}
    return {name: Score(name, Estimate(*v[:3]), v[3], Estimate(*v[4:7]), v[7]) for name, v in rows.items()}


def _setting(scenario: Scenario, pruning: Policy) -> list[str]:
    noising, where = scenario.system.noising, {"tokens": "before the decoder", "cut": "at the cut"}
    lines = [] if scenario.system.is_defended else ["There is no defence."]
    if not isinstance(pruning, KeepAll):
        stage = "blanked before" if pruning.stage == "before" else "dropped after"
        positions = (
            "positions and their count are"
            if pruning.keep_positions
            else "count, but not their positions, is"
        )
        lines.append(
            f"Pruning is {pruning.label}, {stage} the vision encoder. The kept tokens' {positions} sent."
        )
    if noising.is_on:
        scale = getattr(noising.mechanism, "noise_scale", None)
        kind = (
            f"{getattr(noising.mechanism, 'family', '')} noise of scale {scale:.4g}"
            if scale
            else "its own noise"
        )
        place = where[noising.place] if isinstance(scenario.system, VlmSystem) else "to the layer"
        lines.append(f"The client adds {kind} {place}.")
    if scenario.recorded:
        model = (
            "the run's final adapter"
            if scenario.client.adapter
            else "the untuned model, as no adapter was found"
        )
        lines.append(f"The victims' activations come from a server's recording. The attacker has {model}.")
    return [*lines, "The attacker trains on no victim's image."]
