"""A cache key covers all the code that may decide its values."""

import shutil
from dataclasses import replace
from functools import cache, partial
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import numpy as np
import pytest
import torch
from torch import nn

from bodhi_exp.attacks.inversion import Inversion
from bodhi_exp.backbones.contrastive import Siglip
from bodhi_exp.core import code
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.files import WORKDIR_MARK
from bodhi_exp.core.identity import describe, path_digest
from bodhi_exp.data.pictures import Picture
from bodhi_exp.mixture.em import Em
from bodhi_exp.tasks.audit import audit
from bodhi_exp.vlm.llava import Llava
from bodhi_exp.vlm.smolvlm import SmolVlm
from tests.vlm.tiny import noise_image, tiny_folder

KEYS = {"features": Siglip, "tokens": SmolVlm, "mixture": Em, "attack": Inversion, "task": audit}


def keys_of(package, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(code, "_PACKAGE", package)
        patch.setattr(code, "_our_package", cache(code._our_package.__wrapped__))
        return {name: code.code_digest.__wrapped__(definition) for name, definition in KEYS.items()}


@pytest.mark.parametrize(
    ("file", "outdated"),
    [
        ("core/progress.py", set(KEYS)),
        ("backbones/base.py", {"features", "tokens", "attack", "task"}),
        ("vlm/generation.py", {"tokens", "attack", "task"}),
        ("mixture/kernels.py", {"mixture", "attack", "task"}),
        ("attacks/scoring/scores.py", {"attack", "task"}),  # which the audit imports only as it runs
        ("reporting/audit.py", {"task"}),
        ("app/main.py", set()),
    ],
)
def test_an_edit_outdates_all_that_may_use_it_and_nothing_below(tmp_path, monkeypatch, file, outdated):
    package = shutil.copytree(code._PACKAGE, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    before = keys_of(package, monkeypatch)
    (package / file).write_text((package / file).read_text() + "edited = True\n")
    assert {name for name, key in keys_of(package, monkeypatch).items() if key != before[name]} == outdated


def test_a_digest_covers_every_package_that_an_independent_reader_finds_imported():
    graph = grimp.build_graph("bodhi_exp", cache_dir=None)
    for definition in KEYS.values():
        code._add(definition.__module__, found := {})
        upstream = graph.find_upstream_modules(definition.__module__) - {"bodhi_exp"}
        assert {".".join(module.split(".")[:2]) for module in upstream} <= found.keys()


def test_no_module_imports_itself_by_way_of_others():
    graph = grimp.build_graph("bodhi_exp", exclude_type_checking_imports=True, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert set(TopologicalSorter(imports).static_order()) == graph.modules  # it raises on a cycle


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


class Own:
    def __init__(self, setting):
        self._setting = setting


@pytest.mark.parametrize("form", [int, str, np.array, lambda n: {"n": n}, lambda n: nn.Dropout(n / 10)])
def test_a_setting_that_a_users_class_keeps_private_counts(form):
    assert describe(Own(form(1))) == describe(Own(form(1))) != describe(Own(form(2)))


def reads(features, file):
    return features + float(Path(file).read_text())


@pytest.mark.parametrize(
    "component",
    [
        Own,
        lambda file: Own(Path(file).parent),
        lambda file: partial(reads, file=file),
        lambda file: lambda x: reads(x, file),
    ],
    ids=["a class", "its folder", "a partial", "a closure"],
)
def test_a_file_that_a_users_component_names_counts_by_what_it_holds(component, tmp_path):
    made, keys, stored = component(str(tmp_path / "amount.txt")), [], []
    for text in ("1", "22", "1"):
        (tmp_path / "amount.txt").write_text(text)
        keys.append(describe(made))
        stored.append(describe(made, code=False))
    assert keys[0] == keys[2] != keys[1] and stored[0] == stored[1]


def test_a_name_from_the_top_level_counts_with_all_of_the_package():
    code._add_ours("bodhi_exp.audit_features", found := {})
    assert "bodhi_exp.audit" in found


OFFSET = torch.zeros(2)


def test_a_functions_key_follows_a_global_that_only_an_inner_function_names(monkeypatch):
    def shift(rows):
        return list(map(lambda row: row + OFFSET, rows))  # noqa: C417

    before, stored = describe(shift), describe(shift, code=False)
    monkeypatch.setitem(globals(), "OFFSET", torch.ones(2))
    assert describe(shift) != before and describe(shift, code=False) == stored


def test_a_folders_digest_follows_its_files_and_not_a_work_directory_in_it(tmp_path):
    (tmp_path / "a.png").write_text("first")
    before = path_digest(tmp_path)
    (tmp_path / "outputs").mkdir()
    for name in (WORKDIR_MARK, "mlflow.db"):
        (tmp_path / "outputs" / name).touch()
    assert path_digest(tmp_path) == before
    (tmp_path / "a.png").write_text("second")
    assert path_digest(tmp_path) != before
