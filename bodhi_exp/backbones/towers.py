"""Vision transformers from `transformers`: the patch embedding, then every block."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

from bodhi_exp.backbones.base import IMAGENET_MEAN, IMAGENET_STD, LoadedModel, Pretrained, places_of
from bodhi_exp.backbones.cut import input_of
from bodhi_exp.backbones.gelu import speed_up_gelu
from bodhi_exp.core.constraints import Count
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.files import read_json
from bodhi_exp.core.hub import loading, locate, settings_folder, weight_files, weights_digest
from bodhi_exp.core.layers import Features
from bodhi_exp.core.parallel import map_on_cores
from bodhi_exp.core.progress import batches

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
HALVES = (0.5, 0.5, 0.5)


def _layer_names(blocks: int) -> list[str]:
    return ["embedding", *(f"block{index}" for index in range(1, blocks + 1))]


def read_config(folder: Path, name: str, kinds: tuple[str, ...]) -> Any:
    """Return the transformers config in a folder, or raise if the model's type is not one of `kinds`."""
    kind = read_json(folder / "config.json").get("model_type")
    require((kind in kinds, f"{name} is a {kind} model, not {kinds[0]}: change backbone or backbone.name."))
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoConfig.from_pretrained(folder)


def load_strictly(model_class: Any, source: Path | None, **options: Any) -> Any:
    """Load a model, refusing the random weights that `transformers` puts in place of missing ones."""
    model, report = model_class.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"its files lack {len(missing)} tensors, such as {missing[0]}")
    return model


def load_part(model_class: Any, config: Any, folder: Path, part: str) -> Any:
    """Build one tower of a larger model from the tensors below `part`. The rest is mapped, never read."""
    state = {}
    for file in weight_files(folder, part):
        safe = file.suffix == ".safetensors"
        tensors = load_file(file) if safe else torch.load(file, "cpu", weights_only=True, mmap=True)
        for key, tensor in tensors.items():
            if f"{part}." in key:
                state[key.partition(f"{part}.")[2].removeprefix("vision_model.")] = tensor
    return load_strictly(model_class, None, config=config, state_dict=state)


def normalisation(folder: Path, default: tuple[Any, Any]) -> tuple[Any, Any]:
    """Return the pixel mean and deviation that the model's own preprocessor declares."""
    for file in (folder / "preprocessor_config.json", folder / "processor_config.json"):
        settings = read_json(file) if file.is_file() else {}
        settings = settings.get("image_processor", settings)
        if not settings.get("do_normalize", True):
            return (0.0,), (1.0,)
        if "image_mean" in settings:
            return settings["image_mean"], settings["image_std"]
    return default


@dataclass(frozen=True, kw_only=True)
class Tower(Pretrained):
    """The vision tower inside a larger model."""

    kinds: ClassVar[tuple[str, ...]]
    part: ClassVar[str] = "vision_model"
    default_normalisation: ClassVar[tuple[Any, Any]] = CLIP_MEAN, CLIP_STD

    def fingerprint(self) -> str:
        return weights_digest(self.name, self.part)

    @cached_property
    def layer_places(self) -> dict[str, int]:
        with loading(self.name):
            config = read_config(settings_folder(self.name), self.name, self.kinds)
        return places_of(_layer_names(getattr(config, "vision_config", config).num_hidden_layers))

    def tower_class(self, config: Any) -> Any:
        """Return the transformers class that builds a tower of this config."""
        from transformers import MODEL_MAPPING

        return MODEL_MAPPING[type(config)]

    def load(self) -> LoadedModel:
        folder = locate(self.name, self.part)
        config = read_config(folder, self.name, self.kinds).vision_config
        side = config.image_size // config.patch_size * config.patch_size  # so that patches tile the image
        tower = load_part(self.tower_class(config), config, folder, self.part)
        if hasattr(tower, "use_head"):
            tower.use_head = False  # the pooled vector is not a layer
        speed_up_gelu(tower)
        return LoadedModel(tower, (side, side), *normalisation(folder, self.default_normalisation))

    def leading_tokens(self) -> int:
        """Return how many class and register tokens come before the patches."""
        embeddings = self.network.module.embeddings
        has_class_token = hasattr(embeddings, "class_embedding") or hasattr(embeddings, "cls_token")
        return has_class_token + int(getattr(self.network.module.config, "num_register_tokens", 0))

    def encode(self, images: Sequence[Image.Image]) -> list[Features]:
        """Return each image's layers. On a CPU, each core takes its own images if they divide evenly."""
        share, left_over = divmod(len(images), torch.get_num_threads())
        if left_over or self.network.module.device.type != "cpu":
            return super().encode(images)
        return [one for part in map_on_cores(super().encode, list(batches(images, share))) for one in part]

    def module_at(self, place: int) -> nn.Module | None:
        encoder = getattr(self.network.module, "encoder", None)
        blocks = getattr(encoder, "layers", getattr(encoder, "layer", ()))
        return blocks[place - 1] if 0 < place <= len(blocks) else None

    def _patches(self, states: Tensor) -> Tensor:
        grid = [side // self.network.module.config.patch_size for side in self.network.size]
        patches: Tensor = states[:, self.leading_tokens() :].unflatten(1, grid)
        return patches

    def forward_to(self, pixels: Tensor, place: int) -> Tensor:
        following = self.module_at(place + 1)
        if following is None:
            return super().forward_to(pixels, place)
        return self._patches(input_of(following, lambda: self.network.module(pixel_values=pixels)))

    def forward(self, pixels: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        states = self.network.module(pixel_values=pixels, output_hidden_states=True).hidden_states
        return dict(zip(_layer_names(len(states) - 1), map(self._patches, states), strict=True)), {}


@dataclass(frozen=True, kw_only=True)
class Llava(Tower):
    """LLaVA's vision tower, loaded without its language model."""

    name: str = "llava-hf/llava-1.5-7b-hf"
    batch_size: Count = field(default=4, compare=False)
    kinds = ("llava", "llava_next")
    part = "vision_tower"


@dataclass(frozen=True, kw_only=True)
class Blip(Tower):
    """BLIP's vision tower, loaded without its text models."""

    name: str = "Salesforce/blip-vqa-base"
    batch_size: Count = field(default=4, compare=False)
    kinds = ("blip",)

    def tower_class(self, config: Any) -> Any:
        from transformers import BlipVisionModel

        return BlipVisionModel


@dataclass(frozen=True, kw_only=True)
class SmolVlm(Tower):
    """SmolVLM's vision tower, loaded without its language model."""

    name: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    batch_size: Count = field(default=2, compare=False)
    kinds = ("idefics3", "smolvlm")
    default_normalisation = HALVES, HALVES


@dataclass(frozen=True, kw_only=True)
class Dinov2(Tower):
    """DINOv2, with or without registers, on images of `size` pixels a side."""

    name: str = "facebook/dinov2-small"
    size: Count = 224
    kinds = ("dinov2", "dinov2_with_registers")
    part = ""

    def load(self) -> LoadedModel:
        folder = locate(self.name)
        config = read_config(folder, self.name, self.kinds)
        fits = self.size % config.patch_size == 0
        if not fits:
            raise InputError(
                f"backbone.size={self.size} must be a multiple of the patch size, {config.patch_size}."
            )
        model = load_strictly(self.tower_class(config), folder)
        return LoadedModel(
            model, (self.size, self.size), *normalisation(folder, (IMAGENET_MEAN, IMAGENET_STD))
        )
