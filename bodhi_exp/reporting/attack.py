"""The details of one attack, for a specialist."""

from collections.abc import Sequence

import pandas as pd

from bodhi_exp.attacks.base import Attack, FeatureAttack
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.conclusion import Finding
from bodhi_exp.attacks.scoring.examples import Example
from bodhi_exp.attacks.scoring.scores import LEAKS, NO_CONCLUSION, NOT_DETECTED, Score
from bodhi_exp.backbones.encoder import BackboneLayer
from bodhi_exp.backbones.onnx_file import Onnx
from bodhi_exp.backbones.plain import PlainBackbone
from bodhi_exp.pruning.baselines import KeepAll
from bodhi_exp.reporting.page import Block, Gallery, Table, Text
from bodhi_exp.reporting.words import CENTRALIZED, MEASURES, capital

_NAMES = {
    **MEASURES,
    **{f"{name}_region": f"{label}, sensitive regions" for name, label in MEASURES.items()},
    **{f"{name}_dropped": f"{label}, dropped cells" for name, label in MEASURES.items()},
    "top1_region": "top-1, same-photo region matching",
    "top1_region_mask_only": "top-1, same-photo region matching by the kept positions alone",
    "token_cosine": "cosine of the fitted tokens with the true ones",
    "balanced_accuracy": "balanced accuracy",
    "tpr_at_10": "TPR at 10% FPR",
    "tpr_at_1": "TPR at 1% FPR",
    "auc_question_only": "AUC from the question alone",
    "auc_mask_only": "AUC from the kept positions and their count alone",
}
_SCORE_COLUMNS = "figure", "value", "low", "high", "baseline", "lead", "lead low", "lead high"
_HAS_ADAPTERS = "The server gets the clients' adapters, unless paradigm.per_client is set."
_SENT = {
    "centralized": CENTRALIZED,
    "federated": "What is sent is adapter updates.",
    "split": f"What is sent is every position's activations at the cut. {_HAS_ADAPTERS}",
    "u_shaped": f"What is sent is every position's activations at the first cut. {_HAS_ADAPTERS}",
}
MARGIN = "The lead must stay above 0.02 for likeness, and above 0.5 dB for PSNR. Either shows a leak."
_BLUR = "A poor reconstruction is not privacy: the features may still pick their photograph out of a gallery."


def baseline_of(finding: Finding) -> str:
    """Return the sentences that say what an attack has to beat."""
    return f"{finding.attack.baseline} {MARGIN}" if finding.result.main.margin else finding.attack.baseline


def label_of(name: str, attack: Attack) -> str:
    """Return the words for one of an attack's scores."""
    return attack.labels.get(name) or MEASURES.get(name.removesuffix("_region"), name)


def _sentence(score: Score, attack: Attack) -> str:
    value, low, high = score.estimate
    interval = f" (95% interval {low:.3g} to {high:.3g})" if low <= high else ""
    measure = label_of(score.name, attack)
    return f"{measure} is {value:.3g}{interval}, against a baseline of {score.baseline:.3g}"


def smallest_print(finding: Finding) -> str:
    """Return the sentence that sums an eye chart up."""
    chart, smallest = finding.chart, finding.result.figures["smallest_read"]
    assert chart is not None
    least, greatest = chart["height"].min(), chart["height"].max()
    if smallest is None:
        return f"At no height up to {greatest:g} pixels does the server read half of the codes whole."
    floor = ", the smallest on the chart" if smallest == least else ""
    return f"The server reads print {smallest:g} pixels high{floor}."


def why_inconclusive(finding: Finding) -> str:
    """Return the reason for "no conclusion", as a clause."""
    if finding.works_undefended is None:
        return "there is no undefended model to compare with"
    if not finding.works_undefended:
        return "the attack does not beat its baselines on the undefended system"
    return finding.doubt or "too few images tell the two apart"


def ceiling_sentence(finding: Finding, scenario: Scenario) -> str:
    """Say what a clip and noise leave to any attack."""
    ceiling, name, count = finding.ceiling, finding.result.main.name, len(scenario.images)
    assert ceiling
    most = finding.ceilings.get(name, ceiling.on_success(1 / count))
    what = f"the chance of picking the image among {count:,}"
    if name in finding.ceilings:
        what = label_of(name, finding.attack)
    return (
        f"The clip and the noise give {ceiling.name} = {ceiling.distance:.3g} for all that is sent, so for any "
        f"attack on the image alone, {what} is at most {most:.3g} on average."
    )


