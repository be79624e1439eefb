"""Refusing an experiment that this machine has no room for, before any time is spent on it."""

import tempfile
from collections.abc import Sequence

import psutil

from bodhi_exp.client.pipeline import Pipeline
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.spill import free_bytes
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.vqa.base import Question

# Each picture's and its crop's message, with the defence and without, and a classifier's copy. The rest is for a
# cache, which stops at a quarter of the free space.
_COPIES_ON_DISK = 7
_MESSAGES_IN_MEMORY = 400  # about as many as the attackers that learn hold at once


def check_room(pipeline: Pipeline, images: Sequence[Question]) -> None:
    """Raise if the images' messages fit no temporary file, or an attacker's examples do not fit in memory."""
    if not images:
        return
    each = 4 * pipeline.view(Picture.of(images[0].photo)).encoded.tokens.numel()
    smaller = "a later layer or a smaller input"
    needed, present = _MESSAGES_IN_MEMORY * each, psutil.virtual_memory().total
    if needed > present:
        raise InputError(
            f"One picture's features take {each / 1e6:,.0f} MB, so the attacks would need about {needed / 1e9:,.0f} GB "
            f"of memory, and this machine has {present / 1e9:,.0f} GB. Attack {smaller}."
        )
    needed, present = _COPIES_ON_DISK * each * len(images), free_bytes()
    if needed > present:
        raise InputError(
            f"The features of {len(images):,} pictures would need about {needed / 1e9:,.1f} GB in "
            f"{tempfile.gettempdir()}, which has {present / 1e9:,.1f} GB free. Give at most "
            f"{present // (_COPIES_ON_DISK * each):,} pictures, attack {smaller}, or set TMPDIR to a larger disk."
        )
