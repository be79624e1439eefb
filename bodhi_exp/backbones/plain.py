"""A user's own module or function as a backbone."""

import copy
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from bodhi_exp.backbones.base import Backbone
from bodhi_exp.backbones.cut import MOST_CHOICES, Cut, ModuleCut, RestOfModel
from bodhi_exp.backbones.naming import name_of_model
from bodhi_exp.backbones.onnx_file import Onnx
from bodhi_exp.core.borrowing import VALUES, Loan, held_by, modules_of
from bodhi_exp.core.constraints import Checked, Size
from bodhi_exp.core.devices import choose_device
from bodhi_exp.core.errors import InputError, some
from bodhi_exp.core.geometry import USUAL_SIDE, Grid, as_grid, render
from bodhi_exp.core.identity import OF_ANY_MODULE, compiled_code, describe, digest, is_compiled
from bodhi_exp.core.layers import Features, Layer
from bodhi_exp.core.rows import SQUARE, as_output, in_place_of, to_rows
from bodhi_exp.core.streams import seeded_globally, stream
from bodhi_exp.data.vqa.content import pixel_digest

# The extras that hold the tokens before the grid, and the shape of the module's own output for one image.
LEADING, SHAPE = "leading_tokens", "output_shape"
_GREY = Image.new("RGB", (1, 1), "grey")
_CPU_BATCH, _GPU_BATCH = 4, 16  # larger batches outgrow a CPU's caches
_GPU_ROUNDING = 0.01  # relative; a GPU chooses its kernels by the batch's size


