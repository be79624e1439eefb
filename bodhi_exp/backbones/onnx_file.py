"""An ONNX file as an encoder."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from bodhi_exp.backbones.onnx_graph import Feed, Graph, GraphCut, cause_of
from bodhi_exp.core.constraints import Checked, Positive, Size
from bodhi_exp.core.errors import InputError, require, some
from bodhi_exp.core.extras import extra_module
from bodhi_exp.core.geometry import USUAL_SIDE, Grid, as_grid

_TYPES = {"float": torch.float32, "float16": torch.float16, "double": torch.float64, "uint8": torch.uint8}
_BRIGHTNESS = torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)


class _Input(NamedTuple):
    """What a graph takes. `sides` are its height and width, each None if it is free."""

    name: str
    dtype: torch.dtype
    batch: int
    channels: int
    has_channels_last: bool
    sides: tuple[int | None, ...]


@dataclass(frozen=True, eq=False)
class Onnx(Checked):
    """A model with one input, a batch of RGB or grey pictures whose channels come first or last.

    It gets floats from 0 to 1, or bytes if its input is uint8.

    Args:
        size: A side, or a height and a width, if the file leaves them free.
        mean, std: Of each channel, if the file expects its floats to be normalised with them.
    """

    path: str | Path = field(compare=False)  # it counts by what it holds, so that it may move
    size: Size | None = None
    mean: Sequence[float] | None = None
    std: Sequence[Positive] | None = None

    @property
    def name(self) -> str:
        """The file's name, without its folder."""
        return Path(self.path).name

    @cached_property
    def _model(self) -> Any:
        path = Path(self.path).expanduser()
        require((path.is_file(), f"{path} is not a file: give the path of an .onnx file."))
        onnx = extra_module("onnx", "onnx", path)
        try:
            return onnx.load(path, format="protobuf")  # with any weights that lie beside it
        except Exception as error:  # protobuf and onnx have errors of their own
            raise InputError(f"Cannot read {path} as an ONNX model: {cause_of(error)}.") from None

    def fingerprint(self) -> str:
        """Return a digest of the graph and its weights."""
        return xxhash.xxh3_128_hexdigest(self._model.SerializeToString(deterministic=True))

    @cached_property
    def _graph(self) -> Graph:
        return Graph(self._model, self.name)

    @cached_property
    def _input(self) -> _Input:
        inputs = self._graph.session.get_inputs()
        listed = some([f"{one.name} of shape {tuple(one.shape)}" for one in inputs]) or "nothing"
        advice = "export it with one input, of shape (batch, 3, height, width) or (batch, height, width, 3)"
        problem = f"{self.name} takes {listed}: {advice}."
        require((len(inputs) == 1 and len(inputs[0].shape) == 4, problem))
        name, kind = inputs[0].name, inputs[0].type.removeprefix("tensor(").removesuffix(")")
        batch, *shape = (
            length if isinstance(length, int) and length > 0 else None for length in inputs[0].shape
        )
        is_last = shape[0] not in (1, 3) and shape[2] in (1, 3)
        channels = shape.pop(2 if is_last else 0) or 3
        require(
            (channels in (1, 3), problem),
            (kind in _TYPES, f"{self.name} takes {kind}: export it to take one of {', '.join(_TYPES)}."),
        )
        for setting, values in {"mean": self.mean, "std": self.std}.items():
            if values is not None:
                require(
                    (
                        kind != "uint8",
                        f"{self.name} takes bytes, which are not normalised: leave {setting} out.",
                    ),
                    (len(values) in (1, channels), f"{setting} must have 1 or {channels} values."),
                )
        return _Input(name, _TYPES[kind], batch or 1, channels, is_last, tuple(shape))

    def frame(self, size: int | Sequence[int] | None = None) -> Grid:
        """Return the height and the width of its input. A `size` must agree with any that the file fixes."""
        size, fixed = size or self.size, self._input.sides
        frame = as_grid(size or [side or USUAL_SIDE for side in fixed])
        if any(side not in (None, wanted) for side, wanted in zip(fixed, frame, strict=True)):
            own = ", ".join(str(side or "any") for side in fixed)
            raise InputError(f"{self.name} takes pictures of size=({own}), and not {frame}: leave size out.")
        return frame

    @property
    def pixels(self) -> str:
        """What the graph is given, in words, since no file says what it expects."""
        if self._input.dtype == torch.uint8:
            return "pixels from 0 to 255"
        return "pixels from 0 to 1" if self.mean is None and self.std is None else "normalised pixels"

    def _feed(self, pixels: Tensor) -> Feed:
        """Return the input for one picture. A batch of a fixed size is filled with copies."""
        given, pixels = self._input, pixels.detach().cpu().float()
        if given.channels == 1:
            pixels = (pixels * _BRIGHTNESS).sum(dim=1, keepdim=True)
        if given.dtype == torch.uint8:
            pixels = (255 * pixels).round()
        mean, std = (
            torch.tensor(values).view(-1, 1, 1) for values in (self.mean or [0.0], self.std or [1.0])
        )
        pixels = ((pixels - mean) / std).expand(given.batch, -1, -1, -1)
        pixels = pixels.permute(0, 2, 3, 1) if given.has_channels_last else pixels
        return {given.name: pixels.to(given.dtype).contiguous().numpy()}

    def __call__(self, pixels: Tensor) -> Tensor:
        """Return the graph's output for pixels from 0 to 1, shape (n, 3, height, width)."""
        outputs = [self._graph.first_of(self._feed(one[None])) for one in pixels]
        if len(outputs[0]) != 1:
            choices = some([f"{name} of shape {tuple(one.shape)}" for name, one in outputs[0].items()], 12)
            raise InputError(f"{self.name} gives {choices}: name the one that is sent, as layer=NAME.")
        return torch.cat([values for output in outputs for values in output.values()])

    def cut(self, layer: str) -> GraphCut:
        """Return the graph in two parts."""
        return GraphCut(self._graph, self._feed, layer)
