"""Two parties that talk through NCCL: first messages that come back, then split learning."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.gpu.results import Check, Figure, NotRun, Result
from benchmarks.gpu.split import SHORT, planned, same_update, trained
from benchmarks.gpu.workspace import Workspace
from bodhi_exp.training.channel import SERVER, Channel
from bodhi_exp.training.client import Client
from bodhi_exp.training.in_process import Party, run_in_process
from bodhi_exp.training.paradigms import UShaped
from bodhi_exp.training.processes import run_in_processes
from bodhi_exp.training.server import Server

CLIENT = 1
_TIMEOUT_SECONDS = 90


@dataclass(frozen=True)
class Echoing:
    """A party that, before it plays its part, sends messages or returns them.

    Args:
        lengths: The messages' sizes in bytes.
        report: Where the client writes how many came back changed, and the time of the last.
    """

    party: Party
    rank: int
    lengths: tuple[int, ...]
    report: Path

    def __call__(self, channel: Channel) -> None:
        if self.rank == SERVER:
            for _ in self.lengths:
                channel.send(CLIENT, "echo", channel.receive(CLIENT, "echo"))
        else:
            self._send_all(channel)
        self.party(channel)

    def _send_all(self, channel: Channel) -> None:
        changed, seconds = 0, 0.0
        for length in self.lengths:
            values, start = torch.randint(256, (length,), dtype=torch.uint8), time.perf_counter()
            channel.send(SERVER, "echo", {"values": values})
            returned, seconds = channel.receive(SERVER, "echo")["values"], time.perf_counter() - start
            changed += not torch.equal(returned, values)
        group = getattr(channel, "_group", None)
        backend = str(dist.get_backend(group)) if dist.is_initialized() else "no process group"
        self.report.write_text(json.dumps({"changed": changed, "seconds": seconds, "backend": backend}))


def measure(space: Workspace) -> Iterator[Result]:
    on_gpu = space.device.type == "cuda"
    if on_gpu and not dist.is_nccl_available():
        yield NotRun("NCCL", "this build of PyTorch has none, so parties use gloo")
        return
    count, first = torch.cuda.device_count(), space.device.index or 0
    devices = [torch.device("cuda", (first + rank) % count) if on_gpu else space.device for rank in range(2)]
    shared, largest, paradigm = on_gpu and count == 1, space.sizes.message_bytes, UShaped(clients=1)
    expected = trained(planned(space, space.vlm("SmolVLM"), paradigm, SHORT))
    run = planned(space, space.vlm("SmolVLM"), paradigm, SHORT)
    server = Echoing(
        Server(run.plan, devices[SERVER]),
        SERVER,
        (1, 1001, largest, largest),
        run.plan.folder / "echo",
    )
    client = replace(server, party=Client(run.plan, CLIENT, run.shards[0], devices[CLIENT]), rank=CLIENT)

    def own_host(rank: int) -> dict[str, str]:
        """NCCL refuses two ranks on one GPU of one host, so each claims its own. The sockets stay on loopback."""
        return {"NCCL_HOSTID": f"party-{rank}", "NCCL_NET": "Socket"} if shared else {}

    if on_gpu:
        run_in_processes(
            {SERVER: server, CLIENT: client}, dict(enumerate(devices)), 1, _TIMEOUT_SECONDS, own_host
        )
    else:
        run_in_process({SERVER: server, CLIENT: client})

    report = json.loads(client.report.read_text())
    route = report["backend"] + (", through sockets on one GPU" if shared else "")
    if on_gpu:
        yield Check("Parties that use another backend than NCCL", 2 * (report["backend"] != "nccl"), 0)
    yield Check("Messages that came back changed", report["changed"], 0)
    yield same_update("U-shaped training of SmolVLM, against one process", run, expected)
    yield Figure(f"A message of {largest / 1e6:.3g} MB, there and back", 1e3 * report["seconds"], "ms", route)
    if shared:
        yield NotRun(
            "NCCL between two GPUs", "there is one, which shows neither NVLink nor a party on a second"
        )
