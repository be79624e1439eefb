"""A cache key covers the code that decides its values, and no other code."""

import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from bodhi_exp.audit.conditions import conditions
from bodhi_exp.backbones.contrastive import Siglip
from bodhi_exp.core import code
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.identity import describe
from bodhi_exp.data.pictures import Picture
from bodhi_exp.mixture.em import Em
from bodhi_exp.tasks.audit import audit, imported_late
from bodhi_exp.vlm.llava import Llava
from bodhi_exp.vlm.smolvlm import SmolVlm
from tests.vlm.tiny import noise_image, tiny_folder

KEYS = {
    "features": partial(code.code_digest, Siglip),
    "tokens": partial(code.code_digest, SmolVlm, methods=("encode",)),
    "answers": partial(code.code_digest, SmolVlm, methods=("generate",)),
    "sweep": partial(code.code_digest, audit),
}


@pytest.fixture
def package(tmp_path):
    """A copy of the source, to edit."""
    return shutil.copytree(
        code._PACKAGE, tmp_path / "bodhi_exp", ignore=shutil.ignore_patterns("__pycache__")
    )


def keys_of(package, monkeypatch, keys=KEYS):
    with monkeypatch.context() as patch:
        patch.setattr(code, "_PACKAGE", package)
        try:
            code.code_digest.cache_clear(), code._our_source.cache_clear()
            return {name: key() for name, key in keys.items()}
        finally:
            code.code_digest.cache_clear(), code._our_source.cache_clear()


@pytest.mark.parametrize(
    ("file", "old", "new", "outdated"),
    [
        ("core/errors.py", "is not known", "is unknown", set()),
        ("reporting/audit.py", "import ", "import  os, ", set()),
        ("core/hub.py", "Check the name and", "Look at the name and", set()),
        ("vlm/base.py", "overflows in", "is too large for", set()),
        ("core/geometry.py", "Return the whole RGB", "Give the whole RGB", set()),
        ("training/schedule.py", "rounds: int = 3", "rounds: int = 4", set()),
        ("core/geometry.py", "BICUBIC", "BILINEAR", {"features", "sweep"}),
        ("core/geometry.py", "decimals=5", "decimals=4", {"sweep"}),
        ("vlm/smolvlm.py", "do_image_splitting=False", "do_image_splitting=True", {"tokens"}),
        ("vlm/generation.py", "argmax", "argmin", {"answers"}),
        ("vlm/loading.py", "model.eval()", "model.train()", {"tokens", "answers"}),
        ("audit/checks/rounding.py", "= 1.35", "= 1.36", {"sweep"}),
    ],
)
def test_an_edit_outdates_what_it_decides_and_nothing_else(package, monkeypatch, file, old, new, outdated):
    before, text = keys_of(package, monkeypatch), (package / file).read_text()
    assert old in text
    (package / file).write_text(text.replace(old, new, 1))
    assert {name for name, key in keys_of(package, monkeypatch).items() if key != before[name]} == outdated


def test_the_calibrations_faults_count_though_checks_of_settings_share_their_name(package, monkeypatch):
    key = partial(keys_of, package, monkeypatch, {"faults": partial(code.code_digest, conditions)})
    for file, old, new, outdates in [
        ("mechanisms/faults.py", "needs a clip to skip", "needs a clip", False),
        ("audit/conditions.py", "factor=0.95", "factor=0.96", True),
        ("mechanisms/faults.py", "*= 0.1", "*= 0.2", True),
    ]:
        before, text = key(), (package / file).read_text()
        assert old in text
        (package / file).write_text(text.replace(old, new, 1))
        assert (key() != before) == outdates, old


def test_code_that_is_imported_late_counts_where_it_runs(package, monkeypatch):
    keys = {on: partial(code.code_digest, audit, *imported_late(tradeoff=on)) for on in (False, True)}
    keys["em"] = partial(code.code_digest, Em)
    for file, old, new, outdated in [
        ("attacks/scoring/scores.py", "return ", "return 0, ", {True}),
        ("mixture/kernels.py", "= -50.0", "= -40.0", {False, True, "em"}),
    ]:
        before, text = keys_of(package, monkeypatch, keys), (package / file).read_text()
        assert old in text
        (package / file).write_text(text.replace(old, new))
        after = keys_of(package, monkeypatch, keys)
        assert {name for name in keys if after[name] != before[name]} == outdated


def scaled_by(factor):
    class Scaled(Llava):
        def _encode(self, pixels):
            encoded = super()._encode(pixels)
            return replace(encoded, tokens=factor * encoded.tokens)

    return Scaled


class Shifted(Llava):
    def __init__(self, shift, **settings):
        super().__init__(**settings)
        self.shift = shift

    def _encode(self, pixels):
        encoded = super()._encode(pixels)
        return replace(encoded, tokens=encoded.tokens + self.shift)


def test_subclasses_on_the_same_weights_get_their_own_tokens(tmp_path_factory, tmp_path):
    kinds = Llava, scaled_by(2), scaled_by(3), partial(Shifted, shift=1), partial(Shifted, shift=2)
    plain, *others = (
        kind(name=tiny_folder(tmp_path_factory, "llava"), dtype="float32")
        .unloaded()
        .encoded(Picture.of(noise_image(0)), Cache(tmp_path))
        .tokens
        for kind in kinds
    )
    torch.testing.assert_close(others, [2 * plain, 3 * plain, plain + 1, plain + 2])


def test_modules_and_functions_are_told_apart_by_what_they_compute():
    def times(factor):
        return lambda x: factor * x

    def linear(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(2, 2))

    def made():
        functions = [lambda x: x + 1, lambda x: x + 2, times(2), times(torch.ones(2)), times(torch.zeros(2))]
        others = [partial(torch.round, decimals=1), partial(torch.round, decimals=2), torch.tanh, torch.relu]
        modules = [
            linear(0),
            linear(1),
            nn.Dropout(0.1),
            nn.Dropout(0.2),
            nn.Dropout(0.2).eval(),
            linear(0).forward,
        ]
        return [str(describe(part)) for part in (*functions, *others, *modules)]

    assert len(set(made())) == 15 and made() == made()
