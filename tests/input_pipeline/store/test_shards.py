import functools
import json
import logging
import pickle
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import input_pipeline as ip
from input_pipeline.__main__ import main
from input_pipeline.formats import image_contents
from input_pipeline.formats.image_files import PhotoFile, PhotoOptions, pickled_with_files, refuse_bad_files
from input_pipeline.store import columns
from input_pipeline.store.beam import on_beam
from input_pipeline.store.reading import damaged_files
from input_pipeline.store.shards import Chunk, Contents, Input
from input_pipeline.store.writing import Writers, write_store
from tests.helpers import ROOT, assert_same, random_images, small_source, write_files, write_idx
from tests.photos import write_classes
from tests.programs.pieces import failing_once


def shards(folder):
    return json.loads((folder / "manifest.json").read_text())["shards"]


@pytest.mark.parametrize("name", ["arrays_v1", "photos_v1"])
def test_the_digest_is_version_1s_however_the_rows_are_cut(tmp_path, small_shards, name):
    old = ip.load(ROOT / "tests/fixtures" / name)
    rows = (old.read(np.array([n]), list(old.info.fields)) for n in range(len(old)))
    contents = Contents([functools.partial(Chunk, row) for row in rows], len(old), {}, "")
    write_store(tmp_path / "new", name, Input("", lambda: contents))
    manifest = json.loads((ROOT / "tests/fixtures" / name / "manifest.json").read_text())
    content = {
        k: (v["shape"], v["dtype"], v["sha256"]) for k, v in manifest["fields"].items() if "path" not in k
    }
    assert len(shards(tmp_path / "new")) == len(old)
    assert ip.load(tmp_path / "new").digest == ip.hashing.digest_of(content)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=20)
@given(st.lists(st.text("aé", max_size=4), min_size=1, max_size=13), st.booleans(), st.data())
def test_any_rows_of_many_shards_read_back(tmp_path, monkeypatch, small_shards, names, joined, data):
    monkeypatch.setattr(columns, "_MAX_JOINED_BYTES", 10**9 * joined)
    source = ip.from_arrays({"image": random_images(len(names)), "name": names})
    source.save(tmp_path / "saved")
    ids = data.draw(st.lists(st.integers(0, len(names) - 1)))
    assert_same(ip.load(tmp_path / "saved")[ids], source[ids])


def test_a_changed_byte_is_found_and_a_short_shard_is_named(tmp_path, small_shards):
    small_source().save(folder := tmp_path / "saved")
    with (file := folder / shards(folder)[3]["file"]).open("r+b") as handle:
        handle.write(b"changed")
    assert damaged_files(folder) == [file.name]
    file.write_bytes(b"short")
    with pytest.raises(ip.DataError, match=file.name):
        ip.load(folder)


@pytest.mark.parametrize("out", [None, "{}/out", "gs://bucket/out"])
def test_an_interrupted_prepare_resumes_from_its_shards(tmp_path, monkeypatch, request, small_shards, out):
    if out and out.startswith("gs"):
        request.getfixturevalue("bucket")
    photos, checked = write_classes(tmp_path / "photos", per_class=20), []
    write_files(photos, {"cat/bad.jpg": b"no photo"})
    expected = ip.load(photos, skip_bad_files=True)
    shutil.rmtree(tmp_path / "cache")

    def check(options, files, fields, usual=image_contents.checked_photos):
        checked.append(files)
        if len(checked) == 9 and is_first:
            raise KeyboardInterrupt
        return usual(options, files, fields)

    monkeypatch.setattr(image_contents, "checked_photos", check)
    command = ["prepare", str(photos), "--skip-bad-files", *(["--out", out.format(tmp_path)] if out else [])]
    with pytest.raises(SystemExit, match="130"):
        is_first = True
        main(command)
    if out:
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)  # another machine goes on
    is_first, checked[:] = False, []
    main(command)
    assert 0 < len(checked) <= 7  # of 11
    source = ip.load(out.format(tmp_path)) if out else ip.load(photos, skip_bad_files=True)
    assert (source.digest, source.info.skipped) == (expected.digest, expected.info.skipped)
    checked.clear()
    main(command)
    assert not checked and not list(tmp_path.rglob(".unfinished-store"))


def test_a_transient_fault_is_not_remembered_and_readers_do_not_wait_for_a_writer(tmp_path, small_shards):
    small_source().save(address := f"memory:/{tmp_path}/set")
    faults, made = [{0: "busy"}, {}], []

    def piece(number):
        made.append(number)
        assert len(ip.load(address)) == 40
        return Chunk({"x": np.array([number])}, faults.pop(0) if number == 2 else {})

    def write():
        refuse = functools.partial(refuse_bad_files, PhotoOptions(), 4)
        contents = Contents([functools.partial(piece, n) for n in range(4)], 4, {}, "", check_faults=refuse)
        write_store(ip.support.as_path(address), "x", Input("stamp", lambda: contents))

    with pytest.raises(ip.DataError, match="busy"):
        write()
    write()
    assert made[4:] == [0, 2] and len(ip.load(address)) == 4


