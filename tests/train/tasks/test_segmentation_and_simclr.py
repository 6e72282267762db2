"""Their scores are the published ones, and a finished segmenter draws masks."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import input_pipeline as ip
import train
from tests.photos import blocks, write_masks
from tests.training import small_config, write_all_data
from train import predict as predictions
from train.restore import open_run
from train.run import open_task

pytestmark = pytest.mark.usefixtures("two_devices")


def test_iou_is_over_all_labelled_pixels_of_a_split(tmp_path):
    task = open_task(small_config("segmentation", write_all_data(tmp_path)))
    truth, guess = np.array([[[0, 0, 1, 255]], [[0, 1, 1, 1]]]), np.array([[[0, 1, 1, 2]], [[0, 1, 1, 0]]])
    batch = {"image": jnp.zeros((2, 1, 4, 3)), "segmentation": jnp.asarray(truth)}
    scores = task.summarize(
        jax.device_get(task.score(lambda _: jnp.eye(3)[guess], batch, None, training=False))
    )
    assert scores["class_iou"] == {"0": 2 / 4, "1": 3 / 5}
    assert (scores["mean_iou"], scores["pixel_accuracy"]) == pytest.approx((0.55, 5 / 7))


def test_the_contrastive_loss_is_nt_xent_and_padding_is_no_negative(tmp_path):
    task = open_task(config := small_config("simclr", write_all_data(tmp_path)))
    views = np.random.RandomState(0).randn(4, 2, 5).astype(np.float32)
    real = (views / np.linalg.norm(views, axis=-1, keepdims=True))[:3].reshape(6, 5)
    odds = np.exp(real @ real.T / config.temperature) * (1 - np.eye(6))
    wanted = -np.log(odds[range(6), [1, 0, 3, 2, 5, 4]] / odds.sum(axis=1)).reshape(3, 2).mean(axis=1)
    batch = {"views": views, "id": np.arange(4), "mask": np.arange(4) < 3}
    found = task.score(lambda x: x / jnp.linalg.norm(x, axis=1, keepdims=True), batch, None, training=False)
    np.testing.assert_allclose(found["loss"][:3], wanted, rtol=1e-4)


@pytest.mark.slow
def test_predicted_masks_have_their_photos_sizes_and_load_again(tmp_path):
    folder = write_masks(tmp_path / "data")
    train.train_and_evaluate(small_config("segmentation", tmp_path, dataset=str(folder)), tmp_path / "run")
    file = predictions.predict(tmp_path / "run", inputs=folder / "images")
    lines = list(map(json.loads, file.read_text().splitlines()))
    assert len(lines) == 12 and all(Image.open(x["mask"]).size == Image.open(x["path"]).size for x in lines)
    paths, masks = ([line[key] for line in lines] for key in ("path", "mask"))
    source = ip.from_files(paths, fields={"mask": masks}, roles={"mask": "label_map"})
    assert list(map(str, np.unique(source[0]["segmentation"]))) == lines[0]["classes"]
    run = train.load(tmp_path / "run")
    test, batch = (
        (passed := open_run(tmp_path / "run").task.data.eval("test")).source,
        next(passed.as_numpy()),
    )
    for row, labels in enumerate(run.predict(test.paths(slice(None)))):
        in_evaluation = np.asarray(run.model(batch["image"][row][None]))[0].argmax(axis=-1)
        np.testing.assert_array_equal(labels.ravel(), in_evaluation[batch["segmentation"][row] != 255])
    assert [x.shape for x in run.predict([np.zeros((200, 90), np.uint8), Image.open(paths[0])])] == [
        (200, 90),
        (40, 56),
    ]


@pytest.mark.slow
def test_a_mask_column_of_any_name_trains_with_its_class_names(tmp_path):
    images, maps = map(np.stack, zip(*(blocks(seed=n) for n in range(10)), strict=True))
    np.savez(tmp_path / "data.npz", pixels=images, labels=maps)
    changes = {"dataset": f"{tmp_path}/data.npz", "mask": "labels", "class_names": tuple("abcd")}
    results = train.train_and_evaluate(small_config("segmentation", tmp_path, **changes), tmp_path / "run")
    assert {*"abc"} <= results["eval"]["test"]["class_iou"].keys() <= {*"abcd"}
    source = ip.from_arrays(
        {"image": images, "map": maps}, class_names=["a", "b", "c", "d"], roles={"map": "label_map"}
    )
    assert ip.recipes.segmentation(source, batch_size=8).info.class_names == [*"abcd"]


def test_a_config_names_its_policy_and_mixing(tmp_path):
    changes = {"policy": "trivial_augment", "mixup_alpha": 0.8, "cutmix_alpha": 1.0}
    steps = open_task(small_config("cifar10", write_all_data(tmp_path), **changes)).data.train.transform.steps
    assert ip.trivial_augment() in steps and steps[-1] == ip.one_of(ip.mixup(0.8), ip.cutmix(1.0))
