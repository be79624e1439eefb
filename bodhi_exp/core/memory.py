"""Giving memory back, and what to do when it runs out."""

import ctypes
import platform


def release_freed_memory() -> None:
    """Return freed pages to the system. glibc keeps those that lie between live objects, and seldom uses them again.

    A loop that frees a large tensor and keeps a small object would otherwise grow by the tensor every time.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def out_of_memory_advice(error: BaseException) -> str | None:
    """Return what to do about an error that means that memory ran out, or None for any other error."""
    said = str(error).lower() if isinstance(error, RuntimeError) else ""
    if not isinstance(error, MemoryError) and "out of memory" not in said and "allocate memory" not in said:
        return None
    return (
        f"Memory ran out. {str(error).partition('.')[0]}\n"
        "Lower vlm.batch_size, backbone.batch_size or task=prune's task.batch_size, which change no result. "
        "In fine-tuning, lower schedule.batch_size and raise schedule.accumulation. A VLM also needs less with "
        "vlm.dtype=bfloat16, or Qwen-VL with vlm.max_tokens. dry_run=true estimates the need."
    )
