"""The defences that the frontier compares."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from itertools import product
from typing import Any

from bodhi_exp.client.codecs import Codec
from bodhi_exp.client.named import NAMED, parts_for
from bodhi_exp.client.stages import Stages
from bodhi_exp.core.constraints import Checked, Positive, PositiveShare
from bodhi_exp.core.errors import require
from bodhi_exp.core.identity import name_of
from bodhi_exp.core.progress import warn
from bodhi_exp.mechanisms.noise import Noise, NoNoise
from bodhi_exp.mechanisms.stage import is_mechanism
from bodhi_exp.pruning.base import Policy
from bodhi_exp.pruning.baselines import KeepAll
from bodhi_exp.pruning.checkpoint import Checkpoint
from bodhi_exp.pruning.dtp import TrainedSettings
from bodhi_exp.redaction.base import Redaction
from bodhi_exp.training.paradigms import Paradigm
from bodhi_exp.training.regularisers import Regulariser


@dataclass(frozen=True, kw_only=True)
class SharedPruner(TrainedSettings):
    """The settings that all the frontier's trained pruners share. With no checkpoint, one is trained."""

    def fingerprint(self) -> str:
        """Return a digest of the checkpoint, or "none" if a pruner is still to be trained."""
        return Checkpoint.load(self.checkpoint).fingerprint() if self.checkpoint else "none"


@dataclass(frozen=True, kw_only=True)
class Defence(Checked):
    """One defence at every combination of its strengths.

    Args:
        pruning: A policy; or, with `_partial_`, a trained one that awaits the shared settings.
        keep: Shares of the tokens to keep. With none, the policy stays as it is set.
        noise: Standard deviations of the noise, as multiples of the visual tokens' spread.
        mechanism: In place of the run's. With `noise` it is a dataclass whose `scale` is set; without,
            it is applied as it is, and may be any stage, module or function.
        codec, redaction, paradigm: In place of the run's.
        noise_regions: Confines the mechanism to the tokens under what it finds.
        denoise: Give the server a denoiser.
        tune: Fine-tune the model and the stages behind the defence first. A `regulariser` implies it.
    """

    pruning: Policy | Callable[..., Policy] = field(default_factory=KeepAll)
    keep: Sequence[PositiveShare] = ()
    noise: Sequence[Positive] = ()
    mechanism: Any = None
    codec: Codec | None = None
    redaction: Redaction | None = None
    noise_regions: Redaction | None = None
    denoise: bool = False
    paradigm: Paradigm | None = None
    regulariser: Regulariser | None = None
    tune: bool = False

    @property
    def needs_pruner(self) -> bool:
        """Whether the policy is a trained one, which still lacks its checkpoint."""
        return not isinstance(self.pruning, Policy)

    @property
    def is_tuned(self) -> bool:
        """Whether the model is fine-tuned behind this defence before it is measured."""
        return self.tune or self.regulariser is not None

    @property
    def needs_vlm(self) -> bool:
        """Whether the defence needs a vision-language model, and so cannot apply to a plain image encoder."""
        trains = self.is_tuned or self.paradigm is not None
        return trains or not isinstance(self.pruning, Policy) or self.pruning.needs_vlm

    def strengths(self, shared: SharedPruner) -> Iterator[tuple[str, Policy, float | None]]:
        """Yield each combination of `keep` and `noise` as a label, a policy and any multiple of noise."""
        policy = self.pruning if isinstance(self.pruning, Policy) else self.pruning(**asdict(shared))
        for share, ratio in product([*self.keep] or [0.0], [*self.noise] or [0.0]):
            words = [f"keep {share:.0%}"] if share else []
            if ratio:
                words.append(f"noise {ratio:g}x")
            yield ", ".join(words), policy.keeping(share) if share else policy, ratio or None

    def stages(
        self, deviation: float | None, shared: Stages, reference: Noise | NoNoise
    ) -> tuple[Stages, Noise | NoNoise | None]:
        """Return the stages with noise of this standard deviation, and any noise that they declare."""
        mechanism = self.mechanism
        if isinstance(mechanism, Noise):
            reference = Noise(**{part.name: getattr(mechanism, part.name) for part in fields(Noise)})
        if deviation is not None and isinstance(reference, Noise):
            reference = replace(reference, scale=deviation / math.sqrt(reference.law.variance))
            mechanism = replace(shared.mechanism if mechanism is None else mechanism, scale=reference.scale)
        stages = replace(
            shared,
            mechanism=NoNoise() if mechanism is None else mechanism,
            codec=shared.codec if self.codec is None else self.codec,
            regions=self.noise_regions,
            denoise=self.denoise,
        )
        return stages, reference if is_mechanism(mechanism) else None


def defence_named(name: str, listed: Mapping[str, Defence | None]) -> Defence | None:
    """Return the listed defence of this name, or else that of built-in codecs and redactions, such as "ocr+int4"."""
    if listed.get(name) is not None:
        return listed[name]
    choices = dict.fromkeys([*NAMED, *(key for key, defence in listed.items() if defence is not None)])
    is_known = all(part in NAMED for part in name.split("+"))
    require((is_known, f"compare has {name}, which is not known: choose from {', '.join(choices)}."))
    return Defence(**parts_for(name))


def _has_scale(mechanism: object) -> bool:
    return is_dataclass(mechanism) and is_mechanism(mechanism) and hasattr(mechanism, "scale")


def add_run_defences(
    defences: Mapping[str, Defence | None],
    shared: Stages,
    reference: Noise | NoNoise,
    redaction: Redaction | None,
    *,
    on_vlm: bool,
) -> dict[str, Defence]:
    """Check the listed defences, and add the run's own redaction, codec and mechanism as further ones.

    The mechanism is added only if it has no scale to set; the others' noise then comes from `reference`.
    A defence that needs a VLM is left out for a backbone, with a warning.
    """
    chosen, unusable = {}, []
    for name, defence in defences.items():
        if defence is None:
            continue
        problem = f"task.defences.{name} needs _target_: {Defence.__module__}.Defence."
        require((isinstance(defence, Defence), problem))
        if defence.needs_vlm and not on_vlm:
            unusable.append(name)
        else:
            chosen[name] = defence
    if unusable:
        warn(f"these defences need a VLM, and are left out: {', '.join(unusable)}.")
    if shared.has_mechanism and not _has_scale(shared.mechanism):
        for name, defence in chosen.items():
            if defence.noise and defence.mechanism is None:
                chosen[name] = replace(defence, mechanism=reference)
        chosen[f"mechanism {name_of(shared.mechanism)}"] = Defence(mechanism=shared.mechanism)
    if shared.has_codec:
        chosen[f"codec {shared.codec.label}"] = Defence()
    if redaction:
        chosen[f"redaction {redaction.label}"] = Defence()
        chosen = {name: replace(d, redaction=d.redaction or redaction) for name, d in chosen.items()}
    for name, defence in chosen.items():
        mechanism = shared.mechanism if defence.mechanism is None else defence.mechanism
        problem = (
            f"task.defences.{name} scales its noise, so it needs a mechanism with a scale, and a reference."
        )
        require((not defence.noise or (isinstance(reference, Noise) and _has_scale(mechanism)), problem))
    return chosen
