"""The order of examples: the sampler, the hash and split strings."""

import collections

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import input_pipeline as ip
from input_pipeline.base import hashing
from input_pipeline.orders.sampler import TrainSampler, permute
from input_pipeline.sources import splits


def stream(size, batch_size, seed, steps):
    sampler = TrainSampler(size, batch_size, seed, np.arange(batch_size))
    return np.concatenate([sampler(step).ids for step in range(steps)])


@given(st.integers(1, 3000), st.integers(1, 300), st.integers(0, 2**70))
def test_each_epoch_holds_every_example_once(size, batch_size, seed):
    epochs = stream(size, batch_size, seed, -(-2 * size // batch_size))[: 2 * size].reshape(2, size)
    assert (np.sort(epochs) == np.arange(size)).all()


@given(st.integers(1, 500), st.integers(1, 40), st.integers(1, 40), st.integers(0, 10**9))
def test_the_stream_does_not_depend_on_how_it_is_cut(size, first, second, start):
    def rows(batch_size, steps):
        sampler = TrainSampler(size, batch_size, 3, np.arange(batch_size))
        plans = [sampler(start * steps + step) for step in range(steps)]
        return np.concatenate([np.column_stack([plan.ids, plan.draws[:, :2]]) for plan in plans])

    np.testing.assert_array_equal(rows(first, second), rows(second, first))


@given(st.integers(1, 2**31 - 1), st.integers(0, 10**12), st.sets(st.integers(0, 63), min_size=1))
def test_a_host_plans_just_its_own_rows_of_the_global_batch(size, step, rows):
    rows = np.array(sorted(rows))
    whole, part = TrainSampler(size, 64, 0, np.arange(64))(step), TrainSampler(size, 64, 0, rows)(step)
    assert whole.ids.min() >= 0 and whole.ids.max() < size
    np.testing.assert_array_equal(part.ids, whole.ids[rows])
    np.testing.assert_array_equal(part.draws, whole.draws[rows])


def test_epochs_and_seeds_all_differ():
    orders = [epoch for seed in (0, 1, 2**32) for epoch in stream(100, 100, seed, 2).reshape(2, 100)]
    assert len({tuple(order) for order in orders}) == 6


def test_a_source_sorted_by_class_is_mixed_in_the_first_batch():
    source = ip.from_arrays({"label": np.arange(50_000) // 5000})
    assert np.bincount(ip.Loader(source, 256)[0]["label"], minlength=10).min() >= 10


def test_every_order_of_a_small_source_is_about_equally_likely():
    counts = collections.Counter(map(tuple, stream(4, 4, 0, 24_000).reshape(-1, 4).tolist()))
    assert len(counts) == 24 and min(counts.values()) > 850 and max(counts.values()) < 1150


def test_neighbours_in_the_order_are_unrelated():
    order = permute(np.arange(50_000), 50_000, hashing.named_key("any"))
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.02
    assert len(np.unique(np.diff(order) % 50_000)) == pytest.approx(50_000 * (1 - 1 / np.e), rel=0.02)


def test_a_seed_keeps_its_order_and_draws():
    plan = TrainSampler(50_000, 4, 0, np.arange(4))(0)
    assert plan.ids.tolist() == [48631, 37678, 82, 1587]
    assert plan.draws[0].tolist() == [988491373, 258824601, 3611340517, 2709590244]
    assert TrainSampler(10**9, 4, 2**32, np.arange(4))(10**9).ids.tolist() == [
        385355187,
        963990652,
        899243282,
        505488405,
    ]


def test_the_hash_is_the_same_in_numpy_and_jax():
    def hashed(words):
        return hashing.bits(hashing.fold(hashing.named_key("a"), words), words)

    words = np.random.RandomState(0).randint(0, 2**32, 1000, np.uint32)
    np.testing.assert_array_equal(jax.jit(hashed)(words), hashed(words))


@given(st.integers(200, 10**9), st.integers(1, 99))
def test_percent_slices_are_disjoint_and_together_the_whole(size, percent):
    head, tail = splits.parse_slice(f"[:{percent}%]", size), splits.parse_slice(f"[{percent}%:]", size)
    assert (head.start, head.stop, tail.stop) == (0, tail.start, size)
    assert head.stop == round(percent * size / 100)


@given(st.integers(-50, 50), st.integers(-50, 50))
def test_counted_slices_are_pythons(start, stop):
    if expected := range(50)[start:stop]:
        assert splits.parse_slice(f"[{start}:{stop}]", 50) == expected
    else:
        with pytest.raises(ValueError, match="empty"):
            splits.parse_slice(f"[{start}:{stop}]", 50)


@given(st.text("trains[]:%+-.0159_ ", max_size=16))
def test_any_split_string_is_read_or_refused(text):
    try:
        parts = [splits.parse_slice(part, 1000) for _, part in splits.parse_split(f"train{text}", ["train"])]
    except ValueError as error:
        assert "split" in str(error) or "slice" in str(error)
    else:
        assert all(0 <= part.start < part.stop <= 1000 for part in parts)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[-10%:]", range(180, 200)),
        ("[:12.5%]", range(25)),
        ("[ 1 : 3 ]", range(1, 3)),
        ("[0:50%]", range(100)),
    ],
)
def test_slices(text, expected):
    assert splits.parse_slice(text, 200) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[:101%]", "outside"),
        ("[:201]", "outside"),
        ("[5:50%]", "mixes"),
        ("[3]", "Write it"),
        ("[-0.1%:]", "empty"),
    ],
)
def test_bad_slices(text, message):
    with pytest.raises(ValueError, match=message):
        splits.parse_slice(text, 200)
