"""What an order is, and those that go through the examples epoch by epoch."""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from input_pipeline.base import hashing
from input_pipeline.base.schema import Info
from input_pipeline.base.values import Value
from input_pipeline.orders.permutation import permute

Drawn = tuple[np.ndarray, np.ndarray]  # ids, and their visits
Fitted = Callable[[np.ndarray], Drawn]


class Examples(Protocol):
    """What an order may ask of a source."""

    info: Info
    part_sizes: tuple[int, ...]

    def __len__(self) -> int: ...

    def column(self, name: str) -> Any: ...


class Stream(NamedTuple):
    """All that an order may depend on, beside the position."""

    source: Examples
    batch_size: int
    seed: int


class Order(Value, abc.ABC):
    """A pure function of the position. Row r of step s is position `s * batch_size + r`."""

    depends_on_batch_size: ClassVar[bool] = False

    @abc.abstractmethod
    def __call__(self, positions: np.ndarray, stream: Stream) -> Drawn:
        """The id at each position, and its visit: a number that differs each time that id comes.

        An example's draws follow from its id and visit.
        """

    def fitted(self, stream: Stream) -> Fitted:
        """The function for one stream. A loader asks once, so this is the place to read the source."""
        return functools.partial(_drawn, self, stream)

    @property
    def name(self) -> str:
        """What a saved position calls it."""
        return f"{self!r:.200}"

    def digest(self, source_digest: str) -> str:
        """Names the source in this order, in a saved position."""
        try:
            return hashing.digest_of(source_digest, type(self).__name__, self._compared())
        except TypeError:
            raise ValueError(f"{self!r} holds more than data. Give it its own digest method.") from None


def _drawn(order: Order, stream: Stream, positions: np.ndarray) -> Drawn:
    return order(positions, stream)


class shuffled(Order):
    """Epoch after epoch, each a fresh permutation."""

    def __call__(self, positions: np.ndarray, stream: Stream) -> Drawn:
        epochs, indices = np.divmod(positions, len(stream.source))
        key = hashing.fold_wide(hashing.named_key(f"order/{stream.seed}"), epochs)
        return permute(indices, len(stream.source), key), epochs

    def digest(self, source_digest: str) -> str:
        return source_digest


class unshuffled(Order):
    """Epoch after epoch, each as the source has it."""

    def __call__(self, positions: np.ndarray, stream: Stream) -> Drawn:
        epochs, indices = np.divmod(positions, len(stream.source))
        return indices, epochs

    def digest(self, source_digest: str) -> str:
        return hashing.digest_of(source_digest, "in order")


class one_pass(Order):
    """Each example once, and then padding, whose id is -1."""

    def __call__(self, positions: np.ndarray, stream: Stream) -> Drawn:
        return np.where(positions < len(stream.source), positions, -1), np.zeros_like(positions)
