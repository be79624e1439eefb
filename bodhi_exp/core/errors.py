"""Errors that the user can put right."""

import difflib
from collections.abc import Iterable, Sequence


class InputError(ValueError):
    """A bad setting or file. The message names the value and the remedy, one problem a line."""


class RunError(RuntimeError):
    """A failure that is not the user's mistake, and whose message says all that a traceback would."""


def require(*conditions: tuple[object, str]) -> None:
    """Raise one error with the message of every `(holds, message)` pair that does not hold."""
    if problems := [message for holds, message in conditions if not holds]:
        raise InputError("\n".join(problems))


def one_of(name: str, value: object, options: Iterable[object]) -> tuple[bool, str]:
    """Return the condition for `require` that a setting is among the options."""
    choices = list(options)
    return value in choices, f"{name}={value} is not known: choose from {', '.join(map(str, choices))}."


def some(names: Sequence[object], count: int = 5) -> str:
    """Return the first few names and the number of the others, for a message."""
    others = f" and {len(names) - count:,} more" if len(names) > count else ""
    return ", ".join(map(str, names[:count])) + others


def nearest(name: str, known: Iterable[str], count: int = 3) -> str:
    """Return the known names most like `name`, for an error message."""
    return ", ".join(difflib.get_close_matches(name, sorted(known), n=count, cutoff=0))
