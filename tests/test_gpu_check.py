"""`make gpu-check`, with the CPU in the GPU's place and tiny models."""

import math
from dataclasses import replace
from types import SimpleNamespace

import grimp
import pytest
import torch

from benchmarks.gpu import command, kernels, models, nccl, split, workspace
from benchmarks.gpu.results import Check, Figure, NotRun
from benchmarks.gpu.sizes import Decoder, Sizes, Tower
from benchmarks.gpu.workspace import CPU, Workspace
from bodhi_exp.training.in_process import LocalChannel
from bodhi_exp.training.paradigms import Centralized
from bodhi_exp.training.schedule import Schedule

VLM = Tower(16, 32, 2, 2, 32, 4), Decoder(16, 32, 3, 2, 1, 64)
TINY = Sizes(
    siglip=Tower(16, 32, 1, 2, 32, 8),
    dinov2=Tower(8, 32, 1, 2, 56, 56),
    smolvlm=VLM,
    llava=VLM,
    photos=4,
    vlm_photos=2,
    photo_size=(40, 30),
    mixtures=(3, 64, 16),
    partitions=(3, 32, 4),
    schedule=Schedule(rounds=2, steps=1, batch_size=1),
    transport="in_process",
    message_bytes=4096,
    repeats=1,
)


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    return Workspace(CPU, TINY, tmp_path_factory.mktemp("gpu check"))


@pytest.mark.parametrize("section", command.SECTIONS)
def test_the_cpu_agrees_with_itself(space, section):
    results = list(command.import_module(f"benchmarks.gpu.{section}").measure(space))
    checks = [result for result in results if isinstance(result, Check)]
    assert checks and [str(check) for check in checks if not check.passed] == []
    assert all(0 < result.value < math.inf for result in results if isinstance(result, Figure))
    assert not any(isinstance(result, NotRun) for result in results)


@pytest.mark.parametrize(
    ("model", "millions"), [("SigLIP", 203), ("DINOv2", 22), ("SmolVLM", 256), ("LLaVA", 7063)]
)
def test_the_models_have_the_real_sizes(model, millions):
    assert round(models.parameter_count(model, Sizes()) / 1e6) == millions


def test_a_channel_that_changes_a_byte_fails(space, monkeypatch):
    read = LocalChannel._read

    def faulty(channel, peer):
        payload = read(channel, peer)
        return payload[:-1] + bytes([(payload[-1] + 1) % 256]) if b"echo/" in payload[:64] else payload

    monkeypatch.setattr(LocalChannel, "_read", faulty)
    assert next(nccl.measure(space)) == Check("Messages that came back changed", 4, 0)


def test_a_run_that_learns_something_else_fails(space):
    first, second = (
        split.trained(split.planned(space, space.vlm("SmolVLM"), Centralized(), schedule))
        for schedule in (split.SHORT, replace(split.SHORT, steps=1, batch_size=1))
    )
    assert not split.same_update("", first, second).passed


def test_memory_beyond_the_budget_fails(space, monkeypatch):
    monkeypatch.setattr(split, "trained", lambda run: run)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 10**9)
    for peak, passed in [(10**9 + 10**5, True), (10**9 + 10**8, False)]:
        monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _, peak=peak: peak)
        assert split.within_budget(space).passed == passed


def test_it_needs_neither_hydra_nor_mlflow():
    graph = grimp.build_graph(
        "benchmarks",
        "bodhi_exp",
        include_external_packages=True,
        exclude_type_checking_imports=True,
        cache_dir=None,
    )
    needed = graph.find_upstream_modules("benchmarks.gpu", as_package=True)
    assert "bodhi_exp.training.run" in needed and not needed & {"hydra", "omegaconf", "mlflow"}


def test_llava_is_left_out_where_it_does_not_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(workspace.shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 0))
    assert "TMPDIR" in Workspace(CPU, TINY, tmp_path).llava_lacks
    assert "on the GPU" in Workspace(torch.device("cuda"), TINY, tmp_path).llava_lacks


@pytest.mark.parametrize(
    ("result", "status", "counts"),
    [
        (Check("it", 0.1, 0.1), 0, "2 passed, 0 failed, 0 not run"),
        (NotRun("it", "no room"), 0, "0 passed, 0 failed, 2 not run"),
        (Check("it", 0.2, 0.1), 1, "0 passed, 2 failed"),
        (Check("it", math.nan, 0.1), 1, "0 passed, 2 failed"),
        (None, 1, "0 passed, 2 failed"),  # a crash, after which the next section still runs
    ],
)
def test_the_exit_status_follows_the_checks(monkeypatch, capsys, result, status, counts):
    monkeypatch.setattr(kernels, "measure", lambda _: [result or 1 / 0])
    assert command.run(["kernels", "kernels"], CPU, TINY) == status
    assert counts in capsys.readouterr().out


def test_no_gpu_is_not_a_pass(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert command.main([]) == 2 and "nothing was checked" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        command.main(["kernel"])
    assert "choose from kernels" in capsys.readouterr().err
