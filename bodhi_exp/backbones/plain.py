"""A user's own module or function as a backbone."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from bodhi_exp.backbones.base import Backbone
from bodhi_exp.core.borrowing import VALUES, Loan, held_by, modules_of
from bodhi_exp.core.constraints import Checked, Count
from bodhi_exp.core.devices import choose_device
from bodhi_exp.core.errors import InputError
from bodhi_exp.core.geometry import render
from bodhi_exp.core.identity import OF_ANY_MODULE, compiled_code, describe, digest, is_compiled
from bodhi_exp.core.layers import Features, Layer
from bodhi_exp.core.rows import as_output, to_rows
from bodhi_exp.core.streams import seeded_globally, stream
from bodhi_exp.data.vqa.content import pixel_digest

# The extras that hold the tokens before the grid, and the shape of the module's own output for one image.
LEADING, SHAPE = "leading_tokens", "output_shape"


def as_features(output: Tensor, owner: str) -> Features:
    """Return one image's (C, h, w), (tokens, dim) or (dim,) as a single layer."""
    rows, grid = to_rows(output.detach().cpu())
    if not rows.double().isfinite().all():
        raise InputError(f"{owner} gives NaN or infinity: check its weights and its input.")
    leading = len(rows) - grid[0] * grid[1]
    extras = {LEADING: rows[:leading].clone(), SHAPE: torch.tensor(output.shape)}
    return Features([Layer("output", grid, rows[leading:].clone())], extras)


def _contents(module: nn.Module) -> Iterator[object]:
    """Yield a module's weights, and whatever else it holds."""
    for part in module.modules():
        yield from (*part.parameters(recurse=False), *part.buffers(recurse=False))
        if is_compiled(part):
            yield from compiled_code(part)
        else:
            yield from held_by([value for name, value in vars(part).items() if name not in OF_ANY_MODULE])


@dataclass(frozen=True, eq=False)
class PlainBackbone(Checked):
    """A user's module or function as a backbone of one layer. It runs in evaluation mode, and is left as it was.

    It takes a batch (B, 3, size, size) in [0, 1], and gives (B, C, h, w), (B, tokens, dim) or (B, dim).
    """

    module: Callable[[Tensor], Any] = field(compare=False)  # `fingerprint` describes it once, before any use
    size: Count = 224
    device: str = field(default="auto", compare=False)

    def conditions(self) -> list[tuple[object, str]]:
        problem = f"The encoder is a {type(self.module).__name__}: give a module or a function."
        return [(callable(self.module), problem)]

    @cached_property
    def _placed(self) -> tuple[Callable[[Tensor], Any], torch.device, torch.dtype]:
        """The encoder, and its input's device and type. A module that lies on another device is copied."""
        module, device = self.module, choose_device(self.device)
        if not isinstance(module, nn.Module):
            return module, device, torch.float32
        tensors, here = [*module.parameters(), *module.buffers()], torch.empty(0, device=device).device
        if any(tensor.device != here for tensor in tensors):
            module = copy.deepcopy(module).to(device)
        floats = (weight.dtype for weight in module.parameters() if weight.is_floating_point())
        return module, device, next(floats, torch.float32)

    @torch.no_grad()
    def _output(self, image: Image.Image, draw: str) -> Tensor:
        encoder, device, dtype = self._placed
        pixels = (render(image, (self.size, self.size))[None] / 255).contiguous().to(device, dtype)
        with seeded_globally(stream(0, "encoder", draw)):
            output = as_output(encoder(pixels), "The encoder", all_is_sent=False)
        return output[0] if len(output) == 1 else output

    def _probe(self, draw: str = "probe") -> Tensor:
        pixels = stream(0, "probe").integers(256, size=(self.size, self.size, 3), dtype=np.uint8)
        return self._output(Image.fromarray(pixels), draw)

    @cached_property
    def _modules(self) -> list[nn.Module]:
        """The modules that the encoder holds or calls. One whose training mode cannot be left is refused."""
        with Loan(modules_of(self._placed[0])) as loan:
            self._probe()
            has_graph = any(is_compiled(part) for module in loan.modules for part in module.modules())
            is_random = has_graph and not self._probe().equal(self._probe("again"))
        learns = "running_mean" in loan.changed
        advice = "call .eval() on the model before you trace or export it"
        if learns or is_random:
            raise InputError(f"The encoder's batch norms or dropout are fixed in training mode: {advice}.")
        return loan.modules

    @cached_property
    def _identity(self) -> str:
        with Loan(self._modules):
            output = self._probe()
        held = [value for value in held_by(self.module) if not isinstance(value, nn.Module)]
        for module in self._modules:
            held += [module, *_contents(module)]
        visible = [value for value in held if isinstance(value, VALUES)]
        has_weights = any(isinstance(value, Tensor | np.ndarray) for value in visible)
        # The output's last bits differ between CPUs, so they count only where nothing else shows the weights.
        is_known = has_weights and len(visible) == len(held)
        return digest(describe([self.module, *visible, tuple(output.shape) if is_known else output]))

    def fingerprint(self) -> str:
        """Return a digest of the weights and the code, or of an output if the weights are hidden, as in ONNX."""
        return self._identity

    def tokens(self, pixels: Tensor) -> Tensor:
        """Return a batch's tokens, with their gradients if the encoder gives any: see `Forward`."""
        encoder, device, dtype = self._placed
        with Loan(self._modules), seeded_globally(stream(0, "encoder", "tokens")):
            output = as_output(encoder(pixels.to(device, dtype)), "The encoder", all_is_sent=False)
        return torch.stack([to_rows(one)[0] for one in (output if len(output) == len(pixels) else [output])])

    def model_names(self) -> list[str]:
        """Return the classes of the modules that it runs, and any names of the pretrained models among them."""
        parts = [part for module in self._modules for part in module.modules()]
        sources = (getattr(part, "pretrained_cfg", {}).get("architecture", "") for part in parts)
        return [*(f"{type(part).__module__}.{type(part).__name__}" for part in parts), *sources]

    def encode(self, images: Sequence[Image.Image]) -> list[Features]:
        """Return each image's features. Each goes in alone, under its own seed, so none affects another."""
        found = []
        for image in images:
            with Loan(self._modules):
                found.append(as_features(self._output(image, pixel_digest(image)), "The encoder"))
        return found


def as_backbone(component: Any, device: torch.device) -> Backbone:
    """Return a backbone as it is, and a plain module or function as one."""
    return component if isinstance(component, Backbone) else PlainBackbone(component, device=str(device))
