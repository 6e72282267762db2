"""Optimizers by import path, and Adam's betas."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import train
from tests.helpers import write_idx
from tests.training import linear_config, logged, saved_bytes, small_config
from train import RunError
from train.optimizer import create_optimizer, create_schedule

OWN = """
import optax

def make(schedule, decay=0.5):
    return optax.sgd(schedule, momentum=decay)

def no_optimizer(schedule):
    return schedule

def needs_more(schedule, decay):
    pass
"""


@pytest.fixture
def run(tmp_path, light_runs, monkeypatch):
    write_idx(tmp_path / "mnist")
    (tmp_path / "own.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)

    def train_in(folder, name, *, steps=4, **changes):
        changes = {f"optimizer.{k}": v for k, v in {"name": name, **changes}.items()}
        config = linear_config("mnist", tmp_path, num_steps=steps, log_every=1, checkpoint_every=2, **changes)
        return train.train_and_evaluate(config, folder)

    return train_in


def three_steps(optimizer):
    params = {"head": jnp.arange(3.0), "body": jnp.ones(2)}
    state = optimizer.init(params)
    for step in range(3):
        updates, state = optimizer.update(jax.tree.map(lambda x, s=step: x + s**2, params), state, params)
        params = optax.apply_updates(params, updates)
    return params


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"beta1": 0.5, "beta2": 0.7}, lambda rate: optax.adam(rate, 0.5, 0.7)),
        ({"momentum": 0.5}, lambda rate: optax.adam(rate, 0.5)),
        ({"name": "muon", "beta2": 0.7}, lambda rate: optax.adam(lambda step: rate(step) / 10, b2=0.7)),
        ({"name": "optax:lion", "args": {"b1": 0.5}}, lambda rate: optax.lion(rate, b1=0.5)),
        (
            {"name": "optax:sgd", "clip_norm": 1.0, "rates": {"head": 0.0}},
            lambda rate: optax.chain(
                optax.clip_by_global_norm(1), optax.sgd(rate), optax.freeze({"head": True, "body": False})
            ),
        ),
    ],
)
def test_the_updates_are_optaxs_own(changes, expected):
    config = train.shipped_config("mnist").optimizer
    config.update(changes, learning_rate=0.5, weight_decay=0.0)
    ours, theirs = three_steps(create_optimizer(config, 5)), three_steps(expected(create_schedule(config, 5)))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), ours, theirs)


@pytest.mark.parametrize(
    "name", ["own.py:make", "optax:lbfgs", "optax.contrib:galore", "optax.contrib:sophia"]
)
def test_an_imported_optimizer_trains_and_resumes_exactly(name, run, tmp_path):
    results, arrays = run("run", name), saved_bytes(tmp_path / "run", 4)
    assert arrays != saved_bytes(tmp_path / "run", 2) and logged(tmp_path / "run")[0]["learning_rate"] > 0
    shutil.rmtree("run/checkpoints/4")
    assert run("run", name)["eval"] == results["eval"] and saved_bytes(tmp_path / "run", 4) == arrays


def test_a_users_optimizer_is_code_of_the_run_and_optaxs_is_not(run, tmp_path):
    for folder, name in (("own", "own.py:make"), ("lion", "optax:lion")):
        train.train_and_evaluate(small_config("mnist", tmp_path, **{"optimizer.name": name}), folder)
    assert train.load("lion").step == 2
    with pytest.raises(RunError, match=r"optimizer\.name is own\.py:make, so opening it would run that code"):
        train.load("own")
    (tmp_path / "own.py").write_text(OWN.replace("0.5", "0.6"))
    with pytest.raises(RunError, match=r"own\.py has changed"):
        train.train_and_evaluate(small_config("mnist", tmp_path, **{"optimizer.name": "own.py:make"}), "own")
    assert train.load("own", trust_code=True).step == 2


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("optax:loin", {}, "Did you mean 'lion'"),
        ("optax:clip", {}, "Unknown optimizer that takes a schedule first"),
        ("optax:sm3", {}, "Unknown optimizer that takes a schedule first"),
        ("lion", {}, "or an import path such as 'optax:lion'"),
        ("optax:lion", {"args.learning_rate": 0.5}, r"Set config\.optimizer\.learning_rate"),
        ("optax.contrib:muon", {"matrices": ("head",)}, "matrices has no effect"),
        (
            "optax:lion",
            {"args.beta": 0.5},
            r"Unknown argument of optax:lion in config\.optimizer\.args: 'beta'",
        ),
        (
            "optax:lion",
            {"weight_decay": 0.5},
            r"weight_decay has no effect, because .* config\.optimizer\.args",
        ),
        ("own.py:no_optimizer", {}, r"must return an optax\.GradientTransformation"),
        (
            "own.py:needs_more",
            {},
            r"'decay'. Change its parameters, or add what it needs to config\.optimizer",
        ),
        ("adamw", {"args.b1": 0.5}, r"args\.b1 has no effect"),
        ("adamw", {"beta1": 0.5, "momentum": 0.6}, "momentum has no effect"),
        ("sgd", {"beta2": 0.5}, "beta2 has no effect"),
    ],
)
def test_a_mistake_names_its_fix(name, changes, message, run):
    with pytest.raises(ValueError, match=message):
        run("run", name, **changes)
