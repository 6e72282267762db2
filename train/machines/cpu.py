"""Two settings that make training on a CPU markedly faster. Neither changes what is computed."""

import contextlib
import ctypes
import os
import platform
from importlib import metadata

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_FUSION_FLAG = "--xla_cpu_experimental_ynn_fusion_type"


def tune() -> None:
    """Call it before JAX starts a backend. It does nothing where an accelerator plug-in is installed."""
    if metadata.entry_points(group="jax_plugins") or _is_installed("libtpu"):
        return
    _reuse_freed_memory()
    # XLA's default YNNPACK fusions run the gradients of small convolutions on one core. An unknown
    # flag aborts the process, so this one is set only for the release it was measured on.
    if metadata.version("jaxlib").startswith("0.10.") and _FUSION_FLAG not in os.environ.get("XLA_FLAGS", ""):
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_FUSION_FLAG}=individual_dot".strip()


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
