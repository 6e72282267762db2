"""Generates Pathfinder images, for use when the Long Range Arena's release is not available.

An image shows two long dashed paths, several short distractor paths and two discs. One disc marks the start
of a long path. The label says whether the other disc marks the end of the same path.

`Lattice` tabulates the steps that a path can take. `make_scene` grows the paths of thousands of images at
once, one dash at a time, and `Painter` draws them. Positions and weights are integers, so every machine makes
the same random choices.
"""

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

CLASS_NAMES = ("apart", "connected")

_PIXELS_PER_CHUNK = 1 << 24
_MAX_IMAGES_PER_CHUNK = 4096
_WEIGHT_SCALE = 1024  # Turns the weights of steps into integers.
_BRIGHTNESS_SCALE = 100  # Keeps the canvas in integers.
_DASHES_TO_CURL_BACK = 14  # From this length on, the distance between the discs could hint at the label.


class Level(NamedTuple):
    """A level of difficulty: the number of dashes in each long path, and its folder in the release."""

    dashes: int
    folder: str


class Style(NamedTuple):
    """The published settings at one resolution.

    Lengths are in pixels, and brightness is relative to that of the discs. Each image uses one of `margins`.
    """

    dash_length: int
    thickness: float
    margins: tuple[int, ...]
    start_distance: int
    continuity: float
    disc_radius: float
    distractor_dashes: int
    border: int
    path_brightness: float
    distractor_brightness: float


class Calibration(NamedTuple):
    """Properties of the published images that the task's description leaves out. They were measured.

    The published generator rounds positions up, which at 32 pixels is a large part of a step. Paths therefore
    take longer steps down and to the right. They more often drift the other way, and the first path always
    sets out that way. Distractors point against the drift. A model that is trained without these biases
    scores ten points lower on the published images.

    Attributes:
        distractor_tries: Attempts to place a distractor, for each of its steps. It sets the amount of ink.
        clearance: The pixels that a distractor keeps free, beyond the margin.
        shift: The bias of positions down and to the right, in pixels.
        drift: How strongly paths prefer steps up and to the left.
        unusual_step_weight: The relative weight of a step of unusual length.
        tries_power: The exponent with which the attempts grow with a distractor's steps.
        max_distance_hint: The most pixels by which the discs' distance may depend on the label, on "hard".
    """

    distractor_tries: float
    clearance: int = 1
    shift: float = 0.0
    drift: float = 0.0
    unusual_step_weight: float = 1.0
    tries_power: float = 1.0
    max_distance_hint: float = np.inf


LEVELS = {
    "easy": Level(6, "curv_baseline"),
    "intermediate": Level(9, "curv_contour_length_9"),
    "hard": Level(14, "curv_contour_length_14"),
}
STYLES = {
    32: Style(2, 0.5, (1,), 7, 1.0, 1.5, 20, 1, 1.5, 2.0),
    64: Style(5, 1.0, (1,), 12, 1.8, 2.5, 22, 1, 0.8, 0.8),
    128: Style(5, 1.5, (2, 3), 20, 1.8, 3.0, 35, 1, 0.9, 0.9),
    256: Style(5, 2.0, (3,), 27, 1.8, 5.0, 30, 22, 1.0, 1.0),
}
_CALIBRATIONS = {
    32: Calibration(0.45, 0, 0.8, 0.6, 0.25, 0.7, 1.5),
    64: Calibration(3),
    128: Calibration(5),
    256: Calibration(2),
}


