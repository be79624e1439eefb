"""One party's share of a model, and the one training step."""

import copy
import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from bodhi_exp.core.errors import require
from bodhi_exp.core.streams import seed_torch
from bodhi_exp.training.adapters import Weights, assign, attach, initialise
from bodhi_exp.training.schedule import Schedule
from bodhi_exp.vlm.base import Vlm
from bodhi_exp.vlm.loading import load_weights
from bodhi_exp.vlm.sequences import Batch

_HALF_PRECISION_SCALE = 256.0  # without it, float16 gradients round to zero


def with_only(vlm: Vlm, layers: Collection[int], device: torch.device, *, front: bool, head: bool) -> Vlm:
    """Return a copy of a model that never reads the weights of the other party.

    Args:
        front: Keep the vision encoder, its projector and the word embeddings.
        head: Keep the final norm and the output layer.
    """
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    stock: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(vlm.config)]
    tied = any(getattr(c, "tie_word_embeddings", False) for c in (vlm.config, vlm.config.text_config))

    def build(model: Any, config: Any) -> None:
        stock.__init__(model, config)
        decoder = model.get_decoder()
        for index in set(range(len(decoder.layers))) - set(layers):
            decoder.layers[index] = nn.Identity()  # which leaves the others their names
        if not front:
            for name, child in list(model.model.named_children()):
                setattr(model.model, name, child if child is decoder else nn.Identity())
        if not head:
            decoder.norm = nn.Identity()
        if not tied:
            decoder.embed_tokens = decoder.embed_tokens if front else nn.Identity()
            model.lm_head = model.lm_head if head else nn.Identity()
        model._keys_to_ignore_on_load_unexpected = {".*"}

    # transformers looks up a class by its name and module, to rename the weights of older files.
    trimmed = type(stock.__name__, (stock,), {"__init__": build, "__module__": stock.__module__})
    own = replace(vlm).to(device)
    own.model = load_weights(trimmed, vlm.name, vlm.dtype, config=own.config).to(device)
    return own


def through(vlm: Vlm, layers: range, batch: Batch) -> Batch:
    """Return a batch after some of the decoder's layers, without the final norm."""
    if not layers:
        return batch
    stretch = copy.copy(vlm.decoder)
    stretch._modules = stretch._modules | {
        "layers": vlm.decoder.layers[layers.start : layers.stop],
        "norm": nn.Identity(),
    }
    return replace(batch, embeddings=stretch(**batch.inputs()).last_hidden_state)


class Learner:
    """A party's layers, their adapters, and an optimiser whose state never leaves it.

    Args:
        config: peft's.
        frozen_a: Train only B.
    """

    def __init__(
        self, vlm: Vlm, config: Any, schedule: Schedule, seed: int, *, frozen_a: bool = False
    ) -> None:
        self.vlm, self._schedule, self._seed = vlm, schedule, seed
        self.adapters = attach(vlm.model, config)[1]
        initialise(self.adapters, seed)
        for name, parameter in self.adapters.items():
            parameter.requires_grad_(not (frozen_a and ".lora_A." in name))
        for name, module in vlm.model.named_modules():
            if name.endswith("lora_dropout"):
                module.train()
        self.trained = {name: p for name, p in self.adapters.items() if p.requires_grad}
        self._optimiser = torch.optim.AdamW(
            self.trained.values(), weight_decay=schedule.weight_decay, fused=True
        )
        self._scale = _HALF_PRECISION_SCALE if vlm.dtype == "float16" else 1.0

    def recompute(self) -> None:
        """Keep only each layer's input for the backward pass. The gradients stay the same."""
        for layer in self.vlm.decoder.layers:
            layer.gradient_checkpointing = layer.training = True
            layer._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False)

    def forward(self, layers: range, batch: Batch, occasion: str) -> Batch:
        """`occasion` names the micro-batch, and so decides its dropout."""
        seed_torch(self._seed, "dropout", occasion, layers.start)
        return through(self.vlm, layers, batch)

    def backward(self, batch: Batch) -> Tensor:
        """Take the last layer's output, add the loss's gradient to the step's, and return the loss."""
        loss = self.vlm.answer_loss(self.vlm.decoder.norm(batch.embeddings), batch.labels).mean()
        (loss * (self._scale / self._schedule.accumulation)).backward()
        return loss.detach()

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

    def weights(self) -> Weights:
        return {name: parameter.detach().cpu().clone() for name, parameter in self.adapters.items()}

    def state(self) -> Weights:
        moments = {
            f"{slot}/{name}": values.cpu()
            for name, parameter in self.trained.items()
            for slot, values in self._optimiser.state[parameter].items()
        }
        return self.weights() | moments

    def restore(self, state: Weights) -> None:
        assign(self.adapters, {name: state[name] for name in self.adapters})
        for name, parameter in self.trained.items():
            slots = ("step", "exp_avg", "exp_avg_sq")
            self._optimiser.state[parameter] = {
                s: state[f"{s}/{name}"].to(parameter.device, copy=True) for s in slots
            }
