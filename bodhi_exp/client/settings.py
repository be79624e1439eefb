"""Components' settings as flat JSON, which checkpoints and recordings store and later compare."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from bodhi_exp.client.pipeline import Pipeline
from bodhi_exp.core.hub import NOT_DOWNLOADED
from bodhi_exp.core.identity import PLACES, describe, digest, name_of
from bodhi_exp.mechanisms.stage import is_mechanism
from bodhi_exp.redaction.base import Redaction
from bodhi_exp.vlm.llava import UNRECORDED_INPUT

# Where files and models lie may change. Their content counts in place of these settings.
_PLACES = (*PLACES, "device")
# How a release that did not yet have these settings ran. Without them, its checkpoint would resume, and its
# recording would be replayed, behind today's defaults with no error.
_UNRECORDED = {
    "pruning.adapted": True,
    "pruning.bonus": "volume",
    "codec.tokens_per_channel": 0,
    "vlm.tiles": 1,
    **{f"vlm.{name}": value for name, value in UNRECORDED_INPUT.items()},
}


def settings_of(**components: Any) -> dict[str, Any]:
    """Return components' classes, settings and content. Code is left out, as releases change it."""
    flat: dict[str, Any] = {}
    for name, part in components.items():
        if part is None or isinstance(part, str | int | float):
            flat[name] = part
            continue
        flat[name] = name_of(part)
        if dataclasses.is_dataclass(part):
            own = {f.name: getattr(part, f.name) for f in dataclasses.fields(part) if f.compare}
        else:
            own = getattr(part, "__dict__", {})
        for key, value in own.items():
            # A redaction may hold a model, or another redaction.
            if isinstance(part, Redaction) and dataclasses.is_dataclass(value):
                flat |= settings_of(**{f"{name}.{key}": value})
            elif key not in _PLACES and not key.startswith("_"):
                flat[f"{name}.{key}"] = value
        if hasattr(part, "fingerprint"):
            flat[f"{name}.content"] = part.fingerprint()
    return dict(json.loads(json.dumps(flat, default=lambda value: type(value).__name__)))


def defence_settings(pipeline: Pipeline) -> dict[str, Any]:
    """Return the settings that decide a client's messages, apart from its model and its seed."""
    stages = pipeline.stages
    flat = settings_of(
        redaction=pipeline.redaction, pruning=pipeline.policy, mechanism=stages.mechanism, noise_at=stages.noise_at,
        noise_regions=stages.regions, denoise=stages.denoise, codec=stages.codec,
    )  # fmt: skip
    if not is_mechanism(stages.mechanism):
        flat["mechanism.content"] = digest(describe(stages.mechanism, code=False))
    return flat | (settings_of(public_images=stages.public) if stages.may_use_public else {})


def differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    """Describe up to four settings that have changed, or return "". Those on one side only are ignored."""
    stored = {**_UNRECORDED, **stored}
    # A dry run cannot compare weights that it has not downloaded.
    known = {name: value for name, value in current.items() if not str(value).startswith(NOT_DOWNLOADED)}
    changed = [name for name in stored if name in known and stored[name] != known[name]]
    if current.get("mechanism.scale") is not None:  # the noise is then the same under either calibration
        changed = [name for name in changed if name != "mechanism.calibration"]
    if current.get("pruning.diversity") == 0:  # there is then no bonus
        changed = [name for name in changed if name != "pruning.bonus"]
    return ", ".join(
        name if name.endswith("content") else f"{name}={stored[name]} (now {current[name]})"
        for name in changed[:4]
    )
