"""Pathfinder images of our own making, for when the release is not at hand."""

import numpy as np

from input_pipeline.base import hashing
from input_pipeline.base.errors import whole_number
from input_pipeline.base.parallel import chunks_in_parallel, ranges
from input_pipeline.datasets.pathfinder.lattice import Lattice
from input_pipeline.datasets.pathfinder.layout import lay_out
from input_pipeline.datasets.pathfinder.painting import Painter
from input_pipeline.datasets.pathfinder.task import CLASS_NAMES, LEVELS, LOOKS, check_level, check_resolution
from input_pipeline.sources.source import MAX_EXAMPLES, Rows, Source
from input_pipeline.stores import store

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

    def read() -> store.Contents:
        per_chunk = min(_PIXELS_PER_CHUNK // resolution**2, _MOST_IMAGES_PER_CHUNK)
        chunks = chunks_in_parallel(
            Generator(resolution, level, seed), ranges(size, per_chunk), size=size, title="Generating"
        )
        return store.Contents(chunks, {"label": CLASS_NAMES}, origin, generated=True)

    settings = store.Input(origin, read)
    path = store.store_path(name, level, [size, seed])
    return store.open_or_prepare(path, name, find=lambda: settings, fetch=lambda: settings)


class Generator:
    """Makes the images at any indices."""

    def __init__(self, side: int, level: str, seed: int) -> None:
        self._side, self._dashes = side, LEVELS[level].dashes
        self._key = hashing.named_key(f"pathfinder/{side}/{level}/{seed}")
        lattices = [Lattice(side, LOOKS[side], margin) for margin in LOOKS[side].margins]
        self._styles = [(lattice, Painter(lattice)) for lattice in lattices]

    def __call__(self, indices: range) -> Rows:
        a, b = hashing.fold(self._key, np.array(indices, np.uint32))
        images, labels = np.empty((len(a), self._side, self._side, 1), np.uint8), np.empty(len(a), np.int32)
        for number, (lattice, painter) in enumerate(self._styles):
            rows = np.flatnonzero(a % len(self._styles) == number)
            if len(rows):
                layout = lay_out(lattice, self._dashes, (a[rows], b[rows]))
                images[rows], labels[rows] = painter.paint(layout), layout.labels
        return {"image": images, "label": labels}
