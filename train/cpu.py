"""Settings that keep training on a CPU fast and sound. None changes what is computed."""

import contextlib
import ctypes
import logging
import os
import platform
from importlib import metadata

import jax
from jax.experimental.compilation_cache import compilation_cache

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_FUSION_FLAG = "--xla_cpu_experimental_ynn_fusion_type"

_log = logging.getLogger(__name__)


def tune() -> None:
    """Call it before JAX starts a backend. It does nothing where an accelerator plug-in is installed."""
    if metadata.entry_points(group="jax_plugins") or _is_installed("libtpu"):
        return
    _reuse_freed_memory()
    # XLA's default YNNPACK fusions run the gradients of small convolutions on one core. An unknown
    # flag aborts the process, so this one is set only for the release it was measured on.
    if metadata.version("jaxlib").startswith("0.10.") and _FUSION_FLAG not in os.environ.get("XLA_FLAGS", ""):
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_FUSION_FLAG}=individual_dot".strip()


def avoid_cached_programs() -> None:
    """Turns JAX's compilation cache off where there are several CPU devices.

    In a program that XLA reads back from it, a loop's collectives lose their order against those outside
    the loop. Devices then meet in different ones, and once in some hundred steps they hang or abort.
    """
    is_on = (
        jax.config.values["jax_compilation_cache_dir"] and jax.config.values["jax_enable_compilation_cache"]
    )
    if is_on and jax.default_backend() == "cpu" and jax.device_count() > 1:
        _log.warning(
            "Warning: JAX's compilation cache is now off. It can abort a run on several CPU devices."
        )
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()  # JAX reads that setting only once


def _reuse_freed_memory() -> None:
    """glibc hands each step's large buffers back to the kernel, which must zero them for the next."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        for option, value in ((_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1), (_M_TRIM_THRESHOLD, 2**31 - 1)):
            mallopt(option, value)


def _is_installed(distribution: str) -> bool:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return bool(metadata.version(distribution))
    return False
