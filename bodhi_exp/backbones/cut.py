"""A whole model in two parts: the client runs it up to a layer, and the server runs the rest."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from bodhi_exp.core.borrowing import modules_of
from bodhi_exp.core.errors import InputError, require, some
from bodhi_exp.core.identity import is_compiled
from bodhi_exp.core.rows import as_output, parts_of
from bodhi_exp.core.streams import seeded_globally, stream

MOST_CHOICES = 16


class Cut(Protocol):
    """A model that is divided at a layer. Pictures and features are batches of one."""

    def front(self, pixels: Tensor) -> Tensor:
        """Return the layer's output."""

    def back(self, pixels: Tensor, features: Tensor) -> Any:
        """Return the model's output for these pixels, with `features` in place of the layer's."""

    def is_bypassed(self, pictures: Sequence[Tensor], features: Tensor) -> bool:
        """Tell whether the rest of the model sees more of a picture than these features, by trying two."""

    def has_linear_head(self, pixels: Tensor) -> bool:
        """Tell whether the last weights that the model applies are a linear layer's, as a classifier's are."""

    def choices(self) -> list[str]:
        """Return the names of other layers, for an error message."""


@dataclass(frozen=True)
class RestOfModel:
    """The part of a model after the cut, which a server runs.

    Args:
        run: From one picture's decoded tokens, shape (tokens, width), to the model's output.
    """

    run: Callable[[Tensor], Any]
    has_linear_head: bool = False


class UnknownLayerError(InputError):
    """A model has no layer of this name."""


class _ReachedError(Exception):
    """Spares the client the layers after the cut."""


def _submodules(model: object) -> list[tuple[str, nn.Module]]:
    return [(path, part) for module in modules_of(model) for path, part in module.named_modules() if path]


def outermost(paths: Sequence[str]) -> list[str]:
    """Return the paths down to the greatest depth at which they are still few enough to list."""
    listed: list[str] = []
    for depth in sorted({path.count(".") for path in paths}):
        deeper = [path for path in paths if path.count(".") <= depth]
        if listed and len(deeper) > MOST_CHOICES:
            break
        listed = deeper
    return listed


def place_of(name: str, paths: Sequence[str]) -> int | None:
    """Return the index of the outermost path that ends in a name, so that "layer2" finds "1.layer2" in a wrapper."""
    found = [place for place, path in enumerate(paths) if f".{path}".endswith(f".{name}")]
    depth = min((paths[place].count(".") for place in found), default=0)
    found = [place for place in found if paths[place].count(".") == depth]
    if len(found) > 1:
        raise InputError(
            f"layer={name} may be any of {some([paths[place] for place in found])}: give the whole name."
        )
    return found[0] if found else None


def sums_of(output: Any) -> list[float]:
    """Return a few numbers for each tensor in an output, which change if any of its values does."""
    tensors = [
        part.flatten().cpu().double().nan_to_num(0, 0, 0)
        for _, part in parts_of(output)
        if isinstance(part, Tensor)
    ]
    return [float(one) for values in tensors for one in (len(values), values.norm(), values[::2].abs().sum())]


def differ(first: Sequence[float], second: Sequence[float]) -> bool:
    """Tell whether two runs' `sums_of` differ by more than rounding."""
    return len(first) != len(second) or not np.allclose(first, second, rtol=1e-5, atol=0)


def input_of(layer: nn.Module, run: Callable[[], Any]) -> Tensor:
    """Run a model until it reaches a layer, and return that layer's first argument."""

    def stop(_layer: nn.Module, positional: Sequence[Any], named: Mapping[str, Any]) -> None:
        raise _ReachedError(*positional, *named.values())

    try:
        with layer.register_forward_pre_hook(stop, with_kwargs=True):
            run()
    except _ReachedError as reached:
        return as_output(reached.args[0], type(layer).__name__)
    raise InputError(f"The model never runs its {type(layer).__name__}.")


@contextmanager
def _hooked(layer: nn.Module, hook: Callable[[Any], None]) -> Iterator[None]:
    with layer.register_forward_hook(lambda _layer, _inputs, output: hook(output)):
        yield


@dataclass(frozen=True)
class ModuleCut(Cut):
    """A PyTorch module, or a function that calls one, divided at a submodule."""

    model: Callable[[Tensor], Any]
    layer: nn.Module
    name: str

    @classmethod
    def at(cls, model: Callable[[Tensor], Any], name: str) -> "ModuleCut":
        """Find the layer by its path, or by the end of that."""
        parts = _submodules(model)
        paths = [path for path, _ in parts]
        place = place_of(name, paths)
        if place is None:
            advice = (
                f"choose from {some(outermost(paths), MOST_CHOICES)}"
                if paths
                else "the encoder has no submodules"
            )
            raise UnknownLayerError(f"layer={name} is not known: {advice}.")
        layer = parts[place][1]
        require((not is_compiled(layer), f"layer={name} is compiled: give the model before it is traced."))
        return cls(model, layer, name)

    def front(self, pixels: Tensor) -> Tensor:
        def stop(output: Any) -> None:
            raise _ReachedError(output)

        try:
            with _hooked(self.layer, stop):
                self.model(pixels)
        except _ReachedError as reached:
            return as_output(reached.args[0], f"layer={self.name}", all_is_sent=False)
        raise InputError(
            f"The model never runs layer={self.name}: choose from {some(self.choices(), MOST_CHOICES)}."
        )

    @torch.no_grad()
    def back(self, pixels: Tensor, features: Tensor | None) -> Any:
        outputs = []

        def overwrite(output: Any) -> None:
            advice = 'give the model before it was quantised and defence="int8", or its ONNX file'
            require(
                (not getattr(output, "is_quantized", False), f"layer={self.name} is quantised: {advice}.")
            )
            outputs.append(as_output(output, f"layer={self.name}", all_is_sent=False))
            require(
                (len(outputs) == 1, f"The model runs layer={self.name} twice: choose the block around it.")
            )
            if features is not None:
                outputs[0].copy_(features)  # in place, as it may lie in any kind of container

        with _hooked(self.layer, overwrite):
            return self.model(pixels.clone())

    def _sums_after(self, pixels: Tensor, features: Tensor) -> list[float]:
        """Every later layer counts, as a detector gives the same empty answer for most pictures."""
        sums: list[float] = []
        reached = []

        def note(part: nn.Module, _inputs: Any, output: Any) -> None:
            if part is self.layer:
                reached.append(part)
            elif reached and not any(part.children()):
                sums.extend(sums_of(output))

        with ExitStack() as hooks:
            for part in {part for _, part in _submodules(self.model) if not is_compiled(part)}:
                hooks.enter_context(part.register_forward_hook(note))
            output = self.back(pixels, features)
        return sums + sums_of(output)

    def is_bypassed(self, pictures: Sequence[Tensor], features: Tensor) -> bool:
        runs = []
        for pixels in pictures:
            with seeded_globally(stream(0, "cut")):
                runs.append(self._sums_after(pixels, features))
        return differ(*runs)

    def has_linear_head(self, pixels: Tensor) -> bool:
        ran: list[nn.Module] = []
        with ExitStack() as hooks:
            for _, part in _submodules(self.model):
                if list(part.parameters(recurse=False)) and not is_compiled(part):
                    hooks.enter_context(part.register_forward_hook(lambda part, *_: ran.append(part)))
            self.back(pixels, None)
        return bool(ran) and isinstance(ran[-1], nn.Linear)

    def choices(self) -> list[str]:
        return outermost([path for path, _ in _submodules(self.model)])
