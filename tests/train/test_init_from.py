"""Starting from an earlier run or its export, through `init_from` or transfer's `pretrained`."""

import logging
import shutil

import numpy as np
import pytest
from flax import nnx

import train
from tests.helpers import random_images
from tests.training import NET, small_config, small_transfer_config, write_all_data
from train import RunError
from train.learner import Learner
from train.run import open_task
from train.state import by_name
from train.tasks.probes import fit_probe

pytestmark = pytest.mark.usefixtures("light_runs")

WITH_DROPOUT = """
import jax.numpy as jnp
from flax import nnx

class Net(nnx.Module):
    def __init__(self, input_shape, num_classes, *, rngs):
        self.value = nnx.Linear(input_shape[-1], 4, rngs=rngs)
        self.table = jnp.arange(4.0)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.fc = nnx.Linear(4, num_classes, rngs=rngs)

    def __call__(self, x):
        return self.fc(self.dropout(self.value(x).mean(axis=(1, 2)) + self.table))
"""
FLAT = """
import math
import jax.numpy as jnp
from flax import nnx
import input_pipeline as ip
import train

class Flat(nnx.Module):
    def __init__(self, input_shape, num_classes, *, rngs, activation="relu", dtype="float32"):
        self.conv = nnx.Conv(input_shape[-1], 2, (1, 1), param_dtype=jnp.dtype(dtype), rngs=rngs)
        self.activation, self.dropout = activation, nnx.Dropout(0.5)
        self.out = nnx.Linear(2 * math.prod(input_shape[:2]), num_classes, rngs=rngs)

    def __call__(self, x, rngs):
        x = self.dropout(getattr(nnx, self.activation)(self.conv(x)), rngs=rngs)
        return self.out(x.reshape(len(x), -1))

class Own(train.Task):
    def load_data(self, **options):
        source = ip.load(self.config.dataset, "train", class_names=self.config.class_names)
        chains = {"train_transform": ip.normalize(), "eval_transform": ip.normalize()}
        return ip.recipes.Recipe({"train": source}, **chains, **options)

    def create_model(self, rngs):
        return Flat(self.image_shape, self.data.info.num_classes, rngs=rngs)

    def score(self, model, batch, rngs, *, training):
        return {"loss": (model(batch["image"], rngs) ** 2).mean(axis=1)}

class Fixed(Own):
    def create_model(self, rngs):
        return Flat(self.image_shape, 3, rngs=rngs)
"""
HEAD = {"head/kernel", "head/bias"}


def write_classes(file, channels=3):
    """Three classes of 8 x 8 images, whose brightness tells them apart."""
    labels = np.arange(24) % 3
    arrays = {}
    for seed, split in enumerate(("train", "validation", "test")):
        images = random_images(24, (8, 8, channels), seed) // 16 + 100 * labels[:, None, None, None]
        arrays |= {f"x_{split}": images.astype(np.uint8), f"y_{split}": labels}
    np.savez(file, **arrays)
    return str(file)


@pytest.fixture
def config(tmp_path):
    dataset = write_classes(tmp_path / "set.npz")

    def make(name="mnist", **changes):
        return small_config(name, tmp_path, **{"dataset": dataset, "class_names": ("a", "b", "c")} | changes)

    return make


def weights_of(model):
    return {k: np.asarray(v) for k, v in by_name(nnx.state(model, nnx.Not(nnx.RngState))).items()}


def starting_model(config):
    learner = Learner(open_task(config))
    return learner.model(learner.with_starting_weights(learner.initial_state()))


def differing(model, other):
    ours, theirs = weights_of(model), weights_of(other)
    return {name for name in ours if not np.array_equal(ours[name], theirs.get(name))}


def trained(config, folder):
    train.train_and_evaluate(config, folder)
    return train.load(folder, trust_code=True)


def test_a_run_or_its_export_gives_the_weights_of_its_results(config, tmp_path, caplog):
    caplog.set_level(logging.INFO, "train")
    earlier = trained(config(ema_decay=0.5, keep_best="max:loss", eval_every=1, num_steps=4), tmp_path / "a")
    earlier.export(tmp_path / "out/net.jax")
    for place in ("a", "out", "out/net.jax", "out/net.safetensors"):
        assert (
            differing(starting_model(config(init_from=f"{tmp_path}/{place}", seed=1)), earlier.model) == set()
        )
    assert (
        f"Loaded 12 arrays with 299 values from {tmp_path}/a, at its step {earlier.step}. That is all"
        in caplog.text
    )
    for names in (("b", "a", "c"), ("a", "b", "c", "d")):
        for place in ("a", "out"):
            model = starting_model(config(init_from=f"{tmp_path}/{place}", class_names=names))
            assert differing(model, earlier.model) == HEAD
    assert "For other classes, these start afresh: head/bias, head/kernel." in caplog.text


