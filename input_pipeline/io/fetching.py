"""Fetches byte ranges of a bucket's objects: many at once, in the order requested, and with retries.

A `Fetcher` takes the jobs for one folder, and one scheduler limits the requests of the whole process. The
scheduler halves that limit when the service says that it is busy, and raises it again with each success.
"""

import asyncio
import atexit
import collections
import contextlib
import functools
import heapq
import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import IO, TYPE_CHECKING, Any

from input_pipeline.io import paths, resources
from input_pipeline.io.clients import client_for
from input_pipeline.io.packages import require
from input_pipeline.io.retry import Failure, Retries, WrongBytesError, status_of
from input_pipeline.schema import DataError

if TYPE_CHECKING:
    from upath import UPath

MAX_REQUEST_BYTES = 4 << 20

_MAX_REQUESTS, _MIN_REQUESTS, _MAX_BYTES = 256, 8, 64 << 20  # in flight at once
_SECONDS_BETWEEN_HALVINGS = 0.5  # The requests that were already open report the same overload.
_REQUESTS_PER_FILE = 8
_MIN_TIMEOUT_SECONDS, _MAX_TIMEOUT_SECONDS = 1, 120  # The timeout doubles each time that it runs out.
_TIMEOUT_OVER_MEAN = 5
_MIN_BYTES_PER_SECOND = 500_000
_SECONDS_TO_STOP = 5
_IGNORES_RANGES = re.compile("non-partial response|Range request not supported", re.IGNORECASE)  # obstore's