def lead_of(finding: Finding, scenario: Scenario) -> list[str]:
    """Return the sentences that open an attack's details: its main score, its control and its conclusion."""
    result, control = finding.result, finding.controls.get(finding.result.main.name)
    lead = [f"On {result.images:,} images, {_sentence(result.main, finding.attack)}."]
    if result.chart is not None:
        lead.append(smallest_print(finding))
    if scenario.pipeline.is_defended and control:
        lead.append(f"Without the defence, {_sentence(control, finding.attack)}.")
    if finding.ceiling:
        lead.append(ceiling_sentence(finding, scenario))
    if finding.conclusion == NOT_DETECTED:
        lead.append(
            "Behind the defence, this attack no longer beats its baselines. That is no proof of privacy."
        )
    elif finding.conclusion == NO_CONCLUSION:
        credit = ", so no defence is credited" if scenario.pipeline.is_defended else ""
        lead.append(f"No conclusion: {why_inconclusive(finding)}{credit}.")
    further = (score for score in result.scores[1:] if score.name in finding.attack.highlights)
    lead += [f"{capital(_sentence(score, finding.attack))}." for score in further]
    if region := result.region:
        where = (
            "In same-photo region matching" if region.name == "top1_region" else "In the sensitive regions"
        )
        if count := result.metrics().get("images_with_region"):
            where += f", on the {count:,.0f} of the images that have such a region"
        lead.append(f"{where}, {_sentence(region, finding.attack)}: {finding.conclusion_of(region)}.")
    by_mask = result.metrics().get("top1_region_mask_only")
    if by_mask is not None and not isinstance(scenario.pipeline.policy, KeepAll):
        lead.append(f"The kept positions alone give {by_mask:.3g} there.")
    if result.log.attacker:
        lead.append(f"The attacker was {result.log.attacker}. A stronger one may exist.")
    if result.log.still_improving:
        lead.append("It was still improving when it stopped, so a greater effort would find more.")
    return lead


def setting_of(scenario: Scenario) -> list[str]:
    """Describe what the report's first page does not say of the client and the pictures."""
    encoder = scenario.pipeline.encoder
    lines = [_SENT[scenario.paradigm.name]] if scenario.on_vlm and scenario.paradigm.name in _SENT else []
    backbone = encoder.backbone if isinstance(encoder, BackboneLayer) else None
    if isinstance(backbone, PlainBackbone) and isinstance(backbone.module, Onnx):
        lines.append(f"The file is given {backbone.module.pixels}.")
    if count := len(set(scenario.identities.values())):
        lines.append(
            f"No attacker practises on a victim's identity, of which there are {count:,}, but to name it."
        )
    if scenario.queries > 1:
        lines.append(f"Each image is sent {scenario.queries} times, with fresh noise each time.")
    if scenario.recorded:
        has_adapter = scenario.vlm_pipeline.adapter
        model = "the run's final adapter" if has_adapter else "the untuned model, as no adapter was found"
        lines.append(f"The victims' activations come from a server's recording. The attacker has {model}.")
    return [*lines, "The attacker is never taught the right answer for a message that it is scored on."]


def example_gallery(examples: Sequence[Example]) -> Gallery:
    """Return two pictures of each victim, or three where the server picks a picture too."""
    picks, pictures = all(one.found for one in examples), []
    for one in examples:
        guess = f"The server read: {one.read or '(nothing)'}"
        pictures.append((f"The truth: {one.truth}", one.picture))
        if picks and one.found:
            pictures += [("What was sent", one.sent), (guess, one.found)]
        else:
            pictures.append((guess, one.sent))
    caption = "Each victim's picture, then what was sent. Dropped cells are grey; noise is not drawn."
    return Gallery("Examples", pictures, caption, columns=6 if picks else 4)


def details_of(name: str, finding: Finding, scenario: Scenario) -> list[Block]:
    """Return an attack's section: its result in sentences, and its scores. Its files begin with any `name`."""
    result, names, rows = finding.result, {**_NAMES, **finding.attack.labels}, []
    for score in result.scores:
        figures = [names.get(score.name, score.name), *score.estimate, score.baseline, *score.lead]
        row = dict(zip(_SCORE_COLUMNS, figures, strict=True))
        if scenario.pipeline.is_defended and score.name in finding.controls:
            row["undefended"] = finding.controls[score.name].estimate.value
        rows.append(row)
    paragraphs = [" ".join(lead_of(finding, scenario))]
    if isinstance(finding.attack, FeatureAttack):  # any other's stands on the first page
        paragraphs.append(finding.attack.threat)
    if finding.restored_share is not None:
        paragraphs[-1] += (
            f" A map learned on public images restores {finding.restored_share:.0%} of the tokens' variance."
        )
    if result.pictures and finding.conclusion != LEAKS:
        paragraphs.append(_BLUR)
    caption = " ".join([*result.notes, baseline_of(finding)])
    blocks: list[Block] = [
        Text(f"{finding.attack.title}: {finding.conclusion}", paragraphs),
        Table(f"{name}_scores".lstrip("_"), "Scores", pd.DataFrame(rows), caption),
    ]
    if result.pictures:
        labels = "Victim", "Reconstruction", "Baseline"
        pictures = [pair for row in result.pictures for pair in zip(labels, row, strict=True)]
        blocks.append(Gallery("Reconstructions", pictures, columns=9))
    if result.chart is not None:
        caption = "The shares of digits, and of whole six-digit codes, that are read at each height of the digits' ink."
        blocks.append(Table("eye_chart", "The eye chart", result.chart, caption))
    return blocks
