"""A stage is one thing that happens to rows on their way to being a batch."""

import abc
import enum
from typing import Any, ClassVar, Self


class Runs(enum.Enum):
    """Where a stage runs, in the order that rows come by. It is called with `(rows, keys)`."""

    PLANNING = enum.auto()  # on thousands of rows at once, before they are read; it gives rows
    HOST = enum.auto()  # on one or more steps' NumPy rows, on any thread; it gives rows
    TRANSFER = enum.auto()  # on one step's rows, on any thread; what it gives is prefetched
    # On what was prefetched, on the consumer's thread: processes must launch computations in the same order.
    DEVICE = enum.auto()


class Stage(abc.ABC):
    """It pickles, and keeps nothing from one call to the next that could change a result."""

    name: str
    advice: ClassVar[str] = "Use larger batches."  # for when it is the slowest
    runs: ClassVar[Runs] = Runs.HOST
    threads: int | None = None  # how many batches it would have in the making, where it matters to it
    slow: bool = False  # whether its time on a step dwarfs a call's, so that steps are fetched singly
    row_bytes: int = 0  # of what it makes

    @abc.abstractmethod
    def __call__(self, rows: Any, keys: Any) -> Any: ...

    def shared_by(self, threads: int) -> Self:
        """The stage for when that many of an iterator's threads call it at once. Close it afterwards."""
        return self

    def close(self) -> None:  # noqa: B027
        """Ends the threads that `shared_by` gave it."""

    def remark(self) -> str:
        """What `bench` should say of the calls so far."""
        return ""
