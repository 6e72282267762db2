"""Where a generated image's paths go. Thousands of images grow at once, a dash at a time."""

import math
from typing import NamedTuple

import numpy as np

from input_pipeline.base import hashing
from input_pipeline.datasets.pathfinder.lattice import Lattice, ring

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
