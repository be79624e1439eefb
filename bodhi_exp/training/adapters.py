"""The settings of low-rank adapters (LoRA), their initial weights, and their federated average."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from bodhi_exp.core.constraints import Checked, Count, Positive, ShareBelowOne
from bodhi_exp.core.errors import require
from bodhi_exp.core.streams import stream
from bodhi_exp.core.tensorfile import Tensors
from bodhi_exp.vlm.adapters import DECODER_PROJECTIONS, Adapter, assign


@dataclass(frozen=True, kw_only=True)
class Lora(Checked):
    """Settings for LoRA, which adds an update B A to every attention and MLP projection of the decoder."""

    rank: Count = 32
    alpha: Positive = 64
    dropout: ShareBelowOne = 0.05

    def config(self, base: str) -> Any:
        """Return peft's config for the model named `base`."""
        from peft import LoraConfig

        settings: dict[str, Any] = {"r": self.rank, "lora_alpha": self.alpha, "lora_dropout": self.dropout}
        return LoraConfig(**settings, target_modules=DECODER_PROJECTIONS, base_model_name_or_path=base)

    def continuing(self, adapter: Adapter | None) -> "Lora":
        """Return the settings under which training can go on from an adapter, if there is one."""
        if adapter is None:
            return self
        config = adapter.config
        plain = not (config.use_rslora or config.use_dora or config.alpha_pattern or config.rank_pattern)
        problem = "This attack trains on from the adapter, so it must be plain LoRA, as task=finetune makes."
        require((plain, problem))
        return replace(self, rank=config.r, alpha=config.lora_alpha)


def new_weight(name: str, shape: Sequence[int], seed: int) -> Tensor:
    """Return a LoRA matrix's initial value: zero for B, and for A uniform as in peft.

    Each A has its own random stream, so that it is the same whichever party holds it.
    """
    if ".lora_A." not in name:
        return torch.zeros(*shape)
    bound = 1 / math.sqrt(shape[1])
    return torch.from_numpy(stream(seed, "lora", name).uniform(-bound, bound, shape)).float()


def initialise(parameters: Mapping[str, nn.Parameter], seed: int) -> None:
    """Set LoRA parameters to their initial values for a seed."""
    assign(parameters, {name: new_weight(name, p.shape, seed) for name, p in parameters.items()})


def average(updates: Sequence[Mapping[str, Tensor]], samples: Sequence[float]) -> Tensors:
    """Return the clients' mean weights, each client weighted by its number of samples (FedAvg)."""
    shares = [count / sum(samples) for count in samples]
    mean = {}
    for name in updates[0]:
        weighted = [share * update[name] for share, update in zip(shares, updates, strict=True)]
        mean[name] = torch.stack(weighted).sum(dim=0)
    return mean
