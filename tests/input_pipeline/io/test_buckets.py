"""Data sets, stores and positions in an emulated bucket."""

import shutil

import pytest

import input_pipeline as ip
from tests.buckets import refusing
from tests.helpers import assert_same, small_source


def test_splits_saved_to_a_bucket_feed_a_new_host(bucket, tmp_path):
    for split, count in (("train", 40), ("test", 9)):
        small_source(count).save(f"gs://bucket/set/{split}")
    shutil.rmtree(tmp_path / "cache")
    data = ip.recipes.classification("gs://bucket/set", batch_size=8)
    assert data.train.source.digest == small_source().digest and len(data.eval("test").source) == 9
    small_source(7).save(tmp_path / "other")
    bucket.put(f"{tmp_path}/other/*", "bucket/set/test/")
    assert len(ip.load("gs://bucket/set", "test", check_input=False)) == 9
    assert len(ip.load("gs://bucket/set", "test")) == 7
    with pytest.raises(ip.DataError, match="no saved store"):
        ip.load("gs://bucket/nothing")


def test_a_position_is_saved_to_a_bucket(bucket, tmp_path):
    loader = ip.Loader(small_source(), 8)
    loader.iterate(7).save("gs://bucket/run/position.json")
    shutil.rmtree(tmp_path / "cache")
    (batches := iter(loader)).restore("gs://bucket/run/position.json")
    assert batches.get_state()["step"] == 7 and bucket.find("bucket") == ["bucket/run/position.json"]
    with pytest.raises(FileNotFoundError, match=r"gs://bucket/run/other\.json"):
        batches.restore("gs://bucket/run/other.json")


@pytest.mark.slow
def test_data_dir_may_be_a_bucket_which_is_read_once(tfds_dir, bucket):
    for name in ("pets", "mnist"):
        bucket.put(f"{tfds_dir / name}/", f"bucket/data/{name}/", recursive=True)
    bucket.put(f"{tfds_dir.parent}/files/mnist/", "bucket/files/", recursive=True)
    wanted = [("pets", "gs://bucket/data"), ("mnist", "gs://bucket/data/"), ("mnist", "gs://bucket/files")]
    for _ in range(2):
        for name, address in wanted:
            assert ip.load(name, data_dir=address).digest == ip.load(name, data_dir=tfds_dir).digest
        assert len(ip.load("gs://bucket/data/pets/1.0.0")) == 30
        for name in bucket.find("bucket"):
            bucket.rm_file(name)


def test_a_host_sees_a_split_that_another_saved_later(bucket, tmp_path, monkeypatch):
    small_source().save("gs://bucket/set/train")
    with monkeypatch.context() as another_host:
        another_host.setenv("INPUT_PIPELINE_CACHE", str(tmp_path / "other"))
        small_source(6).save("gs://bucket/set/test")
    assert len(ip.recipes.classification("gs://bucket/set", batch_size=8).eval("test").source) == 6
    bucket.rm_file("bucket/set/test/manifest.json")
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(ip.DataError, match="set/test is damaged"):
        ip.recipes.classification("gs://bucket/set")


def test_a_damaged_copy_is_fetched_again_and_a_refused_save_leaves_none(bucket, monkeypatch):
    small_source().save("gs://bucket/set")
    next(ip.load("gs://bucket/set").info.store.glob("*.bin")).write_bytes(b"cut")
    assert_same(ip.load("gs://bucket/set")[:], small_source()[:])

    def refuse_manifests(path, source=None):
        if path.name == "manifest.json":
            raise ip.DataError("Forbidden")

    monkeypatch.setattr("input_pipeline.store.writing.buckets.publish_file", refuse_manifests)
    with pytest.raises(ip.DataError):
        small_source().save("gs://bucket/other")
    with pytest.raises(ip.DataError, match="no saved store"):
        ip.load("gs://bucket/other")


def test_a_refusal_is_not_taken_for_absence(bucket, tmp_path, caplog):
    small_source().save("gs://bucket/set/train")
    ip.load("gs://bucket/set")
    with refusing("set"):
        assert len(ip.load("gs://bucket/set")) == 40 and "Forbidden" in caplog.text
        with pytest.raises(ip.DataError, match="Forbidden"):  # it must not make up a test split
            ip.recipes.classification("gs://bucket/set")
        shutil.rmtree(tmp_path / "cache")
        for ask in (ip.load, small_source().save, iter(ip.Loader(small_source(), 8)).restore):
            with pytest.raises(ip.DataError, match=r"Could not reach gs://bucket/set.*Forbidden"):
                ask("gs://bucket/set")


def test_saving_to_a_bucket_never_replaces_a_users_manifest(bucket):
    bucket.pipe_file("bucket/mine/manifest.json", b"{}")
    with pytest.raises(ValueError, match="other than a store"):
        small_source().save("gs://bucket/mine")
    assert bucket.cat_file("bucket/mine/manifest.json") == b"{}"
