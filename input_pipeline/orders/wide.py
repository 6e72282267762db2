"""Provides int64 arithmetic under `jit` without 64-bit mode, so that an order's NumPy code can be traced.

A position passes 2**32 after four million steps of 1,024 rows, but JAX's integers have 32 bits by default.
`Wide` holds each number as two uint32 words, and answers the NumPy functions that orders use.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

Bounds = tuple[int, int]  # The least and the greatest value.
WordPair = tuple[jax.Array, jax.Array]  # The high and the low word.

_INT64: Bounds = -(2**63), 2**63 - 1
_UINT32: Bounds = 0, 2**32 - 1
_HALF_WORD = 0xFFFF


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Wide(np.lib.mixins.NDArrayOperatorsMixin):
    """An array of int64 in two's complement. Each operation gives NumPy's result, or raises TypeError.

    A device cannot raise an error, so each array carries bounds on its values, which are worked out while
    tracing. An index or a divisor is refused unless its bounds prove that it is valid.

    Attributes:
        high: The upper 32 bits of each number, as uint32.
        low: The lower 32 bits.
        bounds: The least and the greatest value that a number can have.
        host_type: The name of the dtype that it has on the host, or None for a Python int.
    """

    high: Any
    low: Any
    bounds: Bounds = dataclasses.field(metadata={"static": True})
    host_type: str | None = dataclasses.field(default="int64", metadata={"static": True})

    @classmethod
    def of(cls, values: Any) -> "Wide":
        """Converts Python, NumPy or JAX integers or booleans. The words of the first two stay on the host."""
        if isinstance(values, Wide):
            return values
        is_traced = isinstance(values, jax.Array)
        is_python_int = type(values) is int
        values = values if is_traced else np.asarray(values)
        if not np.can_cast(values.dtype, np.int64):
            raise TypeError(f"Only integers that fit int64 can be used, not {values.dtype}.")
        host_type = None if is_python_int else values.dtype.name
        if not is_traced:
            values, bounds = values.astype(np.int64), (int(values.min()), int(values.max()))
        elif values.dtype == bool:
            bounds = 0, 1
        else:
            bounds = int(np.iinfo(values.dtype).min), int(np.iinfo(values.dtype).max)
        low = values.astype(np.uint32)
        if values.dtype == np.int64:
            return cls((values >> 32).astype(np.uint32), low, bounds, host_type)
        return cls(_sign_bits(low) if bounds[0] < 0 else jnp.zeros_like(low), low, bounds, host_type)

    @classmethod
    def below(cls, limit: int, values: jax.Array) -> "Wide":
        """Converts uint32 values that the caller knows to be less than `limit`."""
        return cls(jnp.zeros_like(values), values, (0, limit - 1))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def words(self) -> WordPair:
        """The two words. Where the bounds show that the high one is 0, the compiler is told so."""
        low = jnp.asarray(self.low)
        return jnp.zeros_like(low) if self.is_within(*_UINT32) else jnp.asarray(self.high), low

    def is_within(self, least: int, most: int) -> bool:
        """Returns whether the bounds prove that every value is from `least` to `most`."""
        return least <= self.bounds[0] and self.bounds[1] <= most

    def astype(self, dtype: Any) -> "Wide":
        if np.dtype(dtype) != np.int64:
            raise TypeError(f"Positions cannot be converted to {np.dtype(dtype)}.")
        return dataclasses.replace(self, host_type="int64")

    def __len__(self) -> int:
        return len(self.low)

    def __bool__(self) -> NoReturn:
        raise TypeError("Positions on a device cannot decide an if. Use np.where.")

    def __getitem__(self, indices: "Wide") -> "Wide":
        if not isinstance(indices, Wide) or indices.host_type == "bool":
            raise TypeError(
                "A table takes one array of integers as its index. Flatten one that has more axes."
            )
        if not indices.is_within(0, len(self) - 1):
            raise TypeError(f"An index may lie outside a table of {len(self):,}. End it with % len(table).")
        high, low = (word[indices.low] for word in self.words)
        return dataclasses.replace(self, high=high, low=low)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "Positions on a device cannot become a NumPy array, or index one. To use a table, have the "
            "method fitted return jax.tree_util.Partial(function, table)."
        )

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        operands = tuple(map(Wide.of, operands))
        # NumPy's narrower integers would wrap around sooner, and its booleans do not add as numbers do.
        host_type = _result_type(*operands)
        function = (_COMPARISONS | _UFUNCS_BY_TYPE.get(host_type, {})).get(ufunc)
        if method != "__call__" or options or function is None:
            where = "in place" if "out" in options else f"for {host_type}"
            fix = " Convert with astype(np.int64)." if function is None and ufunc in _ARITHMETIC else ""
            raise TypeError(f"np.{ufunc.__name__} is not supported {where}.{fix}")
        return function(*operands)

    def __array_function__(self, function: Any, _: Any, operands: Any, options: Any) -> Any:
        if function not in _FUNCTIONS:
            raise TypeError(f"np.{function.__name__} is not supported.")
        return _FUNCTIONS[function](*operands, **options)


def take(table: Any, indices: Any) -> Any:
    """Returns `table[indices]`, also for a NumPy table and `Wide` indices, which NumPy itself refuses."""
    return Wide.of(table)[indices] if isinstance(indices, Wide) else table[indices]


def _result_type(*operands: Wide) -> str:
    return np.result_type(*(operand.host_type or 0 for operand in operands)).name


def _extremes(function: Callable[[int, int], int], a: Wide, b: Wide) -> Bounds:
    """Returns the bounds of a function that is monotonic in each argument, unless its result wraps around."""
    corners = list(itertools.starmap(function, itertools.product(a.bounds, b.bounds)))
    return (min(corners), max(corners)) if _INT64[0] <= min(corners) <= max(corners) <= _INT64[1] else _INT64


def _sign_bits(high: jax.Array) -> jax.Array:
    """Returns a word of ones for each negative number, and of zeros for the others."""
    return 0 - (high >> 31)


def _add(a: Wide, b: Wide) -> Wide:
    (a_high, a_low), (b_high, b_low) = a.words, b.words
    low = a_low + b_low
    return Wide(a_high + b_high + (low < a_low), low, _extremes(operator.add, a, b))


def _subtract(a: Wide, b: Wide) -> Wide:
    (a_high, a_low), (b_high, b_low) = a.words, b.words
    borrow = (a_low < b_low).astype(np.uint32)
    return Wide(a_high - b_high - borrow, a_low - b_low, _extremes(operator.sub, a, b))


def _multiply(a: Wide, b: Wide) -> Wide:
    (a_high, a_low), (b_high, b_low) = a.words, b.words
    high = _carry_of_product(a_low, b_low) + a_high * b_low + a_low * b_high
    return Wide(high, a_low * b_low, _extremes(operator.mul, a, b))


@jax.jit
def _carry_of_product(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns the upper 32 bits of the product of two words, from the products of their halves."""
    a_top, a_bottom, b_top, b_bottom = a >> 16, a & _HALF_WORD, b >> 16, b & _HALF_WORD
    first = a_top * b_bottom + (a_bottom * b_bottom >> 16)
    second = a_bottom * b_top + (first & _HALF_WORD)
    return a_top * b_top + (first >> 16) + (second >> 16)


