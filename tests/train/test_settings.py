"""A config is checked whole, and so are the labels that it is to learn."""

import jax
import numpy as np
import pytest

import input_pipeline as ip
from tests.helpers import random_images
from tests.photos import write_classes
from tests.training import CONFIGS, small_config, write_all_data
from train import Task, shipped_config
from train.errors import RunError
from train.learning.optimizer import create_optimizer, selects
from train.run import train_and_evaluate
from train.settings import effects, ranges, resuming
from train.settings.fields import as_json, flatten, group_of
from train.tasks.catalogue import create_task


@pytest.mark.parametrize("name", [f"{name}:{variant}" for name in CONFIGS for variant in ("", "full")])
def test_every_shipped_field_has_a_range_and_is_in_it(name):
    config = shipped_config(name)
    config.dataset = config.dataset or "a/folder"
    ranges.check(config)
    assert [
        field for field in flatten(as_json(config)) if not group_of(field, ranges.LOOP | ranges.OUR_TASKS)
    ] == []


def test_every_value_out_of_range_is_named_at_once():
    wrong = {"optimizer.clip_norm": -1.0, "label_smoothing": 5.0, "optimizer.drops": (30, 60), "num_steps": 0}
    wrong |= {"optimizer.learning_rate": float("nan"), "convnet.widths": (), "optimizer.name": "adam"}
    with pytest.raises(ValueError) as caught:
        ranges.check(small_config("mnist", "", **wrong, **{"resnet.depth": 7}))
    assert all(f"config.{name} must be" in str(caught.value) for name in wrong) and "resnet" not in str(
        caught.value
    )


def warned_of(caplog, name, data_dir, flagged=(), **changes):
    (config := shipped_config(name)).update(data_dir=data_dir and str(data_dir), batch_size=8)
    config.update_from_flattened_dict(changes)
    caplog.clear()
    effects.check(create_task(config), flagged, resuming=False)
    return [record.args[0] for record in caplog.records if "no effect" in record.msg]


def test_a_field_that_the_user_set_to_no_effect_warns(tmp_path, caplog):
    data_dir, photos = write_all_data(tmp_path / "data"), str(write_classes(tmp_path / "photos"))
    assert warned_of(caplog, "mnist", data_dir, **{"augment.shift": 3}) == []
    assert warned_of(caplog, "mnist", None, dataset=photos) == []
    changes = {"augment.cutout": 4, "splits.test": "train[:1]", "resnet.width": 8, "learning_rate": 0.1}
    assert warned_of(caplog, "mnist", None, ["augment.flip"], dataset=photos, **changes) == sorted(
        ["augment.flip", *changes]
    )
    assert "is it optimizer.learning_rate?" in caplog.text
    assert warned_of(caplog, "color_mnist", data_dir, rho=0.5) == ["rho"]
    assert warned_of(caplog, "lra_mnist", data_dir, model="transformer", level="easy") == ["level"]


def test_a_rate_names_whole_parts_of_a_path_and_must_match(tmp_path, caplog):
    assert selects("head", ("head", "kernel")) and selects("blocks/0", ("blocks", "0", "bias"))
    assert not selects("head", ("multihead", "kernel")) and not selects("blocks/1", ("blocks", "10", "bias"))
    data_dir = write_all_data(tmp_path / "data")
    assert warned_of(caplog, "mnist", data_dir, **{"optimizer.rates.head": 0.1}) == []
    with pytest.raises(ValueError, match="is 'hea', among bias, conv, head"):
        warned_of(caplog, "mnist", data_dir, **{"optimizer.rates.hea": 0.1})


def test_each_parameter_gets_one_rate_and_any_kernel_decays():
    config = shipped_config("mnist").optimizer
    config.update(name="sgd", learning_rate=1.0, warmup=0.0, momentum=0.0, weight_decay=1.0)
    config.rates.update({"head": 0.1, "head/bias": 0.01})
    params = {"head": {"bias": 1.0, "kernel": 1.0}, "multihead": {"bias": 1.0, "qkv_kernel": 1.0}}
    optimizer = create_optimizer(config, 10)
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    assert jax.tree.leaves(updates) == pytest.approx([-0.01, -0.2, -1, -2])


def test_a_field_that_cannot_work_is_named(tmp_path):
    data_dir = write_all_data(tmp_path / "data")
    for name in ("convnet.depht", "augment.shift"):
        with pytest.raises(ValueError, match=f"config.{name[:7]}"):
            train_and_evaluate(small_config("mnist", data_dir, **{name: 500}), tmp_path / "run")


CLASSES = np.arange(20) % 3


def task_on(labels, tmp_path, name="mnist"):
    for split in ("train", "test"):
        ip.from_arrays({"image": random_images(20, (8, 8, 1)), "label": labels}).save(
            tmp_path / f"set/{split}"
        )
    return create_task(small_config(name, tmp_path, dataset=str(tmp_path / "set")))


@pytest.mark.parametrize("name", ["diffusion", "color_mnist"])
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (CLASSES / 2, "float64"),
        (CLASSES[:, None] / 2, "float64"),
        (CLASSES[:, None] >> np.arange(2) & 1, r"of shape \(2,\)"),
        (CLASSES - 2, "include -2"),
    ],
)
def test_a_task_that_takes_only_classes_refuses_other_targets(name, labels, message, tmp_path):
    with pytest.raises(RunError, match=f"labels of the train split .*{message}"):
        task_on(labels, tmp_path, name)


@pytest.mark.parametrize(
    "labels", [CLASSES[:, None], np.array(list("abc"))[CLASSES], np.eye(3, dtype=bool)[CLASSES]]
)
def test_classes_in_any_form_are_scored_as_classes(labels, tmp_path):
    task = task_on(labels, tmp_path)
    batch = next(iter(task.data.eval("test")))
    scores = task.score(lambda *_: np.eye(3)[CLASSES[:8] % 2], batch, None, training=True)
    assert task.data.info.num_classes == 3 and scores["accuracy"].tolist() == (CLASSES[:8] < 2).tolist()


def test_a_released_run_does_not_resume_with_a_policy():
    saved = as_json(config := shipped_config("cifar10"))
    del saved["policy"], saved["mixup_alpha"], saved["optimizer"]["matrices"]
    resuming.check_resumable(saved, config, Task)
    config.policy = "rand_augment"
    with pytest.raises(RunError, match="policy was None"):
        resuming.check_resumable(saved, config, Task)


def test_muon_orthogonalizes_the_matrices_that_are_named():
    (config := shipped_config("vit").optimizer).update(warmup=0.0, weight_decay=0.0, learning_rate=1.0)
    gradient = np.diag(np.float32([1, 2, 4])) + np.float32(0.5)
    params, optimizer = (
        {"blocks": {"kernel": gradient}, "head": {"kernel": gradient}},
        create_optimizer(config, 9),
    )
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    np.testing.assert_allclose(np.linalg.svdvals(updates["blocks"]["kernel"]), 1, atol=0.35)
    np.testing.assert_allclose(updates["head"]["kernel"], -0.1, atol=1e-3)
