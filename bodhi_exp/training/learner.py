"""One party's share of a model, and the training step that all parties use."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from bodhi_exp.core.errors import require
from bodhi_exp.core.streams import seed_torch
from bodhi_exp.core.tensorfile import Tensors
from bodhi_exp.training.adapters import initialise
from bodhi_exp.training.optimiser import restore_state, saved_state
from bodhi_exp.training.schedule import Schedule
from bodhi_exp.vlm.adapters import Adapter, assign, attach
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.layers import run_layers
from bodhi_exp.vlm.sequences import Batch

_HALF_PRECISION_SCALE = 256.0  # without it, float16 gradients round to zero


class Learner:
    """A party's layers, their adapters, and an optimiser whose state never leaves it.

    Args:
        config: peft's `LoraConfig`.
        frozen_a: Of LoRA's two matrices, train only B.
        stages: The parameters of the pipeline's stages that this party trains.
    """

    def __init__(
        self,
        vlm: Vlm,
        config: Any,
        schedule: Schedule,
        seed: int,
        *,
        frozen_a: bool = False,
        stages: Mapping[str, nn.Parameter] | None = None,
    ) -> None:
        self.vlm, self._schedule, self._seed = vlm, schedule, seed
        self.adapters = attach(vlm.model, config)[1]
        initialise(self.adapters, seed)
        for name, parameter in self.adapters.items():
            parameter.requires_grad_(not (frozen_a and ".lora_A." in name))
        for name, module in vlm.model.named_modules():
            if name.endswith("lora_dropout"):
                module.train()
        self._own = {**self.adapters, **(stages or {})}
        self.trained = {name: p for name, p in self._own.items() if p.requires_grad}
        self._optimiser = torch.optim.AdamW(
            self.trained.values(), weight_decay=schedule.weight_decay, fused=True
        )
        self._scale = _HALF_PRECISION_SCALE if vlm.dtype == "float16" else 1.0

    def recompute(self) -> None:
        """Keep only each layer's input for the backward pass. The gradients stay the same."""
        for layer in self.vlm.decoder.layers:
            layer.gradient_checkpointing = layer.training = True
            layer._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False)

    def forward(self, layers: range, batch: Batch, noise_key: str) -> Batch:
        """Run a range of layers on a batch. `noise_key` names the micro-batch, and seeds its dropout."""
        seed_torch(self._seed, "dropout", noise_key, layers.start)
        return run_layers(self.vlm, layers, batch)

    def backward(self, batch: Batch) -> Tensor:
        """Take the last layer's output, add the loss's gradient to the step's, and return the loss."""
        loss = self.vlm.answer_loss(self.vlm.decoder.norm(batch.embeddings), batch.labels).mean()
        self.add_loss(loss)
        return loss.detach()

    def add_loss(self, loss: Tensor, *, keep_graph: bool = False) -> None:
        """Add the gradient of one micro-batch's loss to the step's."""
        if loss.requires_grad:
            (loss * (self._scale / self._schedule.accumulation)).backward(retain_graph=keep_graph)

    def step(self, rate: float, with_other_party: Callable[[Tensor], Tensor] = lambda own: own) -> None:
        """Clip and apply the gradient. `with_other_party` adds the other side's squared norm to ours."""
        gradients = [p.grad for p in self.trained.values() if p.grad is not None]
        own = nn.utils.get_total_norm(gradients).cpu().double() ** 2
        norm = math.sqrt(with_other_party(own)) / self._scale
        advice = "Lower schedule.learning_rate or the noise, or use vlm.dtype=bfloat16 or float32."
        require((math.isfinite(norm), f"Training has diverged: the gradient is not finite. {advice}"))
        factor = min(1.0, self._schedule.clip / (norm + 1e-6)) / self._scale
        for gradient in gradients:
            gradient.mul_(factor)
        self._optimiser.param_groups[0]["lr"] = rate
        self._optimiser.step()
        self._optimiser.zero_grad()

    def weights(self) -> Tensors:
        """Return CPU copies of this party's adapter and stage weights, frozen ones included."""
        return {name: parameter.detach().cpu().clone() for name, parameter in self._own.items()}

    def state(self) -> Tensors:
        """Return the weights and the optimiser's moments, for a checkpoint."""
        return saved_state(self._own, self._optimiser)

    def restore(self, state: Tensors) -> None:
        """Load the weights and the optimiser's moments that `state` returned."""
        restore_state(self._own, self._optimiser, state)

    def start_from(self, adapter: Adapter) -> None:
        """Take this party's share of an adapter and of its stages."""
        weights = adapter.weights | adapter.stages
        assign(self._own, {name: weights[name] for name in self._own})
