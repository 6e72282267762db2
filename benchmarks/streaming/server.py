"""A read-only object store on 127.0.0.1 that is slow, and can be unreliable. Each subfolder is a bucket.

It speaks as much of Cloud Storage's JSON interface and of S3's as readers need. It shares the cores with
what it serves, so it parses requests itself and sends files from the kernel.
"""

import collections
import contextlib
import functools
import json
import os
import random
import re
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

FAULTS = ("fail", "stall", "cut", "alter")

_JSON_PATH = re.compile(r"(?:/download)?/storage/v1/b/([^/]+)(/o)?/?(.*)")
_RANGE = re.compile(rb"range: bytes=(\d*)-(\d*)", re.IGNORECASE)
_STALL_SECONDS = 300
_MODIFIED = "Thu, 01 Jan 2026 00:00:00 GMT"


class Server(socketserver.ThreadingTCPServer):
    """`fault` gives one of `FAULTS`, an HTTP status or None, for each request's object."""

    daemon_threads, request_queue_size = True, 1024

    def __init__(self, folder: Path, delay: float) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.folder, self.delay, self.closing = folder, delay, threading.Event()
        self.fault: Callable[[str], str | int | None] = lambda _: None
        self.counts, self.counting = collections.Counter[str](), threading.Lock()
        self._open = 0
        self.sent: list[range] = []  # of files

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_address[1]}"

    @property
    def variables(self) -> dict[str, str]:
        """They keep each client on this server, with no real credentials and no search for any."""
        address = self.url
        return {
            "STORAGE_EMULATOR_HOST": address,
            "FSSPEC_GS_TOKEN": "anon",
            "FSSPEC_GCS_TOKEN": "anon",
            "NO_GCE_CHECK": "true",
            "AWS_ENDPOINT_URL": address,
            "S3_ENDPOINT_URL": address,
            "AWS_ACCESS_KEY_ID": "anonymous",
            "AWS_SECRET_ACCESS_KEY": "anonymous",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }

    def spoil(self, share: float, kinds: tuple[str, ...] = FAULTS) -> None:
        chance = random.Random(0)
        self.fault = lambda _: chance.choice(kinds) if chance.random() < share else None

    def count_connection(self, change: int) -> None:
        """Counts a connection that opens or closes: all of them, and the most that are open at once."""
        with self.counting:
            self._open += change
            self.counts["connections"] += change > 0
            self.counts["most_open"] = max(self.counts["most_open"], self._open)

    def count(self, **amounts: int) -> None:
        with self.counting:
            self.counts.update(amounts)


@contextlib.contextmanager
def serving(folder: Path, delay: float = 0.0) -> Iterator[Server]:
    with Server(folder, delay) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@functools.lru_cache(4096)
def _parsed(folder: Path, target: str) -> tuple[SplitResult, re.Match[str] | None, str, Path]:
    is_json = _JSON_PATH.fullmatch((address := urlsplit(target)).path)
    name = unquote(f"{is_json[1]}/{is_json[3]}" if is_json else address.path[1:])
    return address, is_json, name, folder / name


class _Connection(socketserver.BaseRequestHandler):
    server: Server

    def handle(self) -> None:
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.server.count_connection(+1)
        with contextlib.suppress(ConnectionError):
            while (head := self._head()) and self._answer(head):
                pass

    def finish(self) -> None:
        self.server.count_connection(-1)

    def _head(self) -> bytes:
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            if not (more := self.request.recv(1 << 14)):
                return b""
            head += more
        return head

    def _answer(self, head: bytes) -> bool:
        """Returns whether the connection stays open."""
        method, target, _ = head.decode().split(" ", 2)
        address, is_json, name, file = _parsed(self.server.folder, target)
        time.sleep(self.server.delay)
        self.server.count(requests=1, **({str(fault): 1} if (fault := self.server.fault(name)) else {}))
        if fault == "stall":
            self.server.closing.wait(_STALL_SECONDS)
            return False
        if fault == "fail" or isinstance(fault, int):
            self._send_json(fault if isinstance(fault, int) else 503, None, with_body=method != "HEAD")
        elif is_json and not is_json[3]:
            self._send_json(200, self._listing(file, dict(parse_qsl(address.query))))
        elif "list-type=2" in address.query:
            self._send_s3_listing(file, dict(parse_qsl(address.query)))
        elif ".." in name or not file.is_file():
            self._send_json(404, None, with_body=method != "HEAD")
        elif is_json and "alt=media" not in address.query:
            self._send_json(200, self._entry(file))
        else:
            self._send_file(file, _RANGE.search(head), fault, with_body=method != "HEAD")
        return fault != "cut"

    def _entry(self, file: Path) -> dict[str, Any]:
        bucket, *name = file.relative_to(self.server.folder).parts
        return {"bucket": bucket, "name": "/".join(name), "size": str(file.stat().st_size)}

    def _listing(self, bucket: Path, query: dict[str, str]) -> dict[str, Any]:
        folder, _, start = query.get("prefix", "").rpartition("/")
        found = sorted((bucket / folder).glob(f"{start}*"))
        return {
            "kind": "storage#objects",
            "items": [self._entry(each) for each in found if each.is_file()],
            "prefixes": [f"{each.relative_to(bucket)}/" for each in found if each.is_dir()],
        }

    def _send_s3_listing(self, bucket: Path, query: dict[str, str]) -> None:
        listing = self._listing(bucket, query)
        entries = [
            f"<Contents><Key>{x['name']}</Key><Size>{x['size']}</Size></Contents>" for x in listing["items"]
        ]
        entries += [f"<CommonPrefixes><Prefix>{x}</Prefix></CommonPrefixes>" for x in listing["prefixes"]]
        count = f"<KeyCount>{len(entries)}</KeyCount>"
        body = f"<ListBucketResult>{count}{''.join(entries)}</ListBucketResult>".encode()
        self._send_head(200, len(body), "Content-Type: application/xml")
        self.request.sendall(body)

    def _send_head(self, status: int, length: int, *more: str) -> None:
        lines = [f"HTTP/1.1 {status} -", f"Content-Length: {length}", *more, "", ""]
        self.request.sendall("\r\n".join(lines).encode())

    def _send_json(self, status: int, content: Any, *, with_body: bool = True) -> None:
        body = json.dumps(content or {"error": {"code": status, "message": f"status {status}"}}).encode()
        self._send_head(status, len(body), "Content-Type: application/json")
        self.request.sendall(body * with_body)

    def _send_file(self, path: Path, asked: Any, fault: Any, *, with_body: bool) -> None:
        start, stop = 0, (size := path.stat().st_size)
        if asked and asked[1]:
            start, stop = int(asked[1]), min(int(asked[2] or size) + 1, size)
        elif asked:
            start = max(size - int(asked[2]), 0)
        if start >= size:
            return self._send_json(416, None)
        about = [f"Content-Range: bytes {start}-{stop - 1}/{size}"] if asked else []
        self._send_head(
            206 if asked else 200, stop - start, *about, f"Last-Modified: {_MODIFIED}", 'ETag: "1"'
        )
        if not (length := (stop - start) * with_body // (2 if fault == "cut" else 1)):
            return None
        self.server.count(bytes=length)
        self.server.sent.append(range(start, start + length))
        with path.open("rb", buffering=0) as file:
            if fault == "alter":
                (data := bytearray(os.pread(file.fileno(), length, start)))[length // 2] ^= 1
                return self.request.sendall(data)
            while length and (sent := os.sendfile(self.request.fileno(), file.fileno(), start, length)):
                start, length = start + sent, length - sent
        return None
