"""The compat modules against plain TFDS and TensorFlow code."""

import itertools
import shutil

import jax
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

import input_pipeline as ip
from input_pipeline.compat import avae, bit, cifar, diffusion, lra
from tests.helpers import python
from tests.tfds_folders import plain

pytestmark = pytest.mark.usefixtures("no_network")


@pytest.fixture(autouse=True)
def default_data_dir(isolated, tfds_dir, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tfds_dir))


def assert_equal_datasets(ours, theirs):
    assert ours.element_spec == theirs.element_spec
    pairs = list(zip(ours.as_numpy_iterator(), theirs.as_numpy_iterator(), strict=True))
    assert pairs
    for pair in pairs:
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4, rtol=0), *pair)


def bit_data(dataset="cifar10", mode="train", repeats=1, *, mixup=None, shots=None, devices=None, **options):
    return bit.get_data(dataset, mode, repeats, 8, 50, 40, mixup, shots, 3, devices, None, **options)


@pytest.mark.parametrize(
    ("name", "load"), [("cifar10", cifar.load_cifar10), ("cifar100", cifar.load_cifar100)]
)
def test_cifar_arrays(tfds_dir, name, load):
    for split, ours in zip(("train", "test"), load(), strict=True):
        theirs = next(plain(tfds_dir, name, split).batch(1000).as_numpy_iterator())
        np.testing.assert_array_equal(ours["images_u8"], theirs["image"], strict=True)
        np.testing.assert_array_equal(ours["labels"], theirs["label"], strict=True)
        assert len(ours) == 2 and all(array.flags.writeable for array in ours.values())


@pytest.mark.slow
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("name", ["mnist", "cifar10"])
def test_lra_evaluation(tfds_dir, name, normalize, caplog):
    def element(example):
        gray = tf.image.rgb_to_grayscale(example["image"]) if name == "cifar10" else example["image"]
        inputs = tf.cast(gray, tf.float32) / 255 if normalize else tf.cast(gray, tf.int32)
        return {"inputs": inputs, "targets": example["label"]}

    train, validation, test, *rest = getattr(lra, f"get_{name}_datasets")(2, 8, normalize)
    assert rest == [10, 256, tuple(train.element_spec["inputs"].shape)]
    assert "the last 2 of 10 validation examples are dropped" in caplog.text
    for ours, split in ((validation, "train[90%:]"), (test, "test")):
        assert_equal_datasets(ours, plain(tfds_dir, name, split).map(element).batch(8, drop_remainder=True))


def test_lra_pathfinder_looks_in_the_benchmarks_folder(tfds_dir, tmp_path, monkeypatch):
    shutil.copytree(tfds_dir / "pathfinder32", tmp_path / "lra_data/pathfinder_tfds/pathfinder32")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "empty"))
    theirs = plain(tfds_dir, "pathfinder32", "easy[90%:]", decoders={"image": tfds.decode.SkipDecoding()})
    theirs = theirs.filter(lambda x: tf.strings.length(x["image"]) > 0).map(
        lambda x: {
            "inputs": tf.cast(tf.reshape(tf.image.decode_png(x["image"]), (32, 32, 1)), tf.int32),
            "targets": x["label"],
        }
    )
    assert_equal_datasets(lra.get_pathfinder_base_datasets(1, 2)[2], theirs.batch(2, drop_remainder=True))
    for wrong in ({"n_devices": 3}, {"resolution": 48}, {"split": "medium"}):
        with pytest.raises(ValueError, match=r"3|48|medium"):
            lra.get_pathfinder_base_datasets(**{"n_devices": 1} | wrong)


def test_lra_processes_share_out_the_train_set(monkeypatch):
    seen = []
    monkeypatch.setattr(jax, "process_count", lambda: 3)
    for index in range(3):
        monkeypatch.setattr(jax, "process_index", lambda index=index: index)
        for batch in lra.get_mnist_datasets(1, 6)[0].take(5):
            seen += [image.tobytes() for image in batch["inputs"].numpy()]
    assert len(set(seen)) == 90


def test_bit_evaluation_spans_passes(tfds_dir):
    def element(example):
        image = (tf.image.resize(example["image"], (40, 40)) - 127.5) / 127.5
        return {"image": image, "label": tf.one_hot(example["label"], 10)}

    theirs = plain(tfds_dir, "cifar10", "test").repeat(3).map(element).batch(8, drop_remainder=True)
    assert_equal_datasets(bit_data(mode="test", repeats=3, mixup=0.1, shots=1), theirs)
    assert bit_data(devices=2).element_spec["image"].shape == (2, 4, 40, 40, 3)
    assert bit.get_dataset_info("cifar10", "train[:98%]", 2) == {
        "original_num_examples": 98,
        "num_examples": 20,
        "num_classes": 10,
    }


