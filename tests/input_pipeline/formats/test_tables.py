"""Tests loading Parquet, WebDataset, NumPy and HDF5 files."""

import gzip
import io
import pickle

import datasets
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset

import input_pipeline as ip
from benchmarks.forms import Photos, parquet
from tests.helpers import load_as_advised, random_images, write_files, write_tar
from tests.photos import blocks, encoded, scene

JPEGS = [encoded(scene(40 + n, 50, n)) for n in range(4)]


def labels(source):
    return source.column("label").tolist()


def write_table(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return path


def write_shard(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    with webdataset.TarWriter(str(path)) as writer:
        for number, sample in enumerate(samples):
            writer.write({"__key__": f"dir.v1/{number}", **sample})
    return path


def test_a_hub_repository_with_secret_test_labels_in_the_hubs_cache(tmp_path):
    root = parquet(Photos(JPEGS, [1, 0, 1, 0], ["b", "a", "c"]), tmp_path / "repo")
    parquet(Photos(JPEGS[:2], [-1, -1], ["b", "a", "c"]), root, "test")
    write_files(root, {"README.md": b"", "preview.jpg": JPEGS[0]})
    (link := root / "data/train-00000-of-00001.parquet").symlink_to(link.rename(tmp_path / "blob"))
    for name in (root, link, f"{root}/data/train-*.parquet"):
        assert (labels(source := ip.load(name)), source.info.class_names) == ([1, 0, 1, 0], ["b", "a", "c"])
    assert labels(ip.load(root, "test")) == [-1, -1] and ip.load(link).info.name == "repo"
    assert sorted(labels(ip.recipes.split_sources(f"{root}/data/*")["test"])) == [0, 1]
    assert labels(ip.load(root, class_names="abc")) == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("files", "sizes"),
    [
        (["train/0.parquet", "train/1.parquet", "val/0.parquet"], {"train": 2, "validation": 1}),
        (["pets_train_a.parquet", "pets_train_b.parquet", "petsTest.parquet"], {"train": 2, "test": 1}),
        (["train-00000-of-00001.parquet", "extra-00000-of-00001.parquet"], {"train": 1, "extra": 1}),
        (["query-00000-of-00001.parquet", "gallery-00000-of-00001.parquet"], {"query": 1, "gallery": 1}),
        (["default/train/0000.parquet", "default/extra/0000.parquet"], {"train": 1, "extra": 1}),
        (
            ["default/partial-train/0000.parquet", "default/unlabeled/0000.parquet"],
            {"train": 1, "unlabeled": 1},
        ),
        (["part-0.parquet", "other-1.parquet"], {"train": 2}),
        (["data.parquet", "test.parquet"], {"train": 1, "test": 1}),
    ],
)
def test_splits_from_the_names_of_files_or_folders(tmp_path, files, sizes):
    for name in files:
        write_table(tmp_path / "set" / name, picture=JPEGS[:1])
    assert {split: len(ip.load(tmp_path / "set", split)) for split in sizes} == sizes
    assert len(ip.load(tmp_path / "set", "all")) == len(files)


def test_a_repository_of_several_configs_is_refused_unless_its_card_has_a_default(tmp_path):
    names = ["large/train-00000-of-00002", "large/train-00001-of-00002", "small/train-00000-of-00001"]
    for name in [*names, "small/more"]:
        write_table(tmp_path / f"set/{name}.parquet", picture=JPEGS[:1])
    (tmp_path / "set/small/more.parquet").rename(tmp_path / "more")
    assert len(load_as_advised(tmp_path / "set", "For large")) == 2
    (tmp_path / "more").rename(tmp_path / "set/small/more.parquet")
    card = """---
configs:
- config_name: large
  data_files: large/*
- config_name: small
  default: {}
  data_files:
  - {{split: train, path: small/train-*}}
  - {{split: test, path: [small/more.parquet]}}
---
"""
    write_files(tmp_path / "set", {"README.md": card.format("false").encode()})
    assert len(load_as_advised(tmp_path / "set", "For large")) == 2
    write_files(tmp_path / "set", {"README.md": card.format("true").encode()})
    assert [len(ip.load(tmp_path / "set", split)) for split in ("train", "test")] == [1, 1]


def test_metadata_in_parquet_names_image_files(tmp_path):
    write_files(tmp_path / "set/train", {f"{n}.jpg": JPEGS[n] for n in range(2)})
    write_table(tmp_path / "set/train/metadata.parquet", file_name=["1.jpg", "0.jpg"], label=["b", "a"])
    source = ip.load(tmp_path / "set")
    assert labels(source) == [1, 0] and source.paths(0).endswith("1.jpg")


def test_columns_keep_their_types(tmp_path):
    file = write_table(
        tmp_path / "a.parquet", image=JPEGS, label=[21.0, 35.0, 35.0, 60.0], code=["1", "2", "3", "4"]
    )
    source = ip.load(file)
    assert source.column("label").dtype == np.float32 and source.column("code").tolist() == list("1234")
    gaps = write_table(
        tmp_path / "b.parquet", image=JPEGS, label=[0.0, 1.0, None, 1.0]
    )  # as pandas saves ints
    assert labels(ip.load(gaps)) == [0, 1, -1, 1]


def test_masks_in_the_label_column_need_their_role(tmp_path):
    image, mask = blocks()
    file = write_table(tmp_path / "a.parquet", image=[encoded(image)], label=[encoded(mask, "PNG")])
    np.testing.assert_array_equal(load_as_advised(file, "are masks")[0]["segmentation"], mask)


def test_a_table_beside_the_data_is_not_passed_over(tmp_path):
    write_table(tmp_path / "set/a.parquet", image=JPEGS)
    write_files(tmp_path / "set", {"labels.csv": b"label\n1\n0\n1\n0\n", "README.md": b""})
    assert len(load_as_advised(tmp_path / "set", "not part of the data")) == 4


def test_templates_and_patterns_give_shards_their_splits(tmp_path):
    for name, count in {"day1": 1, "day2": 2}.items():
        write_table(tmp_path / f"set/{name}/0.parquet", image=JPEGS[:count])
    assert len(ip.load(tmp_path / "set", "day2", files="{split}/*.parquet")) == 2
    assert len(ip.load(tmp_path / "set", "test", splits={"train": "day2/*", "test": "day1/*"})) == 1


def test_plain_columns(tmp_path):
    boxes, big = [[1], [1, 2], [], None], [2**40, 1, 2, 3]
    columns = {"a": JPEGS, "b": JPEGS[::-1], "kind": ["y", "x", None, "y"], "boxes": boxes, "id": big}
    file = write_table(
        tmp_path / "a.parquet", **columns, caption=["one", None, "", "four"], width=[1, 2, 3, 4]
    )
    with pytest.raises(ip.DataError, match="'a', 'b' could be the image"):
        ip.load(file)
    source = ip.load(file, image="b", label="kind")
    assert source[0]["image"].shape == (43, 50, 3) and labels(source) == [1, 0, -1, 1]
    assert source.column("caption").tolist() == ["one", "", "", "four"] and "boxes" not in source.info.fields
    assert set(ip.Loader(source, 8, transform=ip.resize(8))[0]) == {"image", "label", "width", "id"}


def test_several_class_columns_and_lists_of_classes(tmp_path):
    classes = datasets.ClassLabel(names=["x", "y", "z"])
    features = {"img": datasets.Image(), "fine": classes, "tags": datasets.Sequence(classes)}
    rows = {"img": JPEGS[:2], "fine": [2, 0], "tags": [[0, 2], [1, 2]]}
    datasets.Dataset.from_dict(rows, datasets.Features(features)).to_parquet(file := tmp_path / "a.parquet")
    with pytest.raises(ip.DataError, match="'fine', 'tags' could be the label"):
        ip.load(file)
    source = ip.load(file, label="tags")
    assert labels(source) == [[1, 0, 1], [0, 1, 1]] and source.info.label_names["fine"] == ["x", "y", "z"]


@pytest.mark.parametrize("shape", [(8, 8, 3), (8, 8)])
def test_png_thumbnails_of_one_size_are_stored_as_pixels(tmp_path, shape):
    pngs = [encoded(each, "PNG") for each in random_images(3, shape)]
    source = ip.load(write_table(tmp_path / "a.parquet", image=pngs))
    assert source.digest and not source.info.encoded
    np.testing.assert_array_equal(source.column("image"), random_images(3, shape).reshape(3, 8, 8, -1))
    assert ip.load(write_table(tmp_path / "b.parquet", image=[*pngs, encoded(scene(), "PNG")])).info.encoded


def test_bad_rows_and_bad_files_are_reported_together_and_can_be_skipped(tmp_path):
    good = write_table(
        tmp_path / "set/0.parquet", image=[JPEGS[0], None, b"text", JPEGS[1]], label=[0, 1, 2, 3]
    )
    pointer = b"version https://git-lfs.github.com/spec/v1"
    write_files(good.parent, {"1.parquet": good.read_bytes()[:-9], "2.parquet": pointer})
    causes = (
        r"0.parquet, row 1: it has no 'image'.*row 2: it is not an image.*1.parquet: it is not a whole.*lfs"
    )
    with pytest.raises(ip.DataError, match=f"(?s){causes}"):
        ip.load(good.parent)
    assert labels(ip.load(good.parent, skip_bad_files=True)) == [0, 3]


def test_shards_by_braces_and_globs(tmp_path):
    for number in (8, 9, 10):
        write_shard(tmp_path / f"s-{number}.tar", [{"jpg": JPEGS[0], "cls": number}])
    assert labels(ip.load(f"{tmp_path}/s-*.tar")) == labels(ip.load(tmp_path / "s-{8..10}.tar")) == [8, 9, 10]
    with pytest.raises(ip.DataError, match=r"No file matches .*s-11\.tar"):
        ip.load(f"{tmp_path}/s-{{8..11}}.tar")


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_members_of_each_kind_and_samples_that_lack_one(tmp_path, name):
    whole = {"jpg": JPEGS[0], "json": {"label": "b", "score": 0.5}, "txt": "é", "npy": np.arange(2.0)}
    samples = [
        whole | {"pyd": {"never": "unpickled"}},
        {"png": encoded(scene(), "PNG"), "npy": np.ones(2)},
        {k: v for k, v in whole.items() if k != "jpg"},
        {k: v for k, v in whole.items() if k != "npy"},
        whole | {"json": b"{oops"},
    ]
    file = write_shard(tmp_path / name, samples)
    causes = r"v1/2: it has no 'image'.*v1/3: it has no 'npy'.*v1/4: its .json cannot be read"
    with pytest.raises(ip.DataError, match=f"(?s)3 of 5 rows.*{causes}"):
        ip.load(file)
    source = ip.load(file, skip_bad_files=True)
    assert (labels(source), source.column("txt").tolist()) == ([0, -1], ["é", ""])
    assert source.column("npy").tolist() == [[0, 1], [1, 1]] and source.paths(0) == f"{file}/dir.v1/0.jpg"


@pytest.mark.parametrize("cut", [700, 4096 + 1024])
def test_a_shard_that_is_cut_off(tmp_path, cut):
    file = write_shard(tmp_path / "a.tar", [{"jpg": JPEGS[0], "cls": n} for n in range(4)])
    file.write_bytes(file.read_bytes()[: file.read_bytes().rindex(b"dir.v1/3.cls") - cut])
    with pytest.raises(ip.DataError, match="not a whole tar file"):
        ip.load(file)
    assert labels(ip.load(file, skip_bad_files=True))[0] == 0


def test_latents_in_shards_and_in_parquet(tmp_path):
    latents = np.random.RandomState(0).randn(3, 6, 6, 4).astype(np.float16)
    shard = write_shard(tmp_path / "a.tar", [{"latent.npy": each, "cls": 1} for each in latents])
    features = datasets.Features({"z": datasets.Array3D((6, 6, 4), "float32")})
    datasets.Dataset.from_dict({"z": latents}, features).to_parquet(tmp_path / "a.parquet")
    for file, dtype in ((shard, np.float16), (tmp_path / "a.parquet", np.float32)):
        np.testing.assert_array_equal(ip.load(file).column("image"), latents.astype(dtype), strict=True)


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "train_images train_labels test_images test_labels",
        "X_Train Y_Train X_Test Y_Test",
        "trainX trainY testX testY",
        "xtrain ytrain xtest ytest",
    ],
)
@pytest.mark.parametrize("as_npy", [False, True])
def test_arrays_under_the_usual_names(tmp_path, keys, as_npy):
    images = random_images(5, (6, 7))
    values = [images[:3], np.uint8([[2], [0], [1]]), np.asfortranarray(images[3:]), np.uint8([[1], [1]])]
    (path := tmp_path / "set").mkdir()
    for key, value in (arrays := dict(zip(keys.split(), values, strict=True))).items():
        np.save(path / key, value)
    if not as_npy:
        np.savez_compressed(path := tmp_path / "a.npz", **arrays, version=3)
    source = ip.load(path, "train+test")
    np.testing.assert_array_equal(source.column("image"), images[..., None])
    assert labels(source) == [2, 0, 1, 1, 1] and list(source.info.fields) == ["image", "label"]


