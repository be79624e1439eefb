"""Saving some parameters together with their Adam moments."""

from collections.abc import Mapping

from torch import nn
from torch.optim import Optimizer

from bodhi_exp.core.tensorfile import Tensors
from bodhi_exp.vlm.adapters import assign


def saved_state(parameters: Mapping[str, nn.Parameter], optimiser: Optimizer) -> Tensors:
    """Return CPU copies of named parameters, and their Adam state under names such as "exp_avg/NAME"."""
    moments = {
        f"{slot}/{name}": values.cpu()
        for name, parameter in parameters.items()
        for slot, values in optimiser.state.get(parameter, {}).items()
    }
    return {name: parameter.detach().cpu().clone() for name, parameter in parameters.items()} | moments


def restore_state(parameters: Mapping[str, nn.Parameter], optimiser: Optimizer, state: Tensors) -> None:
    """Load parameters and their Adam state from what `saved_state` returned."""
    assign(parameters, {name: state[name] for name in parameters})
    for name, parameter in parameters.items():
        optimiser.state.pop(parameter, None)  # a state from before the first step has no moments
        for slot in ("step", "exp_avg", "exp_avg_sq"):
            if f"{slot}/{name}" in state:
                optimiser.state[parameter][slot] = state[f"{slot}/{name}"].to(parameter.device, copy=True)
