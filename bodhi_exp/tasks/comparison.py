"""`compare_defences`: layers, defences and seeds under the same attacks, from Python."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure

from bodhi_exp.attacks.base import Attack
from bodhi_exp.attacks.comparison import Comparison
from bodhi_exp.attacks.effort import Effort
from bodhi_exp.attacks.probing.utility import choose_target
from bodhi_exp.attacks.selection import select_attacks
from bodhi_exp.backbones.encoder import title_of
from bodhi_exp.client.evaluator import Evaluator
from bodhi_exp.core.borrowing import Loan, modules_of
from bodhi_exp.core.constraints import Count, CountOrZero, Size, checked
from bodhi_exp.core.errors import require
from bodhi_exp.core.progress import console
from bodhi_exp.mechanisms.noise import Noise
from bodhi_exp.reporting.comparison.page import comparison_page, readable
from bodhi_exp.reporting.comparison.plot import comparison_figure
from bodhi_exp.reporting.comparison.table import UNDEFENDED, Compared, row_settings
from bodhi_exp.reporting.folder import Row, save_result
from bodhi_exp.reporting.page import Page, render_fragment
from bodhi_exp.tasks.study import Study, agreement_for


@dataclass(frozen=True, repr=False, eq=False)
class ComparisonResult:
    """What each layer and defence costs and gives away.

    Attributes:
        metrics: The figures that all rows share, such as the number of images.
    """

    metrics: Mapping[str, Any]
    _compared: Compared
    _page: Page

    @property
    def table(self) -> pd.DataFrame:
        """A row for each layer and defence, with the means over the seeds and their intervals."""
        return self._compared.table

    @property
    def by_seed(self) -> pd.DataFrame:
        """The same with a row for each seed."""
        return pd.DataFrame({**row.settings, **row.metrics} for row in self._compared.rows)

    def plot(self) -> Figure:
        """Return utility against each attack's score."""
        return comparison_figure(self._compared)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write `report.html`, `comparison.csv`, `comparison.tex` and the plot, and return the report's path."""
        return save_result(Path(folder).expanduser(), self.metrics, self._page, self._compared.rows)

    def __repr__(self) -> str:
        table = readable(self._compared, self._compared.main_leaks).to_string(index=False)
        return "\n".join([self._page.title, *self._page.lead, table])

    def _repr_html_(self) -> str:
        return render_fragment(self._page)


def _by_name(defences: Any) -> dict[str, Any]:
    if not isinstance(defences, Mapping):
        names = [defences] if isinstance(defences, str) else defences
        are_names = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
        require((are_names, 'defences must be names, or a dict such as {"int4": "int4", "mine": function}.'))
        defences = dict(zip(names, names, strict=True))
    named = {str(name): defence for name, defence in defences.items()}
    own = named.pop(UNDEFENDED, None)
    problem = f'The row named "{UNDEFENDED}" has no defence: give yours another name.'
    require((own is None or (isinstance(own, str) and own == UNDEFENDED), problem))
    return named


def _with_utility(metrics: Mapping[str, Any], has_targets: bool) -> dict[str, Any]:
    """`measure_leakage` calls the probe's accuracy `utility`. Nothing is timed here."""
    renamed = {}
    for name, value in metrics.items():
        if name.startswith("accuracy"):
            if has_targets:
                renamed[name.replace("accuracy", "utility", 1)] = value
        elif name != "client_seconds":
            renamed[name] = value
    return renamed


@torch.inference_mode(False)  # the attackers train, whatever the caller does
@checked
def compare_defences(
    encoder: Any,
    images: Any,
    defences: Any = ("int8", "int4"),
    layers: str | Sequence[str] | None = None,
    seeds: Count = 1,
    *,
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
) -> ComparisonResult:
    """Attack each layer behind each defence, and with none. The other arguments are `measure_leakage`'s.

    Args:
        defences: Each one by the name of its row, or a list of built-in ones' names.
        layers: Where the model is cut. `layer` gives just one.
        seeds: How many seeds each row is measured with, counting up from `seed`.
    """
    require((layers is None or layer is None, "Give either layers or layer, and not both."))
    cuts = [layer] if layers is None else [layers] if isinstance(layers, str) else list(dict.fromkeys(layers))
    require((cuts, "layers is empty: name at least one, or leave it out."))
    facts = {"labels": labels, "targets": targets, "identities": identities}
    study, named = Study.of(encoder, images, facts, size, name, device), _by_name(defences)
    # All are built first, so that a wrong one is refused before hours are spent.
    clients = {(cut, key): study.client(cut, one) for cut in cuts for key, one in named.items()}
    for cut in cuts:
        study.check_room(study.client(cut, None))
    plains = {cut: study.scenario(study.client(cut, None), seed) for cut in cuts}
    for client in clients.values():
        study.scenario(client, seed)
    first = plains[cuts[0]]
    chosen = select_attacks(attacks, first, study.side, effort)
    target = None if targets is None else choose_target(first, "target")

    rows: list[Row] = []
    with Loan(modules_of(list(named.values())), evaluate=False):
        for cut in cuts:
            agrees = agreement_for(plains[cut], agreement)
            for number in range(seed, seed + seeds):
                plain = replace(plains[cut], pipeline=replace(plains[cut].pipeline, seed=number))
                comparison = Comparison(plain, chosen, Evaluator(study.questions), target, 0, agrees)
                for key in (UNDEFENDED, *named):
                    settings = row_settings(cut, key, number)
                    console.print(
                        f"Row {len(rows) + 1} of {len(cuts) * seeds * (len(named) + 1)}: {Row(settings, {}).name}"
                    )
                    if key == UNDEFENDED:
                        control = comparison.control()
                        metrics = control.row
                    else:
                        client = clients[cut, key]
                        scenario = comparison.scenario_of(study.scenario(client, number).pipeline)
                        metrics = comparison.row(
                            scenario,
                            client.mechanism if isinstance(client.mechanism, Noise) else None,
                            control,
                        )
                    rows.append(Row(settings, _with_utility(metrics, target is not None)))

    shared = study.metrics(first, effort) | {
        "model": title_of([one.pipeline.encoder for one in plains.values()])
    }
    setting = [f"The model is {shared['model']}. It was tested on {shared['images']:,} pictures."]
    threats = [f"{attack.title}. {attack.threat}" for attack in chosen.values()]
    compared = Compared(rows)
    page = comparison_page(
        compared, "comparison", setting + study.remarks(chosen, effort, rows[0].metrics), threats
    )
    return ComparisonResult(shared, compared, page)
