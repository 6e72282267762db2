"""Finding libjpeg-turbo's C functions in the copy that Pillow has loaded, for native/photos.py to call."""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import struct
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from input_pipeline.io import resources as forking
from input_pipeline.io.files import replacing
from input_pipeline.io.resources import LEAST_COUNTED, THREAD_NAME, Pipe

# Calling a loop. Its machine code is kept on disk, because Numba takes a second to import.


Argument = np.ndarray | int
Kinds = tuple[tuple[np.dtype, int] | None, ...]  # an array's dtype and rank, or None for a number

_FOLDER = Path(__file__).parent
_DIGEST_BYTES = 32
_SETTINGS = ("OPT", "BOUNDSCHECK", "DEBUGINFO", "LOOP_VECTORIZE", "SLP_VECTORIZE", "CPU_NAME", "CPU_FEATURES")
_ENTRY_TYPE = ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p  # see compiling.py

_log = logging.getLogger(__name__)
_loading = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child would have the lock, and not the thread that holds it
    os.register_at_fork(
        before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
    )


class Loop:
    """The function `name` of this folder, such as "arrays.crop". It takes numbers and C-contiguous arrays.

    Whatever it raises arrives as a ValueError.
    """

    def __init__(self, name: str, *, holds_lock: bool = False) -> None:
        self._name, self._type = name, (ctypes.PYFUNCTYPE if holds_lock else ctypes.CFUNCTYPE)(*_ENTRY_TYPE)
        self._entries: dict[Kinds, tuple[int, Callable[..., int]]] = {}

    def __call__(self, *arguments: Argument) -> int:
        result = (ctypes.c_int64 * 2)()
        words = struct.pack(f"{len(arguments)}q", *words_of(arguments))
        if self._entry(arguments)[1](result, ctypes.byref(result, 8), words):
            raise ValueError(f"The loop {self._name} refused its input.")
        return result[0]

    def address(self, *arguments: Argument) -> int:
        """Of its machine code for arguments like these, which is compiled if need be."""
        return self._entry(arguments)[0]

    def _entry(self, arguments: Sequence[Argument]) -> tuple[int, Callable[..., int]]:
        kinds = tuple([(x.dtype, x.ndim) if isinstance(x, np.ndarray) else None for x in arguments])
        if (entry := self._entries.get(kinds)) is None:
            with _loading:
                address = _loaded(self._name, kinds)
            entry = self._entries[kinds] = address, self._type(address)
        return entry


def words_of(arguments: Sequence[Argument]) -> list[int]:
    """An array goes as its object's address, so the caller must hold it until the loop returns."""
    if not all(x.flags.c_contiguous for x in arguments if isinstance(x, np.ndarray)):
        raise TypeError("A loop takes only C-contiguous arrays.")
    return [id(x) if isinstance(x, np.ndarray) else x for x in arguments]


@functools.cache
def _loaded(name: str, kinds: Kinds) -> int:
    from llvmlite import binding as llvm

    key = hashlib.sha256(f"{_surroundings()}{kinds}".encode()).hexdigest()[:32]
    files = [folder / f"{name}-{key}.loop" for folder in _folders()]
    if (code := next(filter(None, map(_read, files)), None)) is None:
        from input_pipeline.native.compiler import machine_code

        _log.info("Compiling the loop %s, once for this machine.", name)
        code, needs_numba = machine_code(name, kinds, _machine())
        if not needs_numba:
            _keep(code, files)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address("entry")
    engine.detach()  # it is never freed, as a thread may still be in its code when Python exits
    return address


def _machine() -> Any:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu, features, opt=3, jit=True
    )


@functools.cache
def _surroundings() -> str:
    """All that machine code depends on, beside its arguments."""
    from llvmlite import binding as llvm

    sources = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(_FOLDER.glob("*.py"))))).hexdigest()
    settings = [os.environ.get(f"NUMBA_{name}") for name in _SETTINGS]
    processor = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    return repr(
        (sources, settings, processor, llvm.llvm_version_info, sys.version_info[:2], object.__basicsize__)
    )


