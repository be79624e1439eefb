"""A whole fine-tuning run: its parties, their start, and the adapters that they leave."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from bodhi_exp.client.settings import defence_settings, settings_of
from bodhi_exp.client.stages import PREFIX
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.devices import free_gpu_memory, spread
from bodhi_exp.core.errors import InputError, RunError, require
from bodhi_exp.core.files import set_aside
from bodhi_exp.core.identity import digest
from bodhi_exp.core.progress import Watch, unwatched
from bodhi_exp.core.streams import seeded_torch
from bodhi_exp.core.tensorfile import Tensors
from bodhi_exp.core.torchrun import torchrun_rank
from bodhi_exp.data import recording
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.training import members
from bodhi_exp.training.adapters import Lora
from bodhi_exp.training.channel import SERVER, party_name
from bodhi_exp.training.checkpoints import Checkpoints, History
from bodhi_exp.training.client import Client
from bodhi_exp.training.in_process import Party, run_in_process
from bodhi_exp.training.paradigms import Paradigm
from bodhi_exp.training.plan import Plan
from bodhi_exp.training.processes import PartyProcess, run_in_processes
from bodhi_exp.training.regularisers import Regulariser
from bodhi_exp.training.schedule import Schedule
from bodhi_exp.training.server import Server
from bodhi_exp.training.shards import deal, example, with_other_images
from bodhi_exp.vlm.adapters import Adapter
from bodhi_exp.vlm.memory import unload

Transport = Literal["processes", "in_process"]


@dataclass(frozen=True)
class Run:
    """A fine-tuning run: its plan, and each client's shard of the questions."""

    plan: Plan
    shards: Sequence[Sequence[Question]]

    @classmethod
    def of(
        cls,
        questions: Sequence[Question],
        pipeline: VlmPipeline,
        folder: Path,
        *,
        paradigm: Paradigm,
        schedule: Schedule,
        lora: Lora,
        record: bool = False,
        shuffle_images: bool = False,
        regulariser: Regulariser | None = None,
    ) -> "Run":
        """Deal the questions out and check the settings, without loading a model."""
        pipeline, seed = paradigm.client(pipeline), pipeline.seed
        shards = deal(questions, len(paradigm.client_ranks), paradigm.dirichlet, seed)
        shards = [with_other_images(shard, seed) for shard in shards] if shuffle_images else shards
        shared: dict[str, Any] = {"paradigm": paradigm, "schedule": schedule, "lora": lora, "record": record}
        shared["regulariser"] = regulariser
        settings = settings_of(vlm=pipeline.vlm, **shared, seed=seed, shuffle_images=shuffle_images)
        settings |= defence_settings(pipeline)
        if regulariser and regulariser.pretrains:
            settings |= settings_of(public_images=pipeline.stages.public)
        examples = [[(q.content, q.text, q.answer) for q in shard] for shard in shards]
        settings["dataset.content"] = digest(examples)
        return cls(Plan(pipeline=pipeline, **shared, folder=folder, settings=settings), shards)

    @property
    def ranks(self) -> list[int]:
        """The ranks of all parties, with any server's first."""
        clients = list(self.plan.paradigm.client_ranks)
        return [SERVER, *clients] if self.plan.paradigm.has_server else clients

    def trained_on(self, client: str = "") -> list[Question]:
        """Return the questions that the schedule reaches, each once: all, or those of the named client."""
        plan, reached = self.plan, []
        for rank, shard in enumerate(self.shards, 1):
            if client in ("", party_name(rank)):
                count = min(len(shard), plan.schedule.rounds * plan.examples_of(rank))
                reached += [example(shard, plan.seed, rank, number) for number in range(count)]
        return reached

    def save(self, dealt: Sequence[Question]) -> Mapping[str, Adapter]:
        """Write the final adapters and the list of what they were trained on, and return the adapters."""
        folder, adapters = self.plan.folder, self.adapters(self.plan.schedule.rounds)
        trained = {name: self.trained_on(name) for name in map(party_name, self.plan.paradigm.client_ranks)}
        members.write_members(folder, trained, dealt, self.plan.settings)
        for name, adapter in adapters.items():
            adapter.save(folder / "adapter" / name)
        return adapters

    def check(self, transport: Transport, *, resume: Path | None = None, fresh: bool = False) -> list[int]:
        """Raise if the run cannot start in its folder, and change nothing. Return the ranks of this host's parties."""
        ranks, folder = self.ranks, self.plan.folder
        rank = torchrun_rank()
        if rank is not None:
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
        results = self._results()
        ours = any(folder.glob("checkpoint/*/run.json")) or members.FORMAT.is_at(folder / members.FILE)
        if results and not ours:
            problem = f"{folder} holds {' and '.join(results)}, which bodhi-exp did not write"
            raise InputError(f"{problem} and the run would replace: choose another hydra.run.dir.")
        return ranks

    def prepare(self, transport: Transport, *, resume: Path | None = None, fresh: bool = False) -> None:
        """Make the folders of this host's parties ready. No model is loaded."""
        ranks, folder = self.check(transport, resume=resume, fresh=fresh), self.plan.folder
        self._make_room(ranks, fresh=fresh and not (resume and resume.resolve() == folder.resolve()))
        for rank in ranks:
            name = party_name(rank)
            Checkpoints(folder, rank).claim(self.plan.settings)
            if resume:
                Checkpoints(folder, rank).take_from(Checkpoints(resume, rank))
            if self.plan.record:
                manifest = folder / "recording" / name / recording.MANIFEST
                details = {"settings": self.plan.settings, "cuts": self.plan.layout.cuts}
                recording.FORMAT.write(manifest, details)

    def _results(self) -> list[str]:
        """Return the final files of an earlier run in the folder. Under torchrun they are rank 0's concern."""
        names = () if torchrun_rank() else ("adapter", members.FILE)
        return [name for name in names if (self.plan.folder / name).exists()]

    def _make_room(self, own: Sequence[int], *, fresh: bool) -> None:
        """Move an earlier run's adapter aside and, if `fresh`, its rounds. Other hosts move their own."""
        folder, others = self.plan.folder, {party_name(rank) for rank in self.ranks if rank not in own}
        parties = [
            f"{part}/{path.name}"
            for part in ("checkpoint", "recording")
            for path in (*folder.glob(f"{part}/server"), *folder.glob(f"{part}/client-*"))
            if fresh and path.name not in others
        ]
        set_aside(folder, [*self._results(), *parties])

    def _party(self, rank: int, device: torch.device) -> Party:
        pipeline = self.plan.pipeline
        plan = replace(self.plan, pipeline=replace(pipeline, encoder=pipeline.vlm.unloaded()))
        return Server(plan, device) if rank == SERVER else Client(plan, rank, self.shards[rank - 1], device)

    def train(self, transport: Transport, timeout: float = 3600, watch: Watch = unwatched) -> None:
        """Train from the last round that all parties have saved. `watch` gets the figures of each round."""
        pipeline = self.plan.pipeline
        pipeline.fit()  # once, here, since the server has no encoder
        pipeline.stages.fitted[pipeline.cut].cpu()  # or every party's process would open this one's GPU
        unload(pipeline.vlm)  # the parties load their own layers
        checkpoints = Checkpoints(self.plan.folder, self.ranks[0])
        try:
            with seeded_torch(self.plan.seed, "training"), checkpoints.watched(watch):
                self._start(transport, timeout)
        except RunError as error:
            path = json.dumps(str(self.plan.folder), ensure_ascii=False)
            advice = f"Every finished round is saved. To go on, add 'task.resume={path}'."
            raise RunError(f"{error}\n{advice}") from None
        free_gpu_memory()

    @property
    def devices(self) -> dict[int, torch.device]:
        """The device of each party, by rank."""
        return dict(zip(self.ranks, spread(self.plan.pipeline.vlm.device, len(self.ranks)), strict=True))

    def _start(self, transport: Transport, timeout: float) -> None:
        ranks, pipeline, devices = self.ranks, self.plan.pipeline, self.devices
        if len(ranks) == 1 or transport == "in_process":
            run_in_process({rank: self._party(rank, devices[rank]) for rank in ranks}, devices)
        elif (rank := torchrun_rank()) is not None:
            own = devices[rank]  # torchrun's process has only one
            PartyProcess(self._party(rank, own), rank, len(ranks), "env://", timeout, own)()
        else:
            # A new policy leaves its loaded encoders behind, which would be sent to every process.
            bare = replace(pipeline, policy=replace(pipeline.policy))
            unloaded = replace(self, plan=replace(self.plan, pipeline=bare))
            # Across a cut a client waits for the server, so that only about two parties work at a time.
            busy = min(self.plan.paradigm.clients, 2) if self.plan.layout.cuts else self.plan.paradigm.clients
            parties = {rank: unloaded._party(rank, devices[rank]) for rank in ranks}
            run_in_processes(parties, devices, max(1, torch.get_num_threads() // busy), timeout)

    def history(self) -> History:
        """Return the figures of each round of the finished run."""
        return Checkpoints(self.plan.folder, self.ranks[0]).state(self.plan.schedule.rounds)[1]

    def adapter_of(self, weights: Tensors) -> Adapter:
        """Return named weights as an adapter, dividing them into LoRA's and the defence stages'."""
        stages = {name: values for name, values in weights.items() if name.startswith(PREFIX)}
        lora = {name: values for name, values in weights.items() if name not in stages}
        vlm = self.plan.pipeline.vlm
        return Adapter(self.plan.lora.config(vlm.name), lora, stages=stages, made_with=vlm.input_settings)

    def adapters(self, round_number: int) -> Mapping[str, Adapter]:
        """Return the adapter after a round under "", or each client's own under its name.

        Between two averages there is none.
        """
        plan, adapter = self.plan, self.adapter_of
        if plan.paradigm.averages and not plan.averages_after(round_number - 1):
            return {}
        first = Checkpoints(plan.folder, self.ranks[0]).adapters(round_number)
        if plan.paradigm.averages or not plan.paradigm.has_server:
            return {"": adapter(first)}
        return {
            party_name(rank): adapter(first | Checkpoints(plan.folder, rank).adapters(round_number))
            for rank in plan.paradigm.client_ranks
        }
