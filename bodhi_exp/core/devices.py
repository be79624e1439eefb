"""Where models run, and in which precision."""

import gc
import os
from collections.abc import Sequence

import torch

from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.torchrun import torchrun_rank

# `torch.cuda.set_device` holds for one thread only, and CUDA_VISIBLE_DEVICES only until a library asks for a GPU.
_SHARE = "BODHI_GPUS"


def _share() -> list[int]:
    """Return the GPUs that were dealt to this process, or nothing if it has them all."""
    if dealt := os.getenv(_SHARE):
        return [int(index) for index in dealt.split(",")]
    if torchrun_rank() is None:
        return []
    return [int(os.getenv("LOCAL_RANK", "0")) % max(1, torch.cuda.device_count())]


def take_gpus(indices: Sequence[int]) -> None:
    """Make "auto" and "cuda" mean these GPUs, in every thread of this process and in its children. Empty is all."""
    os.environ[_SHARE] = ",".join(map(str, indices))
    if indices:
        torch.cuda.set_device(indices[0])  # for users' own code


def choose_device(name: str) -> torch.device:
    """Return the named device; "auto" takes CUDA, then MPS, then the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"device={name} is not a device: use auto, cpu, cuda, cuda:1 or mps.") from None
    if device == torch.device("cuda") and (share := _share()):
        device = torch.device("cuda", share[0])
    count = getattr(getattr(torch, device.type, None), "device_count", lambda: 0)()
    present = device.type == "cpu" or (device.index or 0) < count
    require((present, f"device={name} is not available on this machine: use device=auto or device=cpu."))
    return device


def spread(device: torch.device, count: int) -> list[torch.device]:
    """Deal this process's GPUs out in turn, to so many parties. Any other device that was chosen serves them all."""
    share = _share()
    if device.type != "cuda" or device.index not in (None, *share[:1]):
        return [device] * count
    indices = share or range(torch.cuda.device_count())
    return [torch.device("cuda", indices[number % len(indices)]) for number in range(count)]


def free_gpu_memory() -> None:
    """Give back the memory of models that are no longer in use, so that other processes can have it."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def model_dtype(device: torch.device) -> torch.dtype:
    """Return half precision on a GPU and single precision on the CPU."""
    return torch.float32 if device.type == "cpu" else torch.float16


def statistics_device(device: torch.device) -> torch.device:
    """Return where to run code that needs float64, which MPS lacks."""
    return torch.device("cpu") if device.type == "mps" else device
