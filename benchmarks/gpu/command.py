"""The command line: it runs the sections, prints their results, and gives the exit status."""

import argparse
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import torch

from benchmarks.gpu.results import Check, NotRun
from benchmarks.gpu.sizes import Sizes
from bodhi_exp.core.devices import free_gpu_memory

SECTIONS = ["kernels", "extraction", "vlms", "pruner", "attacks", "nccl", "split"]
FAILED, NO_GPU = 1, 2


def _machine(device: torch.device) -> str:
    import transformers

    card = torch.cuda.get_device_properties(device)
    nccl = (
        ".".join(map(str, torch.cuda.nccl.version())) if torch.distributed.is_nccl_available() else "absent"
    )
    return (
        f"{torch.cuda.device_count()} x {card.name} ({card.total_memory / 1e9:.0f} GB), "
        f"{torch.get_num_threads()} CPU threads; torch {torch.__version__}, CUDA {torch.version.cuda}, "
        f"NCCL {nccl}, transformers {transformers.__version__}. All weights are random."
    )


def run(sections: Sequence[str], device: torch.device, sizes: Sizes) -> int:
    """Print each result as it comes, and return the exit status. A section that crashes counts as a failure."""
    from benchmarks.gpu.workspace import Workspace  # it imports transformers, which is slow

    passes, left_out, start = list[bool](), 0, time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        space = Workspace(device, sizes, Path(folder))
        for section in sections:
            print(f"\n{section}, at {time.perf_counter() - start:.0f} s", flush=True)
            try:
                for result in import_module(f"benchmarks.gpu.{section}").measure(space):
                    print(result, flush=True)
                    passes += [result.passed] if isinstance(result, Check) else []
                    left_out += isinstance(result, NotRun)
            except Exception:
                print(f"FAILED  {section} stopped:\n{traceback.format_exc()}", flush=True)
                passes.append(False)
            free_gpu_memory()
    counts = f"{sum(passes)} passed, {len(passes) - sum(passes)} failed, {left_out} not run"
    print(f"\n{counts}, in {time.perf_counter() - start:.0f} s.")
    return 0 if all(passes) else FAILED


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu", description="Check CUDA against the CPU, and measure its speed."
    )
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    sections = parser.parse_args(arguments).sections or SECTIONS
    if unknown := sorted(set(sections) - set(SECTIONS)):
        parser.error(f"unknown sections {unknown}: choose from {', '.join(SECTIONS)}.")
    if not torch.cuda.is_available():
        cause = "finds no CUDA device" if torch.version.cuda else "was built without CUDA"
        print(f"No GPU: PyTorch {torch.__version__} {cause}, so nothing was checked.", file=sys.stderr)
        return NO_GPU
    os.environ["HF_HUB_OFFLINE"] = "1"  # before transformers is imported, here and in the parties
    print(_machine(device := torch.device("cuda")), flush=True)
    return run(sections, device, Sizes())
