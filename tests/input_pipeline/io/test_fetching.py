"""Reading from services that are busy, that refuse, or that lack a feature."""

import http.server
import itertools
import os
import random
import re
import signal
import subprocess
import sys
import threading
from functools import partial
from types import SimpleNamespace
from urllib.parse import unquote

import fsspec
import numpy as np
import pytest

import input_pipeline as ip
from benchmarks.streaming import server as server_module
from input_pipeline.io import fetching, paths, resources, retry
from input_pipeline.io.packages import require
from tests.helpers import ROOT, assert_same, random_images, small_source

SCHEMES = ["gs", "s3", "http"]


def address(server, scheme):
    return f"{server.url}/b/set" if scheme == "http" else f"{scheme}://b/set"


def served(server, count=600):
    source = ip.from_arrays({"image": random_images(count, (16, 16, 3)), "label": np.arange(count) % 7})
    source.save(server.folder / "b/set")
    return source


def scheduler():
    return fetching._scheduler_for(resources.process_id)


@pytest.fixture(autouse=True)
def fresh_scheduler():
    """An earlier test may have lowered its limit."""
    fetching._scheduler_for.cache_clear()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_throttling_changes_no_row_and_opens_no_more_connections(server, monkeypatch, scheme):
    monkeypatch.setattr(retry, "PATIENCE_SECONDS", 600)
    monkeypatch.setattr(fetching, "_SECONDS_BETWEEN_HALVINGS", 0)
    local, source = served(server), ip.load(address(server, scheme), cache_limit=0)
    chance, slots = random.Random(0), []

    def throttle(name):
        slots.append(scheduler().slots)
        return chance.choice([429, 503]) if chance.random() < 0.7 else None

    server.fault = throttle
    assert_same(source[::2], local[::2])
    assert server.counts["429"] + server.counts["503"] > 500 and min(slots) == 8
    assert server.counts["connections"] < 300
    server.fault = lambda _: None
    assert_same(source[1::2], local[1::2])
    assert scheduler().slots == 256


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_gets_the_documented_number_of_requests_at_once(server, monkeypatch, scheme):
    served(server)
    source, arrived = ip.load(address(server, scheme), cache_limit=0), threading.Barrier(256, timeout=60)
    source[0]
    numbers = itertools.count()

    def wait_for_the_others(name):
        if next(numbers) < 256:
            arrived.wait()

    server.fault = wait_for_the_others
    monkeypatch.setattr(fetching, "_MIN_TIMEOUT_SECONDS", 60)
    source.column("image", np.arange(2, 600, 2))
    assert not arrived.broken and 256 <= server.counts["connections"] < 300


