"""Shows that a stranger's model and task work with only our wheel: python run.py scripts.check_wheel DATA

In an empty folder, each example trains on the MNIST in DATA, is killed, and must resume bit for bit. With the
data deleted and the workdir moved, the classifier predicts, and its export must agree with only JAX there.
It makes two environments with pip, which takes a few minutes.
"""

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
from scripts.environments import CHECKOUT, environment, wheel

_STEPS, _KILLED_AT = 600, 350
_RUNS = {
    "model": ["--config=configs/mnist.py", "--config.model=own_model.py:Bridged"],
    "task": ["--config=configs/denoise.py", "--config.task=own_task.py:Inpainting"],
}
_FLAGS = [f"--config.num_steps={_STEPS}", "--config.checkpoint_every=100", "--config.log_every=50"]
_PREDICT = """
import numpy as np, train
np.save('ours', train.load('moved', trust_code=True).predict(np.load('digits.npy')))
"""
_CALL = """
import jax, numpy as np
model = jax.export.deserialize(bytearray(open('moved/export/model.jax', 'rb').read()))
np.save('theirs', np.concatenate([model.call(part) for part in np.split(np.load('digits.npy'), [1, 8])]))
"""


def _ending(workdir: str) -> tuple[Any, list[bytes]]:
    state = ocp.PyTreeCheckpointer().restore(Path(workdir, f"checkpoints/{_STEPS}/state").resolve())
    scores = json.loads(Path(workdir, "results.json").read_text())["eval"]
    return scores, [np.asarray(array).tobytes() for array in tree.leaves(state)]


def _check_resuming(python: Path, name: str) -> None:
    command = [str(python), "-m", "train.main", *_RUNS[name], *_FLAGS, "--config.data_dir=data"]
    subprocess.check_call([*command, f"--workdir={name}_alone"])
    with subprocess.Popen([*command, f"--workdir={name}"], stderr=subprocess.PIPE, text=True) as victim:
        next(line for line in victim.stderr or () if line.startswith(f"step {_KILLED_AT}/"))
        victim.kill()
    log = subprocess.check_output([*command, f"--workdir={name}"], stderr=subprocess.STDOUT, text=True)
    is_same = "Resuming at step" in log and _ending(name) == _ending(f"{name}_alone")
    require(is_same, f"the own {name} was killed, and resumed bit for bit")


def check(scratch: Path, data: Path) -> None:
    python = environment(scratch / "ours", wheel(scratch))
    bare = environment(scratch / "bare", "jax", "flatbuffers")
    shutil.copytree(data / "mnist", scratch / "work/data/mnist")
    os.chdir(scratch / "work")
    os.environ.pop("PYTHONPATH", None)
    os.environ["INPUT_PIPELINE_CACHE"] = str(scratch / "work/data/cache")
    for name in _RUNS:
        shutil.copy(CHECKOUT / f"examples/own_{name}.py", ".")
        _check_resuming(python, name)
    digits = ip.load("mnist", "test", data_dir="data")[:]
    np.save("digits.npy", digits["image"])
    shutil.rmtree("data")
    Path("model").rename("moved")
    subprocess.check_call([python, "-c", _PREDICT])
    ours = np.load("ours.npy")
    accuracy, scored = (
        (ours.argmax(axis=1) == digits["label"]).mean(),
        _ending("moved")[0]["test"]["accuracy"],
    )
    require(
        abs(accuracy - scored) < 1e-6, f"moved and with no data, it gets the {accuracy:.2%} that it scored"
    )
    subprocess.check_call([python, "-m", "train.main", "--workdir=moved", "--mode=export", "--trust_code"])
    subprocess.check_call([bare, "-c", _CALL])
    gap = np.abs(np.load("theirs.npy") - ours).max()
    require(gap < 1e-5, f"with only JAX, its export gives {len(ours)} digits' probabilities within {gap:.1e}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        check(Path(folder), Path(sys.argv[1]).resolve())