@pytest.mark.slow
def test_bit_resizes_a_users_photos_as_tensorflow_does(monkeypatch):
    with pytest.raises(ValueError, match="add it to DATASET_SPLITS"):
        bit_data("pets")
    monkeypatch.setitem(bit.DATASET_SPLITS, "pets", {"train": "train", "test": "train"})
    theirs = [(tf.image.resize(x, (40, 40)) - 127.5) / 127.5 for x in ip.load("pets")[:24]["image"]]
    ours = np.concatenate([batch["image"] for batch in bit_data("pets", "test")])
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "classes"), [("cifar10", 10), ("pets", 3)])
@pytest.mark.parametrize("decoders", [None, {"image": tfds.decode.SkipDecoding()}])
def test_bit_few_shot_subsets_are_the_published_ones(tfds_dir, name, classes, decoders):
    data = plain(tfds_dir, name, "train", decoders=decoders)
    examples, generator = list(data.as_numpy_iterator()), np.random.RandomState(3)
    labels = np.array([example["label"] for example in examples])
    chosen = np.concatenate(
        [generator.choice(np.flatnonzero(labels == c), 2, replace=False) for c in range(classes)]
    )
    subset = bit.sample_subset(data, len(labels), classes, 2, 3)
    for ours, position in zip(subset.as_numpy_iterator(), chosen, strict=True):
        np.testing.assert_equal(ours, {key: examples[position][key] for key in ("image", "label")})
    source = ip.load(name)
    assert ip.few_shot(source, 2, seed=3).digest == source.select(chosen).digest
    with pytest.raises(ValueError, match="another order"):
        bit.sample_subset(data.shuffle(100, seed=0), len(labels), classes, 2, 3)


@pytest.mark.parametrize("size", [13, 50])
def test_bit_training_on_arrays_has_tensorflows_unrounded_pixels(size):
    images = ip.few_shot(ip.load("cifar10", "train[:98%]"), 1, seed=3)[:]["image"]
    theirs = tf.image.resize(images, (size, size)).numpy() / 127.5 - 1
    theirs = np.concatenate([theirs, theirs[:, :, ::-1]])
    (batch,) = bit.get_data("cifar10", "train", 1, 10, size, size, None, 1, 3, None, None)
    for image in batch["image"].numpy():
        assert np.abs(theirs - image).max(axis=(1, 2, 3)).min() < 1e-4


def test_bit_training_on_photos_does_not_antialias(monkeypatch):
    loaders, make_loader = [], ip.Loader
    monkeypatch.setattr(ip, "Loader", lambda *x, **y: loaders.append(make_loader(*x, **y)) or loaders[-1])
    monkeypatch.setitem(bit.DATASET_SPLITS, "pets", {"train": "train"})
    bit_data("pets")
    assert loaders[0].transform.steps[0] == ip.resize(50, antialias=False)


def test_bit_training_is_seeded_flips_half_and_mixes():
    def images(**options):
        data = bit.get_data("cifar10", "train", 16, 10, 32, 32, None, 1, 3, None, None, **options)
        return np.concatenate([batch["image"] for batch in data])

    originals = {x.tobytes() for x in ip.few_shot(ip.load("cifar10", "train[:98%]"), 1, seed=3)[:]["image"]}
    pixels = (images() * 127.5 + 127.5).round().astype(np.uint8)
    assert all(x.tobytes() in originals or x[:, ::-1].tobytes() in originals for x in pixels)
    assert np.mean([x.tobytes() in originals for x in pixels]) == pytest.approx(0.5, abs=0.12)
    assert (images() == images(seed=0)).all() and (images() != images(seed=1)).any()
    labels = np.concatenate([batch["label"] for batch in bit_data(mixup=1.0)])
    assert np.allclose(labels.sum(axis=1), 1) and 0.6 < labels.max(axis=1).mean() < 0.9


