"""EM and MDAV, on the device and on the CPU."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import bodhi_exp
from benchmarks.gpu.results import Check, Figure, Result
from benchmarks.gpu.workspace import Workspace
from bodhi_exp.core.streams import stream

_COMPONENTS, _ITERATIONS, _GROUP = 4, 20, 8
_TIPPED = 0.03  # in float32 a near tie can go either way, and the rest of that set's result follows it


def _compared(space: Workspace, work: str, solve: Callable[[Tensor], Tensor], x: Tensor) -> Iterator[Result]:
    """`solve` returns one result for each set in x."""
    placed = x.to(space.device)
    same = torch.isclose(solve(placed).cpu().double(), solve(x).double(), atol=1e-3).flatten(1).all(dim=1)
    yield Check(
        f"{work}, share of the sets that differ from the CPU's", float((~same).float().mean()), _TIPPED
    )
    here, there = space.median_seconds(lambda: solve(x)), space.median_seconds(lambda: solve(placed))
    detail = f"{here / there:.1f} times as fast as the CPU's {1e3 * here:.3g} ms"
    yield Figure(f"{work} on {' x '.join(map(str, x.shape))}", 1e3 * there, "ms", detail)


def measure(space: Workspace) -> Iterator[Result]:
    rng, shape = stream(0, "kernels"), space.sizes.mixtures
    centres = rng.standard_normal((_COMPONENTS, shape[2]))
    mixed = torch.from_numpy(centres[rng.integers(_COMPONENTS, size=shape[:2])] + rng.standard_normal(shape))

    def means(x: Tensor) -> Tensor:
        return torch.as_tensor(bodhi_exp.fit_mixture(x, _COMPONENTS, _ITERATIONS, tol=0).means)

    yield from _compared(space, f"{_ITERATIONS} iterations of EM", means, mixed.float())
    plain = torch.from_numpy(rng.standard_normal(space.sizes.partitions)).float()
    yield from _compared(space, "MDAV", lambda x: bodhi_exp.mdav(x, _GROUP), plain)
