"""What an order is, and those that go through the examples epoch by epoch."""

import abc
from typing import Any, NamedTuple, Protocol

import numpy as np

from input_pipeline.base import hashing
from input_pipeline.base.values import Value
from input_pipeline.orders.permutation import permute


class Examples(Protocol):
    """What an order may ask of a source."""

    def __len__(self) -> int: ...

    def column(self, name: str) -> Any: ...


class Stream(NamedTuple):
    """All that an order may depend on, beside the position."""

    source: Examples
    batch_size: int
    seed: int


class Order(Value, abc.ABC):
    """A pure function of the position. Row r of step s is position `s * batch_size + r`."""

    @abc.abstractmethod
    def __call__(self, positions: np.ndarray, stream: Stream) -> tuple[np.ndarray, np.ndarray]:
        """The id at each position, and its visit: a number that differs each time that id comes.

        An example's draws follow from its id and visit.
        """

    def digest(self, source_digest: str) -> str:
        """Names the source in this order, in a saved position."""
        try:
            return hashing.digest_of(source_digest, type(self).__name__, self._compared())
        except TypeError:
            raise ValueError(f"{self!r} holds more than data. Give it its own digest method.") from None


class shuffled(Order):
    """Epoch after epoch, each a fresh permutation."""

    def __call__(self, positions: np.ndarray, stream: Stream) -> tuple[np.ndarray, np.ndarray]:
        epochs, indices = np.divmod(positions, len(stream.source))
        key = hashing.fold_wide(hashing.named_key(f"order/{stream.seed}"), epochs)
        return permute(indices, len(stream.source), key), epochs

    def digest(self, source_digest: str) -> str:
        return source_digest


class unshuffled(Order):
    """Epoch after epoch, each as the source has it."""

    def __call__(self, positions: np.ndarray, stream: Stream) -> tuple[np.ndarray, np.ndarray]:
        epochs, indices = np.divmod(positions, len(stream.source))
        return indices, epochs

    def digest(self, source_digest: str) -> str:
        return hashing.digest_of(source_digest, "in order")


class one_pass(Order):
    """Each example once, and then padding, whose id is -1."""

    def __call__(self, positions: np.ndarray, stream: Stream) -> tuple[np.ndarray, np.ndarray]:
        return np.where(positions < len(stream.source), positions, -1), np.zeros_like(positions)
