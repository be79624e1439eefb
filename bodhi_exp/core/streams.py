"""Explicit randomness: one independent stream for each seed and purpose."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch


def stream(seed: int, *labels: str | int) -> np.random.Generator:
    """Return the generator for a seed and labels such as (role, sample, layer).

    It depends on nothing else, so results do not change with batch size, job order, device or cache.
    It is for experiments: anyone who knows the seed can subtract the noise.
    """
    name = repr([str(part) for part in (seed, *labels)])
    return np.random.default_rng(int.from_bytes(hashlib.blake2b(name.encode(), digest_size=16).digest()))


def seed_torch(seed: int, *labels: str | int) -> None:
    """Seed torch's own generator, which dropout and new layers draw from."""
    torch.manual_seed(int(stream(seed, *labels).integers(2**63)))


@contextmanager
def _torch_seeded(seed: int) -> Iterator[None]:
    """Seed the generators of the CPU and of the accelerators that are in use, and then restore their states."""
    generators = [torch.default_generator]
    # `torch.manual_seed` would also seed a CUDA device that starts later, and that could not be undone.
    if torch.cuda.is_initialized():
        generators += torch.cuda.default_generators
    if torch.backends.mps.is_available():
        generators.append(torch.mps._get_default_mps_generator())
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def seeded_torch(seed: int, *labels: str | int) -> AbstractContextManager[None]:
    """Seed torch's generators for a block, and then restore their states."""
    return _torch_seeded(int(stream(seed, *labels).integers(2**63)))


@contextmanager
def seeded_globally(rng: np.random.Generator) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python for a while, as users' code draws from those."""
    before, seed = (random.getstate(), np.random.get_state()), int(rng.integers(2**63))
    with _torch_seeded(seed):
        random.seed(seed)
        np.random.seed(divmod(seed, 2**32))
        try:
            yield
        finally:
            random.setstate(before[0])
            np.random.set_state(before[1])
