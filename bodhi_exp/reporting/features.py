"""Plots of how the sensitive group lies among the features, after Figures 9 and 10 of the Bodhi VLM paper."""

import numpy as np
import torch
from matplotlib.figure import Figure

from bodhi_exp.audit.auditor import Observation
from bodhi_exp.core.sampling import Reservoir
from bodhi_exp.core.streams import stream
from bodhi_exp.reporting.figures import drawn, legend_below, literal, panels
from bodhi_exp.reporting.page import Chart

_POINTS = 1000
_LABELS = {False: "other vectors", True: "sensitive group"}


class FeatureSample:
    """A sample of the observed vectors of every layer that is as wide as the first."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._first: tuple[str, int] | None = None
        self._of_first = Reservoir(_POINTS, stream(seed, "feature plots", 0))
        self._of_all = Reservoir(_POINTS, stream(seed, "feature plots", 1))

    def add(self, seen: Observation) -> None:
        """Offer one layer of one image to the sample, with its noise applied."""
        self._first = self._first or (seen.layer, seen.clean.shape[1])
        if seen.clean.shape[1] != self._first[1]:
            return
        observed = seen.clean.to(torch.float32, copy=True)
        observed[seen.sensitive] = seen.noised.float()
        if seen.others is not None:
            observed[~seen.sensitive] = seen.others.float()
        values, flags = observed.numpy(), seen.sensitive.numpy()
        self._of_all.offer(len(values), lambda rows: (values[rows], flags[rows]))
        if seen.layer == self._first[0]:
            self._of_first.offer(len(values), lambda rows: (values[rows], flags[rows]))

    def charts(self) -> list[Chart]:
        """Return a histogram and a t-SNE plot as one chart, or nothing if there are too few vectors."""
        if self._first is None or len(self._of_all.columns()[0]) < 4:
            return []
        caption = (
            "The noise by itself sets the sensitive group apart, so this is no evidence of good grouping."
        )
        return [
            Chart("features", "The sensitive group among the features", self._draw(self._first[0]), caption)
        ]

    @drawn
    def _draw(self, layer: str) -> Figure:
        from sklearn.manifold import TSNE

        figure, (upper, lower) = panels(1, 2)
        values, in_group = self._of_first.columns()
        vectors, sensitive = self._of_all.columns()
        points = TSNE(
            perplexity=min(30, len(vectors) / 4), init="random", random_state=self._seed % 2**32
        ).fit_transform(vectors)
        bins = np.histogram_bin_edges(values, 60)
        for flag, label in _LABELS.items():
            if (in_group == flag).any():
                upper.hist(values[in_group == flag].ravel(), bins, density=True, alpha=0.6, label=label)
            lower.scatter(*points[sensitive == flag].T, s=3, alpha=0.7, label=label)
        upper.set(xlabel=literal(f"Observed value in {layer}", 48), ylabel="Density")
        lower.set(title="t-SNE of the observed vectors", xticks=[], yticks=[])
        legend_below(figure, *upper.get_legend_handles_labels())
        return figure
