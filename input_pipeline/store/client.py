"""Fetches byte ranges of a bucket's objects: many at once, in the order requested, and with retries.

A `Fetcher` takes the jobs for one store, and one scheduler limits the requests of the whole process.

Cloud Storage is read by a small HTTP client that receives each range straight into its buffer, with the URL
and credentials that gcsfs provides. gcsfs's own reads copy each byte three times, and cost half as much again
as decoding the photo does. Any response that is not a plain answer to a range request is left to gcsfs.
"""

import asyncio
import collections
import contextlib
import functools
import itertools
import os
import random
import ssl
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import SplitResult, urlsplit

from input_pipeline.io import buckets, resources
from input_pipeline.io.packages import require
from input_pipeline.io.resources import THREAD_NAME
from input_pipeline.schema import DataError

MAX_REQUEST_BYTES = 4 << 20

_MAX_REQUESTS, _MAX_BYTES = 256, 64 << 20  # in flight at once
_THREADS_FOR_SYNC_CLIENTS = 64
_MAX_HEADER_BYTES = 16 << 10

_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.05, 4  # The pause doubles after each try.
_RETRY_SECONDS = 30
_MIN_TRIES, _TRIES_FOR_WRONG_BYTES = 3, 8
_MIN_TIMEOUT_SECONDS, _TIMEOUT_OVER_MEAN = 1, 5  # The timeout doubles each time that it runs out.
_MIN_BYTES_PER_SECOND = 500_000

_jitter = random.SystemRandom()  # It leaves the user's random state alone, and differs between hosts.
_tls_context = functools.cache(ssl.create_default_context)


class BadObjectError(DataError):
    """A store's file in a bucket is missing or damaged. `problem` says which file, and what is wrong."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.problem}. Save or copy the store again."


class _WrongBytesError(Exception):
    """A response had the wrong length or checksum. Another try may succeed."""


class _UnexpectedResponseError(Exception):
    """A response is not a plain answer to a range request."""


class Job(NamedTuple):
    """A request for one byte range.

    Attributes:
        file: The object's name within the fetcher's folder.
        start: The offset of the first byte.
        out: The buffer to fill. Its length is the length of the range.
        done: Completes when `out` is filled, or with a DataError. Cancelling it drops the job.
        accept: Returns whether the bytes in `out` are correct. If they are not, they are fetched again.
    """

    file: str
    start: int
    out: memoryview
    done: Future[None]
    accept: Callable[[], bool] = lambda: True


class Fetcher:
    """Fetches ranges of the objects in a folder, on fsspec's event loop. Any thread may give it jobs."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with buckets.client(folder) as (self._filesystem, self._prefix):
            self._scheduler = _scheduler_for(resources.process_id)
        self._mean_seconds = self._last_success = 0.0
        self._direct = None
        if _is_default_gcsfs(self._filesystem):
            self._direct = _DirectReader(self._filesystem, self._scheduler.connections)

    def start(self, jobs: Sequence[Job]) -> None:
        """Queues the jobs, and returns at once."""
        self._scheduler.waiting.extend([(self, job) for job in jobs])
        self._scheduler.loop.call_soon_threadsafe(self._scheduler.start_more)

    async def run(self, job: Job) -> None:
        """Runs a job with retries. It keeps its slot while it pauses, so a struggling bucket gets a rest."""
        began, timeouts = time.monotonic(), 0
        failure: Exception
        for tries in itertools.count(1):
            seconds = max(_MIN_TIMEOUT_SECONDS, _TIMEOUT_OVER_MEAN * self._mean_seconds) * 2**timeouts
            if timeouts > 1:  # The link may be slow instead of stalled.
                seconds += self._scheduler.bytes_in_flight / _MIN_BYTES_PER_SECOND
            try:
                return await self._try_once(job, seconds)
            except TimeoutError:
                timeouts += 1
                failure = TimeoutError(f"no answer in {seconds:.0f} seconds")
            except Exception as error:  # Each provider's client raises its own exception types.
                failure = error
            if _should_give_up(failure, tries, time.monotonic() - began):
                return self._give_up(job, failure, began)
            pause = min(_FIRST_PAUSE_SECONDS * 2 ** (tries - 1), _MAX_PAUSE_SECONDS)
            await asyncio.sleep(pause * (0.5 + _jitter.random()))
            if job.done.done():
                return None

    async def _try_once(self, job: Job, seconds: float) -> None:
        began = time.monotonic()
        name = f"{self._prefix}/{job.file}"
        async with asyncio.timeout(seconds):
            if not (self._direct and await self._direct.read(name, job.start, job.out)):
                await self._read_with_fsspec(name, job)
        if not job.accept():
            raise _WrongBytesError("they do not match their checksum")
        self._last_success = time.monotonic()
        self._mean_seconds += (self._last_success - began - self._mean_seconds) / 16
        with contextlib.suppress(InvalidStateError):
            job.done.set_result(None)

    async def _read_with_fsspec(self, name: str, job: Job) -> None:
        span = {"start": job.start, "end": job.start + len(job.out)}
        if self._filesystem.async_impl:
            data = await self._filesystem._cat_file(name, **span)  # noqa: SLF001 (fsspec's async form)
        else:
            read = functools.partial(self._filesystem.cat_file, name, **span)
            data = await self._scheduler.loop.run_in_executor(self._scheduler.threads, read)
        if len(data) != len(job.out):
            raise _WrongBytesError(f"{len(data):,} bytes arrived instead of {len(job.out):,}")
        job.out[:] = data

    def _give_up(self, job: Job, failure: Exception, began: float) -> None:
        """Fails the job, and this fetcher's other jobs too if the bucket seems to be down."""
        file, failed = self._folder / job.file, [job]
        error: DataError
        if isinstance(failure, FileNotFoundError):
            error = BadObjectError(f"{buckets.shown(file)} is missing")
        elif isinstance(failure, _WrongBytesError):
            span = f"{job.start:,} to {job.start + len(job.out):,}"
            error = BadObjectError(f"{buckets.shown(file)} is damaged at bytes {span}: {failure}")
        else:
            error = buckets.unreachable(file, failure)
            if self._last_success < began:  # Nothing has arrived meanwhile, so the rest would fail in turn.
                pending = [*self._scheduler.running.values(), *self._scheduler.waiting.copy()]
                failed += [other for fetcher, other in pending if fetcher is self]
        for each in failed:
            with contextlib.suppress(InvalidStateError):
                each.done.set_exception(error)