def test_a_copy_keeps_its_slices_and_is_made_once(tmp_path, capsys):
    write_files(photos := write_classes(tmp_path / "photos"), {"cat/bad.jpg": b"no photo"})
    main(["prepare", str(photos), "--skip-bad-files", "--out", str(tmp_path / "old")])
    small_source().save(tmp_path / "new/test")
    main(command := ["prepare", str(tmp_path / "old"), "--out", str(tmp_path / "new")])
    for split in ("train", "train[:7]", "train[7:]"):
        assert ip.load(tmp_path / "new", split).digest == ip.load(tmp_path / "old", split).digest
    before = (tmp_path / "new/train/manifest.json").stat()
    main(command)
    assert (tmp_path / "new/train/manifest.json").stat().st_mtime_ns == before.st_mtime_ns
    assert "also holds test" in capsys.readouterr().out


def test_shards_of_another_input_are_not_used(tmp_path, small_shards):
    def write(stamp, last):
        pieces = [*(functools.partial(Chunk, {"x": np.array([stamp])}) for _ in range(8)), last]
        write_store(tmp_path / "out", "x", Input(stamp, lambda: Contents(pieces, 9, {}, "")))

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write("old", interrupt)
    write("new", functools.partial(Chunk, {"x": np.array(["new"])}))
    assert ip.load(tmp_path / "out").column("x").tolist() == ["new"] * 9


def test_out_gives_what_each_kind_of_input_gives(tmp_path):
    write_idx(tmp_path / "default")
    np.save(tmp_path / "deep.npy", random_images(9).astype(np.uint16))
    write_files(
        listed := write_classes(tmp_path / "listed"), {"metadata.csv": b"file_name,age\ncat/0.jpg,3\n"}
    )
    inputs = {"mnist": {}, tmp_path / "deep.npy": {"pixel_range": (0, 999)}, listed: {}}
    for number, (name, options) in enumerate({**inputs, ROOT / "tests/fixtures/photos_v1": {}}.items()):
        flags = ["--pixel-range", "0", "999"] if options else []
        main(["prepare", str(name), "--out", str(out := tmp_path / f"out{number}"), *flags])
        ours, theirs = ip.load(out), ip.load(name, **options)
        assert (ours.digest, ours.info.fields) == (theirs.digest, theirs.info.fields)
        assert ours.info.pixel_range == theirs.info.pixel_range
    assert ip.load(tmp_path / "out0", "test").digest == ip.load("mnist", "test").digest


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--beam"], "Give --out"),
        (["--out", "x", "--beam", "--store-size=9"], "Put --store-size before"),
        (["--out", "x", "--split", "train[:5]"], "whole splits"),
        (["--out", str(ROOT / "tests/fixtures/arrays_v1")], "a single store"),
    ],
)
def test_prepare_refuses_flags_that_do_not_fit(flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["prepare", "mnist", *flags])


def test_pieces_for_other_machines_carry_their_files(tmp_path):
    files = [*map(str, write_classes(tmp_path / "photos").glob("*/*")), str(tmp_path / "gone.jpg")]
    (piece,) = image_contents.file_contents(list(map(PhotoFile.at, files)), PhotoOptions(), origin="").pieces
    here, sent = piece(), pickled_with_files(piece)
    shutil.rmtree(tmp_path / "photos")
    remote = pickle.loads(sent)()
    assert remote.rows["image"].tolist() == here.rows["image"].tolist() and remote.faults == here.faults != {}


@pytest.mark.slow
def test_beams_processes_give_the_digest_of_threads_though_a_piece_fails(tmp_path, small_shards, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(logging.getLogger(), "handlers", [])  # Beam adds its own
    photos = ip.load(write_classes(tmp_path / "photos"))
    pieces = [
        functools.partial(failing_once, photos, range(n, n + 3), tmp_path, n == 6) for n in (0, 3, 6, 9)
    ]
    found = Input("stamp", lambda: Contents(pieces, 12, photos.info.label_names, ""))
    write_store(tmp_path / "beam", "photos", found, on_beam(["--direct_num_workers=2"]))
    assert (tmp_path / "failed").exists() and len(list(tmp_path.glob("process-*"))) == 3
    write_store(tmp_path / "threads", "photos", found, Writers())
    assert shards(tmp_path / "beam") == shards(tmp_path / "threads")
    assert ip.load(tmp_path / "beam").digest == photos.digest
