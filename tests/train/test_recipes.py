"""The shipped recipes, and what becomes of a released command or run where one has changed."""

import copy
import json
import pickle

import jax
import numpy as np
import optax
import pytest
from ml_collections import ConfigDict

from tests.forks import forked
from tests.helpers import ROOT, write_files
from tests.training import small_config
from train import Task, shipped_config
from train.errors import RunError
from train.learning.optimizer import create_optimizer, group_in_use
from train.settings import resuming
from train.settings.fields import as_json, flatten
from train.tasks.catalogue import create_task, task_class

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


@pytest.mark.parametrize("name", ["cifar10", "pathfinder"])
def test_a_released_program_may_tie_the_optimizer_to_a_field_that_follows_the_edition(name):
    tied, replaced, added = (shipped_config(name) for _ in range(3))
    tied.optimizer.learning_rate = tied.get_ref("batch_size").to_float() / 64
    replaced.optimizer = ConfigDict({"learning_rate": replaced.get_ref("batch_size").to_float() / 64})
    added.optimizer.rates.other = added.get_ref("batch_size").to_float() / 64
    rates = tied.optimizer.learning_rate, replaced.optimizer.learning_rate, added.optimizer.rates.other
    assert rates == (with_flags(name, {"edition": 1}).batch_size / 64,) * 3


@pytest.mark.parametrize("chosen_by", ["the file", "a flag", "the workdir", None])
def test_a_file_that_works_from_a_default_gets_that_of_the_runs_edition(chosen_by, tmp_path):
    lines = ["config = cifar10.get_config()", "config.num_steps //= 2"]
    lines += ["config.optimizer.warmup = 0.1"] if chosen_by == "the file" else []
    lines += ["config.log_every = -config.num_steps", "return config"]  # so that it is refused, by its value
    body = "\n    ".join(lines)
    (tmp_path / "mine.py").write_text(f"from configs import cifar10\ndef get_config():\n    {body}\n")
    flags = ["--config.batch_size=-3", *(["--config.resnet.depth=34"] if chosen_by == "a flag" else [])]
    if chosen_by == "the workdir":
        released = next(run["saved"] for run in RELEASED if run["name"] == "cifar10")
        write_files(tmp_path / "run", {"config.json": json.dumps(released).encode(), "results.json": b"{}"})
    result = forked("-m", "train.main", f"--config={tmp_path}/mine.py", f"--workdir={tmp_path}/run", *flags)
    assert f"not {-2300 if chosen_by else -875}." in result.stderr and "not -3." in result.stderr


def test_a_released_run_is_not_taken_for_one_of_another_edition_or_other_weights():
    cifar10 = next(run["saved"] for run in RELEASED if run["name"] == "cifar10")
    transfer = {
        k: v for k, v in as_json(shipped_config("transfer")).items() if k not in ("backbone", "probe")
    }
    cases = (
        ("cifar10", cifar10, {"edition": 2}),
        ("transfer", transfer, {"pretrained": "facebook/dinov2-small"}),
    )
    for name, saved, flags in cases:
        config = resuming.as_started(with_flags(name, flags), saved)
        with pytest.raises(RunError, match=f"{next(iter(flags))} was"):
            resuming.check_resumable(saved, config, task_class(config))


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
