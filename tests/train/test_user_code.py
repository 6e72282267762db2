"""The user's own models, tasks and configs: finding them beside files with our names, and their errors."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import train
from tests.forks import forked
from tests.helpers import ROOT, write_files, write_idx
from tests.training import small_command, small_config

NET = b"""
from flax import nnx

class Net(nnx.Module):
    def __init__(self, input_shape, num_classes, *, rngs, bias):
        self.mine = nnx.Linear(28 * 28, num_classes, use_bias=bias, rngs=rngs)

    def __call__(self, images, rngs=None):
        return self.mine(images.reshape(len(images), -1))
"""
CONFIG = b"""
from configs.sizes import STEPS
from train.configs import mnist
from train.models import ConvNet

def get_config():
    config = mnist.get_config()
    config.update(num_steps=STEPS, batch_size=8, model="models.resnet:Net", model_args=dict(bias=False))
    return config
"""
TASK = b"""
import train
import input_pipeline as ip
from flax import nnx

class Brightness(train.Task):
    def load_data(self, **options):
        return ip.recipes.classification("mnist", **options)

    def create_model(self, rngs):
        return nnx.Linear(1, 1, rngs=rngs)

    def score(self, model, batch, rngs, *, training):
        return {"loss": (model(batch["image"]) ** 2).mean(axis=(1, 2, 3))}

class Unfinished(train.Task):
    load_data = Brightness.load_data
"""
REFUSING = b"raise SystemExit('the user\\'s file was imported')"


@pytest.fixture
def folder(tmp_path):
    write_idx(tmp_path / "default")
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


def steps_done(result, folder):
    assert result.returncode == 0, result.stderr
    return json.loads((folder / "run/results.json").read_text())["step"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "files",
    [
        "models/__init__.py configs/__init__.py",
        "models.py configs.py",
        "models/convnet.py configs/_common.py",
    ],
)
def test_our_config_and_model_train_whatever_has_their_names(folder, files):
    write_files(folder, dict.fromkeys(files.split(), REFUSING))
    assert (
        steps_done(forked(*small_command("mnist", folder.parent / "default", "run"), cwd=folder), folder) == 2
    )


@pytest.mark.slow
@pytest.mark.parametrize("packages", [["models", "configs"], []], ids=["packages", "plain folders"])
def test_the_plain_names_are_the_users(folder, packages):
    files = {"models/resnet.py": NET, "configs/sizes.py": b"STEPS = 3", "configs/mine.py": CONFIG}
    write_files(folder, files | {f"{name}/__init__.py": b"" for name in packages})
    command = [sys.executable, "-m", "train.main", "--config=configs/mine.py", "--workdir=run"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert steps_done(result, folder) == 3 and "mine/kernel" in (folder / "run/parameters.txt").read_text()


HIDING = dict.fromkeys(["train.py", "input_pipeline.py", "models/__init__.py", "configs.py"], REFUSING)


@pytest.mark.slow
def test_the_console_command_trains_a_users_task_beside_their_train_py(folder):
    write_files(folder, HIDING | {"mine.py": TASK})
    flags = small_command("mnist", folder.parent / "default", "run", task="mine:Brightness")[2:]
    command = [Path(sys.executable).with_name("input-pipeline-train"), *flags]
    assert (
        steps_done(subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300), folder)
        == 2
    )


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("task=classify", "Did you mean 'classification'"),
        ("task=mine.py:Brightnes", "Did you mean 'Brightness'"),
        ("task=mine.py:Unfinished", "lacks create_model, score"),
        ("task=net.py:Net", "subclass of train.Task"),
        ("task=yours.py:Task", "There is no file"),
        ("model=nets.small:Net", "no module nets.small"),
        ("model=train.models:Conv", "Unknown model in train.models"),
        ("model=net.py:Net --config.model_args.biass=1", "Did you mean 'bias'? Choose from: bias."),
        ("model=net.py:Dense", "is a Linen module. Wrap it"),
        ("model=ssm", "Choose from: airbench, convnet, resnet, vit. Or name your own"),
    ],
)
def test_a_wrong_name_gets_one_line(folder, flag, message):
    write_files(folder, {"mine.py": TASK, "net.py": NET + b"from flax.linen import Dense"})
    result = forked("-m", "train.main", "--config=configs/mnist.py", *f"--config.{flag}".split(), cwd=folder)
    assert (
        result.returncode == 1
        and message in result.stderr.splitlines()[-1]
        and "Traceback" not in result.stderr
    )


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("--config.model=mine.py:Net --config.model_args.bias=0", NET.replace(b"-1", b"5, 5")),
        ("--config.model=mine.py:Net", b"import json\njson.loads('')"),
        ("--config.task=mine:Brightness", TASK.replace(b'"mnist"', b'"mnist", image_size=int("x")')),
        ("--config=mine.py", b"def get_config():\n    return int('x')"),
    ],
    ids=["in a model's call", "on import", "in a module's task", "in a config"],
)
def test_an_error_in_a_users_file_keeps_its_traceback(folder, flags, text):
    write_files(folder, {"mine.py": text})
    result = forked("-m", "train.main", "--config=configs/mnist.py", *flags.split(), cwd=folder)
    assert result.returncode == 1 and "Traceback" in result.stderr and 'mine.py", line' in result.stderr


@pytest.mark.slow
def test_a_users_model_chooses_its_form_of_the_long_range_arenas_input(folder):
    for form, shape, dtype in (("", (784, 1), "float32"), ("tokens", (784,), "int32")):
        check = f"assert (images.shape[1:], images.dtype) == ({shape}, '{dtype}')\n        return self"
        text = NET.decode().replace("return self", check) + (f"\nNet.input_form = {form!r}" if form else "")
        (folder / "mine.py").write_text(text)  # the second run must see the edit
        config = small_config("lra_mnist", folder.parent / "default", model=f"{folder}/mine.py:Net")
        config.model_args.bias = True
        assert train.train_and_evaluate(config, folder / f"run{form}")["eval"]["test"]["count"] == 21


@pytest.mark.slow
def test_a_mistyped_flag_is_refused_before_the_slow_imports():
    command = [sys.executable, "-X", "importtime", "-m", "train.main", "--config=configs/mnist.py"]
    result = subprocess.run([*command, "--config.bach_size=8"], cwd=ROOT, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "Did you mean 'batch_size'?" in result.stderr and "jax" in imported
    assert not imported & {"clu", "flax", "matplotlib", "numba", "optax", "orbax", "tensorboardX", "tqdm"}
