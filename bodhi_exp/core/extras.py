"""Libraries that only some files need."""

from importlib import import_module
from typing import Any

from bodhi_exp.core.errors import InputError


def extra_module(module: str, extra: str, file: object) -> Any:
    """Import a module that an optional extra brings, or say how to install it."""
    try:
        return import_module(module)
    except Exception as error:  # also a broken install, which is no fault of the file
        advice = f'In the project\'s folder, run pip install ".[{extra}]".'
        raise InputError(
            f"Reading {file} needs {module}, from the extra '{extra}' ({error}). {advice}"
        ) from None