class BadObjectError(DataError):
    """A store's file in a bucket is missing or damaged. `problem` says which file, and what is wrong."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.problem}. Delete the store, and prepare, save or copy it again."


class NoRangesError(DataError, ValueError):
    """An HTTP server sends the whole file when it is asked for a range."""


class Job:
    """A request for one byte range, and its outcome.

    It does the work of a `Future` with one lock. A future's dozen objects, for each of thousands of jobs a
    second, would set off full garbage collections.

    Args:
        file: The object's name within the fetcher's folder.
        start: The offset of the first byte.
        size: The number of bytes.
        accept: Returns whether some bytes are correct. If they are not, they are fetched again.

    Attributes:
        outcome: The bytes or the DataError, once there is one.
        is_wanted: Set it to False to drop the job.
    """

    __slots__ = ("_pending", "accept", "file", "is_wanted", "outcome", "retries", "size", "start", "timeouts")

    def __init__(
        self, file: str, start: int, size: int, accept: Callable[[memoryview], bool] = lambda _: True
    ) -> None:
        self.file, self.start, self.size, self.accept = file, start, size, accept
        self.outcome: memoryview | Exception | None = None
        self.is_wanted = True
        self.retries: Retries | None = None
        self.timeouts = 0
        self._pending = threading.Lock()
        self._pending.acquire()

    def finish(self, outcome: memoryview | Exception) -> None:
        """Sets the outcome, unless there is one. Only the event loop calls it."""
        if self.outcome is None:
            self.outcome, self.is_wanted = outcome, False
            self._pending.release()

    def result(self) -> memoryview:
        """Waits for the bytes and returns them. Raises DataError if they could not be fetched."""
        resources.wait_until(lambda seconds: self.outcome is not None or self._pass_lock(seconds))
        if isinstance(self.outcome, memoryview):
            return self.outcome
        assert self.outcome
        raise type(self.outcome)(*self.outcome.args)  # Each waiter gets its own, with its own traceback.

    def _pass_lock(self, seconds: float) -> bool:
        is_open = self._pending.acquire(timeout=seconds)
        if is_open:
            self._pending.release()
        return is_open


class Fetcher:
    """Fetches ranges of the objects in a folder, on fsspec's event loop. Any thread may give it jobs."""

    def __init__(self, folder: "UPath") -> None:
        self._folder = folder
        self._filesystem = paths.filesystem_of(folder)
        self._client, self._key = client_for(folder, self._filesystem)
        self._client_has_worked = False
        self._scheduler = _scheduler_for(resources.process_id)
        self._mean_seconds = self._last_success = 0.0

    def start(self, jobs: Sequence[Job]) -> None:
        """Queues the jobs, and returns at once."""
        if jobs:
            self._scheduler.loop.call_soon_threadsafe(self._scheduler.add, self, jobs)

    def download(self, name: str, size: int, file: IO[bytes]) -> None:
        """Writes an object to `file`, with a few requests in flight."""
        started: collections.deque[Job] = collections.deque()
        try:
            for span in resources.ranges(size, MAX_REQUEST_BYTES):
                if len(started) == _REQUESTS_PER_FILE:
                    file.write(started.popleft().result())
                started.append(Job(name, span.start, len(span)))
                self.start([started[-1]])
            while started:
                file.write(started.popleft().result())
        finally:
            for job in started:
                job.is_wanted = False

    async def attempt(self, job: Job) -> bool:
        """Tries a job once, and returns whether to try it again.

        After a failure, it pauses while it still holds its slot, so that a struggling bucket gets a rest.
        """
        seconds = max(_MIN_TIMEOUT_SECONDS, _TIMEOUT_OVER_MEAN * self._mean_seconds)
        seconds = min(seconds * 2**job.timeouts, _MAX_TIMEOUT_SECONDS)
        if job.timeouts > 1:  # The link may be slow instead of stalled.
            seconds += self._scheduler.bytes_in_flight / _MIN_BYTES_PER_SECOND
        failure: Exception
        try:
            await self._fill(job, seconds)
            return False
        except TimeoutError:
            job.timeouts += 1
            failure = TimeoutError(f"no answer in {seconds:.0f} seconds")
        except Exception as error:  # Each provider's client raises its own exception types.
            failure = error
        if Failure.of(failure) is Failure.BUSY:
            self._scheduler.slow_down()
        job.retries = job.retries or Retries(self._folder)
        pause = job.retries.pause_after(failure)
        if pause is None:
            self._give_up(job, failure, job.retries.first_failure)
            return False
        await asyncio.sleep(pause)
        return True

    async def _fill(self, job: Job, seconds: float) -> None:
        began = time.monotonic()
        async with asyncio.timeout(seconds):
            data = memoryview(await self._read(job.file, job.start, job.start + job.size))
        if len(data) != job.size:
            raise WrongBytesError(f"{len(data):,} bytes arrived instead of {job.size:,}")
        if not job.accept(data):
            raise WrongBytesError("they do not match their checksum")
        self._last_success = time.monotonic()
        self._mean_seconds += (self._last_success - began - self._mean_seconds) / 16
        self._scheduler.speed_up()
        job.finish(data)

    async def _read(self, file: str, start: int, end: int) -> Any:
        """Reads a range with obstore, or with fsspec where obstore cannot.

        That includes a bucket that needs a setting which only fsspec's client has, such as who pays.
        """
        if self._client:
            try:
                data = await self._client.get_range_async(self._key + file, start=start, end=end)
                self._client_has_worked = True
                return data
            except Exception as error:
                if _IGNORES_RANGES.search(str(error)):
                    raise NoRangesError(
                        f"The server of {self._folder} ignores requests for byte ranges, so the store cannot "
                        "be streamed. Leave out cache_limit to copy it, or use a server such as nginx."
                    ) from None
                is_past_the_end = status_of(error) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
                if self._client_has_worked or is_past_the_end or Failure.of(error) is Failure.BUSY:
                    raise
        name = (self._folder / file).path
        if self._filesystem.async_impl:
            return await self._filesystem._cat_file(name, start=start, end=end)  # noqa: SLF001 (its async form)
        # Without `cache_type`, a client that opens the file, as Hugging Face's does, reads megabytes ahead.
        read = functools.partial(self._filesystem.cat_file, name, start=start, end=end, cache_type="none")
        return await self._scheduler.loop.run_in_executor(self._scheduler.threads, read)

    def _give_up(self, job: Job, failure: Exception, first_failure: float) -> None:
        """Fails the job, and this fetcher's other jobs too if the bucket seems to be down."""
        file, failed = self._folder / job.file, [job]
        error: Exception = failure
        if isinstance(failure, FileNotFoundError):
            error = BadObjectError(f"{file} is missing")
        elif status_of(failure) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            error = BadObjectError(f"{file} is damaged: it ends before byte {job.start:,}")
        elif isinstance(failure, WrongBytesError):
            span = f"{job.start:,} to {job.start + job.size:,}"
            error = BadObjectError(f"{file} is damaged at bytes {span}: {failure}")
        else:
            if not isinstance(failure, NoRangesError):
                error = paths.unreachable(file, failure)
            if self._last_success < first_failure:  # Nothing has arrived since, so the rest would fail too.
                failed += self._scheduler.jobs_of(self)
        for each in failed:
            each.finish(error)