def _folders() -> list[Path]:
    """Those that Numba would use. INPUT_PIPELINE_CACHE may be shared with others, and this is code."""
    chosen = [Path(folder)] if (folder := os.environ.get("NUMBA_CACHE_DIR")) else []
    return [*chosen, _FOLDER / "__pycache__", platformdirs.user_cache_path("input_pipeline_loops")]


def _read(file: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        content = file.read_bytes()
        if hashlib.sha256(code := content[_DIGEST_BYTES:]).digest() == content[:_DIGEST_BYTES]:
            return code
    return None


def _keep(code: bytes, files: Sequence[Path]) -> None:
    """In the first that can be written."""
    for file in files:
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            with replacing(file) as partial:
                partial.write_bytes(hashlib.sha256(code).digest() + code)
            return
    _log.warning("Each start will compile again. Set NUMBA_CACHE_DIR to a folder that can be written.")


# Threads that stay inside compiled code between jobs, so that they never need Python's lock.


_serve, _share = Loop("system.serve"), Loop("system.share")
_STOP, _BYTES_FOR_A_JOB, _NO_BYTES = bytes(8), 1000, np.empty(0, np.uint8)


class Crew:
    """Its threads end when it is closed or dropped. Several may give it jobs, which are done in order."""

    def __init__(self, size: int) -> None:
        self._size = size
        _serve.address(0, _NO_BYTES, 0)  # a failure to compile is raised here, and not in a thread
        self._pipe = pipe = Pipe()
        name = f"{THREAD_NAME}_crew"
        threads = [threading.Thread(None, _help, name, (pipe,), daemon=True) for _ in range(size)]
        self._dismiss = weakref.finalize(self, _dismiss, threads, pipe, forking.process_id)
        self._dismiss.atexit = False  # a thread of the user's may be waiting for a job
        for thread in threads:
            thread.start()

    def close(self) -> None:
        self._dismiss()
        vars(self).pop("_pipe", None)

    def run(self, loop: Loop, count: int, *arguments: Argument) -> np.ndarray:
        """Calls `loop(workspace, n, *arguments)` for each n below `count`, and gives those that raised."""
        entry, words = loop.address(_NO_BYTES, 0, *arguments), np.array(words_of(arguments), np.int64)
        raised, space = np.empty(count, np.int64), np.empty(_BYTES_FOR_A_JOB, np.uint8)
        return raised[: _share(self._pipe.entrance, min(self._size, count), entry, words, raised, space)]


def _help(pipe: Pipe) -> None:
    workspace = np.empty(LEAST_COUNTED, np.uint8)  # pages that are never used cost nothing
    _serve(pipe.exit, np.empty(_BYTES_FOR_A_JOB, np.uint8), id(workspace))


def _dismiss(threads: list[threading.Thread], pipe: Pipe, process: int) -> None:
    if forking.process_id != process:  # a fork shares the pipe with the process that has the threads
        return
    for _ in threads:  # after Ctrl-C, one that is not yet alive may still start
        os.write(pipe.entrance, _STOP)
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join()


# Finding libjpeg-turbo's C functions in the copy that Pillow has loaded, for native/photos.py to call.


# By the interface that it was built with: the version and the size that jpeg_CreateDecompress checks.
_INTERFACES = {"6.2": (62, 632), "8.0": (80, 656)}
_FUNCTIONS = (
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


@functools.cache
def find_library() -> np.ndarray | str:
    """The version, the size and each function's address; or else why they cannot be had."""
    from PIL import features

    if sys.platform == "win32":
        return "Pillow hides its libjpeg on Windows"
    interface = _INTERFACES.get(features.version_codec("jpg") or "")
    if not (interface and features.check_feature("libjpeg_turbo")):
        return "this Pillow was not built with libjpeg-turbo"
    try:  # a search in Pillow's module goes on through the libraries that it links to
        library = ctypes.CDLL(sys.modules["PIL._imaging"].__file__)
        functions = [ctypes.cast(library[f"jpeg_{name}"], ctypes.c_void_p).value for name in _FUNCTIONS]
    except (OSError, AttributeError):
        return "this Pillow does not export libjpeg-turbo's functions"
    return np.array([*interface, *functions], np.int64)
