"""Arrays over bare memory. A loop cannot allocate, so it takes what it needs from the bytes `scratch`."""

import pkgutil
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import numba
import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# From a loop's Python to machine code that needs nothing of Numba's.


WORD = ir.IntType(64)
# Where NumPy's C interface has these in an array object.
_DATA_AT, _SHAPE_AT = object.__basicsize__, object.__basicsize__ + 16


def compiled(function: Callable[..., Any]) -> Any:
    """It checks no index and cannot allocate, and only another loop can call it."""
    options: Any = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, error_model="numpy", **options)


@mock.patch.object(numba.config, "DISABLE_JIT", 0)  # as Python, these loops cannot run
def machine_code(name: str, kinds: Sequence[Any], machine: Any) -> tuple[bytes, bool]:
    """An object file, and whether it calls into Numba after all, and so is of use only to this process.

    Its `entry` is `int32 (int64 *result, void **error, int64 *words)`, and gives 0 unless the loop raised.
    """
    function, unpacked = pkgutil.resolve_name(f"{__package__}.{name}"), _unpacker(kinds)

    @compiled
    def entry(words: int) -> int:
        return function(*unpacked(words)) or 0

    entry.compile(types.int64(types.int64))
    module = llvm.parse_assembly(entry.inspect_llvm((types.int64,)))
    module.get_function(entry.overloads[types.int64,].fndesc.mangled_name).name = "entry"
    outside = (each.name for each in (*module.functions, *module.global_variables) if each.is_declaration)
    return machine.emit_object(module), any("numba" in each.lower() or "NRT" in each for each in outside)