@pytest.mark.parametrize(
    ("name", "changes", "fresh"),
    [
        ("cifar10", {"airbench.widths": (4,), "seed": 0}, HEAD),  # Its whitening must not be fitted again.
        ("diffusion", {}, {"embed_label/embedding"}),
        ("denoise", {}, set()),
        ("mnist", {"model": "net.py:Net"}, {"fc/kernel", "fc/bias"}),
    ],
)
def test_the_head_is_whatever_depends_on_the_classes(name, changes, fresh, config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(WITH_DROPOUT)
    earlier = trained(config(name, **changes), tmp_path / "a")
    other = config(name, **changes | {"seed": 1}, init_from="a", class_names=("x", "y", "z"))
    assert differing(starting_model(other), earlier.model) == fresh


@pytest.fixture
def flat(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flat.py").write_text(FLAT)
    return lambda name="mnist", **changes: config(name, model="flat.py:Flat", **changes)


def test_the_head_of_a_users_task_is_found_or_the_run_is_refused(config, flat):
    earlier = trained(config(task="flat.py:Own"), "a")
    other = {"init_from": "a", "class_names": ("x", "y", "z")}
    assert differing(starting_model(config(task="flat.py:Own", **other)), earlier.model) == {
        "out/kernel",
        "out/bias",
    }
    with pytest.raises(RunError, match="the head of Fixed's model cannot be found"):
        starting_model(config(task="flat.py:Fixed", **other))
    with pytest.raises(ValueError, match=r"config\.model has no effect, because Own\.create_model"):
        trained(flat(task="flat.py:Own"), "b")


def test_a_head_for_other_images_and_arguments_that_are_left_out_are_refused(flat):
    arguments = {"model_args.activation": "tanh", "model_args.dtype": "bfloat16"}
    earlier = trained(flat(**arguments), "a")
    earlier.export("out/model.jax")
    assert differing(starting_model(flat(init_from="out", **arguments)), earlier.model) == set()
    for names in (("a", "b", "c"), ("w", "x", "y", "z")):
        with pytest.raises(RunError, match=r"out/kernel had the shape \(128, 3\) and now has \(32, "):
            starting_model(flat(init_from="a", image_size=4, class_names=names, **arguments))
    for without in (flat(init_from="a"), flat("transfer", pretrained="a")):
        with pytest.raises(RunError, match=r"lacks their --config\.model_args\.activation=tanh"):
            starting_model(without)


def test_transfer_keeps_a_models_dropout_on(flat):
    model = trained(flat(), "a").model
    model.train()
    task = open_task(flat("transfer", pretrained="a"))
    first, second = (task.score(model, task.data.train[0], nnx.Rngs(n), training=True) for n in (0, 1))
    assert not np.array_equal(first["loss"], second["loss"])


def test_a_classifier_takes_the_encoder_of_simclr(config, tmp_path):
    earlier = trained(config("simclr", model="convnet"), tmp_path / "a")
    same_model = {f"convnet.{k}": v for k, v in earlier.config.convnet.items()}
    assert (
        differing(starting_model(config(init_from=f"{tmp_path}/a", **same_model)), earlier.model.encoder)
        == HEAD
    )
    transfer = config("transfer", pretrained=f"{tmp_path}/a", probe=False, **{"resnet.width": 64})
    assert differing(starting_model(transfer), earlier.model.encoder) == HEAD


def test_any_other_mismatch_is_refused(config, tmp_path):
    trained(config(), tmp_path / "a").export(tmp_path / "out/model.jax")
    (tmp_path / "net.py").write_text(NET)
    for changes, message in [
        ({"convnet.widths": (4, 6)}, r"conv/kernel had the shape \(3, 3, 4, 4\) and now has \(3, 3, 4, 6\)"),
        (
            {"convnet.widths": (4, 4, 4), "convnet.strides": (2, 2, 1)},
            "strides was .* layers/2/conv/kernel is not among",
        ),
        ({"convnet.strides": (2, 1)}, r"strides was \[2, 2\] and is now \[2, 1\]"),
        ({"model": f"{tmp_path}/net.py:Net"}, "the saved layers/0/conv/kernel is not in"),
    ]:
        for place in ("a", "out"):
            with pytest.raises(RunError, match=message):
                starting_model(config(init_from=f"{tmp_path}/{place}", **changes))
    (tmp_path / "out/model.safetensors").write_bytes(b"cut")
    shutil.rmtree(tmp_path / "a/checkpoints")
    messages = {"a": "no checkpoint", "out": "missing or damaged", "typo": "neither", "set.npz": "neither"}
    for place, message in messages.items():
        with pytest.raises(RunError, match=message):
            starting_model(config(init_from=f"{tmp_path}/{place}"))


@pytest.mark.parametrize("name", ["mnist", "transfer"])
def test_a_run_that_has_started_does_without_the_earlier_one_and_refuses_another(name, config, tmp_path):
    def second(place, steps):
        start = {"pretrained": place, "resnet.width": 64} if name == "transfer" else {"init_from": place}
        return train.train_and_evaluate(config(name, num_steps=steps, **start), tmp_path / "b")

    trained(config(), tmp_path / "a")
    second(f"{tmp_path}/a", 2)
    trained(config(seed=1), tmp_path / "other")
    with pytest.raises(RunError, match=r"init_from was|pretrained weights was"):
        second(f"{tmp_path}/other", 3)
    shutil.rmtree(tmp_path / "a")
    assert second(f"{tmp_path}/a", 3)["step"] == 3
    assert train.load(tmp_path / "b").predict(random_images(2, (8, 8, 3))).shape == (2, 3)


def test_pretrained_takes_a_runs_model_size_and_pixels_and_a_probe_fits_its_head(config, tmp_path):
    earlier = trained(config("cifar10", **{"airbench.widths": (32,)}), tmp_path / "a")
    earlier.export(tmp_path / "out/model.jax")
    images = random_images(4, (8, 8, 3))
    for place in ("a", "out"):
        task = open_task(same := config("transfer", pretrained=f"{tmp_path}/{place}", probe=False))
        assert task.image_shape == (8, 8, 3) and differing(starting_model(same), earlier.model) == set()
        np.testing.assert_allclose(task.inputs({"image": images / 127.5 - 1}), images / 127.5 - 1, atol=1e-6)
    probe = config("transfer", pretrained=f"{tmp_path}/a", probe=True, num_steps=0, **{"resnet.width": 64})
    # Airbench scales its features on the way to its head. A probe must give the same answers all the same.
    data = np.load(probe.dataset)
    features = earlier.model.features(data["x_train"] / 127.5 - 1)
    expected = fit_probe(features, data["y_train"], np.ones(24, bool), 3, weight_decay=1 / 24)
    answers = trained(probe, tmp_path / "b").predict(data["x_train"])
    np.testing.assert_allclose(answers, nnx.softmax(expected.logits(features)), atol=0.01)
    with pytest.raises(ValueError, match=r"resnet\.width has no effect, because the model is that of"):
        train.train_and_evaluate(config("transfer", pretrained=f"{tmp_path}/a"), tmp_path / "c")


def test_pretrained_takes_a_transfer_run_whose_pixels_a_classifier_would_not_give(config, tmp_path):
    first = small_transfer_config(config().dataset, tmp_path, class_names=("a", "b", "c"))
    earlier = trained(first, tmp_path / "a")
    first.pretrained = f"{tmp_path}/a"
    assert differing(starting_model(first), earlier.model) == set()
    assert open_task(first).architecture.scale == [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]
    with pytest.raises(RunError, match="pixels on another scale"):
        starting_model(config(model="resnet", init_from=f"{tmp_path}/a", **{"resnet.small_stem": False}))


def test_pretrained_runs_an_earlier_runs_code_only_if_it_is_named(config, tmp_path):
    (tmp_path / "net.py").write_text(WITH_DROPOUT)
    earlier = trained(config(model=(model := f"{tmp_path}/net.py:Net")), tmp_path / "a")
    with pytest.raises(RunError, match=f"If you trust it, add --config.model={model}"):
        open_task(config("transfer", pretrained=f"{tmp_path}/a"))
    named = config("transfer", pretrained=f"{tmp_path}/a", model=model)
    assert differing(starting_model(named), earlier.model) == set()
    with pytest.raises(RunError, match=r"ends in an nnx\.Linear named head"):
        starting_model(config("transfer", pretrained=f"{tmp_path}/a", model=model, probe=True))


def test_pretrained_refuses_a_run_that_it_cannot_use(config, tmp_path):
    trained(small_config("mnist", write_all_data(tmp_path / "data")), tmp_path / "gray")
    with pytest.raises(RunError, match=r"1 channel\(s\), but these have 3"):
        open_task(config("transfer", pretrained=f"{tmp_path}/gray"))
    trained(config("denoise"), tmp_path / "denoiser")
    with pytest.raises(RunError, match="give it as that task's init_from"):
        open_task(config("transfer", pretrained=f"{tmp_path}/denoiser"))
