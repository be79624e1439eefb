"""Auditing the auditor: how often each assessor flags correct noise, and each fault."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Annotated, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bodhi_exp.assessors.auditor import AuditSettings
from bodhi_exp.assessors.base import Assessor
from bodhi_exp.assessors.baselines import two_sided_p
from bodhi_exp.assessors.paper_bas import PaperBas
from bodhi_exp.audit.conditions import CORRECT, conditions, other_correct
from bodhi_exp.audit.features import audited, verdict_on
from bodhi_exp.audit.verdict import FLAGS
from bodhi_exp.backbones.extractor import Extractor
from bodhi_exp.backbones.plain import as_backbone
from bodhi_exp.core.constraints import Positive, at_least
from bodhi_exp.core.devices import statistics_device
from bodhi_exp.core.intervals import binomial_interval
from bodhi_exp.core.progress import track
from bodhi_exp.core.streams import stream
from bodhi_exp.data.pairs import LayerPair
from bodhi_exp.data.photos import PhotoSource
from bodhi_exp.data.synthetic import Synthetic
from bodhi_exp.mechanisms.families import FAMILIES, FamilyName
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.reporting.calibration import calibration_page
from bodhi_exp.tasks.base import Context, Outcome, Task, ready
from bodhi_exp.tasks.unused import Unused, because

LAYERS, VECTORS, CHANNELS = 4, 100, 50  # 20,000 noised values a trial
_REAL_IMAGES = 32


def _synthetic_layers(seed: int) -> list[Tensor]:
    return [pair.clean for pair in Synthetic(layers=LAYERS, vectors=VECTORS, dim=CHANNELS).pairs(seed)]


def _real_layers(dataset: PhotoSource, extractor: Extractor) -> Callable[[int], list[Tensor]]:
    """Return a function that draws vectors and channels from evenly spaced layers of real images."""
    pools = defaultdict(list)
    for features in extractor.features(dataset.photos()[:_REAL_IMAGES]):
        for depth in np.unique(np.linspace(0, len(features.layers) - 1, LAYERS).round().astype(int)):
            values = features.layers[depth].values
            pools[depth].append(values[:: math.ceil(len(values) / 256)].float().clone())
    layers = [torch.cat(pool) for pool in pools.values()]

    def draw(seed: int) -> list[Tensor]:
        rng = stream(seed, "calibration sample")
        return [
            x[rng.permutation(len(x))[:VECTORS]][:, rng.permutation(x.shape[1])[:CHANNELS]] for x in layers
        ]

    return draw


def _declared(layers: Sequence[Tensor], family: FamilyName, noise_to_feature: float) -> Noise:
    """Clip at half the median norm, and set the noise by the clipped features' spread."""
    law = FAMILIES[family]
    clip = Noise(
        family=family, clip_norm=float(torch.cat([x.norm(law.power, dim=1) for x in layers]).median()) / 2
    )
    variance = float(torch.cat([clip.clip(x).var(dim=0) for x in layers]).mean())
    return replace(clip, scale=noise_to_feature * math.sqrt(variance / law.variance))


def _trial(
    layers: Sequence[Tensor],
    noise: Noise,
    assessor: Assessor,
    settings: AuditSettings,
    seed: int,
    device: torch.device,
) -> Iterator[dict[str, object]]:
    """Audit the same features under every condition. They share the draws of the reference."""
    pairs = [LayerPair(str(i), x, None, torch.ones(len(x), dtype=torch.bool)) for i, x in enumerate(layers)]
    shared = None
    for condition, mechanism in conditions(noise).items():
        auditor = audited(pairs, mechanism, noise, settings, seed)
        judgement, evidence = auditor.judgement(), auditor.evidence(device)
        assert evidence is not None
        shared = replace(shared or evidence, layers=evidence.layers, values=evidence.values)
        metrics = assessor.assess(shared).metrics
        p_values = {key.removesuffix("_p_value"): p for key, p in metrics.items() if key.endswith("_p_value")}
        yield {
            "condition": condition,
            "inconclusive": judgement.verdict == "inconclusive",
            "covered": judgement.interval[0] <= 1 <= judgement.interval[1],
            "score": PaperBas().assess(shared).metrics["bas"] / noise.noise_scale**2,
            "verdict": judgement.verdict in FLAGS,
            **{"empa" if name == "bas" else name: p <= settings.alpha for name, p in p_values.items()},
        }
    for condition, declared, clean, observed in other_correct(layers, noise, seed):
        yield {
            "condition": condition,
            "verdict": verdict_on(clean, observed, declared, seed, settings) in FLAGS,
        }


