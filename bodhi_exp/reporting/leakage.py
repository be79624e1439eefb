"""The report of attacks on one client. Its first page is for someone who must decide, and details follow."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from bodhi_exp.attacks.attribute import Attribute
from bodhi_exp.attacks.base import FeatureAttack
from bodhi_exp.attacks.identity import Identity
from bodhi_exp.attacks.inversion import Inversion
from bodhi_exp.attacks.legibility import Legibility
from bodhi_exp.attacks.reidentify import Reidentify
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.conclusion import Finding
from bodhi_exp.attacks.scoring.examples import EXAMPLES
from bodhi_exp.attacks.scoring.gate import UNCREDITED, Rise
from bodhi_exp.attacks.scoring.scores import LEAKS, NO_CONCLUSION
from bodhi_exp.reporting.attack import (
    ceiling_sentence,
    details_of,
    example_gallery,
    setting_of,
    why_inconclusive,
)
from bodhi_exp.reporting.page import Block, Gallery, Page, Table, Text
from bodhi_exp.reporting.words import METHOD, listed, quantity

Findings = Mapping[str, Finding]

# What matters most to a reader comes first.
_USUAL = [kind.reveals for kind in (Inversion, Legibility, Identity, Attribute, Reidentify)]
_PAIRS = 6


def leakage_table(findings: Findings) -> pd.DataFrame:
    """Return each attack's conclusion and main score, beside its baseline and its score with no defence."""
    rows = []
    for name, finding in findings.items():
        score = finding.result.main
        control = finding.controls.get(score.name)
        rows.append(
            {
                "attack": name,
                "conclusion": finding.conclusion,
                "metric": score.name,
                **dict(zip(("value", "low", "high"), score.estimate, strict=True)),
                "baseline": score.baseline,
                "undefended": control.estimate.value if control else None,
            }
        )
    return pd.DataFrame(rows)


def _leaking(findings: Findings) -> list[Finding]:
    def rank(finding: Finding) -> int:
        return [*_USUAL, finding.attack.reveals].index(finding.attack.reveals)

    return sorted((finding for finding in findings.values() if finding.conclusion == LEAKS), key=rank)


def _only_in_regions(findings: Findings) -> bool:
    regions = [one.result.region for one in findings.values() if one.conclusion != LEAKS]
    return any(region and region.works for region in regions)


def _title(findings: Findings) -> str:
    abilities = list(dict.fromkeys(one.attack.in_words(one.result) for one in _leaking(findings)))
    if _only_in_regions(findings):
        abilities.append("make out the sensitive regions")
    if len(abilities) > 1:
        return f"A server can {', '.join(abilities[:-1])}, and {abilities[-1]}."
    if abilities:
        return f"A server can {abilities[0]}."
    if all(finding.conclusion == NO_CONCLUSION for finding in findings.values()):
        return "These attacks cannot tell whether anything leaks."
    return "No attack succeeded, which is no proof of privacy."


def _advice(findings: Findings, scenario: Scenario) -> str:
    revealed = {finding.attack.reveals for finding in _leaking(findings)}
    if not revealed and not _only_in_regions(findings):
        return (
            "What to do: do not call this private. Before you rely on it, try more pictures, a greater effort, "
            "and what was not tested."
        )
    if revealed & {Inversion.reveals, Legibility.reveals}:
        steps = ["protect these messages as you would the pictures themselves."]
    else:
        steps = ["do not treat what is sent as anonymous, and limit who can read it."]
    reads = any(one.attack.in_words(one.result).endswith(Legibility.reveals) for one in _leaking(findings))
    if (reads or Legibility.reveals in revealed) and scenario.pipeline.redaction is None:
        steps.append('To hide print, blank it before the encoder, as the defence "ocr" does.')
    if all(isinstance(finding.attack, FeatureAttack) for finding in findings.values()):
        steps.append("To give less away, compare later layers and stronger defences.")
    return f"What to do: {' '.join(steps)}"


def _lead(findings: Findings, scenario: Scenario, metrics: Mapping[str, Any]) -> list[str]:
    pipeline = scenario.pipeline
    defence = " ".join(pipeline.sentences()) or "There is no defence."
    lead = [
        f"The model is {pipeline.encoder.title}. It was tested on {len(scenario.images):,} pictures. {defence}"
    ]
    if count := metrics.get("images_repeated"):
        lead.append(f"{count:,} of the pictures given repeat an earlier one's pixels, and are left out.")
    unsure: dict[str, list[str]] = {}
    for finding in findings.values():
        if finding.conclusion == NO_CONCLUSION:
            unsure.setdefault(why_inconclusive(finding), []).append(finding.attack.title)
    credit = ", so no defence is credited" if pipeline.is_defended else ""
    lead += [f"No conclusion from {listed(titles)}: {reason}{credit}." for reason, titles in unsure.items()]
    stopped = [f.attack.reveals for f in findings.values() if f.conclusion not in (LEAKS, NO_CONCLUSION)]
    if stopped:
        lead.append(f"Behind the defence, the attacker failed to {listed(list(dict.fromkeys(stopped)))}.")
    lead += [ceiling_sentence(one, scenario) for one in findings.values() if one.ceilings]
    return [*lead, _advice(findings, scenario)]


