import numpy as np
import pytest
import tensorflow_datasets as tfds

import input_pipeline as ip
from tests.helpers import python, random_images
from tests.tfds_folders import plain, write_custom, write_pets

pytestmark = pytest.mark.usefixtures("no_network")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mnist", "cifar10", "cifar100"])
@pytest.mark.parametrize("split", ["train", "train[13%:77%]", "test[-4:]+train[:5]"])
def test_either_kind_of_files_gives_what_tfds_gives(tfds_dir, name, split):
    theirs = next(plain(tfds_dir, name, split).batch(1000).as_numpy_iterator())
    sources = [ip.load(name, split, data_dir=folder) for folder in (tfds_dir, tfds_dir.parent / "files")]
    assert (
        sources[0].digest == sources[1].digest and sources[0].info.class_names == sources[1].info.class_names
    )
    for field, values in sources[0][:].items():
        np.testing.assert_array_equal(values, theirs[field])


@pytest.mark.slow
def test_many_shards_of_photos_keep_their_order_and_fixed_shape_fields(tfds_dir):
    source, theirs = ip.load("pets", "train[20%:]", data_dir=tfds_dir), plain(tfds_dir, "pets", "train[20%:]")
    assert set(source.info.fields) == {"image", "label", "file_name", "source_id", "traits/weight"}
    assert source.info.class_names == ["cat", "dog", "eel"]
    for row, (ours, example) in enumerate(zip(source, theirs.as_numpy_iterator(), strict=True)):
        assert (ours["source_id"], ours["label"]) == (example["id"], example["label"])
        assert ours["file_name"] == source.paths(row) == example["file_name"].decode()
        assert np.abs(ours["image"].astype(int) - example["image"]).mean() < 2
    data = ip.recipes.classification("pets", data_dir=tfds_dir, batch_size=8, image_size=16)
    assert data.eval_splits == ("validation", "test") and data.train[0]["traits/weight"].shape == (8,)


def test_a_name_with_a_version_keeps_the_text_field(tfds_dir):
    source = ip.load("cifar10:3.*.*", "test", data_dir=tfds_dir)
    assert (
        source.column("source_id")[0] == next(iter(plain(tfds_dir, "cifar10", "test")))["id"].numpy().decode()
    )
    assert set(ip.Loader(source, 8)[0]) == {"image", "label", "id"}


def test_pathfinder_needs_no_builder_and_loses_only_its_empty_file(tfds_dir):
    by_name, by_path = (
        ip.load("pathfinder32", "easy", data_dir=tfds_dir),
        ip.load(tfds_dir / "pathfinder32/1.0.0", "easy"),
    )
    assert len(by_name) == 39 and len(by_name.info.skipped) == 1 and by_name.digest == by_path.digest
    assert {x.tobytes() for x in by_name[:]["image"]} < {x.tobytes() for x in random_images(40, (32, 32))}


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_configs_versions_and_other_field_names(tmp_path, file_format):
    features = {
        "photo": tfds.features.Image(shape=(8, 8, 3)),
        "kind": tfds.features.ClassLabel(num_classes=2),
    }
    options = {"config": "small", "supervised_keys": ("photo", "kind"), "file_format": file_format}
    for version, count in (("1.2.0", 3), ("1.10.0", 4)):
        examples = [(n, {"photo": image, "kind": n % 2}) for n, image in enumerate(random_images(count))]
        write_custom(tmp_path, "things", features, {"valid": examples}, version=version, **options)
    names = ["things", "things/small", "things/small:1.2.0", "things:1.2.*"]
    sources = [ip.load(name, "valid", data_dir=tmp_path) for name in names]
    assert list(map(len, sources)) == [4, 4, 3, 3] and set(sources[0].info.fields) == {"image", "label"}


@pytest.mark.slow
def test_only_the_first_run_imports_tensorflow_and_it_is_silent(tfds_dir, monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)
    program = "import sys, input_pipeline as ip\n"
    program += "[ip.load(name, 'test', data_dir=sys.argv[1]) for name in ('pets', 'mnist')]\n"
    program += "print(any(name.startswith('tensorflow') for name in sys.modules))"
    first, second = python("-c", program, tfds_dir), python("-c", program, tfds_dir)
    assert (first.stdout, second.stdout) == ("True\n", "False\n")
    assert all(line.startswith(("Decoding", "Checking")) for line in first.stderr.splitlines() if line)


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("oxford_flowers", ValueError, "Did you mean 'oxford_flowers102'"),
        ("imdb_reviews", ip.DataError, "not an image data set"),
        ("celeb_a_hq", ip.DataError, "needs a manual download, into .*downloads/manual"),
        ("imagenette/17px", ValueError, "Did you mean '160px'"),
        ("cifar10:9.0.0", ValueError, "TFDS has no cifar10:9.0.0"),
    ],
)
def test_a_name_that_cannot_be_loaded_says_why(name, error, message):
    with pytest.raises(error, match=message):
        ip.load(name)


def test_tfds_prepares_what_is_not_on_disk(tmp_path):
    class Homemade(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return self.dataset_info_from_configs(
                features=tfds.features.FeaturesDict({"image": tfds.features.Image()})
            )

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield from enumerate({"image": image} for image in random_images(3))

    assert len(ip.load("homemade", data_dir=tmp_path)) == 3 and (tmp_path / "homemade/1.0.0").is_dir()


@pytest.mark.parametrize("keep", [0, 50])
def test_a_damaged_shard_is_named(tmp_path, keep):
    shard = min(write_pets(tmp_path, count=14).glob("*train*00003-of*"))
    shard.write_bytes(shard.read_bytes()[:keep])
    with pytest.raises(ip.DataError, match=shard.name):
        ip.load("pets", data_dir=tmp_path)
