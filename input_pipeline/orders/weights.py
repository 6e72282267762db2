"""Orders that draw some examples more often than once an epoch."""

import functools
from typing import Any

import numpy as np
from jax.tree_util import Partial

from input_pipeline import hashing
from input_pipeline.orders.order import Drawn, Fitted, Order, Stream, fold_wide, permute, shuffled
from input_pipeline.schema import whole_number

# A point on the line of `weighted` is an int64 in fixed point, so that a device without float64 can use it.
_FRACTION_BITS = 33
_UNIT = 1 << _FRACTION_BITS
_ORIGIN = 2**30  # Points are measured from here, so that those of the largest source fit.
_ZERO = -_ORIGIN * _UNIT
_EXACT_BELOW = 2 ** (53 - _FRACTION_BITS)  # From here on, a float64 has fewer bits of fraction than a point.


class weighted(Order):
    """Draws each example in proportion to its weight.

    In each epoch, an example appears `len(source) * weight / sum(weights)` times, rounded up or down. The
    order keeps up to 16 bytes per example in memory.

    Args:
        weights: A weight for each example, or the name of a field that holds them. They need not add up to 1.

    Raises:
        ValueError: If a weight is negative or not finite, or if all weights are zero.

    Example:
        weights = np.where(source.column("label") == 3, 5.0, 1.0)
        loader = ip.Loader(source, 64, order=ip.orders.weighted(weights))
    """

    weights: Any

    def __post_init__(self) -> None:
        if not isinstance(self.weights, str):
            object.__setattr__(self, "weights", checked_weights("weights", self.weights))
        super().__post_init__()

    @property
    def name(self) -> str:
        return repr(self) if isinstance(self.weights, str) else f"weighted({len(self.weights):,} weights)"

    def __call__(self, positions: np.ndarray, stream: Stream) -> Drawn:
        return self.fitted(stream)(positions)[:2]

    def fitted(self, stream: Stream) -> Fitted:
        weights, size = self.weights, len(stream.source)
        if isinstance(weights, str):
            weights = checked_weights(f"The field {weights!r}", stream.source.column(weights))
        if len(weights) != size:
            raise ValueError(
                f"weighted has {len(weights):,} weights, but the source has {size:,} examples. "
                "Give one weight for each example of the split that is trained on."
            )
        sums = (weights / weights.max()).cumsum()
        ends = sums * (size / sums[-1])
        last_id = np.searchsorted(ends, ends[-1])  # Any examples after this one have no weight.
        return Partial(functools.partial(_sample_systematically, stream.seed), _as_points(ends), last_id)


def _as_points(ends: np.ndarray) -> np.ndarray:
    """Converts floats to fixed point, rounding up, which keeps how each compares with any point."""
    fractions, wholes = np.modf(ends)
    return (wholes.astype(np.int64) - _ORIGIN) * _UNIT + np.ceil(fractions * _UNIT).astype(np.int64)


def _sample_systematically(seed: int, ends: np.ndarray, last_id: Any, positions: np.ndarray) -> Drawn:
    """Returns the ids, visits and flips of `weighted`.

    Each example owns an interval of a line, as long as its weight, and `ends` says where each one stops. An
    epoch puts evenly spaced marks on the line at a random offset, and visits the marks in a random order.
    """
    size = len(ends)
    epochs, indices = np.divmod(positions, size)
    key = fold_wide(hashing.named_key(f"order/weighted/{seed}"), epochs)
    zeros = np.zeros_like(positions)  # Adding these widens 32-bit integers, on the host and on a device.
    marks = zeros + permute(indices, size, key)
    offsets = 2 * (zeros + hashing.fold(key, np.uint32(0))[0]) + 1
    points = _round_as_float64((marks - _ORIGIN) * _UNIT + offsets, size)
    ids = np.minimum(np.searchsorted(ends, points, side="right"), last_id)
    # An example's marks take the two sides in turn, and the side of its first mark changes with each epoch.
    starts = np.where(ids > 0, ends[np.maximum(ids - 1, 0)], _ZERO)
    before_start = _round_as_float64(np.maximum(starts, _ZERO + offsets) - offsets, size)
    first_marks = _ORIGIN + ((before_start + (_UNIT - 1)) >> _FRACTION_BITS)
    return ids, epochs * size + marks, epochs + marks - first_marks


def _round_as_float64(points: np.ndarray, size: int) -> np.ndarray:
    """Rounds points to 53 significant bits, with ties to even. A seed's order is defined in float64."""
    if size <= _EXACT_BELOW:
        return points
    wholes, spacing = (points >> _FRACTION_BITS) + _ORIGIN, np.zeros_like(points) + 1
    for doubling in range((size // _EXACT_BELOW).bit_length()):
        spacing = np.where(wholes >= _EXACT_BELOW << doubling, 2 * spacing, spacing)
    multiples, rest = np.divmod(points, spacing)
    return (multiples + (2 * rest + multiples % 2 > spacing)) * spacing


class repeated(Order):
    """Follows the default order, but gives each example several times in a row, for repeated augmentation.

    An epoch is still `len(source)` positions, so it covers `1 / times` of the examples, as in DeiT.

    Args:
        times: The number of copies of each example. Each copy has its own random draws.
    """

    times: int

    def check(self) -> None:
        whole_number("times", self.times, least=1, below=2**31)

    def __call__(self, positions: np.ndarray, stream: Stream) -> Drawn:
        original_positions, copies = np.divmod(positions, self.times)
        ids, epochs = shuffled()(original_positions, stream)
        return ids, epochs * self.times + copies


def checked_weights(name: str, given: Any) -> np.ndarray:
    """Returns a user's weights as a float64 vector, or raises a ValueError that calls them `name`."""
    weights = np.asarray(given)
    if weights.shape[1:] == (1,):
        weights = weights[:, 0]
    if weights.ndim != 1 or weights.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be a list of numbers, not {weights.dtype} of shape {weights.shape}.")
    is_valid = np.isfinite(weights) & (weights >= 0)
    if not is_valid.all():
        index = is_valid.argmin()
        raise ValueError(f"{name} must be finite and at least 0, but number {index} is {weights[index]}.")
    if not weights.any():
        raise ValueError(f"{name} must hold a number above 0.")
    return weights.astype(np.float64)
