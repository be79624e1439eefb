"""The settings and their defaults, as conf/ and the constructors give them.

It follows the files' defaults lists itself, since composing every option with Hydra would take many seconds.
"""

import inspect
from dataclasses import dataclass
from functools import cache
from pkgutil import resolve_name

import yaml

from tests.docs.pages import ROOT

CONF, REQUIRED = ROOT / "conf", "???"
GROUPS = sorted({path.parent.relative_to(CONF).as_posix() for path in CONF.glob("*/**/*.yaml")} - {"task"})


@dataclass(frozen=True)
class Included:
    """An option of some group that is the value of a key."""

    choice: str


def options(group):
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


@cache
def _file(name):
    """Return a file's values, its defaults list, and whether its keys are top-level ones."""
    text = (CONF / f"{name}.yaml").read_text("utf-8")
    values = yaml.safe_load(text)
    return values, values.pop("defaults", []), text.startswith("# @package _global_")


def is_global(name):
    return _file(name)[2]


def node_of(group, option):
    """Return an option's keys, with those of the options that it extends or includes."""
    values, defaults, _ = _file(f"{group}/{option}")
    node = {}
    for entry in defaults:
        if isinstance(entry, dict):
            ((place, choice),) = entry.items()
            entry = place.replace("@", f"/{choice}@")
        if entry == "_self_" or entry.startswith("override "):
            continue
        path, _, key = entry.partition("@")
        home, _, name = path.lstrip("/").rpartition("/")
        if key in ("", "_here_"):
            node |= node_of(home or group, name)
        else:
            parent, _, key = key.rpartition(".")
            (node.setdefault(parent, {}) if parent else node)[key] = Included(f"{home or group}={name}")
    return node | ((values[group] or {}) if is_global(f"{group}/{option}") else values)


def parameters(node):
    return inspect.signature(resolve_name(node["_target_"])).parameters


def _is_component(value):
    return isinstance(value, Included) or (isinstance(value, dict) and "_target_" in value)


def keys_of(node, prefix="", given=()):
    """Return each key's default. One that only the constructor has starts with "+", unless it is `given`."""
    found = {}
    for name, value in node.items():
        if isinstance(value, Included):
            found[prefix + name] = value.choice
        elif isinstance(value, dict) and value and not _is_component(value):
            by_name = all(map(_is_component, value.values()))
            found |= {prefix + name: list(value)} if by_name else keys_of(value, f"{prefix}{name}.")
        elif _is_component(value):
            found |= keys_of(value, f"{prefix}{name}.")
        elif name != "_target_":
            found[prefix + name] = value
    for name, parameter in (parameters(node) if "_target_" in node else {}).items():
        if name not in node and name not in given:
            default = REQUIRED if parameter.default is parameter.empty else parameter.default
            found[f"+{prefix}{name}"] = list(default) if isinstance(default, tuple) else default
    return found


def top_level_keys():
    values = {name: value for name, value in _file("config")[0].items() if name != "hydra"}
    return values | keys_of({"_target_": "bodhi_exp.app.config.schema.Summary"}, "summary.")


def task_file(task):
    """Return a task's node under "task", and any top-level settings that its file adds."""
    values, _, _ = _file(f"task/{task}")
    if not is_global(f"task/{task}"):
        return {"task": values}
    return {name: value for name, value in values.items() if name != "hydra"}


def task_keys(task):
    values = dict(task_file(task))
    node = values.pop("task")
    return keys_of(values) | keys_of(node, "task.", {"context", *GROUPS, *values, *top_level_keys()})


def task_groups(task):
    """Return the groups that a task takes, each as GROUP=DEFAULT."""
    entries = [entry for name in ("config", f"task/{task}") for entry in _file(name)[1] if entry != "_self_"]
    chosen = {place.rpartition("/")[2]: option for entry in entries for place, option in entry.items()}
    taken = parameters(task_file(task)["task"])
    return {f"{group}={option or 'null'}" for group, option in chosen.items() if group in taken}
