"""Makes batches: one at a time, or ahead of the training loop on threads."""

import collections
import contextlib
import functools
import gc
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from input_pipeline.execution.device import DeviceExecutor, Placement
from input_pipeline.execution.host import Watch
from input_pipeline.execution.plan import ChainPlan
from input_pipeline.io import resources
from input_pipeline.io.paths import UnreachableError
from input_pipeline.native.binding import Workers, library
from input_pipeline.orders.order import Sampler
from input_pipeline.transforms.functions import is_in_function

Fetch = Callable[[], Sequence[Any]]  # Makes some consecutive steps, up to their transfer.

_BYTES_PER_BURST, _STEPS_PER_BURST = 24 << 20, 128
# The cores share each batch's examples. A few more batches keep them busy while one is read or sent.
_LEAST_BATCHES_AT_ONCE, _CORES_PER_BATCH = 4, 16
_FEWEST_WINDOWS_IN_EPOCH, _MOST_ROWS_IN_WINDOW = 12, 1 << 16


class Runner:
    """Builds the batch for any step on one placement. It is stateless.

    Args:
        plan: The checked chain.
        placement: Where the rows go.
        make_sampler: Takes the rows to plan, and what to work out with their keys.
        num_threads: The user's choice, if any.
        raw: Whether to give the pair that the transform takes, instead of the batch.
    """

    def __init__(
        self,
        plan: ChainPlan,
        placement: Placement,
        make_sampler: Callable[..., Sampler],
        num_threads: int | None,
        *,
        raw: bool,
    ) -> None:
        library()  # If the kernels have not been compiled, this says so at once.
        self._plan, self._num_threads = plan, num_threads
        self._cores = num_threads or resources.usable_cores()
        self.host = plan.host_executor(may_finish=placement.is_one_cpu and not raw)
        self.device = DeviceExecutor(
            plan.transform,
            placement,
            plan.steps_done,
            plan.meaning,
            is_finished=self.host.is_whole_chain,
            raw=raw,
        )
        # A host operation that mixes rows needs the other processes' rows too.
        mixes_rows = any(operation.mixes_rows for operation in self.host.head)
        self._own_rows = placement.rows if mixes_rows else slice(None)
        rows = np.arange(placement.batch_size) if mixes_rows else placement.rows
        self.sampler = make_sampler(rows, stages=[self.host.precompute])

    def make(self, step: int, watch: Watch | None = None) -> Any:
        """Builds one step's batch on this thread. Each part of that is run through `watch`."""
        with contextlib.closing(Workers(min(self._cores, len(self.sampler.rows)))) as workers:
            (transferred,) = self._fetch(range(step, step + 1), workers, watch)
        if watch is None:
            return self.device.finish(transferred)
        return watch(
            "transform" if self.device.runs_jit else "transfer", lambda: self.device.finish(transferred)
        )

    def prefetcher(self, stop: int | None) -> "Prefetcher":
        """Returns an object that fetches steps ahead within the memory budget, for `device.finish`."""
        source, operations = self._plan.source, self.host.operations
        step_bytes = [len(self.sampler.rows) * operation.row_bytes for operation in operations]
        burst = min(_STEPS_PER_BURST, 1 + _BYTES_PER_BURST // (1 + max(step_bytes)))
        if source.remotes or any(operation.is_slow for operation in operations):
            burst = 1
        steps_in_budget = resources.prefetch_budget() // (1 + sum(step_bytes))
        burst = max(1, min(burst, steps_in_budget // 2))
        depth = max(1, min(self._batches_at_once() + 1, steps_in_budget // burst - 1))  # One more is in use.
        threads = min(self._batches_at_once(), depth)

        workers = Workers(self._cores, threads)
        lookahead = Lookahead(self._plan, self.sampler, stop) if source.remotes else None
        planner = Planner(self.sampler, stop)
        closers = [workers.close, planner.close, *([lookahead.close] if lookahead else [])]
        start = functools.partial(self._start, workers, planner, lookahead)
        return Prefetcher(
            start,
            num_threads=threads,
            depth=depth,
            burst=burst,
            stop=stop,
            closers=closers,
            may_stall=bool(source.remotes) or source.info.is_user_object,
        )

    def _batches_at_once(self) -> int:
        # A user's object may not be thread-safe. If the host only reads, one thread outruns any model.
        if self._plan.source.info.is_user_object or len(self.host.operations) == 1:
            return self._num_threads or 1
        return min(self._cores, max(_LEAST_BATCHES_AT_ONCE, 2 + self._cores // _CORES_PER_BATCH))

    def _start(
        self, workers: Workers, planner: "Planner", lookahead: "Lookahead | None", steps: range
    ) -> Fetch:
        wait = lookahead.expect(steps) if lookahead else None

        def fetch() -> list[Any]:
            planner.plan_ahead(steps)
            if wait:
                wait()
            return self._fetch(steps, workers)

        return fetch

    def _fetch(self, steps: range, workers: Workers, watch: Watch | None = None) -> list[Any]:
        planned, keys = self.sampler.plan(steps)
        rows = self.host(planned, keys, workers, watch)
        shape = len(steps), len(self.sampler.rows)
        columns = [
            values.reshape(*shape, *values.shape[1:])[:, self._own_rows] for values in (keys, *rows.values())
        ]
        transfers = [
            functools.partial(self.device.transfer, dict(zip(rows, own_rows, strict=True)), own_keys)
            for own_keys, *own_rows in zip(*columns, strict=True)
        ]
        return [watch("transfer", transfer) if watch else transfer() for transfer in transfers]


class Prefetcher:
    """Serves one step while threads work on the steps that follow.

    The threads hold no reference to this object, so dropping it ends them. Only a few steps are ever queued,
    so a program can exit while a prefetcher is alive.

    Args:
        start: Returns the job that fetches some steps. It is called in order, by the thread that asks.
        num_threads: How many jobs run at once.
        depth: How many jobs are queued or running.
        burst: How many steps a job fetches. Waking a thread, and each call into NumPy, costs more than the
            work on a small batch does.
        stop: The first step that is never fetched, if any.
        closers: Are called once the threads have ended.
        may_stall: Whether a job may wait minutes, for a bucket or for a user's object that reads one.
    """

    def __init__(
        self,
        start: Callable[[range], Fetch],
        *,
        num_threads: int,
        depth: int,
        burst: int,
        stop: int | None,
        closers: Sequence[Callable[[], None]] = (),
        may_stall: bool = False,
    ) -> None:
        self._start, self._burst, self._stop, self._depth = start, burst, stop, depth
        self._queue: collections.deque[tuple[range, Future[Sequence[Any]]]] = collections.deque()
        self._ready: dict[int, Any] = {}
        self._pool = resources.ThreadPool(num_threads)
        self._process_id = resources.process_id
        self._wait = resources.wait_for if may_stall else functools.partial(_wait_on_pipe, resources.Pipe())
        self.close = weakref.finalize(self, _shut_down, self._pool, self._process_id, closers)

    def get(self, step: int) -> Any:
        """Returns what was fetched for a step, or raises that fetch's error. Asking again tries again."""
        if resources.process_id != self._process_id:
            raise RuntimeError(
                f"This iterator's threads stayed in the process that forked. {resources.SPAWN_INSTEAD}"
            )
        if step not in self._ready:
            while self._queue and self._queue[0][0].start != step:
                self._queue.pop()[1].cancel()
            self._fill_queue(step)
            steps, future = self._queue.popleft()
            self._wait(future)
            if len(steps) > 1 and future.exception():  # The fault may belong to a later step.
                return self._start(steps[:1])()[0]
            self._ready = dict(zip(steps, future.result(), strict=True))
            self._fill_queue(steps.stop)
        return self._ready.pop(step)

    def _fill_queue(self, first_step: int) -> None:
        while len(self._queue) < self._depth:
            start = self._queue[-1][0].stop if self._queue else first_step
            stop = start + self._burst
            steps = range(start, stop if self._stop is None else min(stop, self._stop))
            if not steps:
                return
            self._queue.append((steps, self._pool.submit(self._start(steps))))


def _wait_on_pipe(wakeup: resources.Pipe, future: Future[Any]) -> None:
    """Has the worker wake this thread through a pipe, and so with the GIL released.

    A future wakes it while holding the GIL. Where every core is busy, the woken thread then takes the waker's
    core, and the GIL stays held for milliseconds by a thread that is not running.
    """
    if not future.done():
        future.add_done_callback(lambda _: os.write(wakeup.write_end, b"!"))
    while not future.done():
        os.read(wakeup.read_end, 64)


def _note_collection(phase: str, info: object) -> None:
    global _collecting_thread
    _collecting_thread = threading.get_ident() if phase == "start" else None


_collecting_thread: int | None = None  # The thread in which the garbage collector is running, if any.
gc.callbacks.append(_note_collection)


def _shut_down(pool: resources.ThreadPool, process_id: int, closers: Sequence[Callable[[], None]]) -> None:
    if resources.process_id != process_id:  # A fork has none of the threads, and their locks may stay held.
        return
    # The garbage collector may call this anywhere, even under a lock that the threads are waiting for. They
    # may also be waiting for a user's function, and one of them cannot join itself.
    is_own_thread = threading.current_thread().name.startswith(resources.THREAD_NAME)
    may_wait = not (_collecting_thread == threading.get_ident() or is_in_function.get() or is_own_thread)
    pool.shutdown(wait=may_wait, cancel_futures=True)
    if may_wait:  # Otherwise a fetch may still be using what they close.
        for close in closers:
            close()


class Planner:
    """Plans the sampler's next block on a background thread, so that the fetches need not wait for it.

    Planning takes the GIL hundreds of times. Beside a busy Python thread, that lasts for seconds.
    """

    def __init__(self, sampler: Sampler, stop: int | None) -> None:
        self._sampler, self._stop = sampler, stop
        self._thread = resources.ThreadPool(1)

    def plan_ahead(self, steps: range) -> None:
        """Starts to plan the next block, if the steps that are being fetched are far enough into theirs."""
        later = self._sampler.steps_to_plan_ahead(steps)
        if later and (self._stop is None or later.start < self._stop):
            with contextlib.suppress(RuntimeError):  # No thread may start once the program is ending.
                self._thread.submit(self._sampler.plan, later)  # An error recurs at its own step.

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


class Lookahead:
    """Tells a source that is streamed from a bucket which rows will be read, some steps in advance.

    It requests a window of steps at a time, in which neighbouring rows are fetched as one range. The next
    window is fetched while the current one is read. After a start or a jump, windows grow from one step, so
    the first batch waits only for its own rows.

    The bytes never pass through Python. obstore receives each range on its own threads, without the GIL, and
    images are decoded from the buffer that it returns. Python runs once per request, and once per checksum.
    """

    def __init__(self, plan: ChainPlan, sampler: Sampler, stop: int | None) -> None:
        source = plan.source
        self._source, self._fields, self._sampler, self._stop = source, list(plan.read_fields), sampler, stop
        row_bytes = max(remote.row_bytes for remote in source.remotes)
        rows = min(resources.prefetch_budget() / 2 / max(row_bytes, 1), _MOST_ROWS_IN_WINDOW)
        steps = min(rows / len(sampler.rows), len(source) / sampler.batch_size / _FEWEST_WINDOWS_IN_EPOCH)
        self._longest_window = max(round(steps), 1)
        self._windows: list[tuple[range, Future[object]]] = []
        self._outage: UnreachableError | None = None
        self._thread = resources.ThreadPool(1)

    def expect(self, steps: range) -> Callable[[], object]:
        """Announces the next steps. The result waits until their rows are requested, and pins them."""
        self._windows = [(window, asked) for window, asked in self._windows if window.stop > steps.start]
        if not (self._windows and steps.start in self._windows[0][0]):
            self._windows = []
            self._add_window(steps)
        last = self._windows[-1][0]
        while last.start < steps.stop and last.stop != self._stop:
            stop = last.stop + min(2 * len(last), self._longest_window)
            last = range(last.stop, min(stop, self._stop or stop))
            self._add_window(last)
        needed = [asked for window, asked in self._windows if window.start < steps.stop]
        return lambda: [resources.wait_for(asked).result() for asked in needed]

    def close(self) -> None:
        self._windows = []
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _add_window(self, window: range) -> None:
        self._windows.append((window, self._thread.submit(self._ask_for, window)))

    def _ask_for(self, steps: range) -> object:
        if self._outage:  # The iterator ends with that error, and should not wait out another outage.
            raise self._outage
        try:
            ids, _ = self._sampler.drawn(steps)
            return self._source.fetch_ahead(ids[ids >= 0], self._fields)
        except UnreachableError as error:
            self._outage = error
            raise
        except Exception:  # Reading meets the same error again, at the step that it belongs to.
            return None
