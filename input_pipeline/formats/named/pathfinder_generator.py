"""Pathfinder images of our own making, for when the release is not at hand."""

import functools
import math
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from input_pipeline import hashing
from input_pipeline.formats.dataset import open_or_prepare
from input_pipeline.io.resources import ranges
from input_pipeline.schema import Rows, unknown_name, whole_number
from input_pipeline.sources.source import MAX_EXAMPLES, Source
from input_pipeline.store.shards import Chunk, Contents, Input

# The task's levels, and its published settings at each side.


CLASS_NAMES = ("apart", "connected")


class Level(NamedTuple):
    dashes: int  # in each of the two long paths
    folder: str  # in the release


class Look(NamedTuple):
    """Lengths are in pixels; brightness is against the discs' 1."""

    dash_length: int
    thickness: float
    margins: tuple[int, ...]  # each image takes one
    start_distance: int
    continuity: float
    disc_radius: float
    distractor_dashes: int
    border: int
    path_brightness: float
    distractor_brightness: float


LEVELS = {
    "easy": Level(6, "curv_baseline"),
    "intermediate": Level(9, "curv_contour_length_9"),
    "hard": Level(14, "curv_contour_length_14"),
}
LOOKS = {
    32: Look(2, 0.5, (1,), 7, 1.0, 1.5, 20, 1, 1.5, 2.0),
    64: Look(5, 1.0, (1,), 12, 1.8, 2.5, 22, 1, 0.8, 0.8),
    128: Look(5, 1.5, (2, 3), 20, 1.8, 3.0, 35, 1, 0.9, 0.9),
    256: Look(5, 2.0, (3,), 27, 1.8, 5.0, 30, 22, 1.0, 1.0),
}


def check_level(level: str) -> None:
    if level not in LEVELS:
        raise unknown_name("level", level, LEVELS)


def check_resolution(resolution: int) -> None:
    if resolution not in LOOKS:
        raise ValueError(f"resolution must be one of {list(LOOKS)}, not {resolution!r}.")


# The steps that a generated path can take, how likely each is, and the room that a dash needs.
#
# Positions are whole pixels and weights whole numbers, so every machine makes the same choices.


_WEIGHT_SCALE = 1024


class Habits(NamedTuple):
    """What the published images show but the task's description leaves out, as measured on them."""

    distractor_tries: float  # for each step that a distractor must take; sets the amount of ink
    clearance: int = 1  # pixels that a distractor keeps free, beyond the margin
    # The published generator rounds positions up, which at 32 px is much of a step: paths take
    # longer steps down and to the right, but more often drift the other way, as the first always
    # sets out to; distractors point against the drift. A model trained without these habits scores
    # ten points lower on published images.
    lean: float = 0.0  # pixels, down and to the right
    drift: float = 0.0
    odd_step_weight: float = 1.0  # of a step of unusual length
    tries_power: float = 1.0  # how fast the tries grow with a distractor's steps
    largest_hint: float = np.inf  # pixels by which, on hard, the discs' distance may depend on the label


_HABITS = {32: Habits(0.45, 0, 0.8, 0.6, 0.25, 0.7, 1.5), 64: Habits(3), 128: Habits(5), 256: Habits(2)}


