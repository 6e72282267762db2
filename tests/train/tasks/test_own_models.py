"""Every built-in task takes a user's model, and can be subclassed."""

import json

import numpy as np
import pytest

import train
from tests.helpers import ROOT
from tests.photos import write_classes
from tests.training import logged, small_config, small_transfer_config, write_all_data
from train import RunError, evaluate
from train.config_fields import TASKS
from train.tasks.catalogue import TASK_CLASSES
from train.user_code import Trust

pytestmark = pytest.mark.usefixtures("light_runs")

EXAMPLE = f"{ROOT}/examples/own_diffusion.py"
MODELS = """
import math
import train
from flax import nnx

class Pixels(nnx.Module):
    def __init__(self, input_shape, num_classes, *, rngs, extra=0):
        self.dropout = nnx.Dropout(0.1)
        self.head = nnx.Linear(input_shape[-1], (num_classes or input_shape[-1]) + extra, rngs=rngs)

    def __call__(self, images, *, rngs, train):
        return self.head(self.dropout(images, rngs=rngs, deterministic=not train))

class Dense(nnx.Module):
    def __init__(self, input_shape, *, rngs, extra=0):
        self.shape = (*input_shape[:2], input_shape[2] + extra)
        self.down = nnx.Linear(math.prod(input_shape), 6, rngs=rngs)
        self.up = nnx.Linear(3, math.prod(self.shape), rngs=rngs)

    def encode(self, images):
        both = self.down(images.reshape(len(images), -1))
        return both[:, :3], both[:, 3:]

    def decode(self, z):
        return self.up(z).reshape(-1, *self.shape)

class Narrow(train.models.ResNet):
    def __init__(self, input_shape, num_classes, *, rngs):
        super().__init__(input_shape, num_classes, width=2, rngs=rngs)
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(MODELS)
    data = write_all_data(tmp_path / "data")
    return lambda name, **changes: small_config(name, data, **changes)


@pytest.mark.parametrize(
    ("name", "model"), [("denoise", "Pixels"), ("segmentation", "Pixels"), ("color_mnist", "Dense")]
)
def test_a_task_trains_a_users_model_and_checks_its_output(name, model, config):
    results = train.train_and_evaluate(config(name, model=f"mine.py:{model}"), "run")
    assert np.isfinite(results["eval"]["test"]["loss"])
    assert type(train.load("run", trust_code=True).model).__name__ == model
    with pytest.raises(RunError, match="the model must give one array of shape"):
        train.train_and_evaluate(config(name, model=f"mine.py:{model}", **{"model_args.extra": 1}), "wrong")


def test_transfer_loads_published_weights_into_a_subclass_of_our_resnet_only(config, tmp_path):
    photos = write_classes(tmp_path / "photos")
    ours = train.train_and_evaluate(small_transfer_config(photos, tmp_path), "ours")
    theirs = train.train_and_evaluate(
        small_transfer_config(photos, tmp_path, model="mine.py:Narrow"), "theirs"
    )
    assert theirs["eval"] == ours["eval"]
    with pytest.raises(RunError, match=r"Published weights fit only a train\.models\.ResNet"):
        train.train_and_evaluate(small_transfer_config(photos, tmp_path, model="mine.py:Pixels"), "other")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("diffusion", {"model": "vit"}, "Unknown model 'vit'. Choose from: unet"),
        ("transfer", {"model": "convnet"}, "Choose from: pretrained"),
        ("denoise", {"model": "mine.py:Pixels", "unet.blocks": 5}, r"unet\.blocks has no effect"),
        ("color_mnist", {"model": "mine.py:Pixels"}, r"cannot be called with \(input_shape, rngs=\.\.\.\)"),
        ("segmentation", {"model_args.width": 3}, r"model_args\.width has no effect"),
    ],
)
def test_a_model_that_does_not_suit_the_task_is_refused(name, changes, message, config):
    with pytest.raises(ValueError, match=message):
        train.train_and_evaluate(config(name, **changes), "run")


def test_every_built_in_task_is_public():
    assert TASK_CLASSES.keys() == set(TASKS)
    assert all(getattr(train.tasks, cls.__name__) is cls for cls in TASK_CLASSES.values())


def test_a_dit_needs_no_task_and_a_subclass_has_the_fields_and_checks_of_its_base(config, tmp_path):
    dit = {"model": f"{EXAMPLE}:DiT", "model_args.width": 8, "model_args.depth": 1, "log_every": 1}
    train.train_and_evaluate(config("diffusion", **dit), "plain")
    assert train.load("plain", trust_code=True).sample(3)["image"].shape == (3, 28, 28, 1)

    subclass = dit | {"task": f"{EXAMPLE}:MinSNR"}
    train.train_and_evaluate(config("diffusion", **subclass, mine=1), "weighted")
    plain, weighted = (logged(tmp_path / name)[0] for name in ("plain", "weighted"))
    assert weighted["train/mse"] == plain["train/mse"] and weighted["train/loss"] < plain["train/loss"]
    assert json.loads((tmp_path / "weighted/config.json").read_text())["base_task"] == "diffusion"
    other_sampler = config("diffusion", **subclass, mine=1, **{"sampler.eta": 0.0})
    assert evaluate.sample("weighted", other_sampler, Trust(workdir=True), count=2).exists()
    for changes, message in [({"timesteps": 0}, "must be an integer"), ({"unet.blocks": 3}, "has no effect")]:
        with pytest.raises(ValueError, match=message):
            train.train_and_evaluate(config("diffusion", **subclass, **changes), "wrong")
