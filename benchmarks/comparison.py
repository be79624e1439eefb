"""What `compare_defences` saves over one `measure_leakage` for each defence."""

from collections.abc import Iterator
from functools import partial

import bodhi_exp
from benchmarks.common import Row, seconds
from benchmarks.leakage import noise, pictures, resnet


def measure() -> Iterator[Row]:
    given, options = (resnet("resnet18"), pictures()), {"layer": "layer2", "effort": "quick"}
    defences = {
        "int8": "int8",
        "int4": "int4",
        **{f"noise {scale}": noise(scale) for scale in (0.25, 0.5, 1)},
    }
    apart = sum(
        seconds(partial(bodhi_exp.measure_leakage, *given, one, **options)) for one in defences.values()
    )
    together = seconds(partial(bodhi_exp.compare_defences, *given, defences, **options))
    detail = f"{together:.0f} s, {apart:.0f} s"
    yield Row("A comparison of five defences, share of five calls", together / apart, 0.6, False, detail)