def as_features(output: Tensor, owner: str, frame: Grid = SQUARE) -> Features:
    """Return one image's (C, h, w), (tokens, dim) or (dim,) as a single layer."""
    rows, grid = to_rows(output.detach().cpu(), frame=frame)
    if not rows.sum(dtype=torch.float64).isfinite():  # a sum is the cheapest way to meet one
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

    It takes a batch (B, 3, height, width) in [0, 1], and gives (B, C, h, w), (B, tokens, dim) or (B, dim).

    Args:
        size: A side, or a height and a width. None is an ONNX file's own, or else 224.
        name: What reports call it.
    """

    module: Callable[[Tensor], Any] = field(compare=False)  # `fingerprint` describes it once, before any use
    size: Size | None = None
    device: str = field(default="auto", compare=False)
    name: str | None = field(default=None, compare=False)
    layer: str | None = field(default=None, init=False)  # see `cut_at`

    def conditions(self) -> list[tuple[object, str]]:
        problem = f"The encoder is a {type(self.module).__name__}: give a module or a function."
        return [(callable(self.module), problem)]

    @cached_property
    def frame(self) -> Grid:
        """The height and the width of its input."""
        if isinstance(self.module, Onnx):
            return self.module.frame(self.size)
        return as_grid(self.size or USUAL_SIDE)

    @cached_property  # Python 3.11 reads it in every check against a protocol
    def title(self) -> str:
        """The model, any layer and the input's size, for a report."""
        (height, width), layer = self.frame, f", cut at {self.layer}" if self.layer else ""
        size = height if height == width else f"{width} x {height}"
        return f"{self.name or name_of_model(self.module)}{layer}, at {size} pixels"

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

    @cached_property
    def _cut(self) -> Cut:
        assert self.layer is not None
        model = self._placed[0]
        return model.cut(self.layer) if isinstance(model, Onnx) else ModuleCut.at(model, self.layer)

    def _sent(self, pixels: Tensor) -> Tensor:
        run = self._placed[0] if self.layer is None else self._cut.front
        return as_output(run(pixels), "The encoder", all_is_sent=False)

    def _input(self, image: Image.Image) -> Tensor:
        _, device, dtype = self._placed
        return (render(image, self.frame)[None] / 255).contiguous().to(device, dtype)

    @torch.no_grad()
    def _output(self, image: Image.Image, draw: str) -> Tensor:
        with seeded_globally(stream(0, "encoder", draw)):
            output = self._sent(self._input(image))
        return output[0] if len(output) == 1 else output

    def _noise_picture(self) -> Image.Image:
        return Image.fromarray(stream(0, "probe").integers(256, size=(*self.frame, 3), dtype=np.uint8))

    def _probe(self, draw: str = "probe") -> Tensor:
        try:
            return self._output(self._noise_picture(), draw)
        except (RuntimeError, AssertionError) as error:  # as PyTorch and timm refuse a shape
            shape, cause = (1, 3, *self.frame), str(error).partition("\n")[0].rstrip(".")
            advice = (
                "It must take a batch of RGB pictures. If it needs another size, give size=(height, width)"
            )
            raise InputError(f"The encoder fails on an input of shape {shape}: {cause}. {advice}.") from error

    def _rest(self, pixels: Tensor, features: Tensor) -> Any:
        with Loan(self._modules), seeded_globally(stream(0, "encoder", "rest")):
            return self._cut.back(pixels, features)

    def cut_at(self, layer: str) -> "PlainBackbone":
        """Return the backbone that sends this layer's output. The rest of the model is then the server's.

        If the rest also reads earlier layers, the client would have to send those too, and that is refused.
        """
        cut = replace(self)
        object.__setattr__(cut, "layer", layer)
        pictures = [cut._input(cut._noise_picture()), cut._input(_GREY)]
        with Loan(cut._modules), seeded_globally(stream(0, "encoder", "rest")), torch.no_grad():
            is_bypassed = cut._cut.is_bypassed(pictures, cut._sent(pictures[0]).clone())
        if is_bypassed:
            raise InputError(
                f"The model cannot be cut at layer={layer}: a skip connection goes past it, so the client would "
                f"have to send more. Choose a whole block, from {some(cut._cut.choices(), MOST_CHOICES)}."
            )
        return cut

    @cached_property
    def server(self) -> RestOfModel | None:
        """The rest of the model, if it has been cut. Its first part runs on a grey picture."""
        if self.layer is None:
            return None
        blank = self._input(_GREY)
        with Loan(self._modules), seeded_globally(stream(0, "encoder", "rest")), torch.no_grad():
            output, has_linear_head = self._sent(blank).clone(), self._cut.has_linear_head(blank)
        return RestOfModel(
            lambda rows: self._rest(blank, in_place_of(output, rows, self.frame)), has_linear_head
        )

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
        if isinstance(self.module, Onnx):
            self._probe()
            return digest(describe(self.module))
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
        """Return a digest of the weights and the code, or of an output if the weights are hidden."""
        return self._identity

    def tokens(self, pixels: Tensor) -> Tensor:
        """Return a batch's tokens, with their gradients if the encoder gives any: see `Forward`."""
        _, device, dtype = self._placed
        with Loan(self._modules), seeded_globally(stream(0, "encoder", "tokens")):
            output = self._sent(pixels.to(device, dtype))
        images = output if len(output) == len(pixels) else [output]
        return torch.stack([to_rows(one, frame=self.frame)[0] for one in images])

    def model_names(self) -> list[str]:
        """Return the classes of the modules that it runs, and any names of the pretrained models among them."""
        parts = [part for module in self._modules for part in module.modules()]
        sources = (getattr(part, "pretrained_cfg", {}).get("architecture", "") for part in parts)
        return [*(f"{type(part).__module__}.{type(part).__name__}" for part in parts), *sources]

    def _alone(self, image: Image.Image, draw: str = "") -> Tensor:
        with Loan(self._modules):
            return self._output(image, draw or pixel_digest(image)).clone()

    @torch.no_grad()
    def _together(self, images: Sequence[Image.Image]) -> list[Tensor]:
        with Loan(self._modules), seeded_globally(stream(0, "encoder", "batch")):
            return list(self._sent(torch.cat(list(map(self._input, images)))))

    @torch.no_grad()
    def _draws(self, image: Image.Image) -> bool:
        """Tell whether it takes random numbers. They may change its output too seldom for a trial to see."""
        following = []
        for inputs in ([], [self._input(image)]):
            with Loan(self._modules), seeded_globally(stream(0, "encoder", "draws")):
                for pixels in inputs:
                    self._sent(pixels)
                following.append((float(torch.rand(())), np.random.random(), random.random()))
        return following[0] != following[1]

    @cached_property
    def batch_size(self) -> int:
        """How many pictures it takes at once: one, unless a trial shows that a batch changes no picture's output."""
        on_cpu = self._placed[1].type == "cpu"
        size, noise = _CPU_BATCH if on_cpu else _GPU_BATCH, np.asarray(self._noise_picture())
        # Each has a range of its own, to show up any statistic that is taken over the batch.
        images = [Image.fromarray(np.roll(noise, n, axis=0) // (n + 1) + 8 * n) for n in range(size)]
        try:
            alone, together = list(map(self._alone, images)), self._together(images)
            is_random = self._draws(images[0]) or not self._alone(images[0], "again").equal(alone[0])
            pairs = [(a.cpu().double(), b.cpu().double()) for a, b in zip(alone, together, strict=True)]
        except Exception:  # a user's function may take nothing but one picture
            return 1
        slack = 0 if on_cpu else _GPU_ROUNDING
        is_same = all(a.shape == b.shape and (a - b).norm() <= slack * a.norm() for a, b in pairs)
        return size if is_same and not is_random else 1

    def encode(self, images: Sequence[Image.Image]) -> list[Features]:
        """Return each image's features. Any but a full batch go in alone, each under its own seed."""
        outputs = self._together(images) if 1 < len(images) == self.batch_size else map(self._alone, images)
        return [as_features(output, "The encoder", self.frame) for output in outputs]


def as_backbone(component: Any, device: torch.device) -> Backbone:
    """Return a backbone as it is, and a plain module or function as one."""
    return component if isinstance(component, Backbone) else PlainBackbone(component, device=str(device))
