"""The order of examples, and their keys."""

import collections
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import input_pipeline as ip
from input_pipeline import hashing
from input_pipeline.orders.order import Sampler, Stream, permute, shuffled
from tests.helpers import small_source


def planner(size, batch_size, seed, rows):
    """A function from a step to the "ids" and "keys" of those rows, in the default order."""
    sampler = Sampler(shuffled(), Stream(range(size), batch_size, seed), rows)

    def plan(step):
        planned, keys = sampler.plan(range(step, step + 1))
        return types.SimpleNamespace(ids=planned["id"], keys=keys)

    return plan


def stream(size, batch_size, seed, steps):
    sampler = planner(size, batch_size, seed, np.arange(batch_size))
    return np.concatenate([sampler(step).ids for step in range(steps)])


@given(st.integers(1, 3000), st.integers(1, 300), st.integers(0, 2**70))
def test_each_epoch_holds_every_example_once(size, batch_size, seed):
    epochs = stream(size, batch_size, seed, -(-2 * size // batch_size))[: 2 * size].reshape(2, size)
    assert (np.sort(epochs) == np.arange(size)).all()


@given(st.integers(1, 500), st.integers(1, 40), st.integers(1, 40), st.integers(0, 10**9))
def test_the_stream_does_not_depend_on_how_it_is_cut(size, first, second, start):
    def rows(batch_size, steps):
        sampler = planner(size, batch_size, 3, np.arange(batch_size))
        plans = [sampler(start * steps + step) for step in range(steps)]
        return np.concatenate([np.column_stack([plan.ids, plan.keys[:, :2]]) for plan in plans])

    np.testing.assert_array_equal(rows(first, second), rows(second, first))


@given(st.integers(1, 2**31 - 1), st.integers(0, 10**12), st.sets(st.integers(0, 63), min_size=1))
def test_a_host_plans_just_its_own_rows_of_the_global_batch(size, step, rows):
    rows = np.array(sorted(rows))
    whole, part = planner(size, 64, 0, np.arange(64))(step), planner(size, 64, 0, rows)(step)
    assert whole.ids.min() >= 0 and whole.ids.max() < size
    np.testing.assert_array_equal(part.ids, whole.ids[rows])
    np.testing.assert_array_equal(part.keys, whole.keys[rows])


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
    plan = planner(50_000, 4, 0, np.arange(4))(0)
    assert plan.ids.tolist() == [48631, 37678, 82, 1587]
    assert plan.keys[0, :4].tolist() == [988491373, 258824601, 3611340517, 2709590244]
    assert planner(10**9, 4, 2**32, np.arange(4))(10**9).ids.tolist() == [
        385355187,
        963990652,
        899243282,
        505488405,
    ]


class twice_each(ip.orders.Order):
    def __call__(self, positions, stream):
        epochs, places = np.divmod(positions, 2 * len(stream.source))
        return places // 2, 2 * epochs + places % 2


def test_an_order_of_ones_own_sets_the_ids_the_draws_and_the_position():
    source = small_source()
    loader = ip.Loader(source, 8, transform=ip.add_noise(1.0), order=twice_each())
    batch = loader[11]
    assert batch["id"].tolist() == [4, 4, 5, 5, 6, 6, 7, 7] and repr(loader).endswith("order=twice_each())")
    assert len(np.unique(batch["noisy"], axis=0)) == 8  # each visit has its own draws
    with pytest.raises(ValueError, match="order"):
        iter(loader).set_state(iter(ip.Loader(source, 8)).get_state())


class listed(ip.orders.Order):
    ids: np.ndarray

    def __call__(self, positions, stream):
        return self.ids[positions % len(self.ids)], positions


def test_an_orders_position_follows_all_of_its_data():
    ids = np.arange(5000) % 40
    changed = np.where(np.arange(5000) == 2500, 0, ids)
    assert listed(ids).digest("x") == listed(ids.copy()).digest("x") != listed(changed).digest("x")
    with pytest.raises(ValueError, match="its own digest"):
        listed(lambda: 0).digest("x")


@pytest.mark.parametrize(("ids", "message"), [([0, -1], "outside"), ([40], "0 to 39"), ([0.5], "integers")])
def test_what_an_order_gives_is_checked(ids, message):
    with pytest.raises(ValueError, match=f"listed.*{message}"):
        ip.Loader(small_source(), 8, order=listed(np.array(ids)))[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"order": twice_each}, "an instance"), ({"order": twice_each(), "shuffle": False}, "not both")],
)
def test_a_wrong_order(options, message):
    with pytest.raises(ValueError, match=message):
        ip.Loader(small_source(), 8, **options)


@given(st.integers(0, 5000), st.integers(1, 40))
def test_steps_planned_together_are_those_planned_apart(start, count):
    sampler, alone = (
        Sampler(shuffled(), Stream(range(999), 900, 0), np.arange(900)),
        planner(999, 900, 0, np.arange(900)),
    )
    rows, keys = sampler.plan(steps := range(start, start + count))
    np.testing.assert_array_equal(rows["id"], np.concatenate([alone(step).ids for step in steps]))
    np.testing.assert_array_equal(keys, np.concatenate([alone(step).keys for step in steps]))
