"""The report of one attack."""

from collections.abc import Mapping, Sequence

import pandas as pd

from bodhi_exp.attacks.base import Attack, Result
from bodhi_exp.attacks.scores import Score
from bodhi_exp.reporting.page import Block, Gallery, Page, Table, Text

LEAKS, NOT_DETECTED, NO_CONCLUSION = "leaks", "not detected", "no conclusion"
MEASURES = {"top1": "top-1", "psnr": "PSNR (dB)", "ssim": "SSIM", "auc": "AUC"}
_NAMES = {
    **MEASURES,
    **{f"{name}_region": f"{label}, sensitive regions" for name, label in MEASURES.items()},
    **{f"{name}_dropped": f"{label}, dropped cells" for name, label in MEASURES.items()},
    "psnr_unsteered": "PSNR (dB), the same decoder on a client that was not steered",
    "psnr_passive": "PSNR (dB), plain inversion of a client that was not steered",
    "token_cosine": "cosine of the fitted tokens with the true ones",
    "balanced_accuracy": "balanced accuracy",
    "tpr_at_10": "TPR at 10% FPR",
    "tpr_at_1": "TPR at 1% FPR",
    "auc_question_only": "AUC from the question alone",
    "auc_mask_only": "AUC from the kept positions and their count alone",
}
_SENT = {
    "centralized": "What is sent is the visual tokens and the question, to a server that holds the whole decoder.",
    "federated": "What is sent is adapter updates.",
    "split": "What is sent is every position's activations at the cut.",
    "u_shaped": "What is sent is every position's activations at the first cut.",
    "backbone": "What is sent is one layer of the backbone.",
}
LIMITS = [
    "A failed attack is no proof of privacy: a stronger one, or more public images, may succeed.",
    "A low PSNR is not privacy: features that decode to a blur can still pick their photograph out of a gallery.",
    "No result here is differential privacy.",
]
METHOD = (
    "95% intervals over the victims' images; they leave out the luck of the attacker's training. An attack works if "
    "its lead over the baseline stays above 0 across its interval, or above 0.5 dB for PSNR. The baseline is chance, "
    "or the mean public image."
)


def conclude(score: Score, undefended: Score | None) -> str:
    """A defence gets credit only against an attack that works without it, and is clearly weaker with it."""
    weakened = undefended and undefended.works and score.lead.high < undefended.lead.value
    return LEAKS if score.works else NOT_DETECTED if weakened else NO_CONCLUSION


def _sentence(score: Score) -> str:
    value, low, high = score.estimate
    interval = f" (95% interval {low:.3g} to {high:.3g})" if low <= high else ""
    measure = MEASURES.get(score.name.removesuffix("_region"), score.name)
    return f"{measure} is {value:.3g}{interval}, against a baseline of {score.baseline:.3g}"


def _lead(result: Result, controls: Mapping[str, Score], *, defended: bool) -> list[str]:
    lead = [f"On {result.images:,} images, {_sentence(result.main)}."]
    control = controls.get(result.main.name)
    if defended and control:
        lead.append(f"Without the defence, {_sentence(control)}.")
    conclusion = conclude(result.main, control)
    if conclusion == NO_CONCLUSION and control and control.works:
        lead.append("No conclusion: too few images tell the two apart, so no defence is credited.")
    elif conclusion == NO_CONCLUSION and control:
        lead.append(
            "No conclusion: the attack does not beat its baselines on the undefended system, so no defence is credited."
        )
    elif conclusion == NO_CONCLUSION:
        lead.append("No conclusion: there is no undefended model to compare with, so no defence is credited.")
    elif conclusion == NOT_DETECTED:
        lead.append(
            "Behind the defence, this attack no longer beats its baselines. That is no proof of privacy."
        )
    if region := result.region:
        lead.append(
            f"In the sensitive regions, {_sentence(region)}: {conclude(region, controls.get(region.name))}."
        )
    return lead


def attack_page(
    attack: Attack,
    result: Result,
    controls: Mapping[str, Score],
    *,
    place: str,
    setting: Sequence[str],
    defended: bool,
) -> Page:
    """`controls` are the undefended system's scores, and `setting` describes the defence."""
    rows = [
        {
            "figure": _NAMES.get(score.name, score.name),
            **dict(zip(("value", "low", "high"), score.estimate, strict=True)),
            "baseline": score.baseline,
            **dict(zip(("lead", "lead low", "lead high"), score.lead, strict=True)),
            **(
                {"undefended": controls[score.name].estimate.value}
                if defended and score.name in controls
                else {}
            ),
        }
        for score in result.scores
    ]
    blocks: list[Block] = [
        Text("Threat model", [attack.threat, *([_SENT[place]] if place in _SENT else [])], setting),
        Table("scores", "Scores", pd.DataFrame(rows), " ".join([*result.notes, METHOD])),
    ]
    if result.pictures:
        labels = "Victim", "Reconstruction", "Mean public image"
        pictures = [pair for row in result.pictures for pair in zip(labels, row, strict=True)]
        blocks.append(Gallery("Reconstructions", pictures, columns=6))
    blocks.append(Text("What this does not show", bullets=LIMITS))
    conclusion = conclude(result.main, controls.get(result.main.name))
    lead = _lead(result, controls, defended=defended)
    return Page(f"{attack.title}: {conclusion}", lead, blocks, "bad" if conclusion == LEAKS else "unsure")
