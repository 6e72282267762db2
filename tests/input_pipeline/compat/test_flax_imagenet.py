"""`compat.flax_imagenet` against TFDS's own reader and TensorFlow's own operations."""

import io
import shutil
import types

import jax
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from PIL import Image

import input_pipeline as ip
from input_pipeline.compat import flax_imagenet
from input_pipeline.compat.flax_imagenet import MEAN_RGB, STDDEV_RGB, create_split
from tests.helpers import python, random_images
from tests.photos import encoded, scene
from tests.tfds_folders import write_custom

TRAIN_SIZE, VALIDATION_SIZE = 20, 700


def builder_of(folder, files, *, shape=(None, None, 3), shards=None, label="label", **splits):
    """Each split repeats the files up to its size. An example's label is its number."""
    splits = splits or {"train": len(files), "validation": len(files)}
    features = {"image": tfds.features.Image(shape=shape), label: tfds.features.ClassLabel(num_classes=1000)}
    examples = {
        name: [(n, {"image": io.BytesIO(files[n % len(files)]), label: n}) for n in range(size)]
        for name, size in splits.items()
    }
    return tfds.builder_from_directory(write_custom(folder, "things", features, examples, shards=shards))


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    """The validation split has more shards than TFDS reads at once, each longer than one turn."""
    files = [encoded(scene(21 + 3 * n, 60 - 2 * n, n)) for n in range(TRAIN_SIZE)]
    folder = tmp_path_factory.mktemp("flax")
    return builder_of(folder, files, shards=18, train=TRAIN_SIZE, validation=VALIDATION_SIZE)


def as_process(monkeypatch, index, count):
    monkeypatch.setattr(jax, "process_index", lambda: index)
    monkeypatch.setattr(jax, "process_count", lambda: count)


def first(dataset, steps, field):
    return np.concatenate([batch[field] for batch in dataset.take(steps).as_numpy_iterator()])


def in_levels(images):
    return images * np.array(STDDEV_RGB) + MEAN_RGB


