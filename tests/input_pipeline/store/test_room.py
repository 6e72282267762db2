"""A store that will not fit is refused before it is written."""

import shutil

import pytest

import input_pipeline as ip
from tests.helpers import assert_same, random_images, small_source, write_files, write_idx
from tests.photos import encoded


@pytest.fixture
def sources(tmp_path, request):
    """Returns each way to make a new store. The first class's photos are much smaller than the rest."""
    write_idx(tmp_path / "default", count=2000)
    small, large = (encoded(random_images(1, (side, side, 3))[0]) for side in (8, 200))
    write_files(
        tmp_path / "photos", {f"{n // 130}/{n}.jpg": large if n >= 130 else small for n in range(260)}
    )
    return {
        "arrays": lambda: ip.load("mnist"),
        "generated": lambda: ip.pathfinder(32, level="easy", size=300),
        "photos": lambda: ip.load(tmp_path / "photos"),
        "smaller photos": lambda: ip.load(tmp_path / "photos", store_size=32),
        "TFDS": lambda: ip.load("pets", data_dir=request.getfixturevalue("tfds_dir")),
    }


def leave_free(monkeypatch, free, total=10**12):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (total, total - free, free))


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.rglob("*.bin"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["arrays", "generated", "photos", "smaller photos", "TFDS"])
def test_preparing_and_saving_need_about_what_they_write(sources, kind, tmp_path, monkeypatch):
    needed = bytes_in((source := sources[kind]()).info.store)
    leave_free(monkeypatch, needed * 2 // 3)
    with pytest.raises(ip.DataError, match=r"needs about .*B free.*choose a folder on a larger disk"):
        source.save(tmp_path / "saved")
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(ip.DataError, match=r"needs about .*B free.*INPUT_PIPELINE_CACHE") as refusal:
        sources[kind]()
    assert kind == "TFDS" or ("store_size" in str(refusal.value)) == ("photos" in kind)
    assert not list(tmp_path.rglob("*.partial")) and not bytes_in(tmp_path)
    leave_free(monkeypatch, needed * 5 // 4)
    sources[kind]().save(tmp_path / "saved")


def test_a_few_large_photos_that_will_be_shrunk_do_not_count_at_their_full_size(tmp_path, monkeypatch):
    small, large = (encoded(random_images(1, (side, side, 3))[0]) for side in (32, 600))
    write_files(tmp_path / "photos", {f"a/{n:02}.jpg": large if n % 8 == 3 else small for n in range(40)})
    needed = bytes_in(ip.load(tmp_path / "photos", store_size=32).info.store)
    shutil.rmtree(tmp_path / "cache")
    leave_free(monkeypatch, needed * 2)
    assert len(ip.load(tmp_path / "photos", store_size=32)) == 40


def test_a_store_in_a_bucket_is_copied_if_it_fits_and_else_streamed(bucket, tmp_path, monkeypatch, caplog):
    small_source().save("gs://bucket/set")
    (needed,) = (entry["size"] for entry in bucket.ls("bucket/set", detail=True) if ".bin" in entry["name"])
    leave_free(monkeypatch, needed - 1)
    assert_same(ip.load("gs://bucket/set")[:], small_source()[:])
    assert not bytes_in(tmp_path / "cache") and "so it is streamed" in caplog.text
    leave_free(monkeypatch, needed)
    assert len(ip.load("gs://bucket/set")) == 40 and bytes_in(tmp_path / "cache") == needed


def test_a_mount_that_reports_no_size_is_trusted(tmp_path, monkeypatch):
    leave_free(monkeypatch, 0, total=0)
    small_source().save(tmp_path / "saved")
    assert len(ip.load(tmp_path / "saved")) == 40
