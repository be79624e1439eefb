"""What all parties agree on before they start."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from bodhi_exp.core.errors import require
from bodhi_exp.pruning.base import Policy
from bodhi_exp.training.adapters import Lora
from bodhi_exp.training.noising import Noising
from bodhi_exp.training.paradigms import Layout, Paradigm
from bodhi_exp.training.schedule import Schedule
from bodhi_exp.vlm.base import Vlm

_MANY_EXAMPLES = 16
_PLACES = ("name", "checkpoint", "text_encoder", "patch_encoder")  # files may move; their content counts


def settings_of(**components: Any) -> dict[str, Any]:
    """Return components' classes, settings and content as flat JSON. Code is left out, as releases change it."""
    flat: dict[str, Any] = {}
    for name, part in components.items():
        if part is None or isinstance(part, str | int | float):
            flat[name] = part
            continue
        fields = [f.name for f in dataclasses.fields(part)] if dataclasses.is_dataclass(part) else vars(part)
        flat[name] = type(part).__name__
        flat |= {
            f"{name}.{f}": getattr(part, f) for f in fields if f not in _PLACES and not f.startswith("_")
        }
        flat |= {f"{name}.content": part.fingerprint()} if hasattr(part, "fingerprint") else {}
    return dict(json.loads(json.dumps(flat, default=lambda value: type(value).__name__)))


def defence_of(policy: Policy, noising: Noising) -> dict[str, Any]:
    return {"pruning": policy, "mechanism": noising.mechanism, "noise_at": noising.place}


def differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    """Name the settings that differ. One that only a later release knows is no difference."""
    changed = [name for name in stored if name in current and stored[name] != current[name]]
    return ", ".join(
        name if name.endswith("content") else f"{name}={stored[name]} (now {current[name]})"
        for name in changed[:4]
    )


@dataclass(frozen=True, kw_only=True)
class Plan:
    """It holds no data and no loaded model.

    Args:
        folder: Where each party keeps its checkpoints and recordings.
        settings: All that decides the result. A checkpoint or a party with others is refused.
    """

    vlm: Vlm
    paradigm: Paradigm
    schedule: Schedule
    lora: Lora
    noising: Noising
    folder: Path
    settings: Mapping[str, Any]
    record: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        self.noising.check(self.layout)
        clients, steps = len(self.paradigm.client_ranks), self.schedule.steps
        require(
            (
                steps >= clients,
                f"schedule.steps={steps} are shared among {clients} clients: give {clients} or more.",
            )
        )

    @cached_property
    def layout(self) -> Layout:
        return self.paradigm.layout(self.vlm.depth)

    @property
    def recomputes(self) -> bool:
        """With many examples in flight, activations outgrow the weights, so clients trade time for memory."""
        return len(self.paradigm.client_ranks) * self.schedule.batch_size >= _MANY_EXAMPLES

    def steps_of(self, rank: int) -> int:
        return self.schedule.steps_of(rank, len(self.paradigm.client_ranks))

    def examples_of(self, rank: int) -> int:
        """Return how many examples a client trains on in a round."""
        return self.steps_of(rank) * self.schedule.accumulation * self.schedule.batch_size