def central_crop(file, size):
    """Pillow decodes, as its pixels are libjpeg's accurate ones, and TensorFlow resizes."""
    pixels = np.asarray(Image.open(io.BytesIO(file)).convert("RGB"))
    side = int(np.float32(size / (size + 32)) * np.float32(min(pixels.shape[:2])))
    top, left = (-((side - length) // 2) for length in pixels.shape[:2])
    return tf.image.resize(pixels[top : top + side, left : left + side], (size, size), "bicubic")


@pytest.mark.usefixtures("no_network")
@pytest.mark.parametrize(("index", "count"), [(0, 1), (0, 3), (2, 3)])
def test_evaluation_has_the_order_of_tfds_and_drops_the_same_examples(builder, monkeypatch, index, count):
    as_process(monkeypatch, index, count)
    share = VALIDATION_SIZE // count
    theirs = builder.as_dataset(f"validation[{index * share}:{(index + 1) * share}]")
    theirs = theirs.map(lambda x: {"label": x["label"]}).batch(64, drop_remainder=True).repeat()
    ours = create_split(builder, 64, False, image_size=8, shuffle_buffer_size=None)
    np.testing.assert_array_equal(first(ours, 24, "label"), first(theirs, 24, "label"), strict=True)


@pytest.mark.parametrize("size", [16, 224])
def test_evaluation_has_tensorflows_pixels_for_every_kind_of_photo(tmp_path, size):
    photo, turned = Image.fromarray(scene(75, 102) ^ (random_images(1, (75, 102, 3))[0] >> 2)), Image.Exif()
    turned[0x0112] = 6
    files = [
        encoded(photo),
        encoded(photo.transpose(Image.Transpose.ROTATE_90)),
        encoded(photo.convert("L")),
        encoded(photo.convert("CMYK")),
        encoded(photo, "PNG"),
        encoded(photo, progressive=True),
        encoded(photo, exif=turned),
        encoded(scene(5, 90)),
    ]
    dataset = create_split(builder_of(tmp_path, files), len(files), False, image_size=size)
    expected = [central_crop(files[label], size) for label in first(dataset, 1, "label")]
    np.testing.assert_allclose(in_levels(first(dataset, 1, "image")), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("channels", [1, 3])
def test_small_images_of_one_size_become_rgb_too(tmp_path, channels):
    files = [encoded(image.squeeze(), "PNG") for image in random_images(4, (30, 41, channels))]
    builder = builder_of(tmp_path, files, shape=(30, 41, channels))
    dataset = create_split(builder, 4, False, image_size=24)
    expected = [central_crop(files[label], 24) for label in first(dataset, 1, "label")]
    np.testing.assert_allclose(in_levels(first(dataset, 1, "image")), expected, atol=1e-3, rtol=0)
    assert first(create_split(builder, 4, True, image_size=24), 1, "image").shape == (4, 24, 24, 3)


@pytest.mark.parametrize("dtype", [tf.float32, tf.float16, tf.bfloat16])
@pytest.mark.parametrize("train", [False, True])
def test_the_dtype_only_rounds_the_batches(builder, train, dtype):
    dataset = create_split(builder, 4, train, dtype, prefetch=tf.data.AUTOTUNE)
    assert dataset.element_spec == {
        "image": tf.TensorSpec((4, flax_imagenet.IMAGE_SIZE, flax_imagenet.IMAGE_SIZE, 3), dtype),
        "label": tf.TensorSpec((4,), tf.int64),
    }
    assert dataset.cardinality() == tf.data.INFINITE_CARDINALITY
    expected = first(create_split(builder, 4, train, prefetch=0), 2, "image").astype(dtype.as_numpy_dtype)
    np.testing.assert_array_equal(first(dataset, 2, "image"), expected, strict=True)


def test_training_is_seeded_and_a_batch_may_span_epochs(builder):
    def batches(field, **options):
        return first(create_split(builder, 2 * TRAIN_SIZE, True, image_size=8, **options), 2, field)

    epochs = batches("label").reshape(4, TRAIN_SIZE)
    assert (np.sort(epochs) == np.arange(TRAIN_SIZE)).all() and len(np.unique(epochs, axis=0)) == 4
    assert (batches("image") == batches("image", seed=0, cache=True, shuffle_buffer_size=5)).all()
    assert (batches("image") != batches("image", seed=1)).any()


def test_training_crops_and_flips(tmp_path):
    ramp = np.broadcast_to(np.arange(0, 240, 4, np.uint8)[:, None], (60, 60, 3))
    dataset = create_split(builder_of(tmp_path, [encoded(ramp.copy(), "PNG")]), 400, True, image_size=8)
    images = in_levels(first(dataset, 1, "image"))
    rises = images[:, 0, -1, 0] - images[:, 0, 0, 0]
    assert (rises > 0).mean() == pytest.approx(0.5, abs=0.08)
    assert np.abs(rises).min() < 80 and np.abs(rises).max() > 190


def test_processes_train_on_their_own_slices_with_their_own_draws(builder, monkeypatch):
    orders = []
    for index in range(3):
        as_process(monkeypatch, index, 3)
        theirs = [int(x["label"]) for x in builder.as_dataset(f"train[{6 * index}:{6 * index + 6}]")]
        ours = first(create_split(builder, 4, True, image_size=8), 3, "label")
        assert sorted(ours) == sorted(2 * theirs)
        orders.append(tuple(map(theirs.index, ours)))
    assert len(set(orders)) == 3


def test_a_batch_that_is_kept_is_not_overwritten(builder):
    """Batches share their memory with TensorFlow, and the loader reuses what it gets back."""
    dataset = create_split(builder, 4, True, image_size=32, prefetch=1)
    kept = [batch["image"]._numpy() for batch in dataset.take(30)]
    copies = [np.array(batch["image"]) for batch in dataset.take(30)]
    np.testing.assert_array_equal(kept, copies)


@pytest.mark.slow
def test_the_files_or_a_saved_store_may_be_in_a_bucket(builder, bucket, tmp_path):
    expected = first(create_split(builder, 8, True, image_size=8), 3, "image")
    bucket.put(f"{builder.data_dir}/", "bucket/things/1.0.0/", recursive=True)
    # TensorFlow's client cannot be kept on the emulator, so TFDS itself does not open the bucket.
    remote = types.SimpleNamespace(info=builder.info, data_dir="gs://bucket/things/1.0.0")
    np.testing.assert_array_equal(first(create_split(remote, 8, True, image_size=8), 3, "image"), expected)

    ip.load(builder.data_dir).save("gs://bucket/store/train")
    shutil.rmtree(tmp_path / "cache")
    remote.data_dir = "gs://bucket/nothing"
    streamed = create_split(remote, 8, True, image_size=8, store="gs://bucket/store", cache_limit=0)
    np.testing.assert_array_equal(first(streamed, 3, "image"), expected)
    assert not (tmp_path / "cache/stores").exists()
    with pytest.raises(ip.DataError, match="has not been prepared in gs://bucket/nothing"):
        create_split(remote, 8, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset_builder": "imagenet2012"}, "must be a TFDS builder"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": VALIDATION_SIZE + 1}, "Use a batch_size of at most 700"),
        ({"dtype": tf.uint8}, "need a dtype such as"),
        ({"dtype": "half precision"}, "need a dtype such as"),
        ({"image_size": (8, 8)}, "image_size"),
        ({"prefetch": -5}, "prefetch"),
        ({"seed": -1}, "seed"),
        ({"cache_limit": 0}, "cache_limit is for a saved store"),
    ],
    ids=str,
)
def test_a_wrong_argument_is_named(builder, options, message):
    with pytest.raises(ValueError, match=message):
        create_split(**{"dataset_builder": builder, "batch_size": 8, "train": False} | options)


@pytest.mark.usefixtures("no_network")
def test_data_that_cannot_be_used_says_why(builder, tmp_path, monkeypatch):
    with pytest.raises(ip.DataError, match=r"imagenette has not been prepared.*download_and_prepare"):
        create_split(tfds.builder_cls("imagenette")(data_dir=tmp_path), 8, True)
    unlabelled = builder_of(tmp_path, [encoded(scene())], label="kind", train=2, test=2)
    with pytest.raises(ValueError, match="no split 'validation', but only train, test"):
        create_split(unlabelled, 1, False)
    with pytest.raises(ValueError, match="no class labels"):
        create_split(unlabelled, 1, True)
    ip.load(builder.data_dir, "train[:5]").save(tmp_path / "store/train")
    with pytest.raises(ip.DataError, match=r"has 5 usable train examples, but .* counts 20"):
        create_split(builder, 1, True, store=tmp_path / "store")
    as_process(monkeypatch, 0, 21)
    with pytest.raises(ValueError, match="20 examples for 21 processes"):
        create_split(builder, 1, True)


@pytest.mark.slow
def test_live_iterators_do_not_block_exit(builder):
    program = """
import sys, tensorflow_datasets as tfds
from input_pipeline.compat.flax_imagenet import create_split
builder = tfds.builder_from_directory(sys.argv[1])
live = [iter(create_split(builder, 8, train, image_size=64, prefetch=1000)) for train in (True, False)]
print([len(next(each)["label"]) for each in live])
"""
    result = python("-c", program, builder.data_dir)
    assert (result.returncode, result.stdout) == (0, "[8, 8]\n"), result.stderr
