import json

import jax
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from flax import nnx

import input_pipeline as ip
from tests.helpers import small_source, write_files
from tests.photos import encoded, scene, write_classes
from tests.training import small_config, small_transfer_config, write_all_data, write_weights
from train import models
from train import predict as predictions
from train.run import run_training

pytestmark = pytest.mark.usefixtures("two_devices")


@pytest.mark.parametrize(
    ("count", "side", "rule"),
    [
        (19_999, 95, (160, 128, 0.0, 500)),
        (20_000, 96, (512, 480, 0.1, 10_000)),
        (500_000, 32, (160, 128, 0.1, 20_000)),
    ],
)
def test_bits_rule(count, side, rule):
    images = np.broadcast_to(np.uint8(0), (count, side, side, 3))
    found = ip.recipes.transfer(
        {"train": ip.from_arrays({"image": images, "label": np.zeros(count, int)})}
    ).rule
    assert (*found[:3], found.num_steps) == rule
    steps = [found.warmup_steps // 2, found.warmup_steps, found.drop_steps[0], found.num_steps - 1]
    np.testing.assert_allclose(
        [found.learning_rate(step) for step in steps], [1.5e-3, 3e-3, 3e-4, 3e-6], rtol=1e-5
    )


def test_the_transfer_recipe():
    data = ip.recipes.transfer(small_source(100), per_class=3, crop_size=16, mixup_alpha=1.0, batch_size=8)
    assert np.bincount(data.train.source.column("label")).tolist() == [3] * 4
    np.testing.assert_allclose(data.train[0]["label"].sum(axis=1), 1, atol=1e-6)
    batch, raw = next(iter(data.eval("test"))), data.eval("test").source[:8]
    expected = tf.image.resize(raw["image"], (16, 16), antialias=True)
    np.testing.assert_allclose(batch["image"] * 127.5 + 127.5, expected, atol=1)
    np.testing.assert_array_equal(batch["label"], np.eye(4)[raw["label"]])


def test_pretrained_weights_land_in_the_right_places(tmp_path):
    def resnet(depth):
        return nnx.eval_shape(lambda: models.ResNet((32, 32, 3), 5, depth=depth, width=2, rngs=nnx.Rngs(0)))

    tensors, model = write_weights(tmp_path / "w.safetensors"), resnet(18)
    models.load_pretrained(model, tmp_path / "w.safetensors")
    assert all(isinstance(leaf, np.ndarray | jax.Array) for leaf in jax.tree.leaves(nnx.state(model)))
    assert model.blocks[2].layers[0].conv.kernel[0, 2, 1, 3] == pytest.approx(
        tensors["layer2.0.conv1.weight"][3, 1, 0, 2]
    )
    assert model.blocks[4].shortcut.norm.var[1] == pytest.approx(
        tensors["layer3.0.downsample.1.running_var"][1]
    )
    with pytest.raises(ValueError, match="Check the depth"):
        models.load_pretrained(resnet(34), tmp_path / "w.safetensors")


@pytest.mark.parametrize("extra", ["layer1.0.se.fc1.weight", "stem.blur.filt", "bn1.num_batches_tracked"])
def test_weights_with_a_tensor_that_would_go_unused_are_refused(extra, tmp_path):
    tensors = write_weights(file := tmp_path / "w.safetensors") | {extra: np.ones(2)}
    safetensors.numpy.save_file(tensors, file)
    model = nnx.eval_shape(lambda: models.ResNet((32, 32, 3), 7, width=2, rngs=nnx.Rngs(0)))
    if extra.endswith("tracked"):
        models.load_pretrained(model, file, head=False)
        np.testing.assert_allclose(model.stem.norm.bias[...], tensors["bn1.bias"], rtol=1e-6)
    else:
        with pytest.raises(ValueError, match=f"1 tensor.* no place for, such as {extra}"):
            models.load_pretrained(model, file, head=False)


@pytest.mark.slow
def test_fine_tuning_on_a_folder_then_predicting(tmp_path):
    config = small_transfer_config(write_classes(tmp_path / "photos", 10), tmp_path)
    scores = run_training(config, tmp_path / "run")["eval"]["test"]
    assert scores["count"] == 4 and np.sum(scores["confusion"], axis=1).tolist() == [2, 2]
    assert np.mean([scores["class_accuracy"][name] for name in ("cat", "dog")]) == scores["accuracy"]
    assert (tmp_path / "run/confusion.png").exists()
    write_files(tmp_path / "new", {"a/good.png": encoded(scene(), "PNG"), "bad.jpg": b""})
    good, bad = map(
        json.loads, predictions.predict(tmp_path / "run", inputs=tmp_path / "new").read_text().splitlines()
    )
    assert good["class"] == ["cat", "dog"][good["label"]] and 0.5 <= good["probability"] <= 1
    assert bad == {"path": str(tmp_path / "new/bad.jpg"), "error": "the file is empty"}


@pytest.mark.slow
def test_a_gray_classifier_predicts_photos_of_any_size(tmp_path):
    run_training(small_config("mnist", write_all_data(tmp_path / "data")), tmp_path / "run")
    answers = (
        predictions.predict(tmp_path / "run", inputs=write_classes(tmp_path / "photos", 2))
        .read_text()
        .splitlines()
    )
    assert [json.loads(line)["class"] in set("0123456789") for line in answers] == [True] * 4


@pytest.mark.slow
def test_the_imagenet_config_trains(shallow_resnet, tmp_path):
    write_files(
        tmp_path / "train/n01440764", {f"n01440764_{n}.JPEG": encoded(scene(seed=n)) for n in range(3)}
    )
    write_files(tmp_path / "val", {"ILSVRC2012_val_00000001.JPEG": encoded(scene())})
    changes = {"image_size": 32, "resnet.depth": 18, "splits.validation": "", "photos.store_size": 40}
    changes["optimizer.learning_rate"] = 1e-3  # the loss then stays that of a guess among 1,000 classes
    results = run_training(small_config("imagenet:full", tmp_path, **changes), tmp_path / "run")
    assert results["eval"]["test"]["count"] == 1 and results["eval"]["test"]["loss"] == pytest.approx(
        6.9, abs=0.2
    )
