"""Versioned JSON files, which every later release can open."""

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
        """The version that this release writes."""
        return 1 + len(self.upgrades)

    def text(self, content: Content) -> str:
        """Return the content as JSON, stamped with the format's name and its current version."""
        stamp = ({"format": self.name} if self.name else {}) | {self.version_key: self.version}
        return json.dumps(stamp | content, indent=2) + "\n"

    def write(self, path: Path, content: Content) -> None:
        """Store the content's `text`, whole or not at all."""
        write_text(path, self.text(content))

    def holds(self, content: Any) -> bool:
        """Tell whether some parsed JSON is of this format, of any version."""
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
        """Return parsed JSON as the current version has it. `source` names it in an error."""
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
