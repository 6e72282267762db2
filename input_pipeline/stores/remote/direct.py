"""Receiving a range of a Cloud Storage object straight into its buffer.

gcsfs gives the address and the credentials. Its own reads copy each byte three times, and cost half as much
again as decoding the photo does. Whatever is not a plain answer to a ranged read is left to it.
"""

import asyncio
import functools
import ssl
from typing import Any
from urllib.parse import SplitResult, urlsplit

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
