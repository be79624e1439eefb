import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA

from bodhi_exp.client.codecs import Codec, Pca
from bodhi_exp.client.pipeline import Request
from bodhi_exp.client.rounding import Quantiser, pack_bits, unpack_bits
from bodhi_exp.client.stages import Stages
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.errors import InputError
from bodhi_exp.mechanisms.base import Site
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.pruning.baselines import Random
from tests.training.small import questions

REQUEST = Request.of(questions(1)[0])


@given(st.sampled_from([1, 2, 3, 4, 8]), st.integers(1, 40), st.integers(0, 99))
def test_packing_is_numpys_and_loses_nothing(bits, count, seed):
    codes = np.random.default_rng(seed).integers(2**bits, size=(3, count), dtype=np.uint8)
    digits = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little").reshape(3, -1)
    packed = pack_bits(torch.from_numpy(codes), bits)
    np.testing.assert_array_equal(packed, np.packbits(digits, axis=1, bitorder="little"))
    np.testing.assert_array_equal(unpack_bits(packed, bits, count), codes)


# The least error of evenly spaced levels on a normal value (Max, 1960), and at 8 bits that of levels over ±3.3.
@pytest.mark.parametrize(("bits", "least"), [(1, 0.3634), (2, 0.1188), (4, 0.01154), (8, 5.5e-5)])
def test_rounding_comes_near_the_best_uniform_quantiser_whatever_the_channels_units(bits, least):
    generator = torch.Generator().manual_seed(0)
    units, shifts = torch.linspace(1, 3, 512), 100 * torch.randn(512, generator=generator)
    public, values = torch.randn(2, 2000, 512, generator=generator) * units + shifts
    (quantiser := Quantiser(bits)).fit(public)
    error = ((quantiser.unpack(quantiser.pack(values)) - values) / units).square().mean()
    assert error == pytest.approx(least, rel=0.15)


@pytest.mark.parametrize("shape", [(300, 20), (12, 50)])
def test_the_projection_is_scikit_learns(shape):
    public = (
        torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.linspace(1, 5, shape[1]) + 3
    )
    (stage := Pca(components=5).projection()).fit(public)
    oracle = PCA(5, svd_solver="full").fit(public.numpy())
    np.testing.assert_allclose(
        sent := stage(public, Site(0, "")), oracle.transform(public.numpy()), atol=1e-3
    )
    np.testing.assert_allclose(stage.decoder(sent), oracle.inverse_transform(sent.numpy()), atol=1e-3)


@pytest.mark.parametrize(
    ("codec", "per_token"),
    [
        (Codec(), 32 * 4),
        (Codec(bits=8), 32 + 2),
        (Codec(bits=4), 16 + 2),
        (Codec(bits=2), 8 + 2),
        (Pca(), 8 * 4),
        (Pca(components=5, bits=4), 3 + 2),
    ],
)
def test_a_message_is_its_packed_values_their_scales_and_its_mask(vlm, codec, per_token):
    sent = VlmPipeline(vlm, Random(), Stages(codec=codec)).send([REQUEST])
    assert sent.message.nbytes == 26 * per_token + 8
    assert torch.equal(sent.message.kept(64), sent.visuals[0].pruned.mask.nonzero()[:, 0])


def test_noise_goes_on_the_projection_and_the_rounding_comes_last(vlm):
    pipeline = VlmPipeline(
        vlm, stages=Stages(Noise(family="gaussian", scale=0.5), Pca(components=16, bits=8))
    )
    passage = pipeline.send([REQUEST]).passage
    assert passage.clean.shape == (64, 16) and (passage.noised - passage.clean).std() == pytest.approx(
        0.5, rel=0.1
    )
    assert 0 < (passage.values - passage.noised).abs().max() < 0.02


def test_the_server_decodes_a_defence_that_changes_the_width_or_gives_integers(vlm):
    mixing, clean = torch.randn(32, 48, generator=torch.Generator().manual_seed(0)), VlmPipeline(vlm)
    expected = clean.prompt(clean.visual(REQUEST)).visual.tokens
    for defence in (lambda x: x @ mixing, lambda x: (3e4 * x).round().int()):
        pipeline = VlmPipeline(vlm, stages=Stages(defence))
        found = pipeline.prompt(pipeline.visual(REQUEST)).visual.tokens
        torch.testing.assert_close(found, expected, rtol=0, atol=0.02 * float(expected.std()))


def test_settings_that_cannot_work_are_refused(vlm):
    with pytest.raises(InputError, match="choose from 1, 2, 3, 4, 8"):
        Codec(bits=5)
    with pytest.raises(InputError, match="give at most 32"):
        VlmPipeline(vlm, stages=Stages(codec=Pca(components=33))).send([REQUEST])
    with pytest.raises(InputError, match="every position must be sent"):
        VlmPipeline(vlm, stages=Stages(lambda x: x[:, 1:], noise_at="cut"), cut=2).send([REQUEST])
