"""The task's levels, and its published settings at each side."""

from typing import NamedTuple

from input_pipeline.base.errors import unknown_name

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