def test_an_npy_file_is_mapped_and_finds_its_labels(tmp_path):
    np.save(tmp_path / "x_test.npy", images := random_images(300, (32, 32, 3)))
    np.save(tmp_path / "y_test.npy", np.array(["b", "a", "c"] * 100))
    np.save(tmp_path / "y_train.npy", np.arange(7))
    np.save(tmp_path / "ages.npy", np.arange(300) / 2)
    source = ip.load(tmp_path / "x_test.npy")
    assert not (tmp_path / "cache").exists() and len(pickle.dumps(source)) < images.nbytes / 10
    batch = ip.Loader(source, 8, transform=ip.normalize(mean=0, std=1))[0]
    np.testing.assert_allclose(batch["image"], images[np.asarray(batch["id"])] / 255, atol=1e-6)
    assert (
        labels(source)[:3] == [1, 0, 2] and labels(ip.load(tmp_path / "x_test.npy", label="ages"))[1] == 0.5
    )


class Hostile:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": random_images(2), "y": np.array([Hostile()] * 2)}, "Python objects"),
        ({"x": random_images(2), "y": np.arange(3)}, "a label for each image"),
        ({"x": np.zeros((2, 784))}, r"no array of images.*x \(2, 784\)"),
        ({"a": random_images(2), "b": random_images(2)}, "'a', 'b' could be the image"),
        ({"x": random_images(2, (3, 8, 8))}, "channels first"),
        ({"x": random_images(2), "y": [0.5, np.inf]}, r"x\[1\]: 'label' is inf"),
    ],
)
def test_arrays_that_cannot_be_used(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ip.DataError, match=message):
        ip.load(tmp_path / "a.npz")


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_an_array_file_that_is_cut_off(tmp_path, name):
    (np.save if name == "a.npy" else np.savez)(file := io.BytesIO(), random_images(9))
    write_files(tmp_path, {name: file.getvalue()[:-40]})
    with pytest.raises(ip.DataError, match="not a whole NumPy file"):
        ip.load(tmp_path / name)


