"""Arrays over bare memory. A loop cannot allocate, so it takes what it needs from the bytes `space`."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from input_pipeline.loops.compiling import WORD, bare_array
from input_pipeline.loops.machine import CACHE_LINE

_BYTES = types.Array(types.uint8, 1, "C")


def _kinds(shape: Any, dtype: Any) -> tuple[Any, Any]:
    """The array's type, and its shape's."""
    if isinstance(shape, types.BaseTuple):
        return types.Array(dtype.dtype, len(shape), "C"), types.UniTuple(types.int64, len(shape))
    return types.Array(dtype.dtype, 1, "C"), types.int64


def _lengths(builder: Any, shape: Any) -> list[Any]:
    return [shape] if shape.type == WORD else cgutils.unpack_tuple(builder, shape)


def _array_at(_: Any, at: Any, shape: Any, dtype: Any) -> Any:
    kind, shape = _kinds(shape, dtype)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return bare_array(context, builder, kind, values[0], _lengths(builder, values[1]))

    return kind(types.int64, shape, dtype), emit


def _taker(clears: bool) -> Any:
    def typed(_: Any, space: Any, shape: Any, dtype: Any) -> Any:
        kind, shape = _kinds(shape, dtype)

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            whole, lengths = (
                context.make_array(_BYTES)(context, builder, values[0]),
                _lengths(builder, values[1]),
            )
            first = builder.ptrtoint(whole.data, WORD)
            start = builder.and_(builder.add(first, WORD(CACHE_LINE - 1)), WORD(-CACHE_LINE))
            room = builder.sub(builder.add(first, whole.nitems), builder.add(start, WORD(CACHE_LINE)))
            size = WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
            fails = cgutils.false_bit
            for length in lengths:
                size, overflows = cgutils.unpack_tuple(builder, builder.smul_with_overflow(size, length))
                fails = builder.or_(fails, builder.or_(overflows, cgutils.is_neg_int(builder, length)))
            with builder.if_then(builder.or_(fails, builder.icmp_signed(">", size, room)), likely=False):
                context.call_conv.return_user_exc(builder, MemoryError)
            if clears:
                cgutils.memset(builder, builder.inttoptr(start, whole.data.type), size, 0)
            following = builder.add(builder.add(start, size), WORD(CACHE_LINE))
            rest = bare_array(context, builder, _BYTES, following, [builder.sub(room, size)])
            array = bare_array(context, builder, kind, start, lengths)
            return context.make_tuple(builder, signature.return_type, [array, rest])

        return types.Tuple([kind, _BYTES])(_BYTES, shape, dtype), emit

    return intrinsic(typed)


# `array_at(address, shape, dtype)`.
array_at: Any = intrinsic(_array_at)
# `take(space, shape, dtype)` gives an array and the space that is left, or raises. A vector may overrun it
# by a line. These are not `compiled`, because each shape and dtype would be compiled apart.
take, zeros = _taker(clears=False), _taker(clears=True)
