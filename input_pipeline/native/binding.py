"""The Python side of the kernels: the codes that they take, how they are called, and their thread pool.

A kernel's machine code is cached on disk, because Numba takes a second to import and longer to compile.
"""

import contextlib
import ctypes
import enum
import functools
import hashlib
import logging
import os
import struct
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from input_pipeline.io import resources
from input_pipeline.io.files import replacing

Argument = np.ndarray | int
Signature = tuple[tuple[np.dtype, int] | None, ...]  # Each array's dtype and rank, or None for an integer.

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

_FOLDER = Path(__file__).parent
_DIGEST_BYTES = 32
_SETTINGS = ("OPT", "BOUNDSCHECK", "DEBUGINFO", "LOOP_VECTORIZE", "SLP_VECTORIZE", "CPU_NAME", "CPU_FEATURES")
_ENTRY_TYPE = ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p  # See compiler.machine_code.
_STOP_MESSAGE = bytes(8)
_BYTES_FOR_A_JOB = 1000
_NO_BYTES = np.empty(0, np.uint8)

# For each interface of libjpeg, the version and the size of struct that jpeg_CreateDecompress checks.
_LIBJPEG_INTERFACES = {"6.2": (62, 632), "8.0": (80, 656)}
_LIBJPEG_FUNCTIONS = (
    "std_error",
    "CreateDecompress",
    "mem_src",
    "read_header",
    "has_multiple_scans",
    "start_decompress",
    "read_scanlines",
    "finish_decompress",
    "destroy_decompress",
)

_log = logging.getLogger(__name__)
_loading = threading.Lock()
if hasattr(os, "register_at_fork"):  # A child would inherit the lock, but not the thread that holds it.
    os.register_at_fork(
        before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
    )


class Filter(enum.IntEnum):
    """How a warp computes an output pixel from the input's pixels."""

    NONE = 0  # The warp only crops and flips.
    NEAREST = 1  # It copies the pixel under the output pixel's centre.
    BILINEAR = 2  # It blends the four nearest pixels, however far it shrinks.
    ANTIALIASED = 3  # This is Pillow's bilinear filter, which widens when it shrinks.
    BICUBIC = 4  # This is Pillow's bicubic filter, which also widens.
    AREA = 5  # Each input pixel counts by how much of the output pixel it covers.
    EXACT = 6  # This is BILINEAR in float32 with no rounding, as in `tf.image.resize`.
    ROTATED_NEAREST = 7
    ROTATED_BILINEAR = 8

    @property
    def interpolates(self) -> bool:
        return self not in (Filter.NONE, Filter.NEAREST, Filter.ROTATED_NEAREST)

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


class Kernel:
    """Calls a compiled function of this package, which takes integers and C-contiguous arrays.

    Whatever the function raises arrives as a ValueError.

    Args:
        name: The module and the function, such as "warp.warp_arrays".
        holds_gil: Whether the function needs the GIL.
    """

    def __init__(self, name: str, *, holds_gil: bool = False) -> None:
        self._name = name
        self._type = (ctypes.PYFUNCTYPE if holds_gil else ctypes.CFUNCTYPE)(*_ENTRY_TYPE)
        self._entries: dict[Signature, tuple[int, Callable[..., int]]] = {}

    def __call__(self, *arguments: Argument) -> int:
        result = (ctypes.c_int64 * 2)()
        words = struct.pack(f"{len(arguments)}q", *_as_words(arguments))
        _, function = self._entry(arguments)
        if function(result, ctypes.byref(result, 8), words):
            raise ValueError(f"The kernel {self._name} refused its input.")
        return result[0]

    def address(self, *arguments: Argument) -> int:
        """Returns the address of the machine code for arguments of these types, compiling it if need be."""
        return self._entry(arguments)[0]

    def _entry(self, arguments: Sequence[Argument]) -> tuple[int, Callable[..., int]]:
        signature = tuple([(x.dtype, x.ndim) if isinstance(x, np.ndarray) else None for x in arguments])
        if signature not in self._entries:
            with _loading:
                address = _load(self._name, signature)
            self._entries[signature] = address, self._type(address)
        return self._entries[signature]


