"""Writes the tables of docs/reference/settings.md from conf/ and experiments/. `make docs` runs it.

Keys and defaults come from the YAML files and the constructors, and meanings from the files' comments:

- The comment that opens a file, up to a blank line, describes that option or preset.
- A comment on the lines just above a key describes that key.
- A comment that starts with names and a colon, as in `# epochs, +rate: The training.`, describes those keys.
  That is for several keys at once, and for keys that only the constructor has, which take a plus.
- A key with no comment has the meaning that the group's other options give it. Where they give several,
  `# As in vqav2.` picks one. That serves for an option's description too.
- A link starts at the repository's root, as in `[effort](docs/reference/attacks.md#effort)`.
"""

import json
import os
import re
from collections import Counter, defaultdict
from functools import cache

import yaml

from tests.docs import config_keys
from tests.docs.config_keys import CONF, REQUIRED, options
from tests.docs.pages import ROOT

PAGE = ROOT / "docs/reference/settings.md"
_TABLES = re.compile(r"^(<!-- make docs: (\S+) -->\n).*?(?=^## |\Z)", re.M | re.S)
_NAMED = re.compile(r"(\+?[a-z][\w.]*(?:, \+?[a-z][\w.]*)*): (.*)")
_AS_IN = re.compile(r"As in (\w+)")
_DESCRIPTION = ""  # in a key's place


