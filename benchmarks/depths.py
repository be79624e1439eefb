"""Draws the README's picture: what a server redraws and reads of one photograph, at each depth of ResNet-18.

make picture                                # saves outputs/depths.jpg
make picture ARGS=docs/images/depths.jpg    # replaces the manual's copy
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from benchmarks.seeing import MODELS
from bodhi_exp.attacks.inversion import Inversion
from bodhi_exp.attacks.legibility import Legibility
from bodhi_exp.attacks.scenario import Scenario, requests_of
from bodhi_exp.client.spec import ClientSpec
from bodhi_exp.core.cache import Cache
from bodhi_exp.core.devices import choose_device
from bodhi_exp.core.streams import stream
from bodhi_exp.data.charts import Charted, PrintedCode, standard_chart
from bodhi_exp.data.sample import Sample
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.data.vqa.selection import questions_or_photos

_CHIN = 0.4  # of the photograph's height
_RIGHT = {"color": "black", "fontweight": "bold"}
_WRONG = {"color": "#d62728", "bbox": {"facecolor": "#fde3e3", "edgecolor": "none", "pad": 0.6}}


@dataclass(frozen=True)
class Panel:
    """A picture of shape (3, rows, columns), and the codes that are written under it."""

    title: str
    pixels: Tensor
    caption: str
    codes: Sequence[str]


def codes_below_the_face() -> list[PrintedCode]:
    """Return the first random eye chart that leaves the astronaut's face free, from its top line down."""
    charts = (standard_chart(stream(number, "figure")) for number in count())
    chart = next(chart for chart in charts if all(code.place.top > _CHIN for code in chart))
    return sorted(chart, key=lambda code: code.place.top)


def attacked(
    client: ClientSpec, victim: Question, public: Sequence[Question], codes: Sequence[PrintedCode]
) -> Panel:
    """Redraw and read one message. The reader is told where the codes lie, and not what they say."""
    scenario = Scenario(client.pipeline(Cache(), choose_device("auto"), 0), [victim, *public])
    view = scenario.view(requests_of(public), scenario.intercept([victim]))
    (redrawn,) = Inversion().guesses(view, [victim], scenario.seed)
    (read,) = Legibility().read(view, [[code.place for code in codes]])
    return Panel(f"Redrawn from {client.layer}", redrawn, "The server reads", read)


def _write_codes(axis: Axes, codes: Sequence[str], truths: Sequence[str]) -> None:
    for line, (code, truth) in enumerate(zip(codes, truths, strict=True)):
        for place, (digit, true_digit) in enumerate(zip(code, truth, strict=True)):
            style = _RIGHT if digit == true_digit else _WRONG
            across, up = 0.3 + 0.08 * place, 0.66 - 0.19 * line
            axis.text(across, up, digit, ha="center", va="center", family="monospace", size=14, **style)


def figure_of(panels: Sequence[Panel]) -> Figure:
    """Draw the panels side by side. A digit is red where it differs from the first panel's."""
    figure = Figure(figsize=(2.3 * len(panels), 3.9), layout="constrained")
    pictures, texts = figure.subplots(2, len(panels), height_ratios=(1.75, 1))
    for panel, above, below in zip(panels, pictures, texts, strict=True):
        above.imshow(panel.pixels.permute(1, 2, 0).clamp(0, 1).numpy(force=True))
        above.set_title(panel.title, size=13)
        below.text(0.5, 0.9, panel.caption, ha="center", va="center", size=13)
        _write_codes(below, panel.codes, panels[0].codes)
        above.set_axis_off()
        below.set_axis_off()
    return figure


def main(path: Path) -> None:
    """Attack each layer with the other seven built-in photographs, print what is read, and save the picture."""
    path.parent.mkdir(parents=True, exist_ok=True)
    astronaut, *public = questions_or_photos(Sample())
    codes = codes_below_the_face()
    victim = replace(astronaut, photo=Charted.on(astronaut.photo, codes))
    printed = [code.text for code in codes]
    panels = [Panel("On the device", Inversion().pixels([victim])[0], "Printed", printed)]
    print(f"Printed: {' '.join(printed)}", flush=True)
    backbone, layers = MODELS["resnet18"]
    for layer in layers:
        panels.append(attacked(ClientSpec(encoder=backbone, layer=layer), victim, public, codes))
        print(f"{layer}:  {' '.join(panels[-1].codes)}", flush=True)
    figure_of(panels).savefig(path, dpi=130, pil_kwargs={"quality": 90})
    print(f"The picture is {path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", type=Path, nargs="?", default=Path("outputs/depths.jpg"))
    main(parser.parse_args().path)
