"""`measure_leakage`: a user's own encoder and defence under attack, with no Hydra and no VLM."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from bodhi_exp.attacks.base import Attack
from bodhi_exp.attacks.effort import ATTACKS_VERSION, Effort
from bodhi_exp.attacks.goals.label import Labelling
from bodhi_exp.attacks.probing.utility import choose_target, probe
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.conclusion import Finding, measure
from bodhi_exp.attacks.selection import select_attacks
from bodhi_exp.backbones.plain import PlainBackbone
from bodhi_exp.backbones.stored import StoredFeatures
from bodhi_exp.client.spec import ClientSpec
from bodhi_exp.core.borrowing import Loan, modules_of
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.constraints import Count, CountOrZero, checked
from bodhi_exp.core.devices import choose_device
from bodhi_exp.core.progress import warn
from bodhi_exp.data.given import given_classes, given_photos
from bodhi_exp.data.photos import scale_metrics
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.reporting.folder import save_result
from bodhi_exp.reporting.leakage import leakage_page, leakage_table
from bodhi_exp.reporting.page import Page

_UNPAIRED = (
    "No attack works on the stored features, even with no defence. Are they in another order than the images? A "
    "folder's pictures are sorted by their paths. Features in a folder or a dict pair with the pictures by name."
)


@dataclass(frozen=True, repr=False, eq=False)
class LeakageResult(Mapping[str, Finding]):
    """Each attack's `conclusion` and `metrics` under its name, as in `result["reidentify"].conclusion`.

    Attributes:
        utility: A linear probe's accuracy on `targets`, behind the defence; None without targets.
        bytes: The size of one image's message, on average if they differ.
        table: One row for each attack.
        metrics: The overall figures, and each attack's as `ATTACK_KEY`.
    """

    utility: float | None
    bytes: float
    table: pd.DataFrame
    metrics: Mapping[str, Any]
    _findings: Mapping[str, Finding] = field(default_factory=dict)
    _page: Page = field(default_factory=lambda: Page("", []))

    def __getitem__(self, name: str) -> Finding:
        if name not in self._findings:
            raise KeyError(f"{name} was not run. These were: {', '.join(self)}.")
        return self._findings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._findings)

    def __len__(self) -> int:
        return len(self._findings)

    def __repr__(self) -> str:
        return "\n".join([*self._page.lead, self.table.round(3).to_string(index=False)])

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write `report.html` and its files, and return its path. `summary.html` is the same with no picture."""
        return save_result(Path(folder).expanduser(), self.metrics, self._page)


def _utility(scenario: Scenario, target: str) -> dict[str, float]:
    useful, plain = probe(scenario, target), probe(scenario.undefended, target)
    return useful.accuracy.named("utility") | {
        "utility_baseline": useful.baseline,
        "utility_undefended": plain.accuracy.value,
        "utility_images": useful.images,
    }


@torch.inference_mode(False)  # the attackers train, whatever the caller does
@checked
def measure_leakage(
    encoder: Any,
    images: Any,
    defence: Any = None,
    attacks: str | Attack | Sequence[str | Attack] | None = None,
    labels: Any = None,
    identities: Any = None,
    targets: Any = None,
    size: Count = 224,
    seed: CountOrZero = 0,
    device: str = "auto",
    effort: Effort = "standard",
) -> LeakageResult:
    """Attack an encoder's features behind a defence, and without it. A failed attack is no proof of privacy.

    Args:
        encoder: A module or function from a float batch (B, 3, size, size) in [0, 1] to (B, C, h, w),
            (B, tokens, dim) or (B, dim). It runs in evaluation mode, and is left as it was. Or stored features,
            but not for re-identification or legibility: a folder of files or a dict, named as the pictures are, or an
            array with one row for each image.
        images: A folder, whose pictures are taken in the sorted order of their paths, or a list of paths or
            PIL images.
        defence: A module or function on the encoder's output. It may be random, and may change the shape or type.
        attacks: From "reidentify", "inversion", "legibility", "attribute" and "identity"; by default all that the
            arguments allow. Or attacks of your own, whose classes subclass one of `bodhi_exp.attacks.goals`.
        labels: Each image's class of the attribute to hide. None marks one that is not known.
        identities: Who is in each image, for the identity attack. If each identity has one label, that attack is
            also scored within labels. In the others, no identity is both the attacker's and a victim.
        targets: Each image's class for the task that the features are for.
        device: Where a module runs, and where a function gets its input.
        effort: "quick", "standard" or "thorough": what inversion and legibility may spend.
    """
    photos, place = given_photos(images), choose_device(str(device))
    given = {"labels": labels, "targets": targets, "identities": identities}
    classes = {
        name: given_classes(values, name, len(photos)) for name, values in given.items() if values is not None
    }
    facts = {"label": classes.get("labels"), "target": classes.get("targets")}
    questions = [
        Question(str(row), photo, attributes={name: v[row] for name, v in facts.items() if v})
        for row, photo in enumerate(photos)
    ]
    contents = [question.content for question in questions]
    model = (
        PlainBackbone(encoder, size, str(place))
        if callable(encoder)
        else StoredFeatures.of(encoder, photos, place)
    )
    pipeline = ClientSpec(encoder=model, mechanism=defence).pipeline(Cache(), place, seed)
    people = {
        content: who for content, who in zip(contents, classes.get("identities", ()), strict=False) if who
    }
    scenario = Scenario(pipeline, questions, identities=people)
    chosen = select_attacks(attacks, scenario, size, effort)
    target = None if targets is None else choose_target(scenario, "target")

    with Loan(modules_of(defence), evaluate=False):
        findings = {name: measure(attack, scenario) for name, attack in chosen.items()}
        metrics: dict[str, Any] = {
            "model": pipeline.encoder.title,
            "effort": effort,
            "attacks_version": ATTACKS_VERSION,
            "images": len(scenario.images),
            "images_repeated": len(photos) - len(scenario.images),
            "identities": len(set(people.values())),
            "bytes": scenario.mean_bytes,
            "bytes_undefended": scenario.undefended.mean_bytes,
            **scale_metrics(photos),
            **(_utility(scenario, target) if target else {}),
        }
    for name, finding in findings.items():
        metrics |= {f"{name}_{key}": value for key, value in finding.metrics.items()}

    remarks = []
    infers = any(isinstance(attack, Labelling) for attack in chosen.values())
    if labels is not None and not infers and "identity_top1_within_class" not in metrics:
        remarks.append("The labels were not used, as attribute is not among the attacks.")
    if effort != "standard" and all(getattr(attack, "effort", None) != effort for attack in chosen.values()):
        remarks.append(
            "The effort was not used, as neither inversion nor legibility is named among the attacks."
        )
    works_undefended = any(finding.metrics["works_undefended"] for finding in findings.values())
    if not callable(encoder) and not works_undefended:
        remarks.append(_UNPAIRED)
        warn(_UNPAIRED)
    page = leakage_page(findings, scenario, metrics, remarks)
    return LeakageResult(
        metrics.get("utility"), metrics["bytes"], leakage_table(findings), metrics, findings, page
    )
