"""Batched EM beside scikit-learn, and batched MDAV beside plain NumPy."""

import warnings
from collections.abc import Iterator

import numpy as np
import torch
from sklearn.mixture import GaussianMixture

import bodhi_exp
from benchmarks.common import Row, best_times
from bodhi_exp.mixture.em import Em
from tests.oracles import plain_mdav


def _mixtures(iterations: int) -> Row:
    rng = np.random.default_rng(0)
    centres = 0.2 * rng.standard_normal((4, 384))
    x = (centres[rng.integers(4, size=(100, 512))] + rng.standard_normal((100, 512, 384))).astype(np.float32)
    weights, means, variances = (
        np.full(4, 0.25),
        centres + 0.1 * rng.standard_normal((4, 384)),
        np.ones((4, 384)),
    )
    start = tuple(torch.from_numpy(part)[None] for part in (weights, means, variances))
    initial = {"weights_init": weights, "means_init": means, "precisions_init": 1 / variances}
    initial = {name: part.astype(np.float32) for name, part in initial.items()}

    def theirs() -> np.ndarray:
        model = GaussianMixture(
            4,
            covariance_type="diag",
            tol=0,
            reg_covar=1e-8,
            max_iter=iterations,
            init_params="random_from_data",
            **initial,
        )
        with warnings.catch_warnings(action="ignore"):
            return np.stack([model.fit(vectors).means_ for vectors in x])

    def ours() -> np.ndarray:
        return Em(4, iterations, 0).fit(torch.from_numpy(x), start=start).means.numpy()

    # In float32 a vector on the border between two components can tip either way.
    same = int(np.isclose(ours(), theirs(), atol=1e-3).all(axis=(1, 2)).sum())
    assert same >= 97, f"only {same} of 100 fits agree"
    slow, fast = best_times(theirs, ours, repeats=200 // iterations + 1)
    detail = f"{fast:.2f} s, {slow:.2f} s; {same} of 100 fits agree to 0.001"
    return Row(
        f"100 mixture fits of {iterations} iterations, times as fast as scikit-learn",
        slow / fast,
        8,
        True,
        detail,
    )


def _mdav() -> Row:
    x = np.random.default_rng(0).standard_normal((130, 256, 384)).astype(np.float32)

    def theirs() -> np.ndarray:
        return np.stack([plain_mdav(vectors, 8) for vectors in x])

    # In float32 the two can round a near tie differently.
    same = int((bodhi_exp.mdav(x, 8) == theirs()).all(axis=1).sum())
    assert same >= 127, f"only {same} of 130 partitions agree"
    slow, fast = best_times(theirs, lambda: bodhi_exp.mdav(x, 8), repeats=5)
    detail = f"{fast:.3f} s, {slow:.3f} s; {same} of 130 partitions identical"
    return Row("MDAV on 130 sets, times as fast as NumPy", slow / fast, 4, True, detail)


def measure() -> Iterator[Row]:
    yield _mixtures(20)
    yield _mixtures(100)  # the paper's cap
    yield _mdav()
