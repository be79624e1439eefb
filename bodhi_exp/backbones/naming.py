"""What a report calls a user's model."""

from pathlib import Path

from torch import nn

from bodhi_exp.backbones.onnx_file import Onnx
from bodhi_exp.core.borrowing import modules_of
from bodhi_exp.core.hub import is_hub_name
from bodhi_exp.core.identity import name_of


def _parameters(module: nn.Module) -> int:
    return sum(weights.numel() for weights in module.parameters())


def _published_name(module: nn.Module) -> str:
    """timm and transformers note where a model came from. Of a folder, only the last part is told."""
    source = str(getattr(module, "name_or_path", ""))
    source = source if is_hub_name(source) else Path(source).name
    return str(getattr(module, "pretrained_cfg", {}).get("architecture", source))


def name_of_model(model: object) -> str:
    """Return the name of the model within any wrappers, since "Sequential" tells a reader nothing."""
    if isinstance(model, Onnx):
        return model.name
    modules = modules_of(model)
    total = sum(map(_parameters, modules))
    cores = [part for module in modules for part in module.modules() if 2 * _parameters(part) > total]
    names = [_published_name(part) for part in cores]
    if not isinstance(model, nn.Module) and getattr(model, "__name__", "") != "<lambda>":
        names.append(name_of(model))
    names += [name_of(part) for part in (*modules, *cores) if not type(part).__module__.startswith("torch.")]
    unnamed = f"a network of {total:,} parameters" if total else name_of(model)
    return next(filter(None, names), unnamed)
