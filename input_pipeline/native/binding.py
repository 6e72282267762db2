"""The Python side of the kernels: the codes that they take, how they are called, and their thread pool.

The library is plain C without Python's headers, and ctypes releases the GIL around each call. kernel.h
describes the calling convention.
"""

import collections
import concurrent.futures
import contextlib
import ctypes
import enum
import functools
import os
import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.io import resources
from input_pipeline.native.build import FOLDER, library_paths

Argument = np.ndarray | int

EDIT_LENGTH = 8  # An edit is a row of this many numbers: its `Edit`, and then its amounts.
ROTATION_BITS = 17  # A rotation's matrix has this many binary places.
BLUR_BITS = 24  # A blur's weights have this many binary places, as Pillow's do.

# One axis of one example's warp. The first six fields and `is_mirrored` are those of transforms.warp.Axis.
# Without rotation, output pixel i is the resized box's pixel `offset + sign * i`. With rotation, the matrix's
# row is (per_row, per_column, offset * 2**ROTATION_BITS + fraction).
_AXIS_FIELDS = ("box_start", "box_length", "resized_length", "length", "first", "stop", "is_mirrored")
AXIS = np.dtype(
    [(name, np.int32) for name in (*_AXIS_FIELDS, "offset", "sign", "fraction", "per_row", "per_column")]
)

_LIBRARIES = library_paths()  # These match the sources as they were when this module was imported.
_REFUSED = -1  # A kernel's other results are 0 when it is done, and the bytes of scratch that it needs.
_FIRST_SCRATCH_BYTES = 1 << 20

_POINTER, _INTEGER = ctypes.c_void_p, ctypes.c_int64
_SIGNATURES: dict[str, list[Any]] = {  # Each function's result, and then its arguments.
    "run_item": [_INTEGER, _POINTER, _POINTER, _INTEGER, _POINTER, _INTEGER],
    "pool_start": [None, _POINTER],
    "pool_stop": [None, _POINTER],
    "pool_serve": [None, _POINTER, _POINTER, _INTEGER],
    "pool_run": [_INTEGER, _POINTER, _POINTER, _POINTER, _POINTER, _INTEGER],
}
_HOLDING_THE_GIL = ctypes.PYFUNCTYPE(None, _POINTER, _POINTER, ctypes.py_object, _POINTER, _POINTER, _INTEGER)


class Filter(enum.IntEnum):
    """How a warp computes an output pixel from the input's pixels."""

    NONE = 0  # The warp only crops and flips.
    NEAREST = 1  # It copies the pixel under the output pixel's centre.
    BILINEAR = 2  # It blends the four nearest pixels, however far it shrinks.
    ANTIALIASED = 3  # This is Pillow's bilinear filter, which widens when it shrinks.
    BICUBIC = 4  # This is Pillow's bicubic filter, which also widens.
    AREA = 5  # Each input pixel counts by how much of the output pixel it covers.
    EXACT = 6  # This is BILINEAR in float32 with no rounding, as in `tf.image.resize`.
    EXACT_BICUBIC = 7  # This is that function's bicubic filter, which never widens, rounds or clips.
    ROTATED_NEAREST = 8
    ROTATED_BILINEAR = 9

    @property
    def interpolates(self) -> bool:
        return self not in (Filter.NONE, Filter.NEAREST, Filter.ROTATED_NEAREST)

    @property
    def is_exact(self) -> bool:
        """Whether it gives float32 even for uint8 images."""
        return self in (Filter.EXACT, Filter.EXACT_BICUBIC)

    @property
    def is_rotated(self) -> bool:
        return self in (Filter.ROTATED_NEAREST, Filter.ROTATED_BILINEAR)

    @property
    def nearest(self) -> "Filter":
        """The filter that moves pixels to the same places without blending them."""
        if not self.interpolates:
            return self
        return Filter.ROTATED_NEAREST if self.is_rotated else Filter.NEAREST