class Lattice:
    """A direction is an index into `steps`. Cells are numbered row by row on a padded grid."""

    def __init__(self, side: int, look: Look, margin: int) -> None:
        self.side, self.look, self.margin, self.habits = side, look, margin, _HABITS[side]
        pitch = look.dash_length + 2 * margin
        self.pad = 2 * pitch + 4  # no step from inside the image leaves the padded grid
        self.width = side + 2 * self.pad
        self.walls = np.ones((self.width, self.width), bool)
        inside = slice(self.pad + look.border + 1, self.pad + side - look.border - 1)
        self.walls[inside, inside] = False

        self.steps = ring(pitch - 1, pitch + 0.5)
        lengths = np.hypot(*self.steps.T)
        self.units = self.steps / lengths[:, None]
        self.reverse = np.arange(len(self.steps))[::-1]  # the ring is listed symmetrically
        angles = np.arccos(np.clip(self.units @ self.units.T, -1, 1))
        turns = np.cos(np.minimum(angles * look.continuity, np.pi / 2)) ** 2
        drift = 1 - self.habits.drift * self.units.sum(axis=1) / np.sqrt(2)
        lean, odd = self.habits.lean, self.habits.odd_step_weight
        usual = np.abs(np.hypot(*(self.steps - 0.375 * lean).T) - (pitch - 0.45)) < 0.58
        self._later_weights = _weights(turns * np.where(usual, 1, odd) * drift)  # by heading, then step
        # After a first dash: where the step starts, and the weights. A distractor's first gap is short.
        self.path_opening = _whole(self.units * (look.dash_length - 0.6) + lean), self._later_weights
        long_steps = _weights(turns * np.where(lengths < pitch - 0.1, odd, 1))
        self.distractor_opening = _whole(self.units * (look.dash_length - 2)), long_steps
        up_left = np.minimum(1, 1 - np.sign(self.steps).max(axis=1) - (self.steps == 0).any(axis=1) / 2)
        anywhere = np.ones(len(self.steps))
        self.path_headings = _weights(np.stack([up_left if self.habits.drift else anywhere, anywhere]))
        self.distractor_headings = _weights((2 - drift) ** 2)

        bodies = _whole(self.units[:, None] * np.arange(look.dash_length + 1)[:, None])
        self.probes = self.flat(bodies[:, : -1 : max(1, look.dash_length // 2)])
        self.halos, self.outlines = (self._around(bodies, reach) for reach in (margin, self.habits.clearance))

    def flat(self, vectors: np.ndarray) -> np.ndarray:
        return vectors[..., 0] * self.width + vectors[..., 1]

    def leaving(
        self, points: np.ndarray, directions: np.ndarray, opening: tuple[np.ndarray, np.ndarray] | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Where the step after these dashes starts, and each step's weight.

        As in the published images, a first dash, which has an `opening`, points ahead; the others back.
        """
        if opening is None:
            return points, self._later_weights[self.reverse[directions]]
        return points + opening[0][directions], opening[1][directions]

    def _around(self, bodies: np.ndarray, reach: int) -> np.ndarray:
        """Each direction's cells within `reach` of its dash, repeated as needed to keep the table square."""
        rows = [np.unique(self.flat(body[:, None] + ring(0, reach))) for body in bodies]
        return np.stack([np.resize(row, max(map(len, rows))) for row in rows])


def ring(inner: float, outer: float) -> np.ndarray:
    """The whole-number vectors whose length is from `inner` to `outer`."""
    reach = np.arange(-int(outer), int(outer) + 1)
    vectors = np.stack(np.meshgrid(reach, reach, indexing="ij"), axis=-1).reshape(-1, 2)
    squares = (vectors**2).sum(axis=1)
    return vectors[(squares >= inner**2) & (squares <= outer**2)]


def _weights(values: np.ndarray) -> np.ndarray:
    return _whole(values * _WEIGHT_SCALE).astype(np.int32)


def _whole(values: np.ndarray) -> np.ndarray:
    """Rounds twice, so that a machine's last bit cannot tip a tie."""
    return values.round(6).round().astype(int)


# Where a generated image's paths go. Thousands of images grow at once, a dash at a time.


_DASHES_TO_CURL_BACK = 14


class Dashes(NamedTuple):
    """Each dash starts at a point and runs along one of `Lattice.steps`."""

    points: np.ndarray  # (images, dashes, 2) as (row, column)
    directions: np.ndarray  # (images, dashes)
    drawn: np.ndarray  # (images, dashes); false for a distractor that did not fit


class Layout(NamedTuple):
    paths: Dashes  # the first path's dashes in order, then the second's
    distractors: Dashes
    discs: np.ndarray  # (images, 2, 2): a path's start, and a path's end
    labels: np.ndarray


def lay_out(lattice: Lattice, path_dashes: int, keys: hashing.Key) -> Layout:
    """One layout for each key."""
    count = len(keys[0])
    points, directions = np.zeros((count, 2, path_dashes, 2), int), np.zeros((count, 2, path_dashes), int)
    board = _Board(lattice, keys)
    pending, attempt = np.arange(count), 0
    while len(pending):  # an image with a stuck path starts again
        board.clear(pending)
        stuck = _grow_paths(board, pending, f"attempt {attempt}", points, directions)
        if path_dashes >= _DASHES_TO_CURL_BACK:
            stuck = np.union1d(
                stuck, pending[_distance_hints(points[pending]).min(axis=1) > lattice.habits.largest_hint]
            )
        pending, attempt = stuck, attempt + 1
    # Drawn last and blind to the paths, so that nothing but the discs can reveal the label.
    rows = np.arange(count)
    first, labels = board.draw(rows, "marked path", 2), board.draw(rows, "label", 2)
    if path_dashes >= _DASHES_TO_CURL_BACK:
        first = _distance_hints(points).argmin(axis=1)
    start = points[rows, first, 0]
    end = points[rows, np.where(labels == 1, first, 1 - first), -1]
    drawn = np.ones((count, 2 * path_dashes), bool)
    paths = Dashes(points.reshape(count, -1, 2), directions.reshape(count, -1), drawn)
    return Layout(paths, _grow_distractors(board, path_dashes // 3), np.stack([start, end], axis=1), labels)


def _distance_hints(points: np.ndarray) -> np.ndarray:
    """How much nearer each path's start is to one end than to the other, which would hint at the label."""
    squares = ((points[:, :, None, 0] - points[:, None, :, -1]) ** 2).sum(axis=-1)  # (images, start, end)
    distances = np.sqrt(squares)  # rounded alike on every machine
    return np.abs(distances[..., 0] - distances[..., 1])


class _Board:
    """Each image's taken pixels and random numbers. `rows` names the images to work on."""

    def __init__(self, lattice: Lattice, keys: hashing.Key) -> None:
        self.lattice, self._keys, self.count = lattice, keys, len(keys[0])
        self._taken = np.empty((self.count, lattice.width**2), bool)

    def clear(self, rows: np.ndarray) -> None:
        self._taken[rows] = self.lattice.walls.ravel()

    def draw(self, rows: np.ndarray, purpose: str, below: int | np.ndarray) -> np.ndarray:
        key = self._keys[0][rows], self._keys[1][rows]
        return hashing.bits(key, hashing.named_key(purpose)[0]).astype(int) % below

    def draw_point(self, rows: np.ndarray, purpose: str, inset: int) -> np.ndarray:
        span = self.lattice.side - 2 * inset - 1
        return inset + np.stack([self.draw(rows, f"{purpose} {axis}", span) for axis in "yx"], axis=1)

    def _cells(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        return rows * self._taken.shape[1] + self.lattice.flat(points + self.lattice.pad)

    def is_free(self, rows: np.ndarray, points: np.ndarray, directions: np.ndarray) -> np.ndarray:
        return ~self._taken.take(self._cells(rows, points)[:, None] + self.lattice.outlines[directions]).any(
            axis=1
        )

    def occupy(self, rows: np.ndarray, points: np.ndarray, directions: np.ndarray) -> None:
        self._taken.put(self._cells(rows, points)[:, None] + self.lattice.halos[directions], True)

    def next_dash(
        self, rows: np.ndarray, purpose: str, points: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Picks a free step from each point. Returns the steps, and which images had one."""
        lattice, cells = self.lattice, self._cells(rows, points)[:, None]
        # A dash runs from the step's end back towards its start, which leaves the gap.
        for probe in lattice.probes[lattice.reverse].T:
            weights *= ~self._taken.take(cells + lattice.flat(lattice.steps) + probe)
        return self.choose(rows, purpose, weights), weights.max(axis=1) > 0

    def choose(self, rows: np.ndarray, purpose: str, weights: np.ndarray) -> np.ndarray:
        totals = weights.cumsum(axis=-1, dtype=np.int32)
        return (totals > self.draw(rows, purpose, np.maximum(totals[..., -1], 1))[:, None]).argmax(axis=1)


def _grow_paths(
    board: _Board, pending: np.ndarray, attempt: str, points: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """Fills in `points` and `directions`, and returns the images that got stuck."""
    lattice, rows, distance = board.lattice, pending, board.lattice.look.start_distance
    around = ring(distance - 0.7, distance + 0.7) + round(lattice.habits.lean)
    points[rows, 0, 0] = board.draw_point(rows, f"{attempt} start", 2 * distance)
    points[rows, 1, 0] = points[rows, 0, 0] + around[board.draw(rows, f"{attempt} second start", len(around))]
    for dash in range(points.shape[2]):
        for path in (0, 1):
            purpose = f"{attempt} path {path} dash {dash}"
            if dash == 0:
                point, direction = (
                    points[rows, path, 0],
                    board.choose(rows, purpose, lattice.path_headings[path]),
                )
                fits = board.is_free(rows, point, direction)
            else:
                last, weights = lattice.leaving(
                    points[rows, path, dash - 1],
                    directions[rows, path, dash - 1],
                    lattice.path_opening if dash == 1 else None,
                )
                step, fits = board.next_dash(rows, purpose, last, weights)
                point, direction = last + lattice.steps[step], lattice.reverse[step]
            rows, point, direction = rows[fits], point[fits], direction[fits]
            points[rows, path, dash], directions[rows, path, dash] = point, direction
            board.occupy(rows, point, direction)
    return np.setdiff1d(pending, rows)


def _grow_distractors(board: _Board, length: int) -> Dashes:
    lattice = board.lattice
    shape = (board.count, lattice.look.distractor_dashes // length, length)
    points, directions, drawn = np.zeros((*shape, 2), int), np.zeros(shape, int), np.zeros(shape, bool)
    tries = lattice.habits.distractor_tries * (length - 1) ** lattice.habits.tries_power
    for number in range(shape[1]):
        for attempt in range(math.ceil(tries)):
            rows, purpose = np.flatnonzero(~drawn[:, number, 0]), f"distractor {number} attempt {attempt}"
            point = board.draw_point(rows, purpose, lattice.look.border + 1)
            direction = board.choose(rows, purpose, lattice.distractor_headings)
            chance = 100 * (tries - attempt)  # a part of a try is a chance of one
            fits = board.draw(rows, f"{purpose} made", 100) < chance
            for dash in range(length):
                if dash:
                    rows = rows[fits]
                    last, weights = lattice.leaving(
                        point[fits], direction[fits], lattice.distractor_opening if dash == 1 else None
                    )
                    step, fits = board.next_dash(rows, f"{purpose} dash {dash}", last, weights)
                    point, direction = last + lattice.steps[step], lattice.reverse[step]
                points[rows, number, dash], directions[rows, number, dash] = point, direction
                fits &= board.is_free(rows, point, direction)
            rows = rows[fits]
            drawn[rows, number] = True
            for dash in range(length):
                board.occupy(rows, points[rows, number, dash], directions[rows, number, dash])
    return Dashes(
        points.reshape(board.count, -1, 2), *(a.reshape(board.count, -1) for a in (directions, drawn))
    )


# Turning layouts into pixels, by stamping dashes and discs that are drawn once.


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


# Pathfinder images of our own making, for when the release is not at hand.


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