def _evidence(name: str, finding: Finding) -> list[Block]:
    """Return what a reader can check by eye."""
    result = finding.result
    blocks: list[Block] = []
    if result.pictures:
        labels = "Original", "Redrawn by the server"
        pictures = [pair for row in result.pictures[:_PAIRS] for pair in zip(labels, row, strict=False)]
        blocks.append(Gallery("What the server sees", pictures, columns=6))
    if result.chart is not None:
        shares = pd.DataFrame({"Height of the print": result.chart["height"].map("{:g} pixels".format)})
        shares["Digits read"] = result.chart["digits"].map("{:.0%}".format)
        shares["Six-digit codes read whole"] = result.chart["codes"].map("{:.0%}".format)
        caption = (
            "Random codes were printed on the pictures. Guessing gets 10% of the digits, and no whole code."
        )
        blocks.append(Table(f"{name}_shares".lstrip("_"), "What the server reads", shares, caption))
        blocks.append(Gallery("", [(read, chart) for chart, read in result.readings]))
    if result.examples:
        blocks.append(example_gallery(result.examples[:EXAMPLES]))
    return blocks


def _cost(metrics: Mapping[str, Any], is_defended: bool) -> list[Block]:
    def share(name: str) -> str:
        return f"{metrics[name]:.0%} (95% interval {metrics[f'{name}_low']:.0%} to {metrics[f'{name}_high']:.0%})"

    lines = []
    if is_defended and "agreement" in metrics:
        lines.append(
            f"The model's {metrics['agreement_on']} stays the same for {share('agreement')} of the pictures. "
            f"A server that ignored the message would reach {metrics['agreement_baseline']:.0%}."
        )
    if "utility" in metrics:
        undefended = f", {metrics['utility_undefended']:.0%} with no defence" if is_defended else ""
        lines.append(
            f"A linear classifier gets {share('utility')} of your targets right{undefended}, on "
            f"{metrics['utility_images']:,} pictures. "
            f"Always naming the commonest gets {metrics['utility_baseline']:.0%}."
        )
    if metrics.get("bytes") is not None:
        plain = metrics.get("bytes_undefended", metrics["bytes"])
        against = f", against {plain:,.0f} with no defence" if plain != metrics["bytes"] else ""
        lines.append(f"A message takes {metrics['bytes']:,.0f} bytes{against}.")
    heading = "What the defence costs" if is_defended else "What is sent"
    return [Text(heading, [" ".join(lines)])] if lines else []


def _threat(findings: Findings, scenario: Scenario) -> str:
    others = [one.attack.threat for one in findings.values() if not isinstance(one.attack, FeatureAttack)]
    if others:
        return " ".join(others)
    if not scenario.oracle.can_query:
        knows = "It has other pictures with their messages, and cannot run the model."
    else:
        defence = " and of the defence" if scenario.pipeline.is_defended else ""
        knows = f"It has a copy of the model{defence}, and pictures like yours to practise on."
    return f"The attacker is the server, or anyone else who can read the messages. {knows}"


def _untested(findings: Findings, scenario: Scenario, metrics: Mapping[str, Any]) -> list[str]:
    attacks, pipeline = [finding.attack for finding in findings.values()], scenario.pipeline
    lines = []
    if all(isinstance(attack, FeatureAttack) for attack in attacks):
        if left_out := [one for one in _USUAL if all(attack.reveals != one for attack in attacks)]:
            lines.append(f"Whether a server can {', or '.join(left_out)}.")
        if scenario.queries == 1:
            lines.append("Many messages of one scene, as from a video, which give more away than one.")
    if pipeline.is_defended and metrics.keys().isdisjoint(["agreement", "utility"]):
        lines.append("Whether the model still works behind the defence.")
    stronger = "A stronger attacker may find more."
    if improving := [one.attack.title.lower() for one in findings.values() if one.result.log.still_improving]:
        stronger += f" Ours was still improving when it stopped, in {listed(improving)}."
    if pipeline.stages.has_mechanism or pipeline.stages.codec.noise:
        stronger += " No result here is differential privacy."
    return [*lines, stronger]


def gate_sentence(risen: Sequence[Rise]) -> str:
    """Say whether a result leaks more than the earlier one."""
    if not risen:
        return "No score is higher than in the earlier result, beyond chance."
    if any(one.score == UNCREDITED for one in risen):
        return (
            "It may leak more than the earlier result, as this defence is not shown to destroy information."
        )
    changes = [f"{quantity(one.score).words} from {one.earlier:.3g} to {one.now:.3g}" for one in risen]
    return f"It leaks more than the earlier result, beyond chance: {listed(changes)}."


def leakage_page(
    findings: Findings, scenario: Scenario, metrics: Mapping[str, Any], remarks: Sequence[str] = ()
) -> Page:
    """Return the report: what leaks, the evidence, the cost, the threat model, the limits, and then the details.

    Args:
        findings: By the names of their files. That of a run's only attack is "".
        remarks: Further sentences for the top of the page.
    """
    is_defended = scenario.pipeline.is_defended
    blocks: list[Block] = [
        *(block for name, finding in findings.items() for block in _evidence(name, finding)),
        *_cost(metrics, is_defended),
        Text("Threat model", [_threat(findings, scenario)]),
        Text("What was not tested", bullets=_untested(findings, scenario, metrics)),
        Text("Details", [METHOD], setting_of(scenario), starts_part=True),
    ]
    if "" not in findings:
        table = leakage_table(findings)
        blocks.append(Table("leakage", "Every attack", table, hidden=() if is_defended else ["undefended"]))
    for name, finding in findings.items():
        blocks += details_of(name, finding, scenario)
    return Page(
        _title(findings),
        [*_lead(findings, scenario, metrics), *remarks],
        blocks,
        "bad" if _leaking(findings) or _only_in_regions(findings) else "unsure",
    )
