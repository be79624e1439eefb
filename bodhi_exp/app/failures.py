"""The command's exit statuses, and the status and message that each kind of error gets."""

import errno
import traceback

from bodhi_exp.core.errors import InputError, RunError
from bodhi_exp.core.memory import out_of_memory_advice

SUCCESS, VIOLATION, MISTAKE, CRASH, INTERRUPTED = 0, 1, 2, 3, 130
_FULL = (errno.ENOSPC, errno.EDQUOT)
_UNUSABLE = (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST)


class JobError(Exception):
    """What a failed job raises to Hydra. Unlike its cause, it can be sent from any worker."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status, self.message = status, message

    def __str__(self) -> str:
        return self.message


def is_preemption(error: BaseException) -> bool:
    """Tell whether submitit is ending this process, having put its job back in the queue."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return isinstance(error, SystemExit) and frames[-1].f_globals.get("__name__", "").startswith("submitit.")


def diagnose(error: BaseException) -> tuple[int, str]:
    """Return the exit status, and a short message for a mistake or the traceback for a crash."""
    if isinstance(error, JobError):
        return error.status, error.message
    if isinstance(error, InputError):
        return MISTAKE, str(error)
    if isinstance(error, RunError):
        return CRASH, str(error)
    if advice := out_of_memory_advice(error):
        return CRASH, advice
    number = error.errno if isinstance(error, OSError) else None
    if number in _FULL or "database or disk is full" in str(error):
        return (
            MISTAKE,
            "The disk is full. Free some space (task=cache task.clear=true) or choose another workdir.",
        )
    if isinstance(error, OSError) and number in _UNUSABLE:
        return MISTAKE, f"Cannot use {error.filename}: {error.strerror}. Check the path and its permissions."
    return CRASH, "".join(traceback.format_exception(error)).rstrip()
