"""Running a client, and keeping its messages. Beyond a budget, their numbers wait in a temporary file."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bodhi_exp.attacks.messages.received import Received, read
from bodhi_exp.attacks.messages.repeats import followed_up, joined
from bodhi_exp.client.pipeline import Pipeline, Request
from bodhi_exp.core.geometry import Grid
from bodhi_exp.core.identity import digest
from bodhi_exp.core.lazy import Lazy
from bodhi_exp.core.progress import batches, track
from bodhi_exp.core.spill import MEMORY_BYTES, Spill

_AHEAD = 64  # pictures that are encoded before the first of them is sent

_Loader = Callable[[], Received]


class _Store:
    """Keeps messages: the first few in memory, and the others in a temporary file."""

    def __init__(self) -> None:
        self._held_bytes, self._spill = 0, Spill()

    def keep(self, message: Received) -> _Loader:
        parts = {name: part for name, part in vars(message).items() if isinstance(part, Tensor)}
        self._held_bytes += sum(part.nbytes for part in parts.values())
        if self._held_bytes <= MEMORY_BYTES:
            return lambda: message
        rest = {name: part for name, part in vars(message).items() if name not in parts}
        spilled: Callable[[], dict[str, Any]] = self._spill.keep(parts)
        return lambda: Received(**rest, **spilled())


class Messages(Lazy[Received]):
    """A list of messages, each of which is read when it is taken. Many need not fit in memory together."""

    @classmethod
    def of(cls, messages: Iterable[Received]) -> "Messages":
        """Return the list of messages that are already in memory."""
        return cls(partial(replace, message) for message in messages)

    @classmethod
    def stored(cls, messages: Iterable[Received]) -> "Messages":
        """Return the list of messages that come one by one, and may not fit in memory."""
        return cls(map(_Store().keep, messages))

    def map(self, change: Callable[..., Received], *others: Iterable[Any]) -> "Messages":
        """Return the list whose messages are changed as they are read. `others` give further arguments, as in `map`."""

        def changed(load: _Loader, *arguments: Any) -> _Loader:
            return lambda: change(load(), *arguments)

        return Messages(changed(*one) for one in zip(self._loaders, *others, strict=True))


class CommonGrid(NamedTuple):
    """The one grid on which attackers read the messages of images whose own grids may differ.

    Args:
        finest: It has as many rows, and as many columns, as any image has.
        folded: The same, unless it is very fine.
    """

    finest: Grid
    folded: Grid

    def move(self, message: Received) -> Received:
        """Rows with no cells cannot be folded, so where the victims' have none, the attacker's are not either."""
        moved = message.on(self.finest)
        return moved if self.folded == self.finest else moved.folded().on(self.folded)


class Sender:
    """Runs a client once for each request, since a user's defence may draw other noise every time.

    Args:
        queries: How many messages of an image are joined into one.
    """

    def __init__(self, pipeline: Pipeline, queries: int) -> None:
        self.pipeline, self._queries = pipeline, queries
        self._sent: dict[str, tuple[_Loader, _Loader]] = {}
        self._store = _Store()

    def overheard(self, requests: Sequence[Request]) -> Messages:
        """Return each request's message as a server reads it."""
        return Messages(seen for seen, _ in self._run(requests))

    def own(self, requests: Sequence[Request], *, keep: bool = True) -> Messages:
        """Return each request's message as its sender reads it, who knows which cells it kept.

        Args:
            keep: False for messages that are read once, which then take no room.
        """
        return Messages(own for _, own in self._run(requests, keep=keep))

    @torch.no_grad()
    def _run(self, requests: Sequence[Request], *, keep: bool = True) -> list[tuple[_Loader, _Loader]]:
        pipeline, sent = self.pipeline, self._sent if keep else ChainMap({}, self._sent)
        # A digest, since attackers share this object, and a noise key is enough to repeat a victim's draws.
        keys = [digest(one.noise_key, None if pipeline.sends_tokens else one.answer) for one in requests]
        missing = {key: one for key, one in zip(keys, requests, strict=True) if key not in sent}
        if missing:
            with pipeline.running():
                for key in track(self._encoded(missing), "Running the client", len(missing)):
                    sent[key] = self._send(followed_up(missing[key], self._queries), keep=keep)
        return [sent[key] for key in keys]

    def _encoded(self, requests: Mapping[str, Request]) -> Iterator[str]:
        """Yield each request's key, once the encoder has had its chance to work in batches."""
        for keys in batches(requests, _AHEAD):
            self.pipeline.encode_ahead(requests[key] for key in keys)
            yield from keys

    def _send(self, requests: Sequence[Request], *, keep: bool) -> tuple[_Loader, _Loader]:
        """Send one image's requests, and join their messages."""
        messages, hides_cells = [], False
        for request in requests:
            sent = self.pipeline.send([request])
            message = read(self.pipeline, sent)
            (cells,) = self.pipeline.cells(sent)
            if message.cells is None and len(cells) == len(message.values):
                message, hides_cells = replace(message, cells=cells), True
            messages.append(message)
        # Where positions are not sent, a server is still taken to know which rows are the same token.
        whole = joined(messages) if len(messages) > 1 else messages[0]
        own = self._store.keep(whole) if keep else lambda: whole
        seen = (lambda: replace(own(), cells=None)) if hides_cells else own
        return seen, own