def bare_array(context: Any, builder: Any, kind: Any, address: Any, shape: list[Any]) -> Any:
    """Emits a C-contiguous array over memory that it does not own."""
    made = context.make_array(kind)(context, builder)
    strides = [WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    data = builder.inttoptr(address, made.data.type)
    context.populate_array(made, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None)
    return made._getvalue()  # noqa: SLF001


def _unpacker(kinds: Sequence[Any]) -> Any:
    arguments = [types.Array(_numba_type(kind[0]), kind[1], "C") if kind else types.int64 for kind in kinds]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def word(address: Any, offset: int) -> Any:
            return builder.load(builder.inttoptr(builder.add(address, WORD(offset)), WORD.as_pointer()))

        def array(kind: Any, address: Any) -> Any:
            shape = [word(word(address, _SHAPE_AT), 8 * axis) for axis in range(kind.ndim)]
            return bare_array(context, builder, kind, word(address, _DATA_AT), shape)

        words = (word(values[0], 8 * n) for n in range(len(kinds)))
        parts = [
            x if kind == types.int64 else array(kind, x) for kind, x in zip(arguments, words, strict=True)
        ]
        return cgutils.make_anonymous_struct(builder, parts)

    return intrinsic(lambda _, words: (types.Tuple(arguments)(words), emit))


def _numba_type(dtype: np.dtype) -> Any:
    """A field that holds an object is seen as its address."""
    if dtype.hasobject and dtype.names:
        dtype = np.dtype([(name, np.intp if dtype[name].hasobject else dtype[name]) for name in dtype.names])
    return numba.from_dtype(dtype)


# What Numba has no words for: C functions, and operations written in LLVM's language.


Integer = Any  # one of NumPy's widths, to which Numba keeps
as_word: Any = np.int64  # to a type checker, it gives an int

CACHE_LINE = 64


def c_function(name: str, definition: str = "") -> Any:
    """It takes numbers, and arrays as their data's address, all as 64-bit words. It gives one."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = [
            builder.ptrtoint(context.make_array(kind)(context, builder, value).data, WORD)
            if isinstance(kind, types.Array)
            else context.cast(builder, value, kind, types.int64)
            for kind, value in zip(signature.args[0], cgutils.unpack_tuple(builder, values[0]), strict=True)
        ]
        if definition and name not in builder.module.globals:
            module = llvm.parse_assembly(definition)
            module.triple, module.data_layout = builder.module.triple, builder.module.data_layout
            context.active_code_library.add_llvm_module(module)
        kind = ir.FunctionType(WORD, [WORD] * len(words))
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), words)

    return intrinsic(lambda _, *kinds: (types.int64(types.StarArgTuple.from_types(kinds)), emit))


def operation(name: str, parameters: str, body: str) -> Any:
    """A function whose `body` sets %result. It sees a parameter that is written `*name` as a pointer."""
    names = parameters.split(", ")
    words = ", ".join(f"i64 %{each.replace('*', 'at.')}" for each in names)
    pointers = "".join(f"%{x[1:]} = inttoptr i64 %at.{x[1:]} to ptr\n" for x in names if x[0] == "*")
    ending = f"ret i64 {'%result' if '%result' in body else 0}"
    head = f"define weak_odr i64 @{name}({words}) alwaysinline"
    return c_function(name, f"{head} {{\n{pointers}{body}\n{ending}\n}}")


def callback(function: Any) -> Any:
    """Gives the address of a C function that hands two words to `function`, and gives 0 if that raises."""
    signature = types.none(types.int64, types.int64)

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        made = function.get_compile_result(signature)
        context.add_linking_libs([made.library])
        wrapper = ir.Function(builder.module, ir.FunctionType(WORD, [WORD, WORD]), f"c{function.__name__}")
        inside = ir.IRBuilder(wrapper.append_basic_block())
        status, _ = context.call_internal_no_propagate(inside, made.fndesc, signature, wrapper.args)
        inside.ret(inside.zext(status.is_ok, WORD))
        return builder.ptrtoint(wrapper, WORD)

    return intrinsic(lambda _: (types.int64(), emit))


def lanes(numbers: Any) -> str:
    """As `shufflevector` takes them."""
    listed = [f"i32 {each}" for each in numbers]
    return f"<{len(listed)} x i32> <{', '.join(listed)}>"


address = operation("address", "array", "%result = add i64 %array, 0")
copy_bytes = operation(
    "copy_bytes",
    "*to, *from, count",
    "call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %count, i1 false)",
)
clear_bytes = operation(
    "clear_bytes", "*to, count", "call void @llvm.memset.p0.i64(ptr %to, i8 0, i64 %count, i1 false)"
)
# It starts bringing a line into the cache, and is harmless at any address.
prefetch = operation("prefetch", "*line", "call void @llvm.prefetch.p0(ptr %line, i32 0, i32 3, i32 1)")
# Eight bytes, of which the first is the highest.
load_bits = operation(
    "load_bits", "*from", "%x = load i64, ptr %from, align 1\n%result = call i64 @llvm.bswap.i64(i64 %x)"
)
store_bits = operation(
    "store_bits", "*to, bits", "%x = call i64 @llvm.bswap.i64(i64 %bits)\nstore i64 %x, ptr %to, align 1"
)
# It gives the number that was there before.
add_atomically = operation(
    "add_atomically", "*to, more", "%result = atomicrmw add ptr %to, i64 %more seq_cst"
)


@intrinsic
def _clipped(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = values[0]
        for comparison, end in ((">", ir.FloatType()(0)), ("<", ir.FloatType()(255))):
            result = builder.select(builder.fcmp_ordered(comparison, result, end), result, end)
        return result

    return types.float32(types.float32), emit


# A float32 brought within 0 to 255, in two instructions. `min` and `max` take more, to care for NaN.
clipped: Any = _clipped


@intrinsic
def _times_plus(_: Any, value: Any, factor: Any, term: Any) -> Any:
    return types.float32(*[types.float32] * 3), lambda _, builder, __, values: builder.fma(*values)


# In float32, rounded once, and so the same on every processor.
times_plus: Any = _times_plus


# Arrays over bare memory. A loop cannot allocate, so it takes what it needs from the bytes `scratch`.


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
    def typed(_: Any, scratch: Any, shape: Any, dtype: Any) -> Any:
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
# `take(scratch, shape, dtype)` gives an array and the scratch that is left, or raises. A vector may overrun it
# by a line. These are not `compiled`, because each shape and dtype would be compiled apart.
take, zeros = _taker(clears=False), _taker(clears=True)