def _divmod(a: Wide, b: Wide) -> tuple[Wide, Wide]:
    if not b.is_within(1, _UINT32[1]):
        raise TypeError("A divisor may lie outside 1 to 2**32 - 1.")
    (high, low), (_, divisor) = a.words, b.words
    if a.is_within(*_UINT32):
        low, remainder = jnp.divmod(low, divisor)
        high = jnp.zeros_like(low)
    else:
        # Rounding down, a negative number's quotient is the complement of its complement's.
        sign = _sign_bits(high)
        high, carried = jnp.divmod(high ^ sign, divisor)
        low, remainder = _long_division(carried, low ^ sign, divisor)
        high, low, remainder = high ^ sign, low ^ sign, (remainder ^ sign) + (divisor & sign)
    quotient = Wide(high, low, _extremes(operator.floordiv, a, b))
    return quotient, Wide.below(b.bounds[1], remainder)


@jax.jit
def _long_division(high: jax.Array, low: jax.Array, divisor: jax.Array) -> WordPair:
    """Returns the quotient and remainder of two words by one, which must exceed the high word.

    This is Knuth's algorithm D, with digits of 16 bits. Once the divisor has been shifted to fill its word, a
    digit that is estimated from its upper half is at most 2 too large.
    """
    shift = jax.lax.clz(divisor)
    remainder, low, divisor = high << shift | low >> 1 >> (31 - shift), low << shift, divisor << shift
    top, bottom = divisor >> 16, divisor & _HALF_WORD
    quotient = jnp.zeros_like(low)
    for next_digit in (low >> 16, low & _HALF_WORD):
        digit, rest = jnp.divmod(remainder, top)
        needed, available = digit * bottom, rest << 16 | next_digit
        excess = jnp.where(needed - available > divisor, np.uint32(2), np.uint32(1))
        digit -= excess * (needed > available)
        remainder = (remainder << 16 | next_digit) - digit * divisor
        quotient = quotient << 16 | digit
    return quotient, remainder >> shift


