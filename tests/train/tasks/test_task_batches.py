"""What every built-in task makes of its batches: their filter, their unused fields and their padding."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

import input_pipeline as ip
import train
from tests.helpers import random_images
from tests.photos import write_classes, write_masks
from tests.training import linear_config, small_config, small_transfer_config
from train import RunError
from train.run import open_task, run_training
from train.tasks import probes
from train.tasks.data import bilinear_resizes
from train.workdir import saved_config

CONFIGS = ["mnist", "transfer", "lra_mnist", "color_mnist", "denoise", "diffusion", "simclr", "segmentation"]
CLASSES = np.arange(11) % 3
OWN_TASK = """
import input_pipeline as ip
from train.tasks.diffusion import Denoise

class Mine(Denoise):
    def load_data(self, **options):
        return ip.recipes.denoising(self.config.dataset, 4, **options)
"""


def config_on(name, folder, labels=CLASSES, fields=None, **changes):
    """A config that resizes a saved data set, whose test split fills only part of its last batch."""
    columns, roles = {"image": random_images(11, (12, 12, 3)), "label": labels, **(fields or {})}, {}
    if name == "segmentation":
        columns["segmentation"], roles = columns["image"][..., 0] % 3, {"segmentation": "label_map"}
    for split in ("train", "test"):
        ip.from_arrays(columns, roles=roles).save(folder / "set" / split)
    if name == "transfer":
        return small_transfer_config(folder / "set", folder, **changes)
    size = {} if name == "segmentation" else {"image_size": 8}
    return small_config(name, folder, dataset=str(folder / "set"), **size, **changes)


def filters(task):
    return {step.antialias for step in bilinear_resizes(task.data.train.transform)}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_task_antialiases_unless_its_config_says_not_to(name, tmp_path):
    config = config_on(name, tmp_path)
    for given, expected in ((None, True), (False, False)):
        config.antialias = given
        task = open_task(config)
        assert task.config.antialias is expected and filters(task) == {expected}
        assert "antialias" not in task.unused_fields()


def test_antialias_has_no_effect_where_the_filter_is_fixed(tmp_path):
    cropped = config_on("denoise", tmp_path, crop=True, antialias=False)
    bicubic = config_on("transfer", tmp_path / "other", **{"pipeline.method": "bicubic"})
    shrunk = small_config("segmentation", tmp_path, dataset=str(write_masks(tmp_path / "masks")))
    shrunk.update(antialias=False, pipeline={"short_side": 16})
    assert all("antialias" in open_task(config).unused_fields() for config in (cropped, bicubic, shrunk))


def as_release_0_2(run):
    """Takes out of a workdir's config what that release did not write."""
    saved = json.loads((run / "config.json").read_text())
    del saved["antialias"], saved["based_on"]
    (run / "config.json").write_text(json.dumps(saved))


@pytest.mark.usefixtures("light_runs")
def test_a_run_of_release_0_2_keeps_its_filter(tmp_path):
    photos, run = write_classes(tmp_path / "photos"), tmp_path / "run"
    config = linear_config(photos, tmp_path, image_size=8, hold_out="last", **{"augment.flip": True})
    config.antialias = False
    run_training(config, run)
    as_release_0_2(run)
    assert filters(train.load(run, trust_code=True)._task) == {False}
    config.update(num_steps=3, antialias=True)
    with pytest.raises(RunError, match="antialias was False and is now True"):
        run_training(config, run)
    config.antialias = None
    assert run_training(config, run)["step"] == 3 and saved_config(str(run)).antialias is False


def test_a_users_task_follows_the_configs_filter_unless_it_chooses_one(tmp_path):
    (file := tmp_path / "mine.py").write_text(OWN_TASK)
    config = config_on("denoise", tmp_path, task=f"{file}:Mine")
    assert filters(open_task(config)) == {True}
    config.antialias = False
    assert filters(open_task(config)) == {False}
    assert ip.resize(4).antialias is None
    file.write_text(OWN_TASK.replace("4,", "4, antialias=True,"))
    assert filters(open_task(config)) == {True}


def test_a_step_that_was_made_too_early_to_follow_the_config_is_refused(tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "import input_pipeline as ip, train\n"
        "STEP = ip.resize(4)\n"
        "class Mine(train.Task):\n"
        "    def load_data(self, **options):\n"
        "        steps = dict(train_transform=STEP, eval_transform=STEP)\n"
        "        return ip.recipes.Recipe(self.config.dataset, **steps, **options)\n"
        "    create_model = score = None\n"
    )
    config = config_on("denoise", tmp_path, task=f"{file}:Mine", antialias=False)
    with pytest.raises(RunError, match=r"resize\(4\) was made outside Mine.load_data"):
        open_task(config)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_task_takes_data_with_boxes_that_it_never_reads(name, tmp_path):
    fields = {"bbox": np.ones((11, 4), np.float32), "xmin": np.arange(11), "age": np.arange(11)}
    loader = open_task(config_on(name, tmp_path, fields=fields)).data.train
    roles, stored = loader.source.info.roles, ip.load(tmp_path / "set")
    assert roles["bbox"] == roles["xmin"] == "tensor" and "age" not in roles
    assert loader.source.digest == stored.digest
    loader.iterate().set_state(ip.Loader(stored, 8).iterate(3).get_state())


def padded_with(batch, label, pixel):
    """The batch with these values in the labels and label maps of its padding rows."""
    batch = {name: np.array(rows) for name, rows in batch.items()}
    for name, value in {"label": label, "targets": label, "segmentation": pixel}.items():
        if name in batch and batch[name].dtype.kind in "iu":
            batch[name][~batch["mask"]] = value
    return batch


@pytest.mark.usefixtures("two_devices", "shallow_resnet")
@pytest.mark.parametrize(
    ("name", "loss"),
    [
        *(("mnist", loss) for loss in ("softmax", "sigmoid", "mse")),
        *((name, None) for name in ("diffusion", "segmentation")),
        *(
            pytest.param(name, None, marks=pytest.mark.slow)
            for name in ("transfer", "lra_mnist", "color_mnist", "simclr")
        ),
    ],
)
def test_the_labels_of_padding_rows_change_no_score(name, loss, tmp_path):
    task = open_task(config_on(name, tmp_path, **({"loss": loss} if loss else {})))
    *_, batch = task.data.eval("test")

    @jax.jit
    def score(batch):
        model = task.create_model(nnx.Rngs(0))
        model.eval()
        return task.score(model, batch, nnx.Rngs(0), training=False)

    zeros, unlabelled = (jax.device_get(score(padded_with(batch, *x))) for x in ((0, 0), (-1, 255)))
    for metric, values in unlabelled.items():
        assert np.isfinite(values).all(), metric
        np.testing.assert_array_equal(values[:3], zeros[metric][:3])
    assert len(task.examples_to_draw("test")["id"]) == 8


@pytest.mark.usefixtures("two_devices")
def test_the_labels_of_padding_rows_change_no_probe():
    labels = np.arange(16) % 3
    rows = {"z": np.eye(3, dtype=np.float32)[labels], "label": labels, "mask": np.arange(16) < 11}
    zeros, unlabelled = (probes.fit_classifier(padded_with(rows, x, 0), "label", 3) for x in (0, -1))
    np.testing.assert_array_equal(zeros.kernel, unlabelled.kernel)
    assert np.isfinite(unlabelled.kernel).all()
    assert probes.accuracy(unlabelled, padded_with(rows, -1, 0), "label") == 1
