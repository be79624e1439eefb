"""Where Hydra finds configs: conf/, the presets, and the user's --config-dir."""

import os
import sys
import uuid
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

from bodhi_exp.core.errors import require
from bodhi_exp.core.progress import warn

_PACKAGE = Path(__file__).parents[2]
_ROOT = _PACKAGE / "_config" if (_PACKAGE / "_config").is_dir() else _PACKAGE.parent  # a wheel, or a checkout
CONF, PRESETS = _ROOT / "conf", _ROOT / "experiments"
GROUP = "experiment"


@lru_cache(maxsize=256)
def _parsed(content: bytes) -> Any:
    return OmegaConf.to_container(OmegaConf.create(content.decode("utf-8-sig")))


def read_config(path: Path) -> Any:
    """Return a YAML file's values as Hydra reads them. Do not change them: they are shared."""
    return _parsed(path.read_bytes())


def presets() -> dict[str, Any]:
    """Return the built-in presets, by name."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return {path.stem: yaml.load(path.read_bytes(), loader) for path in sorted(PRESETS.glob("*.yaml"))}


class PresetSource(ConfigSource):
    """Offers a folder's files as the group `experiment`. They need no `@package _global_` line."""

    @staticmethod
    def scheme() -> str:
        """Return the prefix under which Hydra's search path names this source."""
        return "presets"

    def _file(self, config_path: str) -> Path | None:
        group, _, name = config_path.partition("/")
        return Path(self.path, name.removesuffix(".yaml") + ".yaml") if group == GROUP else None

    def load_config(self, config_path: str) -> ConfigResult:
        """Return a preset, placed at the top level of the config unless it names a package."""
        file = self._file(config_path)
        assert file
        header = self._get_header_dict(file.read_text("utf-8-sig"))
        header["package"] = header["package"] or "_global_"
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(read_config(file)), header)

    def available(self) -> bool:
        """Return True: a folder that is missing only offers no presets."""
        return True

    def is_group(self, config_path: str) -> bool:
        """Tell whether a path is the root or the group `experiment`."""
        return config_path in ("", GROUP)

    def is_config(self, config_path: str) -> bool:
        """Tell whether a path such as `experiment/table4` names a file in the folder."""
        return (file := self._file(config_path)) is not None and file.is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        """Return the group's name for the root, and the presets' names for the group."""
        if not config_path:
            return [] if results_filter is ObjectType.CONFIG else [GROUP]
        names = sorted(path.stem for path in Path(self.path).glob("*.yaml"))
        return [] if results_filter is ObjectType.GROUP else names


class SearchPath(SearchPathPlugin):
    """Adds the user's folder and the presets, for Hydra's compose API as for its command line."""

    config_dir: ClassVar[Path | None] = None

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        """Append the user's presets, the built-in presets, and then the user's other configs."""
        if self.config_dir:
            search_path.append("command-line", f"presets://{self.config_dir / GROUP}")
        search_path.append("presets", f"presets://{PRESETS}")
        if self.config_dir:
            search_path.append("command-line", f"file://{self.config_dir}")


def preset_named(name: str, sources: Any) -> Any:
    """Return a preset's own values, given `hydra.runtime.config_sources`."""
    folders = [Path(one.path, "" if one.schema == "presets" else GROUP) for one in sources]
    files = (folder / f"{name}.yaml" for folder in folders)
    return next((read_config(file) for file in files if file.is_file()), {})


def register(config_dir: Path | None = None) -> None:
    """Add our resolvers and search path to Hydra. Let `_target_` name the user's modules, in workers too."""
    resolvers: dict[str, Any] = {
        "sized": lambda small, full, *, _root_: full if _root_.size == "full" else small,
        "padded": lambda number: f"{number:03}",
    }
    for name, resolver in resolvers.items():
        OmegaConf.register_new_resolver(name, resolver, replace=True)
    OmegaConf.register_new_resolver("unique", lambda: uuid.uuid4().hex[:6], use_cache=True, replace=True)
    require((not config_dir or config_dir.is_dir(), f"--config-dir {config_dir} is not a folder."))
    SearchPath.config_dir = config_dir
    for plugin in (PresetSource, SearchPath):
        Plugins.instance().register(plugin)
    for path in config_dir.rglob("*.yaml") if config_dir else ():
        if config_dir and (CONF / path.relative_to(config_dir)).exists():
            warn(f"{path} has a built-in's name and is ignored. Rename it.")
    allow_imports(Path.cwd(), config_dir)
    known = os.environ.get("PYTHONPATH", "")
    if config_dir and str(config_dir) not in known.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [known, str(config_dir)]))


def allow_imports(*folders: Path | str | None) -> None:
    """Let modules in these folders be imported, after any that are installed."""
    sys.path += [str(folder) for folder in folders if folder and str(folder) not in sys.path]
