"""The tools that kernels are written with, and the step that turns a kernel into machine code.

A kernel is Numba code without Numba's runtime. It checks no index and cannot allocate, so it makes arrays
over existing memory with `array_at`, `take` and `zeros`. What Numba cannot express, such as a call to C or a
vector instruction, is written in LLVM IR with `c_function` and `operation`. A "word" is a 64-bit integer,
which is also how an address is held.

Kernels often index with `np.uint64`. That only spares Numba's test for a negative index.
"""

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

Integer = Any  # A NumPy integer of a particular width, which Numba preserves.
as_word: Any = np.int64  # This is `np.int64`, but a type checker accepts its result as an int.

CACHE_LINE = 64

_WORD = ir.IntType(64)
_BYTE_ARRAY = types.Array(types.uint8, 1, "C")
# The offsets of the pointers `data` and `dimensions` in NumPy's PyArrayObject.
_DATA_OFFSET, _SHAPE_OFFSET = object.__basicsize__, object.__basicsize__ + 16


def compiled(function: Callable[..., Any]) -> Any:
    """Marks a function as compiled code. Python cannot call it, except through `binding.Kernel`."""
    options: Any = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, error_model="numpy", **options)


@mock.patch.object(numba.config, "DISABLE_JIT", 0)  # Kernels cannot run as plain Python.
def machine_code(name: str, signature: Sequence[Any], machine: Any) -> tuple[bytes, bool]:
    """Compiles a kernel into an object file.

    The file defines `int32 entry(int64 *result, void **error, int64 *words)`, which returns 0 unless the
    kernel raised. `words` has one word for each argument: an integer, or the address of a NumPy array object.

    Args:
        name: The module and the function, such as "warp.warp_arrays".
        signature: The types of the arguments, as a `binding.Signature`.
        machine: LLVM's target machine.

    Returns:
        The object file, and whether it still calls into Numba. If it does, only this process can use it.
    """
    function = pkgutil.resolve_name(f"{__package__}.{name}")
    unpack_arguments = _argument_unpacker(signature)

    @compiled
    def entry(words: int) -> int:
        return function(*unpack_arguments(words)) or 0

    entry.compile(types.int64(types.int64))
    module = llvm.parse_assembly(entry.inspect_llvm((types.int64,)))
    module.get_function(entry.overloads[types.int64,].fndesc.mangled_name).name = "entry"
    imports = (each.name for each in (*module.functions, *module.global_variables) if each.is_declaration)
    return machine.emit_object(module), any("numba" in each.lower() or "NRT" in each for each in imports)


def _argument_unpacker(signature: Sequence[Any]) -> Any:
    """Returns a function for kernels that turns the address of `entry`'s words into a tuple of arguments."""
    kinds = [types.Array(_numba_type(each[0]), each[1], "C") if each else types.int64 for each in signature]

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        def load(address: Any, offset: int) -> Any:
            return builder.load(builder.inttoptr(builder.add(address, _WORD(offset)), _WORD.as_pointer()))

        def argument(kind: Any, word: Any) -> Any:
            if kind == types.int64:
                return word
            shape = [load(load(word, _SHAPE_OFFSET), 8 * axis) for axis in range(kind.ndim)]
            return _emit_array(context, builder, kind, load(word, _DATA_OFFSET), shape)

        arguments = [argument(kind, load(values[0], 8 * n)) for n, kind in enumerate(kinds)]
        return cgutils.make_anonymous_struct(builder, arguments)

    return intrinsic(lambda _, words: (types.Tuple(kinds)(words), emit))


def _numba_type(dtype: np.dtype) -> Any:
    """Returns Numba's type for a dtype. A record's field that holds an object becomes its address."""
    if dtype.hasobject and dtype.names:
        dtype = np.dtype([(name, np.intp if dtype[name].hasobject else dtype[name]) for name in dtype.names])
    return numba.from_dtype(dtype)


def _emit_array(context: Any, builder: Any, kind: Any, address: Any, shape: list[Any]) -> Any:
    """Emits a C-contiguous array over memory that it does not own."""
    array = context.make_array(kind)(context, builder)
    strides = [_WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    data = builder.inttoptr(address, array.data.type)
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None)
    return array._getvalue()  # noqa: SLF001