_serve, _share = Kernel("system.serve"), Kernel("system.share")


class Workers:
    """Shares the examples of a batch among the cores. Several threads may give it work at once.

    Kernels run on threads that stay inside compiled code between jobs, and so never need the GIL. Python
    functions run on a second pool. Each pool starts when it is first needed, and ends when this object is
    closed or dropped.

    Args:
        cores: The size of each pool.
        batches: How many batches are being made at once, which share the memory budget.
    """

    def __init__(self, cores: int, batches: int = 1) -> None:
        self._cores, self.batches = cores, batches
        self._starting = threading.Lock()
        self._pipe: resources.Pipe | None = None
        self._stop_threads: Callable[[], object] | None = None
        self._python_pool = ThreadPoolExecutor(cores, thread_name_prefix=resources.THREAD_NAME)

    def try_kernel(self, kernel: Kernel, count: int, *arguments: Argument) -> list[int]:
        """Calls `kernel(scratch, n, *arguments)` for each n below `count`, and returns those that raised."""
        entry = kernel.address(_NO_BYTES, 0, *arguments)
        words = np.array(_as_words(arguments), np.int64)
        failed, job = np.empty(count, np.int64), np.empty(_BYTES_FOR_A_JOB, np.uint8)
        num_failed = _share(self._started().write_end, min(self._cores, count), entry, words, failed, job)
        return sorted(failed[:num_failed].tolist())

    def run_kernel(self, kernel: Kernel, count: int, scratch_bytes: int, *arguments: Argument) -> None:
        """Does the same, and tries again with `scratch_bytes` where a thread's scratch was too small."""
        failed = self.try_kernel(kernel, count, *arguments)
        self.run_python(lambda n: kernel(np.empty(scratch_bytes, np.uint8), n, *arguments), failed)

    def run_python(self, job: Callable[[int], object], numbers: Sequence[int]) -> None:
        """Calls `job` with each of the numbers. The calling thread takes part."""
        remaining = iter(numbers)

        def work() -> None:
            for number in remaining:
                job(number)

        helpers = [self._python_pool.submit(work) for _ in range(min(self._cores, len(numbers)) - 1)]
        work()
        for helper in helpers:
            if not helper.cancel():
                helper.result()

    def close(self) -> None:
        """Ends the threads. No other thread may be giving them work."""
        self._python_pool.shutdown(cancel_futures=True)
        if self._stop_threads:
            self._stop_threads()
        self._pipe = None

    def _started(self) -> resources.Pipe:
        """Returns the pipe that the kernels' threads read jobs from."""
        with self._starting:
            if self._pipe is None:
                _serve.address(0, _NO_BYTES, 0)  # A failure to compile is raised here, and not in a thread.
                pipe, name = resources.Pipe(), f"{resources.THREAD_NAME}_kernels"
                threads = [
                    threading.Thread(target=_serve_jobs, name=name, args=(pipe,), daemon=True)
                    for _ in range(self._cores)
                ]
                finalizer = weakref.finalize(self, _stop_threads, threads, pipe, resources.process_id)
                finalizer.atexit = False  # At exit, a thread of the user's may still be waiting for a job.
                self._stop_threads = finalizer
                for thread in threads:
                    thread.start()
                self._pipe = pipe
            return self._pipe


def _serve_jobs(pipe: resources.Pipe) -> None:
    scratch = np.empty(resources.LEAST_COUNTED, np.uint8)  # Pages that are never used cost nothing.
    _serve(pipe.read_end, np.empty(_BYTES_FOR_A_JOB, np.uint8), id(scratch))


