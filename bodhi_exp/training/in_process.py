"""Parties in one process. They take turns, so they share neither the cores nor torch's random generator."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from bodhi_exp.training.channel import Channel, PeerLostError

Party = Callable[[Channel], object]


@dataclass
class _Exchange:
    turn: threading.Condition = field(default_factory=threading.Condition)
    queues: dict[tuple[int, int], deque[bytes]] = field(default_factory=lambda: defaultdict(deque))
    ended: set[int] = field(default_factory=set)
    errors: list[BaseException] = field(default_factory=list)


class LocalChannel(Channel):
    """A channel between threads of one process. A party that waits lets the others run."""

    def __init__(self, exchange: _Exchange, rank: int) -> None:
        super().__init__()
        self._exchange, self._rank = exchange, rank

    def _write(self, peer: int, payload: bytes) -> None:
        self._exchange.queues[self._rank, peer].append(payload)
        self._exchange.turn.notify_all()

    def _read(self, peer: int) -> bytes:
        exchange, queue = self._exchange, self._exchange.queues[peer, self._rank]
        exchange.turn.wait_for(lambda: queue or exchange.errors or peer in exchange.ended)
        if exchange.errors or not queue:
            raise PeerLostError(peer)
        return queue.popleft()


def run_in_process(parties: Mapping[int, Party], devices: Mapping[int, torch.device] | None = None) -> None:
    """Run each party with its end of a channel, and raise the first error of any.

    A new thread starts on GPU 0, so each is given the party's own among `devices`, or else the caller's.
    """
    exchange = _Exchange()
    callers = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
    gpus = {rank: device.index for rank, device in (devices or {}).items() if device.type == "cuda"}

    def run(rank: int) -> None:
        with exchange.turn:
            try:
                if not exchange.errors:
                    with torch.cuda.device(gpus.get(rank, callers)):
                        parties[rank](LocalChannel(exchange, rank))
            except BaseException as error:
                exchange.errors.append(error)
            finally:
                exchange.ended.add(rank)
                exchange.turn.notify_all()

    *others, last = parties
    threads = [threading.Thread(target=run, args=(rank,), daemon=True) for rank in others]
    for thread in threads:
        thread.start()
    run(last)  # here, where Ctrl-C arrives
    for thread in threads:
        thread.join()
    if exchange.errors:
        raise exchange.errors[0]
