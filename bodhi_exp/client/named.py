"""Defences as a caller gives them: by name, as components or functions, or as a list of those."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from bodhi_exp.client.codecs import Codec, Pca
from bodhi_exp.core.errors import InputError, require
from bodhi_exp.core.identity import name_of
from bodhi_exp.mechanisms.stage import PlainStage, as_stage
from bodhi_exp.pruning.base import Policy
from bodhi_exp.redaction.base import Redaction, Several
from bodhi_exp.redaction.preview import BUILT_IN as REDACTIONS

# The options of conf/codec that need no tuning, and those of conf/redaction that need only the picture.
NAMED: dict[str, Callable[[], Any]] = {
    "int8": lambda: Codec(bits=8),
    "int4": lambda: Codec(bits=4),
    "int3": lambda: Codec(bits=3),
    "int2": lambda: Codec(bits=2),
    "pca": Pca,
    **REDACTIONS,
}


class Chain(nn.Module):
    """Functions or modules, each on the output of the one before."""

    def __init__(self, steps: Sequence[Callable[[Tensor], Any]]) -> None:
        super().__init__()
        self.steps, self.__name__ = list(steps), ", then ".join(map(name_of, steps))
        self.parts = nn.ModuleList(step for step in steps if isinstance(step, nn.Module))  # so that they move

    def forward(self, features: Tensor) -> Any:
        """Return the last one's output."""
        for step in self.steps:
            features = step(features)
        return features


def _components(defence: Any) -> Iterator[Any]:
    if isinstance(defence, list | tuple):
        for one in defence:
            yield from _components(one)
    elif isinstance(defence, str):
        for name in map(str.strip, defence.split("+")):
            advice = f"choose from {', '.join(NAMED)}, or give a function or a component"
            require((name in NAMED, f"The defence {name!r} is not known: {advice}."))
            yield from _components(NAMED[name]())
    elif defence is not None:
        yield defence


def parts_for(defence: Any) -> dict[str, Any]:
    """Return a defence's parts, under their names in `ClientSpec`. Names may be joined, as in "ocr+int4"."""
    parts: dict[str, Any] = {}
    mechanisms: list[Any] = []
    for component in _components(defence):
        if isinstance(component, Redaction):
            earlier = parts.get("redaction")
            parts["redaction"] = Several(first=earlier, second=component) if earlier else component
        elif isinstance(component, Policy | Codec):
            part = "pruning" if isinstance(component, Policy) else "codec"
            advice = "keep one" if part == "pruning" else "keep one. Pca(bits=4) both projects and rounds"
            require((part not in parts, f"The defence has two of {part}: {advice}."))
            if mechanisms and isinstance(component, Codec) and component.projection():
                raise InputError(f"{component.label} projects before any function or noise: put it first.")
            parts[part] = component
        else:
            as_stage(component)  # refuses what is no defence
            if "codec" in parts and not parts["codec"].projection():
                raise InputError(f"Rounding packs what is sent, so {name_of(component)} must come before it.")
            mechanisms.append(component)
    if len(mechanisms) > 1:
        are_plain = all(isinstance(as_stage(one), PlainStage) for one in mechanisms)
        require((are_plain, "Only functions and modules can be chained: give one mechanism or stage."))
    if mechanisms:
        parts["mechanism"] = Chain(mechanisms) if len(mechanisms) > 1 else mechanisms[0]
    return parts
