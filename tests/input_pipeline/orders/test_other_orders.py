import collections
import itertools
import json
import pickle

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import input_pipeline as ip
from input_pipeline.orders.order import Stream
from tests.helpers import assert_same, small_source


def labelled(labels, **more):
    return ip.from_arrays({"label": np.asarray(labels), **more})


def parts(*sizes):
    return ip.concat(*(labelled(np.zeros(size, int)) for size in sizes))


def drawn(order, source, stop, start=0, batch_size=8, seed=0):
    return order(np.arange(start, stop), Stream(source, batch_size, seed))


SOURCE = ip.concat(small_source(30), small_source(11, seed=1))
ORDERS = [
    ip.orders.weighted(np.arange(41)),
    ip.orders.balanced("label"),
    ip.orders.mixture([0.7, 0.3]),
    ip.orders.repeated(3),
    ip.orders.blocks(),
]


@pytest.mark.parametrize("order", ORDERS, ids=lambda order: order.name)
def test_an_order_is_a_function_of_the_position_and_no_visit_comes_twice(order):
    ids, visits = drawn(order, SOURCE, 500)
    assert len({*zip(ids.tolist(), visits.tolist(), strict=True)}) == 500
    assert drawn(order, SOURCE, 500, start=123)[0].tolist() == ids[123:].tolist()
    assert drawn(order, SOURCE, 500, seed=1)[0].tolist() != ids.tolist()
    loader = pickle.loads(pickle.dumps(ip.Loader(SOURCE, 8, order=order)))
    assert [n for batch in loader.iterate(0, 3) for n in batch["id"].tolist()] == ids[:24].tolist()
    assert loader[10**9]["id"].tolist() == drawn(order, SOURCE, 8 * 10**9 + 8, 8 * 10**9)[0].tolist()
    if not order.depends_on_batch_size:
        assert ip.Loader(SOURCE, 24, order=order)[2]["id"].tolist() == ids[48:72].tolist()


def test_a_seed_keeps_its_order():
    found = {type(x).__name__: drawn(x, SOURCE, 10**12 + 6, 10**12, seed=7)[0].tolist() for x in ORDERS}
    assert found == {
        "weighted": [18, 32, 24, 26, 38, 8],
        "balanced": [3, 32, 13, 8, 34, 19],
        "mixture": [17, 38, 12, 19, 9, 37],
        "repeated": [10, 10, 6, 6, 6, 38],
        "blocks": [32, 37, 1, 6, 11, 16],
    }


@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=40).filter(any), st.integers(0, 10**6))
def test_an_epoch_draws_each_weight_its_share_to_within_one(weights, epoch):
    size = len(weights)
    ids, _ = drawn(ip.orders.weighted(weights), labelled([0] * size), (epoch + 1) * size, epoch * size)
    counts, shares = np.bincount(ids, minlength=size), np.array(weights) / max(weights)
    assert (np.abs(counts - shares / shares.sum() * size) < 1.001).all() and not counts[shares == 0].any()


def test_small_weights_come_as_often_as_they_should_and_may_be_a_field():
    source = labelled([0] * 4, weight=np.array([0.01, 1, 0, 2.99]))
    ids, _ = drawn(ip.orders.weighted("weight"), source, 400_000)
    assert np.bincount(ids) / 1000 == pytest.approx([1, 100, 0, 299], rel=0.1)


def test_balanced_goes_through_each_class_and_leaves_out_the_unlabelled(caplog):
    labels = np.random.RandomState(0).permutation([0] * 50 + [1] * 3 + [4] * 7 + [-1] * 5)
    ids, _ = drawn(ip.orders.balanced(), labelled(labels), 300)
    assert (np.sort(labels[ids].reshape(-1, 3)) == [0, 1, 4]).all() and "the 5 example(s)" in caplog.text
    assert len({*labels[ids[::3]]}) == 3  # no row of a batch belongs to one class
    for label in (0, 1, 4):
        members = np.flatnonzero(labels == label)
        assert sorted(ids[labels[ids] == label][: len(members)]) == members.tolist()
    assert sorted(drawn(ip.orders.balanced("site"), labelled([0] * 3, site=[*"aab"]), 4)[0]) == [0, 1, 2, 2]


@given(st.lists(st.tuples(st.integers(1, 20), st.floats(0.01, 1) | st.just(0.0)), min_size=1, max_size=7))
def test_a_mixture_keeps_its_shares_in_every_batch_and_goes_through_each_part(pairs):
    sizes, shares = zip(*pairs, (5, 0.5), strict=True)
    source = parts(*sizes)
    ids, _ = drawn(ip.orders.mixture(shares), source, 37 * 30)
    owners = source.column("part")[ids]
    for part, (size, share) in enumerate(zip(sizes, shares, strict=True)):
        off = (owners == part).reshape(-1, 37).sum(axis=1) - 37 * share / sum(shares)
        assert np.abs(off).max() < (1 if len(sizes) == 2 else 2.5) and (share or part not in owners)
        own = ids[owners == part]
        assert all(len({*own[n : n + size]}) == len(own[n : n + size]) for n in range(0, len(own), size))


