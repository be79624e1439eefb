"""Find out what the visual features that leave a device give away.

The names in `__all__` are the public interface. They load on first use, so importing the package is instant.
"""

import random
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bodhi_exp.app.results import load_results
    from bodhi_exp.audit.blackbox.audit import audit_mechanism
    from bodhi_exp.audit.features import audit_features
    from bodhi_exp.data.images import load_image
    from bodhi_exp.grouping.mdav import mdav
    from bodhi_exp.mixture.em import fit_mixture
    from bodhi_exp.pruning.pretrained import load_pruner
    from bodhi_exp.redaction.preview import redact
    from bodhi_exp.tasks.comparison import compare_defences
    from bodhi_exp.tasks.leakage import measure_leakage
    from bodhi_exp.vlm.scoring import vqa_accuracy

__all__ = [
    "audit_features",
    "audit_mechanism",
    "compare_defences",
    "fit_mixture",
    "load_image",
    "load_pruner",
    "load_results",
    "mdav",
    "measure_leakage",
    "redact",
    "vqa_accuracy",
]

_HOMES = {
    "audit_features": "audit.features",
    "audit_mechanism": "audit.blackbox.audit",
    "compare_defences": "tasks.comparison",
    "fit_mixture": "mixture.em",
    "load_image": "data.images",
    "load_pruner": "pruning.pretrained",
    "load_results": "app.results",
    "mdav": "grouping.mdav",
    "measure_leakage": "tasks.leakage",
    "redact": "redaction.preview",
    "vqa_accuracy": "vlm.scoring",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    state = random.getstate()  # some libraries draw from it as they are imported
    module = import_module(f"{__name__}.{_HOMES[name]}")
    random.setstate(state)
    return getattr(module, name)


def __dir__() -> list[str]:
    return sorted(__all__)
