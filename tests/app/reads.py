"""Finds the settings that a run never reads, as an oracle for those that a task calls unused."""

import dataclasses
import sys
from contextlib import contextmanager

from bodhi_exp.app.config.overrides import leaves

# These read a setting to check, copy, compare or record it, which gives it no effect.
_FILES = (
    "dataclasses.py",
    "core/identity.py",
    "core/constraints.py",
    "client/settings.py",
    "tasks/unused.py",
    "<string>",
)
_FUNCTIONS = ("__post_init__", "conditions", "unused", "inputs")
_ONLY_WHEN_NEEDED = (".skip_unreadable", "vlm.batch_size")  # for a damaged file, and on a GPU


def used_fields(job):
    """Return the class and the field behind each setting that a job claims to use, by the setting's name."""
    found = {}
    for name, _ in leaves(job.config):
        *path, field = name.removeprefix("task.").split(".")
        owner = job.task
        for part in path:
            owner = owner.get(part) if isinstance(owner, dict) else getattr(owner, part, None)
        is_field = field in getattr(owner, "__dataclass_fields__", ())
        if is_field and job.usage.uses(name) and not name.endswith(_ONLY_WHEN_NEEDED):
            found[name] = type(owner), field
    return found


@contextmanager
def reads_of(classes, monkeypatch):
    """Yield the set of each class and field that is read for its effect, within a block."""
    read = set()

    def spy(self, name):
        code = sys._getframe(1).f_code
        if code.co_name not in _FUNCTIONS and not code.co_filename.endswith(_FILES):
            read.add((type(self), name))
        return object.__getattribute__(self, name)

    with monkeypatch.context() as patch:
        for kind in filter(dataclasses.is_dataclass, classes):
            patch.setattr(kind, "__getattribute__", spy, raising=False)
        yield read
