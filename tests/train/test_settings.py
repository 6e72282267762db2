"""A config is checked whole, and so are the labels that it is to learn."""

import re

import jax
import numpy as np
import pytest

import input_pipeline as ip
import train
from tests.forks import forked
from tests.helpers import random_images
from tests.photos import write_classes
from tests.training import small_config, write_all_data
from train import config as checks
from train import shipped_config
from train.config_fields import FIELDS, fields_of, to_config
from train.errors import RunError
from train.optimizer import create_optimizer, selects
from train.run import open_task, run_training, unused_fields
from train.serialization import to_json


def test_every_value_out_of_range_is_named_at_once():
    wrong = {
        "optimizer.clip_norm": -1.0,
        "label_smoothing": 5.0,
        "optimizer.drops": (30, 60),
        "num_steps": -1,
    }
    wrong |= {"optimizer.learning_rate": float("nan"), "convnet.widths": (), "optimizer.name": "adam"}
    with pytest.raises(ValueError) as caught:
        checks.check_fields(small_config("mnist", "", **wrong))
    assert set(re.findall(r"config\.(\S+) must be", str(caught.value))) == wrong.keys()


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("learning_rate", ". Did you mean 'optimizer.learning_rate'?"),
        ("width", ". Did you mean 'airbench.widths'?"),
        ("airbench.depht", ". --help lists its fields."),
        ("early_stopping", ". --help lists its fields."),
        ("pretrained", ", which is for the task transfer. --help lists its fields."),
    ],
)
def test_an_unknown_field_is_refused_with_advice_that_would_work(name, advice, tmp_path):
    with pytest.raises(ValueError) as caught:
        run_training(small_config("cifar10", "", **{name: 3}), tmp_path / "run")
    assert str(caught.value) == f"The config has no field {name!r}{advice}"


def test_a_users_task_may_add_fields_but_not_mistype_the_loops():
    config = small_config("mnist", "", task="mine.py:Mine", hole=8, learning_rate=0.1, backbone="small")
    checks.check_fields(config, task_source="self.config.learning_rate")
    with pytest.raises(ValueError, match=r"^The config has no field 'learning_rate'[^']*'optimizer\S*$"):
        checks.check_fields(config, task_source="")


def test_help_lists_a_configs_fields_with_their_values_and_meanings():
    result = forked("-m", "train.main", "--config=configs/cifar10.py", "--help")
    words = " ".join(result.stdout.split())
    assert result.returncode == 0 and "--trust_code" in words.replace("[no]", "") and "--workdir" in words
    assert "--config.optimizer.learning_rate: 0.1 The peak learning rate." in words
    assert all(f"--config.{name}" in words for name in fields_of("classification")) and "unet" not in words


def without_effect(name, data_dir, **changes):
    (config := shipped_config(name)).update(data_dir=str(data_dir), batch_size=8)
    config.update_from_flattened_dict(changes)
    unused = unused_fields(open_task(config))
    checks.check_effects(config, to_json(config.to_dict()), unused)  # A run may resume as it began.
    try:
        checks.check_effects(config, None, unused)
    except ValueError as error:
        return re.findall(r"config\.(\S+) has no effect", str(error))
    return []


@pytest.mark.parametrize(
    ("name", "effective", "ineffective"),
    [
        ("mnist", {"augment.shift": 3, "optimizer.rates.head": 0.1, "fsdp": True}, {}),
        ("mnist", {}, {"resnet.depth": 50, "optimizer.rates.hea": 0.1, "augment.alternate": True}),
        ("mnist", {"num_epochs": 1}, {"num_steps": 5, "model_args.width": 4, "rand_augment.num_ops": 1}),
        ("mnist", {"optimizer.drops": (0.5,)}, {"optimizer.schedule": "linear", "profile_step": 9999}),
        (
            "cifar10",
            {"dataset": "PHOTOS", "augment.flip": False},
            {"augment.cutout": 4, "splits.test": "train"},
        ),
        ("cifar10", {"model": "convnet"}, {"airbench.widths": (4,), "optimizer.matrices": ("blocks",)}),
        ("color_mnist", {}, {"rho": 0.5, "crop": True, "antialias": False}),
        ("lra_mnist", {"model": "transformer"}, {"level": "easy", "label": "digit", "generator.seed": 1}),
    ],
)
def test_a_field_that_was_changed_to_no_effect_is_refused(name, effective, ineffective, tmp_path):
    if "dataset" in effective:
        effective = effective | {"dataset": str(write_classes(tmp_path / "photos"))}
    assert without_effect(name, write_all_data(tmp_path / "data"), **effective, **ineffective) == sorted(
        ineffective
    )


