"""The one versioned manifest: a JSON file that opens in every later release."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import read_json, write_text

Content = dict[str, Any]


@dataclass(frozen=True)
class Format:
    """A kind of manifest. To change it, append the function that brings the last version up to the new one.

    Args:
        name: Stored under "format", unless it is empty.
        upgrades: The first takes version 1 to version 2, and so on. They never touch the stored file.
        version_key: The name under which the version is stored.
    """

    name: str
    upgrades: Sequence[Callable[[Content], Content]] = ()
    version_key: str = "version"

    @property
    def version(self) -> int:
        return 1 + len(self.upgrades)

    def write(self, path: Path, content: Content) -> None:
        stamp = ({"format": self.name} if self.name else {}) | {self.version_key: self.version}
        write_text(path, json.dumps(stamp | content, indent=2) + "\n")

    def holds(self, content: Any) -> bool:
        return isinstance(content, dict) and content.get("format", "") == self.name

    def is_at(self, path: Path) -> bool:
        """Tell whether a file is one of these, of any version."""
        try:
            return self.holds(read_json(path))
        except InputError:
            return False

    def read(self, path: Path) -> Content:
        """Return a file's content, as the current version has it."""
        return self.upgraded(read_json(path), path)

    def upgraded(self, content: Any, source: object) -> Content:
        require(
            (self.holds(content), f"{source} is not of the format {self.name or 'that bodhi-exp writes'}.")
        )
        stored = content.get(self.version_key)
        require((type(stored) is int and stored > 0, f"{source} is damaged: its version is {stored!r}."))
        problem = (
            f"{source} has version {stored}, and this release reads up to {self.version}: upgrade bodhi-exp."
        )
        require((stored <= self.version, problem))
        for upgrade in self.upgrades[stored - 1 :]:
            content = upgrade(content)
        return dict(content) | {self.version_key: self.version}
