"""`task=reproduce`: run the paper's presets, and put its figures beside ours."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from bodhi_exp.app.composer import Composer, presets
from bodhi_exp.app.failures import diagnose
from bodhi_exp.app.schema import Summary
from bodhi_exp.app.store import open_store
from bodhi_exp.app.summary import read_sweep
from bodhi_exp.app.sweep import run_sweep
from bodhi_exp.core.errors import InputError, one_of, require
from bodhi_exp.core.files import existing_folder, write_text
from bodhi_exp.core.progress import console
from bodhi_exp.reporting.reproduction import Study, comparison, reproduction_page
from bodhi_exp.reporting.tables import to_latex, to_markdown
from bodhi_exp.tasks.base import Context, Outcome


def _quoted(path: Path) -> str:
    return json.dumps(str(path.expanduser().resolve()), ensure_ascii=False)


def _data(name: str | None, roots: Mapping[str, Path]) -> list[str]:
    return [f"dataset={name}", f"dataset.root={_quoted(roots[name])}"] if name and name in roots else []


def _trained_pruner(
    composer: Composer, shared: Sequence[str], roots: Mapping[str, Path], size: str, workdir: Path
) -> str:
    """Train it as a sweep of one cell, so that the next command finds it finished."""
    overrides = [
        "task=train_dtp",
        f"vlm={'llava' if size == 'full' else 'smolvlm'}",
        *shared,
        *_data("vqav2", roots),
    ]
    overrides += [f"sensitivity_data.root={_quoted(roots['coco'])}"] if "coco" in roots else []
    overrides += ["dataset.limit=200"] if "vqav2" in roots and size == "small" else []
    finished = run_sweep(composer, overrides, show=False)
    require(
        (
            finished.parent and not finished.status,
            "The pruner could not be trained: give task.checkpoint=DIR.",
        )
    )
    runs = open_store(workdir.expanduser().resolve()).children(finished.parent or "")
    done = [run for run in runs if run.info.status == "FINISHED" and "superseded" not in run.data.tags]
    return str(done[0].data.tags["checkpoint"])


def reproduce(
    context: Context,
    workdir: str,
    size: str,
    device: str,
    force: bool,
    cache_limit_gb: float,
    coco: str | None = None,
    mot: str | None = None,
    only: Sequence[str] = (),
    vqav2: str | None = None,
    vqa_rad: str | None = None,
    checkpoint: str | None = None,
) -> Outcome:
    """Run every preset that has a paper's result to compare with. Finished cells are not run again.

    Args:
        coco: COCO's folder. Without it, as without the other data, the built-in photographs stand in.
        checkpoint: The pruner. By default one is trained on `vqav2`, with a head from `coco`.
        only: Run just these presets; the report lists the others as not run.
    """
    known = [name for name, preset in presets().items() if "reason" in preset.get("summary", {})]
    require(*(one_of("task.only", name, known) for name in only))
    given = {"coco": coco, "mot": mot, "vqav2": vqav2, "vqa_rad": vqa_rad}
    roots = {name: existing_folder(root, f"task.{name}") for name, root in given.items() if root}
    shared = [f"workdir={_quoted(Path(workdir))}", f"size={size}", f"device='{device}'", f"force={force}"]
    shared += [f"cache_limit_gb={cache_limit_gb}", f"dry_run={context.dry_run}"]
    composer, studies, failed = Composer(), [], []
    for name in sorted(known, key=lambda name: (not name.startswith("table"), len(name) > 7, name)):
        options = Summary(**presets()[name]["summary"])
        overrides = [f"experiment={name}", *shared]
        overrides += _data(options.data, roots)
        sweep, problem = None, "it was left out by task.only"
        if name in (only or known) and options.pruner and context.dry_run and not checkpoint:
            problem = "a dry run trains no pruner"
        elif name in (only or known):
            try:
                if options.pruner:
                    checkpoint = checkpoint or _trained_pruner(composer, shared, roots, size, Path(workdir))
                    overrides.append(f"pruning.checkpoint={_quoted(Path(checkpoint))}")
                finished = run_sweep(composer, overrides, show=False)
                problem = "this was a dry run"
                sweep = finished.parent and read_sweep(
                    open_store(Path(workdir).expanduser().resolve()), finished.parent
                )
                failed += [name] if finished.status else []
            except InputError as error:
                console.print(f"{name} was not run: {(problem := diagnose(error)[1])}")
                failed.append(name)
        studies.append(
            Study(name, options.title or name, options.reason or "", options.paper, sweep or None, problem)
        )
    table = comparison(studies)
    write_text(context.folder / "reproduction.md", to_markdown(table))
    write_text(context.folder / "reproduction.tex", to_latex(table))
    metrics = {
        "presets": len(studies),
        "presets_run": sum(s.sweep is not None for s in studies),
        "failed": len(failed),
    }
    return Outcome(metrics, reproduction_page(studies, size), list(metrics), violation=bool(failed))
