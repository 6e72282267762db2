"""Shows that the README and the notebook run away from a checkout: python run.py scripts.check_install DATA

The last commit is installed from a wheel, a source archive and a git URL, with no program but git on the
path. In an empty folder, each then runs the README's Python and its commands that train, and has Jupyter run
the notebook. DATA holds CIFAR-10, and the weights come from the hub. Flags after DATA, such as
--config.num_steps=50, are added to the commands.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.claims import require
from scripts.environments import CHECKOUT, environment, source_archive, wheel

_NOTEBOOK = CHECKOUT / "examples/photos_to_predictions.ipynb"


def check(way: str, package: object, folder: Path, data: Path, flags: list[str]) -> None:
    python = environment(folder / "environment", package, "nbclient", "ipykernel")
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables |= {"TFDS_DATA_DIR": str(data), "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
    (work := folder / "work").mkdir()

    def runs(*command: object) -> bool:
        return not subprocess.call(list(map(str, command)), cwd=work, env=variables)

    readme = (CHECKOUT / "README.md").read_text()
    for code in re.findall(r"^```python\n(.*?)^```", readme, re.DOTALL | re.MULTILINE):
        require(runs(python, "-c", code), f"from {way}, the README's Python runs")
    for command in re.findall(r"^python (?:run\.py|-m) (train\.main[^#\n]*)", readme, re.MULTILINE):
        require(runs(python, "-m", *command.split(), *flags), f"from {way}, {command.strip()} runs")
    shutil.copy(_NOTEBOOK, work)
    require(runs(python.with_name("jupyter-execute"), _NOTEBOOK.name), f"from {way}, the notebook runs")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        (programs := Path(scratch, "programs")).mkdir()
        (programs / "git").symlink_to(str(shutil.which("git")))
        os.environ["PATH"] = str(programs)
        ways = {
            "a wheel": wheel(Path(scratch)),
            "a source archive": source_archive(Path(scratch)),
            "a git URL": f"git+{CHECKOUT.as_uri()}",
        }
        for way, package in ways.items():
            check(way, package, Path(scratch, way.split()[1]), Path(sys.argv[1]).resolve(), sys.argv[2:])
