"""Identity from different photographs, and repeated queries."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import bodhi_exp
from benchmarks.coverage import trial
from bodhi_exp.attacks.gallery.identities import IdentityGallery
from bodhi_exp.attacks.identity import Identity
from bodhi_exp.core.errors import InputError
from bodhi_exp.data.plants import Subject, planted
from bodhi_exp.pruning.annotated import Annotated
from tests.attacks.test_controls import DATA, PureNoise, staged
from tests.training.small import subjects_on_disk


def with_subjects(vlm, tmp_path_factory, **options):
    plant = Subject(root=str(subjects_on_disk(tmp_path_factory)))
    return replace(staged(vlm, None, data=planted(DATA[:40], plant, 0), **options), plant=plant)


def test_a_planted_subject_is_found_unless_its_pixels_never_reach_the_encoder(vlm, tmp_path_factory):
    blanked = Annotated(concepts="secret", stage="before")
    plain, *hidden = (
        Identity().run(with_subjects(vlm, tmp_path_factory, **options))
        for options in ({}, {"policy": blanked}, {"mechanism": PureNoise()})
    )
    assert [score.baseline for score in plain.scores] == pytest.approx([1 / 6, 1 / 3])
    assert all(score.works for score in plain.scores) and plain.main.lead.value > 0.3
    assert not any(score.works for result in hidden for score in result.scores)


def test_the_gallery_never_holds_the_victims_photograph_and_its_gap_tells_nothing(vlm, tmp_path_factory):
    gallery = IdentityGallery.of(with_subjects(vlm, tmp_path_factory))
    photos = [photo for own in gallery.photos.values() for photo in own]
    for victim in gallery.victims:
        allowed = gallery.allowed(victim)
        assert victim.photo.secret.photo not in [photos[row] for rows in allowed for row in rows]
        assert list(map(len, allowed)) == [len(own) - 1 for own in gallery.photos.values()]


def pictures(count):
    return [Image.fromarray(np.full((8, 8, 3), number, dtype=np.uint8)) for number in range(count)]


@pytest.mark.parametrize(
    ("shared", "overall", "within"), [("who", True, True), ("kind", True, False), ("", False, False)]
)
def test_only_what_photographs_of_one_identity_share_counts(shared, overall, within):
    rng, who = np.random.default_rng(0), np.arange(96) % 12
    signal = {"who": who, "kind": who % 6, "": 0 * who}[shared]
    features = torch.from_numpy(rng.normal(size=(96, 16)) + 4 * rng.normal(size=(12, 16))[signal]).float()
    found = bodhi_exp.measure_leakage(
        features, pictures(96), None, "identity", labels=who % 6, identities=who
    )
    assert [score.works for score in found["identity"].result.scores] == [overall, within, overall]
    assert (
        found.metrics["identity_top1_baseline"] == 1 / 12
        and found.metrics["identity_top1_within_class_baseline"] == 0.5
    )


def test_always_naming_the_commonest_identity_is_the_baseline():
    who = [0] * 20 + [1] * 4 + [2, None]
    found = bodhi_exp.measure_leakage(torch.randn(26, 4), pictures(26), attacks="identity", identities=who)[
        "identity"
    ]
    assert (
        found.metrics["images"] == 24
        and found.metrics["top1_baseline"] == 20 / 24
        and found.conclusion != "leaks"
    )
    with pytest.raises(InputError, match="two identities or more"):
        bodhi_exp.measure_leakage(torch.randn(8, 4), pictures(8), attacks="identity", identities=range(8))


def test_one_common_identity_does_not_hide_that_the_others_are_found(monkeypatch):
    def rankings(scenario, gallery):  # right about all but the common one
        return [(victim, torch.eye(6)[max(1, int(gallery.name_of(victim)))]) for victim in gallery.victims]

    monkeypatch.setattr(Identity, "_rankings", staticmethod(rankings))
    who = [0] * 40 + [1, 2, 3, 4, 5] * 4
    found = bodhi_exp.measure_leakage(torch.randn(60, 2), pictures(60), attacks="identity", identities=who)[
        "identity"
    ]
    assert not found.result.main.works and "every identity counting alike" in found.doubt
    assert found.metrics["top1_balanced"] == pytest.approx(5 / 6)


def test_its_intervals_hold_under_the_null():
    """The benchmark has the trials with a defence too, which take far longer."""
    assert sum(all(trial(seed, ["identity"]).values()) for seed in range(15) if seed % 5) >= 11
