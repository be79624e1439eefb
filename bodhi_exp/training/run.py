"""A whole fine-tuning run: its parties, their start, and the adapters that they leave."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from bodhi_exp.core.cache import Cache
from bodhi_exp.core.errors import RunError, require
from bodhi_exp.core.files import write_manifest
from bodhi_exp.core.identity import digest
from bodhi_exp.core.streams import seeded_torch
from bodhi_exp.core.torchrun import torchrun_rank
from bodhi_exp.data import recording
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.pruning.base import Policy
from bodhi_exp.pruning.pruner import Pruner
from bodhi_exp.training import members
from bodhi_exp.training.adapters import Adapter, Lora
from bodhi_exp.training.channel import SERVER, party_name
from bodhi_exp.training.checkpoints import Checkpoints, History
from bodhi_exp.training.client import Client
from bodhi_exp.training.in_process import Party, run_in_process
from bodhi_exp.training.noising import Noising
from bodhi_exp.training.paradigms import Paradigm
from bodhi_exp.training.plan import Plan, defence_of, settings_of
from bodhi_exp.training.processes import Seat, own_gpu, run_in_processes
from bodhi_exp.training.schedule import Schedule, deal, example, with_other_images
from bodhi_exp.training.server import Server

Transport = Literal["processes", "in_process"]


@dataclass(frozen=True)
class Run:
    plan: Plan
    shards: Sequence[Sequence[Question]]
    policy: Policy
    cache: Cache | None
    device: torch.device

    @classmethod
    def of(
        cls,
        questions: Sequence[Question],
        pruner: Pruner,
        cache: Cache | None,
        folder: Path,
        *,
        paradigm: Paradigm,
        schedule: Schedule,
        lora: Lora,
        noising: Noising,
        record: bool = False,
        control: bool = False,
    ) -> "Run":
        """Deal the questions out and check the settings, without loading a model."""
        vlm, seed = pruner.vlm, pruner.seed
        shards = deal(questions, len(paradigm.client_ranks), paradigm.dirichlet, seed)
        shards = [with_other_images(shard, seed) for shard in shards] if control else shards
        shared: dict[str, Any] = {"vlm": vlm, "paradigm": paradigm, "schedule": schedule, "lora": lora}
        shared |= {"record": record, "seed": seed}
        settings = settings_of(**shared, **defence_of(pruner.policy, noising), shuffle_images=control)
        settings["dataset.content"] = digest(
            [[(q.content, q.text, q.answer) for q in shard] for shard in shards]
        )
        plan = Plan(**shared, noising=noising, folder=folder, settings=settings)
        return cls(plan, shards, pruner.policy, cache, vlm.device)

    @property
    def ranks(self) -> list[int]:
        return [*([SERVER] if self.plan.paradigm.has_server else []), *self.plan.paradigm.client_ranks]

    def trained_on(self, client: str = "") -> list[Question]:
        """Return the questions that the schedule reaches, each once: all, or those of the named client."""
        plan = self.plan
        return [
            example(shard, plan.seed, rank, number)
            for rank, shard in enumerate(self.shards, 1)
            if client in ("", party_name(rank))
            for number in range(min(len(shard), plan.schedule.rounds * plan.examples_of(rank)))
        ]

    def save(self, dealt: Sequence[Question]) -> Mapping[str, Adapter]:
        """Write the final adapters and the list of what they were trained on, and return the adapters."""
        folder, adapters = self.plan.folder, self.adapters(self.plan.schedule.rounds)
        for name, adapter in adapters.items():
            adapter.save(folder / "adapter" / name)
        trained = {name: self.trained_on(name) for name in map(party_name, self.plan.paradigm.client_ranks)}
        members.write_members(folder, trained, dealt, self.plan.settings)
        return adapters

    def prepare(self, transport: Transport, *, resume: Path | None = None, fresh: bool = False) -> None:
        """Make the folders of this host's parties ready. No model is loaded."""
        ranks, folder = self.ranks, self.plan.folder
        if (rank := torchrun_rank()) is not None:
            size = int(os.environ["WORLD_SIZE"])
            require(
                (
                    size == len(ranks),
                    f"torchrun started {size} processes, and this run has {len(ranks)} parties.",
                ),
                (transport == "processes", "task.channel=in_process cannot run under torchrun."),
            )
            ranks = [ranks[rank]]
        for rank in ranks:
            if resume:
                found = (Checkpoints(resume, rank).folder / "run.json").is_file()
                problem = f"task.resume={resume} holds no checkpoint of the {party_name(rank)}"
                require((found, f"{problem}: give the folder of a task=finetune run."))
                Checkpoints(resume, rank).check(self.plan.settings)
            if not fresh:
                Checkpoints(folder, rank).check(self.plan.settings)
        if fresh and not (resume and resume.resolve() == folder.resolve()):
            self._clear(ranks)
        for rank in ranks:
            name = party_name(rank)
            # The same command, run again, must not undo the rounds that it has added since.
            if resume and max(Checkpoints(resume, rank).rounds()) > max(Checkpoints(folder, rank).rounds()):
                for part in (part for part in ("recording", "checkpoint") if (resume / part / name).is_dir()):
                    shutil.copytree(resume / part / name, folder / part / name, dirs_exist_ok=True)
            Checkpoints(folder, rank).claim(self.plan.settings)
            if self.plan.record:
                manifest = folder / "recording" / name / recording.MANIFEST
                details = {"settings": self.plan.settings, "cuts": self.plan.layout.cuts}
                write_manifest(manifest, recording.FORMAT, recording.VERSION, **details)

    def _clear(self, own: Sequence[int]) -> None:
        """Remove all that an earlier run left, but for the folders of this run's parties on other hosts."""
        folder, others = self.plan.folder, {party_name(rank) for rank in self.ranks if rank not in own}
        for part in ("checkpoint", "recording"):
            for path in (*folder.glob(f"{part}/server"), *folder.glob(f"{part}/client-*")):
                if path.name not in others:
                    shutil.rmtree(path, ignore_errors=True)
        shutil.rmtree(folder / "adapter", ignore_errors=True)
        (folder / members.FILE).unlink(missing_ok=True)

    def _party(self, rank: int, device: torch.device) -> Party:
        plan = replace(self.plan, vlm=replace(self.plan.vlm))  # a copy that has loaded nothing
        if rank == SERVER:
            return Server(plan, device)
        return Client(plan, rank, self.shards[rank - 1], self.policy, self.cache, device)

    def train(self, transport: Transport, timeout: float = 3600) -> None:
        """Train from the last round that all parties have saved."""
        try:
            with seeded_torch(self.plan.seed, "training"):
                self._start(transport, timeout)
        except RunError as error:
            path = json.dumps(str(self.plan.folder), ensure_ascii=False)
            raise RunError(
                f"{error}\nEvery finished round is saved. To go on, add 'task.resume={path}'."
            ) from None

    def _start(self, transport: Transport, timeout: float) -> None:
        ranks, device = self.ranks, self.device
        if len(ranks) == 1 or transport == "in_process":
            run_in_process({rank: self._party(rank, device) for rank in ranks})
        elif (rank := torchrun_rank()) is not None:
            gpu = own_gpu(device, int(os.getenv("LOCAL_RANK", "0")), int(os.getenv("LOCAL_WORLD_SIZE", "1")))
            Seat(self._party(rank, gpu or device), rank, len(ranks), "env://", timeout, gpu)()
        else:
            gpus = {rank: own_gpu(device, rank, len(ranks)) for rank in ranks}
            unloaded = replace(self, policy=replace(self.policy))
            # Across a cut a client waits for the server, so that only about two parties work at a time.
            busy = min(self.plan.paradigm.clients, 2) if self.plan.layout.cuts else self.plan.paradigm.clients
            parties = {rank: unloaded._party(rank, gpus[rank] or device) for rank in ranks}
            run_in_processes(parties, gpus, max(1, torch.get_num_threads() // busy), timeout)

    def history(self) -> History:
        return Checkpoints(self.plan.folder, self.ranks[0]).state(self.plan.schedule.rounds)[1]

    def adapters(self, round_number: int) -> Mapping[str, Adapter]:
        """Return the adapter after a round under "", or each client's own under its name."""
        plan = self.plan
        config, first = (
            plan.lora.config(plan.vlm.name),
            Checkpoints(plan.folder, self.ranks[0]).adapters(round_number),
        )
        if plan.paradigm.averages or not plan.paradigm.has_server:
            return {"": Adapter(config, first)}
        return {
            party_name(rank): Adapter(config, first | Checkpoints(plan.folder, rank).adapters(round_number))
            for rank in plan.paradigm.client_ranks
        }
