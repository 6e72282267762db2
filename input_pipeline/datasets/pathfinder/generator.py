"""Pathfinder images of our own making, for when the release is not at hand."""

import functools

import numpy as np

from input_pipeline.base import hashing
from input_pipeline.base.errors import whole_number
from input_pipeline.base.parallel import ranges
from input_pipeline.base.schema import Rows
from input_pipeline.datasets.pathfinder.lattice import Lattice
from input_pipeline.datasets.pathfinder.layout import lay_out
from input_pipeline.datasets.pathfinder.painting import Painter
from input_pipeline.datasets.pathfinder.task import CLASS_NAMES, LEVELS, LOOKS, check_level, check_resolution
from input_pipeline.datasets.preparing import open_or_prepare
from input_pipeline.sources.source import MAX_EXAMPLES, Source
from input_pipeline.stores.contents import Chunk, Contents, Input

_PIXELS_PER_CHUNK, _MOST_IMAGES_PER_CHUNK = 1 << 24, 4096


def pathfinder(resolution: int = 32, *, level: str = "hard", size: int = 200_000, seed: int = 0) -> Source:
    """Generated Pathfinder images, cached on disk. They are not the Long Range Arena's own.

    Image i depends only on `resolution`, `level`, `seed` and i. Its "label" is 1 if a path joins
    its two discs.

    Args:
        resolution: The side: 32, 64, 128 (Path-X) or 256.
        level: "easy", "intermediate" or "hard", for paths of 6, 9 or 14 dashes.
        size: How many images.
        seed: Which images.
    """
    check_resolution(resolution)
    check_level(level)
    size, seed = whole_number("size", size, least=1, below=MAX_EXAMPLES + 1), whole_number("seed", seed)
    name, origin = f"generated_pathfinder{resolution}", f"generated: level {level}, seed {seed}"

    def read() -> Contents:
        generator = Generator(resolution, level, seed)
        per_chunk = min(_PIXELS_PER_CHUNK // resolution**2, _MOST_IMAGES_PER_CHUNK)
        pieces = (functools.partial(generator.chunk, rows) for rows in ranges(size, per_chunk))
        return Contents(pieces, size, {"label": CLASS_NAMES}, origin, "Generating", generated=True)

    return open_or_prepare(name, level, [size, seed], fetch=lambda: Input(origin, read))


class Generator:
    """Makes the images at any indices."""

    def __init__(self, side: int, level: str, seed: int) -> None:
        self._side, self._dashes = side, LEVELS[level].dashes
        self._key = hashing.named_key(f"pathfinder/{side}/{level}/{seed}")
        lattices = [Lattice(side, LOOKS[side], margin) for margin in LOOKS[side].margins]
        self._styles = [(lattice, Painter(lattice)) for lattice in lattices]

    def chunk(self, indices: range) -> Chunk:
        return Chunk(self(indices))

    def __call__(self, indices: range) -> Rows:
        a, b = hashing.fold(self._key, np.array(indices, np.uint32))
        images, labels = np.empty((len(a), self._side, self._side, 1), np.uint8), np.empty(len(a), np.int32)
        for number, (lattice, painter) in enumerate(self._styles):
            rows = np.flatnonzero(a % len(self._styles) == number)
            if len(rows):
                layout = lay_out(lattice, self._dashes, (a[rows], b[rows]))
                images[rows], labels[rows] = painter.paint(layout), layout.labels
        return {"image": images, "label": labels}
