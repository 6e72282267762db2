"""Shows that what each release stored still works: python run.py scripts.check_upgrade [COMMIT]

Each release, taken from git, prepares stores and trains a few steps of some recipes. This checkout must then
give the same batches from those very stores, and resume each workdir, with --workdir alone, to the same
scores. It uses the data that INPUT_PIPELINE_REAL_DATA names, or else small files of the same formats.
"""

import importlib
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from scripts.claims import require

_HERE = Path(__file__).resolve().parents[1]
_STEPS, _RESUMED_AT = 4, 2
_SHORT = f"--config.num_steps={_STEPS} --config.checkpoint_every={_RESUMED_AT} --config.batch_size=8"
_CIFAR = "--config=configs/cifar10.py --config.splits.validation= --config.splits.test=test[:16]"
_PHOTOS = "--config=configs/mnist.py --config.dataset={photos} --config.image_size=16"
# Each release, with the commands that it trains. Release 0.2 had two editions of some recipes.
RELEASES = {
    "138e886": {"cifar10": _CIFAR},
    "defcb30": {"cifar10": _CIFAR, "cifar10 in edition 1": f"{_CIFAR} --config.edition=1", "photos": _PHOTOS},
}


def _python(checkout: Path, cache: Path, *arguments: object) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {"PYTHONPATH": str(checkout), "INPUT_PIPELINE_CACHE": str(cache)}
    environment |= {  # the runs compile much the same programs
        "JAX_COMPILATION_CACHE_DIR": str(cache.with_name("compiled")),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.05",
    }
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"In {checkout}, {' '.join(command)} failed:\n{result.stderr}")
    return result


def _stored(cache: Path) -> dict[Path, int]:
    return {file: file.stat().st_mtime_ns for file in cache.glob("stores/*/*/*")}


def _scores(workdir: Path) -> dict[str, float]:
    return json.loads((workdir / "results.json").read_text())["eval"]["test"]


def check(release: str, scratch: Path, data: Path, photos: Path) -> None:
    old, cache, archive = scratch / "release", scratch / "cache", scratch / "release.tar"
    if subprocess.call(["git", "-C", _HERE, "archive", f"--output={archive}", release]):
        sys.exit(f"This needs the commit {release}. In a shallow clone, run: git fetch --unshallow")
    shutil.unpack_archive(archive, old)
    pairs = shutil.copytree(photos, scratch / "pairs")  # A class needs two photos, to have one held out.
    for photo in [file for file in pairs.rglob("*") if file.is_file()]:
        ImageOps.mirror(Image.open(photo)).save(photo.with_stem(f"{photo.stem}_again"))

    def batches(checkout: Path, cache: Path) -> dict[str, Any]:
        program = _HERE / "scripts/stored_batches.py"
        return json.loads(_python(checkout, cache, program, checkout, data, photos, scratch).stdout)

    def train(name: str) -> None:
        flags = [flag.format(photos=pairs) for flag in f"{RELEASES[release][name]} {_SHORT}".split()]
        _python(
            old, cache, "-m", "train.main", f"--workdir={scratch / name}", *flags, f"--config.data_dir={data}"
        )

    def resumes(name: str, cache: Path) -> bool:
        workdir = shutil.copytree(scratch / name, scratch / f"{name} with {cache.name}")
        shutil.rmtree(workdir / f"checkpoints/{_STEPS}")
        (workdir / "results.json").unlink()
        log = _python(_HERE, cache, "-m", "train.main", f"--workdir={workdir}").stderr
        same = (
            math.isclose(_scores(workdir)[k], v, rel_tol=1e-6) for k, v in _scores(scratch / name).items()
        )
        return f"Resuming at step {_RESUMED_AT}" in log and all(same)

    expected = batches(old, cache)
    for name in RELEASES[release]:
        train(name)
    before = _stored(cache)
    for name in RELEASES[release]:
        require(resumes(name, cache), f"{release}: its workdir of {name} resumes to the same scores")
    require(resumes("cifar10", scratch / "empty"), f"{release}: and cifar10's does with an empty cache")
    require(batches(_HERE, cache) == expected, f"{release}: its stores and positions give the same batches")
    require(
        batches(_HERE, scratch / "fresh") == expected, f"{release}: and so do stores that are built afresh"
    )
    after = _stored(cache)
    require(bool(before) and before.items() <= after.items(), f"{release}: none of its stores was changed")
    # A corrected reader makes its own stores of a user's files.
    made = {file.parts[-3] for file in after.keys() - before.keys()}
    require(made <= {photos.name, pairs.name, "files"}, f"{release}: those of named data sets were reused")


def main() -> None:
    for release in sys.argv[1:] or RELEASES:
        with tempfile.TemporaryDirectory() as folder:
            if real := os.environ.get("INPUT_PIPELINE_REAL_DATA"):
                data, photos = Path(real).resolve(), "imagenet-sample"
            else:
                write_inputs = importlib.import_module("tests.released.pins").write_inputs
                data, photos = write_inputs(Path(folder, "data")), "photos"
            check(release, Path(folder), data, data / photos)


if __name__ == "__main__":
    main()
