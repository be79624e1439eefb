"""Legibility, an eye chart for encoders: how small a printed code can the server read?"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice, tee
from typing import Annotated, ClassVar

import numpy as np
from PIL import Image

from bodhi_exp.attacks.base import FeatureAttack, Result
from bodhi_exp.attacks.effort import Effort
from bodhi_exp.attacks.generated import scenes, with_codes
from bodhi_exp.attacks.scenario import Scenario, requests_of
from bodhi_exp.attacks.scoring.chart_scores import chart_result
from bodhi_exp.attacks.secrets.digit_reader import reader_for
from bodhi_exp.attacks.view import AttackerView
from bodhi_exp.backbones.encoder import frame_of
from bodhi_exp.client.pipeline import Request
from bodhi_exp.core.constraints import at_least
from bodhi_exp.core.geometry import Grid
from bodhi_exp.core.streams import stream
from bodhi_exp.data.charts import Place, PrintedCode, crowded_chart, standard_chart

_FITTED_ON = 48
_FEWEST_CELLS = 16  # with fewer, the codes of a crowded chart would drown each other


@dataclass(frozen=True, kw_only=True)
class Legibility(FeatureAttack):
    """Prints six-digit codes of four heights on the victims' pictures, and reads them from the messages.

    Args:
        side: Heights are given in pixels of a picture whose shorter side has so many. None is the input of a
            user's own encoder, or else 224.
    """

    side: Annotated[int, at_least(8)] | None = None
    effort: Effort = "standard"

    title = "Legibility"
    reveals = "read print"
    threat = (
        "The attacker sees the features that are sent, and is told where each printed digit lies. It runs the client, "
        "with its defence, on codes of its own in other scenes, and trains a reader on those."
    )
    baseline = "The codes are random, so the baseline is exact: one digit in ten."
    labels: ClassVar[Mapping[str, str]] = {
        "digits": "the share of digits read",
        "codes": "the share of codes read whole",
        "digits_largest": "the share of the largest digits read",
    }
    highlights = ("codes",)
    reads_recordings = False

    def strength(self, scenario: Scenario) -> dict[str, str | float]:
        side = self._side(frame_of(scenario.pipeline.encoder))
        return {"budget_share": scenario.oracle.budget_share(self.effort), "chart_side": side}

    def in_words(self, result: Result) -> str:
        smallest = result.figures["smallest_read"]
        return "read some printed digits" if smallest is None else f"read print {smallest:g} pixels high"

    def _side(self, frame: Grid) -> int:
        return self.side or max(min(frame), 8)

    def _canvas(self, frame: Grid) -> Grid:
        """Finer than the encoder's input, as a camera's own pictures are, which is what a redaction sees."""
        side = self._side(frame)
        zoom = min(2 * side, max(side, 896)) / min(frame)
        return round(zoom * frame[0]), round(zoom * frame[1])

    def _practice(self, view: AttackerView, count: int) -> Iterator[tuple[Request, list[PrintedCode]]]:
        message = view.intercepted[0]
        crowded = message.grid[0] * message.grid[1] >= _FEWEST_CELLS
        for source, scene, rng in scenes(view.public, count, self._canvas(view.frame), "chart"):
            codes = list(crowded_chart(rng, view.frame)) if crowded else standard_chart(rng, view.frame)
            yield with_codes(source, scene, codes), codes

    def read(self, view: AttackerView, places: Sequence[Sequence[Place]]) -> list[list[str]]:
        """Play the attacker: return the code in each of the places on each intercepted chart."""
        budget = view.budget(self.effort)
        charts = self._practice(view, budget.practice)
        earliest = list(islice(charts, _FITTED_ON))
        first, second = tee(chain(earliest, charts))
        messages = view.practise(request for request, _ in first)
        practice = zip(messages, (codes for _, codes in second), strict=True)
        some = list(islice(practice, len(earliest)))
        pictures = (request.load() for request, _ in earliest)
        examples, intercepted = [message for message, _ in some], view.restored(view.intercepted)
        reader = reader_for(examples, pictures, intercepted[0], chain(some, practice), budget, view.device)
        view.log.describe("a reader that practised on generated pictures", reader.improving)
        return list(map(reader, intercepted, places))

    def run(self, scenario: Scenario) -> Result:
        public, victims = next(scenario.splits(scenario.images))
        victims = scenario.interleaved(victims)
        count, frame = scenario.oracle.budget(self.effort).charts, frame_of(scenario.pipeline.encoder)
        grounds = {
            victim.content: victim.photo.load().resize(self._canvas(frame)[::-1], Image.Resampling.BICUBIC)
            for victim in victims[:count]
        }
        charts, requests, clusters = [], [], []
        for number, victim in zip(range(count), cycle(victims)):
            charts.append(standard_chart(stream(scenario.seed, "eye chart", victim.content, number), frame))
            requests.append(with_codes(Request.of(victim), grounds[victim.content], charts[-1]))
            clusters.append(scenario.cluster(victim))
        view = scenario.view(requests_of(public), scenario.overhear(requests))
        guesses = self.read(view, [[code.place for code in chart] for chart in charts])
        truths = [[code.text for code in chart] for chart in charts]
        result = chart_result(np.array(guesses), np.array(truths), clusters, self._side(frame), requests)
        doubt = "" if result.works else self.doubt_from(result.scores[1:])
        return replace(result, images=len(grounds), doubt=doubt, log=view.log)
