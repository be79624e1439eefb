"""Libraries that only some runs need."""

import os
from importlib import import_module
from typing import Any

from bodhi_exp.core.errors import InputError


def missing_extra(user: str, extra: str, cause: object) -> InputError:
    """Return the error for a feature, named by `user`, whose optional extra is not installed."""
    advice = (
        f'In a clone, run pip install ".[{extra}]". From a wheel or a git URL, run '
        f'pip install "bodhi-exp[{extra}] @ URL", where a wheel\'s URL is file:///its/path.'
    )
    return InputError(f"{user} needs the extra '{extra}' ({cause}). {advice}")


def extra_module(module: str, extra: str, file: object) -> Any:
    """Import a module that an optional extra brings to read a file, or say how to install it."""
    try:
        return import_module(module)
    except Exception as error:  # also a broken install, which is no fault of the file
        raise missing_extra(f"Reading {file}", extra, error) from None


def onnx_runtime(file: object) -> Any:
    """Import ONNX Runtime with its telemetry off, or say how to install it."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    runtime = extra_module("onnxruntime", "onnx", file)
    runtime.disable_telemetry_events()
    return runtime
