"""A workdir runs the user's code only when asked, and only as it was trained."""

import json
import shutil
import sys

import numpy as np
import pytest

import input_pipeline as ip
import train
from tests.forks import forked
from tests.helpers import random_images, write_files, write_idx
from tests.photos import write_classes
from tests.training import NET, linear_config, small_config, write_arrays
from train.predict import _column_names
from train.restore import open_run
from train.trained_run import Run
from train.user_code import OWN_CONFIG

pytestmark = pytest.mark.usefixtures("light_runs")

IMAGES = random_images(3, (8, 8, 3))
TASK = """
import jax.numpy as jnp
from flax import nnx

import input_pipeline as ip
import train


def halve(example, key):
    return {**example, "image": example["image"] / 2}


class Brightness(train.Task):
    def __init__(self, config):
        super().__init__(config)
        self.name = self.data.info.name

    def load_data(self, **options):
        source = ip.load("mnist", "train", data_dir=options["data_dir"])
        steps = ip.chain(ip.center_crop(20), ip.map_examples(halve))
        return ip.recipes.Recipe({"train": source}, train_transform=steps, eval_transform=steps, **options)

    def create_spec(self):
        return {"offset": self.data.train.source[:]["image"].mean()}

    def create_model(self, rngs):
        return nnx.Linear(1, 1, rngs=rngs)

    def score(self, model, batch, rngs, *, training):
        return {"loss": model(batch["image"][:, 0, 0])[:, 0] ** 2}

    def predict(self, model, batch):
        return batch["image"].sum(axis=(1, 2)) + self.spec["offset"]
"""
WITH_AN_ATTRIBUTE = TASK.replace('self.spec["offset"]', "self.offset").replace(
    "        steps =", '        self.offset = source[:]["image"].mean()\n        steps ='
)


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("signs", "nets")]:
        del sys.modules[name]


def train_model(tmp_path, **changes):
    config = linear_config(write_arrays(tmp_path / "a.npz", np.arange(16) % 2, test=1), tmp_path, **changes)
    train.train_and_evaluate(config, tmp_path / "run")
    return config, train.load(tmp_path / "run", trust_code=True).predict(IMAGES)


def test_a_model_is_loaded_as_it_was_trained_and_only_with_trust(tmp_path):
    (config, expected), run = train_model(tmp_path), tmp_path / "run"
    assert (run / "code/model/net.py").read_text() == NET
    with pytest.raises(train.RunError, match=r"net\.py:Net, so opening it would run.*trust_code=True"):
        train.load(run)
    edited = NET.replace("return self", "return -self") + f"open({str(tmp_path / 'ran')!r}, 'w')"
    (tmp_path / "net.py").write_text(edited)
    np.testing.assert_array_equal(train.load(run, trust_code=True).predict(IMAGES), expected)
    with pytest.raises(train.RunError, match=r"net\.py has changed since this run was trained"):
        train.train_and_evaluate(config, run)
    assert train.train_and_evaluate(config, run, trust_code=True)["step"] == 2
    (run / "code/model/net.py").write_text(edited)
    with pytest.raises(train.RunError, match="no unchanged copy"):
        train.load(run, trust_code=True)
    assert not (tmp_path / "ran").exists()
    write_files(tmp_path, {"moved/net.py": NET.encode()})
    config.update(model=f"{tmp_path}/moved/net.py:Net", num_steps=3)
    assert train.train_and_evaluate(config, run)["step"] == 3 and not (tmp_path / "ran").exists()
    (run / "task.json").write_text("{")
    with pytest.raises(train.RunError, match="code cannot be checked"):
        train.load(run, trust_code=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "imports"),
    [
        ("{}/nets/signed.py:Net", "import signs"),
        ("{}/nets/signed.py:Net", "from nets import signs"),
        ("nets.signed:Net", "from . import signs"),
    ],
)
def test_the_users_files_that_a_model_imports_are_kept_too(model, imports, tmp_path, monkeypatch):
    write_files(tmp_path, {"signs.py": b"SIGN = 0  # a namesake that is first on the path"})
    monkeypatch.syspath_prepend(tmp_path)
    text = imports + NET.replace("return self", "return signs.SIGN * self")
    write_files(tmp_path / "nets", {"__init__.py": b"", "signed.py": text.encode(), "signs.py": b"SIGN = 1"})
    config, expected = train_model(tmp_path, model=model.format(tmp_path))
    assert np.ptp(expected) > 0
    (tmp_path / "nets/signs.py").write_text("SIGN = -1")
    np.testing.assert_array_equal(train.load(tmp_path / "run", trust_code=True).predict(IMAGES), expected)
    with pytest.raises(train.RunError, match=r"signs\.py has changed"):
        train.train_and_evaluate(config, tmp_path / "run")
    config.optimizer.learning_rate = 1e-9
    train.train_and_evaluate(
        config, tmp_path / "second"
    )  # It has the edit, though Python has the old module.
    inputs, model = np.ones((1, 8, 8, 3)), train.load(tmp_path / "second", trust_code=True).model
    np.testing.assert_array_equal(model(inputs), -model.head(inputs.reshape(1, -1)))


