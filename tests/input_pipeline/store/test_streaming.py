import itertools
import pickle
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import input_pipeline as ip
from benchmarks.streaming.server import FAULTS
from input_pipeline.__main__ import main
from input_pipeline.io import fetching, retry
from input_pipeline.store import ranges, remote
from tests.helpers import ROOT, assert_same, random_images, small_source
from tests.photos import write_classes, write_masks

ORDERS = [None, ip.orders.blocks(), ip.orders.balanced(), ip.orders.repeated(2), ip.orders.weighted("label")]


def served(server, count=600, seed=0):
    """Serves a store in which each image is a range of its own, and the other fields' rows share ranges."""
    fields = {"label": np.arange(count) % 7, "name": ["é" * (n % 5) for n in range(count)]}
    source = ip.from_arrays({"image": random_images(count, (16, 16, 3), seed), **fields})
    source.save(server.folder / "b/set")
    return source


def on_disk(tmp_path):
    return sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*"))


def wait_until(condition):
    for _ in range(500):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("The condition never became true.")


def assert_same_batches(ours, theirs, *span, **options):
    for pair in zip(*(ip.Loader(x, 16, **options).iterate(*span) for x in (ours, theirs)), strict=True):
        assert_same(*pair)


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS, ids=repr)
def test_batches_are_the_local_stores_in_every_order(server, tmp_path, order):
    local = served(server)
    source = ip.load("gs://b/set", "train[5:]", cache_limit=300_000)
    assert_same_batches(source, local.select("[5:]"), 30, 80, order=order)
    assert source.digest == local.select("[5:]").digest and on_disk(tmp_path) <= 300_000


def test_a_mixture_of_a_bucket_and_memory_and_an_evaluation_of_it(server):
    local = served(server, 50)
    ours, theirs = (ip.concat(x, local.select("[:9]")) for x in (ip.load("gs://b/set", cache_limit=0), local))
    assert_same_batches(ours, theirs, 0, 9, order=ip.orders.mixture([0.5, 0.5]))
    for pair in zip(ip.eval_batches(ours, 16), ip.eval_batches(theirs, 16), strict=True):
        assert_same(*pair)
    assert_same(pickle.loads(pickle.dumps(ours))[:], theirs[:])


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_classes, write_masks])
def test_photos_in_many_shards_are_the_same_on_a_disk_and_in_a_bucket(server, tmp_path, small_shards, write):
    (local := ip.load(write(tmp_path / "photos"))).save(server.folder / "b/set")
    for source in (ip.load("gs://b/set", cache_limit=1e6), ip.load("gs://b/set")):
        assert source.info.fields == local.info.fields and source.paths([0, 5]) == local.paths([0, 5])
        assert_same_batches(source, local, 0, 2, transform=ip.random_resized_crop(16))


@pytest.mark.parametrize("name", ["arrays_v1", "photos_v1", "arrays_v2", "photos_v2"])
def test_every_released_version_streams(server, name):
    local = ip.load(shutil.copytree(ROOT / "tests/fixtures" / name, server.folder / "b/set"))
    source = ip.load("gs://b/set", cache_limit=1e6)
    assert source.remotes and (source.digest, source.info.fields) == (local.digest, local.info.fields)
    for pair in zip(source, local, strict=True):
        assert_same(*pair)


def test_any_of_fsspecs_file_systems_will_do(tmp_path):
    small_source().save(address := f"memory:/{tmp_path}/set")
    assert_same_batches(ip.load(address, cache_limit=0), small_source(), 0, 4)


@pytest.mark.slow
def test_blocks_are_fetched_in_runs_and_no_order_fetches_a_byte_twice(server):
    served(server, 2000)
    counts = []
    for order in ORDERS[:2]:
        loader = ip.Loader(ip.load("gs://b/set", cache_limit=0), 80, order=order)
        server.counts.clear()
        assert len(list(loader.epoch(0))) == 25
        counts.append(server.counts.copy())
    assert all(1 <= each["bytes"] / (2000 * 768) < 1.03 for each in counts)
    assert counts[1]["requests"] < counts[0]["requests"] / 3


def test_a_first_batch_fetches_little_and_a_closed_iterator_leaves_no_thread(server):
    served(server, 4000)
    before = set(threading.enumerate())
    with ip.Loader(ip.load("gs://b/set", cache_limit=0), 8, transform=ip.one_hot(7)).iterate(300, 301) as one:
        next(one)
    assert server.counts["bytes"] < 100_000
    wait_until(
        lambda: not [x for x in {*threading.enumerate()} - before if x.name.startswith("input_pipeline")]
    )


def cached(tmp_path):
    (file,) = (tmp_path / "cache").rglob(ranges.CACHE_FILE)
    return file


