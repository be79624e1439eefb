"""The system under attack: from an image and a question to what leaves the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from bodhi_exp.backbones.extractor import Extractor
from bodhi_exp.core.errors import one_of, require
from bodhi_exp.core.geometry import Grid
from bodhi_exp.core.progress import batches, track
from bodhi_exp.data.photos import Photo
from bodhi_exp.data.vqa.base import Question
from bodhi_exp.pruning.base import View
from bodhi_exp.pruning.baselines import KeepAll
from bodhi_exp.pruning.encoders import Picture
from bodhi_exp.pruning.pruner import Pruned, Pruner
from bodhi_exp.training.adapters import Adapter, adapted
from bodhi_exp.training.examiner import occasion_of
from bodhi_exp.training.noising import Noising
from bodhi_exp.training.paradigms import Centralized, Layout, Paradigm
from bodhi_exp.training.part import through

_BATCH = 8

Viewer = Callable[[Photo], Picture]


@dataclass(frozen=True)
class Sent:
    """One image as the server gets it.

    Args:
        values: The visual positions, shape (kept, width).
        cells: Each one's cell of `grid`, shape (kept,), or None where that is not sent.
        text: The positions after the image, shape (n, width), if there are any.
    """

    values: Tensor
    cells: Tensor | None
    grid: Grid
    text: Tensor | None = None

    @property
    def mask(self) -> Tensor:
        """1 for each cell that is known to be kept, shape (cells,)."""
        mask = torch.zeros(self.grid[0] * self.grid[1])
        return mask if self.cells is None else mask.index_fill(0, self.cells, 1)


@dataclass(frozen=True)
class VlmSystem:
    """A client sends its activations at the first cut or, with no cut, its visual tokens and its question."""

    pruner: Pruner
    noising: Noising = field(default_factory=Noising)
    paradigm: Paradigm = field(default_factory=Centralized)
    adapter: Adapter | None = None

    @cached_property
    def layout(self) -> Layout:
        return self.paradigm.layout(self.pruner.vlm.depth)

    @property
    def is_defended(self) -> bool:
        return self.noising.is_on or not isinstance(self.pruner.policy, KeepAll)

    @property
    def shows_cells(self) -> bool:
        return self.pruner.policy.keep_positions

    def undefended(self) -> "VlmSystem":
        return replace(self, pruner=replace(self.pruner, policy=KeepAll()), noising=Noising())

    def pruned(self, question: Question, viewer: Viewer = Picture.of, occasion: str = "") -> Pruned:
        """Return the decoder's input, with any noise that goes on the tokens."""
        pruner = self.pruner
        view = View(viewer(question.photo), question.text, pruner.vlm, pruner.store, pruner.seed)
        result = pruner.apply(view, pruner.policy.select(view))
        return replace(result, prompt=self.noising.prompt(result.prompt, occasion_of(question) + occasion))

    @torch.no_grad()
    def observe(self, questions: Sequence[Question], viewer: Viewer = Picture.of) -> list[Sent]:
        """Return what is sent, with the true cells. `viewer` may show each photograph differently."""
        vlm, found = self.pruner.vlm, []
        layers = self.layout.front if self.layout.cuts else range(0)
        with adapted(vlm, self.adapter if layers else None):
            for chunk in batches(track(questions, "Running the client", len(questions)), _BATCH):
                results = [self.pruned(question, viewer) for question in chunk]
                batch = through(vlm, layers, vlm.batch([result.prompt for result in results]))
                for row, (question, result) in enumerate(zip(chunk, results, strict=True)):
                    values = batch.embeddings[row, : int(batch.attention_mask[row].sum())]
                    if self.noising.place == "cut":
                        values = self.noising.apply(values, occasion_of(question))
                    values, cells = values.float().cpu(), result.mask.nonzero()[:, 0]
                    end = vlm.image_start + len(cells)
                    found.append(Sent(values[vlm.image_start : end], cells, vlm.grid, values[end:]))
        return found


@dataclass(frozen=True)
class BackboneSystem:
    """A client sends one layer of an audit's backbone: one that is named, or "middle"."""

    extractor: Extractor
    layer: str
    noising: Noising = field(default_factory=Noising)

    paradigm = Centralized()
    shows_cells = True

    @property
    def is_defended(self) -> bool:
        return self.noising.is_on

    def undefended(self) -> "BackboneSystem":
        return replace(self, noising=Noising())

    def observe(self, questions: Sequence[Question]) -> list[Sent]:
        found, photos = (
            [],
            track([question.photo for question in questions], "Running the backbone", len(questions)),
        )
        for question, features in zip(questions, self.extractor.features(photos), strict=True):
            layers = {layer.name: layer for layer in features.layers}
            layers.setdefault("middle", features.layers[len(features.layers) // 2])
            require(one_of("attack.layer", self.layer, layers))
            layer = layers[self.layer]
            values = self.noising.apply(layer.values, occasion_of(question)).float()
            found.append(Sent(values, torch.arange(len(values)), layer.grid))
        return found