def _should_give_up(failure: Exception, tries: int, seconds: float) -> bool:
    if isinstance(failure, _WrongBytesError):
        return tries >= _TRIES_FOR_WRONG_BYTES
    is_refusal = isinstance(failure, FileNotFoundError | PermissionError) or "Forbidden" in str(failure)
    return tries >= _MIN_TRIES and (is_refusal or seconds > _RETRY_SECONDS)


class _Scheduler:
    """Starts the jobs of all a process's stores in order. They share its link and its limit on open files."""

    def __init__(self) -> None:
        self.loop = require("fsspec.asyn").get_loop()
        self.connections = _ConnectionPool()
        self.threads = ThreadPoolExecutor(_THREADS_FOR_SYNC_CLIENTS, thread_name_prefix=THREAD_NAME)
        self.waiting: collections.deque[tuple[Fetcher, Job]] = collections.deque()
        self.running: dict[asyncio.Task[None], tuple[Fetcher, Job]] = {}
        self.bytes_in_flight = 0
        max_files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
        self._slots = min(max_files // 4, _MAX_REQUESTS) if max_files > 0 else _MAX_REQUESTS

    def start_more(self) -> None:
        while self.waiting and len(self.running) < self._slots and self.bytes_in_flight < _MAX_BYTES:
            fetcher, job = self.waiting.popleft()
            if not job.done.done():
                task = self.loop.create_task(fetcher.run(job))
                self.running[task] = fetcher, job
                self.bytes_in_flight += len(job.out)
                task.add_done_callback(self._on_done)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        _, job = self.running.pop(task)
        self.bytes_in_flight -= len(job.out)
        self.start_more()


@functools.cache
def _scheduler_for(process_id: int) -> _Scheduler:
    """Returns the process's scheduler. A forked child gets a new one."""
    return _Scheduler()


def _is_default_gcsfs(filesystem: Any) -> bool:
    """Returns whether the file system is gcsfs, with no setting that changes its requests."""
    if not type(filesystem).__module__.startswith("gcsfs"):
        return False
    return not (filesystem.session_kwargs or filesystem.requester_pays)


class _DirectReader:
    """Reads ranges of Cloud Storage objects straight into their buffers."""

    def __init__(self, filesystem: Any, connections: "_ConnectionPool") -> None:
        self._filesystem, self._connections = filesystem, connections
        self._url = functools.lru_cache(4096)(lambda name: urlsplit(filesystem.url(name)))

    async def read(self, name: str, start: int, out: memoryview) -> bool:
        """Fills `out`. Returns False for a response that gcsfs should handle, such as a 403 or a redirect."""
        url = self._url(name)
        headers = {"Host": url.netloc, "Range": f"bytes={start}-{start + len(out) - 1}"}
        self._filesystem.credentials.apply(headers)
        lines = "".join(f"{key}: {value}\r\n" for key, value in headers.items())
        connection = await self._connections.acquire(url)
        try:
            await connection.send(f"GET {url.path}?{url.query} HTTP/1.1\r\n{lines}\r\n", start, out)
        except _UnexpectedResponseError:
            return False
        except BaseException:
            connection.transport.abort()
            raise
        self._connections.release(url, connection)
        return True


class _ConnectionPool:
    """Keeps the idle connections of one event loop open."""

    def __init__(self) -> None:
        self._idle: list[tuple[str, _Connection]] = []

    async def acquire(self, url: SplitResult) -> "_Connection":
        while self._idle:
            host, connection = self._idle.pop()
            if host == url.netloc and not connection.transport.is_closing():
                return connection
            connection.transport.abort()
        tls = _tls_context() if url.scheme == "https" else None
        host, port = str(url.hostname), url.port or (443 if tls else 80)
        _, connection = await asyncio.get_running_loop().create_connection(_Connection, host, port, ssl=tls)
        return connection

    def release(self, url: SplitResult, connection: "_Connection") -> None:
        self._idle.append((url.netloc, connection))


class _Connection(asyncio.BufferedProtocol):
    """An HTTP/1.1 connection that makes one range request at a time."""

    transport: Any

    def __init__(self) -> None:
        self._header = bytearray(_MAX_HEADER_BYTES)
        self._filled, self._is_in_body = 0, False  # `_filled` counts bytes of the header, then of the body.
        self._start = 0
        self._out: Any = None
        self._response: asyncio.Future[None] | None = None

    def send(self, request: str, start: int, out: memoryview) -> "asyncio.Future[None]":
        """Sends a request for the bytes from `start`. Returns a future that completes when `out` is full."""
        self._start, self._out = start, out
        self._response = asyncio.get_running_loop().create_future()
        self.transport.write(request.encode())
        return self._response

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        detail = f" ({error})" if error else ""
        self._finish(ConnectionError(f"the answer was cut off{detail}"))

    def get_buffer(self, hint: int) -> memoryview:
        return (self._out if self._is_in_body else memoryview(self._header))[self._filled :]

    def buffer_updated(self, count: int) -> None:
        self._filled += count
        try:
            if not self._is_in_body:
                self._parse_header()
        except (_UnexpectedResponseError, ConnectionError) as error:
            self._finish(error)
            self.transport.abort()
        if self._is_in_body and self._filled == len(self._out):
            self._finish(None)

    def _parse_header(self) -> None:
        """Checks the header once it is complete, and moves any bytes that follow it into the body."""
        blank_line = self._header.find(b"\r\n\r\n", 0, self._filled)
        if blank_line < 0 and self._filled < _MAX_HEADER_BYTES:
            return
        end = blank_line + 4
        header, size = self._header[:end].lower(), len(self._out or ())
        status = header[9:12].decode("latin-1")
        if status in ("408", "429") or status.startswith("5"):
            raise ConnectionError(f"HTTP status {status}")
        expected = f"\ncontent-length: {size}\r", f"\ncontent-range: bytes {self._start}-"
        if status != "206" or self._filled - end > size or not all(x.encode() in header for x in expected):
            raise _UnexpectedResponseError
        self._out[: self._filled - end] = self._header[end : self._filled]
        self._filled, self._is_in_body = self._filled - end, True

    def _finish(self, error: Exception | None) -> None:
        if self._response and not self._response.done():
            if error:
                self._response.set_exception(error)
            else:
                self._response.set_result(None)
        self._response = self._out = None
        self._filled, self._is_in_body = 0, False
