"""Spares the libraries work that hundreds of commands would repeat. Commands in processes of their own do it all."""

import gc
import pickle
from functools import cache

import hydra
import omegaconf
from fontTools import subset
from omegaconf import OmegaConf, grammar_parser

from bodhi_exp.app.config.sources import CONF

_load = OmegaConf.load
_UNCHANGING = str(CONF), *hydra.__path__


@cache
def _pickled(path):
    return pickle.dumps(_load(path))


def _load_built_in_configs_once(file):
    path = str(getattr(file, "name", ""))
    return pickle.loads(_pickled(path)) if path.startswith(_UNCHANGING) else _load(file)


def take():
    gc.set_threshold(100_000)  # as the command does
    omegaconf.base.parse = omegaconf._utils.parse = cache(grammar_parser.parse)
    OmegaConf.load = staticmethod(_load_built_in_configs_once)
    # A PDF places its glyphs itself, and reading these tables takes longer than drawing the figure.
    subset.Options._drop_tables_default += ["GDEF", "GPOS", "GSUB", "MATH", "kern"]
