"""Parties as processes: started and watched here, on loopback, or started by torchrun."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

from bodhi_exp.core.devices import take_gpus
from bodhi_exp.core.errors import InputError, RunError
from bodhi_exp.training.channel import DistributedChannel, party_name
from bodhi_exp.training.child import LOST_PEER, MISTAKE
from bodhi_exp.training.in_process import Party


def _address(device: torch.device) -> int:
    """Return a number for a GPU, whatever its index in a process. NCCL_HOSTID tells hosts apart."""
    if device.type != "cuda":
        return 0
    return zlib.crc32(f"{os.getenv('NCCL_HOSTID')} {torch.cuda.get_device_properties(device).uuid}".encode())


@dataclass(frozen=True)
class PartyProcess:
    """One party's process in a torch.distributed group. Calling it joins the group and runs the party."""

    party: Party
    rank: int
    size: int
    rendezvous: str
    timeout: float
    device: torch.device

    def __call__(self) -> None:
        timeout = timedelta(seconds=self.timeout)
        dist.init_process_group("gloo", self.rendezvous, timeout, self.size, self.rank)
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            take_gpus([self.device.index or 0])
        own = torch.tensor([_address(self.device), on_gpu and dist.is_nccl_available()])
        everyone = [own.clone() for _ in range(self.size)]
        dist.all_gather(everyone, own)
        addresses, able = torch.stack(everyone).T.tolist()
        if all(able) and len(set(addresses)) == self.size:  # NCCL refuses two parties on one GPU
            self.party(DistributedChannel(self.device, dist.new_group(timeout=timeout, backend="nccl")))
        else:
            shares = on_gpu and addresses.count(addresses[self.rank]) > 1
            self.party(DistributedChannel(torch.device("cpu"), shares_gpu=shares))
        with suppress(RuntimeError):  # a party that failed has its own error to report
            dist.barrier()  # so that every last checkpoint is on disk before it is read
        dist.destroy_process_group()


def _environment(threads: int) -> dict[str, str]:
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    return os.environ | {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": str(threads),
        "PYTHONPATH": os.pathsep.join(sys.path),  # a user's component may lie anywhere on it
    }


def _failure(statuses: Mapping[int, int], folder: Path) -> Exception:
    rank = min(statuses, key=lambda rank: statuses[rank] == LOST_PEER)
    status, note = statuses[rank], folder / f"{rank}.txt"
    said = note.read_text(encoding="utf-8") if note.is_file() else ""
    if status == MISTAKE and said:
        return InputError(said)
    if status == -signal.SIGKILL:
        return RunError(f"The {party_name(rank)} was killed, perhaps for lack of memory.")
    how = f"was stopped by signal {-status}" if status < 0 else f"failed with status {status}"
    return RunError(f"The {party_name(rank)} {how}. {said}".strip())


def _watch(children: Mapping[int, "subprocess.Popen[bytes]"], folder: Path) -> None:
    def failed() -> dict[int, int]:
        return {rank: status for rank, child in children.items() if (status := child.poll())}

    while not failed() and any(child.returncode is None for child in children.values()):
        time.sleep(0.05)
    if set(failed().values()) == {LOST_PEER}:
        time.sleep(1)  # for the party that is the cause to end too
    if statuses := failed():
        raise _failure(statuses, folder)


def run_in_processes(
    parties: Mapping[int, Party],
    devices: Mapping[int, torch.device],
    threads: int,
    timeout: float,
    variables: Callable[[int], dict[str, str]] = lambda rank: {},
) -> None:
    """Run each party in its own process. If one fails, stop them all and raise its error.

    `variables` gives any further environment variables for a rank.
    """
    children: dict[int, subprocess.Popen[bytes]] = {}
    with tempfile.TemporaryDirectory() as name:
        folder, program = Path(name), [sys.executable, "-m", "bodhi_exp.training.child"]
        try:
            for rank in parties:
                children[rank] = subprocess.Popen(
                    [*program, party_name(rank), folder / f"{rank}.txt"],
                    stdin=subprocess.PIPE,
                    env=_environment(threads) | variables(rank),
                    start_new_session=True,  # Ctrl-C reaches only us, and we stop them
                )
            for rank, child in children.items():
                process = PartyProcess(
                    parties[rank], rank, len(parties), f"file://{folder / 'group'}", timeout, devices[rank]
                )
                orders = cloudpickle.dumps(process)
                assert child.stdin
                with suppress(BrokenPipeError):
                    child.stdin.write(len(orders).to_bytes(8) + orders)
                    child.stdin.flush()
            _watch(children, folder)
        finally:
            for child in children.values():
                child.kill()
                with suppress(BrokenPipeError), child:  # closes its pipe, and waits for it
                    pass
