"""The budgets hold, and the work follows the output. benchmarks/growth.py has the figures."""

import itertools
import mmap
import threading
import time
import tracemalloc

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline.execution import warping
from input_pipeline.io import resources
from input_pipeline.store import columns
from tests.helpers import ONE_DEVICE, small_source, transformed, write_files
from tests.photos import encoded, scene


def photo_source(folder, data):
    write_files(folder, {"photo": data})
    return ip.from_files([folder / "photo"])


@pytest.mark.parametrize(("budget", "at_once"), [(1, 1), (15 << 20, 2)])
def test_threads_take_turns_to_decode_within_the_budget(budget, at_once, tmp_path, monkeypatch):
    source, inside, counts = photo_source(tmp_path, encoded(scene(1000, 1000), progressive=True)), set(), []

    def decode(*arguments, plain=warping.decode, **options):
        inside.add(threading.get_ident())
        time.sleep(0.02)
        counts.append(len(inside))
        inside.remove(threading.get_ident())
        return plain(*arguments, **options)

    monkeypatch.setattr(warping, "decode", decode)
    monkeypatch.setenv("INPUT_PIPELINE_DECODING_BYTES", str(budget))
    ip.Loader(source, 8, transform=ip.resize(8), num_threads=8, sharding=ONE_DEVICE)[0]
    assert len(counts) == 8 and max(counts) <= at_once


def test_the_budget_counts_the_warps_of_a_photo_that_is_pixels_already(tmp_path, monkeypatch):
    sizes, plain = [], warping.room_to_decode
    monkeypatch.setattr(warping, "room_to_decode", lambda size: sizes.append(size) or plain(size))
    steps = ip.map_numpy(lambda example, _: example), ip.random_rotate(30), ip.center_crop(1000)
    source = photo_source(tmp_path, encoded(scene(1200, 1200)))
    ip.Loader(source, 1, transform=ip.chain(*steps), sharding=ONE_DEVICE)[0]
    assert sizes[-1] >= (3 + 4) * 1000 * 1000


def test_a_budget_must_be_a_number_of_bytes(monkeypatch):
    monkeypatch.setenv("INPUT_PIPELINE_PREFETCH_BYTES", "2GB")
    with pytest.raises(ValueError, match="INPUT_PIPELINE_PREFETCH_BYTES must be a whole number"):
        resources.prefetch_budget()


@pytest.mark.parametrize(("batches_in_budget", "most_made"), [(0.5, 2), (6.5, 6)])
def test_prefetching_is_capped_in_bytes(batches_in_budget, most_made, monkeypatch):
    monkeypatch.setenv("INPUT_PIPELINE_PREFETCH_BYTES", str(int(batches_in_budget * 8 * (8 * 8 * 3 + 4))))
    source, made = small_source(), []
    monkeypatch.setattr(
        source, "read", lambda ids, *more, read=source.read: made.extend(ids) or read(ids, *more)
    )
    prefetcher = ip.Loader(source, 8, sharding=ONE_DEVICE, num_threads=64).runner().prefetcher(None)
    prefetcher.get(0)
    prefetcher._pool.shutdown()
    assert len(made) == 8 * most_made


def test_a_flip_first_is_folded_into_the_crop(tmp_path, monkeypatch, without_our_decoder):
    source, shrinks = photo_source(tmp_path, encoded(scene(400, 400))), []
    plain = warping.decode
    monkeypatch.setattr(
        warping, "decode", lambda *a, shrink: shrinks.append(shrink) or plain(*a, shrink=shrink)
    )
    ip.Loader(
        source, 8, transform=ip.chain(ip.random_flip(), ip.resize(50, antialias=False)), sharding=ONE_DEVICE
    )[0]
    assert shrinks == [8] * 8


@pytest.mark.parametrize("last", [ip.center_crop(16), ip.random_resized_crop(16)])
def test_a_sliver_takes_the_memory_of_its_output(tmp_path, last):
    sliver, transform = scene(1, 30_000), ip.chain(ip.resize(short_side=256), last)
    batches = ip.eval_batches(
        photo_source(tmp_path, encoded(sliver, "PNG")), 1, transform=transform, sharding=ONE_DEVICE
    )
    next(iter(batches))
    tracemalloc.start()
    image = np.asarray(next(iter(batches))["image"][0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6 and np.ptp(image, axis=0).max() <= 1
    if last == ip.center_crop(16):
        np.testing.assert_allclose(image[0, 8], sliver[0, 15_000], atol=1)


def test_a_sliver_that_would_take_gigabytes_between_two_resizes_is_refused(tmp_path):
    source = photo_source(tmp_path, encoded(scene(1, 30_000), "PNG"))
    with pytest.raises(ValueError, match="Crop it before the second step"):
        ip.Loader(source, 8, transform=ip.chain(ip.resize(short_side=256), ip.resize(16)))


def test_one_hot_rows_count_in_the_prefetch_budget(monkeypatch):
    monkeypatch.setenv("INPUT_PIPELINE_PREFETCH_BYTES", str(8 << 20))
    source, made = ip.from_arrays({"label": np.arange(1000)}), []
    monkeypatch.setattr(
        source, "read", lambda ids, *more, read=source.read: made.extend(ids) or read(ids, *more)
    )
    loader = ip.Loader(source, 256, transform=ip.one_hot(1000), sharding=ONE_DEVICE)
    made.clear()
    prefetcher = loader.runner().prefetcher(None)
    prefetcher.get(0)
    prefetcher._pool.shutdown()
    assert 0 < 4000 * len(made) <= 8 << 20


def test_a_sliver_in_an_array_is_resized_without_overflow():
    sliver, transform = scene(1, 30_000), ip.chain(ip.resize(short_side=256), ip.center_crop(4))
    np.testing.assert_allclose(
        transformed(transform, sliver[None])["image"][0, 0, 2], sliver[0, 15_000], atol=1
    )


def test_a_cold_store_is_asked_for_just_the_rows_and_a_warm_one_for_nothing(tmp_path, monkeypatch):
    def ask_for(data, starts, stops, plain=columns.ask_for):
        assert plain(data, starts, stops)
        asked.extend(zip(starts // row, stops // row, strict=True))

    asked, faults, row = [], itertools.count(step=8), 4 * mmap.PAGESIZE
    ip.from_arrays({"x": np.zeros((100, row), np.uint8)}).save(tmp_path / "store")
    monkeypatch.setattr(columns, "ask_for", ask_for)
    monkeypatch.setattr(columns, "_disk_faults", lambda: next(faults))
    monkeypatch.setattr(columns, "_disk_faults_at", lambda moment: 0)
    ip.load(tmp_path / "store")[[50, 7, 51]]
    assert asked == [(7, 8), (50, 52)]
    faults, source = itertools.repeat(0), ip.load(tmp_path / "store")
    source[[3]], source[[4]]
    faults = itertools.repeat(100)
    source[[9]], source[[1]]
    assert asked[2:] == [(9, 10), (1, 2)]
    faults = itertools.count(200, 8)  # it stays cold, and that is seen as soon as asking would stop
    assert len([source[[n]] for n in range(100)]) == len(asked[4:])
