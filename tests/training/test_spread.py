"""Dealing out GPUs, on a machine that only claims to have some."""

import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from threading import get_ident
from types import SimpleNamespace

import cloudpickle
import pytest
import torch

from bodhi_exp.app.sweeps import workers
from bodhi_exp.backbones.detr import Detr
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.devices import choose_device, spread
from bodhi_exp.data.pictures import Picture
from bodhi_exp.redaction.detector import Detector
from bodhi_exp.training import processes, run
from bodhi_exp.training.budget import MemoryBudget
from bodhi_exp.training.in_process import run_in_process
from bodhi_exp.training.paradigms import Split
from tests.training.small import scene, small_run


@pytest.fixture
def gpus(monkeypatch):
    def claim(count):
        monkeypatch.setenv("BODHI_GPUS", "")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)

    return claim


def indices(devices):
    return [device.index for device in devices]


def settle(monkeypatch, slot, count, device="auto"):
    monkeypatch.setattr(workers, "_take_share", lambda *_: (slot, None))
    for name in ("_die_with", "allow_imports"):
        monkeypatch.setattr(workers, name, lambda *_: None)
    workers.Crew(folder="", origin="", owner=os.getppid(), workers=count).settle_in(None, device)


@pytest.mark.parametrize("count", [1, 2, 3, 5, 6, 8])
def test_six_parties_spread_evenly_over_any_number_of_gpus(vlm, tmp_path, monkeypatch, gpus, count):
    gpus(count)
    started = []
    monkeypatch.setattr(run, "run_in_processes", lambda *given: started.extend(given))
    planned = small_run(replace(vlm).to(choose_device("auto")), tmp_path, Split(), steps=5)
    planned._start("processes", 1)
    parties, devices = started[:2]
    loads = Counter(indices(devices.values()))
    assert set(loads) == set(range(min(count, 6))) and max(loads.values()) - min(loads.values()) <= 1
    assert {rank: party.device for rank, party in parties.items()} == devices
    if count == 2:
        assert list(MemoryBudget(planned, "processes", 1).peaks) == [torch.device("cuda", n) for n in loads]
        assert indices(spread(choose_device("cuda:1"), 3)) == [1, 1, 1]


@pytest.mark.parametrize(
    ("count", "expected"),
    [(1, [[0]] * 3), (2, [[0], [1], [0]]), (3, [[0], [1], [2]]), (7, [[0, 3, 6], [1, 4], [2, 5]])],
)
def test_three_workers_divide_the_gpus_for_their_threads_and_their_parties(
    monkeypatch, gpus, count, expected
):
    gpus(count)
    for slot, own in enumerate(expected):
        settle(monkeypatch, slot, 3)
        with ThreadPoolExecutor(1) as thread:
            assert indices(thread.map(choose_device, ["auto", "cuda"])) == own[:1] * 2
        assert sorted(set(indices(spread(choose_device("auto"), 6)))) == own
    settle(monkeypatch, 0, 3, "cuda:0")
    assert indices(spread(choose_device("cuda:0"), 2)) == [0, 0]


def test_a_workers_child_process_keeps_its_gpu(monkeypatch, gpus):
    gpus(4)
    settle(monkeypatch, 2, 4)
    program = (
        "import torch; torch.cuda.device_count = lambda: 4\n"
        "from bodhi_exp.core.devices import choose_device; print(choose_device('cuda'))"
    )
    assert subprocess.check_output(
        [sys.executable, "-c", program], env=processes._environment(1)
    ).split() == [b"cuda:2"]


def test_a_partys_process_is_not_handed_the_parents_detector(model_folder):
    (detector := Detector(model=Detr(name=str(model_folder("detr"))))).find(Picture.of(scene(0)[0]), Cache())
    handed = cloudpickle.loads(cloudpickle.dumps(detector))
    assert "network" in vars(detector.model) and "network" not in vars(handed.model) and handed == detector


def test_torchruns_processes_each_take_their_own(monkeypatch, gpus):
    gpus(2)
    for name, value in {
        "RANK": "5",
        "LOCAL_RANK": "3",
        "WORLD_SIZE": "6",
        "TORCHELASTIC_RUN_ID": "a",
    }.items():
        monkeypatch.setenv(name, value)
    assert indices(spread(choose_device("auto"), 6)) == [1] * 6


def test_each_partys_thread_is_on_its_gpu(monkeypatch):
    current, found = {}, {}

    @contextmanager
    def device(index):
        current[get_ident()] = index
        yield

    monkeypatch.setattr(torch.cuda, "device", device)
    parties = {rank: lambda _, rank=rank: found.update({rank: current[get_ident()]}) for rank in range(3)}
    run_in_process(parties, {rank: torch.device("cuda", 4 + rank) for rank in parties})
    assert found == {0: 4, 1: 5, 2: 6}


@pytest.mark.parametrize(
    ("others", "backend", "makes_way"), [("bc", "nccl", False), ("ab", "gloo", True), ("bb", "gloo", False)]
)
def test_nccl_needs_a_gpu_for_each_party(monkeypatch, gpus, others, backend, makes_way):
    gpus(3)
    names, channels, card = iter(others + "a"), [], torch.device("cuda", 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid=next(names)))
    theirs = [processes._address(card) for _ in others]

    def all_gather(everyone, _):
        for row, address in zip(everyone[1:], theirs, strict=True):
            row[0] = address

    idle = dict.fromkeys(("init_process_group", "barrier", "destroy_process_group"), lambda *_: None)
    group = {"is_nccl_available": lambda: True, "new_group": lambda timeout, backend: backend}
    monkeypatch.setattr(processes, "dist", SimpleNamespace(all_gather=all_gather, **idle, **group))
    processes.PartyProcess(channels.append, 0, 3, "", 1, card)()
    assert (channels[0]._group or "gloo", channels[0]._make_way is torch.cuda.empty_cache) == (
        backend,
        makes_way,
    )
    assert choose_device("auto") == card
