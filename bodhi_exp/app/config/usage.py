"""Which settings a job uses, and what to say about the others.

A setting is used if the task takes it and does not call it unused, or if a used setting refers to it.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bodhi_exp.app.config.overrides import leaves, within
from bodhi_exp.tasks.unused import Unused

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|dict\.\w+|deprecated):\s*'?)?(\.*)([\w.-]+)'?\s*[},\[]")


def references(name: str, value: Any) -> Iterator[str]:
    """Yield the settings to which a setting's interpolations refer."""
    if "${" in (text := str(value)):
        if "${sized" in text:
            yield "size"
        for dots, path in _REFERENCE.findall(text):
            yield ".".join([*(name.split(".")[: -len(dots)] if dots else ()), path])


@dataclass(frozen=True)
class Usage:
    """Which of a job's settings take effect, and why the others do not.

    Args:
        used: The dotted names of the settings that reach the job.
        unused: Why each of the others does not, where the task says so.
    """

    used: frozenset[str]
    unused: Mapping[str, Unused]
    default: Unused

    @classmethod
    def of(
        cls, raw: Mapping[str, Any], taken: Collection[str], idle: Mapping[str, Unused], task: str
    ) -> "Usage":
        """Follow the interpolations of an unresolved config, from what is `taken` and is not `idle`."""
        settings = dict(leaves(raw))
        pending = [name for name in settings if name.partition(".")[0] in taken and not within(name, *idle)]
        used = set(pending)
        while pending:
            name = pending.pop()
            for target in references(name, settings[name]):
                reached = {n for n in settings if within(n, target) or within(target, n)} - used
                used |= reached
                pending += reached
        unused = dict(idle)
        for name, value in settings.items():
            for target in references(name, value):
                for parent, why in idle.items():
                    if within(name, parent) and (target not in unused or why.misleads):
                        unused[target] = why
        return cls(frozenset(used), unused, Unused(f"task={task} does not take it"))

    def uses(self, name: str) -> bool:
        """Tell whether the job uses a setting. A config group counts if its component is used."""
        if f"{name}._target_" in self.used or name in self.used:
            return True
        return name not in self.unused and any(within(one, name) or within(name, one) for one in self.used)

    def why_not(self, name: str) -> Unused:
        """Return the reason that a setting is not used."""
        parents = sorted((parent for parent in self.unused if within(name, parent)), key=len)
        return self.unused[parents[-1]] if parents else self.default


def complaints(
    given: Sequence[str], usages: Sequence[Usage], swept: Collection[str] = ()
) -> tuple[list[str], list[str]]:
    """Return errors and warnings about the `given` settings, for one job or for all the cells of a sweep."""
    errors, warnings = [], []
    for name in given:
        if any(usage.uses(name) for usage in usages):
            continue
        reasons = [usage.why_not(name) for usage in usages]
        reason = next((one for one in reasons if one.misleads), reasons[0])
        varies = name in swept
        alike = " The cells that differ only in it will be equal." if varies else ""
        if reason.misleads or (varies and reason.misleads_if_swept):
            errors.append(f"{name} would do nothing: {reason.text}.")
        else:
            warnings.append(f"{name} is not used: {reason.text}.{alike}")
    return errors, warnings
