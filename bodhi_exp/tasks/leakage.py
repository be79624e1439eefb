"""`measure_leakage`: a user's own encoder and defence under attack, with no Hydra and no VLM."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure

from bodhi_exp.attacks.base import Attack
from bodhi_exp.attacks.effort import Effort
from bodhi_exp.attacks.probing.utility import choose_target, probe
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.conclusion import Finding, measure
from bodhi_exp.attacks.scoring.gate import attacks_in, rises
from bodhi_exp.attacks.selection import select_attacks
from bodhi_exp.core.borrowing import Loan, modules_of
from bodhi_exp.core.constraints import CountOrZero, Size, checked
from bodhi_exp.core.errors import require
from bodhi_exp.reporting.folder import save_result, saved_metrics
from bodhi_exp.reporting.leakage import leakage_page, leakage_table
from bodhi_exp.reporting.leakage_figure import leakage_figure
from bodhi_exp.reporting.page import Page, render_fragment
from bodhi_exp.tasks.study import Study, agreement_for


@dataclass(frozen=True, repr=False, eq=False)
class LeakageResult(Mapping[str, Finding]):
    """Each attack's `conclusion` and `metrics` under its name, as in `result["reidentify"].conclusion`.

    Attributes:
        agreement: With `layer`, how often the model's answer is the one that it gives undefended; else None.
        utility: A linear probe's accuracy on `targets`, behind the defence; None without targets.
        bytes: The size of one image's message, on average if they differ.
        table: One row for each attack.
        metrics: The overall figures, and each attack's as `ATTACK_KEY`.
    """

    agreement: float | None
    utility: float | None
    bytes: float
    table: pd.DataFrame
    metrics: Mapping[str, Any]
    _findings: Mapping[str, Finding]
    _page: Page
    _is_defended: bool

    def __getitem__(self, name: str) -> Finding:
        if name not in self._findings:
            raise KeyError(f"{name} was not run. These were: {', '.join(self)}.")
        return self._findings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._findings)

    def __len__(self) -> int:
        return len(self._findings)

    def __repr__(self) -> str:
        return "\n".join([self._page.title, *self._page.lead, self.table.round(3).to_string(index=False)])

    def _repr_html_(self) -> str:
        return render_fragment(self._page)

    def plot(self) -> Figure:
        """Return each attack's score with and without the defence, and any eye chart."""
        return leakage_figure(self._findings, self._is_defended)

    def worse_than(self, earlier: "LeakageResult | str | os.PathLike[str]") -> list[str]:
        """Return the attacks that now score higher beyond chance, than in a result or its saved folder.

        It raises unless both had the same pictures, attacks, effort and size.
        """
        is_result, is_path = isinstance(earlier, LeakageResult), isinstance(earlier, str | os.PathLike)
        require(
            (
                is_result or is_path,
                f"worse_than got a {type(earlier).__name__}: give a result, or its folder.",
            )
        )
        before = (
            earlier.metrics if isinstance(earlier, LeakageResult) else saved_metrics(earlier, "worse_than")
        )
        titles = {finding.attack.title for finding in self.values()}
        dropped = [
            one["attack_title"] for one in attacks_in(before).values() if one["attack_title"] not in titles
        ]
        found = rises(self.metrics, before)
        require((not dropped, f"The earlier result also has {', '.join(dropped)}: run the same attacks."))
        return list(dict.fromkeys(rise.attack for rise in found))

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
    size: Size | None = None,
    seed: CountOrZero = 0,
    device: str = "auto",
    effort: Effort = "standard",
    layer: str | None = None,
    agreement: Any = "auto",
    name: str | None = None,
) -> LeakageResult:
    """Attack an encoder's features behind a defence, and without it. A failed attack is no proof of privacy.

    Args:
        encoder: A module or function from a float batch (B, 3, height, width) in [0, 1] to (B, C, h, w),
            (B, tokens, dim) or (B, dim). It runs in evaluation mode, and is left as it was. Or an ONNX file's path.
            Or stored features, but not for re-identification or legibility: a folder of files or a dict, named as
            the pictures are, or an array with one row for each image.
        images: A folder, whose pictures are taken in the sorted order of their paths, or a list of paths or
            PIL images.
        defence: A module or function on the encoder's output. It may be random, and may change the shape or type.
            Or a built-in codec's or redaction's name, such as "int4" or "ocr", any component, or a list of these.
        attacks: From "reidentify", "inversion", "legibility", "attribute" and "identity"; by default all that the
            arguments allow. Or attacks of your own, whose classes subclass one of `bodhi_exp.attacks.goals`.
        labels: Each image's class of the attribute to hide. None marks one that is not known.
        identities: Who is in each image, for the identity attack. If each identity has one label, that attack is
            also scored within labels. In the others, no identity is both the attacker's and a victim.
        targets: Each image's class for the task that the features are for.
        size: The input's side, or its height and width. None is an ONNX file's own, or else 224.
        device: Where a module runs, and where a function gets its input.
        effort: "quick", "standard" or "thorough": what inversion and legibility may spend.
        layer: The submodule, or the ONNX tensor, whose output is sent. The rest of the model is the server's.
        agreement: What the model's answer is: "class", "embedding", "auto" to tell from the model, or a function
            from its defended and its undefended output for one image to whether they agree.
        name: What the report calls the model.
    """
    facts = {"labels": labels, "targets": targets, "identities": identities}
    study = Study.of(encoder, images, facts, size, name, device)
    client = study.client(layer, defence)
    study.check_room(client)
    scenario = study.scenario(client, seed)
    chosen = select_attacks(attacks, scenario, study.side, effort)
    target = None if targets is None else choose_target(scenario, "target")

    with Loan(modules_of(defence), evaluate=False):
        agrees = agreement_for(scenario.undefended, agreement)
        metrics = study.metrics(scenario, effort) | (agrees.metrics(scenario) if agrees else {})
        findings = {key: measure(attack, scenario) for key, attack in chosen.items()}
        metrics |= {"bytes": scenario.mean_bytes, "bytes_undefended": scenario.undefended.mean_bytes}
        metrics |= _utility(scenario, target) if target else {}
    for attack, finding in findings.items():
        metrics |= {f"{attack}_{key}": value for key, value in finding.metrics.items()}

    page = leakage_page(findings, scenario, metrics, study.remarks(chosen, effort, metrics))
    figures = metrics.get("agreement"), metrics.get("utility"), metrics["bytes"]
    return LeakageResult(
        *figures, leakage_table(findings), metrics, findings, page, scenario.pipeline.is_defended
    )
