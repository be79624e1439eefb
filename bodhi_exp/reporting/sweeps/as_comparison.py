"""A sweep of attacks, or of comparisons, as one comparison."""

from collections import defaultdict
from itertools import chain
from typing import Any

from bodhi_exp.attacks.scoring.gate import TERMS, attacks_in
from bodhi_exp.reporting.comparison.table import KEYS, Compared, row_settings
from bodhi_exp.reporting.folder import Row
from bodhi_exp.reporting.sweeps.results import CellResult, Sweep

_LAYERS = "layer", "attack.layer"
_NO_DEFENCE = ("seed", "attack", "against", "layers", "compare", *_LAYERS)
_OF_THE_CLIENT = "agreement", "bytes"


def _defence(cell: CellResult) -> str:
    return " ".join(f"{key}={value}" for key, value in cell.varied.items() if key not in _NO_DEFENCE)


def _rows(cell: CellResult) -> list[Row]:
    if cell.rows:
        rows, defence = [], _defence(cell)
        for row in cell.rows:
            strength = ", ".join(filter(None, [str(row.settings.get("strength", "")), defence]))
            rows.append(Row({**row.settings, "strength": strength}, row.metrics))
        return rows
    figures: dict[str, Any] = {**cell.metrics, **cell.terms}
    name = str(figures.get("attack_title", "")).lower().replace("-", "").replace(" ", "_")
    layer = next((cell.varied[key] for key in _LAYERS if key in cell.varied), None)
    settings = row_settings(layer, _defence(cell), cell.varied.get("seed", ""))
    own = {key: value for key, value in figures.items() if key.startswith(_OF_THE_CLIENT)}
    return [Row(settings, own | {f"{name}_{key}": value for key, value in figures.items()})]


def as_comparison(sweep: Sweep) -> Compared | None:
    """Return the finished cells' clients, if there are several, and all met the same attacks on the same pictures."""
    merged: dict[tuple[str, ...], Row] = {}
    terms = defaultdict(set)
    finished = [cell for cell in sweep.cells if cell.status == "FINISHED"]
    for row in chain.from_iterable(map(_rows, finished)):
        attacks = attacks_in(row.metrics)
        if not attacks:
            return None
        for name, metrics in attacks.items():
            terms[name].add(tuple(map(metrics.get, TERMS)))
        key = tuple(str(row.settings[name]) for name in (*KEYS, "seed"))
        # One cell for each attack.
        merged[key] = Row(row.settings, {**merged.get(key, row).metrics, **row.metrics})
    is_whole = all(attacks_in(row.metrics).keys() == terms.keys() for row in merged.values())
    if not is_whole or any(len(one) > 1 for one in terms.values()) or len({key[:-1] for key in merged}) < 2:
        return None
    compared = Compared(list(merged.values()))
    has_rows = any(cell.rows for cell in sweep.cells)
    return compared if has_rows or compared.utility else None
