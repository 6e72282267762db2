"""Reading a pickle of NumPy arrays without running what it names or allocating what it claims."""

import io
import pickle
import pickletools
from typing import Any

import numpy as np


def unpickle_arrays(data: bytes) -> Any:
    # The unpickler trusts lengths and memo numbers. Walking the opcodes first checks them.
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name.endswith(("PUT", "FRAME")) and isinstance(argument, int) and argument > len(data):
            raise pickle.UnpicklingError(f"it claims a size of {argument:,}")
    return _ArrayUnpickler(io.BytesIO(data), encoding="latin1").load()


def _empty_array(*_: object) -> np.ndarray:
    """Stands in for NumPy's own, which takes any size. The state that follows brings shape and bytes."""
    return np.empty(0, np.int8)


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        wanted = module.replace("numpy.core.", "numpy._core."), name
        if wanted in {("numpy", "ndarray"), ("numpy._core.multiarray", "_reconstruct")}:
            return _empty_array
        if wanted in {("numpy", "dtype"), ("numpy._core.numeric", "_frombuffer")}:
            return super().find_class(*wanted)
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which was refused")