def test_a_busy_service_gets_ten_minutes_and_other_failures_a_few_tries(monkeypatch):
    monkeypatch.undo()
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(retry, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def tries_and_seconds(error, **options):
        retries, clock.now = retry.Retries("gs://b"), 0.0
        while (pause := retries.pause_after(error, **options)) is not None:
            clock.now += pause
        return retries.failures, clock.now

    for error in (
        *(OSError(f"status code: {n}") for n in (408, 429, 500, 503)),
        ConnectionError(),
        TimeoutError(),
    ):
        tries, seconds = tries_and_seconds(error)
        assert 600 <= seconds < 615 and tries < 120
    for error in (OSError("status code: 403"), FileNotFoundError(), PermissionError(), ValueError()):
        assert tries_and_seconds(error)[0] == 3
    assert tries_and_seconds(ConnectionError(), is_patient=False)[0] == 3
    assert tries_and_seconds(retry.WrongBytesError())[0] == 8


@pytest.mark.parametrize(
    ("scheme", "advice"), [("gs", "gcloud auth"), ("s3", "aws configure"), ("http", "the server")]
)
def test_advice_fits_the_scheme_and_the_cause(server, scheme, advice):
    served(server)
    source = ip.load(address(server, scheme), cache_limit=0)
    source[0]
    server.fault = lambda _: 403
    for read in (partial(ip.load, address(server, scheme)), lambda: source[9]):
        with pytest.raises(ip.DataError, match=f"403 Forbidden.*{advice}") as refusal:
            read()
        assert ("gcloud" in str(refusal.value)) == (scheme == "gs")
    server.fault = lambda _: 429
    with pytest.raises(ip.DataError, match=r"429 Too Many Requests. The service stayed busy") as refusal:
        source[11]
    assert "credentials" not in str(refusal.value)


def test_a_manifest_is_fetched_through_a_long_spell_of_throttling(server, monkeypatch):
    monkeypatch.setattr(retry, "PATIENCE_SECONDS", 600)
    local, faults = served(server), iter([429] * 30)
    server.fault = lambda _: next(faults, None)
    assert ip.load(address(server, "http")).digest == local.digest


@pytest.mark.parametrize("status", [404, 403])
def test_splits_are_found_on_a_server_that_has_no_index_page(server, status):
    for split, count in (("train", 40), ("val", 9), ("extra", 5)):
        small_source(count).save(server.folder / "b/set" / split)
    server.fault = lambda name: status if (server.folder / name).is_dir() else None
    url = address(server, "http")
    assert [len(ip.load(url, split, cache_limit=0)) for split in ("train", "val", "extra+val")] == [
        40,
        9,
        14,
    ]
    assert len(ip.recipes.classification(url, batch_size=8).eval("validation").source) == 9
    with pytest.raises(ip.DataError, match="no saved store"):
        ip.load(f"{server.url}/b/other")


@pytest.mark.parametrize("refused", ["dotfiles", "missing files", "the test split"])
def test_a_web_servers_403_means_absent_only_where_that_is_evident(server, refused):
    for split, count in (("train", 40), ("test", 9)):
        small_source(count).save(server.folder / "b/set" / split)
    is_refused = {
        "dotfiles": lambda name: "/." in name,
        "missing files": lambda name: not (server.folder / name).is_file(),
        "the test split": lambda name: "/test/" in name,
    }[refused]
    server.fault = lambda name: 403 if is_refused(name) else None
    if refused == "the test split":
        with pytest.raises(ip.DataError, match=r"test/manifest\.json.*403"):
            ip.recipes.split_sources(address(server, "http"))
    else:
        assert len(ip.recipes.split_sources(address(server, "http"))["test"]) == 9


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("cache_limit", [0, None])
@pytest.mark.parametrize("lost", [1, 300_000])
def test_a_shard_that_is_cut_short_is_called_damaged(server, scheme, cache_limit, lost):
    served(server)
    (shard,) = server.folder.glob("b/set/*.bin")
    os.truncate(shard, shard.stat().st_size - lost)
    with pytest.raises(ip.DataError, match=f"{shard.name} is damaged"):
        ip.load(address(server, scheme), cache_limit=cache_limit)[:]


def test_clients_errors_are_told_apart():
    from botocore.exceptions import ClientError, NoCredentialsError, UnauthorizedSSOTokenError
    from google.auth.exceptions import RefreshError, TransportError
    from s3fs.errors import translate_boto_error

    def from_s3(code, status):
        response = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
        return translate_boto_error(ClientError(response, "PutObject"))

    expected = {
        retry.Failure.REFUSED: [
            NoCredentialsError(),
            UnauthorizedSSOTokenError(),
            RefreshError("invalid_grant"),
            from_s3("AccessDenied", 403),
        ],
        retry.Failure.CONNECTION: [TransportError(), from_s3("RequestTimeout", 400)],
        retry.Failure.BUSY: [from_s3("SlowDown", 503), require("gcsfs").retry.HttpError({"code": 429})],
    }
    for failure, errors in expected.items():
        assert list(map(retry.Failure.of, errors)) == [failure] * len(errors)


def test_a_file_address_keeps_its_root(tmp_path):
    small_source().save(tmp_path / "set")
    assert_same(ip.load(f"file://{tmp_path}/set", cache_limit=0)[:], small_source()[:])


def test_a_server_that_ignores_ranges_can_be_copied_from_but_not_streamed(tmp_path):
    small_source().save(tmp_path / "served/set/train")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(Handler, directory=tmp_path / "served")
    ) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{web.server_port}/set"
        with pytest.raises(ip.DataError, match="ignores requests for byte ranges"):
            ip.load(url, cache_limit=0)[0]
        assert_same(ip.load(url)[:], small_source()[:])
        web.shutdown()


