"""Explicit randomness: one independent stream for each seed and purpose."""

import hashlib

import numpy as np


def stream(seed: int, *labels: str | int) -> np.random.Generator:
    """Return the generator for a seed and labels such as (role, sample, layer).

    It depends on nothing else, so results do not change with batch size, job order, device or cache.
    It is for experiments: anyone who knows the seed can subtract the noise.
    """
    name = repr([str(part) for part in (seed, *labels)])
    return np.random.default_rng(int.from_bytes(hashlib.blake2b(name.encode(), digest_size=16).digest()))
