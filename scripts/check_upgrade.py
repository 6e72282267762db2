"""Shows that what each release stored still serves this checkout: python run.py scripts.check_upgrade

The release, taken from git, prepares stores and trains a few steps. This checkout must then give the same
batches from those very stores, and resume that workdir to the same scores, with an empty cache too.
It uses the data that INPUT_PIPELINE_REAL_DATA names, or else small files of the same formats.
"""

import importlib
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from scripts.claims import require

RELEASES = ["138e886"]

_HERE = Path(__file__).resolve().parents[1]
_STEPS, _RESUMED_AT = 4, 2
_TRAINING = [
    "--config=configs/cifar10.py",
    f"--config.num_steps={_STEPS}",
    f"--config.checkpoint_every={_RESUMED_AT}",
    "--config.batch_size=8",
    "--config.splits.validation=",
    "--config.splits.test=test[:16]",
]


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
    old, cache, trained = scratch / "release", scratch / "cache", scratch / "trained"
    archive = scratch / "release.tar"
    if subprocess.call(["git", "-C", _HERE, "archive", f"--output={archive}", release]):
        sys.exit(f"This needs the commit {release}. In a shallow clone, run: git fetch --unshallow")
    shutil.unpack_archive(archive, old)
    training = [*_TRAINING, f"--config.data_dir={data}"]

    def batches(checkout: Path, cache: Path) -> dict[str, Any]:
        program = _HERE / "scripts/stored_batches.py"
        return json.loads(_python(checkout, cache, program, checkout, data, photos, scratch).stdout)

    def resumes(name: str, cache: Path, flags: list[str]) -> bool:
        shutil.copytree(trained, workdir := scratch / name)
        shutil.rmtree(workdir / f"checkpoints/{_STEPS}")
        (workdir / "results.json").unlink()
        log = _python(_HERE, cache, "-m", "train.main", f"--workdir={workdir}", *flags).stderr
        same = (math.isclose(_scores(workdir)[k], v, rel_tol=1e-6) for k, v in _scores(trained).items())
        return f"Resuming at step {_RESUMED_AT}" in log and all(same)

    with ThreadPoolExecutor(2) as pool:
        expected = pool.submit(batches, old, cache)
        _python(old, cache, "-m", "train.main", f"--workdir={trained}", *training)
        expected.result()
        before = _stored(cache)
        jobs = {
            "its workdir resumes to the same scores": pool.submit(resumes, "resumed", cache, []),
            "and does with an empty cache": pool.submit(resumes, "moved", scratch / "empty", training),
            "its stores and positions give the same batches": pool.submit(
                lambda: batches(_HERE, cache) == expected.result()
            ),
            "and so do stores that are built afresh": pool.submit(
                lambda: batches(_HERE, scratch / "fresh") == expected.result()
            ),
        }
        for claim, job in jobs.items():
            require(job.result(), f"{release}: {claim}")
    count = len({file.parent for file in before})
    require(
        bool(before) and _stored(cache) == before, f"{release}: its {count} stores were reused, not rebuilt"
    )


def main() -> None:
    for release in RELEASES:
        with tempfile.TemporaryDirectory() as folder:
            if real := os.environ.get("INPUT_PIPELINE_REAL_DATA"):
                data, photos = Path(real).resolve(), "imagenet-sample"
            else:
                write_inputs = importlib.import_module("tests.released.pins").write_inputs
                data, photos = write_inputs(Path(folder, "data")), "photos"
            check(release, Path(folder), data, data / photos)


if __name__ == "__main__":
    main()
