"""`audit_mechanism` with 20,000 trials: its false alarms, its bounds, the faults that it catches, and its time."""

import time
from collections.abc import Iterator

import numpy as np
import torch

import bodhi_exp
from benchmarks.common import Row, rate
from benchmarks.mechanisms import CORRECT, FAULTY

SEEDS, FAULT_SEEDS = range(1000, 1200), range(1000, 1020)  # none that the tests or the design used
BOUNDS = {"Laplace": ("epsilon_lower", 0.75), "Gaussian": ("mu_lower", 0.85)}


def time_ratio(name: str) -> float:
    mechanism, declared = CORRECT[name]
    own = 0.0

    def timed(x: torch.Tensor) -> torch.Tensor:
        nonlocal own
        start = time.perf_counter()
        output = mechanism(x)
        own += time.perf_counter() - start
        return output

    start = time.perf_counter()
    bodhi_exp.audit_mechanism(timed, (768,), **declared)
    return (time.perf_counter() - start) / own


def measure() -> Iterator[Row]:
    for name in BOUNDS:
        ratio = float(np.median([time_ratio(name) for _ in range(3)]))
        yield Row(
            f"Time beside the mechanism's own calls, {name}", ratio, 5, False, "768 values, calls included"
        )
    for name, (mechanism, declared) in CORRECT.items():
        seeds = SEEDS if name in BOUNDS else SEEDS[:40]
        results = [bodhi_exp.audit_mechanism(mechanism, seed=seed, **declared) for seed in seeds]
        yield rate(
            f"Called violated, {name}", [r.verdict == "violated" for r in results], 0.05, at_least=False
        )
        if name in BOUNDS:
            bounds = [getattr(result, BOUNDS[name][0]) for result in results]
            detail = f"the median of {len(bounds)}, from {min(bounds):.3f} to {max(bounds):.3f}"
            yield Row(f"{BOUNDS[name][0]}, {name}", float(np.median(bounds)), BOUNDS[name][1], True, detail)
    for name, (mechanism, declared, cause) in FAULTY.items():
        few = {"trials": 2000} if "batch" in name else {}  # as each of its inputs needs a call of its own
        results = [bodhi_exp.audit_mechanism(mechanism, seed=seed, **declared, **few) for seed in FAULT_SEEDS]
        note = f"; median bound {np.median([result.epsilon_lower for result in results]):.3g}"
        if cause:
            note += f"; the right cause in {sum(cause in ' '.join(result.findings) for result in results)}"
        yield rate(
            f"Caught, {name}", [r.verdict == "violated" for r in results], 0.95, at_least=True, note=note
        )
