"""A fine-tuned model's low-rank adapter (LoRA) on the decoder: reading, writing and applying it with peft."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bodhi_exp.core.constraints import Count, Positive, converted
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import existing_folder, read_json, write_bytes
from bodhi_exp.core.identity import digest
from bodhi_exp.core.tensorfile import Tensors, read_tensors, tensor_digest, to_bytes, write_tensors
from bodhi_exp.vlm.base import Vlm

WEIGHTS, STAGES = "adapter_model.safetensors", "stages.safetensors"
DECODER_PROJECTIONS = r"model\.(text_model|language_model)\.layers\.\d+\.(self_attn|mlp)\.\w+_proj"
_MADE_WITH = "bodhi-exp vlm"  # in the header of the weights
_WRAPPER = "base_model.model."  # what peft puts before a module's name
# Modules as transformers named them before 4.52, and as it does now.
_LLAVA_NAMES = {
    r"language_model\.model\.": "model.language_model.",
    r"language_model\.lm_head": "lm_head",
    r"(?=vision_tower\.|multi_modal_projector\.)": "model.",
}
_QWEN_NAMES = {r"model\.(?=layers\.)": "model.language_model.", r"(?=visual\.)": "model."}
# peft's initialisations that change the frozen weights.
_REWRITES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def attach(model: Any, config: Any) -> tuple[Any, dict[str, nn.Parameter]]:
    """Add LoRA layers to a model in place; return peft's wrapper and their parameters by stored name."""
    from peft import get_peft_model

    config = deepcopy(config)
    config.base_model_name_or_path, config.task_type, config.inference_mode = None, None, False
    wrapper = get_peft_model(model, config).eval()
    return wrapper, {n.replace(".default", ""): p for n, p in wrapper.named_parameters() if p.requires_grad}


@torch.no_grad()
def assign(parameters: Mapping[str, nn.Parameter], weights: Mapping[str, Tensor]) -> None:
    """Copy each weight into the parameter of the same name."""
    for name, values in weights.items():
        parameters[name].copy_(values)


def _merging(folder: Path) -> str:
    """Advise the way on for an adapter that cannot be put on and taken off the decoder."""
    return (
        f"Merge it into its model: peft.PeftModel.from_pretrained(model, {str(folder)!r})"
        ".merge_and_unload().save_pretrained(DIR), and processor.save_pretrained(DIR). "
        "Then give vlm.name=DIR, and no adapter."
    )


def _renamed(name: str, renamings: Mapping[str, str]) -> str:
    for old, new in renamings.items():
        name = re.sub(rf"^(\^|{re.escape(_WRAPPER)})?{old}", rf"\g<1>{new}", name)
    return name


def _for_the_decoder(config: Any, weights: Tensors, folder: Path) -> Tensors:
    """Return the weights under today's names, and make the config name just the modules that they adapt."""
    # A bare language model's layers have Qwen-VL's old names too, so only its origin tells them apart.
    is_qwen = re.search(r"(?i)qwen.*vl", f"{config.base_model_name_or_path} {config.auto_mapping}")
    renamings = _QWEN_NAMES if is_qwen else _LLAVA_NAMES
    weights = {_renamed(name, renamings): values for name, values in weights.items()}
    own = {name: values for name, values in weights.items() if re.search(DECODER_PROJECTIONS, name)}
    # Visual tokens are cached by the stored weights, so they must not depend on an adapter. Where B is still
    # zero, as in a tower that was matched by name and then frozen, they do not.
    outside = [
        name
        for name, values in weights.items()
        if name not in own and ".lora_A." not in name and (".lora_B." not in name or values.any())
    ]
    problem = f"The adapter changes more than the decoder's projections, such as {''.join(outside[:1])}."
    if not own and any(name.startswith(f"{_WRAPPER}model.layers.") for name in outside):
        problem = "The adapter was made for a bare language model, or for the LLaVA authors' own format."
    require((not outside, f"{problem} {_merging(folder)}"), (own or outside, f"{folder} adapts nothing."))
    if str(config.init_lora_weights).startswith(_REWRITES_BASE):
        cause = f"With init_lora_weights={config.init_lora_weights}"
        raise InputError(f"{cause}, the adapter changes the model's own weights. {_merging(folder)}")
    if config.target_modules != DECODER_PROJECTIONS:
        modules = {name.removeprefix(_WRAPPER).partition(".lora_")[0] for name in own}
        config.target_modules = "|".join(map(re.escape, sorted(modules)))
        config.layers_to_transform = config.layers_pattern = config.exclude_modules = None
    for patterns in ("rank_pattern", "alpha_pattern"):
        given = getattr(config, patterns) or {}
        setattr(config, patterns, {_renamed(name, renamings): value for name, value in given.items()})
    return own


