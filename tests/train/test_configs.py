"""The shipped configs: their settings, their flags, and the configs that earlier releases saved."""

import copy
import json
from importlib.util import find_spec

import jax
import numpy as np
import optax
import pytest
from absl import flags
from ml_collections import config_flags

from tests.helpers import ROOT, write_files
from tests.training import VARIANTS, small_config, write_vit, write_weights
from train import config as checks
from train import migrations, shipped_config, workdir
from train.config_fields import FIELDS, fields_of, flatten, group_of
from train.errors import RunError
from train.optimizer import create_optimizer
from train.run import open_task
from train.tasks.model_choice import MODELS
from train.tasks.transfer import Transfer


def released(version):
    """The config.json that a release wrote for each of some configs, with some flags."""
    return json.loads((ROOT / f"tests/released/configs_{version}.json").read_text())


def upgraded(saved, folder):
    write_files(folder, {"config.json": json.dumps(saved).encode()})
    return workdir.read_config(folder)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_config_has_its_tasks_fields_and_they_are_in_range(name):
    config = shipped_config(name)
    config.dataset = config.dataset or "a/folder"
    checks.check_fields(config)
    assert config.based_on == name and all(
        config.get(field, ...) is not ... for field in fields_of(config.task)
    )


def another_value(name, value):
    """As the text of a flag. It need not be in the field's range."""
    if isinstance(value, bool):
        return str(not value)
    kind = FIELDS[group_of(name, FIELDS)].range.type
    return {bool: "True", int: "7777", float: "0.777", tuple: "(7,)", object: "7"}.get(
        kind, "vit-transformer"
    )


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=() if x in ("cifar10", "pathfinder", "transfer") else pytest.mark.slow)
        for x in VARIANTS
    ],
)
def test_a_flag_changes_its_own_field_and_no_other(name):
    shipped = shipped_config(name)
    before = flatten(shipped.to_dict())
    changes = [(field, another_value(field, value)) for field, value in before.items()]
    changes += [("model", model) for model in MODELS if before.get("model", model) != model]
    for field, text in changes:
        argv, values = ["main", f"--config.{field}={text}"], flags.FlagValues()
        config_flags.DEFINE_config_dict("config", shipped_config(name), flag_values=values, sys_argv=argv)
        values(argv)
        after = flatten(values.config.to_dict())
        assert [each for each in {*before, *after} if before.get(each) != after.get(each)] == [field]


def todays_name(run):
    """The variant that has the recipe which release 0.2 gave for these flags."""
    name, flags = run["name"], run["flags"]
    stem, _, variant = name.partition(":")
    if flags.get("model") == "transformer":
        return f"{name}_transformer" if variant else f"{name}:transformer"
    if flags.get("edition") == 1:
        return f"{stem}:{'resnet' if variant else 'convnet' if stem.startswith('cifar') else 'adamw'}"
    return f"{name}:release" if "dataset" in flags else name


@pytest.mark.parametrize("run", released("0.2"), ids=lambda run: f"{run['name']} {run['flags']}")
def test_a_config_has_the_settings_of_release_0_2(run, tmp_path):
    config, saved = shipped_config(todays_name(run)), upgraded(run["saved"], tmp_path)
    if config.task == "transfer":
        weights = tmp_path / "model.safetensors"
        write_vit(tmp_path) if "pretrained" in run["flags"] else write_weights(weights)
        config.update(run["flags"], pretrained=str(weights))
        derived = Transfer.derive_fields(config, None)
        config.update_from_flattened_dict({k: v for k, v in derived.items() if config[k] is None})
        config.pretrained = run["flags"].get("pretrained", shipped_config(run["name"]).pretrained)
    ignored = {"based_on", "antialias", *(["airbench"] if config.get("model") == "resnet" else [])}
    ignored.add("published_crop_size")  # It acts through pipeline.crop_size, which is compared.
    now, before = checks.values_of(config), flatten(saved)
    assert now.keys() == before.keys() and before["antialias"] is False
    assert {name for name in now if now[name] != before[name] and not group_of(name, ignored)} == set()