@pytest.mark.parametrize("partitions", [[], ["label"], ["split", "label"]])
def test_a_split_column_and_partitions(tmp_path, partitions):
    columns = {"image": JPEGS, "label": ["a/1", "b", "b", "b"], "split": ["train"] * 3 + ["test"]}
    pq.write_to_dataset(pa.table(columns), tmp_path / "set", partition_cols=partitions)
    assert [labels(ip.load(tmp_path / "set", split)) for split in ("train", "test")] == [[0, 1, 1], [1]]


@pytest.mark.parametrize("pattern", ["", "*.parquet"])
def test_a_missing_shard_is_refused_unless_the_others_are_named(tmp_path, pattern):
    for number in (0, 2):
        write_table(tmp_path / f"set/train-0000{number}-of-00003.parquet", image=JPEGS)
    write_table(tmp_path / "set/test-00000-of-00001.parquet", image=JPEGS[:3])
    with pytest.raises(ip.DataError, match="00001 is missing") as caught:
        ip.load(str(tmp_path / "set" / pattern))
    call = str(caught.value).partition("mean: ")[2]
    assert len(eval(call)) == 8 and len(eval(call.removesuffix(")") + ", 'test')")) == 3


def test_the_folder_that_img2dataset_leaves(tmp_path):
    notes = {"similarity": 0.3, "punsafe": 0.1, "NSFW": "UNLIKELY", "width": 50}
    write_shard(tmp_path / "set/00000.tar", [{"jpg": each, "json": notes, "txt": "a"} for each in JPEGS])
    source = ip.load(write_table(tmp_path / "set/00000.parquet", url=["u"]).parent)
    assert len(source) == 4 and "label" not in source.info.fields


