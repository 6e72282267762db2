"""Checks that the manual works away from a checkout: python run.py scripts.check_install DATA

The last commit is installed from a wheel, a source archive and a git URL, with no program but git on the
path. Each install runs the README's Python and the whole tutorial in an empty folder.

The wheel's install then runs the notebook, and trains the example model and task. Each is killed and must
resume bit for bit. With the data deleted and the workdir moved, the model must still predict, and its export
must agree where only JAX is installed.

DATA holds CIFAR-10 and mnist/. The notebook's weights come from the Hugging Face hub.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
from jax import tree

import input_pipeline as ip
from scripts.claims import require
from scripts.environments import CHECKOUT, environment, source_archive, wheel
from scripts.manual import examples

_NOTEBOOK = CHECKOUT / "examples/photos_to_predictions.ipynb"
_STEPS, _KILLED_AT = 600, 350
_OWN_RUNS = {
    "model": ["--config=configs/mnist.py", "--config.model=own_model.py:Bridged"],
    "task": ["--config=configs/denoise.py", "--config.task=own_task.py:Inpainting"],
}
_FLAGS = [f"--config.num_steps={_STEPS}", "--config.checkpoint_every=100", "--config.log_every=50"]
_PREDICT = """
import numpy as np, train
np.save('ours', train.load('moved', trust_code=True).predict(np.load('digits.npy')))
"""
_CALL_EXPORT = """
import jax, numpy as np
model = jax.export.deserialize(bytearray(open('moved/export/model.jax', 'rb').read()))
np.save('theirs', np.concatenate([model.call(part) for part in np.split(np.load('digits.npy'), [1, 8])]))
"""


def _succeeds(*command: object) -> bool:
    return subprocess.call(list(map(str, command))) == 0


def _tutorial_as_script() -> str:
    """Returns the tutorial's Python, with a call in the place of each of its shell commands."""
    parts = ["import subprocess, sys"]
    for example in examples("docs/tutorial.md"):
        if example.language == "python":
            parts.append(example.code)
        else:
            parts += [f"subprocess.check_call([sys.executable, *{each[1:]}])" for each in example.commands()]
    return "\n".join(parts)


def _check_manual(way: str, python: Path) -> None:
    for example in examples("README.md"):
        if example.language == "python":
            require(_succeeds(python, "-c", example.code), f"from {way}, the README's Python runs")
    require(_succeeds(python, "-c", _tutorial_as_script()), f"from {way}, the tutorial runs")


def _scores_and_weights(workdir: str) -> tuple[Any, list[bytes]]:
    state = ocp.PyTreeCheckpointer().restore(Path(workdir, f"checkpoints/{_STEPS}/state").resolve())
    scores = json.loads(Path(workdir, "results.json").read_text())["eval"]
    return scores, [np.asarray(array).tobytes() for array in tree.leaves(state)]


def _check_resuming(python: Path, name: str) -> None:
    shutil.copy(CHECKOUT / f"examples/own_{name}.py", ".")
    command = [str(python), "-m", "train.main", *_OWN_RUNS[name], *_FLAGS, "--config.data_dir=data"]
    subprocess.check_call([*command, f"--workdir={name}_unbroken"])
    with subprocess.Popen([*command, f"--workdir={name}"], stderr=subprocess.PIPE, text=True) as victim:
        next(line for line in victim.stderr or () if line.startswith(f"step {_KILLED_AT}/"))
        victim.kill()
    log = subprocess.check_output([*command, f"--workdir={name}"], stderr=subprocess.STDOUT, text=True)
    is_same = _scores_and_weights(name) == _scores_and_weights(f"{name}_unbroken")
    require("Resuming at step" in log and is_same, f"the example {name} was killed, and resumed bit for bit")


def _check_own_code(python: Path, python_with_only_jax: Path, data: Path) -> None:
    shutil.copytree(data / "mnist", "data/mnist")
    os.environ["INPUT_PIPELINE_CACHE"] = str(Path("data/cache").resolve())
    for name in _OWN_RUNS:
        _check_resuming(python, name)
    digits = ip.load("mnist", "test", data_dir="data")[:]
    np.save("digits.npy", digits["image"])
    shutil.rmtree("data")
    Path("model").rename("moved")

    subprocess.check_call([python, "-c", _PREDICT])
    ours = np.load("ours.npy")
    accuracy = (ours.argmax(axis=1) == digits["label"]).mean()
    scores, _ = _scores_and_weights("moved")
    is_same = abs(accuracy - scores["test"]["accuracy"]) < 1e-6
    require(is_same, f"moved and with no data, the model gets the {accuracy:.2%} that it scored")

    subprocess.check_call([python, "-m", "train.main", "--workdir=moved", "--mode=export", "--trust_code"])
    subprocess.check_call([python_with_only_jax, "-c", _CALL_EXPORT])
    gap = np.abs(np.load("theirs.npy") - ours).max()
    require(gap < 1e-5, f"with only JAX, its export gives {len(ours)} digits' probabilities within {gap:.1e}")


def check(scratch: Path, data: Path) -> None:
    (programs := scratch / "programs").mkdir()
    (programs / "git").symlink_to(str(shutil.which("git")))
    os.environ.pop("PYTHONPATH", None)
    os.environ |= {"PATH": str(programs), "TFDS_DATA_DIR": str(data)}
    os.environ["INPUT_PIPELINE_CACHE"] = str(scratch / "cache")
    packages: dict[str, list[object]] = {
        "a git URL": [f"git+{CHECKOUT.as_uri()}"],
        "a source archive": [source_archive(scratch)],
        "a wheel": [wheel(scratch), "nbclient", "ipykernel"],
    }
    for way, names in packages.items():
        with tempfile.TemporaryDirectory() as installed, tempfile.TemporaryDirectory() as empty:
            python = environment(Path(installed), *names)
            with contextlib.chdir(empty):
                _check_manual(way, python)
                if way == "a wheel":
                    shutil.copy(_NOTEBOOK, ".")
                    is_run = _succeeds(python.with_name("jupyter-execute"), _NOTEBOOK.name)
                    require(is_run, "the notebook runs")
                    _check_own_code(python, environment(scratch / "bare", "jax", "flatbuffers"), data)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        check(Path(folder), Path(sys.argv[1]).resolve())
