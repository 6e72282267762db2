"""Installing the last commit as a stranger would."""

import subprocess
import sys
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]


def wheel(folder: Path) -> Path:
    subprocess.check_call(["git", "clone", "--quiet", CHECKOUT, folder / "clone"])
    build = ["pip", "wheel", "-qq", "--no-deps", f"--wheel-dir={folder}", str(folder / "clone")]
    subprocess.check_call([sys.executable, "-m", *build])
    return next(folder.glob("*.whl"))


def environment(folder: Path, *packages: object) -> Path:
    """The Python of a new one."""
    venv.create(folder, with_pip=True)
    subprocess.check_call([folder / "bin/python", "-m", "pip", "install", "-qq", *map(str, packages)])
    return folder / "bin/python"
