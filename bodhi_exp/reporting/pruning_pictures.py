"""A policy's signals and masks, drawn over the images."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib import colormaps
from PIL import Image
from torch import Tensor

from bodhi_exp.client.probes import UNRELATED
from bodhi_exp.client.vlm_pipeline import VlmPipeline
from bodhi_exp.core.geometry import Grid
from bodhi_exp.data.pictures import Picture
from bodhi_exp.data.vqa.base import Question, by_image
from bodhi_exp.reporting.page import Gallery

_SIDE = 320


def _cells(colours: np.ndarray, grid: Grid, size: tuple[int, int]) -> Image.Image:
    return Image.fromarray(colours.reshape(*grid, *colours.shape[1:])).resize(size, Image.Resampling.NEAREST)


def heat(image: Image.Image, values: Tensor, grid: Grid, low: float = 0, high: float = 1) -> Image.Image:
    """Return the image under a heat map of one value per cell, from `low` (purple) to `high` (yellow)."""
    colours = colormaps["viridis"]((values.numpy() - low) / ((high - low) or 1), bytes=True)[:, :3]
    return Image.blend(image.convert("L").convert("RGB"), _cells(colours, grid, image.size), 0.65)


def masked(image: Image.Image, kept: Tensor, grid: Grid) -> Image.Image:
    """Return the image with all but the `kept` cells faded."""
    opacity = np.full(grid[0] * grid[1], 30, dtype=np.uint8)
    opacity[kept.numpy()] = 255
    return Image.composite(image, Image.new("RGB", image.size, "white"), _cells(opacity, grid, image.size))


def mask_gallery(
    pipeline: VlmPipeline, questions: Sequence[Question], records: pd.DataFrame, count: int
) -> Gallery:
    """Show some images, each under two of its own questions and an unrelated one."""
    asked = ["image_digest", "question"]
    answers = records.drop_duplicates(asked).set_index(asked)["prediction"]
    pictures, has_signals = [], False
    for group in sorted(by_image(questions), key=lambda group: len(group) < 2)[:count]:
        image = pipeline.view(Picture.of(group[0].photo)).picture.load()
        image.thumbnail((_SIDE, _SIDE))
        for text in [*(question.text for question in group[:2]), UNRELATED]:
            view = pipeline.view(Picture.of(group[0].photo), text)
            selection, grid = pipeline.policy.select(view), view.encoded.grid
            answer = answers.get((group[0].content, text))
            kept = f"{len(selection.kept)} tokens" + ("" if answer is None else f", answer: {answer}")
            signals = selection.signals
            if signals:
                has_signals = True
                lowest, highest = map(float, signals.score.aminmax())
                pictures += [
                    (text, image),
                    ("Sensitivity", heat(image, signals.sensitivity, grid)),
                    ("Utility", heat(image, signals.utility, grid)),
                    ("Combined score", heat(image, signals.score, grid, lowest, highest)),
                ]
            pictures.append((kept if signals else f"{text} {kept}", masked(image, selection.kept, grid)))
    scale = " Purple is 0 and yellow 1; for the combined score, they are its lowest and its highest."
    caption = "Dropped tokens are faded." + (scale if has_signals else "")
    return Gallery(
        "How the mask changes with the question", pictures, caption, columns=5 if has_signals else 3
    )
