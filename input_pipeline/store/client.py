"""Fetching ranges of a folder's objects: many at once, in the order asked, and again if one goes wrong."""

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

from input_pipeline.io import buckets
from input_pipeline.io import resources as forking
from input_pipeline.io.packages import require
from input_pipeline.io.resources import THREAD_NAME
from input_pipeline.schema import DataError

# Receiving a range of a Cloud Storage object straight into its buffer.
#
# gcsfs gives the address and the credentials. Its own reads copy each byte three times, and cost half as much
# again as decoding the photo does. Whatever is not a plain answer to a ranged read is left to it.


_HEAD_BYTES = 16 << 10


class _NotPlainError(Exception):
    pass


def suits(files: Any) -> bool:
    """Whether it is gcsfs, with no setting that changes its requests."""
    if not type(files).__module__.startswith("gcsfs"):
        return False
    return not (files.session_kwargs or files.requester_pays)


class Connections:
    """Those that are open and idle, for one event loop."""

    def __init__(self) -> None:
        self._idle: list[tuple[str, _Connection]] = []

    async def take(self, address: SplitResult) -> "_Connection":
        while self._idle:
            host, connection = self._idle.pop()
            if host == address.netloc and not connection.transport.is_closing():
                return connection
            connection.transport.abort()
        tls = _tls() if address.scheme == "https" else None
        place = str(address.hostname), address.port or (443 if tls else 80)
        return (await asyncio.get_running_loop().create_connection(_Connection, *place, ssl=tls))[1]

    def give_back(self, address: SplitResult, connection: "_Connection") -> None:
        self._idle.append((address.netloc, connection))


class Direct:
    def __init__(self, files: Any, connections: Connections) -> None:
        self._files, self._connections = files, connections
        self._address = functools.lru_cache(4096)(lambda name: urlsplit(files.url(name)))

    async def read(self, name: str, start: int, out: memoryview) -> bool:
        """False for an answer, such as a refusal or a redirection, that gcsfs should deal with."""
        address = self._address(name)
        headers = {"Host": address.netloc, "Range": f"bytes={start}-{start + len(out) - 1}"}
        self._files.credentials.apply(headers)
        lines = "".join(f"{key}: {value}\r\n" for key, value in headers.items())
        connection = await self._connections.take(address)
        try:
            await connection.ask(f"GET {address.path}?{address.query} HTTP/1.1\r\n{lines}\r\n", start, out)
        except _NotPlainError:
            return False
        except BaseException:
            connection.transport.abort()
            raise
        self._connections.give_back(address, connection)
        return True


_tls = functools.cache(ssl.create_default_context)


class _Connection(asyncio.BufferedProtocol):
    transport: Any

    def __init__(self) -> None:
        self._head, self._filled, self._is_in_body, self._start = bytearray(_HEAD_BYTES), 0, False, 0
        self._out: Any = None
        self._answer: asyncio.Future[None] | None = None

    def ask(self, request: str, start: int, out: memoryview) -> "asyncio.Future[None]":
        self._start, self._out, self._answer = start, out, asyncio.get_running_loop().create_future()
        self.transport.write(request.encode())
        return self._answer

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        self._finish(ConnectionError(f"the answer was cut off{f' ({error})' if error else ''}"))

    def get_buffer(self, hint: int) -> memoryview:
        return (self._out if self._is_in_body else memoryview(self._head))[self._filled :]

    def buffer_updated(self, count: int) -> None:
        self._filled += count
        try:
            if not self._is_in_body:
                self._take_head()
        except (_NotPlainError, ConnectionError) as error:
            self._finish(error)
            self.transport.abort()
        if self._is_in_body and self._filled == len(self._out):
            self._finish(None)

    def _take_head(self) -> None:
        if (end := self._head.find(b"\r\n\r\n", 0, self._filled) + 4) < 4 and self._filled < _HEAD_BYTES:
            return
        head, size = self._head[:end].lower(), len(self._out or ())
        if (status := head[9:12].decode("latin-1")) in ("408", "429") or status.startswith("5"):
            raise ConnectionError(f"HTTP status {status}")
        wanted = f"\ncontent-length: {size}\r", f"\ncontent-range: bytes {self._start}-"
        if status != "206" or self._filled - end > size or not all(x.encode() in head for x in wanted):
            raise _NotPlainError
        self._out[: self._filled - end] = self._head[end : self._filled]
        self._is_in_body, self._filled = True, self._filled - end

    def _finish(self, error: Exception | None) -> None:
        answer, self._answer, self._out, self._is_in_body, self._filled = self._answer, None, None, False, 0
        if answer and not answer.done() and error:
            answer.set_exception(error)
        elif answer and not answer.done():
            answer.set_result(None)


# Fetching ranges of a folder's objects: many at once, in the order asked, and again if one goes wrong.


MOST_BYTES_PER_REQUEST = 4 << 20

_MOST_REQUESTS, _MOST_BYTES, _THREADS_FOR_PLAIN_CLIENTS = 256, 64 << 20, 64
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 4  # it doubles
_PATIENT_SECONDS, _LEAST_TRIES, _TRIES_FOR_WRONG_BYTES = 30, 3, 8
_LEAST_SECONDS_TO_ANSWER, _TIMES_THE_USUAL = 1, 5  # it doubles too
_SLOWEST_BYTES_A_SECOND = 500_000


class MissingObjectError(DataError):
    pass


class WrongBytesError(DataError):
    pass


def missing(file: Path) -> DataError:
    return MissingObjectError(f"{buckets.shown(file)} is missing. Save or copy the store again.")


