"""Gradients through an encoder to its pixels, for an attacker that has the model itself."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from bodhi_exp.attacks.learning import fast_precision
from bodhi_exp.backbones.encoder import DifferentiableEncoder, Encoder
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.geometry import Grid, render
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.sample import Sample

_CLOSE = 0.1  # of the tokens' spread; bfloat16 errs by a few hundredths
_SOFTNESS = 0.5  # of a unit's usual input
_SMOOTH_POOLING = 0.5  # the share of the steps
_BATCH, _SCALE = 4, 1024.0  # without the scale, gradients would round to zero in float16


class _SoftRelu(torch.autograd.Function):
    """A ReLU with the slope of a softplus, so that a unit that is off still says how to turn it on."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, softness: float, in_place: bool) -> Tensor:
        sample = inputs[..., ::4, ::4] if inputs.ndim == 4 else inputs
        usual = sample.abs().mean(dim=tuple(range(2 if inputs.ndim == 4 else 1, inputs.ndim)), keepdim=True)
        context.slope = (inputs * (softness * usual + 1e-6).reciprocal()).sigmoid_()
        if not in_place:
            return inputs.relu()
        context.mark_dirty(inputs)
        return inputs.relu_()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.slope * gradient, None, None  # in this order, it keeps the layout that is quick


class _FrozenNorm(torch.autograd.Function):
    """A batch norm in evaluation mode. It only scales the gradient, which PyTorch's own takes far longer to do."""

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, mean: Tensor, variance: Tensor, options: Mapping[str, Any]
    ) -> Tensor:
        gain = (variance + options["eps"]).rsqrt() * (1 if options["weight"] is None else options["weight"])
        context.gain = gain.view(-1, *[1] * (inputs.ndim - 2))
        return functional.batch_norm(inputs, mean, variance, **options)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient * context.gain.to(gradient), None, None, None


class _Smoothed(TorchFunctionMode):
    """Leaves a model's output as it is, and smooths the gradients of its ReLUs and, at first, of its max-pooling.

    Args:
        done: The share of the optimisation that is over. The gradients get truer as it goes on.
    """

    def __init__(self, done: float) -> None:
        super().__init__()
        self._done = done

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        if func is functional.relu and args[0].requires_grad:
            return _SoftRelu.apply(args[0], _SOFTNESS * (1 - 0.7 * self._done), options.get("inplace", False))
        if func is functional.batch_norm and len(args) == 3 and not options["training"]:
            return _FrozenNorm.apply(*args, options)
        if func is functional.max_pool2d and self._done < _SMOOTH_POOLING and options.get("dilation") == 1:
            names = "stride", "padding", "ceil_mode"
            average = functional.avg_pool2d(*args, **{name: options[name] for name in names if options[name]})
            return func(args[0].detach(), *args[1:], **options) + (average - average.detach())
        return func(*args, **options)


@dataclass(frozen=True)
class WhiteBox:
    """An undefended encoder as a differentiable function.

    Args:
        size, grid: Of its input, and of its output.
        is_fast: Whether it runs in batches and in low precision, with smoothed gradients. Not every function can.
    """

    _tokens: Callable[[Tensor], Tensor]
    size: Grid
    grid: Grid
    device: torch.device
    is_fast: bool = True

    @property
    def batch_size(self) -> int:
        """How many pictures it takes at once."""
        return _BATCH if self.is_fast else 1

    def __call__(self, pixels: Tensor, done: float = 1.0) -> Tensor:
        """Return the tokens, shape (n, tokens, width), for pixels from 0 to 1, shape (n, 3, *size)."""
        pixels = pixels.to(self.device)
        with ExitStack() as modes:
            if self.is_fast:
                modes.enter_context(fast_precision(self.device))
                modes.enter_context(_Smoothed(done))
                pixels = pixels.contiguous(memory_format=torch.channels_last)
            return self._tokens(pixels).float()

    @staticmethod
    def gradients(loss: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return a multiple of the loss's gradients. None is left on the model's own weights."""
        return [one.nan_to_num(0, 0, 0) for one in torch.autograd.grad(_SCALE * loss, inputs)]

    @torch.enable_grad()
    def _is_faithful(self, picture: Picture, expected: Tensor) -> bool:
        """Tell whether it gives the client's own tokens, whatever else is in the batch, and a gradient."""
        pixels = render(picture.load(), self.size) / 255
        batch = torch.stack([pixels, 1 - pixels][: self.batch_size]).requires_grad_()
        try:
            tokens = self(batch, done=0.0)[0].cpu()
            (gradient,) = self.gradients((tokens - expected.mean()).square().mean(), [batch])
            error = (tokens.detach() - expected).square().mean().sqrt()
        except Exception:  # a user's function may leave PyTorch, or need one shape or type
            return False
        return bool(error <= _CLOSE * expected.std()) and bool(gradient[0].any())


def examine(encoder: Encoder) -> tuple[WhiteBox | None, float]:
    """Return the encoder as a differentiable function, if it is one, and PyTorch's GFLOPs for a picture."""
    picture = Picture.of(Sample().listing()[0].load())
    forward = encoder.differentiable() if isinstance(encoder, DifferentiableEncoder) else None
    image = encoder.encoded(picture, Cache())
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        if forward is None:
            encoder.encoded(picture, Cache())
            return None, counter.get_total_flops() / 1e9
        size, tokens = forward
        tokens(torch.zeros(1, 3, *size, device=encoder.device))
    gflops = counter.get_total_flops() / 1e9
    for is_fast in (True, False):
        white_box = WhiteBox(tokens, size, image.grid, encoder.device, is_fast)
        if white_box._is_faithful(picture, image.tokens.float()):
            return white_box, gflops
    return None, gflops