def read_all(server, limit):
    """Returns the rows, and how many bytes were fetched for them."""
    source = ip.load("gs://b/set", cache_limit=limit)
    server.counts.clear()
    rows = source[:]
    source.remotes[0]._reader()._cache._writer.shutdown()
    return rows, server.counts["bytes"]


def test_readers_share_one_cache_which_keeps_to_the_latest_limit(server, tmp_path):
    local = served(server)
    with ThreadPoolExecutor(3) as pool:
        for rows, _ in pool.map(lambda _: read_all(server, 300_000), range(3)):
            assert_same(rows, local[:])
    assert 200_000 < on_disk(tmp_path) <= 300_000 and 200_000 < read_all(server, 300_000)[1] < 400_000
    assert read_all(server, 1e6)[1] and not read_all(server, 1e6)[1]
    for limit in (250_000, 70_000):
        assert_same(read_all(server, limit)[0], local[:])
        assert on_disk(tmp_path) <= limit


@pytest.mark.parametrize("start", [0, 20_000, 200_000])
def test_a_damaged_cache_changes_no_row(server, tmp_path, start):
    local = served(server)
    read_all(server, 1e6)
    with cached(tmp_path).open("r+b") as file:
        file.seek(start)
        file.write(b"\7" * 40_000)
    assert_same(read_all(server, 1e6)[0], local[:])


@pytest.mark.parametrize("limit", [None, 0])
def test_transient_faults_change_no_batch(server, monkeypatch, limit):
    local, faults = served(server, 100), itertools.cycle([*FAULTS, *[None] * 8])
    monkeypatch.setattr(fetching, "_MIN_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(retry, "PATIENCE_SECONDS", 60)
    server.fault = lambda name: next(faults) if name.endswith(".bin") else None
    assert_same_batches(ip.load("gs://b/set", cache_limit=limit), local, 0, 7)
    assert all(server.counts[kind] for kind in FAULTS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [("alter", "is damaged at bytes"), ("cut", "Could not reach"), (403, "Forbidden"), (404, "is missing")],
)
def test_a_lasting_fault_names_the_object_and_reading_goes_on_once_it_ends(
    server, small_shards, fault, message
):
    local = served(server, 40)
    shards, batches = (
        server.folder.glob("b/set/*.bin"),
        iter(ip.Loader(ip.load("gs://b/set", cache_limit=0), 8)),
    )
    server.fault = lambda name: fault if name.endswith(".bin") else None
    with pytest.raises(ip.DataError, match=message) as error:
        next(batches)
    assert any(f"gs://b/set/{shard.name}" in str(error.value) for shard in shards)
    server.fault = lambda _: None
    wait_until(lambda: not batches._batches.source.remotes[0]._reader()._fetcher._scheduler.running)
    assert_same(next(batches), ip.Loader(local, 8)[0])


def test_a_store_that_is_replaced_is_noticed_and_never_mixed(server, tmp_path, caplog, monkeypatch):
    local = served(server)
    old = {file: file.read_bytes() for file in server.folder.glob("b/set/*.bin")}
    monkeypatch.setattr(remote, "_SECONDS_BETWEEN_POLLS", 0)
    source, other = ip.load("gs://b/set", cache_limit=1e6), served(server, seed=1)
    with pytest.raises(ip.DataError, match=r"gs://b/set was replaced .* while it was being read"):
        source[0]
    for file, content in old.items():  # as in a bucket, where nothing is deleted
        file.write_bytes(content)
    assert_same(source[:], local[:])
    wait_until(lambda: source[0] and "has been replaced" in caplog.text)
    assert_same(ip.load("gs://b/set", cache_limit=1e6)[:], other[:])


def test_check_finds_damage_in_a_store_that_is_streamed(server, capsys):
    served(server)
    with (file := next(server.folder.glob("b/set/*.bin"))).open("r+b") as handle:
        handle.seek(200_000)
        handle.write(b"changed")
    with pytest.raises(SystemExit, match="1 fault"):
        main(["check", "gs://b/set", "--cache-limit", "0"])
    assert f"{file.name} is damaged" in capsys.readouterr().out


def test_stores_share_their_connections(server):
    served(server)
    parts = [ip.load("gs://b/set", cache_limit=0) for _ in range(4)]
    for part in parts:
        part[::10]
    assert server.counts["connections"] <= 70


def test_cache_limit_is_checked(tmp_path):
    for limit in ("20GB", -1, float("nan"), True):
        with pytest.raises(ValueError, match="number of bytes"):
            ip.load("gs://b/set", cache_limit=limit)
    with pytest.raises(ValueError, match="prepare INPUT --out"):
        ip.load(write_classes(tmp_path / "photos"), cache_limit=1e9)
