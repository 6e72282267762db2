"""From a loop's Python to machine code that needs nothing of Numba's."""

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
