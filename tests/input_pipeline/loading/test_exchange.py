"""Other libraries' sources read in place, and our batches and sources in theirs."""

import pickle

import grain
import jax
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

import input_pipeline as ip
from tests.helpers import assert_same, small_source
from tests.photos import write_photos
from tests.tfds_folders import write_pets

CROP = ip.chain(ip.random_resized_crop(16), ip.random_flip())


@pytest.mark.slow
@pytest.mark.parametrize("decoders", [None, {"image": tfds.decode.SkipDecoding()}])
def test_a_tfds_data_source_feeds_the_loader_in_place(tmp_path, monkeypatch, decoders):
    folder = write_pets(tmp_path, file_format="array_record")
    records = tfds.builder_from_directory(folder).as_data_source("train", decoders=decoders)
    source, stored = ip.as_source(records), ip.load(folder)
    assert source.info.class_names == ["cat", "dog", "eel"] and "spots" not in source.info.fields
    monkeypatch.setattr(type(records), "__getitem__", None)  # only whole batches are read
    ours, theirs = (ip.Loader(each, 8, transform=ip.center_crop(32))[3] for each in (source, stored))
    assert_same(ours, theirs)
    batches = ip.Loader(source, 8, transform=CROP, num_threads=2).iterate(5)
    batches.set_state(batches.get_state())
    assert_same(next(batches), ip.Loader(source, 8, transform=CROP)[5])
    assert sum(batch["mask"].sum() for batch in ip.eval_batches(source, 16, transform=CROP)) == 30
    source.save(tmp_path / "saved")
    np.testing.assert_array_equal(ip.load(tmp_path / "saved")[7]["image"], source[7]["image"])


def test_grain_works_both_ways():
    source = small_source()
    through_grain = grain.MapDataset.source(source).map(lambda example: example)
    np.testing.assert_array_equal(through_grain.batch(4)[1]["image"], source[4:8]["image"])
    back = ip.as_source(through_grain, digest="first")
    assert_same(ip.Loader(back, 8)[2], ip.Loader(source, 8)[2])
    with pytest.raises(ValueError, match="digest"):
        iter(ip.Loader(ip.as_source(through_grain, digest="second"), 8)).set_state(
            iter(ip.Loader(back, 8)).get_state()
        )


def test_a_store_reaches_another_process_as_its_path(tmp_path):
    source = ip.from_files(write_photos(tmp_path, ["a.jpg", "b.jpg"]), fields={"label": [1, 0]}).select([1])
    sent = pickle.dumps(source)
    assert b"JFIF" not in sent
    assert_same(pickle.loads(sent)[0], source[0])


def test_a_loader_becomes_numpy_or_a_tf_dataset():
    loader = ip.Loader(small_source(), 8, transform=ip.chain(ip.random_flip(), ip.normalize()))
    dataset = loader.as_tf_dataset(3, 6)
    assert dataset.element_spec["image"] == tf.TensorSpec((8, 8, 8, 3), tf.float32) and len(dataset) == 3
    assert loader.as_tf_dataset().cardinality() == tf.data.INFINITE_CARDINALITY
    for step, from_tf, plain in zip(
        range(3, 6), dataset.as_numpy_iterator(), loader.as_numpy(3, 6), strict=True
    ):
        assert_same(from_tf, loader[step])
        assert_same(plain, loader[step])
        assert type(plain["image"]) is np.ndarray and plain["image"].flags.writeable


def test_an_evaluation_pass_keeps_its_mask():
    batches = ip.eval_batches(small_source(13), 8)
    for exported in (batches.as_numpy(), batches.as_tf_dataset().as_numpy_iterator()):
        assert [batch["mask"].sum() for batch in exported] == [8, 5]


def test_batches_are_reshaped_for_pmap():
    batch = ip.Loader(small_source(), 16)[0]
    sums = jax.pmap(lambda rows: rows["id"].sum())(ip.for_pmap(batch))
    np.testing.assert_array_equal(sums, np.reshape(batch["id"], (8, 2)).sum(axis=1))
    with pytest.raises(ValueError, match="multiple of 3"):
        ip.for_pmap(batch, 3)


def test_without_shuffling_every_epoch_is_in_order():
    loader = ip.Loader(small_source(10), 8, shuffle=False)
    assert loader[1]["id"].tolist() == [8, 9, 0, 1, 2, 3, 4, 5]
    with pytest.raises(ValueError, match="order"):
        iter(loader).set_state(iter(ip.Loader(loader.source, 8)).get_state())