def _stop_threads(threads: list[threading.Thread], pipe: resources.Pipe, process_id: int) -> None:
    if resources.process_id != process_id:  # A fork shares the pipe with the process that has the threads.
        return
    for _ in threads:  # After Ctrl-C, a thread that is not yet alive may still start.
        os.write(pipe.write_end, _STOP_MESSAGE)
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join()


@functools.cache
def find_libjpeg() -> np.ndarray | str:
    """Finds libjpeg-turbo's C functions in the copy that Pillow has loaded.

    Returns:
        The interface's version, its struct's size and each function's address; or a string that says why
        they cannot be had.
    """
    from PIL import features

    if sys.platform == "win32":
        return "Pillow hides its libjpeg on Windows"
    interface = _LIBJPEG_INTERFACES.get(features.version_codec("jpg") or "")
    if not (interface and features.check_feature("libjpeg_turbo")):
        return "this Pillow was not built with libjpeg-turbo"
    try:  # A search in Pillow's module continues through the libraries that it links to.
        library = ctypes.CDLL(sys.modules["PIL._imaging"].__file__)
        functions = [library[f"jpeg_{name}"] for name in _LIBJPEG_FUNCTIONS]
    except (OSError, AttributeError):
        return "this Pillow does not export libjpeg-turbo's functions"
    return np.array([*interface, *(ctypes.cast(x, ctypes.c_void_p).value for x in functions)], np.int64)


def _as_words(arguments: Sequence[Argument]) -> list[int]:
    """Passes each array as its object's address, so the caller must hold it until the kernel returns."""
    if not all(x.flags.c_contiguous for x in arguments if isinstance(x, np.ndarray)):
        raise TypeError("A kernel takes only C-contiguous arrays.")
    return [id(x) if isinstance(x, np.ndarray) else x for x in arguments]


@functools.cache
def _load(name: str, signature: Signature) -> int:
    """Returns the address of a kernel's machine code, which comes from the cache or from Numba."""
    from llvmlite import binding as llvm

    key = hashlib.sha256(f"{_environment()}{signature}".encode()).hexdigest()[:32]
    files = [folder / f"{name}-{key}.kernel" for folder in _cache_folders()]
    code = next(filter(None, map(_read_cached, files)), None)
    if code is None:
        from input_pipeline.native.compiler import machine_code

        _log.info("Compiling the kernel %s, once for this machine.", name)
        code, needs_numba = machine_code(name, signature, _target_machine())
        if not needs_numba:
            _write_cached(code, files)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address("entry")
    engine.detach()  # It is never freed, because a thread may still be in its code when Python exits.
    return address


def _target_machine() -> Any:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu, features, opt=3, jit=True)


@functools.cache
def _environment() -> str:
    """Describes everything but its arguments that a kernel's machine code depends on."""
    from llvmlite import binding as llvm

    sources = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(_FOLDER.glob("*.py"))))).hexdigest()
    settings = [os.environ.get(f"NUMBA_{name}") for name in _SETTINGS]
    processor = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    versions = llvm.llvm_version_info, sys.version_info[:2], object.__basicsize__
    return repr((sources, settings, processor, versions))


def _cache_folders() -> list[Path]:
    """Returns the folders that Numba would use. INPUT_PIPELINE_CACHE may be shared, so it holds no code."""
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    defaults = [_FOLDER / "__pycache__", platformdirs.user_cache_path("input_pipeline_loops")]
    return [Path(chosen), *defaults] if chosen else defaults


def _read_cached(file: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        content = file.read_bytes()
        digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if hashlib.sha256(code).digest() == digest:
            return code
    return None


def _write_cached(code: bytes, files: Sequence[Path]) -> None:
    """Writes the code to the first of the files that can be written."""
    for file in files:
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            with replacing(file) as partial:
                partial.write_bytes(hashlib.sha256(code).digest() + code)
            return
    _log.warning("Each start will compile again. Set NUMBA_CACHE_DIR to a folder that can be written.")