@pytest.mark.parametrize("shape", [(8, 8, 4), (8, 6)])
def test_an_npy_file_for_each_image(tmp_path, shape):
    names, latents = ["train/a/x_1", "train/b/x_0", "val/b/x_2"], np.float16(random_images(3, shape))
    for name, latent in zip(names, latents, strict=True):
        (file := tmp_path / "set" / name).parent.mkdir(parents=True)
        np.save(file, latent)
    source = ip.load(tmp_path / "set", "train+val")
    np.testing.assert_array_equal(source.column("image"), latents.reshape(3, *shape[:2], -1), strict=True)
    assert labels(source) == [0, 1, 1]
    assert len(ip.load(f"{tmp_path}/set/train/*/*.npy")) == 2
    assert len(ip.load(f"{tmp_path}/set/*/*/*.npy", "all", ignore="val/**")) == 2
    write_files(tmp_path / "set", {"all.csv": b"id,label\nx_0,5\n"})
    assert labels(ip.load(tmp_path / "set/all.csv")) == [5]


def test_npz_files_of_one_unnamed_array_and_one_that_is_cut_off(tmp_path):
    (root := tmp_path / "set").mkdir()
    np.savez(root / "k-train-imgs.npz", random_images(3))
    np.savez(root / "k-train-labels.npz", [2, 0, 1])
    write_files(root, {"k-test-imgs.npz": b"PK"})
    with pytest.raises(ip.DataError, match="not a whole NumPy file"):
        ip.load(root)
    assert labels(ip.load(root, skip_bad_files=True)) == [2, 0, 1]