@cache
def comments(path):
    """Return what a file's comments say, by dotted key, in the file's order."""
    found, lines, parents, is_opening = {}, [], [], True
    for line in [*path.read_text("utf-8").splitlines(), ""]:
        text = line.strip()
        if text.startswith("#"):
            if not text.startswith("# @package"):
                lines.append(text.removeprefix("#").strip())
            continue
        key, comment = re.match(r"( *)(\w+):", line), " ".join(lines).removesuffix(".")
        if key:
            parents = [*parents[: len(key[1]) // 2], key[2]]
        named = _NAMED.fullmatch(comment)
        if named:
            found |= dict.fromkeys(named[1].split(", "), named[2])
        elif comment and key:
            found[".".join(parents)] = comment
        elif comment and is_opening:
            found[_DESCRIPTION] = comment
        lines, is_opening = [], False
    return found


def _meaning_in_group(group, option, key):
    said = {}
    for other in options(group):
        is_nested = key != _DESCRIPTION and config_keys.is_global(f"{group}/{other}")
        said[other] = comments(CONF / group / f"{other}.yaml").get(f"{group}.{key}" if is_nested else key)
    if said[option]:
        source = _AS_IN.fullmatch(said[option])
        return said[source[1]] if source else said[option]
    meanings = {text for text in said.values() if text and not _AS_IN.fullmatch(text)}
    if len(meanings) != 1 or key == _DESCRIPTION:
        raise LookupError(f"conf/{group}/{option}.yaml needs a comment on {key or 'the option, at its top'}.")
    return meanings.pop()


def _meaning_in_file(name, key, prefix=""):
    meaning = comments(CONF / f"{name}.yaml").get(key.replace(prefix, "", 1))
    if not meaning:
        raise LookupError(f"conf/{name}.yaml needs a comment on {key}.")
    return meaning


def _code(names):
    return ", ".join(f"`{name}`" for name in names)


def _default(key, value):
    if value == REQUIRED:
        return "required"
    if value == f"${{{key.rpartition('.')[2]}}}":
        return "top level"
    if isinstance(value, str):
        return f"`{json.dumps(value) if not value.isprintable() else value}`"
    return f"`{yaml.safe_dump([value], default_flow_style=True, width=1000).strip()[1:-1]}`"


def _defaults(keys, values):
    cells = [_default(key, values[key]) for key in keys]
    return cells[0] if len(set(cells)) == 1 else ", ".join(cells)


def _table(header, rows):
    def from_here(link):
        path, _, anchor = link[1].partition("#")
        relative = "" if ROOT / path == PAGE else os.path.relpath(ROOT / path, PAGE.parent)
        return f"]({relative}{'#' if anchor else ''}{anchor})"

    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    return re.sub(r"\]\((docs/[^)]+)\)", from_here, "\n".join(lines))


def _grouped(pairs):
    """Return the first parts of some pairs, by their second."""
    groups = defaultdict(list)
    for item, label in pairs:
        groups[label].append(item)
    return groups


def _key_table(values, meaning_of):
    alike = _grouped((key, meaning_of(key)) for key in values)
    rows = [(_code(keys), _defaults(keys, values), meaning) for meaning, keys in alike.items()]
    return _table(("Key", "Default", "Meaning"), rows)


def _top_level():
    return [_key_table(config_keys.top_level_keys(), lambda key: _meaning_in_file("config", key))]


def _task(task):
    prefix = "" if config_keys.is_global(f"task/{task}") else "task."
    groups = sorted(config_keys.task_groups(task))
    parts = [f"Groups: {_code(groups)}."] if groups else []
    keys = config_keys.task_keys(task)
    parts.append(_key_table(keys, lambda key: _meaning_in_file(f"task/{task}", key, prefix)))
    rows = []
    for name, node in config_keys.task_file(task)["task"].get("defences", {}).items():
        strengths = [_default(key, node.get(key, [])) for key in ("keep", "noise")]
        rows.append((_code([name]), *strengths, _meaning_in_file(f"task/{task}", f"task.defences.{name}")))
    if rows:
        parts.append(_table(("Defence", "`keep`", "`noise`", "What it does"), rows))
    return parts


def _some_options(chosen, every):
    others = [option for option in every if option not in chosen]
    if not others:
        return "all"
    return f"all but {_code(others)}" if len(others) < len(chosen) else _code(chosen)


def _defaults_by_option(keys, chosen, values):
    """Give the commonest default, and then each other one with its options."""
    cells = {option: _defaults(keys, values[option]) for option in chosen}
    ((usual, count),) = Counter(cells.values()).most_common(1)
    if count == 1 and len(chosen) > 1:
        usual = None
    others = [f"{cell} for {_code(some)}" for cell, some in _grouped(cells.items()).items() if cell != usual]
    return "; ".join([usual, *others] if usual else others)


def _group(group):
    every = options(group)
    alike = _grouped((option, _meaning_in_group(group, option, _DESCRIPTION)) for option in every)
    values = {option: config_keys.keys_of(config_keys.node_of(group, option)) for option in every}
    holders = _grouped(
        (option, (key, _meaning_in_group(group, option, key))) for option in every for key in values[option]
    )
    together = _grouped((key, (meaning, tuple(chosen))) for (key, meaning), chosen in holders.items())
    rows = []
    # The keys that most options share come first.
    for (meaning, chosen), keys in sorted(together.items(), key=lambda row: -len(row[0][1])):
        defaults = _defaults_by_option(keys, chosen, values)
        rows.append((_code(keys), _some_options(chosen, every), defaults, meaning))
    return [
        _table(("Option", "Meaning"), [(_code(some), meaning) for meaning, some in alike.items()]),
        _table(("Key", "Options", "Default", "Meaning"), rows),
    ]


def _presets():
    """A preset with no opening comment is described by its summary's title."""
    rows = []
    for path in sorted((ROOT / "experiments").glob("*.yaml")):
        title = yaml.safe_load(path.read_text("utf-8")).get("summary", {}).get("title")
        description = comments(path).get(_DESCRIPTION, title)
        if not description:
            raise LookupError(f"experiments/{path.name} needs a comment at its top, or a summary.title.")
        rows.append((_code([path.stem]), description))
    return [_table(("Preset", "Meaning"), rows)]


def _tables_of(subject):
    if subject == "config":
        return _top_level()
    if subject == "experiment":
        return _presets()
    if subject.startswith("task="):
        return _task(subject.removeprefix("task="))
    return _group(subject)


def generated():
    """Return the page, with new tables from each marker to the end of its section."""

    def section(found):
        return "\n".join([found[1], *(f"{part}\n" for part in _tables_of(found[2])), ""])

    return _TABLES.sub(section, PAGE.read_text("utf-8")).rstrip() + "\n"


if __name__ == "__main__":
    PAGE.write_text(generated(), "utf-8")
