"""Rectangles at any angle, in a picture's pixels."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage


@dataclass(frozen=True)
class Rectangle:
    """A rectangle about the point (x, y). Its length points `angle` degrees clockwise from the right."""

    x: float
    y: float
    length: float
    height: float
    angle: float

    @property
    def area(self) -> float:
        """The area in pixels."""
        return self.length * self.height

    @property
    def axes(self) -> NDArray[np.float64]:
        """The unit vectors along the length and down the height, as the rows of a 2 x 2 matrix."""
        cos, sin = math.cos(math.radians(self.angle)), math.sin(math.radians(self.angle))
        return np.array([[cos, sin], [-sin, cos]])

    def grown(self, distance: float) -> "Rectangle":
        """Return the rectangle with every side moved outwards."""
        return replace(self, length=self.length + 2 * distance, height=self.height + 2 * distance)

    def facing(self, angle: float) -> "Rectangle":
        """Return the smallest rectangle at another angle that holds this one."""
        turned = replace(self, angle=angle)
        length, height = np.abs(turned.axes @ self.axes.T) @ [self.length, self.height]
        return replace(turned, length=length, height=height)

    def corners(self) -> list[tuple[float, float]]:
        """Return the x and y of the four corners, in order."""
        offsets = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * [self.length / 2, self.height / 2]
        return [(self.x + x, self.y + y) for x, y in offsets @ self.axes]

    def points(self, rows: int, columns: int) -> NDArray[np.float64]:
        """Return the x and y of the centres of a grid's cells over the rectangle, shape (rows, columns, 2)."""
        along = ((np.arange(columns) + 0.5) / columns - 0.5) * self.length
        down = ((np.arange(rows) + 0.5) / rows - 0.5) * self.height
        return np.asarray(np.stack(np.meshgrid(along, down), axis=-1) @ self.axes + [self.x, self.y])

    def holds(self, points: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Tell which of some points, shape (..., 2), lie inside."""
        offsets = np.abs((points - [self.x, self.y]) @ self.axes.T)
        return np.asarray((offsets <= [self.length / 2, self.height / 2]).all(axis=-1))

    def cut(self, image: Image.Image, rows: int) -> NDArray[np.uint8]:
        """Return the pixels under the rectangle, set level and scaled to shape (rows, columns, bands)."""
        points = self.points(rows, max(1, round(rows * self.length / self.height)))
        first = np.clip(points.min(axis=(0, 1)) - 1, 0, np.subtract(image.size, 1)).astype(int)
        last = np.clip(points.max(axis=(0, 1)) + 2, 1, image.size).astype(int)
        # Averaging first keeps thin strokes from falling between points.
        factor = max(1, int(self.height / rows))
        part = np.atleast_3d(np.asarray(image.reduce(factor, (*first, *last))))
        places = ((points - first) / factor - 0.5).transpose(2, 0, 1)[::-1]
        bands = [
            ndimage.map_coordinates(band, places, order=1, mode="nearest") for band in part.transpose(2, 0, 1)
        ]
        return np.stack(bands, axis=-1)

    def boxes(self) -> NDArray[np.float64]:
        """Return upright boxes that cover the rectangle closely: left, top, right and bottom, shape (n, 4).

        One box around a slanted line would blank far more than the line, so it is covered in steps.
        """
        slant = abs(math.sin(math.radians(2 * self.angle))) / 2
        overhang = min(self.length, self.height) / 6
        rows, columns = (max(1, math.ceil(slant * side / overhang)) for side in (self.height, self.length))
        centres = self.points(rows, columns).reshape(-1, 2)
        reach = np.array([self.length / columns, self.height / rows]) @ np.abs(self.axes) / 2
        return np.concatenate([centres - reach, centres + reach], axis=1)