_Entry = tuple[int, Fetcher, Job]  # The number is the job's rank.


class _Scheduler:
    """Starts the jobs of all a process's stores in order. They share its link and its limit on open files.

    Its methods run on the event loop.
    """

    def __init__(self) -> None:
        self.loop = require("fsspec.asyn").get_loop()
        max_files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
        self._max_slots = min(max_files // 4, _MAX_REQUESTS) if max_files > 0 else _MAX_REQUESTS
        self.slots, self._last_halving = self._max_slots, 0.0
        self.threads = ThreadPoolExecutor(self._max_slots, thread_name_prefix=resources.THREAD_NAME)
        self.bytes_in_flight = 0
        self.running: dict[asyncio.Task[bool], _Entry] = {}
        self._waiting: list[_Entry] = []  # A heap, in which a job that is retried keeps its rank.
        self._ranks = itertools.count()
        atexit.register(self._stop, resources.process_id)

    def add(self, fetcher: Fetcher, jobs: Sequence[Job]) -> None:
        for job in jobs:
            heapq.heappush(self._waiting, (next(self._ranks), fetcher, job))
        self._start_more()

    def jobs_of(self, fetcher: Fetcher) -> list[Job]:
        return [job for _, owner, job in (*self.running.values(), *self._waiting) if owner is fetcher]

    def slow_down(self) -> None:
        if time.monotonic() - self._last_halving > _SECONDS_BETWEEN_HALVINGS:
            self._last_halving = time.monotonic()
            self.slots = min(max(self.slots // 2, _MIN_REQUESTS), self.slots)

    def speed_up(self) -> None:
        self.slots = min(self.slots + 1, self._max_slots)

    def _start_more(self) -> None:
        while self._waiting and len(self.running) < self.slots and self.bytes_in_flight < _MAX_BYTES:
            _, fetcher, job = entry = heapq.heappop(self._waiting)
            if job.is_wanted:
                task = self.loop.create_task(fetcher.attempt(job))
                self.running[task] = entry
                self.bytes_in_flight += job.size
                task.add_done_callback(self._on_done)

    def _on_done(self, task: asyncio.Task[bool]) -> None:
        _, _, job = entry = self.running.pop(task)
        self.bytes_in_flight -= job.size
        if not task.cancelled() and task.result():
            heapq.heappush(self._waiting, entry)
        self._start_more()

    def _stop(self, process_id: int) -> None:
        """Cancels every request as Python exits. obstore's threads must not call into it afterwards."""

        async def cancel_all() -> None:
            self._max_slots = self.slots = 0
            for task in self.running:
                task.cancel()
            await asyncio.gather(*self.running, return_exceptions=True)

        if process_id == resources.process_id:
            with contextlib.suppress(TimeoutError):
                asyncio.run_coroutine_threadsafe(cancel_all(), self.loop).result(_SECONDS_TO_STOP)


@functools.cache
def _scheduler_for(process_id: int) -> _Scheduler:
    """Returns the process's scheduler. A forked child gets a new one."""
    return _Scheduler()
