"""The channel between training parties. A message travels as safetensors, so nothing is unpickled."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bodhi_exp.core.errors import RunError
from bodhi_exp.core.tensorfile import Tensors, from_bytes, to_bytes

SERVER = 0  # clients are counted from 1
_LENGTH_BYTES = 8


def party_name(rank: int) -> str:
    """Return "server" for rank 0, and otherwise a name such as "client-1"."""
    return "server" if rank == SERVER else f"client-{rank}"


def payload_of(kind: str, message: Mapping[str, Tensor]) -> bytes:
    """Return the bytes in which a message of some kind travels."""
    return to_bytes({f"{kind}/{name}": values for name, values in message.items()})


class PeerLostError(RunError):
    """The other party has gone, so the cause lies there."""

    def __init__(self, peer: int) -> None:
        super().__init__(f"The {party_name(peer)} has stopped, or has not answered within task.timeout.")


class Channel(ABC):
    """One party's end of the channel. `sent` and `received` count bytes by kind, headers included.

    If `witness` is set, it is given the sender, the kind and the bytes of all that arrives.
    """

    def __init__(self) -> None:
        self.sent: Counter[str] = Counter()
        self.received: Counter[str] = Counter()
        self.witness: Callable[[int, str, bytes], None] | None = None

    @abstractmethod
    def _write(self, peer: int, payload: bytes) -> None: ...

    @abstractmethod
    def _read(self, peer: int) -> bytes: ...

    def call(self, peer: int) -> None:
        """Signal a waiting peer to go on. The signal holds no data, so its byte is not counted."""
        self._write(peer, b"\0")

    def wait_for_call(self, peer: int) -> None:
        """Block until a peer signals with `call`."""
        self._read(peer)

    def send(self, peer: int, kind: str, message: Mapping[str, Tensor]) -> None:
        """Send named tensors to a peer as a message of some kind, such as "activations"."""
        payload = payload_of(kind, message)
        self._write(peer, payload)
        self.sent[kind] += _LENGTH_BYTES + len(payload)

    def receive(self, peer: int, kind: str) -> Tensors:
        """Wait for a peer's next message, which must be of this kind. Its tensors are on the CPU."""
        payload = self._read(peer)
        self.received[kind] += _LENGTH_BYTES + len(payload)
        tensors = from_bytes(payload)
        if kinds := {key.partition("/")[0] for key in tensors} - {kind}:
            raise RunError(
                f"The {party_name(peer)} sent {kinds.pop()} in place of {kind}: is it the same release?"
            )
        if self.witness:
            self.witness(peer, kind, payload)
        return {key.partition("/")[2]: values for key, values in tensors.items()}


class DistributedChannel(Channel):
    """A channel over torch.distributed: on the CPU by default, or between GPUs in a NCCL `group`.

    A party that `shares_gpu` frees its spare memory before it waits. PyTorch would keep each party's peak.
    """

    def __init__(self, device: torch.device, group: Any = None, *, shares_gpu: bool = False) -> None:
        super().__init__()
        self._device, self._group = device, group
        self._make_way = torch.cuda.empty_cache if shares_gpu else lambda: None

    def _write(self, peer: int, payload: bytes) -> None:
        self._make_way()
        content = torch.frombuffer(bytearray(payload), dtype=torch.uint8).to(self._device)
        try:
            dist.send(torch.tensor([len(payload)], device=self._device), peer, self._group)
            dist.send(content, peer, self._group)
        except RuntimeError as error:
            raise PeerLostError(peer) from error

    def _read(self, peer: int) -> bytes:
        self._make_way()
        length = torch.zeros(1, dtype=torch.int64, device=self._device)
        try:
            dist.recv(length, peer, self._group)
            content = torch.empty(int(length), dtype=torch.uint8, device=self._device)
            dist.recv(content, peer, self._group)
        except RuntimeError as error:
            raise PeerLostError(peer) from error
        return content.cpu().numpy().tobytes()
