"""The weights that the clients and the server have in common, and the messages that change them."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from bodhi_exp.client.rounding import Quantiser
from bodhi_exp.core.tensorfile import Tensors, stored

_BLOCK = 128  # values that share a scale
_BLOCKS_AT_ONCE = 4096  # rounding holds a dozen copies of its input
_STATE = "common"


def _flat(weights: Mapping[str, Tensor]) -> Tensor:
    return torch.cat([weights[name].detach().cpu().float().flatten() for name in sorted(weights)])


class CommonWeights:
    """One party's copy of the last averaged weights, against which messages are packed.

    Without `bits`, a message is just the weights. With `bits` it is their rounded change since that average,
    which is far smaller and so loses less. It then holds `values` and `scales`, for blocks of all the weights
    in the order of their names.
    """

    def __init__(self, weights: Mapping[str, Tensor], bits: int | None) -> None:
        self._shapes = {name: weights[name].shape for name in sorted(weights)}
        self._rounding = Quantiser(bits) if bits and weights else None
        if self._rounding is not None:
            self._last = _flat(weights)
            self._rounding.mean, self._rounding.spread = torch.zeros(_BLOCK), torch.ones(_BLOCK)

    def pack(self, weights: Mapping[str, Tensor]) -> Tensors:
        """Return the message for a party's new weights."""
        if self._rounding is None:
            return stored(weights)
        change = _flat(weights) - self._last
        blocks = functional.pad(change, (0, -len(change) % _BLOCK)).view(-1, _BLOCK)
        packed = [self._rounding.pack(some) for some in blocks.split(_BLOCKS_AT_ONCE)]
        return {part: torch.cat([one[part] for one in packed]) for part in packed[0]}

    def unpack(self, message: Tensors) -> Tensors:
        """Return the weights as a message's receiver has them."""
        if self._rounding is None:
            return message
        pieces = zip(*(part.split(_BLOCKS_AT_ONCE) for part in message.values()), strict=True)
        change = torch.cat([self._rounding.unpack(dict(zip(message, one, strict=True))) for one in pieces])
        flat = self._last + change.flatten()[: len(self._last)]
        parts = flat.split([shape.numel() for shape in self._shapes.values()])
        return {
            name: part.view(shape).clone()
            for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }

    def agree(self, message: Tensors) -> Tensors:
        """Unpack the server's average, and measure later changes from it. The server calls this too."""
        weights = self.unpack(message)
        if self._rounding is not None:
            self._last = _flat(weights)
        return weights

    def state(self) -> Tensors:
        """Return what a checkpoint must hold: the last average, if changes are measured from it."""
        return {} if self._rounding is None else {_STATE: self._last}

    def restore(self, state: Tensors) -> None:
        """Take the last average from a checkpoint's state."""
        if self._rounding is not None:
            self._last = state[_STATE].clone()
