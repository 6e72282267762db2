"""The shipped recipes, and what becomes of a released command or run where one has changed."""

import copy
import json
import pickle

import jax
import numpy as np
import optax
import pytest
from ml_collections import ConfigDict

from tests.helpers import ROOT
from tests.training import small_config
from train import Task, shipped_config
from train.errors import RunError
from train.learning.optimizer import create_optimizer, group_in_use
from train.settings import resuming
from train.settings.fields import as_json, flatten
from train.tasks.catalogue import create_task

# The config.json that release 0.1 wrote for each, with these flags.
RELEASED = json.loads((ROOT / "tests/released/configs_0.1.json").read_text())


def with_flags(name, flags):
    (config := shipped_config(name)).update_from_flattened_dict(flags)
    return config


@pytest.mark.parametrize("name", ["cifar10", "cifar10:full"])
@pytest.mark.parametrize(
    "flags",
    [
        {"model": "resnet"},
        {"convnet.max_pool": True},
        {"resnet.depth": 34},
        {"optimizer.learning_rate": 0.01},
    ],
)
def test_a_released_flag_for_the_model_or_the_optimizer_gives_the_released_run(name, flags):
    released = flatten(next(each["saved"] for each in RELEASED if each["name"] == name)) | flags
    config = with_flags(name, flags)
    for each in (config, copy.deepcopy(config), pickle.loads(pickle.dumps(config))):
        assert flatten(as_json(each)).items() >= released.items() and not each.augment.alternate


def test_the_second_edition_is_the_default_until_a_program_touches_the_firsts_optimizer():
    tuned = {"num_steps": 5, "model": "airbench", "tuned_optimizer.learning_rate": 0.3}
    assert group_in_use(config := with_flags("cifar10", tuned)) == "tuned_optimizer"
    assert (config.batch_size, copy.deepcopy(config).batch_size, config.model) == (256, 256, "airbench")
    halved, replaced, with_rate = (shipped_config("cifar10") for _ in range(3))
    halved.optimizer.learning_rate *= 0.5
    replaced.optimizer = ConfigDict({**replaced.optimizer.to_dict(), "name": "sgd"})
    with_rate.optimizer.rates.head = 0.1
    for each in (halved, replaced, with_rate):
        assert (each.model, each.batch_size, group_in_use(each)) == ("convnet", 64, "optimizer")
    assert halved.optimizer.learning_rate == 2e-3
    assert group_in_use(with_flags("pathfinder", {"ssm.width": 8})) == "tuned_optimizer"
    assert group_in_use(with_flags("pathfinder", {"optimizer.learning_rate": 1e-3})) == "optimizer"


@pytest.mark.parametrize("run", RELEASED, ids=lambda run: f"{run['name']} {run['flags']}")
def test_a_released_run_keeps_its_recipe_under_its_own_command(run):
    def resumed(saved, **changes):
        config = resuming.as_started(with_flags(run["name"], run["flags"] | changes), saved)
        resuming.check_resumable(saved, config, Task)
        return config

    config = resumed(run["saved"])
    assert config.get("ssm", {}).get("frequencies", "inverse") == "inverse"
    assert group_in_use(config) == "optimizer" and as_json(resumed(as_json(config))) == as_json(config)
    with pytest.raises(RunError, match="batch_size was"):
        resumed(run["saved"], batch_size=2048)


def test_another_task_may_mean_anything_by_backbone():
    config = with_flags("mnist", {"task": "mine.py:Mine"})
    config.backbone = "small"
    resuming.check_resumable(saved := as_json(config), config, Task)
    config.backbone = "large"
    with pytest.raises(RunError, match="backbone was 'small'"):
        resuming.check_resumable(saved, resuming.as_started(config, saved), Task)


@pytest.mark.parametrize(("model", "batch_size"), [("ssm", 48), ("mine.py:Net", 48), ("transformer", 256)])
def test_eight_devices_divide_any_models_full_batch(model, batch_size):
    assert with_flags("lra_cifar10:full", {"model": model}).batch_size == batch_size


def test_unit_muon_keeps_each_convolutions_norm_and_falls_in_a_line():
    optimizer, generator = (
        create_optimizer(shipped_config("cifar10").tuned_optimizer, 4),
        np.random.RandomState(0),
    )
    params, gradients = ({"kernel": generator.randn(3, 3, 2, 4), "bias": np.ones(1)} for _ in range(2))
    state, norm, steps, update = (
        optimizer.init(params),
        np.linalg.norm(params["kernel"]),
        [],
        jax.jit(optimizer.update),
    )
    for _ in range(4):
        updates, state = update(gradients, state, params)
        params = optax.apply_updates(params, updates)
        assert np.linalg.norm(params["kernel"]) == pytest.approx(norm, rel=1e-5) and updates["kernel"].any()
        steps.append(float(updates["bias"][0]))
    assert np.array(steps) / steps[0] == pytest.approx([1, 0.75, 0.5, 0.25], abs=1e-3)


def test_a_curriculum_trains_on_each_level_in_turn_and_scores_the_last_alone():
    def data(**changes):
        changes = {"num_steps": 4, "curriculum.easy": 0.25, "curriculum.intermediate": 0.5} | changes
        return create_task(small_config("pathfinder", "", **changes)).data

    staged, plain = data(), data(**{"curriculum.easy": 0.0, "curriculum.intermediate": 0.0})
    assert [set(staged.train[step]["part"].tolist()) for step in range(4)] == [{0}, {1}, {1}, {2}]
    assert staged.eval("test").source.digest == plain.eval("test").source.digest
    assert (
        staged.train.source.select("[64:]")[:]["image"].tobytes() == plain.train.source[:]["image"].tobytes()
    )
    data(num_steps=8).train.iterate().set_state(staged.train.iterate().get_state())
    assert not with_flags("pathfinder", {"dataset": "pathfinder32"}).curriculum.easy
    for changes, message in (
        ({"curriculum.easy": 0.5}, "leaves no step"),
        ({"order": "balanced"}, "of its own"),
    ):
        with pytest.raises(ValueError, match=message):
            data(**changes)
