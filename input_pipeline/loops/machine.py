"""What Numba has no words for: C functions, and operations written in LLVM's language."""

from typing import Any

import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from input_pipeline.loops.compiling import WORD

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
