"""Runs emulators of Cloud Storage and S3 on 127.0.0.1. No client looks for a metadata server."""

import contextlib
import functools
import io
import logging
import os
import re
import sys
import threading
from http import HTTPStatus
from http.client import HTTPConnection
from http.server import HTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage

_HELD_UP, _FORBIDDEN, _THROTTLE = {}, set(), []


@contextlib.contextmanager
def throttling(is_refused):
    """Answers 429 to each request for which `is_refused(headers)` is true."""
    _THROTTLE.append(is_refused)
    try:
        yield
    finally:
        _THROTTLE.clear()


@contextlib.contextmanager
def holding_up(name):
    """Answers 503 to uploads of `name`, so that they are retried. Yields an event that the first try sets."""
    try:
        yield _HELD_UP.setdefault(name, threading.Event())
    finally:
        del _HELD_UP[name]


@contextlib.contextmanager
def refusing(text):
    """Answers 403 to every request whose address holds `text`."""
    _FORBIDDEN.add(text)
    try:
        yield
    finally:
        _FORBIDDEN.remove(text)


def _with_crlf_before_last_boundary(body, boundary):
    """gcsfs ends its lines with LF, so the emulator would take a file's final CR for part of a line end."""
    if not (boundary and body.startswith(f"--{boundary}\n".encode())):
        return body
    content, ending, rest = body.rpartition(f"\n--{boundary}--".encode())
    return content + b"\r" + ending + rest


class _Handler(RequestHandler):
    """Adds what TensorStore relies on and the emulator lacks: generations, and whole uploads or none."""

    generation = 0

    def parse_request(self):
        if not super().parse_request():
            return False
        body = b""
        if length := int(self.headers.get("Content-Length", 0)):
            if len(body := self.rfile.read(length)) < length:  # its sender was killed
                return False
            body = _with_crlf_before_last_boundary(body, self.headers.get_boundary())
            self.headers.replace_header("Content-Length", str(len(body)))
            self.rfile = io.BytesIO(body)
        address = urlsplit(self.path)
        query = dict(parse_qsl(address.query))
        name = query.get("name") or unquote(address.path.partition("/o/")[2])
        if self.command == "POST" and not name and (named := re.search(rb'"name": "([^"]+)"', body[:1000])):
            name = named[1].decode()
        if _THROTTLE and _THROTTLE[0](self.headers):
            return self._refuse(HTTPStatus.TOO_MANY_REQUESTS)
        if any(text in unquote(self.path) for text in _FORBIDDEN):
            return self._refuse(HTTPStatus.FORBIDDEN)
        for held, tried in list(_HELD_UP.items()):
            if self.command == "POST" and (held == name or held.encode() in body[:1000]):
                tried.set()
                return self._refuse(HTTPStatus.SERVICE_UNAVAILABLE)
        with contextlib.suppress(NotFound):
            self.generation = int(self.storage.get_file_obj("bucket", name)["generation"])
        if int(query.get("ifGenerationMatch", self.generation)) != self.generation:
            return self._refuse(HTTPStatus.PRECONDITION_FAILED)
        if self.generation and int(query.get("ifGenerationNotMatch", 0)) == self.generation:
            return self._refuse(HTTPStatus.NOT_MODIFIED)
        return True

    def _refuse(self, status):
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()
        return False

    def end_headers(self):
        if self.command == "GET" and self.generation:
            self.send_header("x-goog-generation", str(self.generation))
        if self.command == "GET" and "/storage/v1/" not in self.path:  # The XML interface always has these.
            self.send_header("ETag", '"1"')
            self.send_header("Last-Modified", self.date_time_string())
        super().end_headers()


class _Server(HTTPServer):
    request_queue_size = 256

    def handle_error(self, *request):
        if not isinstance(sys.exception(), ConnectionError):  # a client may stop listening
            super().handle_error(*request)


@contextlib.contextmanager
def emulator(folder):
    """Serves gs://bucket, and yields variables with which no client has or looks for any credentials."""
    create_bucket("bucket", storage := Storage(use_memory_fs=True))
    server = _Server(("127.0.0.1", 0), functools.partial(_Handler, storage))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    port = server.server_port
    try:
        yield {
            # gcsfs, for us and for Orbax's small files
            "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}",
            "FSSPEC_GS_TOKEN": "anon",
            "FSSPEC_GCS_TOKEN": "anon",
            # TensorStore, for Orbax's arrays
            "TENSORSTORE_GCS_HTTP_URL": f"http://127.0.0.1:{port}",
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "anonymous",
            # Google's own clients, with which Orbax asks what kind of bucket it is
            "NO_GCE_CHECK": "true",
            "GCE_METADATA_ROOT": f"127.0.0.1:{port}",
            "GOOGLE_APPLICATION_CREDENTIALS": str(folder / "no_credentials.json"),
            "CLOUDSDK_CONFIG": str(folder),
        }
    finally:
        server.shutdown()
        server.server_close()


@contextlib.contextmanager
def s3_emulator():
    """Serves s3://bucket with moto, and yields variables that give every client dummy credentials for it."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    try:
        with contextlib.closing(HTTPConnection(urlsplit(url).netloc)) as connection:
            connection.request("PUT", "/bucket")
            assert connection.getresponse().status == HTTPStatus.OK
        yield {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
    finally:
        server.stop()