@pytest.mark.parametrize("field", ["model", "task"])
def test_an_installed_function_that_a_workdir_names_is_not_called(field, tmp_path):
    config = small_config("mnist", tmp_path, **{field: "os:mkdir"}).to_dict()
    write_files(tmp_path / "run", {"config.json": json.dumps(config).encode(), "checkpoints/1/a": b""})
    with pytest.raises(train.RunError, match="os:mkdir, so opening it would run"):
        train.load(tmp_path / "run")


@pytest.mark.slow
def test_the_command_needs_trust_unless_it_names_the_file(tmp_path):
    train_model(tmp_path)
    command = "-m", "train.main", f"--workdir={tmp_path}/run"
    for mode in ("train", "export"):
        refused = forked(*command, f"--mode={mode}")
        assert (
            refused.returncode == 1 and "--trust_code" in refused.stderr and refused.stderr.count("\n") == 1
        )
    assert forked(*command, f"--config.model={tmp_path}/net.py:Net").returncode == 0
    (tmp_path / "net.py").unlink()
    assert forked(*command, "--trust_code", "--config.num_steps=3").returncode == 0


@pytest.mark.slow
def test_a_model_may_load_an_earlier_run_as_it_is_made(tmp_path):
    config, expected = train_model(tmp_path)
    loading = f"train.load({str(tmp_path / 'run')!r}, trust_code=True).model"
    (tmp_path / "again.py").write_text(
        f"import train\ndef make(shape, count, *, rngs):\n    return {loading}"
    )
    config.update(model=f"{tmp_path}/again.py:make", optimizer={"learning_rate": 1e-9})
    train.train_and_evaluate(config, tmp_path / "second")
    np.testing.assert_allclose(
        train.load(tmp_path / "second", trust_code=True).predict(IMAGES), expected, atol=1e-5
    )


def train_task(tmp_path, text):
    """Returns the config, some digits and their predictions."""
    write_idx(tmp_path / "data/mnist")
    (tmp_path / "mine.py").write_text(text)
    config = small_config("denoise", tmp_path / "data", task=f"{tmp_path}/mine.py:Brightness")
    train.train_and_evaluate(config, tmp_path / "run")
    images, offset = (
        random_images(3, (28, 28, 1)),
        ip.load("mnist", data_dir=tmp_path / "data")[:]["image"].mean(),
    )
    return config, images, images[:, 4:24, 4:24].sum(axis=(1, 2)) / 2 + offset


def remove_data(tmp_path):
    for name in ("data", "cache"):
        shutil.rmtree(tmp_path / name)


