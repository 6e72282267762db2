"""`filter` and `with_columns`."""

import operator
import pickle

import jax.numpy as jnp
import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline.images.photo import LocatedPhotos
from input_pipeline.schema import Picked
from input_pipeline.sources import holdout
from input_pipeline.sources.split import count_shared
from tests.helpers import assert_same, random_images, small_source
from tests.photos import encoded, scene, write_classes, write_masks

WEIGHTS = np.arange(40, dtype=np.float32)


@pytest.fixture
def photos(tmp_path):
    return ip.load(write_classes(tmp_path / "photos"))


@pytest.mark.parametrize("xp", [np, jnp])
def test_filter_is_the_selection_of_its_mask(xp):
    source = small_source().with_columns(score=WEIGHTS)
    picked = source.filter(lambda columns: (xp.asarray(columns["score"]) > 9) & (columns["label"] == 2))
    assert picked.column("score").tolist() == list(range(10, 40, 4))
    assert picked.digest == source.select(slice(10, 40, 4)).digest


def test_filter_reads_each_column_that_it_asks_for_once(monkeypatch):
    source, reads = small_source(), []
    read = source.read
    monkeypatch.setattr(source, "read", lambda ids, fields: reads.append(fields) or read(ids, fields))
    source.filter(lambda c: ("image" in c and c.get("other") is None) & (c["label"] > 0) & (c["label"] < 3))
    assert reads == [["label"]]


def test_filter_decodes_no_image(photos, monkeypatch):
    files = ip.as_source([{"image": encoded(scene(seed=n)), "label": n % 2} for n in range(4)])
    monkeypatch.setattr("input_pipeline.sources.source.decode", None)
    monkeypatch.setattr("input_pipeline.sources.fields.decode", None)
    for source in (photos, files, ip.concat(photos, photos)):
        assert len(source.filter(lambda columns: dict(columns)["label"] == 1)) == len(source) // 2
        with pytest.raises(ValueError, match="decodes no image"):
            source.filter(lambda columns: columns["image"])


@pytest.mark.parametrize(
    ("predicate", "error", "message"),
    [
        (lambda c: c["label"], ValueError, "one boolean for each of the 40 examples, not int64"),
        (lambda c: True, ValueError, "not True"),
        (lambda c: None, ValueError, "not None"),
        (lambda c: c["label"][:5] > 0, ValueError, r"shape \(5,\)"),
        (lambda c: c["label"] > 9, ValueError, "keeps none"),
        (lambda c: c["lable"], KeyError, "Did you mean 'label'"),
        (WEIGHTS > 3, ValueError, "source.select"),
    ],
)
def test_filter_refuses(predicate, error, message):
    with pytest.raises(error, match=message):
        small_source().filter(predicate)


def test_a_new_column_follows_its_examples_everywhere(tmp_path):
    source = small_source().with_columns(weight=WEIGHTS, name=[f"n{n}" for n in range(40)])
    source = source.with_columns(caption=[["a"] * (n % 3) for n in range(40)])
    source.save(tmp_path / "saved")
    for each in (source, pickle.loads(pickle.dumps(source)), ip.load(tmp_path / "saved")):
        assert each.digest == source.digest
        example = ip.concat(each, each.select("[3:]"))[42]
        assert (example["weight"], example["name"], example["caption"]) == (5, "n5", ("a", "a"))
        np.testing.assert_array_equal(example["image"], small_source()[5]["image"])
    loader = ip.Loader(source, 8)
    np.testing.assert_array_equal(loader[3]["weight"], loader[3]["id"])
    assert_same(loader.on_device().batch(3), loader[3])


def test_the_digest_covers_the_values_and_not_how_they_were_added():
    source = small_source()
    both = source.with_columns(a=WEIGHTS, b=WEIGHTS)
    assert source.with_columns(b=WEIGHTS + 1).with_columns(a=WEIGHTS, b=WEIGHTS).digest == both.digest
    others = source, source.with_columns(a=WEIGHTS, b=WEIGHTS + 1), source.with_columns(a=WEIGHTS, c=WEIGHTS)
    assert both.digest not in [each.digest for each in others]


def test_the_fast_paths_stay(photos):
    ids, weighted = np.arange(4), photos.with_columns(weight=WEIGHTS[:12])
    assert isinstance(weighted.read(ids, ["weight", "image"], ["image"])["image"], LocatedPhotos)
    assert isinstance(small_source().with_columns(w=WEIGHTS).read(ids, ["image"], ["image"])["image"], Picked)
    np.testing.assert_array_equal(weighted.photo_sizes(ids), photos.photo_sizes(ids))
    assert weighted.paths(3) == photos.paths(3)
    assert weighted.bounds("label") == photos.bounds("label") is not None
    assert count_shared(weighted, photos.select("[:5]")) == 5