def c_function(name: str, definition: str = "") -> Any:
    """Returns a C function in a form that kernels can call.

    Every argument is passed as a word, and an array as the address of its data. The result is a word too, so
    the caller must truncate it if the function returns a C `int`.

    Args:
        name: The function's symbol.
        definition: LLVM IR that defines the function. Without it, the symbol is looked up in the process.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = [
            builder.ptrtoint(context.make_array(kind)(context, builder, value).data, _WORD)
            if isinstance(kind, types.Array)
            else context.cast(builder, value, kind, types.int64)
            for kind, value in zip(signature.args[0], cgutils.unpack_tuple(builder, values[0]), strict=True)
        ]
        if definition and name not in builder.module.globals:
            module = llvm.parse_assembly(definition)
            module.triple, module.data_layout = builder.module.triple, builder.module.data_layout
            context.active_code_library.add_llvm_module(module)
        function_type = ir.FunctionType(_WORD, [_WORD] * len(words))
        return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), words)

    return intrinsic(lambda _, *kinds: (types.int64(types.StarArgTuple.from_types(kinds)), emit))


def operation(name: str, parameters: str, body: str) -> Any:
    """Returns an inlined function that is written in LLVM IR. Kernels call it like a `c_function`.

    Args:
        name: A symbol that no other function has.
        parameters: The names, such as "*to, count". A name with a star is a `ptr`, and any other an `i64`.
        body: The instructions. The function returns `%result` if they set it, and otherwise 0.
    """
    names = parameters.split(", ")
    words = ", ".join(f"i64 %{each.replace('*', 'at.')}" for each in names)
    pointers = "".join(f"%{x[1:]} = inttoptr i64 %at.{x[1:]} to ptr\n" for x in names if x[0] == "*")
    result = "%result" if "%result" in body else "0"
    head = f"define weak_odr i64 @{name}({words}) alwaysinline"
    return c_function(name, f"{head} {{\n{pointers}{body}\nret i64 {result}\n}}")


def callback(function: Any) -> Any:
    """Wraps a compiled function of two words so that C can call it.

    Returns:
        A function for kernels that returns the wrapper's address. The wrapper returns 1, or 0 if `function`
        raised.
    """
    signature = types.none(types.int64, types.int64)

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        code = function.get_compile_result(signature)
        context.add_linking_libs([code.library])
        wrapper = ir.Function(builder.module, ir.FunctionType(_WORD, [_WORD, _WORD]), f"c{function.__name__}")
        body = ir.IRBuilder(wrapper.append_basic_block())
        status, _ = context.call_internal_no_propagate(body, code.fndesc, signature, wrapper.args)
        body.ret(body.zext(status.is_ok, _WORD))
        return builder.ptrtoint(wrapper, _WORD)

    return intrinsic(lambda _: (types.int64(), emit))


def lanes(numbers: Any) -> str:
    """Returns these lane numbers as the mask of a `shufflevector` instruction."""
    listed = [f"i32 {each}" for each in numbers]
    return f"<{len(listed)} x i32> <{', '.join(listed)}>"


# Returns the address of an array's data.
address = operation("address", "array", "%result = add i64 %array, 0")
# This is `memcpy`, so the two ranges must not overlap.
copy_bytes = operation(
    "copy_bytes",
    "*to, *from, count",
    "call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %count, i1 false)",
)
clear_bytes = operation(
    "clear_bytes", "*to, count", "call void @llvm.memset.p0.i64(ptr %to, i8 0, i64 %count, i1 false)"
)
# Starts to bring a line into the cache. It is harmless at any address.
prefetch = operation("prefetch", "*line", "call void @llvm.prefetch.p0(ptr %line, i32 0, i32 3, i32 1)")
# These load and store eight bytes at any alignment, as a big-endian word.
load_bits = operation(
    "load_bits", "*from", "%x = load i64, ptr %from, align 1\n%result = call i64 @llvm.bswap.i64(i64 %x)"
)
store_bits = operation(
    "store_bits", "*to, bits", "%x = call i64 @llvm.bswap.i64(i64 %bits)\nstore i64 %x, ptr %to, align 1"
)
# Adds to a word that threads share, and returns its previous value.
add_atomically = operation(
    "add_atomically", "*to, more", "%result = atomicrmw add ptr %to, i64 %more seq_cst"
)


def _clipped(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = values[0]
        for comparison, limit in ((">", ir.FloatType()(0)), ("<", ir.FloatType()(255))):
            result = builder.select(builder.fcmp_ordered(comparison, result, limit), result, limit)
        return result

    return types.float32(types.float32), emit


def _multiply_add(_: Any, value: Any, factor: Any, term: Any) -> Any:
    return types.float32(*[types.float32] * 3), lambda _, builder, __, values: builder.fma(*values)


# Clips a float32 to 0 to 255 in two instructions. `min` and `max` take more, because they handle NaN.
clipped: Any = intrinsic(_clipped)
# This is C's `fmaf`: `value * factor + term`, rounded once, and so the same on every processor.
multiply_add: Any = intrinsic(_multiply_add)


def _array_and_shape_types(shape: Any, dtype: Any) -> tuple[Any, Any]:
    """Returns Numba's types for an array and for its shape, which is a tuple or a single length."""
    if isinstance(shape, types.BaseTuple):
        return types.Array(dtype.dtype, len(shape), "C"), types.UniTuple(types.int64, len(shape))
    return types.Array(dtype.dtype, 1, "C"), types.int64