@pytest.mark.parametrize("run", released("0.1"), ids=lambda run: f"{run['name']} {run['flags']}")
def test_a_config_of_release_0_1_keeps_its_values_and_resumes_as_nothing_else(run, tmp_path):
    saved, config = upgraded(run["saved"], tmp_path), workdir.saved_config(str(tmp_path))
    assert flatten(saved).items() >= flatten(run["saved"]).items() and config.loss == "softmax"
    checks.check_fields(config)
    checks.check_resumable(config, saved)
    config.ema_decay = 0.9  # That release had no such field here.
    with pytest.raises(RunError, match=r"ema_decay was 0\.0 and is now 0\.9"):
        checks.check_resumable(config, saved)


@pytest.mark.parametrize(
    ("changes", "last_step", "flip"),
    [
        ({}, None, False),
        ({"image_size": 32}, None, True),
        ({"dataset": "pets"}, "center_crop", True),
        ({"dataset": "pets"}, "normalize", False),
        ({"dataset": "pets"}, None, None),
    ],
)
def test_an_old_run_on_photos_goes_on_flipping_them(changes, last_step, flip):
    saved = copy.deepcopy(next(run["saved"] for run in released("0.2") if run["name"] == "mnist")) | changes
    migrations.upgrade_config(saved, last_step and {"eval_transform": {"steps": [{"step": last_step}]}})
    assert saved["augment"]["flip"] is flip


@pytest.mark.parametrize(
    ("saved", "in_a_checkout", "installed"),
    [
        ("models.resnet:ResNet", "models.resnet:ResNet", "train.models.resnet:ResNet"),
        ("models:ResNet", "models:ResNet", "train.models:ResNet"),
        ("models.class_token_vit:ClassTokenViT", *["train.models.vit:ClassTokenViT"] * 2),
        ("train.models.class_token_vit:ClassTokenViT", *["train.models.vit:ClassTokenViT"] * 2),
        ("models.mine:Net", "models.mine:Net", "models.mine:Net"),
    ],
)
def test_an_old_path_to_one_of_our_models_is_upgraded(saved, in_a_checkout, installed, monkeypatch):
    def upgraded_path(top_level_models):
        monkeypatch.setattr(
            "importlib.util.find_spec", lambda name: top_level_models if name == "models" else find_spec(name)
        )
        config = released("0.2")[0]["saved"] | {"model": saved}
        migrations.upgrade_config(config, None)
        return config["model"]

    assert upgraded_path(find_spec("models")) == in_a_checkout
    assert upgraded_path(None) == installed
    users_own = find_spec("json")
    assert upgraded_path(users_own) == (installed if saved.startswith("train.") else saved)


def test_unit_muon_keeps_each_convolutions_norm_and_falls_in_a_line():
    optimizer, generator = (
        create_optimizer(shipped_config("cifar10").optimizer, 4),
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
        return open_task(small_config("pathfinder", "", **changes)).data

    staged, plain = data(), data(**{"curriculum.easy": 0.0, "curriculum.intermediate": 0.0})
    assert [set(staged.train[step]["part"].tolist()) for step in range(4)] == [{0}, {1}, {1}, {2}]
    assert staged.eval("test").source.digest == plain.eval("test").source.digest
    assert (
        staged.train.source.select("[64:]")[:]["image"].tobytes() == plain.train.source[:]["image"].tobytes()
    )
    data(num_steps=8).train.iterate().set_state(staged.train.iterate().get_state())
    for changes, message in (
        ({"curriculum.easy": 0.5}, "leaves no step"),
        ({"order": "balanced"}, "of its own"),
    ):
        with pytest.raises(ValueError, match=message):
            data(**changes)
