"""Applies settings that keep training on a CPU fast and reliable. None of them changes what is computed."""

import contextlib
import ctypes
import logging
import os
import platform
from importlib import metadata

import jax
from jax.experimental.compilation_cache import compilation_cache

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # Options of glibc's mallopt.
_FUSION_FLAG = "--xla_cpu_experimental_ynn_fusion_type"

_log = logging.getLogger(__name__)


def tune() -> None:
    """Tunes the allocator and XLA for CPU training. Call it before JAX starts a backend.

    It does nothing where an accelerator plug-in is installed.
    """
    if metadata.entry_points(group="jax_plugins") or _is_installed("libtpu"):
        return
    _reuse_freed_memory()
    # XLA's default YNNPACK fusions run the gradients of small convolutions on one core. An unknown
    # flag aborts the process, so this one is set only for the release it was measured on.
    xla_flags = os.environ.get("XLA_FLAGS", "")
    if metadata.version("jaxlib").startswith("0.10.") and _FUSION_FLAG not in xla_flags:
        os.environ["XLA_FLAGS"] = f"{xla_flags} {_FUSION_FLAG}=individual_dot".strip()


def avoid_cached_programs() -> None:
    """Turns JAX's compilation cache off where there are several CPU devices.

    In a program that XLA reads back from the cache, the collectives inside a loop are not ordered against
    those outside it. Devices then wait in different collectives, and hang or abort once in a few hundred
    steps.
    """
    settings = jax.config.values
    is_on = settings["jax_compilation_cache_dir"] and settings["jax_enable_compilation_cache"]
    if is_on and jax.default_backend() == "cpu" and jax.device_count() > 1:
        _log.warning(
            "Warning: JAX's compilation cache is now off. It can abort a run on several CPU devices."
        )
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()  # JAX reads that setting only once.


def is_slow_in_a_loop(jaxpr: object, sharding: jax.NamedSharding) -> bool:
    """Returns whether a traced train step would lose speed inside a loop, on the devices of a sharding.

    On a CPU, XLA gives a convolution's gradients their fast kernel only outside loops. Inside one they take
    about sixty times as long.
    """
    return _is_on_cpus(sharding) and "conv_general_dilated" in str(jaxpr)


def options_to_keep_barriers(sharding: jax.NamedSharding) -> dict[str, str]:
    """Returns the compiler options with which `jax.lax.optimization_barrier` orders a program's work.

    On a CPU, XLA otherwise removes the barriers before it decides what runs when.
    """
    return {"xla_disable_hlo_passes": "cse_barrier_expander"} if _is_on_cpus(sharding) else {}


def _is_on_cpus(sharding: jax.NamedSharding) -> bool:
    return sharding.mesh.devices.flat[0].platform == "cpu"


def _reuse_freed_memory() -> None:
    """Stops glibc from returning each step's large buffers to the kernel, which would zero them again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        for option, value in ((_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1), (_M_TRIM_THRESHOLD, 2**31 - 1)):
            mallopt(option, value)


def _is_installed(distribution: str) -> bool:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return bool(metadata.version(distribution))
    return False
