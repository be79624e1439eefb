"""The eye chart behind an audit's own noise, which falls on whichever patches the audit finds sensitive."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np
import torch

from bodhi_exp.attacks.base import Result
from bodhi_exp.attacks.effort import BUDGETS, Budget, Effort
from bodhi_exp.attacks.messages.audited_layer import AuditedLayer
from bodhi_exp.attacks.messages.received import Received
from bodhi_exp.attacks.scenario import Scenario
from bodhi_exp.attacks.scoring.chart_scores import chart_result
from bodhi_exp.attacks.secrets.digit_reader import reader_for
from bodhi_exp.audit.auditor import Observation
from bodhi_exp.core.streams import stream
from bodhi_exp.data.charts import Charted, crowded_chart, standard_chart
from bodhi_exp.data.photos import Photo

_MOST_PRACTICE, _SIDE = 200, 224  # each chart's features are held in memory

FirstLayers = Callable[[Sequence[Photo]], list[Observation]]


@dataclass(frozen=True)
class AuditedCharts:
    """Charts on the victims' photographs, the attacker's own on the public ones, and the first layer of both."""

    victims: Sequence[Charted]
    practice: Sequence[Charted]
    layer: AuditedLayer
    budget: Budget
    device: torch.device

    @classmethod
    def of(cls, scenario: Scenario, effort: Effort, first_layers: FirstLayers) -> "AuditedCharts":
        """Print the charts, and audit them."""
        budget, (public, hidden) = BUDGETS[effort], next(scenario.splits(scenario.images))
        victims, practice = [], []
        for number, image in zip(range(budget.charts), cycle(hidden)):
            codes = standard_chart(stream(scenario.seed, "eye chart", image.content, number))
            victims.append(Charted.on(image.photo, codes))
        for number, image in zip(range(min(budget.practice, _MOST_PRACTICE)), cycle(public)):
            codes = list(crowded_chart(stream(0, "chart", image.content, number)))
            practice.append(Charted.on(image.photo, codes))
        layer = AuditedLayer.of(first_layers([*victims, *practice]))
        return cls(victims, practice, layer, budget, scenario.pipeline.encoder.device)

    def read(self, *, noised: bool) -> Result:
        """Train a reader and score it, on a server's denoised features or on the clean ones."""
        features = self.layer.estimates() if noised else self.layer.clean
        messages = [Received(rows, torch.arange(len(rows)), self.layer.grid) for rows in features]
        sent, own = messages[: len(self.victims)], messages[len(self.victims) :]
        pictures = (one.load() for one in self.practice)
        practice = zip(own, (one.codes for one in self.practice), strict=True)
        reader = reader_for(own, pictures, sent[0], practice, self.budget, self.device)
        guesses = [
            reader(one, [code.place for code in chart.codes])
            for one, chart in zip(sent, self.victims, strict=True)
        ]
        truths = [[code.text for code in chart.codes] for chart in self.victims]
        scenes = [chart.scene.digest for chart in self.victims]
        return chart_result(np.array(guesses), np.array(truths), scenes, _SIDE, ())