def test_a_mixture_is_exact_far_on_and_the_same_once_saved(tmp_path):
    order, far = ip.orders.mixture([0.7, 0.3]), 10**15
    SOURCE.save(tmp_path / "both")
    ids, _ = drawn(order, ip.load(tmp_path / "both"), far + 200, far)
    assert ids.tolist() == drawn(order, SOURCE, far + 200, far)[0].tolist()
    assert ((ids < 30).reshape(-1, 10).sum(axis=1) == 7).all()


def test_repeats_get_their_own_draws():
    batch = ip.Loader(small_source(), 24, order=ip.orders.repeated(3), transform=ip.random_crop(4))[0]
    assert batch["id"].tolist() == ip.Loader(small_source(), 8)[0]["id"].repeat(3).tolist()
    assert (batch["image"][0::3] != batch["image"][1::3]).any()


@given(st.integers(1, 5000), st.integers(1, 1500), st.none() | st.integers(1, 70), st.integers(0, 10**9))
def test_blocks_give_each_example_once_an_epoch(size, batch_size, rows, epoch):
    source = labelled(np.zeros(size, int))
    ids, visits = drawn(ip.orders.blocks(rows), source, (epoch + 1) * size, epoch * size, batch_size)
    assert np.sort(ids).tolist() == list(range(size)) and (visits == epoch).all()


