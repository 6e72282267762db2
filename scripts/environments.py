"""Installing the last commit as a stranger would."""

import subprocess
import sys
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]


def _clone(folder: Path) -> Path:
    subprocess.check_call(["git", "clone", "--quiet", CHECKOUT, folder])
    return folder


def source_archive(folder: Path) -> Path:
    build = f"from setuptools import build_meta; build_meta.build_sdist({str(folder)!r})"
    subprocess.check_output([sys.executable, "-c", build], cwd=_clone(folder / "sources"))
    return next(folder.glob("*.tar.gz"))


def wheel(folder: Path) -> Path:
    build = ["pip", "wheel", "-qq", "--no-deps", f"--wheel-dir={folder}", str(_clone(folder / "clone"))]
    subprocess.check_call([sys.executable, "-m", *build])
    return next(folder.glob("*.whl"))


def environment(folder: Path, *packages: object) -> Path:
    """The Python of a new one."""
    venv.create(folder, with_pip=True)
    subprocess.check_call([folder / "bin/python", "-m", "pip", "install", "-qq", *map(str, packages)])
    return folder / "bin/python"
