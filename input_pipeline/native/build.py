"""`pip install` compiles the kernels, with the C compiler from PyPI's `ziglang` package.

pip downloads that package, which is about 100 MB, only for the build. Installing from a wheel does not need
it.

- **Linux on x86-64,** with glibc 2.17 or later, gets one library for AVX2 and one for SSE4.2. The faster one
  that the processor supports is loaded. The whole test suite runs on this platform, and the two libraries are
  also compared with each other.
- **Linux on aarch64** gets one library, for NEON. It is tested under qemu-user, by comparison with x86-64.
- **macOS 11 or later** on both processors, and **Windows on x86-64,** get the same libraries as Linux. They
  compile, but have never been run.

Every processor gives the same bytes. The vector code is written once, in Clang's vector types, and
floating-point operations are never fused.

A library's file name contains a digest of the C sources, so an outdated library is never loaded. After an
update that changes the sources, `run.py` reinstalls the package by itself. In an environment of your own, run
`pip install --editable .` again.

To load a different build, such as one with sanitizers, set `INPUT_PIPELINE_KERNELS` to its file.
"""

# setup.py runs this file before the package's dependencies are installed, so it imports only the standard
# library.

import hashlib
import os
import platform
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parent
# Fusing a multiplication with an addition would make floats round differently on each processor.
FLAGS = ("-std=gnu2x", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fomit-frame-pointer", "-Wno-psabi")
WARNINGS = ("-Wall", "-Wextra", "-Wshadow", "-Wimplicit-int-conversion", "-Wshorten-64-to-32", "-Werror")

_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
_SYSTEMS = {"darwin": "macos.11.0", "win32": "windows-gnu"}
_SUFFIXES = {"linux": ".so", "macos": ".dylib", "windows": ".dll"}


class BuildTarget(NamedTuple):
    """A platform, named as in Zig's `-target` option."""

    machine: str
    system: str

    @classmethod
    def here(cls) -> "BuildTarget":
        """Returns the target that this Python runs on. An old glibc lets one wheel serve any Linux."""
        # Windows on ARM may be emulating an x86 Python.
        machine = sysconfig.get_platform().removeprefix("win-") if os.name == "nt" else platform.machine()
        system = _SYSTEMS.get(sys.platform, "linux-gnu.2.17")
        return cls(_MACHINES.get(machine, machine), system)

    @property
    def processors(self) -> tuple[str, ...]:
        """The processors that get a library each. Any can run the first, and the second needs AVX2."""
        return ("x86_64_v2", "x86_64_v3") if self.machine == "x86_64" else ("baseline",)

    @property
    def wheel_tag(self) -> str:
        if self.system.startswith("linux"):
            return f"manylinux_2_17_{self.machine}"
        is_arm = self.machine == "aarch64"
        if self.system.startswith("macos"):
            return "macosx_11_0_arm64" if is_arm else "macosx_11_0_x86_64"
        return "win_arm64" if is_arm else "win_amd64"

    def library_name(self, processor: str) -> str:
        """Returns a name that changes with the sources, so that an outdated library is not found."""
        suffix = next(suffix for system, suffix in _SUFFIXES.items() if self.system.startswith(system))
        return f"kernels-{_digest_of_sources()}-{self.machine}-{processor}{suffix}"


def library_paths() -> list[Path]:
    """Returns this computer's libraries, in the order of `processors`, or none if they are not compiled.

    A program that is run in a checkout imports the checkout, even after `pip install .`. So the installed
    package's libraries serve too, if they are from the same sources.
    """
    target = BuildTarget.here()
    names = [target.library_name(processor) for processor in target.processors]
    for folder in (FOLDER, *(Path(entry, "input_pipeline/native") for entry in sys.path)):
        paths = [folder.absolute() / name for name in names]
        if all(map(os.path.isfile, paths)):  # Unlike pathlib, this passes over a folder that it may not read.
            return paths
    return []


def sources() -> list[Path]:
    return sorted(FOLDER.glob("*.c"))


def command_for(target: BuildTarget, processor: str) -> list[str]:
    """Returns the compiler's command, without its files."""
    return [sys.executable, "-m", "ziglang", "cc", "-target", "-".join(target), f"-mcpu={processor}", *FLAGS]


def compile_libraries(folder: Path, target: BuildTarget, flags: Sequence[str] = ()) -> list[Path]:
    """Compiles the target's libraries into a folder, and deletes those of other versions of the sources."""

    def compile_for(processor: str) -> Path:
        name = target.library_name(processor)
        with tempfile.TemporaryDirectory(dir=folder) as staging:  # A Windows library comes with other files.
            output = ["-shared", "-fPIC", "-fvisibility=hidden", "-o", str(Path(staging, name))]
            subprocess.run(
                [*command_for(target, processor), *flags, *output, *map(str, sources())], check=True
            )
            return Path(staging, name).replace(folder / name)

    with ThreadPoolExecutor() as pool:
        libraries = list(pool.map(compile_for, target.processors))
    for library in folder.glob("kernels-*"):
        if _digest_of_sources() not in library.name:
            library.unlink()
    return libraries


def _digest_of_sources() -> str:
    files = sorted(FOLDER.glob("*.[ch]"))
    return hashlib.sha256(b"".join([repr(FLAGS).encode(), *map(Path.read_bytes, files)])).hexdigest()[:12]


if __name__ == "__main__":
    print(*compile_libraries(FOLDER, BuildTarget.here(), WARNINGS), sep="\n")