class Edit(enum.IntEnum):
    """An operation on one image's pixels, which is Pillow's where Pillow has it.

    The comments list each one's amounts, with colours on 0 to 255.
    """

    NOTHING = 0
    MOVE_NEAREST = 1  # A move takes the six numbers of an affine matrix, and the level that fills gaps.
    MOVE_BILINEAR = 2
    MOVE_BICUBIC = 3
    AUTO_CONTRAST = 4
    EQUALIZE = 5
    POSTERIZE = 6  # The distance between the levels that remain.
    SOLARIZE = 7  # The lowest level that is inverted.
    SOLARIZE_ADD = 8  # What is added to the levels below 128.
    SCALE_ABOUT = 9  # A factor, and the level that stays as it is.
    CONTRAST = 10  # A factor, as for the next two.
    COLOR = 11
    SHARPNESS = 12
    FILL = 13  # A box's middle row and column, its height and width, and its level.
    BLUR = 14  # A box filter that is applied three times. See `blur_row` in transforms/edits.py.
    JITTER = 15  # The changes of brightness, contrast and saturation, and the turn of hue in radians.
    GRAY = 16  # No amounts. Every channel gets the gray.

    def row(self, *amounts: float) -> tuple[float, ...]:
        """Returns this edit with these amounts, as a row of a table."""
        return (self, *amounts, *[0] * (EDIT_LENGTH - 1 - len(amounts)))

    def rows(self, count: int, *amounts: Any) -> np.ndarray:
        """Returns a table of shape (count, 1, EDIT_LENGTH). An amount is a number, or one for each image."""
        table = np.zeros((count, 1, EDIT_LENGTH), np.float32)
        for column, values in enumerate((self, *amounts)):
            table[:, 0, column] = values
        return table


@functools.cache
def library() -> ctypes.CDLL:
    """Loads the fastest build of the kernels that this processor can run.

    INPUT_PIPELINE_KERNELS names another build's file, such as one with sanitizers.
    """
    paths = _LIBRARIES
    if chosen := os.environ.get("INPUT_PIPELINE_KERNELS"):
        paths = [Path(chosen).resolve()]
    elif not paths:
        raise ImportError(
            f"The C kernels in {FOLDER} have not been compiled for this machine, or have changed since. "
            "Install the package again: in a checkout, run `pip install --editable .`"
        )
    loaded = ctypes.CDLL(str(paths[0]))
    if len(paths) > 1 and loaded.has_avx2():
        loaded = ctypes.CDLL(str(paths[1]))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def words_of(array: np.ndarray) -> tuple[int, int, int, int]:
    """Returns an array as the C struct `Array`. The caller must hold the array until the kernel returns."""
    if not has_contiguous_rows(array):
        raise TypeError("A kernel takes only arrays whose rows are C-contiguous.")
    row_bytes = array.nbytes // max(len(array), 1)
    return array.ctypes.data, len(array), row_bytes, max(array.strides[0], row_bytes)


def has_contiguous_rows(array: np.ndarray) -> bool:
    """Returns whether an array is C-contiguous, or is a batch of images with gaps only between them."""
    if array.flags.c_contiguous:
        return True
    return array.ndim == 4 and array[0].flags.c_contiguous and array.strides[0] > array[0].nbytes


def find_bytes(objects: np.ndarray) -> np.ndarray:
    """Returns the C struct `Bytes` for each of an array's bytes-like objects, or an empty one for None."""
    objects, found = np.ascontiguousarray(objects, object), np.zeros((len(objects), 2), np.int64)
    python = ctypes.pythonapi
    _find_bytes()(
        python.PyObject_GetBuffer,
        python.PyBuffer_Release,
        None,
        objects.ctypes.data,
        found.ctypes.data,
        len(found),
    )
    return found


@functools.cache
def _find_bytes() -> Callable[..., None]:
    return _HOLDING_THE_GIL(("find_bytes", library()))


class Job:
    """A kernel with its arguments, whose items any thread may run.

    Args:
        kernel: The name of the C function.
        *arguments: The fields of its job's struct, in order.
        owners: Whatever owns the memory that the arguments point to only by its address.
    """

    def __init__(self, kernel: str, *arguments: Argument, owners: object = None) -> None:
        self.name, self.kernel = kernel, getattr(library(), kernel)
        words: list[int] = []
        for argument in arguments:
            words += words_of(argument) if isinstance(argument, np.ndarray) else (argument,)
        self.fields = struct.pack(f"{len(words)}q", *words)
        self._owners = arguments, owners  # These keep the memory alive.

    def extended(self, kernel: str, *arguments: Argument) -> "Job":
        """Returns a job for another kernel, whose struct has this one's fields and then some more."""
        job = Job(kernel, *arguments, owners=self)
        job.fields = self.fields + job.fields
        return job

    def attempt(self, item: int = 0, scratch_bytes: int = 0, *, within_budget: bool = False) -> bool:
        """Runs an item on this thread, with as much scratch as it asks for. Returns False if it refuses.

        Args:
            item: The item's number.
            scratch_bytes: The least scratch that it is known to need.
            within_budget: Whether to wait for room in the decoding budget. The caller must hold none.
        """
        while True:
            size = scratch_bytes + scratch_bytes // 8 + _FIRST_SCRATCH_BYTES  # It may need more further on.
            with resources.room_to_decode(size) if within_budget else contextlib.nullcontext():
                scratch = np.empty(size, np.uint8)
                scratch_bytes = library().run_item(self.kernel, self.fields, item, scratch.ctypes.data, size)
                del scratch
            if scratch_bytes <= 0:
                return scratch_bytes != _REFUSED

    def run(self, item: int = 0, scratch_bytes: int = 0) -> None:
        """Runs an item on this thread, and raises ValueError if the kernel refuses it."""
        if not self.attempt(item, scratch_bytes):
            raise self.refusal()

    def refusal(self) -> ValueError:
        return ValueError(
            f"The kernel {self.name} refused its arguments, which is a fault in input_pipeline."
        )