@pytest.mark.parametrize("batch_size", [16, 100, 256, 2048])
def test_blocks_mix_a_sorted_source_and_give_each_host_runs_of_neighbours(batch_size):
    source = labelled(labels := np.arange(50_000) // 5000)
    ids, _ = drawn(ip.orders.blocks(), source, 50_000 // batch_size * batch_size, batch_size=batch_size)
    counts = [np.bincount(labels[ids[n : n + 2048]], minlength=10) for n in range(0, 45_000, 2048)]
    assert np.min(counts) > 2048 * 0.03
    for own in np.split(ids.reshape(-1, batch_size), 4, axis=1):
        assert np.count_nonzero(np.diff(np.sort(own.ravel())) > 1) < own.size / 20


@pytest.mark.parametrize(
    ("order", "message"),
    [
        (lambda: ip.orders.weighted([1, -1]), "number 1 is -1"),
        (lambda: ip.orders.weighted([1, np.nan]), "number 1 is nan"),
        (lambda: ip.orders.weighted([0, 0]), "above 0"),
        (lambda: ip.orders.weighted([1, 2]), "2 weights, but the source has 41"),
        (lambda: ip.orders.weighted("image"), "'image' must be a list of numbers"),
        (lambda: ip.orders.balanced("lable"), "Did you mean 'label'"),
        (lambda: ip.orders.balanced("image"), "one class per example"),
        (lambda: ip.orders.mixture([1, 1, 1]), r"3 share\(s\), but the source has 2"),
        (lambda: ip.orders.repeated(0), "times must be"),
        (lambda: ip.orders.blocks(0.5), "rows must be"),
    ],
)
def test_an_order_that_does_not_fit_is_refused_at_once(order, message):
    with pytest.raises(ValueError, match=message):
        ip.Loader(SOURCE, 8, order=order())


@pytest.mark.parametrize(("labels", "seen"), [([-1, 1, 2], {1, 2}), ([-1, 1, 1], {0, 1, 2})])
def test_minus_one_is_a_class_only_beside_one(labels, seen):
    assert {*drawn(ip.orders.balanced(), labelled(labels), 12)[0].tolist()} == seen


def test_balanced_refuses_a_source_with_no_labelled_example():
    with pytest.raises(ValueError, match="every label is -1"):
        ip.Loader(labelled([-1, -1, -1]), 8, order=ip.orders.balanced())


def test_a_mixture_needs_every_part():
    for source, message in ((small_source(), "concat"), (SOURCE.select("[:20]"), "no example of part 1")):
        with pytest.raises(ValueError, match=message):
            ip.Loader(source, 8, order=ip.orders.mixture([1, 1]))


def test_a_position_names_its_order_and_is_refused_by_another():
    iterators = [ip.Loader(SOURCE, 8, order=order).iterate(5) for order in (None, *ORDERS)]
    states = [json.loads(json.dumps(each.get_state())) for each in iterators]
    assert [state.get("order") for state in states[:3]] == [None, "weighted(41 weights)", "balanced()"]
    for (saver, state), other in itertools.product(zip(iterators, states, strict=True), iterators):
        if other is saver:
            other.set_state(state)
            continue
        with pytest.raises(ValueError, match=r"order was .* and is now"):
            other.set_state(state)
    with pytest.raises(ValueError, match="no step of it goes on"):
        iter(ip.Loader(SOURCE, 16, order=ORDERS[-1])).set_state(states[-1])


def test_epochs_make_up_the_stream():
    loader = ip.Loader(SOURCE, 8)
    epochs = [[batch["id"].tolist() for batch in loader.epoch(n)] for n in range(8)]
    assert [*itertools.chain(*epochs)] == [batch["id"].tolist() for batch in loader.iterate(0, 41)]
    assert [*map(len, epochs)] == [6, *[5] * 7] and {*itertools.chain(*epochs[0])} == {*range(41)}


@pytest.mark.parametrize("raw", [False, True])
def test_stacks_are_steps_and_the_last_may_be_short(raw):
    loader = ip.Loader(small_source(), 8, transform=ip.random_flip())
    stacks = loader.iterate(1, 6, stack=3, raw=raw)
    first, state, (last,) = next(stacks), stacks.get_state(), stacks
    assert state["step"] == 4 and len(jax.tree.leaves(last)[0]) == 2
    assert [x.shape for x in jax.tree.leaves(stacks.element_spec)] == [
        x.shape for x in jax.tree.leaves(first)
    ]
    _, batches = jax.lax.scan(lambda _, each: (None, loader.transform(*each) if raw else each), None, first)
    assert_same({name: rows[2] for name, rows in batches.items()}, loader[3])
    assert jax.tree.leaves(first)[0].addressable_shards[0].data.shape[:2] == (3, 1)


def test_staged_goes_through_the_parts_in_turn():
    parts = [ip.from_arrays({"label": np.arange(size)}) for size in (4, 3, 5)]
    batch = ip.Loader(both := ip.concat(*parts), 16, order=ip.orders.staged([6, 0]))[0]
    assert batch["part"].tolist() == [0] * 6 + [2] * 10
    assert sorted(batch["id"][:4].tolist()) == [0, 1, 2, 3]
    assert np.sort(batch["id"][6:].reshape(2, 5)).tolist() == [[7, 8, 9, 10, 11]] * 2
    for lengths, message in (
        ([6], "each part but the last"),
        (6, "a list of lengths"),
        ([1, -1], "A length"),
    ):
        with pytest.raises(ValueError, match=message):
            ip.Loader(both, 16, order=ip.orders.staged(lengths))


@pytest.mark.parametrize("lengths", [[2**62, 2**62], [2**63 - 1, 1], [10**30, 10**30]])
def test_stages_may_be_longer_than_any_stream(lengths):
    source = parts(2, 2, 2, 2)
    ids, _ = drawn(ip.orders.staged([3, *lengths]), source, 8)
    assert source.column("part", ids).tolist() == [0] * 3 + [1] * 5


def flipped_sides(order, size, steps):
    """Returns, for each example that is drawn, whether `alternating_flip` mirrored it at each visit."""
    half = ip.from_arrays(
        {"image": np.tile(np.uint8([[[0, 1]]]), (size // 2, 1, 1)), "label": [0] * (size // 2)}
    )
    loader = ip.Loader(ip.concat(half, half), size, order=order, transform=ip.alternating_flip())
    sides = collections.defaultdict(list)
    for batch in loader.as_numpy(stop=steps):
        for example, is_flipped in zip(
            batch["id"].tolist(), batch["image"][:, 0, 0, 0].tolist(), strict=True
        ):
            sides[example].append(is_flipped)
    return sides


@pytest.mark.parametrize(
    "order",
    [
        ip.orders.weighted(np.ones(16)),
        ip.orders.weighted([2, 0] * 8),
        ip.orders.weighted([3, 0, 0, 1] * 4),
        ip.orders.weighted([0.5] + [1] * 14 + [1.5]),
        ip.orders.balanced(),
        ip.orders.mixture([3, 1]),
        ip.orders.staged([160]),
        ip.orders.repeated(2),
        ip.orders.blocks(2),
    ],
    ids=lambda order: order.name,
)
def test_every_order_shows_both_sides_under_alternating_flip(order):
    sides = flipped_sides(order, 16, 40).values()
    assert all({*each} == {0, 1} for each in sides)
    assert sum(abs(2 * sum(each) - len(each)) > 1 for each in sides) <= 2  # Two weights are not whole.


def test_weighted_keeps_the_visits_that_key_its_draws():
    assert drawn(ip.orders.weighted(np.arange(41)), SOURCE, 45, 40, seed=7)[1].tolist() == [
        30,
        61,
        72,
        54,
        41,
    ]
