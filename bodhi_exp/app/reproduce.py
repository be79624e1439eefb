"""`task=reproduce`: run the paper's presets, and put its figures beside ours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hydra.core.global_hydra import GlobalHydra

from bodhi_exp.app.command import Command
from bodhi_exp.app.config.overrides import literal
from bodhi_exp.app.config.schema import Summary
from bodhi_exp.app.config.sources import SearchPath, presets
from bodhi_exp.app.failures import MISTAKE, JobError, diagnose
from bodhi_exp.app.launch import launch
from bodhi_exp.app.summary import sweep_in_folder
from bodhi_exp.core.errors import InputError, one_of, require
from bodhi_exp.core.files import existing_folder
from bodhi_exp.core.progress import console
from bodhi_exp.reporting.reproduction import PresetResult, comparison, reproduction_page
from bodhi_exp.reporting.tables import to_latex, to_markdown
from bodhi_exp.tasks.base import Context, Outcome, Task


def _quoted(path: Path) -> str:
    return literal(path.expanduser().resolve())


def _data(name: str | None, roots: Mapping[str, Path]) -> list[str]:
    return [f"dataset={name}", f"dataset.root={_quoted(roots[name])}"] if name and name in roots else []


def _sweep(overrides: Sequence[str]) -> Command:
    GlobalHydra.instance().clear()  # this job's, which has composed all that it needs
    command = Command(overrides, SearchPath.config_dir, quiet=True)
    launch(command, ["--multirun"])
    return command


def _trained_pruner(shared: Sequence[str], roots: Mapping[str, Path], size: str) -> str:
    """Train it as a sweep of one cell, so that the next command finds it finished."""
    vlm = "llava" if size == "full" else "smolvlm"
    overrides = ["task=train_dtp", f"vlm={vlm}", *shared, *_data("vqav2", roots)]
    if "coco" in roots:
        overrides.append(f"sensitivity_data.root={_quoted(roots['coco'])}")
    if "vqav2" in roots:
        overrides.append("dataset.split=official")  # the presets test it on the official test part
        if size == "small":
            overrides.append("dataset.limit=200")
    done = _sweep(overrides)
    require(
        (done.sweep_folder and not done.status, "The pruner could not be trained: give task.checkpoint=DIR.")
    )
    return f"{done.sweep_folder}/cell000/checkpoint"


@dataclass(frozen=True, kw_only=True)
class reproduce(Task):
    """Runs every preset that has a paper's result to compare with. Finished cells are not run again.

    Args:
        coco: COCO's folder. Without it, as without the other data, the built-in photographs stand in.
        checkpoint: The pruner. By default one is trained on `vqav2`, with a head from `coco`.
        only: Run just these presets; the report lists the others as not run.
    """

    workdir: str
    size: str
    device: str
    force: bool
    cache_limit_gb: float
    coco: str | None = None
    mot: str | None = None
    only: Sequence[str] = ()
    vqav2: str | None = None
    vqa_rad: str | None = None
    checkpoint: str | None = None

    is_experiment = False

    def run(self, context: Context) -> Outcome:
        return self._run_presets(is_dry=False)

    def dry_run(self, context: Context) -> Outcome:
        return self._run_presets(is_dry=True)

    def _run_presets(self, *, is_dry: bool) -> Outcome:
        known = {name: preset for name, preset in presets().items() if "reason" in preset.get("summary", {})}
        require(*(one_of("task.only", name, known) for name in self.only))
        given = {"coco": self.coco, "mot": self.mot, "vqav2": self.vqav2, "vqa_rad": self.vqa_rad}
        roots = {name: existing_folder(root, f"task.{name}") for name, root in given.items() if root}
        shared = [f"workdir={_quoted(Path(self.workdir))}", f"device='{self.device}'", f"force={self.force}"]
        shared += [f"cache_limit_gb={self.cache_limit_gb}", f"dry_run={is_dry}"]
        studies, failed, checkpoint = [], [], self.checkpoint
        for name in sorted(known, key=lambda name: (not name.startswith("table"), len(name) > 7, name)):
            options = Summary(**known[name]["summary"])
            overrides = [f"experiment={name}", *shared]
            if "${sized" in str(known[name]):
                overrides.append(f"size={self.size}")
            overrides += _data(options.data, roots)
            sweep, problem = None, "it was left out by task.only"
            if name in (self.only or known) and options.pruner and is_dry and not checkpoint:
                problem = "a dry run trains no pruner"
            elif name in (self.only or known):
                try:
                    if options.pruner:
                        checkpoint = checkpoint or _trained_pruner(shared, roots, self.size)
                        overrides.append(f"pruning.checkpoint={_quoted(Path(checkpoint))}")
                    done, problem = _sweep(overrides), "this was a dry run"
                    sweep = sweep_in_folder(done.sweep_folder) if done.sweep_folder else None
                    if done.status:
                        failed.append(name)
                except (InputError, JobError) as error:
                    status, problem = diagnose(error)
                    if status != MISTAKE:
                        raise
                    console.print(f"{name} was not run: {problem}")
                    failed.append(name)
            studies.append(
                PresetResult(name, options.title or name, options.reason or "", options.paper, sweep, problem)
            )
        table = comparison(studies)
        texts = {"reproduction.md": to_markdown(table), "reproduction.tex": to_latex(table)}
        ran = sum(study.sweep is not None for study in studies)
        metrics = {"presets": len(studies), "presets_run": ran, "failed": len(failed)}
        page = replace(reproduction_page(studies, self.size), texts=texts)
        return Outcome(metrics, page, list(metrics), violation=bool(failed))