@pytest.mark.slow
def test_diffusion_batches(tfds_dir):
    theirs = (
        plain(tfds_dir, "mnist", "test", as_supervised=True).repeat().batch(8, drop_remainder=True).take(6)
    )
    ours = diffusion.create_split("mnist", "test", batch_size=8).take(6)
    assert_equal_datasets(ours, theirs)
    resized = theirs.map(lambda x, y: (tf.image.resize(x, (32, 32)) / 127.5 - 1, y))
    assert_equal_datasets(diffusion.preprocess_image_dataset(ours, 32), resized)
    for batch, (images, labels) in zip(
        diffusion.load_dataset("mnist", "test", False, 8), theirs, strict=False
    ):
        np.testing.assert_allclose(
            batch.images, images.numpy().astype("f4") / 127.5 - 1, atol=1e-6, strict=True
        )
        np.testing.assert_array_equal(batch.labels, labels.numpy(), strict=True)
    shuffled = next(diffusion.load_dataset("mnist", "train", True, 100)).labels
    in_order = ip.load("mnist").column("label")
    assert sorted(shuffled) == sorted(in_order) and (shuffled != in_order).any()
    assert diffusion.prepare_tf_data({"x": next(iter(ours))})["x"][0].shape == (8, 1, 28, 28, 1)
    assert diffusion.create_split("pets", "train", image_size=9).element_spec[0] == tf.TensorSpec(
        (128, 9, 9, 3), tf.uint8
    )
    with pytest.raises(ValueError, match="image_size"):
        diffusion.create_split("pets", "train")


def test_diffusion_noise_is_seeded_and_needs_no_static_batch_size():
    clean = tf.data.Dataset.from_tensor_slices((np.ones((50, 20, 20, 1), "f4"), np.zeros(50))).batch(16)

    def noise(**options):
        batches = diffusion.convert2iterator(diffusion.make_denoising_dataset(clean, **options).repeat(2))
        return np.concatenate([batch.images - batch.labels for batch in batches]).reshape(100, -1)

    assert (noise().mean(), noise().std(), noise(stddev=0.5).std()) == pytest.approx((0, 1, 0.5), abs=0.02)
    assert (noise() == noise()).all() and (noise() != noise(seed=1)).any()
    assert np.abs(np.corrcoef(noise()) - np.eye(100)).max() < 0.3


def test_avae_iterators(tfds_dir):
    theirs = plain(tfds_dir, "mnist", "test").batch(8, drop_remainder=True).repeat(20).as_numpy_iterator()
    colors = []
    for batch, gray, colored in zip(
        theirs, avae.MnistDataIterator("test", 8), avae.ColorMnistDataIterator("test", 8), strict=False
    ):
        assert type(gray.data) is np.ndarray and isinstance(colored.data, jax.Array)
        np.testing.assert_allclose(gray.data, batch["image"] / np.float32(255), atol=1e-6, strict=True)
        np.testing.assert_array_equal(colored.label, batch["label"], strict=True)
        lit = (colored.color[:, None] + 1) >> np.arange(3) & 1
        np.testing.assert_array_equal(colored.data, gray.data * lit[:, None, None])
        colors += colored.color.tolist()
    assert np.bincount(colors).min() > 25 and list(avae.Dataset) == [avae.Dataset.color_mnist]
    first, second = (next(avae.MnistDataIterator("train", 50, shuffle=True, seed=seed)) for seed in (0, 1))
    assert (first.label != second.label).any()


def test_data_sets_survive_what_users_do():
    for dataset in (
        bit_data(repeats=None),
        lra.get_mnist_datasets(1, 8)[0],
        diffusion.create_split("mnist", "train"),
    ):
        first = list(tfds.as_numpy(dataset.map(lambda *x: x).prefetch(3).take(3)))
        for _ in dataset:
            break
        again = itertools.islice(dataset.map(lambda *x: x).as_numpy_iterator(), 3)
        jax.tree.map(np.testing.assert_array_equal, first, list(again))


@pytest.mark.slow
def test_keras_fits_and_a_live_iterator_does_not_block_exit():
    program = """
from input_pipeline.compat import bit
import keras
data = bit.get_data("cifar10", "train", 1, 8, 12, 8, 0.1, None, 0, None, None)
model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(10)])
model.compile("sgd", "mse")
model.fit(data.map(lambda x: (x["image"], x["label"])), epochs=2, verbose=0)
print(int(model.optimizer.iterations))
live = iter(data.repeat().prefetch(1000))
next(live)
"""
    result = python("-c", program)
    assert (result.returncode, result.stdout) == (0, "24\n"), result.stderr