def test_a_datasets_object_is_for_as_source():
    with pytest.raises(ValueError, match="as_source"):
        ip.load(datasets.Dataset.from_dict({"label": [0]}))


def test_folders_from_save_to_disk(tmp_path):
    features = datasets.Features({"img": datasets.Image(), "kind": datasets.ClassLabel(names=["y", "x"])})
    data = datasets.Dataset.from_dict({"img": JPEGS, "kind": [1, 0, 0, 1]}, features)
    data.save_to_disk(tmp_path / "one", num_shards=2)
    datasets.DatasetDict(train=data, extra=data.select([3, 1])).save_to_disk(tmp_path / "both")
    source = ip.load(tmp_path / "one")
    assert (labels(source), source.info.class_names) == ([1, 0, 0, 1], ["y", "x"])
    assert ip.load(tmp_path / "both").digest == source.digest
    assert labels(ip.load(tmp_path / "both", "extra")) == [1, 0]


@pytest.mark.parametrize(
    "files",
    [
        {"a.h5": ["train/images", "train/labels", "test/images", "test/labels"]},
        {"a.hdf5": ["train_set_x", "train_set_y", "test_set_x", "test_set_y"]},
        {f"patches_split_{split}_{x}.h5": [x] for split in ("train", "test") for x in "xy"},
    ],
)
def test_hdf5(tmp_path, files):
    images = random_images(5)
    arrays = iter([images[:3], np.uint8([2, 0, 1]).reshape(3, 1, 1, 1), images[3:], [1, 1]])
    (tmp_path / "set").mkdir()
    for name, keys in files.items():
        with h5py.File(tmp_path / "set" / name, "w") as file:
            for key in keys:
                file.create_dataset(key, data=next(arrays), compression="gzip")
    source = ip.load(tmp_path / "set", "train+test")
    np.testing.assert_array_equal(source.column("image"), images)
    assert labels(source) == [2, 0, 1, 1, 1]


