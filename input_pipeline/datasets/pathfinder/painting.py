"""Turning layouts into pixels, by stamping dashes and discs that are drawn once."""

import math

import numpy as np
from PIL import Image, ImageDraw

from input_pipeline.datasets.pathfinder.lattice import Lattice
from input_pipeline.datasets.pathfinder.layout import Layout

_LEVELS_PER_BRIGHTNESS = 100  # keeps the canvas in whole numbers


class Painter:
    def __init__(self, lattice: Lattice) -> None:
        look, self._lattice = lattice.look, lattice
        dashes = np.stack([_dash(lattice, unit) for unit in lattice.units])
        self._path = self._sparse(dashes, look.path_brightness)
        self._distractor = self._sparse(dashes, look.distractor_brightness)
        self._disc = self._sparse(_disc(look.disc_radius)[None], 1)

    def _sparse(self, stamps: np.ndarray, brightness: float) -> tuple[np.ndarray, np.ndarray]:
        """Each stamp's lit pixels: their offsets on the canvas, and their values."""
        side, flat = stamps.shape[1], stamps.reshape(len(stamps), -1).astype(np.uint16)
        lit = np.argsort(flat == 0, axis=1, kind="stable")[:, : (flat > 0).sum(axis=1).max()]
        offsets = self._lattice.flat(np.stack(np.divmod(lit, side), axis=-1) - side // 2)
        return offsets, np.take_along_axis(flat, lit, axis=1) * round(brightness * _LEVELS_PER_BRIGHTNESS)

    def paint(self, layout: Layout) -> np.ndarray:
        """uint8 (images, side, side, 1), each stretched so that its brightest pixel is 255."""
        lattice, count = self._lattice, len(layout.labels)
        canvas = np.zeros((count, lattice.width, lattice.width), np.uint16)
        discs = layout.discs, np.zeros((count, 2), int), np.ones((count, 2), bool)
        layers = (self._path, layout.paths), (self._distractor, layout.distractors), (self._disc, discs)
        for (offsets, values), (points, shapes, drawn) in layers:
            for slot in range(drawn.shape[1]):  # one stamp an image at a time, so that none overlap
                rows = np.flatnonzero(drawn[:, slot])
                centres = rows * lattice.width**2 + lattice.flat(points[rows, slot] + lattice.pad)
                cells = centres[:, None] + offsets[shapes[rows, slot]]
                canvas.put(cells, np.maximum(canvas.take(cells), values[shapes[rows, slot]]))
        inside = slice(lattice.pad, lattice.pad + lattice.side)
        images = canvas[:, inside, inside, None].astype(np.uint32)
        return (images * 255 // images.max(axis=(1, 2, 3), keepdims=True)).astype(np.uint8)


def _dash(lattice: Lattice, unit: np.ndarray) -> np.ndarray:
    """A dash from the stamp's centre, drawn at twice the size and scaled down."""
    look = lattice.look
    reach = look.dash_length + math.ceil(look.thickness) + lattice.margin
    large, centre = Image.new("L", (4 * reach + 1, 4 * reach + 1)), 2 * reach
    row, column = centre + np.ceil((2 * look.dash_length * unit).round(6))
    ImageDraw.Draw(large).line([(centre, centre), (column, row)], 255, round(2 * look.thickness))
    return np.asarray(large.resize((2 * reach + 1, 2 * reach + 1), Image.Resampling.LANCZOS))


def _disc(radius: float) -> np.ndarray:
    reach = math.ceil(radius) + 3
    offsets = np.arange(-2 * reach, 2 * reach)
    large = np.where(offsets[:, None] ** 2 + offsets**2 <= (2 * radius) ** 2, 255, 0).astype(np.uint8)
    return np.asarray(Image.fromarray(large).resize((2 * reach, 2 * reach), Image.Resampling.LANCZOS))