class Workers:
    """Shares the examples of a batch among the cores. Several threads may give it work at once.

    Kernels run on threads that stay inside the library between jobs, and so never need the GIL. Python
    functions run on a second pool. Each pool starts when it is first needed, and ends when this object is
    closed or dropped.

    Args:
        cores: The size of each pool.
        batches: How many batches are being made at once, which share the memory budget.
    """

    def __init__(self, cores: int, batches: int = 1) -> None:
        self._cores, self.batches = cores, batches
        self._starting = threading.Lock()
        self._kernel_pool: ctypes.Array[Any] | None = None
        self._stop_threads: Callable[[], object] | None = None
        self._python_pool = concurrent.futures.ThreadPoolExecutor(
            cores, thread_name_prefix=resources.THREAD_NAME
        )

    def attempt(self, job: Job, count: int) -> list[int]:
        """Runs a job's items from 0 up to `count`, and returns those that the kernel refused."""
        statuses = np.empty(count, np.int64)
        if not library().pool_run(self._started(), job.kernel, job.fields, statuses.ctypes.data, count):
            return []

        def run_with_more_scratch(item: int) -> None:
            statuses[item] = 0 if job.attempt(item, int(statuses[item]), within_budget=True) else _REFUSED

        self.run_python(run_with_more_scratch, np.flatnonzero(statuses > 0).tolist())
        return np.flatnonzero(statuses).tolist()

    def run(self, job: Job, count: int) -> None:
        """Runs a job's items from 0 up to `count`, and raises ValueError if the kernel refuses any."""
        if self.attempt(job, count):
            raise job.refusal()

    def run_python(self, job: Callable[[int], object], numbers: Sequence[int]) -> None:
        """Calls `job` with each of the numbers. The calling thread takes part."""
        remaining = iter(numbers)

        def work() -> None:
            for number in remaining:
                job(number)

        helpers = [self._python_pool.submit(work) for _ in range(min(self._cores, len(numbers)) - 1)]
        try:
            work()
        finally:  # No helper may go on after this returns, because the caller then frees the jobs' memory.
            collections.deque(remaining, maxlen=0)
            started = [helper for helper in helpers if not helper.cancel()]
            concurrent.futures.wait(started)
        for helper in started:
            helper.result()

    def close(self) -> None:
        """Ends the threads. No other thread may be giving them work."""
        self._python_pool.shutdown(cancel_futures=True)
        if self._stop_threads:
            self._stop_threads()
        self._kernel_pool = None

    def _started(self) -> "ctypes.Array[Any]":
        """Returns the memory of the C struct `Pool`, whose threads are running."""
        with self._starting:
            if self._kernel_pool is None:
                pool_bytes = ctypes.c_int64.in_dll(library(), "pool_bytes").value
                pool, name = (ctypes.c_int64 * (pool_bytes // 8))(), f"{resources.THREAD_NAME}_kernels"
                library().pool_start(pool)
                threads = [
                    threading.Thread(target=_serve, name=name, args=(pool,), daemon=True)
                    for _ in range(self._cores)
                ]
                finalizer = weakref.finalize(self, _stop_threads, threads, pool, resources.process_id)
                finalizer.atexit = False  # At exit, a thread of the user's may still be waiting for a job.
                self._stop_threads = finalizer
                for thread in threads:
                    thread.start()
                self._kernel_pool = pool
            return self._kernel_pool


def _serve(pool: "ctypes.Array[Any]") -> None:
    scratch = np.empty(resources.LEAST_COUNTED, np.uint8)  # Pages that are never used cost nothing.
    library().pool_serve(pool, scratch.ctypes.data, len(scratch))


def _stop_threads(threads: list[threading.Thread], pool: "ctypes.Array[Any]", process_id: int) -> None:
    if resources.process_id != process_id:  # A fork has none of the threads, and the mutex may stay locked.
        return
    library().pool_stop(pool)
    for thread in threads:  # After Ctrl-C, some may not have started. Any that starts later ends at once.
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join()
