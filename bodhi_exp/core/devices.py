"""Where models run, and in which precision."""

import torch

from bodhi_exp.core.errors import InputError, require


def choose_device(name: str) -> torch.device:
    """Return the named device; "auto" takes CUDA, then MPS, then the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"device={name} is not a device: use auto, cpu, cuda, cuda:1 or mps.") from None
    present = (
        device.type == "cpu"
        or (device.type == "cuda" and (device.index or 0) < torch.cuda.device_count())
        or (device.type == "mps" and torch.backends.mps.is_available())
    )
    require((present, f"device={name} is not available on this machine: use device=auto or device=cpu."))
    return device


def model_dtype(device: torch.device) -> torch.dtype:
    """Return half precision on a GPU and single precision on the CPU."""
    return torch.float32 if device.type == "cpu" else torch.float16


def statistics_device(device: torch.device) -> torch.device:
    """Return where to run code that needs float64, which MPS lacks."""
    return torch.device("cpu") if device.type == "mps" else device
