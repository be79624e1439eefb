"""Has Hydra and OmegaConf read, merge and parse each thing once, and copy configs faster."""

import copy
import pickle
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import hydra
import omegaconf
from hydra._internal import config_loader_impl, defaults_list
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository
from hydra.core.override_parser import overrides_parser
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, grammar_parser
from omegaconf.basecontainer import BaseContainer

from bodhi_exp.app.config.sources import CONF

_UNCHANGING = str(CONF), *hydra.__path__
_load, _load_once, _parse_rule = OmegaConf.load, cache(OmegaConf.load), OverridesParser.parse_rule
_merge, _known_choices = (
    ConfigLoaderImpl._compose_config_from_defaults_list,
    defaults_list._create_interpolation_map,
)
_defaults, _merged, _parsed = {}, {}, {}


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


def take():
    omegaconf.base.parse = omegaconf._utils.parse = cache(grammar_parser.parse)
    DictConfig.__deepcopy__ = lambda config, memo: _copy_config(config, config._parent)
    OverridesParser.parse_rule = _parse_once
    CachingConfigRepository.__init__ = _share_sources
    overrides_parser.create_functions = cache(overrides_parser.create_functions)
    OmegaConf.load = staticmethod(_load_built_in_configs_once)
    config_loader_impl.create_defaults_list = _choose_options_once
    ConfigLoaderImpl._compose_config_from_defaults_list = _merge_once
    defaults_list._create_interpolation_map = _known_choices_if_needed
