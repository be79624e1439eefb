"""The messages that a scenario has sent. Beyond a budget, their numbers wait in a temporary file."""

import tempfile
import weakref
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from typing import IO

from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.tensorfile import from_bytes, to_bytes

MEMORY_BYTES = 128_000_000

Pair = tuple[Received, Received]  # a message as a server reads it, and as its sender does: the same numbers


class Spool:
    """Stores each message by a key, both as the server reads it and as its sender does.

    Messages are kept and not made again, since a user's defence may draw other noise every time.
    """

    def __init__(self) -> None:
        self._pairs: dict[Hashable, Pair] = {}
        self._places: dict[Hashable, tuple[int, int]] = {}
        self._held = 0

    @cached_property
    def _file(self) -> IO[bytes]:
        weakref.finalize(self, (file := tempfile.TemporaryFile()).close)  # noqa: SIM115
        return file

    def __contains__(self, key: Hashable) -> bool:
        return key in self._pairs

    def __setitem__(self, key: Hashable, pair: Pair) -> None:
        seen, own = pair
        parts = {"values": own.values} | ({} if own.text is None else {"text": own.text})
        self._held += sum(part.nbytes for part in parts.values())
        if self._held > MEMORY_BYTES:
            try:
                self._places[key] = self._file.seek(0, 2), self._file.write(to_bytes(parts))
            except OSError as error:
                raise InputError(
                    f"Cannot keep the messages in {tempfile.gettempdir()}: {error}. Set TMPDIR to a larger disk."
                ) from None
            seen, own = (replace(one, values=one.values.new_empty(0), text=None) for one in pair)
        self._pairs[key] = seen, own

    def __getitem__(self, key: Hashable) -> Pair:
        if key not in self._places:
            return self._pairs[key]
        start, size = self._places[key]
        self._file.seek(start)
        parts = from_bytes(self._file.read(size))
        seen, own = (replace(one, values=parts["values"], text=parts.get("text")) for one in self._pairs[key])
        return seen, own
