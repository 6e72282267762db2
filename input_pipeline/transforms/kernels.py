"""How much of each old pixel goes into a new one, along one axis of a warp.

Distances are counted in 1 / (2 * side) of an old pixel, where `length` old pixels become `side` new ones.
That makes them exact integers on every device. All this takes NumPy or JAX arrays.
"""

from collections.abc import Sequence
from typing import Any

from input_pipeline.transforms.warp import Axis, Resampling


def reach(resampling: Resampling, side: Any, length: Any, xp: Any) -> Any:
    """The distance from which a pixel has no weight."""
    if resampling in (Resampling.ANTIALIASED, Resampling.BICUBIC):
        return (4 if resampling is Resampling.BICUBIC else 2) * xp.maximum(side, length)
    return side + (length if resampling is Resampling.AREA else side)


def weights(resampling: Resampling, distances: Any, side: Any, length: Any, xp: Any) -> Any:
    """They have yet to be divided by their sum, which is at least 1."""
    if resampling is Resampling.NEAREST:
        return ((distances >= -side) & (distances < side)).astype(int)
    far = reach(resampling, side, length, xp)
    tent = xp.maximum(far - xp.abs(distances), 0)
    if resampling is Resampling.BICUBIC:  # Keys's, with a = -1/2
        t = 2 - 2 * tent / far
        return far * xp.where(t < 1, (1.5 * t - 2.5) * t * t + 1, (0.5 - 0.5 * t) * (t - 2) ** 2)
    return xp.minimum(tent, 2 * xp.minimum(side, length)) if resampling is Resampling.AREA else tent


def nearest_places(axes: Sequence[Axis], count: int, xp: Any) -> Any:
    """(B or 1, count): the old pixel under each new one's centre, through all passes; or -1 for padding."""
    places = xp.arange(count)[None]
    for each in axes[::-1]:
        axis = Axis(*(xp.asarray(values).reshape(-1, 1) for values in each))
        within = (2 * (axis.offset + axis.sign * places) + 1) * axis.box_length // (2 * axis.resized_length)
        places = xp.where((places >= axis.first) & (places < axis.stop), axis.box_start + within, -1)
    return places