class Job(NamedTuple):
    """Cancelling `done` drops it."""

    file: str
    start: int
    out: memoryview  # to fill
    done: Future[None]
    accept: Callable[[], bool] = lambda: True  # whether `out` is right


class _Turns:
    """A process's jobs, of all its stores, which share its link and its limit of open files."""

    def __init__(self) -> None:
        self.loop, self.connections = require("fsspec.asyn").get_loop(), Connections()
        self.threads = ThreadPoolExecutor(_THREADS_FOR_PLAIN_CLIENTS, thread_name_prefix=THREAD_NAME)
        self.waiting = collections.deque[tuple[Fetcher, Job]]()
        self.running, self.bytes = dict[asyncio.Task[None], tuple[Fetcher, Job]](), 0
        open_files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
        self._most = min(open_files // 4, _MOST_REQUESTS) if open_files > 0 else _MOST_REQUESTS

    def start_more(self) -> None:
        while self.waiting and len(self.running) < self._most and self.bytes < _MOST_BYTES:
            fetcher, job = self.waiting.popleft()
            if not job.done.done():
                self.running[task := self.loop.create_task(fetcher.run(job))] = fetcher, job
                self.bytes += len(job.out)
                task.add_done_callback(self._after)

    def _after(self, task: asyncio.Task[None]) -> None:
        self.bytes -= len(self.running.pop(task)[1].out)
        self.start_more()


@functools.cache
def _turns_of(process: int) -> _Turns:
    return _Turns()


class Fetcher:
    """Any thread may give it jobs. They run on fsspec's event loop."""

    def __init__(self, folder: Path) -> None:
        with buckets.client(folder) as (self._files, self._prefix):
            self._folder, self._turns = folder, _turns_of(forking.process_id)
        self._usual_seconds, self._last_success = 0.0, 0.0
        self._direct = Direct(self._files, self._turns.connections) if suits(self._files) else None

    def start(self, jobs: Sequence[Job]) -> None:
        self._turns.waiting.extend([(self, job) for job in jobs])
        self._turns.loop.call_soon_threadsafe(self._turns.start_more)

    async def run(self, job: Job) -> None:
        """It keeps its turn while it pauses, so a bucket in trouble is asked less."""
        began, stalls = time.monotonic(), 0
        for tries in itertools.count(1):
            seconds = max(_LEAST_SECONDS_TO_ANSWER, _TIMES_THE_USUAL * self._usual_seconds) * 2**stalls
            seconds += self._turns.bytes / _SLOWEST_BYTES_A_SECOND * (stalls > 1)  # it may be no stall
            try:
                return await self._try(job, seconds)
            except TimeoutError:
                stalls, fault = stalls + 1, TimeoutError(f"no answer in {seconds:.0f} seconds")
            except Exception as error:  # each provider's client raises its own kinds
                fault = error  # type: ignore[assignment]
            if _is_lasting(fault, tries, time.monotonic() - began):
                return self._give_up(job, fault, began)
            pause = min(_FIRST_PAUSE_SECONDS * 2 ** (tries - 1), _LONGEST_PAUSE_SECONDS)
            await asyncio.sleep(pause * (0.5 + _jitter.random()))
            if job.done.done():
                return None

    async def _try(self, job: Job, seconds: float) -> None:
        began, name = time.monotonic(), f"{self._prefix}/{job.file}"
        async with asyncio.timeout(seconds):
            if not (self._direct and await self._direct.read(name, job.start, job.out)):
                await self._by_client(name, job)
        if not job.accept():
            raise WrongBytesError("they do not match their checksum")
        self._last_success = time.monotonic()
        self._usual_seconds += (self._last_success - began - self._usual_seconds) / 16
        with contextlib.suppress(InvalidStateError):
            job.done.set_result(None)

    async def _by_client(self, name: str, job: Job) -> None:
        place = {"start": job.start, "end": job.start + len(job.out)}
        if self._files.async_impl:
            data = await self._files._cat_file(name, **place)  # noqa: SLF001 (fsspec's name for the async form)
        else:
            read = functools.partial(self._files.cat_file, name, **place)
            data = await self._turns.loop.run_in_executor(self._turns.threads, read)
        if len(data) != len(job.out):
            raise WrongBytesError(f"{len(data):,} came")
        job.out[:] = data

    def _give_up(self, job: Job, fault: Exception, began: float) -> None:
        """If nothing else has come meanwhile, the other jobs would only take their turns to fail."""
        file, span = self._folder / job.file, f"{job.start:,} to {job.start + len(job.out):,}"
        error: DataError = buckets.unreachable(file, fault)
        if isinstance(fault, FileNotFoundError):
            error = missing(file)
        elif isinstance(fault, WrongBytesError):
            advice = "Save or copy the store again."
            error = WrongBytesError(f"{buckets.shown(file)} is damaged at bytes {span}: {fault}. {advice}")
        is_down = self._last_success < began and not isinstance(fault, FileNotFoundError | WrongBytesError)
        others = [*self._turns.running.values(), *self._turns.waiting.copy()] if is_down else []
        for each in [job, *(other for fetcher, other in others if fetcher is self)]:
            with contextlib.suppress(InvalidStateError):
                each.done.set_exception(error)


_jitter = random.SystemRandom()  # a user's seed is neither drawn on, nor shared by hosts


def _is_lasting(fault: Exception, tries: int, seconds: float) -> bool:
    if isinstance(fault, WrongBytesError):
        return tries >= _TRIES_FOR_WRONG_BYTES
    is_refusal = isinstance(fault, FileNotFoundError | PermissionError) or "Forbidden" in str(fault)
    return tries >= _LEAST_TRIES and (is_refusal or seconds > _PATIENT_SECONDS)
