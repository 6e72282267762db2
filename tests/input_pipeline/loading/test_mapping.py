"""`Source.map`: what it stores, what it refuses, and how it continues."""

import argparse
import functools
import json
import pathlib
import signal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import input_pipeline as ip
from input_pipeline.loading.fingerprint import fingerprint
from input_pipeline.sources.holdout import with_group
from input_pipeline.sources.source import WithInfo
from tests import clusters
from tests.forks import forked
from tests.helpers import assert_same, random_images, small_source
from tests.photos import encoded, scene, write_classes, write_masks
from tests.programs import mapping as program

IDS = np.arange(100)


def doubled(batch):
    return {"x": 2 * np.asarray(batch["id"])}


def named_source():
    arrays = {"image": random_images(100), "label": IDS % 3, "patient": IDS // 4}
    arrays |= {"caption": [f"text {n}" for n in IDS], "texts": [["a", str(n)][: n % 3] for n in IDS]}
    return with_group(ip.from_arrays(arrays, class_names=["ant", "bee", "cow", "doe"]), "patient")


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_jitted_function_compiles_once_and_its_splits_load(tmp_path):
    traces = []

    @jax.jit
    def encode(batch):
        traces.append(batch["image"].shape)
        return {"features": batch["image"].max(axis=(1, 2)).astype(jnp.bfloat16)}

    sources = {"train": small_source(100), "test": small_source(5, seed=1)}
    for split, source in sources.items():
        new = source.map(encode, tmp_path / "features" / split, transform=ip.center_crop(4), batch_size=16)
        loaded = ip.load(tmp_path / "features", split=split)
        assert (list(new.info.fields), new.digest) == (["features"], loaded.digest)
        assert loaded.column("features").dtype == jnp.bfloat16
        expected = source.column("image")[:, 2:6, 2:6].max(axis=(1, 2))
        np.testing.assert_array_equal(loaded.column("features").astype(np.uint8), expected)
    assert traces == [(16, 4, 4, 3)]


def test_the_digest_does_not_depend_on_the_batch_size(tmp_path):
    digests = {small_source(100).map(doubled, tmp_path / str(n), batch_size=n).digest for n in (8, 24, 256)}
    assert len(digests) == 1


@pytest.mark.parametrize("function", [doubled, lambda batch: {**batch, **doubled(batch)}])
def test_kept_fields_are_the_sources(function, tmp_path):
    source, keep = named_source(), ("label", "caption", "texts", "patient")
    new = source.map(function, tmp_path / "new", batch_size=8, keep=keep)
    for name in keep:
        assert new.info.fields[name] == source.info.fields[name]
        assert new.column(name).tolist() == source.column(name).tolist()
    assert (new.info.class_names, new.info.group) == (source.info.class_names, "patient")
    assert not new.info.fields.keys() & {"id", "source_id", "mask"}


def test_photos_and_their_label_maps_can_be_kept(tmp_path):
    source = ip.load(write_masks(tmp_path / "masks"), split="train")
    options = {"transform": ip.resize(8), "batch_size": 8}
    new = source.map(doubled, tmp_path / "new", keep=["image", "segmentation"], **options)
    assert (new.info.roles, new.info.label_names) == (source.info.roles, source.info.label_names)
    assert_same(new[3], source[3] | {"x": 6})
    with pytest.raises(ValueError, match="Keep 'image' too"):
        source.map(doubled, tmp_path / "new", keep="segmentation", **options)


def test_roles_and_the_pixel_range_follow_unchanged_fields(tmp_path):
    arrays = {"image": random_images(9), "target": random_images(9, seed=1), "boxes": np.ones((9, 4))}
    source = ip.from_arrays(arrays, roles={"target": "image", "boxes": "tensor"}, pixel_range=(0, 200))
    new = source.map(dict, tmp_path / "all", batch_size=8)
    assert (new.info.roles, new.info.pixel_range) == (source.info.roles, (0, 200))
    new = source.map(doubled, tmp_path / "some", batch_size=8, keep=["target", "boxes"])
    assert (new.info.roles, new.info.pixel_range) == ({"boxes": "tensor"}, None)
    assert ip.Loader(new, 8)[0]["target"].shape == (8, 8, 8, 3)


def test_a_users_object_is_mapped(tmp_path):
    examples = [{"image": encoded(scene(20 + n)), "label": n % 2, "caption": str(n)} for n in range(20)]
    source = ip.as_source(examples, mixed_sizes=True, class_names=["a", "b"])
    new = source.map(doubled, tmp_path / "new", transform=ip.resize(8), batch_size=8, keep=source.info.fields)
    assert_same(new[19], source[19] | {"x": 38})
    assert new.info.class_names == ["a", "b"]


def test_class_names_follow_only_a_label_that_is_unchanged(tmp_path):
    def info_after(function, source=None):
        return (source or named_source()).map(function, tmp_path / "new", batch_size=8).info

    passed = info_after(jax.jit(lambda batch: {"label": batch["label"], "patient": batch["patient"]}))
    assert (passed.class_names, passed.group) == (["ant", "bee", "cow", "doe"], "patient")
    strings = small_source(4).with_columns(label=["b", "a", "c", "a"])
    assert info_after(dict, strings).class_names == ["a", "b", "c"]
    changed = info_after(lambda batch: {"label": jnp.where(batch["id"] == 98, 0, batch["label"])})
    assert (changed.class_names, changed.group) == (["0", "1", "2"], None)
    assert info_after(doubled).class_names is None


def test_a_function_may_reuse_its_memory_and_return_text(tmp_path):
    buffer = np.zeros(8, np.int64)

    def function(batch):
        buffer[:] = batch["id"]
        return {"x": buffer, "text": [f"n{n}" for n in buffer], "texts": [["a"] * (n % 3) for n in buffer]}

    new = small_source(100).map(function, tmp_path / "new", batch_size=8)
    np.testing.assert_array_equal(new.column("x"), IDS)
    assert new[50] == {"x": 50, "text": "n50", "texts": ("a", "a")}


def test_random_steps_store_the_draws_of_the_seed_and_say_so(tmp_path, caplog):
    source = small_source(8)
    source.map(dict, tmp_path / "new", transform=ip.center_crop(4), batch_size=8)
    assert not caplog.text
    options = {"transform": ip.random_crop(4), "batch_size": 8, "seed": 3}
    new = source.map(dict, tmp_path / "new", **options)
    assert "one draw for each example, that of seed=3" in caplog.text
    np.testing.assert_array_equal(
        new.column("image"), next(iter(ip.eval_batches(source, **options)))["image"]
    )


def test_padding_may_be_nan(tmp_path):
    new = small_source(5).map(lambda batch: {"x": 1 / batch["mask"]}, tmp_path / "new", batch_size=8)
    assert new.column("x").tolist() == [1] * 5


@pytest.mark.parametrize(
    ("function", "keep", "message"),
    [
        (lambda b: b["id"], (), "must return a dict"),
        (lambda b: {"x": {"y": b["id"]}}, (), "returned a dict as 'x'"),
        (lambda b: {"id": b["id"]}, (), "no field to store"),
        (lambda b: {"x": 1.0}, (), r"shape \(\) for a batch of 8"),
        (lambda b: {"x": np.asarray(b["id"])[b["mask"]]}, (), r"shape \(4,\) for a batch of 8"),
        (lambda b: {"x": np.zeros((8, 1 + int(b["id"][0]) // 48))}, (), "starts at example 48"),
        (lambda b: {"x": (1 / (b["id"] - 77)).astype(jnp.bfloat16)}, (), "infinity in 'x' for example 77"),
        (lambda b: {"x": [None] * 8}, (), "A store holds numbers"),
        (lambda b: {"mask": b["image"]}, (), "reserved"),
        (lambda b: {name: values[::-1] for name, values in b.items()}, (), "in the batch's order"),
        (lambda b: {"label": b["label"] + 1}, "label", "with other values"),
        (doubled, "lable", "Did you mean 'label'"),
        ("features", (), "takes a function"),
    ],
)
def test_a_refusal_keeps_the_store_that_was_there(function, keep, message, tmp_path):
    small_source(3).save(tmp_path / "new")
    with pytest.raises((ValueError, ip.DataError), match=message):
        small_source(100).map(function, tmp_path / "new", batch_size=8, keep=keep)
    assert_same(ip.load(tmp_path / "new")[:], small_source(3)[:])


def test_an_early_failure_leaves_nothing_and_is_the_functions_own(tmp_path):
    with pytest.raises(FileNotFoundError):
        small_source().map(lambda batch: np.load(tmp_path / "weights.npy"), tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_source_is_not_mapped_onto_its_own_files(tmp_path):
    small_source().save(tmp_path / "store")
    (tmp_path / "link").symlink_to(tmp_path / "store")
    source = ip.concat(small_source(), ip.load(tmp_path / "store").select("[5:]"))
    with pytest.raises(ValueError, match="store that this source reads"):
        source.with_columns(weight=np.ones(75)).map(doubled, tmp_path / "link")
    photos = write_classes(tmp_path / "photos")
    with pytest.raises(ValueError, match="something other than a store"):
        ip.load(photos).map(doubled, photos, transform=ip.resize(8))


def test_a_finished_store_is_computed_again(tmp_path):
    settings = [0]
    for settings[0] in (1, 2):
        new = small_source(100).map(
            lambda b: {"x": (b["id"] == 50) * settings[0]}, tmp_path / "new", batch_size=8
        )
        assert new[50]["x"] == settings[0]


class Job:
    """A function that is stopped at its eleventh call. What its methods assign is not in its fingerprint."""

    def __init__(self, folder):
        self.folder, self.offset, self.first_changed, self.error, self.firsts = folder, 0, 0, None, []

    def __call__(self, batch):
        self.firsts.append(int(batch["id"][0]))
        if self.error and len(self.firsts) == 11:
            raise self.error
        ids = np.asarray(batch["id"])
        return {"x": ids + self.offset * (ids >= self.first_changed), "label": batch["label"]}

    def run(self, source=None, **options):
        self.firsts.clear()
        options = {"batch_size": 8, "keep": "caption"} | options
        return (source or named_source()).map(self, self.folder, **options)

    def change(self, offset, first_changed=0):
        self.offset, self.first_changed = offset, first_changed

    def stop(self, error=RuntimeError, **options):
        self.error = error
        with pytest.raises(error):
            self.run(**options)
        self.error = None
        return self


CONTINUED = [0, 32, 64, 72, 80, 88, 96]  # One batch of each finished shard, and then the rest.


@pytest.mark.parametrize("error", [RuntimeError, OSError, KeyboardInterrupt])
def test_it_continues_after_an_error(error, tmp_path):
    whole = Job(tmp_path / "new")
    whole.run()
    whole.folder = whole.folder.rename(tmp_path / "whole")
    job = Job(tmp_path / "new").stop(error)
    assert job.run().info.class_names == named_source().info.class_names
    assert (job.firsts, whole.firsts) == (CONTINUED, list(range(0, 100, 8)))
    assert files_of(job.folder) == files_of(whole.folder)


@pytest.mark.parametrize("first_changed", [0, 32])
def test_other_rows_from_the_same_code_start_afresh(first_changed, tmp_path, caplog):
    job = Job(tmp_path / "new").stop()
    job.change(1e-9, first_changed)
    np.testing.assert_array_equal(job.run().column("x"), IDS + 1e-9 * (first_changed <= IDS))
    assert "gave other rows" in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        lambda source: {"keep": ()},
        lambda source: {"seed": 1},
        lambda source: {"transform": ip.center_crop(4)},
        lambda source: {"source": source.select(np.r_[0:12, 13, 12, 14:100])},
        lambda source: {"source": _with_the_same_digest(source, caption=["edited"] * 100)},
    ],
)
def test_other_arguments_start_afresh(change, tmp_path, caplog):
    job = Job(tmp_path / "new").stop()
    job.run(**change(named_source()))
    assert job.firsts == list(range(0, 100, 8))
    assert "another function, source or arguments" in caplog.text


def _with_the_same_digest(source, **columns):
    """Editing a table's text leaves its digest as it was."""
    edited = source.with_columns(**columns)
    edited = WithInfo(edited, edited.info)
    edited.digest = source.digest
    return edited


def test_weights_that_change_one_row_start_afresh(tmp_path):
    job = Job(tmp_path / "new")
    job.first_changed, job.offset = 20, np.zeros(8, int)
    job.stop().offset = np.array([1] + [0] * 7)
    job.run()
    assert job.firsts == list(range(0, 100, 8))


def test_it_continues_in_a_bucket_and_never_mixes(any_bucket):
    address, files = any_bucket
    job = Job(f"{address}/features/train").stop()
    new = job.run()
    assert job.firsts == CONTINUED
    assert (new.column("x").tolist(), new.info.class_names[0]) == (IDS.tolist(), "ant")
    with pytest.raises(ValueError, match="store that this source reads"):
        job.run(ip.load(f"{address}/features"))
    with pytest.raises(ValueError, match="store that this source reads"):
        job.run(new)
    job.stop().offset = 1
    job.run()
    np.testing.assert_array_equal(ip.load(f"{address}/features").column("x"), IDS + 1)
    assert not [name for name in files.find("bucket") if "unfinished" in name]


def _closure(value):
    calls, log, counts = 0, [], {"rows": 0}

    def function(batch):
        nonlocal calls
        calls += 1
        log.append(np.ones(calls))
        counts["rows"] += len(batch)
        return value

    return function


class _Clipper:
    def __init__(self, limit):
        self.limit, self.calls = limit, 0

    def __call__(self, x):
        self.calls += 1
        return x.clip(self.limit)


def _with_global(value):
    names = {"LIMIT": value}
    exec("def function(x): return x.clip(LIMIT)", names)
    return names["function"]


def _with_linen(seed):
    model = nn.Dense(2)
    params = model.init(jax.random.key(seed), np.ones(3))
    return jax.jit(lambda batch: model.apply(params, batch))


def _with_nnx(seed):
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(seed))
    return functools.partial(nnx.jit(lambda model, batch: model(batch)), model)


@pytest.mark.parametrize(
    "make",
    [
        _closure,
        _Clipper,
        _with_global,
        lambda n: _closure({"fill": n}),
        lambda n: _closure({"ab"[n]: 1}),
        lambda n: _closure([np.full(2, n)]),
        lambda n: _closure({"blocked", str(n)}),
        lambda n: _closure(pathlib.Path(str(n))),
        lambda n: _closure(argparse.Namespace(limit=n)),
        _with_linen,
        _with_nnx,
        lambda n: _closure({"layer": {"w": jnp.full(2, n, jnp.bfloat16)}}),
        lambda n: _closure(jax.random.key(n)),
        lambda n: jax.jit(jax.vmap(lambda x: x * n)),
        lambda n: [lambda x: x + 1, lambda x: x - 1][n],
        lambda n: lambda x, scale=n: x * scale,
        lambda n: functools.partial(np.round, decimals=n),
    ],
)
def test_a_fingerprint_follows_the_code_and_the_weights_but_not_the_calls(make):
    used = make(0)
    used(np.ones(3))
    assert fingerprint(used) == fingerprint(make(0)) != fingerprint(make(1))


@pytest.mark.slow
def test_it_continues_in_another_process_after_a_kill(tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setenv("KILL_AT_CALL", "11")
        killed = forked("-m", "tests.programs.mapping", "once", tmp_path / "new")
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(ip.DataError, match="unfinished"):
        ip.load(tmp_path / "new")
    program.mapped(tmp_path / "new")
    assert len(program.calls) == len(CONTINUED)
    program.mapped(tmp_path / "whole")
    assert files_of(tmp_path / "new") == files_of(tmp_path / "whole")


@pytest.mark.slow
def test_several_processes_write_what_one_does_and_fail_together(tmp_path):
    results = clusters.run(["-m", "tests.programs.mapping", "cluster", tmp_path], 2, devices=2)
    digest = program.mapped(tmp_path / "alone").digest
    for index, (code, output, errors) in enumerate(results):
        assert code == 0, errors
        outcomes = json.loads(output.splitlines()[-1])
        assert outcomes["whole"] == [digest, ["a", "b"], 13]
        for failing in range(2):
            prefix = "" if failing == index else f"Process {failing} stopped: RuntimeError: "
            assert outcomes[f"{failing} fails"] == f"{prefix}out of memory"
            assert outcomes[f"after {failing}"] == [digest, ["a", "b"], len(CONTINUED)]
        assert "Process 1 cannot see the folder" in outcomes["own disks"]
        assert "same whole source" in outcomes["own sources"]
        assert "for example 30" in outcomes["nan"]
    assert files_of(tmp_path / "whole") == files_of(tmp_path / "resumed-1") == files_of(tmp_path / "alone")
    assert not (tmp_path / "disk-0").exists()