def _lengths(builder: Any, shape: Any) -> list[Any]:
    return [shape] if shape.type == _WORD else cgutils.unpack_tuple(builder, shape)


def _array_at(_: Any, at: Any, shape: Any, dtype: Any) -> Any:
    kind, shape = _array_and_shape_types(shape, dtype)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _emit_array(context, builder, kind, values[0], _lengths(builder, values[1]))

    return kind(types.int64, shape, dtype), emit


def _allocator(clears: bool) -> Any:
    """Returns `take`, or `zeros` if `clears` is set.

    They are intrinsics because a `compiled` function would be compiled again for each rank and dtype.
    """

    def typed(_: Any, scratch: Any, shape: Any, dtype: Any) -> Any:
        kind, shape = _array_and_shape_types(shape, dtype)

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            whole = context.make_array(_BYTE_ARRAY)(context, builder, values[0])
            lengths = _lengths(builder, values[1])
            first = builder.ptrtoint(whole.data, _WORD)
            start = builder.and_(builder.add(first, _WORD(CACHE_LINE - 1)), _WORD(-CACHE_LINE))
            room = builder.sub(builder.add(first, whole.nitems), builder.add(start, _WORD(CACHE_LINE)))
            size = _WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
            fails = cgutils.false_bit
            for length in lengths:
                size, overflows = cgutils.unpack_tuple(builder, builder.smul_with_overflow(size, length))
                fails = builder.or_(fails, builder.or_(overflows, cgutils.is_neg_int(builder, length)))
            with builder.if_then(builder.or_(fails, builder.icmp_signed(">", size, room)), likely=False):
                context.call_conv.return_user_exc(builder, MemoryError)
            if clears:
                cgutils.memset(builder, builder.inttoptr(start, whole.data.type), size, 0)
            rest_start = builder.add(builder.add(start, size), _WORD(CACHE_LINE))
            rest = _emit_array(context, builder, _BYTE_ARRAY, rest_start, [builder.sub(room, size)])
            array = _emit_array(context, builder, kind, start, lengths)
            return context.make_tuple(builder, signature.return_type, [array, rest])

        return types.Tuple([kind, _BYTE_ARRAY])(_BYTE_ARRAY, shape, dtype), emit

    return intrinsic(typed)


# `array_at(address, shape, dtype)` returns an array over the memory at that address.
array_at: Any = intrinsic(_array_at)
# `take(scratch, shape, dtype)` returns an uninitialized array from the start of `scratch`, and the rest of
# `scratch`. It raises if there is no room, or if a length is negative. The array starts on a cache line and
# is followed by a spare one, so a vector may read or write that far past its end.
take = _allocator(clears=False)
# `zeros` does the same, and clears the array.
zeros = _allocator(clears=True)
