"""Reading and writing Hydra's `key=value` overrides."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from bodhi_exp.core.errors import require


def parse(overrides: Sequence[str], loader: ConfigLoader | None = None) -> list[Override]:
    """Return the parsed overrides, or raise with advice on each that cannot be read."""
    parser, parsed, problems = OverridesParser.create(loader), [], []
    for text in overrides:
        try:
            parsed += parser.parse_overrides([text])
        except HydraException:
            key, equals, value = text.partition("=")
            quoted = f"\"{key}='{value}'\""
            advice = f"A value with '=', a comma, brackets or non-ASCII letters needs inner quotes: {quoted}."
            problems.append(f"Cannot read '{text}'. {advice if equals else 'Write key=value; see --help.'}")
    require((not problems, "\n".join(problems)))
    return parsed


def typed(hydra: Any) -> list[str]:
    """Return the overrides in a config's `hydra` node, with their interpolations as they were typed."""
    overrides: Any = OmegaConf.to_container(hydra.overrides.task)
    return list(overrides)


def without_hydra(config: DictConfig) -> DictConfig:
    """Return a config as a job gets it."""
    return OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])


def key_of(override: str) -> str:
    """Return what an override sets, without any `+` or `~`."""
    return override.partition("=")[0].lstrip("+~")


def literal(value: Any) -> str:
    """Return a value in the grammar of overrides."""
    if isinstance(value, str | Path):
        return QuotedString(str(value).replace("${", r"\${"), Quote.single).with_quotes()
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{literal(item)}" for key, item in value.items()) + "}"
    return f"[{','.join(map(literal, value))}]" if isinstance(value, list) else show(value)


def show(value: Any) -> str:
    """Return a setting as it is typed on the command line, without quotes."""
    if isinstance(value, list):
        return f"[{','.join(map(show, value))}]"
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def values_of(overrides: Sequence[str]) -> dict[str, str]:
    """Return each override's value, as `show` gives it, under its key."""
    return {key_of(one.input_line or ""): show(one.value()) for one in parse(overrides)}


def leaves(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every setting of a config under its dotted name. A list is one setting."""
    for name, value in node.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def within(name: str, *parents: str) -> bool:
    """Tell whether a dotted name is one of these, or lies under one."""
    return any(name == parent or name.startswith(f"{parent}.") for parent in parents)


def expand(
    overrides: Sequence[str], preset: Mapping[str, Any], loader: ConfigLoader | None = None
) -> list[list[str]]:
    """Return the overrides of every cell of a grid. The command line wins over a preset's sweep."""
    given = {key_of(text) for text in overrides}
    texts = [*(f"{key}={value}" for key, value in preset.items() if key_of(key) not in given), *overrides]
    axes = {}
    for text, one in zip(texts, parse(texts, loader), strict=True):
        key, swept = one.get_key_element(), one.is_sweep_override()
        advice = "use a,b,c or range(start,stop), or add hydra/sweeper=optuna"
        require((not swept or one.is_discrete_sweep(), f"{text} is not a list of values: {advice}."))
        axes[key] = [f"{key}={value}" for value in one.sweep_string_iterator()] if swept else [text]
    return [list(cell) for cell in dict.fromkeys(product(*axes.values()))]
