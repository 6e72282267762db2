"""Data sets, stores and positions in emulated buckets."""

import shutil

import pytest

import input_pipeline as ip
from input_pipeline.__main__ import main
from input_pipeline.io import paths
from tests.buckets import refusing
from tests.helpers import assert_same, small_source
from tests.photos import write_classes


def test_splits_saved_to_a_bucket_feed_a_new_host(any_bucket, tmp_path):
    root, client = any_bucket
    for split, count in (("train", 40), ("test", 9)):
        small_source(count).save(f"{root}/set/{split}")
    shutil.rmtree(tmp_path / "cache")
    data = ip.recipes.classification(f"{root}/set", batch_size=8)
    assert data.train.source.digest == small_source().digest and len(data.eval("test").source) == 9
    small_source(7).save(tmp_path / "other")
    client.put(f"{tmp_path}/other/*", "bucket/set/test/")
    assert len(ip.load(f"{root}/set", "test", check_input=False)) == 9
    assert len(ip.load(f"{root}/set", "test")) == 7
    with pytest.raises(ip.DataError, match="no saved store"):
        ip.load(f"{root}/nothing")


def test_prepared_photos_stream_through_obstore(any_bucket, tmp_path):
    root, client = any_bucket
    local = ip.load(photos := write_classes(tmp_path / "photos"))
    main(["prepare", str(photos), "--out", f"{root}/my set #1"])
    assert [name.rpartition(".")[2] for name in client.find("bucket")] == ["bin", "json"]
    source = ip.load(ip.support.as_path(root) / "my set #1", cache_limit=0)
    assert str(source.info.store) == f"{root}/my set #1/train"
    assert_same(*(ip.Loader(each, 8, transform=ip.resize(16))[0] for each in (source, local)))
    assert source.remotes[0]._reader()._fetcher._client_has_worked


def test_a_position_is_saved_to_a_bucket(any_bucket):
    root, client = any_bucket
    loader = ip.Loader(small_source(), 8)
    loader.iterate(7).save(f"{root}/run/position.json")
    (batches := iter(loader)).restore(f"{root}/run/position.json")
    assert batches.get_state()["step"] == 7 and client.find("bucket") == ["bucket/run/position.json"]
    with pytest.raises(FileNotFoundError, match=rf"{root}/run/other\.json"):
        batches.restore(f"{root}/run/other.json")


def test_files_are_written_read_listed_and_removed_alike_everywhere(any_bucket, tmp_path):
    (tmp_path / "folder").mkdir()
    for address in (f"{any_bucket[0]}/folder", f"memory:/{tmp_path}", tmp_path / "folder"):
        folder = ip.support.as_path(address)
        assert ip.support.read_file(folder / "a") is None and ip.support.names_in(folder / "none") == []
        ip.support.write_file(f"{address}/a", b"content")
        assert ip.support.read_file(folder / "a") == b"content" and ip.support.names_in(address) == ["a"]
        with pytest.raises(FileExistsError):
            ip.support.write_file(folder / "a", b"other", replace=False)
        assert ip.support.read_file(folder / "a") == b"content" and ip.support.names_in(address) == ["a"]
        for _ in range(2):
            ip.support.remove_file(f"{address}/a")
        assert ip.support.read_file(folder / "a") is None


@pytest.mark.parametrize("content", [b"a\r", b"a\n", b"a\r\n", b"\r", b""])
def test_a_file_keeps_its_last_bytes_in_a_bucket(any_bucket, content):
    ip.support.write_file(f"{any_bucket[0]}/file", content)
    assert ip.support.read_file(f"{any_bucket[0]}/file") == content


@pytest.mark.parametrize(
    ("address", "message"),
    [
        *((text, "mistyped") for text in ("gs:/b", "s3:b/c", "gs//b", " gs://b")),
        ("gs://", "Write it like"),
        ("gs://b/../c", "no '..'"),
        ("gss://b", "scheme"),
    ],
)
def test_a_malformed_address_is_refused(address, message):
    for use in (ip.load, small_source().save):
        with pytest.raises(ValueError, match=message):
            use(address)


def test_a_store_is_not_saved_where_it_would_hide_splits_or_be_hidden(any_bucket, tmp_path):
    for root in (any_bucket[0], tmp_path):
        small_source().save(f"{root}/splits/train")
        with pytest.raises(ValueError, match="other than a store"):
            small_source().save(f"{root}/splits")
        small_source().save(f"{root}/single")
        with pytest.raises(ValueError, match="is itself a store"):
            small_source().save(f"{root}/single/train")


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

    def refuse_manifests(path, content, usual=paths.write_file):
        if path.name == "manifest.json":
            raise ip.DataError("Forbidden")
        usual(path, content)

    monkeypatch.setattr(paths, "write_file", refuse_manifests)
    with pytest.raises(ip.DataError):
        small_source().save("gs://bucket/other")
    with pytest.raises(ip.DataError, match="unfinished"):
        ip.load("gs://bucket/other")


def test_a_refusal_is_not_taken_for_absence(bucket, tmp_path, caplog):
    small_source().save("gs://bucket/set/train")
    ip.load("gs://bucket/set")
    with refusing("set"):
        assert len(ip.load("gs://bucket/set")) == 40 and "Forbidden" in caplog.text
        for split in ("test", "all"):
            with pytest.raises(ip.DataError, match="Forbidden"):
                ip.load("gs://bucket/set", split)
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
