"""Two machine operations that Numba has no words for. Both take C-contiguous arrays of bytes."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_operation: Any = intrinsic  # callers leave out the first argument, which its type does not say


def _address(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [offset])


@_operation
def copy_bytes(_: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    """`target.flat[to : to + count] = source.flat[start : start + count]`, with no checks."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        ends = (
            _address(context, builder, target, *values[:2]),
            _address(context, builder, source, *values[2:4]),
        )
        cgutils.raw_memcpy(builder, *ends, values[4], 1)

    return types.void(target, types.intp, source, types.intp, types.intp), emit


@_operation
def prefetch(_: Any, array: Any, at: Any) -> Any:
    """Starts bringing `array.flat[at]` into the cache. Any `at` is harmless."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        address, word = _address(context, builder, array, *values), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        for_reading, keep, data = word(0), word(3), word(1)
        builder.call(
            cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"),
            [address, for_reading, keep, data],
        )

    return types.void(array, types.intp), emit
