"""A component has one set of defaults: its YAML file repeats those of its Python signature."""

import inspect
import re

import yaml
from hydra.utils import get_object

from bodhi_exp.app.config.sources import CONF
from bodhi_exp.mechanisms.noise import Noise

# Options that are variants of one class, with the settings that make them so.
VARIANTS = {
    "codec/int2": {"bits"},
    "codec/int3": {"bits"},
    "codec/int4": {"bits"},
    "codec/int8": {"bits"},
    "mechanism/gaussian": {"family"},
    "pruning/paper": {"budget", "beta", "diversity", "keep_positions"},
    "reference/gaussian": {"family"},
    "schedule/paper": {"rounds", "steps", "batch_size", "accumulation"},
    "sensitivity/cosine": {"method"},
}
# The frontier lists the attacks and the defences that it compares, each with settings of its own.
LISTS = ("task.attacks.", "task.defences.")


def read(path):
    """Return a file's settings, over those of the files in its own group that it extends."""
    own, inherited = yaml.safe_load(path.read_text(encoding="utf-8")), {}
    for name in own.pop("defaults", []):
        base = path.parent / f"{name}.yaml"
        if isinstance(name, str) and base.is_file():
            inherited |= read(base)
    return inherited | own


TOP_LEVEL = read(CONF / "config.yaml")


def resolved(value):
    """Return the value that a setting has in a command without overrides."""
    if found := re.fullmatch(r"\$\{(\w+)\}", str(value)):
        return TOP_LEVEL[found[1]]
    if found := re.fullmatch(r"\$\{oc\.select:[\w.]+,(\w+)\}|\$\{sized:(\w+),\w+\}", str(value)):
        return yaml.safe_load(found[1] or found[2])
    return value


def differences(node, prefix=""):
    """Yield the name of each setting that differs from its default in Python, in a node and below it."""
    parameters = inspect.signature(get_object(node["_target_"])).parameters if "_target_" in node else {}
    for name, value in node.items():
        if isinstance(value, dict):
            yield from differences(value, f"{prefix}{name}.")
        elif name in parameters and value != "???":
            default = parameters[name].default
            if name == "c":  # None stands for 1. The app passes c to "auto" only if the user gave it
                default = Noise().c
            default = list(default) if isinstance(default, tuple) else default
            if default is not inspect.Parameter.empty and default != resolved(value):
                yield prefix + name


def test_every_option_has_the_defaults_of_its_class():
    found = {}
    for path in sorted(CONF.glob("*/*.yaml")):
        names = {name for name in differences(read(path)) if not name.startswith(LISTS)}
        if names:
            found[f"{path.parent.name}/{path.stem}"] = names
    assert found == VARIANTS


def test_a_difference_is_found_at_any_depth_and_through_a_top_level_setting():
    lora = {"_target_": "bodhi_exp.training.adapters.Lora", "rank": "${K}", "alpha": 64, "dropout": 0.5}
    assert list(differences({"task": {"lora": lora}})) == ["task.lora.rank", "task.lora.dropout"]
