"""Telling a source that lies in a bucket which rows will be read, some steps before they are."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from input_pipeline.io.buckets import UnreachableError
from input_pipeline.io.resources import THREAD_NAME, prefetch_budget
from input_pipeline.orders.order import Sampler
from input_pipeline.sources.source import Source

_FEWEST_WINDOWS_IN_EPOCH, _MOST_ROWS_IN_WINDOW = 12, 1 << 16


class Lookahead:
    """It asks for a window of steps at a time, in which neighbouring rows are fetched as one.

    The window after the one being read is on its way. After a start or a jump, windows grow from one step, so
    the first batch waits only for its own rows.
    """

    def __init__(self, source: Source, fields: Sequence[str], sampler: Sampler, stop: int | None) -> None:
        self._source, self._fields, self._sampler = source, fields, sampler
        self._outage: UnreachableError | None = None
        row_bytes = max(remote.row_bytes for remote in source.remotes)
        rows = min(prefetch_budget() / 2 / max(row_bytes, 1), _MOST_ROWS_IN_WINDOW)
        steps = min(rows / len(sampler.rows), len(source) / sampler.batch_size / _FEWEST_WINDOWS_IN_EPOCH)
        self._longest, self._stop = max(round(steps), 1), stop
        self._windows: list[tuple[range, Future[object]]] = []
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=THREAD_NAME)

    def expect(self, steps: range) -> Callable[[], object]:
        """Call it in turn. The result waits until these steps are asked for, and keeps them at hand."""
        self._windows = [pair for pair in self._windows if pair[0].stop > steps.start]
        if not (self._windows and steps.start in self._windows[0][0]):
            self._windows = []
            self._add(steps)
        while self._windows[-1][0].start < steps.stop and self._windows[-1][0].stop != self._stop:
            last = self._windows[-1][0]
            stop = last.stop + min(2 * len(last), self._longest)
            self._add(range(last.stop, min(stop, self._stop or stop)))
        own = [asked for window, asked in self._windows if window.start < steps.stop]
        return lambda: [asked.result() for asked in own]

    def _add(self, window: range) -> None:
        self._windows.append((window, self._thread.submit(self._fetch, window)))

    def close(self) -> None:
        self._windows = []
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _fetch(self, steps: range) -> object:
        if self._outage:  # the iterator ends with it, and should not wait out another
            raise self._outage
        try:
            ids, _ = self._sampler.drawn(steps)
            return self._source.fetch_ahead(ids[ids >= 0], self._fields)
        except UnreachableError as error:
            self._outage = error
            raise
        except Exception:  # reading meets it again, at the step that it belongs to
            return None