def test_a_task_predicts_from_its_spec_with_its_data_and_file_gone(tmp_path):
    config, images, expected = train_task(tmp_path, TASK)
    remove_data(tmp_path)
    named = Run(open_run(tmp_path / "run", config, OWN_CONFIG, with_data=False))
    np.testing.assert_allclose(named.predict(images), expected, rtol=1e-6)

    assert named.class_names and _column_names(named._task) is None  # Its values are no classes.

    record = json.loads((file := tmp_path / "run/task.json").read_text())
    for path in ("os:getcwd", f"{tmp_path}/mine.py:halve_or_not"):
        file.write_text(json.dumps(record).replace(f"{tmp_path}/mine.py:halve", path))
        with pytest.raises((train.RunError, ValueError), match=r"trust_code|Unknown transform"):
            Run(open_run(tmp_path / "run", config, OWN_CONFIG, with_data=False)).predict(images)
    file.write_text(json.dumps(record))

    (tmp_path / "mine.py").unlink()
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    np.testing.assert_allclose(train.load(moved, trust_code=True).predict(images), expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (WITH_AN_ATTRIBUTE, "load_data sets"),
        (TASK.replace("(halve)", "(lambda x, k: halve(x, k))"), "<lambda>"),
    ],
    ids=["an attribute", "a lambda"],
)
def test_what_a_workdir_cannot_keep_is_made_again_from_the_data(text, cause, tmp_path, caplog):
    _, images, expected = train_task(tmp_path, text)
    assert "will need the training data" in caplog.text
    np.testing.assert_allclose(
        train.load(tmp_path / "run", trust_code=True).predict(images), expected, rtol=1e-6
    )
    remove_data(tmp_path)
    with pytest.raises(train.RunError, match=f"needs its training data.*{cause}"):
        train.load(tmp_path / "run", trust_code=True).predict(images)


def test_a_task_json_of_version_1_gives_a_task_its_attributes(tmp_path):
    _, images, expected = train_task(tmp_path, WITH_AN_ATTRIBUTE)
    record = json.loads((file := tmp_path / "run/task.json").read_text())
    old = {name: record[name] for name in ("info", "eval_splits", "eval_transform", "raw")}
    old["attributes"] = {"offset": {"array": record["spec"]["offset"], "dtype": "float64"}}
    noted = {"path": f"{tmp_path}/mine.py", "checksum": record["code"]["task"]["checksums"]["mine.py"]}
    old["files"] = {f"{tmp_path}/mine.py:{name}": noted for name in ("Brightness", "halve")}
    file.write_text(json.dumps({"version": 1, **old}))
    remove_data(tmp_path)
    shutil.rmtree(tmp_path / "run/code")
    (tmp_path / "mine.py").rename(tmp_path / "run/mine.py")  # as that release had users hand a run on
    np.testing.assert_allclose(
        train.load(tmp_path / "run", trust_code=True).predict(images), expected, rtol=1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize("data", ['"mnist"', "options['data_dir'] + '/photos'"])
def test_a_numpy_function_in_evaluation_predicts_but_does_not_export(tmp_path, data):
    write_classes(tmp_path / "data/photos")
    text = TASK.replace('"mnist"', data).replace('self.data.train.source[:]["image"].mean()', "1")
    text = text.replace(
        "ip.center_crop(20), ip.map_examples(halve)", "ip.map_numpy(halve), ip.center_crop(20)"
    )
    train_task(tmp_path, text.replace("/ 2", "// 2").replace("[:, 0, 0]", "[:, 0, 0, :1] / 1"))
    run = train.load(tmp_path / "run", trust_code=True)
    image = np.full((20, 20, 1 if "mnist" in data else 3), 100, np.uint8)
    assert (run.predict(image) == 20 * 20 * 50 + 1).all()
    if "mnist" in data:
        with pytest.raises(ValueError, match="cannot hold Python"):
            run.export(tmp_path / "model.jax")