@pytest.mark.parametrize("key", ["{}", "im{0}_jpg.rf.a{0}", "2021.05.{}"])
def test_members_follow_the_webdataset_librarys_rules(tmp_path, key):
    members = {"__meta__/notes.json": b"{}", "LICENSE": b"MIT", "README.md": b""}
    for n, photo in enumerate(JPEGS):
        own = {"jpg": photo, "label": b"%d" % (n % 2), "json.gz": gzip.compress(b'{"score": %d}' % n)}
        members |= {f"{key.format(n)}.{suffix}": data for suffix, data in own.items()}
    write_tar(tmp_path / "shard-000.tar.gz", members, prefix="")
    source = ip.load(tmp_path / "shard-000.tar.gz")
    assert (labels(source), source.column("score").tolist()) == ([0, 1, 0, 1], [0, 1, 2, 3])


def test_arrays_that_mark_the_held_out_rows(tmp_path):
    arrays = {"images": random_images(6), "labels": np.arange(6) % 2}
    np.savez(tmp_path / "flags.npz", **arrays, is_train=np.arange(6) < 4)
    assert [len(ip.load(tmp_path / "flags.npz", split)) for split in ("train", "test")] == [4, 2]
    np.savez(tmp_path / "rows.npz", **arrays, train_idx=[0, 1, 2, 3], test_idx=[4, 5])
    assert len(load_as_advised(tmp_path / "rows.npz", "all the rows")) == 6


def test_split_folders_inside_a_shard(tmp_path):
    keys = ["train/0", "train/1", "train/2", "test/3"]
    samples = [{"__key__": key, "jpg": image, "cls": 0} for key, image in zip(keys, JPEGS, strict=True)]
    shard = write_shard(tmp_path / "shard-000.tar", samples)
    assert [len(ip.load(shard, split)) for split in ("train", "test")] == [3, 1]
    assert list(ip.load(shard).info.fields) == ["image", "label"]


def test_a_photo_that_a_row_names_is_read_again_when_it_changes(tmp_path):
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    table = write_table(tmp_path / "a.parquet", image=pa.array([{"path": "a.png"}], kind), label=[0])
    for image in random_images(1, (8, 8, 3))[0], random_images(1, (9, 9, 3))[0]:
        write_files(tmp_path, {"a.png": encoded(image, "PNG")})
        np.testing.assert_array_equal(ip.load(table)[0]["image"], image)


def test_a_lone_colour_image_is_not_read_as_many_gray_ones(tmp_path):
    np.save(file := tmp_path / "scan.npy", image := random_images(1, (48, 64, 3))[0])
    for path in (file, tmp_path):
        with pytest.raises(ip.DataError, match=r"looks like a single image.*array\[None\]"):
            ip.load(path)
    for array in (image[None], image[..., None]):
        np.save(file, array)
        np.testing.assert_array_equal(ip.load(file).column("image"), array)


def test_skipping_bad_files_leaves_out_the_images_of_an_npy_file_that_have_nan(tmp_path):
    images = random_images(4, (6, 6, 3)).astype(np.float32)
    images[2, 0, 0, 0] = np.nan
    np.save(file := tmp_path / "scans.npy", images)
    with pytest.raises(ip.DataError, match="example 2 holds NaN"):
        ip.load(file)
    np.testing.assert_array_equal(ip.load(file, skip_bad_files=True).column("image"), images[[0, 1, 3]])
