"""Spares the work that hundreds of tests would repeat. A command that starts a new Python does it all.

Figures are made, but their files are blank. A test that looks at one asks for `real_figures`.
Likewise, attackers spend next to nothing at any effort, and have a stand-in judge and a small decoder.
"""

import copy
import inspect
import io
import pickle
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path

import chardet
import pytest
from alembic.script import ScriptDirectory
from fontTools import subset
from PIL import Image
from sqlalchemy import Engine, event
from torch.nn import functional
from transformers import AutoConfig, AutoProcessor, PreTrainedModel

from bodhi_exp.attacks import effort
from bodhi_exp.attacks.pixels import judge, network, reconstruction
from bodhi_exp.attacks.scoring import conclusion
from bodhi_exp.attacks.secrets import practice
from bodhi_exp.core import hub
from bodhi_exp.core.identity import describe, digest, file_digest, path_digest
from bodhi_exp.data import images, photos, sample
from bodhi_exp.data.sample import Sample
from bodhi_exp.reporting import figures
from bodhi_exp.sensitivity import head
from bodhi_exp.tasks import calibration
from tests import config_shortcuts

REAL_BUDGETS = dict(effort.BUDGETS)
_LEAST = effort.Budget(6, 6, 1, 4, 2, victims=1000, charts=8, encoder_gflops=13)
_DECODER = {name: getattr(network, name) for name in ("_WIDTH", "_BLOCKS", "_BATCH")}
_SMALL = 10**7  # bytes of weights
_render, _controls, _get_heads = figures.render, conclusion._controls, ScriptDirectory.get_heads
_undefended, _heads, _laid_out = {}, {}, set()


def _find_last_migration_once(scripts):
    if scripts.dir not in _heads:
        _heads[scripts.dir] = _get_heads(scripts)
    return _heads[scripts.dir]


@cache
def _blank_files():
    Image.new("L", (1, 1)).save(png := io.BytesIO(), "png")
    return {"png": png.getvalue(), "pdf": b"blank", "svg": b"blank"}


def _lay_out_each_kind_once(figure):
    """Matplotlib finds some faults only as it draws."""
    kind = frozenset((axis.get_xlabel(), axis.get_ylabel(), axis.get_yscale()) for axis in figure.axes)
    if kind not in _laid_out:
        figure.draw_without_rendering()
        _laid_out.add(kind)
    return _blank_files()


@pytest.fixture
def real_figures(monkeypatch):
    monkeypatch.setattr(figures, "render", _render)


@pytest.fixture
def real_decoder(monkeypatch):
    for name, value in _DECODER.items():
        monkeypatch.setattr(network, name, value)


@pytest.fixture
def shared_controls(monkeypatch):
    """For tests of many defences on one encoder: each attack runs once without a defence, as in a sweep."""

    def controls(attack, scenario, result, key):
        if not scenario.pipeline.is_defended:
            return _controls(attack, scenario, result, key)
        data = [(question.content, question.attributes) for question in scenario.questions]
        client = describe([attack, scenario.pipeline.encoder, effort.BUDGETS])
        name = digest(client, data, scenario.identities, scenario.seed)
        if name not in _undefended:
            _undefended[name] = _controls(attack, scenario, result, key)
        return _undefended[name]

    monkeypatch.setattr(conclusion, "_controls", controls)


@pytest.fixture
def fewer_conditions(monkeypatch):
    """For a calibration whose rates are not looked at. Its faults differ only in their noise."""
    every = calibration.conditions
    monkeypatch.setattr(calibration, "conditions", lambda noise: dict(islice(every(noise).items(), 2)))
    monkeypatch.setattr(calibration, "other_correct", lambda *_: ())


class SmallJudge:
    """Stands in for the usual judge: the cosine of two thumbnails."""

    name = "small/judge"

    def fingerprint(self):
        return "small"

    def embed(self, picture):
        thumbnail = functional.adaptive_avg_pool2d(picture / 255 - 0.5, 8)
        return functional.normalize(thumbnail.flatten(), dim=0)


_BUILT_IN, _read_image = {photo.source for photo in Sample().listing()}, photos.read_image
_read_built_in = cache(_read_image)


def _decode_built_in_photographs_once(source, *options):
    is_built_in = isinstance(source, Path) and source in _BUILT_IN
    return _read_built_in(source, *options).copy() if is_built_in else _read_image(source, *options)


def _loading_small_models_once(load):
    """A copy is five times faster. `with_only` makes a class for each party, whose closure holds its layers."""
    loaded = {}

    def from_pretrained(kind, folder, *arguments, **options):
        weights = Path(str(folder), "model.safetensors")
        if not weights.is_file() or weights.stat().st_size > _SMALL:
            return load(kind, folder, *arguments, **options)
        party = repr(inspect.getclosurevars(kind.__init__).nonlocals)
        key = kind.__name__, party, str(folder), path_digest(Path(folder)), pickle.dumps(options)
        if key not in loaded:
            loaded[key] = load(kind, folder, *arguments, **options)
        return copy.deepcopy(loaded[key])

    return classmethod(from_pretrained)


def _digest_unless_the_hub_names_it(path):
    """The Hub's cache names a large file after its content, which would take seconds to read."""
    stored = path.resolve()
    return (
        stored.name if stored.parent.name == "blobs" and stored.stat().st_size > _SMALL else file_digest(path)
    )


@cache
def take():
    config_shortcuts.take()
    hub.file_digest = _digest_unless_the_hub_names_it
    chardet.detect = lru_cache(chardet.detect)
    for owner in (AutoConfig, AutoProcessor, PreTrainedModel):
        owner.from_pretrained = _loading_small_models_once(owner.from_pretrained.__func__)
    network._WIDTH, network._BLOCKS, network._BATCH = 32, 1, 4
    practice._SIDE = 128
    sample.upright_size = cache(images.upright_size)
    effort.BUDGETS.update(dict.fromkeys(REAL_BUDGETS, _LEAST))
    head._MIN_STEPS = 20
    reconstruction.judge_named = lambda name, device: (
        SmallJudge() if name in (judge.USUAL, judge.OTHER) else judge.judge_named(name, device)
    )
    figures.render = _lay_out_each_kind_once
    photos.read_image = _decode_built_in_photographs_once
    # Each new MLflow store would load all of its migrations again, to learn which is the last.
    ScriptDirectory.get_heads = _find_last_migration_once
    # Waiting for the disk guards only against a loss of power.
    event.listen(Engine, "connect", lambda database, _: database.execute("PRAGMA synchronous = OFF"))
    # A PDF places its glyphs itself, and reading these tables takes longer than drawing the figure.
    subset.Options._drop_tables_default += ["GDEF", "GPOS", "GSUB", "MATH", "kern"]
