"""The report of `measure_leakage`: several attacks on one defence."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.conclusion import LEAKS, NO_CONCLUSION, Finding
from bodhi_exp.reporting.attack import (
    LIMITS,
    METHOD,
    baseline_of,
    lead_of,
    score_blocks,
    setting_of,
    smallest_print,
)
from bodhi_exp.reporting.page import Block, Page, Table, Text


def leakage_table(findings: Mapping[str, Finding]) -> pd.DataFrame:
    """Return each attack's conclusion and main score, beside its baseline and its score with no defence."""
    return pd.DataFrame(
        {
            "attack": name,
            "conclusion": finding.conclusion,
            "metric": (score := finding.result.main).name,
            **dict(zip(("value", "low", "high"), score.estimate, strict=True)),
            "baseline": score.baseline,
            "undefended": finding.controls[score.name].estimate.value,
        }
        for name, finding in findings.items()
    )


def leakage_page(
    findings: Mapping[str, Finding], scenario: Scenario, metrics: Mapping[str, Any], remarks: Sequence[str]
) -> Page:
    """Return the report of several attacks on one client: a table of all, and then a section for each."""
    defended = scenario.pipeline.is_defended
    lead = [
        f"{metrics['model']} on {metrics['images']:,} images: a message takes {metrics['bytes']:,.0f} bytes"
        + (
            f", against {metrics['bytes_undefended']:,.0f} with no defence."
            if defended
            else ", with no defence."
        )
    ]
    if "utility" in metrics:
        lead.append(
            f"A linear probe's accuracy on {metrics['utility_images']:,} targets is "
            f"{metrics['utility']:.2f} (95% interval "
            f"{metrics['utility_low']:.2f} to {metrics['utility_high']:.2f}). It is "
            f"{metrics['utility_undefended']:.2f} with no defence, and "
            f"{metrics['utility_baseline']:.2f} for the commonest class."
        )
    if count := metrics["images_repeated"]:
        lead.append(f"{count:,} of the images given repeat an earlier one's pixels, and are left out.")
    if count := metrics["identities"]:
        lead.append(
            f"The {count:,} identities keep the attacker's images apart from the victims'"
            + (", in all but the identity attack." if "identity" in findings else ". None is guessed.")
        )
    lead += [smallest_print(finding) for finding in findings.values() if finding.chart is not None]
    for name, finding in findings.items():
        if finding.result.log.still_improving:
            lead.append(f"The attacker of {name} was still improving, so a greater effort would find more.")
    doubts = [one.doubt for one in findings.values() if one.doubt and one.conclusion == NO_CONCLUSION]
    lead += [f"The defence gets no credit, as {doubt}." for doubt in dict.fromkeys(doubts) if defended]
    blocks: list[Block] = [
        Table("leakage", "Every attack", leakage_table(findings), METHOD),
        Text("The client", bullets=setting_of(scenario)),
    ]
    for name, finding in findings.items():
        blocks.append(
            Text(
                f"{finding.attack.title}: {finding.conclusion}",
                [*lead_of(finding, scenario), finding.attack.threat],
            )
        )
        table, *pictures = score_blocks(finding, scenario)
        assert isinstance(table, Table)
        blocks += [
            replace(
                table,
                name=f"{name}_scores",
                caption=" ".join([*finding.result.notes, baseline_of(finding)]),
            ),
            *pictures,
        ]
    blocks.append(Text("What this does not show", bullets=LIMITS))
    leaking = [finding.attack.title.lower() for finding in findings.values() if finding.conclusion == LEAKS]
    title = (
        f"The features leak to {', '.join(leaking)}"
        if leaking
        else "No attack succeeded, which is no proof of privacy"
    )
    return Page(title, [*lead, *remarks], blocks, "bad" if leaking else "unsure")