def _right_shift(a: Wide, b: Wide) -> Wide:
    count = b.bounds[0]
    if not (0 <= count < 64 and b.bounds[1] == count):
        raise TypeError("A shift must be by a constant from 0 to 63.")
    high, low = a.words
    sign = _sign_bits(high)
    if count >= 32:
        high, low, count = sign, high, count - 32
    if count:
        high, low = sign << (32 - count) | high >> count, high << (32 - count) | low >> count
    return Wide(high, low, _extremes(operator.rshift, a, b))


def _less(a: Wide, b: Wide) -> Wide:
    (a_high, a_low), (b_high, b_low) = a.words, b.words
    return Wide.of(
        jnp.where(a_high == b_high, a_low < b_low, a_high.astype(np.int32) < b_high.astype(np.int32))
    )


def _equal(a: Wide, b: Wide) -> Wide:
    (a_high, a_low), (b_high, b_low) = a.words, b.words
    return Wide.of((a_high == b_high) & (a_low == b_low))


def _is_true(a: Wide) -> jax.Array:
    high, low = a.words
    return (high | low) != 0


def _where(condition: Any, a: Any, b: Any) -> Wide:
    condition, a, b = map(Wide.of, (condition, a, b))
    high, low = (jnp.where(_is_true(condition), *pair) for pair in zip(a.words, b.words, strict=True))
    bounds = min(*a.bounds, *b.bounds), max(*a.bounds, *b.bounds)
    host_type = _result_type(a, b)
    if not all(np.asarray(bound).astype(host_type) == bound for bound in bounds):
        raise TypeError(f"np.where would wrap a number around in {host_type}. Convert with astype(np.int64).")
    return Wide(high, low, bounds, host_type)


def _choose(function: Callable[[int, int], int], a: Wide, b: Wide) -> Wide:
    """Returns the `min` or the `max` of each pair."""
    chosen = _where(a < b if function is min else a > b, a, b)
    return Wide(*chosen.words, _extremes(function, a, b))


def _searchsorted(table: Any, values: Any, side: str = "left") -> Wide:
    table, values = Wide.of(table), Wide.of(values)
    length = len(table)

    def narrow(count: jax.Array, stride: jax.Array) -> tuple[jax.Array, None]:
        """Adds `stride` to the count of the entries before each value, if there are that many more."""
        index = jnp.minimum(count + stride, length) - 1
        entry = table[Wide.below(length, index)]
        is_before = entry < values if side == "left" else entry <= values
        return jnp.where(_is_true(is_before), index + 1, count), None

    strides = 2 ** np.arange(length.bit_length(), dtype=np.uint32)[::-1]
    count, _ = jax.lax.scan(narrow, jnp.zeros_like(values.low), jnp.asarray(strides))
    return Wide.below(length + 1, count)


_ARITHMETIC: dict[Any, Callable[..., Any]] = {
    np.add: _add,
    np.subtract: _subtract,
    np.negative: lambda a: 0 - a,
    np.multiply: _multiply,
    np.divmod: _divmod,
    np.floor_divide: lambda a, b: _divmod(a, b)[0],
    np.remainder: lambda a, b: _divmod(a, b)[1],
    np.right_shift: _right_shift,
    np.minimum: functools.partial(_choose, min),
    np.maximum: functools.partial(_choose, max),
}
_COMPARISONS: dict[Any, Callable[..., Any]] = {
    np.less: _less,
    np.greater: lambda a, b: _less(b, a),
    np.less_equal: lambda a, b: ~_less(b, a),
    np.greater_equal: lambda a, b: ~_less(a, b),
    np.equal: _equal,
    np.not_equal: lambda a, b: ~_equal(a, b),
}
_LOGIC: dict[Any, Callable[..., Any]] = {
    np.bitwise_and: lambda a, b: Wide.of(_is_true(a) & _is_true(b)),
    np.bitwise_or: lambda a, b: Wide.of(_is_true(a) | _is_true(b)),
    np.invert: lambda a: Wide.of(~_is_true(a)),
}
_UFUNCS_BY_TYPE = {"int64": _ARITHMETIC, "bool": _LOGIC}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: _where,
    np.searchsorted: _searchsorted,
    np.zeros_like: lambda a: dataclasses.replace(a.astype(np.int64) * 0, host_type=_result_type(a)),
}