@dataclass(frozen=True, eq=False)
class Adapter:
    """A fine-tuning result: peft's config, the LoRA weights, and those of any trained defence stages.

    Args:
        made_with: The record of the model's `input_settings` in training, or None if it is not known.
    """

    config: Any
    weights: Tensors
    folder: Path | None = None
    stages: Tensors = field(default_factory=dict)
    made_with: Mapping[str, object] | None = None

    @cached_property
    def _fingerprint(self) -> str:
        scaling = [self.config.r, self.config.lora_alpha, self.config.use_rslora, self.config.alpha_pattern]
        return digest(scaling, tensor_digest(**self.weights, **self.stages))

    def fingerprint(self) -> str:
        """Return a digest of the weights and of their scaling, for cache keys."""
        return self._fingerprint

    def without_stages(self) -> "Adapter":
        """Return the LoRA part alone, for a client that runs no defence stages."""
        return replace(self, stages={}) if self.stages else self

    def save(self, folder: Path) -> None:
        """Write the adapter in peft's format, with any trained stages in a file beside it."""
        header = {"format": "pt", _MADE_WITH: json.dumps(self.made_with)}
        write_bytes(folder / WEIGHTS, to_bytes(self.weights, header))
        if self.stages:
            write_tensors(folder / STAGES, self.stages)
        self.config.save_pretrained(folder)

    @classmethod
    def load(cls, path: str | Path) -> "Adapter":
        """Read an adapter from a peft folder, or from the folder of the run that trained it."""
        from peft import LoraConfig

        folder = existing_folder(path, "adapter")
        folder = folder / "adapter" if (folder / "adapter").is_dir() else folder
        if not ((folder / "adapter_config.json").is_file() and (folder / WEIGHTS).is_file()):
            clients = sorted(folder.glob("client-*"))
            advice = (
                f"choose a client's, such as adapter={clients[0]}"
                if clients
                else "give one from task=finetune"
            )
            raise InputError(f"adapter={path} lacks adapter_config.json or {WEIGHTS}: {advice}.")
        settings = read_json(folder / "adapter_config.json")
        if not isinstance(settings, dict) or settings.get("peft_type") != "LORA":
            raise InputError(f"adapter={path} is not LoRA.")
        try:
            stored, header = read_tensors(folder / WEIGHTS, checked=False)
            weights = {name: values.clone() for name, values in stored.items()}
            # Ours from before there was a record are known by their modules.
            is_ours = settings.get("target_modules") == DECODER_PROJECTIONS
            made_with = json.loads(header.get(_MADE_WITH, "{}" if is_ours else "null"))
            stages = read_tensors(folder / STAGES)[0] if (folder / STAGES).is_file() else {}
            config = LoraConfig.from_peft_type(**settings)
        except (OSError, TypeError, ValueError) as error:
            raise InputError(
                f"The adapter in {folder} is damaged ({error}): copy or train it again."
            ) from None
        config.r = converted("The adapter's r", config.r, Count)
        converted("The adapter's lora_alpha", config.lora_alpha, Positive)  # as stored, for the fingerprint
        if (folder / "non_lora_trainables.bin").exists():
            raise InputError(
                f"adapter={path} is in the LLaVA authors' own format, with a projector of its own: merge it with "
                "their merge_lora_weights.py, convert that for llava-hf, and give it as vlm.name."
            )
        return cls(config, _for_the_decoder(config, weights, folder), folder, stages, made_with)

    def check(self, vlm: Vlm) -> None:
        """Raise if it is known to have been trained with another prompt or geometry than the model's."""
        if self.made_with is not None:
            vlm.check_input(self.made_with, "The adapter")

    def fill(self, parameters: Mapping[str, nn.Parameter], *, whole: bool) -> None:
        """Copy the weights into a model's LoRA parameters. If `whole`, every weight must find one."""
        if self.folder and self.config.target_modules != DECODER_PROJECTIONS:
            problem = "This attack trains on from the adapter, which must then cover every projection of the decoder."
            require((parameters.keys() <= self.weights.keys(), f"{problem} {_merging(self.folder)}"))
        fits = all(
            name in self.weights and self.weights[name].shape == p.shape for name, p in parameters.items()
        )
        if not fits or (whole and len(parameters) != len(self.weights)):
            made_for = self.config.base_model_name_or_path
            raise InputError(f"The adapter does not fit this model: it was made for vlm.name={made_for}.")
        assign(parameters, {name: self.weights[name] for name in parameters})


@contextmanager
def adapted(vlm: Vlm, adapter: Adapter | None) -> Iterator[None]:
    """Apply an adapter inside a `with` block, and restore the model afterwards for later runs."""
    if adapter is None:
        yield
        return
    adapter.check(vlm)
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
