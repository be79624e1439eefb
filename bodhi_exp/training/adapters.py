"""LoRA adapters on the decoder, through peft, and their standard folder."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from bodhi_exp.core.errors import InputError, at_least, positive, require
from bodhi_exp.core.files import atomic, existing_folder, read_json
from bodhi_exp.core.identity import digest
from bodhi_exp.core.streams import stream
from bodhi_exp.vlm.base import Vlm

WEIGHTS = "adapter_model.safetensors"
_DECODER = r"model\.(text_model|language_model)\.layers\.\d+\.(self_attn|mlp)\.\w+_proj"

Weights = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Lora:
    """Adapts every attention and MLP projection of the decoder."""

    rank: int = 32
    alpha: float = 64
    dropout: float = 0.05

    def __post_init__(self) -> None:
        require(
            at_least("lora.rank", self.rank, 1),
            positive("lora.alpha", self.alpha),
            (
                0 <= self.dropout < 1,
                f"lora.dropout={self.dropout} is a probability: give 0 or more, below 1.",
            ),
        )

    def config(self, base: str) -> Any:
        from peft import LoraConfig

        settings: dict[str, Any] = {"r": self.rank, "lora_alpha": self.alpha, "lora_dropout": self.dropout}
        return LoraConfig(**settings, target_modules=_DECODER, base_model_name_or_path=base)


def attach(model: Any, config: Any) -> tuple[Any, dict[str, nn.Parameter]]:
    """Adapt a model in place. Return peft's wrapper, and the float32 adapters under their names in a file."""
    from peft import get_peft_model

    config = deepcopy(config)
    config.base_model_name_or_path, config.task_type, config.inference_mode = None, None, False
    wrapper = get_peft_model(model, config).eval()
    return wrapper, {n.replace(".default", ""): p for n, p in wrapper.named_parameters() if p.requires_grad}


@torch.no_grad()
def initialise(parameters: Mapping[str, nn.Parameter], seed: int) -> None:
    """Draw each A as peft does, but from its own stream, so that it is the same whoever holds it."""
    for name, parameter in parameters.items():
        if ".lora_A." in name:
            bound = 1 / math.sqrt(parameter.shape[1])
            parameter.copy_(
                torch.from_numpy(stream(seed, "lora", name).uniform(-bound, bound, parameter.shape))
            )


@torch.no_grad()
def assign(parameters: Mapping[str, nn.Parameter], weights: Mapping[str, Tensor]) -> None:
    for name, values in weights.items():
        parameters[name].copy_(values)


def average(updates: Sequence[Mapping[str, Tensor]], samples: Sequence[float]) -> Weights:
    """FedAvg: the mean, weighted by each client's number of samples."""
    shares = [count / sum(samples) for count in samples]
    return {
        name: torch.stack([share * update[name] for share, update in zip(shares, updates, strict=True)]).sum(
            dim=0
        )
        for name in updates[0]
    }


@dataclass(frozen=True, eq=False)
class Adapter:
    """A whole adapter: peft's config, and the weights of every layer."""

    config: Any
    weights: Weights
    folder: Path | None = None

    @cached_property
    def _fingerprint(self) -> str:
        scaling = [self.config.r, self.config.lora_alpha, self.config.use_rslora, self.config.alpha_pattern]
        return digest(scaling, xxhash.xxh3_128_hexdigest(save(self.weights)))

    def fingerprint(self) -> str:
        return self._fingerprint

    def lora(self, others: Lora) -> Lora:
        """Return the settings under which training can go on from this adapter."""
        config = self.config
        plain = not (config.use_rslora or config.use_dora or config.alpha_pattern or config.rank_pattern)
        require(
            (
                plain,
                "This attack trains on from the adapter, so it must be plain LoRA, as task=finetune makes.",
            )
        )
        return replace(others, rank=config.r, alpha=config.lora_alpha)

    def save(self, folder: Path) -> None:
        with atomic(folder / WEIGHTS) as temporary:
            temporary.write_bytes(save(self.weights, {"format": "pt"}))
        self.config.save_pretrained(folder)

    @classmethod
    def load(cls, path: str | Path) -> "Adapter":
        """Read a peft folder, or that of the run which made one."""
        from peft import LoraConfig

        folder = existing_folder(path, "adapter")
        folder = folder / "adapter" if (folder / "adapter").is_dir() else folder
        own = sorted(child.name for child in folder.glob("client-*"))
        advice = (
            f"choose a client's, such as adapter={folder / own[0]}" if own else "give one from task=finetune"
        )
        whole = (folder / "adapter_config.json").is_file() and (folder / WEIGHTS).is_file()
        require((whole, f"adapter={path} lacks adapter_config.json or {WEIGHTS}: {advice}."))
        settings = read_json(folder / "adapter_config.json")
        require(
            (
                isinstance(settings, dict) and settings.get("peft_type") == "LORA",
                f"adapter={path} is not LoRA.",
            )
        )
        try:
            weights = load_file(folder / WEIGHTS)
            config = LoraConfig.from_peft_type(**settings)
        except (SafetensorError, OSError, TypeError, ValueError) as error:
            raise InputError(
                f"The adapter in {folder} is damaged ({error}): copy or train it again."
            ) from None
        require(
            at_least("The adapter's r", config.r, 1), positive("The adapter's lora_alpha", config.lora_alpha)
        )
        # Visual tokens are cached by the stored weights, so they must not depend on an adapter.
        outside = [name for name in weights if not re.search(_DECODER, name)]
        require(
            (not outside, f"adapter={path} changes {outside[:1]}: only the decoder's layers may be adapted.")
        )
        return cls(config, weights, folder)

    def fill(self, parameters: Mapping[str, nn.Parameter], *, whole: bool) -> None:
        """Copy the weights into attached adapters: all of them, or those of one party's layers."""
        fits = all(
            name in self.weights and self.weights[name].shape == p.shape for name, p in parameters.items()
        )
        fits &= not whole or len(parameters) == len(self.weights)
        made_for = self.config.base_model_name_or_path
        require((fits, f"The adapter does not fit this model: it was made for vlm.name={made_for}."))
        assign(parameters, {name: self.weights[name] for name in parameters})


@contextmanager
def adapted(vlm: Vlm, adapter: Adapter | None) -> Iterator[None]:
    """Give a model an adapter for a while. Later runs of a sweep use the same model."""
    if adapter is None:
        yield
        return
    try:
        wrapper, parameters = attach(vlm.model, adapter.config)
    except ValueError:  # peft found none of the layers
        raise InputError(f"The adapter does not fit {vlm.name}: give the vlm that it was made for.") from None
    try:
        adapter.fill(parameters, whole=True)
        wrapper.requires_grad_(False)
        yield
    finally:
        wrapper.unload()
