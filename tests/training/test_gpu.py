"""Fine-tuning on CUDA: every paradigm, in every precision, with stages, and resumed."""

from dataclasses import replace

import pytest
import torch

from bodhi_exp.client.codecs import Pca
from bodhi_exp.client.stages import Stages
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.pruning.baselines import Random
from bodhi_exp.training.paradigms import Centralized, Federated, Split, UShaped
from tests.training.small import final_weights, trained

pytestmark = pytest.mark.gpu


def on_gpu(vlm, dtype="float32"):
    return replace(vlm, dtype=dtype).to(torch.device("cuda"))


def update(run):
    """Return all of LoRA's B, which starts at zero."""
    return torch.cat([v.flatten() for name, v in sorted(final_weights(run).items()) if "_B" in name])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "paradigm", [Centralized(), Federated(clients=2), Split(clients=2), UShaped(clients=2)]
)
def test_every_paradigm_learns_what_it_does_on_the_cpu(vlm, tmp_path, paradigm, dtype):
    here, there = (
        trained(vlm, tmp_path / "a", paradigm),
        trained(on_gpu(vlm, dtype), tmp_path / "b", paradigm),
    )
    assert torch.cosine_similarity(update(here), update(there), dim=0) > (
        0.999 if dtype == "float32" else 0.97
    )


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("place", ["tokens", "cut"])
def test_noise_a_trained_codec_and_the_recording_work(vlm, tmp_path, place, dtype):
    def loss(model, folder):
        stages = Stages(Noise(scale=0.01, clip_norm=50), Pca(components=32, bits=8, trainable=True), place)
        run = trained(model, folder, UShaped(clients=2), stages=stages, policy=Random(), record=True)
        return run.history()[-1]["loss"]

    assert loss(on_gpu(vlm, dtype), tmp_path / "a") == pytest.approx(loss(vlm, tmp_path / "b"), rel=1e-2)


@pytest.mark.parametrize("batch_size", [2, 8])  # with 8, activations are recomputed
def test_a_resumed_run_draws_the_same_dropout(vlm, tmp_path, batch_size):
    def run():
        return trained(on_gpu(vlm), tmp_path, Split(clients=2), dropout=0.2, batch_size=batch_size)

    whole = update(run())
    for state in tmp_path.glob("checkpoint/*/state-0002*"):
        state.unlink()
    assert torch.cosine_similarity(update(run()), whole, dim=0) > 0.9999