def test_hugging_faces_client_fetches_only_the_bytes_that_are_asked_for(server, monkeypatch):
    """The server plays the Hub: it describes a repository with one file, and serves ranges of that."""
    content = np.random.default_rng(0).bytes(12 << 20)
    (file := server.folder / "datasets/user/set/resolve/main/0.bin").parent.mkdir(parents=True)
    file.write_bytes(content)
    entry = {"type": "file", "path": "0.bin", "size": len(content), "oid": "0"}

    def answer(self, head, usual=server_module._Connection._answer):
        target = unquote(head.split()[1].decode())
        if not target.startswith("/api/"):
            return usual(self, head)
        self._send_json(200, [entry] if re.search("/tree/|/paths-info/", target) else {"id": "user/set"})
        return False

    monkeypatch.setattr(server_module._Connection, "_answer", answer)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": server.url, "token": False})
    jobs = [fetching.Job("0.bin", n << 19, 12_000) for n in range(16)]
    fetching.Fetcher(paths.as_path("hf://datasets/user/set")).start(jobs)
    for job in jobs:
        assert job.result() == content[job.start : job.start + 12_000]
    assert server.counts["bytes"] <= 2 * 16 * 12_000  # A slow first try may time out, and be made again.


def test_obstore_signs_with_the_credentials_that_fsspec_was_given(server, monkeypatch):
    served(server)
    heads = []

    def record(self, head, usual=server_module._Connection._answer):
        heads.append(head.decode())
        return usual(self, head)

    monkeypatch.setattr(server_module._Connection, "_answer", record)
    login = require("gcsfs").credentials.Credentials("dummy-token")
    monkeypatch.setitem(fsspec.config.conf, "gcs", {"token": login, "endpoint_url": server.url})
    monkeypatch.setitem(fsspec.config.conf, "gs", fsspec.config.conf["gcs"])
    monkeypatch.setitem(
        fsspec.config.conf, "s3", {"key": "dummy-key", "secret": "x", "endpoint_url": server.url}
    )
    for scheme, signature in (("gs", "Bearer dummy-token"), ("s3", "Credential=dummy-key/")):
        ip.load(address(server, scheme), cache_limit=0)[0]
        assert "object_store" in heads[-1] and signature in heads[-1]


def test_fsspec_reads_a_bucket_that_needs_one_of_its_own_settings(server, monkeypatch):
    local = served(server)

    def demand_header(self, head, usual=server_module._Connection._answer):
        if b"X-Team: ours" in head:
            return usual(self, head)
        self._send_json(401, None)
        return True

    monkeypatch.setattr(server_module._Connection, "_answer", demand_header)
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"X-Team": "ours"}})
    assert_same(ip.load(address(server, "http"), cache_limit=0)[:9], local[:9])


def test_a_missing_client_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "adlfs", None)
    with pytest.raises(ip.DataError, match=r"az:// path \(the extra \[azure\]\).*pip install adlfs"):
        ip.load("az://container/set")


@pytest.mark.slow
def test_a_forked_child_reads_a_source_that_its_parent_has_read(server):
    local = served(server)
    program = """
import multiprocessing, sys, input_pipeline as ip
source = ip.load(sys.argv[1], cache_limit=0)
source[0]
child = multiprocessing.get_context("fork").Process(target=lambda: print(source[99]["image"].sum()))
child.start()
child.join()
"""
    for scheme in SCHEMES:
        command = [sys.executable, "-c", program, address(server, scheme)]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
        assert done.stdout.strip() == str(local[99]["image"].sum()), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("action", ["next(iter(ip.Loader(ip.load(url, cache_limit=0), 8)))", "ip.load(url)"])
@pytest.mark.parametrize("mask", ["SIG_UNBLOCK", "SIG_BLOCK"])
def test_ctrl_c_does_not_wait_for_a_bucket_that_is_down(server, action, mask):
    """A signal that another thread takes interrupts no wait, like one that comes just before the wait."""
    served(server)
    is_waiting = threading.Event()
    server.fault = lambda name: is_waiting.set() or 503 if name.endswith(".bin") else None
    program = f"""
import signal, threading, input_pipeline as ip
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=threading.Event().wait, daemon=True).start()
signal.pthread_sigmask(signal.{mask}, [signal.SIGINT])
url = "gs://b/set"
{action}
"""
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, stderr=subprocess.PIPE) as process:
        try:
            assert is_waiting.wait(120)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=120)[1].endswith(b"KeyboardInterrupt\n")
        finally:
            process.kill()
