"""Orders that draw some examples more often than others."""

import functools
from typing import Any

import numpy as np

from input_pipeline import hashing
from input_pipeline.orders.order import Drawn, Fitted, Order, Stream, permute, shuffled
from input_pipeline.schema import whole_number


def checked_weights(name: str, given: Any) -> np.ndarray:
    weights = np.asarray(given)
    weights = weights[:, 0] if weights.shape[1:] == (1,) else weights
    if weights.ndim != 1 or weights.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be a list of numbers, not {weights.dtype} of shape {weights.shape}.")
    if len(wrong := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise ValueError(
            f"{name} must be finite and at least 0, but number {wrong[0]} is {weights[wrong[0]]}."
        )
    if not weights.any():
        raise ValueError(f"{name} must hold a number above 0.")
    return weights.astype(np.float64)


class weighted(Order):
    """Draws each example in proportion to its weight. `weights` is one an example, or the name of a field.

    In an epoch, an example comes as often as its share of the weights says, rounded up or down.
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
        return self.fitted(stream)(positions)

    def fitted(self, stream: Stream) -> Fitted:
        weights, size = self.weights, len(stream.source)
        if isinstance(weights, str):
            weights = checked_weights(f"The field {weights!r}", stream.source.column(weights))
        if len(weights) != size:
            raise ValueError(
                f"weighted has {len(weights):,} weights, but the source has {size:,} examples. "
                "Give one for each example, of the very split that is trained on."
            )
        sums = (weights / weights.max()).cumsum()
        return functools.partial(_marked, sums * (size / sums[-1]), stream.seed)


def _marked(ends: np.ndarray, seed: int, positions: np.ndarray) -> Drawn:
    """Each example has a stretch of a line, up to its end. An epoch is evenly spaced marks on that line."""
    epochs, indices = np.divmod(positions, size := len(ends))
    key = hashing.fold_wide(hashing.named_key(f"order/weighted/{seed}"), epochs)
    marks, shift = permute(indices, size, key), (hashing.fold(key, np.uint32(0))[0] + 0.5) / 2**32
    places = np.minimum(marks + shift, np.nextafter(ends[-1], 0))
    return np.searchsorted(ends, places, side="right"), epochs * size + marks


class repeated(Order):
    """The default order with each example `times` in a row, drawn afresh each time: repeated augmentation."""

    times: int

    def check(self) -> None:
        whole_number("times", self.times, least=1, below=2**31)

    def __call__(self, positions: np.ndarray, stream: Stream) -> Drawn:
        firsts, repeats = np.divmod(positions, self.times)
        ids, passes = shuffled()(firsts, stream)
        return ids, passes * self.times + repeats
