import hashlib
import http.server
import os
import socket
import threading

import pytest

import input_pipeline as ip
from input_pipeline.formats import download
from input_pipeline.formats.named import idx
from tests.helpers import write_idx


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A local server with small MNIST files. It first answers with each of its `faults`."""
    served = tmp_path / "served"
    write_idx(served / "mnist")
    checksums = {
        name: hashlib.sha256((served / "mnist" / name).read_bytes()).hexdigest()
        for name in idx.MNIST.checksums
    }
    monkeypatch.setattr(idx.MNIST, "checksums", checksums)

    class Handler(http.server.BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            server.requests += 1
            fault = server.faults.pop(0) if server.faults else None
            body = b"<html>Sign in</html>" if fault == "html" else (served / self.path[1:]).read_bytes()
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.takes_ranges else 0
            server.starts.append(start)
            start *= fault != "html"
            self.send_response(fault if isinstance(fault, int) else 206 if start else 200)
            if fault != "unsized":
                self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
                self.send_header("Content-Length", "10" if fault == "short" else str(len(body) - start))
            self.end_headers()
            self.wfile.write(
                body[start : start + 10] if fault in ("cut", "stall", "short", "unsized") else body[start:]
            )
            if fault == "stall":
                self.rfile.read()  # until the client gives up

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults, server.requests, server.starts, server.takes_ranges = [], 0, [], True
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("INPUT_PIPELINE_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        yield server
        server.shutdown()


@pytest.mark.parametrize("faults", [[], ["cut", 503], ["html"], [429] * 9])
def test_a_download_is_retried_and_made_once(mirror, tmp_path, faults):
    mirror.faults = list(faults)
    assert [len(ip.load("mnist", split)) for split in ("train", "test")] == [100, 21]
    assert mirror.requests == 4 + len(faults) and len(list((tmp_path / "default/mnist").iterdir())) == 4


@pytest.mark.parametrize(
    ("fault", "message"), [("html", "checksum"), ("cut", "cut off"), (404, "status 404")]
)
def test_a_bad_download_is_never_kept(mirror, tmp_path, fault, message):
    mirror.faults, mirror.takes_ranges = [fault] * 5000, False
    with pytest.raises(ip.DataError, match=message):
        ip.load("mnist")
    assert not list(tmp_path.glob("default/mnist/*"))


def test_a_download_goes_on_from_where_it_stopped_for_as_long_as_bytes_come(mirror, monkeypatch):
    for name in ("_SILENCE_SECONDS", "_PATIENT_SILENCE_SECONDS"):
        monkeypatch.setattr(download, name, 0.3)
    mirror.faults = ["stall", "short", "unsized", *["cut"] * 9, 503, 503, 503, 503]
    assert len(ip.load("mnist")) == 100
    assert mirror.starts[:18] == [*range(0, 120, 10), *[120] * 5, 0]


def test_what_arrived_is_kept_for_the_next_run(mirror):
    mirror.faults = ["cut", *[503] * 5000]
    with pytest.raises(ip.DataError, match="goes on from the 10 bytes"):
        ip.load("mnist")
    mirror.faults, mirror.starts = [], []
    assert len(ip.load("mnist")) == 100 and mirror.starts[0] == 10


def test_a_page_in_place_of_the_rest_costs_nothing_that_has_arrived(mirror):
    mirror.faults = ["cut", "cut", "cut", "html"]
    assert len(ip.load("mnist")) == 100 and mirror.starts[:5] == [0, 10, 20, 30, 30]


def test_a_server_that_ignores_ranges_still_serves(mirror):
    mirror.faults, mirror.takes_ranges = ["cut", "cut"], False
    assert len(ip.load("mnist")) == 100


def test_a_read_only_data_dir_sends_downloads_to_the_cache(mirror, tmp_path, monkeypatch):
    allowed = os.access  # permissions do not bind root, so they are faked
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK and allowed(path, mode))
    assert len(ip.load("mnist")) == 100 and not (tmp_path / "default").exists()


def test_data_on_disk_needs_no_connection(mirror, tmp_path):
    write_idx(tmp_path / "default", count=30)
    assert len(ip.load("mnist")) == 30 and mirror.requests == 0


def test_a_silent_mirror_gets_the_url_and_where_to_put_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "_SILENCE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setenv("INPUT_PIPELINE_MIRROR", address)
        with pytest.raises(ip.DataError, match="no answer") as caught:
            ip.load("cifar10")
    assert f"{address}/cifar10/cifar-10-binary.tar.gz" in str(caught.value)
    assert f"into {tmp_path}/default/cifar10" in str(caught.value)
