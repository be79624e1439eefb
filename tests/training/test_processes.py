import json
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from bodhi_exp.client.codecs import Pca
from bodhi_exp.client.stages import Stages
from bodhi_exp.core.errors import InputError
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.pruning.baselines import Random
from bodhi_exp.training.checkpoints import Checkpoints
from bodhi_exp.training.client import Client
from bodhi_exp.training.in_process import run_in_process
from bodhi_exp.training.paradigms import Split, UShaped
from bodhi_exp.training.processes import run_in_processes
from bodhi_exp.training.server import Server
from tests.app.processes import RUN, ForkedPython, finish
from tests.training.small import final_weights, on_disk, small_run, trained


def test_processes_equal_the_in_process_channel(vlm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(subprocess, "Popen", ForkedPython)
    stages = Stages(Noise(scale=0.01, clip_norm=50), Pca(bits=8, trainable=True), "cut")
    options = {"dropout": 0.2, "policy": Random(), "stages": stages, "batch_size": 8, "accumulation": 1}
    apart, together = (
        trained(vlm, tmp_path / transport, UShaped(clients=2, adapter_bits=8), transport=transport, **options)
        for transport in ("processes", "in_process")
    )
    torch.testing.assert_close(final_weights(apart), final_weights(together), rtol=0, atol=1e-6)
    for ours, theirs in zip(apart.history(), together.history(), strict=True):
        assert ours | {"seconds": 0} == pytest.approx(theirs | {"seconds": 0})


def test_a_partys_own_error_is_the_one_reported():
    def mistaken(channel):
        raise InputError("the client's own words")

    parties = {0: lambda channel: channel.receive(1, "hello"), 1: mistaken}
    with pytest.raises(InputError, match="the client's own words"):
        run_in_processes(parties, dict.fromkeys(parties, torch.device("cpu")), 1, 60)


def parties_at_work(parent, folder, has_ended):
    """Return a run's processes by name, once they have saved three rounds."""
    while not (folder / "checkpoint/server/adapters-0003.safetensors").exists():
        assert not has_ended()
        time.sleep(0.1)
    children = [child for child in parent.children() if child.status() != psutil.STATUS_ZOMBIE]
    return {c.cmdline()[3]: c for c in children if "bodhi_exp.training.child" in c.cmdline()}


def assert_gone_and_saved(parties, folder):
    alive = psutil.wait_procs(parties.values(), timeout=3)[1]
    assert set(parties) == {"server", "client-1"}
    assert all(party.status() == psutil.STATUS_ZOMBIE for party in alive)
    assert max(set(Checkpoints(folder, 0).rounds()) & set(Checkpoints(folder, 1).rounds())) >= 2


def test_killing_a_client_ends_every_process_and_spares_the_checkpoint(bodhi, tmp_path_factory):
    folder, ended = bodhi.workdir / "run", threading.Event()
    options = ["paradigm=split", "paradigm.clients=1", "schedule.rounds=9000", "schedule.steps=1"]

    def kill():
        parties = parties_at_work(psutil.Process(), folder, ended.is_set)
        try:
            return parties, {c.laddr.ip for party in parties.values() for c in party.net_connections()}
        finally:
            parties["client-1"].kill()

    with ThreadPoolExecutor(1) as pool:
        killing = pool.submit(kill)
        try:
            result = bodhi("task=finetune", *options, *on_disk(tmp_path_factory), folder=folder)
        finally:
            ended.set()
    said = " ".join(result.output.split())
    assert result.status == 3 and "client-1 was killed" in said and "task.resume=" in said
    assert "Traceback" not in said and [run.info.status for run in bodhi.store.search("")] == ["FAILED"]
    parties, addresses = killing.result()
    assert addresses and addresses <= {"127.0.0.1", "::1"}
    assert_gone_and_saved(parties, folder)


ENDLESS_RUN = """
import functools, itertools, pathlib, sys, torch
from bodhi_exp.training.checkpoints import Checkpoints
from bodhi_exp.training.processes import run_in_processes

def party(checkpoints, channel):
    for number in itertools.count(1):
        weights = {"weights": torch.full((1000,), number)}
        if checkpoints.rank:
            channel.send(0, "report", weights)
            channel.receive(0, "report")
        else:
            channel.send(1, "report", channel.receive(1, "report"))
        checkpoints.save(number, weights, [], weights)

parties = {rank: functools.partial(party, Checkpoints(pathlib.Path(sys.argv[1]), rank)) for rank in (0, 1)}
run_in_processes(parties, dict.fromkeys(parties, torch.device("cpu")), 1, 60)
"""


def test_killing_the_parent_ends_every_process_and_spares_the_checkpoint(tmp_path):
    with psutil.Popen([sys.executable, "-c", ENDLESS_RUN, tmp_path], stderr=subprocess.PIPE) as parent:
        try:
            parties = parties_at_work(parent, tmp_path, parent.poll)
        finally:
            parent.kill()
        parent.communicate(timeout=30)  # which waits for the parties too, as they share the pipe
    assert_gone_and_saved(parties, tmp_path)


def test_torchrun_gives_the_same_result_and_one_record(bodhi, tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = [
        "task=finetune",
        "paradigm=split",
        "paradigm.clients=1",
        "schedule.steps=2",
        *on_disk(tmp_path_factory),
    ]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    places = [f"workdir='{bodhi.workdir}'", f"hydra.run.dir='{bodhi.workdir / 'run'}'"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    status, output = finish(ForkedPython([sys.executable, *launcher, RUN[1], *options, *places], environment))
    assert status == 0, output
    assert len(bodhi.store.search("")) == 1
    found, expected = (
        json.loads((bodhi.workdir / "run/metrics.json").read_text()),
        bodhi(*options, "task.channel=in_process").metrics,
    )
    for name in ("final_loss", "test_loss", "bytes_up"):
        assert found[name] == pytest.approx(expected[name], rel=1e-5)


def test_parties_with_different_settings_refuse_each_other(vlm, tmp_path):

    ours, theirs = (small_run(vlm, tmp_path, Split(clients=1, cut=cut)) for cut in (1, 2))
    client = Client(theirs.plan, 1, theirs.shards[0], vlm.device)
    with pytest.raises(InputError, match=r"client-1 has other settings: paradigm\.cut=2"):
        run_in_process({0: Server(ours.plan, vlm.device), 1: client})
