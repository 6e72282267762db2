#!/usr/bin/env python3
"""Runs `python -m MODULE ...` in this checkout's own environment, creating it on first use.

python run.py train.main --config=configs/cifar10.py
python run.py pytest

Training installs only what it needs. Any other module, such as pytest, also gets the development tools and
TensorFlow.
"""

import hashlib
import os
import re
import subprocess
import sys
import time
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
LOG = ENVIRONMENT / "install.log"
SECONDS_BETWEEN_REPORTS = 10
BUILD_FILES = ("pyproject.toml", "setup.py", "input_pipeline/native/build.py", "input_pipeline/native/*.[ch]")
NEED_NO_TOOLS = ("train", "input_pipeline", "pip")


def install(module: str) -> None:
    needs_tools = module.partition(".")[0] not in NEED_NO_TOOLS
    extras, size = ("[dev]", 4) if needs_tools else ("", 2)
    # Installing also compiles the C kernels, so it is done again when they change.
    built_from = sorted(path for pattern in BUILD_FILES for path in ROOT.glob(pattern))
    version = hashlib.sha256(b"".join(map(Path.read_bytes, built_from)))
    marker = ENVIRONMENT / "installed"
    wanted = version.hexdigest() + extras
    if marker.exists() and marker.read_text().startswith(wanted):
        return
    print(
        f"Installing into {ENVIRONMENT}. This takes a few minutes and about {size} GB, once.", file=sys.stderr
    )
    venv.create(ENVIRONMENT, with_pip=True)
    # The pip that came with an older Python resolves slowly. It still serves if this fails.
    pip_install("--upgrade", "pip")
    if pip_install("--editable", f"{ROOT}{extras}"):
        print(*LOG.read_text(errors="replace").splitlines()[-15:], sep="\n", file=sys.stderr)
        sys.exit(f"The install failed. Fix what pip reports above and in {LOG}, then run this again.")
    marker.write_text(wanted)
    print(f"Installed. Starting {module}, which is slower the first time.", file=sys.stderr)


def pip_install(*arguments: str) -> int:
    """Pip writes hundreds of lines, and then none for a minute. This says where it is, now and then."""
    command, start = [str(PYTHON), "-u", "-m", "pip", "install", *arguments], time.monotonic()
    with LOG.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as pip:
        while True:
            try:
                return pip.wait(SECONDS_BETWEEN_REPORTS)
            except subprocess.TimeoutExpired:
                news = stage(LOG.read_text(errors="replace"))
                print(f"  {time.monotonic() - start:3.0f} s: {news}", file=sys.stderr)


def stage(log: str) -> str:
    if ready := re.search(r"^Installing collected packages: (.*)", log, re.MULTILINE):
        return f"unpacking {ready[1].count(',') + 1} packages"
    found = re.findall(r"^ *(?:Collecting|Downloading) ([\w.-]+?)(?:-\d|[^\w.-])", log, re.MULTILINE)
    return f"finding and downloading packages; now {found[-1]}" if found else "working out what is needed"


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("This project needs Python 3.11 or later.")
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    install(sys.argv[1])
    command = [str(PYTHON), "-m", *sys.argv[1:]]
    if os.name == "nt":
        sys.exit(subprocess.call(command))
    os.execv(PYTHON, command)  # so that signals reach the module itself
