"""Checks the C kernels in ways that need other builds of them: python run.py scripts.check_kernels CHECK

cross     Compiles for every supported platform, with warnings as errors.
arm       Runs every kernel on 1,500 inputs on aarch64 and on both kinds of x86, and compares the bytes.
          It needs x86 Linux with AVX2, and qemu-user.
sanitize  Runs the tests of images, transforms and batches under the address and undefined-behaviour
          sanitizers. It loads that build through INPUT_PIPELINE_KERNELS.
fuzz      Fuzzes JPEGs, indexes, label maps, warps and edits under the same sanitizers. It tries 20,000 inputs
          on this processor's vector code and 20,000 on the portable code, or runs for --minutes.

`sanitize` and `fuzz` need Linux, with Clang and its runtime libraries (`libclang-rt-dev`).
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from input_pipeline.images.jpeg_index import build_index
from input_pipeline.native import build
from input_pipeline.native.build import BuildTarget
from scripts.environments import CHECKOUT
from tests.photos import encoded, samplings, scene, with_sampling

_EXERCISE = CHECKOUT / "tests/input_pipeline/native/exercise.c"
_CHOICE_BYTES = 256  # See exercise.c.
_SANITIZED_TESTS = [
    f"tests/input_pipeline/{name}" for name in ("native", "images", "execution", "transforms")
]
_SANITIZERS = ("-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-Wno-pass-failed")
_OTHER_TARGETS = (
    BuildTarget("aarch64", "linux-gnu.2.17"),
    BuildTarget("aarch64", "macos.11.0"),
    BuildTarget("x86_64", "macos.11.0"),
    BuildTarget("x86_64", "windows-gnu"),
)


def _jpegs() -> Iterator[bytes]:
    """Yields small JPEGs of every kind that the decoder takes, and some that it refuses."""
    noise = np.random.RandomState(0).randint(0, 256, (50, 150, 3), np.uint8)
    options: list[dict[str, object]] = [{"subsampling": n} for n in range(3)]
    options += [
        {"quality": 5},
        {"quality": 100},
        {"optimize": True},
        {"keep_rgb": True},
        {"progressive": True},
    ]
    options += [{"restart_marker_rows": 1}, {"restart_marker_blocks": 3}]
    for image in (scene(90, 70), scene(9, 5), noise, noise[..., 0]):
        for each in options:
            yield encoded(image, **each)
    for factors in list(samplings())[::9]:
        yield with_sampling(45, 75, factors)


def _write_inputs(folder: Path, copies: int, photos: Path | None = None) -> list[Path]:
    """Writes inputs for exercise.c: so many copies of each JPEG, each with other choices."""
    generator, paths = random.Random(0), list[Path]()
    jpegs = [(jpeg, build_index(jpeg)) for jpeg in _jpegs()]
    jpegs += [
        (path.read_bytes(), b"") for path in (sorted(photos.rglob("*.[jJ][pP]*[gG]")) if photos else ())
    ]
    folder.mkdir()
    for jpeg, index in copies * jpegs:
        paths.append(folder / str(len(paths)))
        paths[-1].write_bytes(
            jpeg + index + generator.randbytes(_CHOICE_BYTES) + len(index).to_bytes(2, "little")
        )
    return paths


def _compile(command: list[str], output: Path, *more_sources: Path) -> Path:
    files = map(str, (*build.sources(), *more_sources))
    subprocess.run([*command, f"-I{build.FOLDER}", "-o", str(output), *files, "-lm"], check=True)
    return output


def cross(scratch: Path, args: argparse.Namespace) -> None:
    """Compiles the libraries for this platform and the others, with warnings as errors."""
    for target in (BuildTarget.here(), *_OTHER_TARGETS):
        for library in build.compile_libraries(scratch, target, build.WARNINGS):
            print(f"{library.name}: {library.stat().st_size:,} bytes")


def arm(scratch: Path, args: argparse.Namespace) -> None:
    """Checks that the kernels write the same bytes on aarch64 and on both kinds of x86."""
    inputs, results = _write_inputs(scratch / "inputs", 20, args.photos), {}
    for target in (BuildTarget("x86_64", "linux-musl"), BuildTarget("aarch64", "linux-musl")):
        for processor in target.processors:
            command = [*build.command_for(target, processor), "-DPRINT_CHECKSUMS"]
            program = _compile(command, scratch / processor, _EXERCISE)
            emulator = ["qemu-aarch64"] if target.machine == "aarch64" else []
            lines = subprocess.check_output([*emulator, program, *inputs], text=True).splitlines()
            results[f"{target.machine} ({processor})"] = lines
    differing = sum(len(set(each)) > 1 for each in zip(*results.values(), strict=True))
    calls = sum(int(line.split()[0]) for line in lines)
    print(
        f"{', '.join(results)}: {differing} of {len(inputs):,} inputs differ, in {calls:,} calls of kernels."
    )
    if differing or not calls:
        sys.exit(1)


def sanitize(scratch: Path, args: argparse.Namespace) -> None:
    """Runs the tests that use the kernels, with the address and undefined-behaviour sanitizers."""
    command = ["clang", *build.FLAGS, *_SANITIZERS, "-march=native", "-shared", "-shared-libasan", "-fPIC"]
    library = _compile(command, scratch / "kernels.so")
    # The sanitizer must be loaded before Python, and the C++ library with it so that it can see exceptions.
    names = f"libclang_rt.asan-{BuildTarget.here().machine}.so", "libstdc++.so"
    preloaded = [
        subprocess.check_output(["clang", f"-print-file-name={x}"], text=True).strip() for x in names
    ]
    environment = {
        "INPUT_PIPELINE_KERNELS": str(library),
        "LD_PRELOAD": " ".join(preloaded),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at exit, and the kernels allocate nothing.
    }
    pytest = [sys.executable, "-m", "pytest", "--capture=sys", *_SANITIZED_TESTS]  # Reports go to stderr.
    sys.exit(subprocess.call(pytest, cwd=CHECKOUT, env=os.environ | environment))


def fuzz(scratch: Path, args: argparse.Namespace) -> None:
    """Fuzzes this processor's vector code and the portable one at once, under the same sanitizers.

    An input that fails is saved in the current folder.
    """
    _write_inputs(scratch / "corpus", 4)
    limit = f"-max_total_time={round(60 * args.minutes)}" if args.minutes else "-runs=20000"
    fuzzers = []
    for seed, flags in enumerate((["-march=native"], []), 1):
        command = ["clang", *build.FLAGS, *_SANITIZERS, "-fsanitize=fuzzer", *flags]
        program = _compile(command, scratch / f"fuzzer{seed}", _EXERCISE)
        options = [limit, f"-seed={seed}", "-timeout=10", "-verbosity=0", "-print_final_stats=1"]
        fuzzers.append(subprocess.Popen([program, *options, scratch / "corpus"]))
    statuses = [fuzzer.wait() for fuzzer in fuzzers]
    sys.exit(any(statuses))


def main() -> None:
    checks = {check.__name__: check for check in (cross, arm, sanitize, fuzz)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--minutes", type=float, help="how long to fuzz; by default it tries 20,000 inputs")
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs for arm to use as well as its own")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        checks[args.check](Path(scratch), args)


if __name__ == "__main__":
    main()
