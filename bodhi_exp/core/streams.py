"""Explicit randomness: one independent stream for each seed and purpose."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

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
def seeded_torch(seed: int, *labels: str | int) -> Iterator[None]:
    """Seed torch's generator for a block, and then restore the state of the CPU's."""
    with torch.random.fork_rng(devices=[]):
        seed_torch(seed, *labels)
        yield


@contextmanager
def seeded_globally(rng: np.random.Generator) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python for a while, as users' code draws from those."""
    before, seed = (random.getstate(), np.random.get_state()), int(rng.integers(2**63))
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(devices=gpus):
        # Seeding every kind of device takes a millisecond, where the CPU alone takes microseconds.
        if gpus or torch.backends.mps.is_available():
            torch.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(divmod(seed, 2**32))
        try:
            yield
        finally:
            random.setstate(before[0])
            np.random.set_state(before[1])
