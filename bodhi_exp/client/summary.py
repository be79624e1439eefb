"""From per-question records to figures with intervals that are paired and clustered by image."""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from bodhi_exp.core.intervals import (
    clustered_change,
    clustered_fraction,
    clustered_mean,
    clustered_rate,
    clustered_share,
)


def gain(name: str, records: pd.DataFrame, other: pd.DataFrame) -> dict[str, float]:
    """Return the mean lead in score of `records` over `other`, with its interval, as the figure `name`."""
    return clustered_change(records["score"], other["score"], records["image_digest"]).named(name)


def summarise(records: pd.DataFrame, unpruned: pd.DataFrame) -> dict[str, float]:
    """Return one policy's figures. `retained` is its accuracy over the unpruned model's."""
    images, scores = records["image_digest"], records["score"]
    annotated = clustered_fraction(records["annotated_sent"], records["annotated_tokens"], images)
    exclusion = clustered_mean(records["exclusion_ratio"], images).within(0, None)
    return {
        "tokens": float(records["tokens"].mean()),
        "decoder_tokens": float(records["decoder_tokens"].mean()),
        "kept_fraction": float(records["tokens"].sum() / unpruned["tokens"].sum()),
        "bytes": float(records["bytes"].mean()),
        "answer_ms": float(records["answer_ms"].mean()),
        **clustered_rate(scores, images).named("accuracy"),
        **clustered_share(scores, unpruned["score"], images).within(0, None).named("retained"),
        **exclusion.named("sensitivity_exclusion_ratio"),
        **annotated.named("annotated_kept_fraction"),
    }


def against_baselines(
    records: pd.DataFrame, random: pd.DataFrame, unpruned: pd.DataFrame, blind: Sequence[pd.DataFrame]
) -> dict[str, float]:
    """Return a policy's figures and its lead over each baseline.

    `blind` holds the runs that saw no image, of which the best counts.
    """
    figures = summarise(records, unpruned) | {"mask_overlap": mask_overlap(records)}
    best_blind = max(blind, key=lambda run: run["score"].mean())
    for name, run in {"unpruned": unpruned, "random": random, "question_only": best_blind}.items():
        figures |= {f"accuracy_{name}": float(run["score"].mean()), **gain(f"lead_over_{name}", records, run)}
    figures["annotated_kept_fraction_random"] = summarise(random, unpruned)["annotated_kept_fraction"]
    return figures


def against_shuffled(records: pd.DataFrame, shuffled: pd.DataFrame) -> dict[str, float]:
    """Return what a policy gains by seeing the true question and not another image's."""
    return {
        "accuracy_shuffled_question": float(shuffled["score"].mean()),
        **gain("lead_over_shuffled_question", records, shuffled),
    }


def comparison(groups: Sequence[Sequence[pd.DataFrame]], references: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Return one row per run, with the lead of its group's first policy over it.

    Args:
        groups: The runs at each budget, the policy under test first.
        references: Runs that have no budget, the unpruned one first. They are compared with the first group.
    """
    pairs = [(run, group[0]) for group in groups for run in group]
    pairs += [(run, groups[0][0]) for run in references]
    return pd.DataFrame(
        {
            "policy": run["policy"].iloc[0],
            **summarise(run, references[0]),
            **(gain("lead", leader, run) if run is not leader else {}),
        }
        for run, leader in pairs
    )


def by_kind(runs: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Return each run's accuracy on each kind of question."""
    return pd.DataFrame(
        {"policy": run["policy"].iloc[0], "tokens": run["tokens"].mean()}
        | {f"{kind} (n={len(part)})": part["score"].mean() for kind, part in run.groupby("kind")}
        for run in runs
    )


def mask_overlap(records: pd.DataFrame) -> float:
    """Return the mean Jaccard overlap of the masks for two questions about one image."""
    overlaps = []
    for _, image in records.drop_duplicates(["image_digest", "question"]).groupby("image_digest"):
        masks = [set(kept.split()) for kept in image["kept"].head(20)]
        if pairs := list(combinations(masks, 2)):
            overlaps.append(np.mean([len(a & b) / len(a | b) for a, b in pairs]))
    return float(np.mean(overlaps)) if overlaps else math.nan