@pytest.mark.parametrize("flip", [True, False])
def test_photos_are_flipped_only_if_the_config_says_so(flip, tmp_path):
    config = small_config(
        "cifar10", "", dataset=str(write_classes(tmp_path / "photos")), **{"augment.flip": flip}
    )
    assert (ip.random_flip() in open_task(config).data.train.transform.steps) == flip


def test_a_copy_of_a_shipped_config_may_have_a_variant_of_its_own():
    config = small_config("mnist", "", based_on="mnist:mine", model="resnet")
    checks.check_effects(config, None, {})
    with pytest.raises(ValueError, match=r"config\.num_steps has no effect, because of a test"):
        checks.check_effects(config, None, {"num_steps": "of a test"})


def test_a_run_of_a_users_task_resumes_with_a_shipped_config_that_has_gained_fields():
    config = small_config("denoise", "", task="mine.py:Mine")
    saved = {
        name: value for name, value in to_json(config.to_dict()).items() if name not in ("model", "splits")
    }
    checks.check_resumable(config, saved)
    config.model = "mine.py:Net"
    with pytest.raises(train.RunError, match=r"another config: model was None and is now 'mine\.py:Net'\. "):
        checks.check_resumable(config, saved)


def test_a_saved_configs_fields_have_the_types_that_flags_need():
    saved = to_config(to_json(small_config("cifar10", "", num_epochs=1).to_dict()))
    types = [saved.get_type(name) for name in ("image_size", "label", "class_names", "num_epochs")]
    assert types == [int, str, tuple, object] and saved.airbench.widths == (32, 64, 128)


def test_a_rate_names_whole_parts_of_a_path():
    assert selects("head", ("head", "kernel")) and selects("blocks/0", ("blocks", "0", "bias"))
    assert not selects("head", ("multihead", "kernel")) and not selects("blocks/1", ("blocks", "10", "bias"))


def test_each_parameter_gets_one_rate_and_any_kernel_decays():
    config = shipped_config("mnist").optimizer
    config.update(name="sgd", learning_rate=1.0, warmup=0.0, momentum=0.0, weight_decay=1.0)
    config.rates.update({"head": 0.1, "head/bias": 0.01})
    params = {"head": {"bias": 1.0, "kernel": 1.0}, "multihead": {"bias": 1.0, "qkv_kernel": 1.0}}
    optimizer = create_optimizer(config, 10)
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    assert jax.tree.leaves(updates) == pytest.approx([-0.01, -0.2, -1, -2])


@pytest.mark.parametrize(("name", "value"), [("augment.shift", 500), ("num_steps", 0), ("num_steps", None)])
def test_a_field_that_cannot_work_is_named(name, value, tmp_path):
    with pytest.raises(ValueError, match=f"config.{name[:7]}"):
        run_training(small_config("mnist", write_all_data(tmp_path), **{name: value}), tmp_path / "run")


CLASSES = np.arange(20) % 3


def task_on(labels, tmp_path, name="mnist"):
    for split in ("train", "test"):
        ip.from_arrays({"image": random_images(20, (8, 8, 1)), "label": labels}).save(
            tmp_path / f"set/{split}"
        )
    return open_task(small_config(name, tmp_path, dataset=str(tmp_path / "set")))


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


def test_the_reference_has_a_row_for_every_field_with_its_default_and_its_tasks():
    rows = [line for line in checks.markdown_tables().splitlines() if line.startswith("| `")]
    assert len(rows) == len(FIELDS) and all(row.count("|") == 5 for row in rows)
    (stddev,) = (row for row in rows if row.startswith("| `stddev` | `1.0` |"))
    assert stddev.endswith("Tasks: `denoise`. |")


def test_help_has_no_markdown():
    markdown = "**Heading.** Pass `doc/**` or `a ** b`.\n\n```sh\nls\n```\n"
    assert checks.as_plain_text(markdown) == "Heading. Pass doc/** or a ** b.\n\nls\n"
