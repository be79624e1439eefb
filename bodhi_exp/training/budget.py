"""A run's memory, calculated from the model's shapes. Nothing is loaded, and nothing is measured.

Training saves memory in three ways, none of which changes a result. If the clients times the batch size is 16 or
more, clients keep only each layer's input, and recompute the rest. If the batch size is also 8 or more, a server
across a cut does so too, and calls the clients one at a time. A party that shares a GPU frees its spare memory
whenever it waits.

The estimate assumes a fused attention kernel, and allows 0.75 GB for each process. If images differ in their number
of tokens, it takes the largest among eight. On small models on a CPU, the tests find that weights and adapters
agree exactly, that a layer's saved tensors agree within 2%, and that a round's peak stays below the estimate.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from bodhi_exp.training.channel import SERVER, party_name
from bodhi_exp.training.run import Run, Transport
from bodhi_exp.vlm.memory import FLOAT, answering_bytes, passing_bytes, tokens_for, weightless

# An allowance for a CUDA context and its workspaces, or for the libraries on the CPU.
PROCESS_BYTES = 750_000_000
_IMAGES_TRIED, _TEXTS_TRIED = 8, 64


def _count(*modules: nn.Module) -> int:
    """Tied weights count once."""
    return sum(parameter.numel() for parameter in nn.ModuleList(modules).parameters())


@dataclass(frozen=True)
class LayerCost:
    """The bytes that one position costs in an adapted decoder layer of Llama's kind.

    Args:
        input: The layer's input.
        saved: All that the layer keeps for the backward pass, unless it is recomputed.
        passing: The most that it holds beside that, for a moment, in either pass.
    """

    input: int
    saved: int
    passing: int


@dataclass(frozen=True)
class PartyMemory:
    """The bytes of memory that one party needs, by purpose.

    Args:
        adapters: With their gradients and Adam's two moments.
        kept: The activations that wait for the backward pass.
        working: The most that a pass adds to those.
    """

    name: str
    device: torch.device
    weights: int = 0
    adapters: int = 0
    kept: int = 0
    working: int = 0


@dataclass(frozen=True)
class MemoryBudget:
    """The memory that a run needs if no token is pruned, and every batch holds the longest example.

    Args:
        scoring_batch: How many questions the parent answers at once, after the parties have ended.
    """

    run: Run
    transport: Transport
    scoring_batch: int

    @cached_property
    def _model(self) -> Any:
        return weightless(self.run.plan.pipeline.vlm)

    @cached_property
    def _projections(self) -> dict[str, nn.Linear]:
        modules = self._model.get_decoder().layers[0].named_modules()
        return {name.rpartition(".")[2]: module for name, module in modules if name.endswith("_proj")}

    @property
    def _value_bytes(self) -> int:
        return int(getattr(torch, self.run.plan.pipeline.vlm.dtype).itemsize)

    @property
    def _adapter_bytes(self) -> int:
        """The size of one layer's adapters."""
        features = sum(one.in_features + one.out_features for one in self._projections.values())
        return FLOAT * self.run.plan.lora.rank * features

    @cached_property
    def positions(self) -> int:
        """The longest sequence: the longest text, plus the most visual tokens among a few images."""
        vlm, questions = self.run.plan.pipeline.vlm, [q for shard in self.run.shards for q in shard]
        longest = sorted(questions, key=lambda q: len(q.text) + len(q.answer))[-_TEXTS_TRIED:]
        texts = vlm.processor.tokenizer(
            [f"{vlm.prompt_text(q.text)} {vlm.styled(q.answer)}" for q in longest]
        )
        some = questions[:: -(-len(questions) // _IMAGES_TRIED)]
        return max(map(len, texts.input_ids)) + max(tokens_for(vlm, q.photo.load()) for q in some)

    def layer(self, device: torch.device) -> LayerCost:
        """Return the bytes that one position costs in one decoder layer."""
        lora, value, linears = self.run.plan.lora, self._value_bytes, self._projections
        width, heads, mlp = (linears[f"{name}_proj"].in_features for name in ("q", "o", "down"))
        # Each adapter saves a float32 copy of its input. Dropout's mask has a byte a value only on CUDA.
        mask = 0 if not lora.dropout else 1 if device.type == "cuda" else FLOAT
        adapters = sum((FLOAT + mask) * one.in_features + FLOAT * lora.rank for one in linears.values())
        norms = 2 * FLOAT * width
        # A fused kernel saves the queries, the keys, the values, the output and the mask.
        attention = value * (4 * heads + self.positions)
        passing = passing_bytes(self.run.plan.pipeline.vlm, self._model)
        return LayerCost(value * width, adapters + norms + attention + 3 * value * mlp, passing)

    def _weights(self, layers: Sequence[int], *, front: bool, head: bool) -> int:
        model, decoder = self._model, self._model.get_decoder()
        embeddings, output = decoder.embed_tokens, model.lm_head
        held = [decoder.layers[index] for index in layers]
        if front:
            held += [part for part in model.model.children() if part is not decoder]
        if front or output.weight is embeddings.weight:
            held.append(embeddings)
        if head:
            held += [decoder.norm, output]
        return _count(*held) * self._value_bytes

    def _need(self, rank: int, device: torch.device) -> PartyMemory:
        plan, layout, serves = self.run.plan, self.run.plan.layout, rank == SERVER
        if serves and not layout.cuts:
            return PartyMemory(party_name(rank), device)
        layers = layout.middle if serves else [*layout.front, *layout.tail]
        weights = self._weights(layers, front=not serves, head=serves == layout.server_has_head)
        cost, places = self.layer(device), plan.schedule.batch_size * self.positions
        if plan.low_memory if serves else plan.recomputes:
            kept, working = len(layers) * cost.input, cost.passing + cost.saved
        else:
            kept, working = len(layers) * cost.saved, cost.passing
        # Beside the layers' own, the activations and their gradient lie at each cut, padded and packed.
        kept += 3 * (1 + len(layout.cuts)) * cost.input
        adapters = 4 * self._adapter_bytes * len(layers)
        return PartyMemory(party_name(rank), device, weights, adapters, places * kept, places * working)

    @cached_property
    def needs(self) -> list[PartyMemory]:
        """Each party's memory, in the order of their ranks."""
        return [self._need(rank, device) for rank, device in self.run.devices.items()]

    @cached_property
    def scoring(self) -> int:
        """The bytes for scoring after training: the whole model, an adapter, and one batch."""
        vlm = self.run.plan.pipeline.vlm
        batch = self.scoring_batch * (self.positions + vlm.max_new_tokens) * answering_bytes(vlm, self._model)
        weights = _count(self._model) * self._value_bytes + self._adapter_bytes * vlm.depth
        return weights + batch + PROCESS_BYTES

    def training(self, device: torch.device) -> int:
        """Return the most bytes that the parties on a device need at one time."""
        needs, low_memory = [need for need in self.needs if need.device == device], self.run.plan.low_memory
        apart = self.transport == "processes" and len(self.needs) > 1
        server = sum(need.kept for need in needs if need.name == party_name(SERVER))
        clients = [0, *(need.kept for need in needs if need.name != party_name(SERVER))]
        kept = server + (max(clients) if low_memory else sum(clients))
        working = [need.working for need in needs]
        processes = len(needs) + (device == self.needs[0].device) if apart else 1
        activations = kept + (sum(working) if apart and not low_memory else max(working))
        return sum(need.weights + need.adapters for need in needs) + activations + processes * PROCESS_BYTES

    @cached_property
    def peaks(self) -> dict[torch.device, int]:
        """The most bytes that each device holds. The first device also does the scoring."""
        peaks = {device: self.training(device) for device in dict.fromkeys(self.run.devices.values())}
        first = self.needs[0].device
        return peaks | {first: max(peaks[first], self.scoring)}
