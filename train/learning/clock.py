"""How long training takes, and how much of that is spent waiting for input."""

import contextlib
import dataclasses
import datetime
import time
from collections.abc import Iterator


@dataclasses.dataclass
class Clock:
    """Seconds so far. Compiling, evaluating and saving are not training."""

    training: float = 0.0
    waiting: float = 0.0
    steps: int = 0

    @contextlib.contextmanager
    def add_to(self, total: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        setattr(self, total, getattr(self, total) + time.perf_counter() - start)

    @property
    def input_wait(self) -> float:
        return self.waiting / self.training if self.training else 0.0

    @property
    def steps_per_second(self) -> float:
        return self.steps / self.training if self.training else 0.0

    def time_for(self, steps: int) -> datetime.timedelta:
        return datetime.timedelta(seconds=round(steps * self.training / max(self.steps, 1)))
