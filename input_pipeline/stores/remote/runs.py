"""Runs: stretches of a store's files that are in memory, or on their way."""

import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np


class Run:
    """Neighbouring ranges that come as one. It is kept, or fetched, for as long as it is referred to.

    A place is a file's number and an offset in it, as one integer.
    """

    __slots__ = ("__weakref__", "_data", "_done", "size", "start")

    def __init__(self, start: int, data: memoryview, done: Future[None] | None = None) -> None:
        self.start, self.size, self._data, self._done = start, len(data), data, done

    def data(self) -> memoryview:
        if done := self._done:
            if error := done.exception():
                raise type(error)(*error.args)
            self._done = None
        return self._data

    @property
    def has_failed(self) -> bool:
        return bool((done := self._done) and done.done() and done.exception())

    def __del__(self) -> None:
        if self._done:
            self._done.cancel()


class Runs:
    """Finds the runs that are still referred to. Python's work is for each run, and not for each row.

    Any thread may look. One at a time may add.
    """

    def __init__(self) -> None:
        self._table: tuple[Any, Any, Any] = np.array([-1]), np.array([-1]), np.array([lambda: None])

    def holding(self, places: np.ndarray) -> tuple[list[Any], np.ndarray]:
        """Some runs, and which of them holds each place. That is None where none does, or where it failed."""
        starts, stops, references = self._table
        numbers = starts.searchsorted(places, side="right") - 1
        numbers, which = np.unique(numbers * (places < stops[numbers]), return_inverse=True)
        runs = (reference() for reference in references[numbers].tolist())
        return [None if run and run.has_failed else run for run in runs], which

    def add(self, runs: Sequence[Run]) -> None:
        """They are sorted, and take the place of any that they overlap."""
        if not runs:
            return
        starts, sizes = np.array([(run.start, run.size) for run in runs]).T
        new, old = (starts, starts + sizes, np.fromiter(map(weakref.ref, runs), object)), self._table
        is_apart = new[1].searchsorted(old[0], side="right") == new[0].searchsorted(old[1])
        kept = is_apart & np.array([reference() is not None for reference in old[2].tolist()])
        kept[0] = True  # it stands for none
        joined = [np.concatenate([before[kept], added]) for before, added in zip(old, new, strict=True)]
        order = joined[0].argsort(kind="stable")
        self._table = joined[0][order], joined[1][order], joined[2][order]
