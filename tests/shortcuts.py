"""Spares the libraries work that hundreds of commands would repeat. A command that starts a new Python does it all.

Figures are made, but their files are blank. A test that looks at one asks for `real_figures`.
Likewise, attackers spend next to nothing at any effort, and have a stand-in judge.
"""

import copy
import inspect
import io
import pickle
from dataclasses import replace
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from unittest import mock

import chardet
import hydra
import omegaconf
import pytest
from alembic.script import ScriptDirectory
from fontTools import subset
from hydra._internal import config_loader_impl, defaults_list
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository
from hydra.core.override_parser import overrides_parser
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, grammar_parser
from omegaconf.basecontainer import BaseContainer
from PIL import Image
from sqlalchemy import Engine, event
from torch.nn import functional
from transformers import AutoConfig, AutoProcessor, PreTrainedModel

from bodhi_exp.app.config.sources import CONF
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

_load, _merge, _render = OmegaConf.load, ConfigLoaderImpl._compose_config_from_defaults_list, figures.render
_known_choices, _load_once = defaults_list._create_interpolation_map, cache(_load)
REAL_BUDGETS, _LEAST = (
    dict(effort.BUDGETS),
    effort.Budget(6, 6, 1, 4, 2, victims=1000, charts=8, encoder_gflops=13),
)
_controls, _undefended = conclusion._controls, {}
_DECODER = {name: getattr(network, name) for name in ("_WIDTH", "_BLOCKS", "_BATCH")}
_SMALL = 10**7  # bytes of weights
_UNCHANGING = str(CONF), *hydra.__path__
_get_heads, _parse_rule = ScriptDirectory.get_heads, OverridesParser.parse_rule
_defaults, _merged, _heads, _parsed, _laid_out = {}, {}, {}, {}, set()


def _load_built_in_configs_once(file):
    path = str(getattr(file, "name", ""))
    return copy.deepcopy(_load_once(path)) if path.startswith(_UNCHANGING) else _load(file)


def _users_configs(repo):
    ours = "hydra", "main", "presets", "schema"
    folders = [Path(one.path) for one in repo.get_sources() if one.provider not in ours]
    return tuple((path, path.read_bytes()) for folder in folders for path in sorted(folder.rglob("*.yaml")))


def _choose_options_once(repo, config_name, overrides_list, prepend_hydra, skip_missing):
    """Which files make up a config depends only on the overrides that name a group."""
    values = defaults_list.Overrides(repo, overrides_list).config_overrides
    groups = [one.input_line for one in overrides_list if not any(one is value for value in values)]
    key = config_name, prepend_hydra, *groups, _users_configs(repo)
    arguments = repo, config_name, overrides_list, prepend_hydra
    if key not in _defaults:
        try:
            _defaults[key] = defaults_list.create_defaults_list(*arguments, skip_missing=False)
        except HydraException:
            return defaults_list.create_defaults_list(*arguments, skip_missing)
    return replace(_defaults[key], config_overrides=values)


def _known_choices_if_needed(overrides, defaults, self_added):
    if any(entry.is_interpolation() for entry in defaults):
        return _known_choices(overrides, defaults, self_added)
    return None


def _merge_once(loader, defaults, repo):
    key = repr(defaults), _users_configs(repo)
    if key not in _merged:
        # OmegaConf would go through the whole config after each file, and after each node of it.
        with mock.patch.object(BaseContainer, "_re_parent", lambda _: None):
            _merged[key] = _merge(loader, defaults, repo)
    return copy.deepcopy(_merged[key])


def _shallow_copy(original, **changes):
    other = object.__new__(type(original))
    other.__dict__.update(original.__dict__, **changes)
    return other


def _copy_config(node, parent):
    """OmegaConf's own copy builds and checks every node anew."""
    old = node._metadata
    metadata = _shallow_copy(old, flags=old.flags.copy(), resolver_cache=old.resolver_cache.copy())
    for name, values in old.resolver_cache.items():
        metadata.resolver_cache[name] = dict(values)
    other = _shallow_copy(node, _metadata=metadata, _parent=parent, _flags_cache=None)
    content = node.__dict__.get("_content")
    if type(content) is dict:
        other.__dict__["_content"] = {key: _copy_config(child, other) for key, child in content.items()}
    elif type(content) is list:
        other.__dict__["_content"] = [_copy_config(child, other) for child in content]
    elif content is not None and type(content) is not str:  # a union's value
        other.__dict__["_content"] = _copy_config(content, other)
    return other


def _share_sources(caching, repository):
    """Hydra copies all of its own configs with them, though it only ever replaces their list."""
    caching.delegate, caching.cache = copy.copy(repository), {}


def _parse_once(parser, text, rule):
    if (text, rule) not in _parsed:
        _parsed[text, rule] = pickle.dumps(_parse_rule(parser, text, rule))
    return pickle.loads(_parsed[text, rule])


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
    omegaconf.base.parse = omegaconf._utils.parse = cache(grammar_parser.parse)
    DictConfig.__deepcopy__ = lambda config, memo: _copy_config(config, config._parent)
    OverridesParser.parse_rule = _parse_once
    CachingConfigRepository.__init__ = _share_sources
    overrides_parser.create_functions = cache(overrides_parser.create_functions)
    OmegaConf.load = staticmethod(_load_built_in_configs_once)
    config_loader_impl.create_defaults_list = _choose_options_once
    ConfigLoaderImpl._compose_config_from_defaults_list = _merge_once
    defaults_list._create_interpolation_map = _known_choices_if_needed
    figures.render = _lay_out_each_kind_once
    photos.read_image = _decode_built_in_photographs_once
    # Each new MLflow store would load all of its migrations again, to learn which is the last.
    ScriptDirectory.get_heads = _find_last_migration_once
    # Waiting for the disk guards only against a loss of power.
    event.listen(Engine, "connect", lambda database, _: database.execute("PRAGMA synchronous = OFF"))
    # A PDF places its glyphs itself, and reading these tables takes longer than drawing the figure.
    subset.Options._drop_tables_default += ["GDEF", "GPOS", "GSUB", "MATH", "kern"]
