#!/usr/bin/env python3
"""Runs `python -m MODULE ...` in this checkout's own environment, creating it on first use.

python run.py train.main --config=configs/cifar10.py
python run.py pytest
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def install() -> None:
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    marker = ENVIRONMENT / "installed"
    if marker.exists() and marker.read_text() == wanted:
        return
    print(f"Installing into {ENVIRONMENT}. This takes a few minutes, once.", file=sys.stderr)
    venv.create(ENVIRONMENT, with_pip=True)
    # The pip that came with an older Python resolves slowly. It still serves if this fails.
    subprocess.call([PYTHON, "-m", "pip", "install", "--quiet", "--upgrade", "pip"])
    if subprocess.call([PYTHON, "-m", "pip", "install", "-qq", "--editable", f"{ROOT}[dev]"]):
        sys.exit("The install failed. Mend what pip reports above, then run this again.")
    marker.write_text(wanted)


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("This project needs Python 3.11 or later.")
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    install()
    command = [str(PYTHON), "-m", *sys.argv[1:]]
    if os.name == "nt":
        sys.exit(subprocess.call(command))
    os.execv(PYTHON, command)  # so that signals reach the module itself
