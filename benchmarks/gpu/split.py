"""A step of split learning beside the unsplit one, and its memory beside the budget."""

import statistics
from collections.abc import Iterator
from dataclasses import replace

import torch

from benchmarks.gpu.results import Check, Figure, NotRun, Result
from benchmarks.gpu.workspace import CPU, Workspace
from bodhi_exp.client.pipeline import Request
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.devices import free_gpu_memory
from bodhi_exp.training.adapters import Lora
from bodhi_exp.training.budget import PROCESS_BYTES, MemoryBudget
from bodhi_exp.training.paradigms import Centralized, Paradigm, Split
from bodhi_exp.training.run import Run, Transport
from bodhi_exp.training.schedule import Schedule
from bodhi_exp.vlm.base import Vlm

SHORT = Schedule(rounds=1, steps=2, batch_size=2)
# Adam gives a gradient that is nearly zero a full step of either sign, so updates are compared by direction.
TURNED = 0.03


def planned(space: Workspace, vlm: Vlm, paradigm: Paradigm, schedule: Schedule, dropout: float = 0) -> Run:
    """Return a run that is ready to train. Dropout's draws depend on the device and the cut."""
    pipeline = VlmPipeline(vlm, cache=Cache(space.folder / "cache", memory=True))
    run = Run.of(
        space.questions,
        pipeline,
        space.new_folder(),
        paradigm=paradigm,
        schedule=schedule,
        lora=Lora(dropout=dropout),
    )
    run.prepare("in_process")
    return run


def trained(run: Run, transport: Transport = "in_process") -> Run:
    """Encode the images first, as `task=finetune` does, and train."""
    for question in run.trained_on():
        run.plan.pipeline.visual(Request.of(question))
    run.train(transport, timeout=300)
    return run


def same_update(subject: str, found: Run, expected: Run) -> Check:
    """Compare what two runs have learned: LoRA's B, which starts at zero."""
    adapters = (run.adapters(run.plan.schedule.rounds)[""].weights for run in (found, expected))
    first, second = (
        torch.cat([weights[name].flatten() for name in sorted(weights) if ".lora_B." in name]).double()
        for weights in adapters
    )
    cosine = float(first @ second / (first.norm() * second.norm()))
    return Check(f"{subject}, 1 - cosine of the updates", abs(1 - cosine), TURNED)


def _step_seconds(run: Run) -> float:
    """The first round warms up."""
    return statistics.median(row["seconds"] for row in run.history()[1:]) / run.plan.schedule.steps


def _timed(space: Workspace, model: str) -> Iterator[Result]:
    vlm, schedule = space.vlm(model), space.sizes.schedule
    whole = trained(planned(space, vlm, Centralized(), schedule))
    split = trained(planned(space, vlm, Split(clients=1), schedule), space.sizes.transport)
    yield same_update(f"{model} in {vlm.dtype}, split against unsplit", split, whole)
    step, unsplit, positions = _step_seconds(split), _step_seconds(whole), split.history()[-1]["positions"]
    detail = (
        f"{step / unsplit:.2f} times the unsplit step's {1e3 * unsplit:.3g} ms; "
        f"{schedule.batch_size} examples of {positions:.0f} positions; averaging included"
    )
    yield Figure(f"A split step of {model} in {vlm.dtype}", 1e3 * step, "ms", detail)


def within_budget(space: Workspace) -> Check:
    """Measure what `dry_run` calculates, at the batch size of `finetune_paper`, with all parties on one GPU."""
    device = torch.device(space.device.type, space.device.index or 0)
    vlm = space.vlm("LLaVA with 2 layers", "bfloat16", device)
    run = planned(space, vlm, Split(clients=2), replace(SHORT, batch_size=16), Lora().dropout)
    free_gpu_memory()
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    trained(run)
    used = torch.cuda.max_memory_allocated(device) - before
    allowed = MemoryBudget(run, "in_process", 1).training(device) - PROCESS_BYTES
    return Check(
        f"Split learning's {used / 1e9:.1f} GB of tensors, as a share of its budget", used / allowed, 1
    )


def measure(space: Workspace) -> Iterator[Result]:
    expected = trained(planned(space, space.vlm("SmolVLM", "float32", CPU), Centralized(), SHORT))
    for dtype in ("float32", "float16"):
        found = trained(planned(space, space.vlm("SmolVLM", dtype), Split(clients=1), SHORT))
        yield same_update(f"SmolVLM in {dtype}, split against unsplit on the CPU", found, expected)
    yield from _timed(space, "SmolVLM")
    if space.device.type == "cuda":
        yield within_budget(space)
    if space.llava_lacks:
        yield NotRun("A split step of LLaVA", space.llava_lacks)
    else:
        yield from _timed(space, "LLaVA")
