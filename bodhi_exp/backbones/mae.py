"""ViP and DP-Cap: vision transformers, from checkpoints in the layout of a masked autoencoder (MAE).

Their epsilon protects the data that they were trained on, and not the image that is encoded.
"""

import argparse
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from bodhi_exp.backbones.base import LoadedModel, Pretrained
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.identity import file_digest

_SIDE, _PATCH = 224, 16
_IMAGE_TYPE = "encoder_image_type_embedding"
_NOT_THE_IMAGE_ENCODERS = ("decoder", "mask_token", "text_", "encoder_text_type_embedding")
_AGAIN = "is damaged, or is not a PyTorch checkpoint: download it again."


def _unpickled(file: Path) -> Any:
    if is_zip := zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:  # PyTorch itself checks no checksum
            require((archive.testzip() is None, f"{file} {_AGAIN}"))
    with torch.serialization.safe_globals([argparse.Namespace]):
        try:
            return torch.load(file, "cpu", weights_only=True, mmap=is_zip)
        except pickle.UnpicklingError:
            others = ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file)))
            problem = f"{file} holds objects that are not loaded, as that could run code: {others}."
            advice = 'If you trust the file, open it yourself and save only {"model": checkpoint["model"]}.'
            require((not others, f"{problem} {advice}"))
            raise


def read_checkpoint(file: Path) -> dict[str, Tensor]:
    """Return the tensors under a checkpoint's key `model`, by PyTorch's restricted loader."""
    try:
        content = _unpickled(file)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{file} {_AGAIN}") from error
    state = content.get("model") if isinstance(content, dict) else None
    if not isinstance(state, dict) or not all(isinstance(tensor, Tensor) for tensor in state.values()):
        raise InputError(f'{file} has no tensors under the key "model": give the authors\' checkpoint.')
    return {str(key): tensor for key, tensor in state.items()}


@dataclass(frozen=True, kw_only=True)
class MaeEncoder(Pretrained):
    """A vision transformer read from the checkpoint file `name`, whose width tells its published size."""

    option: ClassVar[str]
    captions: ClassVar[bool]  # DP-Cap's layout: no bias in qkv, and one more embedding on every token
    sizes: ClassVar[Mapping[int, tuple[int, int]]]  # blocks and heads by width; no tensor shows the heads

    @cached_property
    def _file(self) -> Path:
        path = Path(self.name).expanduser()
        require((path.is_file(), f"backbone.name={self.name} is not a file: give the checkpoint's .pth."))
        return path

    def fingerprint(self) -> str:
        return file_digest(self._file)

    def _architecture(self, state: Mapping[str, Tensor]) -> Any:
        from timm.models.vision_transformer import VisionTransformer

        problem = f"{self.name} has no cls_token: give a checkpoint of the authors' vision transformer."
        require(("cls_token" in state, problem))
        found = "dp_cap" if _IMAGE_TYPE in state else "vip"
        is_other = found != self.option and ("blocks.0.attn.qkv.bias" in state) == (found == "vip")
        width, widths = state["cls_token"].numel(), ", ".join(map(str, self.sizes))
        require(
            (not is_other, f"{self.name} is laid out for {found}, not {self.option}: use backbone={found}."),
            (width in self.sizes, f"{self.name} has width {width}, and {self.option} comes in {widths}."),
        )
        depth, heads = self.sizes[width]
        with torch.device("meta"):  # timm's LayerNorm has the authors' epsilon, 1e-6
            return VisionTransformer(
                _SIDE, _PATCH, num_classes=0, embed_dim=width, depth=depth, num_heads=heads,
                qkv_bias=not self.captions, weight_init="skip",
            )  # fmt: skip

    def _check(self, state: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]) -> None:
        faults = {
            "missing": shapes.keys() - state.keys(),
            "surplus": state.keys() - shapes.keys(),
            "misshapen": {key for key in state.keys() & shapes.keys() if state[key].shape != shapes[key]},
        }
        found = "; ".join(
            f"{len(keys)} {fault}, such as {min(keys)}" for fault, keys in faults.items() if keys
        )
        advice = f"Give the authors' pretrained checkpoint, for {_SIDE} pixels and patches of {_PATCH}."
        if found:
            raise InputError(
                f"The tensors of {self.name} do not fit backbone={self.option}: {found}. {advice}"
            )

    def load(self) -> LoadedModel:
        tensors = read_checkpoint(self._file).items()
        # Copies, so that the model does not stay mapped to the file.
        state = {
            key: tensor.to(torch.float32, copy=True)
            for key, tensor in tensors
            if not key.startswith(_NOT_THE_IMAGE_ENCODERS)
        }
        model = self._architecture(state)
        shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        self._check(state, shapes | ({_IMAGE_TYPE: shapes["cls_token"]} if self.captions else {}))
        if self.captions:
            state["pos_embed"] += state.pop(_IMAGE_TYPE)
        model.load_state_dict(state, assign=True)
        return LoadedModel(model, (_SIDE, _SIDE))

    def forward(self, pixels: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        maps = self.network.module.forward_intermediates(pixels, output_fmt="NCHW", intermediates_only=True)
        return {f"block{index}": values.permute(0, 2, 3, 1) for index, values in enumerate(maps, start=1)}, {}


@dataclass(frozen=True, kw_only=True)
class Vip(MaeEncoder):
    """ViP (Yu et al., arXiv 2306.08842), the encoder of a masked autoencoder."""

    option, captions = "vip", False
    sizes: ClassVar = {192: (12, 12), 384: (12, 12), 576: (12, 12), 768: (12, 12), 1024: (24, 16)}


@dataclass(frozen=True, kw_only=True)
class DpCap(MaeEncoder):
    """DP-Cap (Sander et al., arXiv 2403.02506), the image encoder of a captioner."""

    option, captions = "dp_cap", True
    sizes: ClassVar = {192: (12, 6), 384: (12, 6), 576: (12, 12), 768: (12, 12), 1024: (24, 16)}