def pathfinder(resolution: int = 32, *, level: str = "hard", size: int = 200_000, seed: int = 0) -> Source:
    """Generates images for the Pathfinder task, and keeps them in the cache.

    Each image shows two discs and several dashed paths. The label says whether one path joins the two discs.
    Image `i` depends only on `resolution`, `level`, `seed` and `i`.

    These are not the Long Range Arena's images, so do not report scores on them as Long Range Arena scores.
    At 32 pixels, the geometry is fitted to the images of the published generator. At larger sizes, only the
    amount of ink is. Generated data is never substituted for the release: it is used only if you ask for it,
    and logs and results call it `generated_pathfinder32` and so on.

    Args:
        resolution: The height and width of the images: 32, 64, 128 (Path-X) or 256.
        level: `"easy"`, `"intermediate"` or `"hard"`, for paths of 6, 9 or 14 dashes.
        size: The number of images.
        seed: The random seed. Each seed gives different images.

    Returns:
        A source with a uint8 `"image"` of one channel, and a `"label"` that is 1 if the discs are joined.

    Raises:
        ValueError: If an argument is not one of the allowed values.
    """
    check_resolution(resolution)
    check_level(level)
    size = whole_number("size", size, least=1, below=MAX_EXAMPLES + 1)
    seed = whole_number("seed", seed)
    origin = f"generated: level {level}, seed {seed}"

    def read() -> Contents:
        generator = Generator(resolution, level, seed)
        per_chunk = min(_PIXELS_PER_CHUNK // resolution**2, _MAX_IMAGES_PER_CHUNK)
        pieces = (functools.partial(generator.chunk, rows) for rows in ranges(size, per_chunk))
        return Contents(pieces, size, {"label": CLASS_NAMES}, origin, "Generating", generated=True)

    name = f"generated_pathfinder{resolution}"
    return open_or_prepare(name, level, [size, seed], fetch=lambda: Input(origin, read))


def check_level(level: str) -> None:
    """Raises a ValueError unless Pathfinder has a level of this name."""
    if level not in LEVELS:
        raise unknown_name("level", level, LEVELS)


def check_resolution(resolution: int) -> None:
    """Raises a ValueError unless Pathfinder has images of this size."""
    if resolution not in STYLES:
        raise ValueError(f"resolution must be one of {list(STYLES)}, not {resolution!r}.")


class Generator:
    """Generates the examples at any range of indices."""

    def __init__(self, side: int, level: str, seed: int) -> None:
        self._side = side
        self._dashes = LEVELS[level].dashes
        self._key = hashing.named_key(f"pathfinder/{side}/{level}/{seed}")
        self._painters = [Painter(Lattice(side, STYLES[side], margin)) for margin in STYLES[side].margins]

    def chunk(self, indices: range) -> Chunk:
        return Chunk(self(indices))

    def __call__(self, indices: range) -> Rows:
        keys = hashing.fold(self._key, np.array(indices, np.uint32))
        images = np.empty((len(indices), self._side, self._side, 1), np.uint8)
        labels = np.empty(len(indices), np.int32)
        for number, painter in enumerate(self._painters):  # An image's key selects its margin.
            rows = np.flatnonzero(keys[0] % len(self._painters) == number)
            if len(rows):
                scene = make_scene(painter.lattice, self._dashes, (keys[0][rows], keys[1][rows]))
                images[rows], labels[rows] = painter.paint(scene), scene.labels
        return {"image": images, "label": labels}


class Lattice:
    """Tabulates the steps that a path can take, how likely each is, and the room that a dash needs.

    A direction is an index into `steps`. A cell is a pixel of the padded image, numbered row by row.

    Attributes:
        pad: The padding on each side. No step from inside the image leaves the padded grid.
        width: The side of the padded grid.
        walls: Whether each cell lies outside the area that dashes may use.
        steps: The (row, column) vectors that may lead from one dash to the next.
        units: The unit vector of each direction.
        reverse: The opposite of each direction.
        path_first_step: For each direction of a long path's first dash, the offset from which the next step
            starts, and the weight of each step.
        distractor_first_step: The same for a distractor, whose first gap is short.
        path_headings: The weight of each direction for a first dash, for each of the two long paths.
        distractor_headings: The weight of each direction for a distractor's first dash.
        probe_cells: For each direction, the offsets of a few cells along a dash, which are tested for room.
        margin_cells: For each direction, the offsets of the cells that a dash occupies, with its margin.
        clearance_cells: For each direction, the offsets of the cells that must be free to place a dash.
    """

    def __init__(self, side: int, style: Style, margin: int) -> None:
        self.side, self.style, self.margin = side, style, margin
        self.calibration = calibration = _CALIBRATIONS[side]
        pitch = style.dash_length + 2 * margin
        self.pad = 2 * pitch + 4
        self.width = side + 2 * self.pad
        self.walls = np.ones((self.width, self.width), bool)
        inside = slice(self.pad + style.border + 1, self.pad + side - style.border - 1)
        self.walls[inside, inside] = False

        self.steps = _ring(pitch - 1, pitch + 0.5)
        lengths = np.hypot(*self.steps.T)
        self.units = self.steps / lengths[:, None]
        self.reverse = np.arange(len(self.steps))[::-1]  # The ring is listed symmetrically.

        # These weights are indexed by the path's heading, and then by the step.
        angles = np.arccos(np.clip(self.units @ self.units.T, -1, 1))
        turns = np.cos(np.minimum(angles * style.continuity, np.pi / 2)) ** 2
        drift = 1 - calibration.drift * self.units.sum(axis=1) / np.sqrt(2)
        shift, unusual_weight = calibration.shift, calibration.unusual_step_weight
        is_usual = np.abs(np.hypot(*(self.steps - 0.375 * shift).T) - (pitch - 0.45)) < 0.58
        self._step_weights = _weights(turns * np.where(is_usual, 1, unusual_weight) * drift)
        long_steps = _weights(turns * np.where(lengths < pitch - 0.1, unusual_weight, 1))
        self.path_first_step = _round(self.units * (style.dash_length - 0.6) + shift), self._step_weights
        self.distractor_first_step = _round(self.units * (style.dash_length - 2)), long_steps

        up_left = np.minimum(1, 1 - np.sign(self.steps).max(axis=1) - (self.steps == 0).any(axis=1) / 2)
        uniform = np.ones(len(self.steps))
        self.path_headings = _weights(np.stack([up_left if calibration.drift else uniform, uniform]))
        self.distractor_headings = _weights((2 - drift) ** 2)

        dash_pixels = _round(self.units[:, None] * np.arange(style.dash_length + 1)[:, None])
        self.probe_cells = self.flat(dash_pixels[:, : -1 : max(1, style.dash_length // 2)])
        self.margin_cells = self._cells_around(dash_pixels, margin)
        self.clearance_cells = self._cells_around(dash_pixels, calibration.clearance)

    def flat(self, vectors: np.ndarray) -> np.ndarray:
        """Converts (row, column) vectors into offsets between cell numbers."""
        return vectors[..., 0] * self.width + vectors[..., 1]

    def step_options(
        self, points: np.ndarray, directions: np.ndarray, first_step: tuple[np.ndarray, np.ndarray] | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns where the step after each of these dashes starts, and the weight of each possible step.

        As in the published images, a path's first dash points forwards and the others point backwards.
        Give `first_step` after a first dash, and otherwise None.
        """
        if first_step is None:
            return points, self._step_weights[self.reverse[directions]]
        offsets, weights = first_step
        return points + offsets[directions], weights[directions]

    def _cells_around(self, dash_pixels: np.ndarray, radius: int) -> np.ndarray:
        """Returns the cells within `radius` of each direction's dash, repeated to give rows of one length."""
        rows = [np.unique(self.flat(pixels[:, None] + _ring(0, radius))) for pixels in dash_pixels]
        return np.stack([np.resize(row, max(map(len, rows))) for row in rows])


def _ring(inner: float, outer: float) -> np.ndarray:
    """Returns the integer vectors whose length is from `inner` to `outer`."""
    axis = np.arange(-int(outer), int(outer) + 1)
    vectors = np.stack(np.meshgrid(axis, axis, indexing="ij"), axis=-1).reshape(-1, 2)
    squares = (vectors**2).sum(axis=1)
    return vectors[(squares >= inner**2) & (squares <= outer**2)]


def _weights(values: np.ndarray) -> np.ndarray:
    return _round(values * _WEIGHT_SCALE).astype(np.int32)


def _round(values: np.ndarray) -> np.ndarray:
    """Rounds to integers in two stages, so that a machine's last bit cannot decide a tie."""
    return values.round(6).round().astype(int)


class Dashes(NamedTuple):
    """The dashes of some images. Each starts at a point and runs along one of `Lattice.steps`."""

    points: np.ndarray  # (images, dashes, 2), as (row, column)
    directions: np.ndarray  # (images, dashes)
    drawn: np.ndarray  # (images, dashes). It is False for a distractor that did not fit.


class Scene(NamedTuple):
    """Everything that is drawn in some images, and their labels."""

    paths: Dashes  # The first path's dashes in order, and then the second's.
    distractors: Dashes
    discs: np.ndarray  # (images, 2, 2): the start of a path, and the end of a path.
    labels: np.ndarray


def make_scene(lattice: Lattice, path_dashes: int, keys: hashing.Key) -> Scene:
    """Places the paths, distractors and discs of one image for each random key."""
    count = len(keys[0])
    points = np.zeros((count, 2, path_dashes, 2), int)
    directions = np.zeros((count, 2, path_dashes), int)
    board = _Board(lattice, keys)
    pending, attempt = np.arange(count), 0
    while len(pending):  # An image whose paths fail starts again.
        board.clear(pending)
        failed = _grow_paths(board, pending, f"attempt {attempt}", points, directions)
        if path_dashes >= _DASHES_TO_CURL_BACK:
            hints = _distance_hints(points[pending]).min(axis=1)
            failed = np.union1d(failed, pending[hints > lattice.calibration.max_distance_hint])
        pending, attempt = failed, attempt + 1
    # The label is drawn last and independently of the paths, so that only the discs can reveal it.
    rows = np.arange(count)
    labels = board.randint(rows, "label", 2)
    if path_dashes >= _DASHES_TO_CURL_BACK:
        marked = _distance_hints(points).argmin(axis=1)
    else:
        marked = board.randint(rows, "marked path", 2)
    start = points[rows, marked, 0]
    end = points[rows, np.where(labels == 1, marked, 1 - marked), -1]
    drawn = np.ones((count, 2 * path_dashes), bool)
    paths = Dashes(points.reshape(count, -1, 2), directions.reshape(count, -1), drawn)
    return Scene(paths, _grow_distractors(board, path_dashes // 3), np.stack([start, end], axis=1), labels)


def _distance_hints(points: np.ndarray) -> np.ndarray:
    """Returns how much nearer each path's start is to one path's end than to the other's.

    A large difference would let a model guess the label from the distance between the discs.
    """
    squares = ((points[:, :, None, 0] - points[:, None, :, -1]) ** 2).sum(axis=-1)  # (images, start, end)
    distances = np.sqrt(squares)  # Every machine rounds a square root in the same way.
    return np.abs(distances[..., 0] - distances[..., 1])


class _Board:
    """Holds each image's occupied cells and random key.

    In every method, `rows` selects the images to work on. `purpose` is a string that keys a random draw, so
    changing one changes the images.
    """

    def __init__(self, lattice: Lattice, keys: hashing.Key) -> None:
        self.lattice, self._keys = lattice, keys
        self.count = len(keys[0])
        self._occupied = np.empty((self.count, lattice.width**2), bool)

    def clear(self, rows: np.ndarray) -> None:
        self._occupied[rows] = self.lattice.walls.ravel()

    def randint(self, rows: np.ndarray, purpose: str, below: int | np.ndarray) -> np.ndarray:
        key = self._keys[0][rows], self._keys[1][rows]
        return hashing.bits(key, hashing.named_key(purpose)[0]).astype(int) % below

    def random_point(self, rows: np.ndarray, purpose: str, inset: int) -> np.ndarray:
        span = self.lattice.side - 2 * inset - 1
        return inset + np.stack([self.randint(rows, f"{purpose} {axis}", span) for axis in "yx"], axis=1)

    def choice(self, rows: np.ndarray, purpose: str, weights: np.ndarray) -> np.ndarray:
        """Draws an index for each image, with probability proportional to its weight."""
        totals = weights.cumsum(axis=-1, dtype=np.int32)
        return (totals > self.randint(rows, purpose, np.maximum(totals[..., -1], 1))[:, None]).argmax(axis=1)

    def is_free(self, rows: np.ndarray, points: np.ndarray, directions: np.ndarray) -> np.ndarray:
        cells = self._cells(rows, points) + self.lattice.clearance_cells[directions]
        return ~self._occupied.take(cells).any(axis=1)

    def occupy(self, rows: np.ndarray, points: np.ndarray, directions: np.ndarray) -> None:
        self._occupied.put(self._cells(rows, points) + self.lattice.margin_cells[directions], True)

    def next_dash(
        self, rows: np.ndarray, purpose: str, points: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Draws a free step from each point. Returns each new dash's point and direction, and if it fits."""
        lattice = self.lattice
        cells = self._cells(rows, points)
        # A dash runs from the step's end back towards its start, which leaves the gap.
        for probe in lattice.probe_cells[lattice.reverse].T:
            weights *= ~self._occupied.take(cells + lattice.flat(lattice.steps) + probe)
        step = self.choice(rows, purpose, weights)
        return points + lattice.steps[step], lattice.reverse[step], weights.max(axis=1) > 0

    def _cells(self, rows: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Returns each point's index into the flattened board, as a column."""
        return (rows * self._occupied.shape[1] + self.lattice.flat(points + self.lattice.pad))[:, None]


def _grow_paths(
    board: _Board, pending: np.ndarray, attempt: str, points: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """Fills in `points` and `directions` for the pending images, and returns those that got stuck."""
    lattice, rows = board.lattice, pending
    distance = lattice.style.start_distance
    offsets = _ring(distance - 0.7, distance + 0.7) + round(lattice.calibration.shift)
    start = board.random_point(rows, f"{attempt} start", 2 * distance)
    points[rows, 0, 0] = start
    points[rows, 1, 0] = start + offsets[board.randint(rows, f"{attempt} second start", len(offsets))]
    for dash in range(points.shape[2]):
        for path in (0, 1):
            purpose = f"{attempt} path {path} dash {dash}"
            if dash == 0:
                point = points[rows, path, 0]
                direction = board.choice(rows, purpose, lattice.path_headings[path])
                fits = board.is_free(rows, point, direction)
            else:
                previous = rows, path, dash - 1
                first_step = lattice.path_first_step if dash == 1 else None
                origin, weights = lattice.step_options(points[previous], directions[previous], first_step)
                point, direction, fits = board.next_dash(rows, purpose, origin, weights)
            rows, point, direction = rows[fits], point[fits], direction[fits]
            points[rows, path, dash], directions[rows, path, dash] = point, direction
            board.occupy(rows, point, direction)
    return np.setdiff1d(pending, rows)


def _grow_distractors(board: _Board, length: int) -> Dashes:
    """Places short paths of `length` dashes. One that does not fit after a few tries is not drawn."""
    lattice, count = board.lattice, board.count
    shape = (count, lattice.style.distractor_dashes // length, length)
    points, directions, drawn = np.zeros((*shape, 2), int), np.zeros(shape, int), np.zeros(shape, bool)
    tries = lattice.calibration.distractor_tries * (length - 1) ** lattice.calibration.tries_power
    for number in range(shape[1]):
        for attempt in range(math.ceil(tries)):
            rows = np.flatnonzero(~drawn[:, number, 0])
            purpose = f"distractor {number} attempt {attempt}"
            point = board.random_point(rows, purpose, lattice.style.border + 1)
            direction = board.choice(rows, purpose, lattice.distractor_headings)
            # A fractional part of `tries` is the probability that the last attempt is made.
            fits = board.randint(rows, f"{purpose} made", 100) < 100 * (tries - attempt)
            for dash in range(length):
                if dash:
                    rows = rows[fits]
                    first_step = lattice.distractor_first_step if dash == 1 else None
                    origin, weights = lattice.step_options(point[fits], direction[fits], first_step)
                    point, direction, fits = board.next_dash(rows, f"{purpose} dash {dash}", origin, weights)
                points[rows, number, dash], directions[rows, number, dash] = point, direction
                fits &= board.is_free(rows, point, direction)
            rows = rows[fits]
            drawn[rows, number] = True
            for dash in range(length):
                board.occupy(rows, points[rows, number, dash], directions[rows, number, dash])
    return Dashes(points.reshape(count, -1, 2), directions.reshape(count, -1), drawn.reshape(count, -1))


class Painter:
    """Turns scenes into pixels, by copying sprites of the dashes and discs that are drawn only once."""

    def __init__(self, lattice: Lattice) -> None:
        self.lattice = lattice
        dashes = np.stack([_dash_sprite(lattice, unit) for unit in lattice.units])
        self._path = self._sparse(dashes, lattice.style.path_brightness)
        self._distractor = self._sparse(dashes, lattice.style.distractor_brightness)
        self._disc = self._sparse(_disc_sprite(lattice.style.disc_radius)[None], 1)

    def paint(self, scene: Scene) -> np.ndarray:
        """Returns uint8 images of shape (N, side, side, 1), each scaled so that its maximum is 255."""
        lattice, count = self.lattice, len(scene.labels)
        canvas = np.zeros((count, lattice.width, lattice.width), np.uint16)
        discs = scene.discs, np.zeros((count, 2), int), np.ones((count, 2), bool)
        layers = (self._path, scene.paths), (self._distractor, scene.distractors), (self._disc, discs)
        for (offsets, values), (points, sprites, drawn) in layers:
            for slot in range(drawn.shape[1]):  # Each write has one sprite per image, so that none overlap.
                rows = np.flatnonzero(drawn[:, slot])
                centres = rows * lattice.width**2 + lattice.flat(points[rows, slot] + lattice.pad)
                cells = centres[:, None] + offsets[sprites[rows, slot]]
                canvas.put(cells, np.maximum(canvas.take(cells), values[sprites[rows, slot]]))
        inside = slice(lattice.pad, lattice.pad + lattice.side)
        images = canvas[:, inside, inside, None].astype(np.uint32)
        return (images * 255 // images.max(axis=(1, 2, 3), keepdims=True)).astype(np.uint8)

    def _sparse(self, sprites: np.ndarray, brightness: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns the offsets on the canvas, and the values, of each sprite's nonzero pixels."""
        side = sprites.shape[1]
        pixels = sprites.reshape(len(sprites), -1).astype(np.uint16)
        nonzero = np.argsort(pixels == 0, axis=1, kind="stable")[:, : (pixels > 0).sum(axis=1).max()]
        offsets = self.lattice.flat(np.stack(np.divmod(nonzero, side), axis=-1) - side // 2)
        return offsets, np.take_along_axis(pixels, nonzero, axis=1) * round(brightness * _BRIGHTNESS_SCALE)


def _dash_sprite(lattice: Lattice, unit: np.ndarray) -> np.ndarray:
    """Returns a dash that starts at the sprite's centre. It is drawn at twice the size and scaled down."""
    style = lattice.style
    reach = style.dash_length + math.ceil(style.thickness) + lattice.margin
    large = Image.new("L", (4 * reach + 1, 4 * reach + 1))
    centre = 2 * reach
    row, column = centre + np.ceil((2 * style.dash_length * unit).round(6))
    ImageDraw.Draw(large).line([(centre, centre), (column, row)], 255, round(2 * style.thickness))
    return np.asarray(large.resize((2 * reach + 1, 2 * reach + 1), Image.Resampling.LANCZOS))


def _disc_sprite(radius: float) -> np.ndarray:
    reach = math.ceil(radius) + 3
    offsets = np.arange(-2 * reach, 2 * reach)
    large = np.where(offsets[:, None] ** 2 + offsets**2 <= (2 * radius) ** 2, 255, 0).astype(np.uint8)
    return np.asarray(Image.fromarray(large).resize((2 * reach, 2 * reach), Image.Resampling.LANCZOS))