def test_a_streamed_store_stays_streamed(server):
    small_source().save(server.folder / "b" / "store")
    streamed = ip.load("gs://b/store", cache_limit=0)
    source = streamed.with_columns(weight=WEIGHTS)
    assert source.remotes == streamed.remotes
    assert len(source.filter(lambda columns: columns["label"] == 1)) == 10
    local = small_source().with_columns(weight=WEIGHTS)
    with iter(ip.Loader(source, 8, order=ip.orders.blocks())) as batches:
        batch = next(batches)
    assert_same({k: v for k, v in batch.items() if k != "id"}, local[np.asarray(batch["id"])])


def test_the_parts_of_a_concatenation_stay():
    joined = ip.concat(small_source(10), small_source(30, seed=1))
    assert joined.with_columns(weight=WEIGHTS).part_sizes == (10, 30)
    assert joined.with_columns(part=WEIGHTS).part_sizes == ()
    assert len(ip.concat(joined.select("[1:]").with_columns(weight=WEIGHTS[1:]), joined)) == 79


def test_held_out_parts_are_the_same_and_keep_a_new_group_together():
    source = small_source()
    held = holdout.hold_out(source.with_columns(weight=WEIGHTS), [0.25])[1]
    np.testing.assert_array_equal(held.column("image"), holdout.hold_out(source, [0.25])[1].column("image"))
    with pytest.raises(ip.DataError, match="'patient' repeats"):
        holdout.hold_out(source.with_columns(patient=np.arange(40) // 5), [0.25])


def test_a_new_label_has_its_own_classes(photos):
    numbered = photos.with_columns(label=np.arange(12) % 3)
    assert (numbered.info.class_names, numbered.bounds("label")) == (["0", "1", "2"], None)
    with pytest.raises(ValueError, match="has the label 2"):
        ip.Loader(numbered, 8, transform=ip.chain(ip.resize(8), ip.one_hot(2)))
    named = photos.with_columns(label=["y", "x", "z"] * 4)
    assert named.info.class_names == ["x", "y", "z"]
    batch = next(iter(ip.eval_batches(named, 8, transform=ip.resize(8))))
    assert batch["label"][:3].tolist() == [1, 0, 2]
    assert named.with_columns(label=WEIGHTS[:12]).info.class_names is None


def test_a_replaced_field_keeps_its_role(tmp_path):
    source = ip.load(write_masks(tmp_path / "masks", sizes=[(40, 56)]), split="train")
    masks = np.zeros((6, 40, 56), np.uint8)
    masks[:, :, 28:] = 255
    replaced = source.with_columns(segmentation=masks)
    assert replaced.info.roles == source.info.roles
    assert "segmentation" not in replaced.info.label_names
    assert ip.Loader(replaced, 8, transform=ip.resize(4))[0]["segmentation"][0, 0].tolist() == [0, 0, 1, 1]
    with pytest.raises(ValueError, match="not a grid of pixels"):
        source.with_columns(segmentation=WEIGHTS[:6])
    with pytest.raises(ValueError, match="Replace both"):
        source.with_columns(image=random_images(6))


def test_new_images_replace_photos(photos):
    source = photos.with_columns(image=random_images(12))
    assert not source.info.encoded
    assert ip.Loader(source, 8, transform=ip.random_crop(4))[0]["image"].shape == (8, 4, 4, 3)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "takes an array"),
        ({"id": WEIGHTS}, "reserved"),
        ({"mask": WEIGHTS}, "reserved"),
        ({"photo/form": WEIGHTS}, "cannot be the name"),
        ({"weight": WEIGHTS[:7]}, "'weight' has 7 rows, but arrays has 40"),
        ({"weight": 1.0}, "single value"),
    ],
)
def test_with_columns_refuses(columns, message):
    with pytest.raises(ValueError, match=message):
        small_source().with_columns(**columns)


@pytest.mark.parametrize("compare", [operator.eq, operator.ne, lambda labels, name: np.isin(labels, [name])])
def test_numbered_labels_cannot_be_compared_with_a_name(compare):
    source = ip.from_arrays({"label": np.arange(6) % 2}, class_names=["cat", "dog"])
    with pytest.raises(ValueError, match=r"class_names\.index"):
        source.filter(lambda columns: compare(columns["label"], "dog"))
    assert len(source.filter(lambda columns: compare(columns["label"], 1))) == 3
