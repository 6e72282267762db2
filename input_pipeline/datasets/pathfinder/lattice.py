"""The steps that a generated path can take, how likely each is, and the room that a dash needs.

Positions are whole pixels and weights whole numbers, so every machine makes the same choices.
"""

from typing import NamedTuple

import numpy as np

from input_pipeline.datasets.pathfinder.task import Look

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
