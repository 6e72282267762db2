"""`Wide` gives NumPy's int64 results under jit, and the orders that use it keep their definitions."""

import operator

import jax
import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline import hashing
from input_pipeline.orders import weights
from input_pipeline.orders.order import Stream, _grid, fold_wide, permute
from input_pipeline.orders.wide import Wide, take

COUNT = 200_000


def drawn(seed, bits, *, signed=False):
    """Numbers of every length, many of them with digits that are nearly all zeros or all ones."""
    generator = np.random.default_rng(seed)
    digits = generator.integers(0, 1 << 16, (COUNT, 4))
    edges = generator.choice([0, 1, 2, 0x7FFF, 0x8000, 0x8001, 0xFFFE, 0xFFFF], digits.shape)
    words = np.where(generator.random(digits.shape) < 0.5, edges, digits).astype(np.uint16).view(np.uint64)
    numbers = (words[:, 0] >> generator.integers(64 - bits, 64, COUNT).astype(np.uint64)).astype(np.int64)
    return np.where(generator.random(COUNT) < 0.5, ~numbers, numbers) if signed else numbers


def to_numpy(result):
    if not isinstance(result, Wide):
        return np.asarray(result)
    high, low = (np.asarray(word).astype(np.int64) for word in result.words)
    numbers = high << 32 | low
    assert result.bounds[0] <= numbers.min() and numbers.max() <= result.bounds[1]
    return numbers


def check(function, *arrays):
    found = jax.jit(function)(*map(Wide.of, arrays))
    for ours, theirs in zip(found, function(*arrays), strict=True):
        np.testing.assert_array_equal(to_numpy(ours), theirs)


@pytest.mark.parametrize(("bits", "signed"), [(63, True), (63, False), (32, False), (20, True)])
def test_arithmetic_is_numpys(bits, signed):
    def results(a, b, divisor):
        binary = operator.add, operator.sub, operator.mul, np.minimum, np.maximum
        comparisons = operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne
        return (
            *(function(a, b) for function in (*binary, *comparisons)),
            *(a >> count for count in (0, 1, 31, 32, 33, 63)),
            *divmod(a, divisor),
            (a < b) * 2**30 * 3,
            np.where((a < b) & ~(a < 0) | (b == 0), 1, 2),
            *(a // 60_000, a % (2**32 - 1), 7 - a, -a, a + (a < b), np.where(a < b, a, -1), np.zeros_like(a)),
        )

    check(results, drawn(0, bits, signed=signed), drawn(1, bits, signed=signed), np.maximum(drawn(2, 32), 1))


@pytest.mark.parametrize("length", [1, 2, 7, 8, 1000])
def test_searching_and_indexing_are_numpys(length):
    values = drawn(0, 63, signed=True)[:5000]
    table = np.sort(values[np.arange(length) // 2])

    def results(values):
        found = (np.searchsorted(table, values, side=side) for side in ("left", "right"))
        return *found, take(table, values % length)

    check(results, values)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: a / 2,
        lambda a: a * 0.5,
        lambda a: 5 % a,
        lambda a: a // 2**32,
        lambda a: a >> a,
        lambda a: a.astype(np.int8),
        lambda a: a.astype(np.uint32),
        lambda a: np.where(a < 3, np.uint8(1), -1),
        lambda a: np.where(a < 3, 300, np.uint8(1)),
        lambda a: take(np.arange(9), a),
        lambda a: operator.iadd(a, 1),
        lambda a: (a < 3) + (a < 5),
        lambda a: a[a < 3],
        lambda a: bool(a < 3),
        lambda a: take(np.arange(10, dtype=np.int32), a) * 2**30,
        np.sort,
        np.asarray,
    ],
)
def test_what_might_differ_from_numpy_is_refused(function):
    with pytest.raises(TypeError):
        function(Wide.of(np.arange(10)))


def test_the_grid_is_that_of_an_exact_square_root():
    squares = np.arange(1, 46_341) ** 2
    sizes = np.concatenate(
        [np.arange(1, 100), squares, squares + 1, squares + 2, squares[1:] - 1, [2**31 - 1]]
    )
    heights = np.maximum(4, np.sqrt(sizes - 1).astype(np.int64) + 1)
    for xp in (np, jax.numpy):
        found = _grid(xp, xp.asarray(sizes.astype(np.uint32)))
        np.testing.assert_array_equal(found[:2], [heights, np.maximum(4, -(-sizes // heights))])


@pytest.mark.parametrize("size", [1, 1000, 2**20, 2**20 + 1, 2**21 + 5])
def test_weighted_keeps_its_definition_in_float64(size):
    given = np.random.default_rng(size).choice([0, 1, 1, 1e-9, 0.3, 7], size)
    given[0], given[1:][-2:] = 1, 0
    positions = drawn(3, 50)[:20_000]
    sums = (given / given.max()).cumsum()
    ends = sums * (size / sums[-1])
    epochs, indices = np.divmod(positions, size)
    key = fold_wide(hashing.named_key("order/weighted/5"), epochs)
    marks, offsets = permute(indices, size, key), (hashing.fold(key, np.uint32(0))[0] + 0.5) / 2**32
    ids = np.searchsorted(ends, np.minimum(marks + offsets, np.nextafter(ends[-1], 0)), side="right")
    flips = epochs + marks - np.ceil(np.where(ids > 0, ends[ids - 1], 0) - offsets).astype(np.int64)

    fitted = ip.orders.weighted(given).fitted(Stream(range(size), 1, 5))
    np.testing.assert_array_equal(fitted(positions), [ids, epochs * size + marks, flips])
    traced = jax.jit(operator.call)(*jax.tree.map(Wide.of, (fitted, positions)))
    np.testing.assert_array_equal(list(map(to_numpy, traced)), fitted(positions))


def test_points_are_rounded_as_float64_rounds_them():
    wholes, fractions = drawn(0, 31) % (2**31 - 1), drawn(1, 33)
    points = (wholes - weights._ORIGIN) * weights._UNIT + fractions
    expected = weights._as_points(wholes + fractions / weights._UNIT)
    assert (points != expected).any()
    np.testing.assert_array_equal(weights._round_as_float64(points, 2**31 - 1), expected)
    check(lambda points: [weights._round_as_float64(points, 2**31 - 1)], points)
