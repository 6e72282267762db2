"""Where a generated image's paths go. Thousands of images grow at once, a dash at a time.

Positions are whole pixels and weights whole numbers, so every machine makes the same choices.
"""

from typing import NamedTuple

import numpy as np

from input_pipeline import hashing
from input_pipeline.datasets.pathfinder.task import Look

# A distractor's tries for each step that it must take: set so that images have the published ones' ink.
_DISTRACTOR_TRIES = {32: 1, 64: 3, 128: 5, 256: 2}
_WEIGHT_SCALE = 1024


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


class Lattice:
    """The steps from one dash to the next, and the room that a dash takes."""

    def __init__(self, side: int, look: Look, margin: int) -> None:
        self.side, self.look, self.margin = side, look, margin
        pitch = look.dash_length + 2 * margin
        self.pad = 2 * pitch + 3  # no step from inside the image leaves the padded grid
        self.width = side + 2 * self.pad
        self.steps = _ring(pitch - 1, pitch + 0.25)
        self.units = self.steps / np.hypot(*self.steps.T)[:, None]
        self.reverse = np.arange(len(self.steps))[::-1]  # the ring is listed symmetrically
        turns = np.arccos(np.clip(self.units @ self.units.T, -1, 1))
        weights = np.cos(np.minimum(turns * look.continuity, np.pi / 2)) ** 2
        self.weights = _whole(weights * _WEIGHT_SCALE).astype(np.int32)
        along = np.linspace(0, look.dash_length, look.dash_length + 1)
        self.bodies = _whole(self.units[:, None] * along[:, None])  # (directions, pixels, 2)
        halos = self.bodies[:, :, None] + _ring(0, margin)
        self.halos = _unique_rows(self.flat(halos).reshape(len(self.steps), -1))
        self.probes = self.flat(self.bodies[:, : -1 : max(1, look.dash_length // 2)])
        self.outlines = _unique_rows(
            self.flat(self.bodies[:, :, None] + _ring(0, 1)).reshape(len(self.steps), -1)
        )
        self.walls = np.ones((self.width, self.width), bool)
        inside = slice(self.pad + look.border + 1, self.pad + side - look.border - 1)
        self.walls[inside, inside] = False

    def leaving(
        self, points: np.ndarray, directions: np.ndarray, first: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Where the step after these dashes starts, and its heading.

        As in the published images, a path's first dash points ahead and the others back, so the
        first gap is short.
        """
        if not first:
            return points, self.reverse[directions]
        return points + _whole(self.units[directions] * (self.look.dash_length - 2)), directions

    def flat(self, vectors: np.ndarray) -> np.ndarray:
        return vectors[..., 0] * self.width + vectors[..., 1]


def lay_out(lattice: Lattice, path_dashes: int, keys: hashing.Key) -> Layout:
    """One layout for each key."""
    count = len(keys[0])
    points, directions = np.zeros((count, 2, path_dashes, 2), int), np.zeros((count, 2, path_dashes), int)
    board = _Board(lattice, keys)
    pending, attempt = np.arange(count), 0
    while len(pending):  # an image with a stuck path starts again
        board.clear(pending)
        pending = _grow_paths(board, pending, f"attempt {attempt}", points, directions)
        attempt += 1
    # Drawn last and blind to the paths, so that nothing but the discs can reveal the label.
    rows = np.arange(count)
    first, labels = board.draw(rows, "marked path", 2), board.draw(rows, "label", 2)
    start = points[rows, first, 0]
    end = points[rows, np.where(labels == 1, first, 1 - first), -1]
    drawn = np.ones((count, 2 * path_dashes), bool)
    paths = Dashes(points.reshape(count, -1, 2), directions.reshape(count, -1), drawn)
    return Layout(paths, _grow_distractors(board, path_dashes // 3), np.stack([start, end], axis=1), labels)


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
        span = self.lattice.side - 2 * inset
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
        self, rows: np.ndarray, purpose: str, points: np.ndarray, headings: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Picks a free step from each point. Returns the steps, and which images had one."""
        lattice, cells = self.lattice, self._cells(rows, points)[:, None]
        weights = lattice.weights[headings]
        # A dash runs from the step's end back towards its start, which leaves the gap.
        for probe in lattice.probes[lattice.reverse].T:
            weights *= ~self._taken.take(cells + lattice.flat(lattice.steps) + probe)
        totals = weights.cumsum(axis=1, dtype=np.int32)
        chosen = self.draw(rows, purpose, np.maximum(totals[:, -1], 1))
        return (totals > chosen[:, None]).argmax(axis=1), totals[:, -1] > 0


def _grow_paths(
    board: _Board, pending: np.ndarray, attempt: str, points: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """Fills in `points` and `directions`, and returns the images that got stuck."""
    lattice, rows, distance = board.lattice, pending, board.lattice.look.start_distance
    ring = _ring(distance - 0.5, distance + 0.5)
    points[rows, 0, 0] = board.draw_point(rows, f"{attempt} start", 2 * distance)
    points[rows, 1, 0] = points[rows, 0, 0] + ring[board.draw(rows, f"{attempt} second start", len(ring))]
    for dash in range(points.shape[2]):
        for path in (0, 1):
            purpose = f"{attempt} path {path} dash {dash}"
            if dash == 0:
                point, direction = points[rows, path, 0], board.draw(rows, purpose, len(lattice.steps))
                fits = board.is_free(rows, point, direction)
            else:
                last, heading = lattice.leaving(
                    points[rows, path, dash - 1], directions[rows, path, dash - 1], dash == 1
                )
                step, fits = board.next_dash(rows, purpose, last, heading)
                point, direction = last + lattice.steps[step], lattice.reverse[step]
            rows, point, direction = rows[fits], point[fits], direction[fits]
            points[rows, path, dash], directions[rows, path, dash] = point, direction
            board.occupy(rows, point, direction)
    return np.setdiff1d(pending, rows)


def _grow_distractors(board: _Board, length: int) -> Dashes:
    lattice = board.lattice
    shape = (board.count, lattice.look.distractor_dashes // length, length)
    points, directions, drawn = np.zeros((*shape, 2), int), np.zeros(shape, int), np.zeros(shape, bool)
    for number in range(shape[1]):
        for attempt in range(_DISTRACTOR_TRIES[lattice.side] * (length - 1)):
            rows, purpose = np.flatnonzero(~drawn[:, number, 0]), f"distractor {number} attempt {attempt}"
            point = board.draw_point(rows, purpose, lattice.look.border + 1)
            direction = board.draw(rows, purpose, len(lattice.steps))
            fits = np.ones(len(rows), bool)
            for dash in range(length):
                if dash:
                    rows = rows[fits]
                    last, heading = lattice.leaving(point[fits], direction[fits], dash == 1)
                    step, fits = board.next_dash(rows, f"{purpose} dash {dash}", last, heading)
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


def _ring(inner: float, outer: float) -> np.ndarray:
    """The whole-number vectors whose length is from `inner` to `outer`."""
    reach = np.arange(-int(outer), int(outer) + 1)
    vectors = np.stack(np.meshgrid(reach, reach, indexing="ij"), axis=-1).reshape(-1, 2)
    squares = (vectors**2).sum(axis=1)
    return vectors[(squares >= inner**2) & (squares <= outer**2)]


def _whole(values: np.ndarray) -> np.ndarray:
    """Rounds twice, so that a machine's last bit cannot tip a tie."""
    return values.round(6).round().astype(int)


def _unique_rows(table: np.ndarray) -> np.ndarray:
    """Each row's distinct values, repeated as needed to keep the table square."""
    rows = [np.unique(row) for row in table]
    return np.stack([np.resize(row, max(map(len, rows))) for row in rows])
