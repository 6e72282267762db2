"""Sets up XLA's GPU compiler on a machine with no GPU. Run by itself, it only installs the compiler.

The packages go in a folder of their own. Among the environment's, they would make JAX look for a GPU, and
warn, in every program.
"""

import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies
from jax.sharding import Mesh

# These are the figures that NVIDIA publishes for the H100 SXM5, under the names that XLA gives them.
H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_978_434_048,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 << 20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 1 << 16,
    "registers_per_core_limit": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}

_VERSION = importlib.metadata.version("jaxlib")
_FOLDER = Path(sys.prefix, f"gpu-compiler-{_VERSION}")
_PACKAGES = (
    f"jax-cuda12-pjrt=={_VERSION}",
    f"jax-cuda12-plugin=={_VERSION}",
    "nvidia-cuda-nvcc-cu12",
    "nvidia-cuda-runtime-cu12",
    "nvidia-nvjitlink-cu12",
)


def is_installed() -> bool:
    """Returns whether the compiler is in its folder, or among the environment's packages."""
    return _FOLDER.exists() or importlib.util.find_spec("jax_cuda12_plugin") is not None


def install() -> None:
    """Installs the compiler with pip, unless it is there. Raises OSError if that fails."""
    if is_installed():
        return
    print(f"Installing XLA's GPU compiler into {_FOLDER}. It takes about 700 MB, once.", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=_FOLDER.parent) as scratch:
        target = Path(scratch, "packages")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", f"--target={target}"]
        if subprocess.call([*pip, *_PACKAGES]):
            raise OSError(f"pip could not install {', '.join(_PACKAGES)}. They exist only for Linux.")
        target.rename(_FOLDER)


def start() -> None:
    """Installs and loads the compiler, and keeps JAX on the CPU. Call it before JAX starts a backend."""
    install()
    sys.path.append(str(_FOLDER))
    nvcc: Any = importlib.metadata.distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc")
    # Autotuning would time kernels on the GPU.
    flags = f"--xla_gpu_autotune_level=0 --xla_gpu_cuda_data_dir={nvcc}"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}".strip()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    jax.devices()


def h100_mesh(count: int) -> Mesh:
    """Returns a mesh of H100s in one host. Programs can be compiled for it, but not run."""
    figures = " ".join(f"{name}: {value}" for name, value in H100.items())
    target = (
        f"gpu_device_info {{ {figures} cuda_compute_capability {{ major: 9 }} }} platform_name: 'CUDA' "
        "dnn_version_info { major: 9 minor: 10 } device_description_str: 'NVIDIA H100 80GB HBM3'"
    )
    topology = topologies.get_topology_desc("h100", "cuda", target_config=target, topology=f"1x1x{count}")
    return Mesh(topology.devices, ("batch",))


if __name__ == "__main__":
    install()
