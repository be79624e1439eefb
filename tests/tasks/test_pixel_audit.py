import io

import numpy as np
import pytest
import torch
from PIL import Image

from bodhi_exp.assessors.auditor import AuditSettings
from bodhi_exp.assessors.empa import Empa
from bodhi_exp.audit.pixels import Target, audit_pixels
from bodhi_exp.backbones.contrastive import Siglip
from bodhi_exp.backbones.extractor import Extractor
from bodhi_exp.core.cache import Cache
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.sample import Sample
from bodhi_exp.mechanisms.base import Site
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.mechanisms.pixels import perturb

TRIALS = 40


@pytest.fixture
def no_keypoints(monkeypatch):
    """SIFT takes half of a small audit's time, and has no part in the verdict."""
    monkeypatch.setattr("bodhi_exp.audit.pixel_metrics._descriptors", lambda image: ([], []))


def test_correct_pixel_noise_is_rarely_flagged(model_folder, tmp_path, no_keypoints):
    extractor = Extractor(Siglip(name=str(model_folder("siglip")), device="cpu"), Cache(tmp_path))
    Sample().photos()[0].load().resize((48, 48)).save(buffer := io.BytesIO(), "PNG")
    photo, region, noise = Photo("a", buffer.getvalue()), np.ones((48, 48), dtype=bool), Noise(scale=0.05)
    verdicts = []
    for seed in range(TRIALS):
        target = Target(
            photo, region, lambda picture, seed=seed: perturb(picture, region, noise, Site(seed, "a"))
        )
        settings = AuditSettings(replicates=19)
        verdicts.append(
            audit_pixels(
                [target], extractor, noise, Empa(components=2), settings, seed, torch.device("cpu")
            ).verdict
        )
    assert verdicts.count("consistent") >= 0.85 * TRIALS


def test_pixel_noise_less_its_mean_over_the_pictures_is_a_mismatch(model_folder, tmp_path, no_keypoints):
    extractor = Extractor(Siglip(name=str(model_folder("siglip")), device="cpu"), Cache(tmp_path))
    noise = np.random.default_rng(0).normal(0, 0.05 * 255, (20, 48, 48, 3))
    targets = []
    for photo, own in zip(Sample().photos(), noise - noise.mean(axis=0), strict=False):
        (clean := photo.load().resize((48, 48))).save(buffer := io.BytesIO(), "PNG")
        seen = Image.fromarray((np.asarray(clean) + own).clip(0, 255).round().astype(np.uint8))
        targets.append(
            Target(Photo(photo.name, buffer.getvalue()), np.ones((48, 48), bool), lambda _, x=seen: x)
        )
    declared, settings = Noise(family="gaussian", scale=0.05), AuditSettings(replicates=19)
    result = audit_pixels(targets, extractor, declared, Empa(components=2), settings, 0, torch.device("cpu"))
    assert result.verdict == "mismatch" and "one position in up to 8 images" in result.findings[0]
