"""Finds the settings that a run never read, so that none is ignored in silence whatever a task declares.

A task's `unused` warns before the run, and gives the reason. This watches the run itself.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from bodhi_exp.app.config.job import OF_NO_CONSEQUENCE, Job
from bodhi_exp.app.config.overrides import leaves
from bodhi_exp.app.config.usage import references
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.code import is_ours
from bodhi_exp.core.constraints import Checked
from bodhi_exp.vlm.base import Vlm

# These read a setting to check, copy or record it, which gives it no effect.
_IDLE_MODULES = {
    "copy", "dataclasses", "functools", __name__,
    "bodhi_exp.core.constraints", "bodhi_exp.client.settings", "bodhi_exp.tasks.unused",
}  # fmt: skip
_IDLE_FUNCTIONS = {"conditions", "inputs", "unused", "__eq__", "__hash__", "__repr__"}
_ALL_AT_ONCE = ("__dict__", "__reduce_ex__")  # as by `vars`, or for another process

_WATCHED = Checked, Vlm

Field = tuple[type, str]


def _is_idle(name: str, module: str, function: str) -> bool:
    """Tell whether a read of this attribute, by this function, gives a setting no effect."""
    if name == "__dict__" and is_ours(module):  # we only look there for what has been loaded
        return True
    return module in _IDLE_MODULES or not _IDLE_FUNCTIONS.isdisjoint(function.split("."))


class Reads:
    """Notes which fields of the components' classes are read, from its making until another takes over.

    It goes by class, since components are copied, and lasts for a whole command, since its runs share them.
    """

    def __init__(self) -> None:
        self._for_effect: set[Field] = set()
        self._for_keys: set[Field] = set()
        self._earlier_hits = Cache.disk_hits

        def noting(component: object, name: str) -> Any:
            if (type(component), name) not in self._for_effect:
                caller = sys._getframe(1)
                module = caller.f_globals.get("__name__", "")
                if module == "bodhi_exp.core.identity":
                    self._for_keys.add((type(component), name))
                elif not _is_idle(name, module, caller.f_code.co_qualname):
                    self._for_effect.add((type(component), name))
            return object.__getattribute__(component, name)

        for kind in _WATCHED:
            kind.__getattribute__ = noting  # type: ignore[method-assign]

    def unread(self, job: Job, names: Iterable[str]) -> list[str]:
        """Return those of the settings that a finished job was to use, and that nothing read."""
        read = self._for_effect
        if Cache.disk_hits > self._earlier_hits:  # a setting may then have had its effect in an earlier run
            read = read | self._for_keys

        def is_unread(field: Field | None) -> bool:
            return field is not None and not any(
                (field[0], name) in read for name in (field[1], *_ALL_AT_ONCE)
            )

        found = []
        for name in names:
            if job.usage.uses(name) and name not in ("seed", "device", *OF_NO_CONSEQUENCE):
                fields = list(_fields_behind(job, name))
                if fields and all(map(is_unread, fields)):
                    found.append(name)
        return found


def _fields_behind(job: Job, name: str) -> Iterator[Field | None]:
    """Yield each field that gets a setting's value, or None for a place that cannot be watched."""
    *path, last = name.removeprefix("task.").split(".")
    owner: Any = job.task
    for part in path:
        owner = owner.get(part) if isinstance(owner, dict) else getattr(owner, part, None)
    if isinstance(owner, _WATCHED) and last in owner.__dataclass_fields__:
        yield type(owner), last
    elif "." in name:
        yield None
    for other, value in leaves(job.raw):
        if name in references(other, value) and job.usage.uses(other):
            yield from _fields_behind(job, other)