def _paper_flags(trials: pd.DataFrame, alpha: float) -> pd.DataFrame:
    """The paper gives BAS no threshold. Rank it among the other trials' correct runs, in both tails and in one."""
    trials = trials[trials.score.notna()]
    flags = pd.DataFrame(False, index=trials.index, columns=["paper_bas", "paper_bas_upper"])
    for _, kin in trials.groupby(["features", "family"]):
        correct = kin[kin.condition == CORRECT]
        for row in kin.itertuples():
            null = correct.score[correct.trial != row.trial].to_numpy()
            upper = (1 + (null >= row.score).sum()) / (1 + len(null))
            flags.loc[row.Index] = two_sided_p(row.score, null) <= alpha, upper <= alpha
    return flags


def _rates(records: pd.DataFrame, trials: int) -> pd.DataFrame:
    """Return how often each assessor flagged each condition, with the correct ones first."""
    rows = []
    for (source, condition), runs in records.groupby(["features", "condition"], sort=False):
        for assessor, flags in runs.loc[:, "verdict":].dropna(axis=1).items():
            count = int(flags.sum())
            low, high = binomial_interval(count, trials)
            rows.append((source, condition, assessor, count, trials, count / trials, low, high))
    columns = ["features", "condition", "assessor", "flagged", "trials", "rate", "ci_low", "ci_high"]
    rates = pd.DataFrame(rows, columns=columns)
    return rates.sort_values("condition", key=lambda names: ~names.str.startswith(CORRECT), kind="stable")


@dataclass(frozen=True, kw_only=True)
class calibration(Task):
    """Measures each assessor's false alarms and power, in trials on synthetic and on real features."""

    dataset: PhotoSource
    backbone: Any
    assessor: Assessor
    settings: AuditSettings
    trials: Annotated[int, at_least(4)] = 200
    noise_to_feature: Positive = 1.0

    def conditions(self) -> list[tuple[object, str]]:
        can_reach_alpha = self.settings.replicates + 1 >= 2 / self.settings.alpha
        return [
            (isinstance(self.dataset, PhotoSource), "task=calibration needs a data set of images."),
            (can_reach_alpha, "replicates is too few for any p-value to reach alpha."),
        ]

    def unused(self) -> dict[str, Unused]:
        takes_all = self.settings.max_vectors >= VECTORS
        return {
            **because(f"a trial has only {VECTORS} vectors a layer", "settings.max_vectors", when=takes_all),
            **because("a trial gives only p-values", "settings.shortfall"),
        }

    def dry_run(self, context: Context) -> Outcome:
        return ready({"images": len(self.dataset.photos())})

    def run(self, context: Context) -> Outcome:
        extractor = Extractor(as_backbone(self.backbone, context.device), context.cache)
        sources = {"synthetic": _synthetic_layers, "real": _real_layers(self.dataset, extractor)}
        rows, device, alpha = [], statistics_device(context.device), self.settings.alpha
        for source, trial in track(list(product(sources, range(self.trials))), "Running trials"):
            seed = int(stream(context.seed, "trial", source, trial).integers(2**62))
            layers, family = sources[source](seed), list(FAMILIES)[trial % len(FAMILIES)]
            noise = _declared(layers, family, self.noise_to_feature)
            results = _trial(layers, noise, self.assessor, self.settings, seed, device)
            rows += [{"features": source, "family": family, "trial": trial, **row} for row in results]
        records = pd.DataFrame(rows)
        if self.trials // len(FAMILIES) >= 2 / alpha:  # or no rank among a family's trials could reach alpha
            records = records.join(_paper_flags(records, alpha))

        correct = records[records.condition == CORRECT]
        faulty = records[~records.condition.str.startswith(CORRECT)]
        metrics = {
            "trials": self.trials,
            "false_alarm_rate": correct.verdict.mean(),
            "inconclusive_rate": correct.inconclusive.mean(),
            "interval_coverage": correct.covered.mean(),
            "lowest_power": faulty.groupby(["features", "condition"]).verdict.mean().min(),
        }
        page = calibration_page(_rates(records, self.trials), metrics, alpha, self.noise_to_feature)
        return Outcome(metrics, page, list(metrics))
