"""A data set's splits appear together or not at all."""

import logging
import pickle
import sys
import tomllib

import pytest

import input_pipeline as ip
from input_pipeline.__main__ import main
from input_pipeline.formats import image_contents
from input_pipeline.formats.image_files import pickled_with_files
from input_pipeline.io import paths
from input_pipeline.io.packages import require
from input_pipeline.store import beam
from input_pipeline.store.staging import StagingDir
from tests.helpers import ROOT, small_source, write_files
from tests.photos import write_classes


@pytest.fixture(params=["disk", "gs", "s3"])
def out(request, tmp_path):
    if request.param == "disk":
        return str(tmp_path / "out")
    request.getfixturevalue({"gs": "bucket", "s3": "s3_bucket"}[request.param])
    return f"{request.param}://bucket/out"


def write_splits(folder, per_class):
    for split in ("train", "test"):
        write_classes(folder / split, per_class=per_class)
    return folder


def sizes(out):
    return [len(ip.load(out, split)) for split in ("train", "test")]


def test_a_split_that_fails_publishes_none_and_loses_no_work(tmp_path, monkeypatch, out):
    photos = write_splits(tmp_path / "photos", 3)
    command = ["prepare", str(photos), "--out", out]
    (bad := photos / "test/cat/bad.jpg").write_bytes(b"no photo")
    with pytest.raises(SystemExit, match=r"(?s)bad\.jpg.*No split was published"):
        main(command)
    for load in (ip.load, ip.recipes.split_sources):
        with pytest.raises(ip.DataError, match=r"unfinished.*run it again"):
            load(out)
    bad.unlink()
    written, usual = [], StagingDir.write
    monkeypatch.setattr(
        StagingDir, "write", lambda self, *rest: written.append(self.store.name) or usual(self, *rest)
    )
    main(command)
    assert sizes(out) == [6, 6] and written == ["test"]

    write_splits(photos, 4)
    bad.write_bytes(b"no photo")
    with pytest.raises(SystemExit, match="No split was published"):
        main(command)
    assert sizes(out) == [6, 6]


def test_a_prepare_that_is_killed_between_two_manifests_is_refused_until_it_is_run_again(
    tmp_path, monkeypatch, out
):
    main(command := ["prepare", str(write_splits(tmp_path / "photos", 3)), "--out", out])
    write_splits(tmp_path / "photos", 4)
    manifests, usual = [], paths.write_file

    def interrupt_the_second(path, content):
        if path.name == "manifest.json":
            manifests.append(path)
            if len(manifests) == 2:
                raise KeyboardInterrupt
        usual(path, content)

    monkeypatch.setattr(paths, "write_file", interrupt_the_second)
    with pytest.raises(SystemExit, match="130"):
        main(command)
    with pytest.raises(ip.DataError, match=r"unfinished.*has not been replaced along with the other splits"):
        ip.load(out)
    main(command)
    assert sizes(out) == [8, 8] and paths.names_in(out) == ["test", "train"]
    assert not any(paths.names_in(f"{out}/{split}/.unfinished-store") for split in ("train", "test"))


@pytest.mark.parametrize("files", [["train/.lock"], ["train/.unfinished-store/x", "test/.lock"], [".lock"]])
def test_a_prepare_that_is_killed_as_it_starts_a_split_says_so(tmp_path, files):
    write_files(tmp_path / "out", dict.fromkeys(files, b""))
    with pytest.raises(ip.DataError, match="unfinished"):
        ip.load(tmp_path / "out")


def test_what_a_save_left_at_the_root_of_a_bucket_hides_no_split(tmp_path):
    small_source().save(f"memory:/{tmp_path}/train")
    paths.write_file(f"memory:/{tmp_path}/0-{'a' * 16}.bin", b"stray")
    assert len(ip.load(f"memory:/{tmp_path}")) == len(ip.load(f"memory://{tmp_path}")) == 40


def test_an_interrupted_save_says_so(tmp_path, out, small_shards):
    class Interrupted:
        def __len__(self):
            return 400

        def __getitem__(self, index):
            if index == 30:
                raise KeyboardInterrupt
            return {"x": index}

    with pytest.raises(KeyboardInterrupt):
        ip.as_source(Interrupted(), digest="v1").save(f"{out}/train")
    for address in (out, f"{out}/train"):
        with pytest.raises(ip.DataError, match="unfinished"):
            ip.load(address)


def test_a_beam_worker_holds_one_piece_of_its_input_at_a_time(tmp_path, monkeypatch, small_shards):
    files = map(image_contents.PhotoFile.at, map(str, sorted(write_classes(tmp_path / "photos").glob("*/*"))))
    pieces = list(image_contents.file_contents(list(files), image_contents.PhotoOptions(), origin="").pieces)
    staging, events = StagingDir(paths.as_path(f"memory:/{tmp_path}/out"), "plan"), []
    job = 0, beam._stage(staging, pickled_with_files, pieces)
    for owner, name in ((pickle, "loads"), (beam, "_run_piece")):
        usual = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda x, name=name, usual=usual: events.append(name) or usual(x))
    beam._run_job(job, staging)
    assert events == ["loads", "_run_piece"] * 3 and staging.finished()[0].shard["rows"] == 12


@pytest.mark.slow
def test_dataflows_packages_are_declared_and_checked_before_anything_is_uploaded(
    tmp_path, bucket, monkeypatch
):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras["beam"][0].startswith("apache-beam[gcp]")
    monkeypatch.setattr(logging.getLogger(), "handlers", [])  # Beam adds its own
    monkeypatch.setitem(sys.modules, "apache_beam.runners.dataflow.internal.apiclient", None)
    require.cache_clear()
    command = ["prepare", str(write_classes(tmp_path / "photos")), "--out", "gs://bucket/out", "--beam"]
    with pytest.raises(SystemExit, match=r"Dataflow.*pip install 'apache-beam\[gcp\]'"):
        main([*command, "--runner=DataflowRunner"])
    with pytest.raises(SystemExit, match="Unexpected pipeline runner"):
        main([*command, "--runner=Mistyped"])
    assert not bucket.find("bucket")
