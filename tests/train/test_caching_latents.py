"""`python -m train.latents`, with a tiny autoencoder."""

import time

import numpy as np
import pytest

import input_pipeline as ip
from tests import clusters
from tests.autoencoders import write_autoencoder
from tests.forks import Fork, forked
from tests.helpers import random_images, transformed
from tests.photos import write_classes, write_masks
from train import latents, models


@pytest.fixture
def flags(tmp_path):
    return ["--autoencoder", str(write_autoencoder(tmp_path / "vae")), "--size", "8", "--batch-size", "8"]


@pytest.fixture
def encoded(monkeypatch):
    """The names of the splits that have been encoded."""
    names, encode = [], latents._encode_split

    def recording(source, kept, folder, *others):
        names.append(folder.name)
        return encode(source, kept, folder, *others)

    monkeypatch.setattr(latents, "_encode_split", recording)
    return names


def cache(data, out, *flags):
    latents.main([str(data), str(out), *flags])


def write_splits(folder):
    for split in ("train", "test"):
        write_classes(folder / split, per_class=5)
    return folder


def test_each_split_gets_the_moments_of_its_images_and_their_mirrors(tmp_path, flags, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cache(
        write_splits(tmp_path / "photos"),
        "out",
        *flags,
        "--autoencoder",
        "vae",
        "--class-names",
        "dog",
        "cat",
    )
    model, framing = models.load_autoencoder("vae"), ip.chain(ip.support.adm_crop(8), ip.normalize())
    for split in ("train", "test"):
        store, source = ip.load("out", split), ip.load("photos", split, class_names=["dog", "cat"])
        images = np.asarray(next(iter(ip.eval_batches(source, 16, transform=framing)))["image"])[:10]
        for side, pixels in enumerate([images, images[:, :, ::-1]]):
            stored = [store.column(name)[:, side] for name in ("latent_mean", "latent_std")]
            np.testing.assert_allclose(stored, model.encode(pixels), atol=1e-4)
        assert store.info.class_names == ["dog", "cat"]
        assert (store.column("label") == source.column("label")).all()
        assert set(store.column("autoencoder")) == {str(tmp_path.resolve() / "vae")}
    assert ip.Loader(store, 8, transform=ip.sample_latents())[0]["image"].shape == (8, 4, 4, 4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_gray_images_are_encoded_and_small_fields_are_kept(dtype, tmp_path, flags):
    images, captions = random_images(3, (8, 8, 1)), [("a", "b"), ("c",), ("d", "e", "f")]
    fields = {"caption": captions, "patient": np.array([7, 7, 9]), "boxes": np.ones((3, 2, 4))}
    ip.from_arrays({"image": images, **fields}).save(tmp_path / "gray")
    cache(tmp_path / "gray", tmp_path / "out", *flags, "--no-mirror", "--dtype", dtype, "--group", "patient")
    store = ip.load(tmp_path / "out")
    assert store.info.fields.keys() == {"latent_mean", "latent_std", "caption", "patient", "autoencoder"}
    assert (store.column("caption").tolist(), store.info.group) == (captions, "patient")
    assert store.info.fields["latent_std"] == ((1, 4, 4, 4), np.dtype(dtype))
    pixels = transformed(ip.normalize(), images.repeat(3, axis=-1))["image"]
    mean, _ = models.load_autoencoder(tmp_path / "vae").encode(pixels)
    np.testing.assert_allclose(store.column("latent_mean")[:, 0].astype(float), mean, rtol=0.01, atol=1e-4)


def test_label_maps_are_left_out(tmp_path, flags):
    cache(write_masks(tmp_path / "streets"), tmp_path / "out", *flags, "--split", "test")
    assert "segmentation" not in ip.load(tmp_path / "out", "test").info.fields
    assert not (tmp_path / "out/train").exists()


def test_only_what_is_unfinished_damaged_or_changed_is_encoded_again(tmp_path, flags, encoded):
    def splits_encoded(caption="a", *more):
        encoded.clear()
        for split, text in (("test", "a"), ("train", caption)):
            ip.from_arrays({"image": random_images(2), "caption": [text, "b"]}).save(
                tmp_path / "data" / split
            )
        cache(tmp_path / "data", tmp_path / "out", *flags, *more)
        return encoded

    assert splits_encoded("a", "--split", "test") == ["test"]
    assert splits_encoded() == ["train"]
    assert splits_encoded() == []
    assert splits_encoded("edited") == ["train"]
    (tmp_path / "out/test/manifest.json").unlink()
    assert splits_encoded("edited") == ["test"]
    with pytest.raises(SystemExit, match="made with size=8, not 16"):
        splits_encoded("edited", "--size", "16")
    write_autoencoder(tmp_path / "vae", seed=1)
    with pytest.raises(SystemExit, match="made with weights="):
        splits_encoded("edited")


@pytest.mark.parametrize(
    ("fields", "more", "message"),
    [
        ({"image": random_images(2)}, ["--size", "7"], "multiple of 2"),
        ({"image": random_images(2)}, ["--split", "train[:1]"], "takes a whole split"),
        ({"image": random_images(2, (8, 8, 4))}, [], "have 4 channels"),
        ({"image": random_images(2).astype(np.uint16)}, [], "pixel_range"),
        ({"features": np.ones((2, 3))}, [], "no images to encode"),
    ],
)
def test_a_fault_ends_it_with_a_message(fields, more, message, tmp_path, flags):
    ip.from_arrays(fields).save(tmp_path / "data")
    with pytest.raises(SystemExit, match=message):
        cache(tmp_path / "data", tmp_path / "out", *flags, *more)
    with pytest.raises(SystemExit, match="the data's own folder"):
        cache(tmp_path / "data", tmp_path / "data", *flags)


@pytest.mark.slow
@pytest.mark.usefixtures("bucket")
def test_it_writes_to_a_bucket(tmp_path, flags, encoded):
    photos = write_classes(tmp_path / "photos")
    for _ in range(2):
        cache(photos, "gs://bucket/latents", *flags)
    assert encoded == ["train"] and len(ip.load("gs://bucket/latents")) == 12


@pytest.mark.slow
def test_a_killed_command_continues(tmp_path, flags):
    ip.from_arrays({"image": random_images(8192)}).save(tmp_path / "data")
    command = ["-m", "train.latents", tmp_path / "data", tmp_path / "out", *flags]
    first = Fork(command)
    while first.is_alive() and len(list(tmp_path.glob("out/train/*.bin"))) < 2:
        time.sleep(0.005)
    first.kill()
    first.ended()
    second = forked(*command)
    assert second.returncode == 0 and "Resuming from" in second.stderr, second.stderr
    assert len(ip.load(tmp_path / "out")) == 8192


@pytest.mark.slow
def test_two_processes_write_what_one_does(tmp_path, flags):
    photos = write_splits(tmp_path / "photos")
    cache(photos, tmp_path / "one", *flags)
    results = clusters.run(["-m", "train.latents", photos, tmp_path / "two", *flags], 2)
    assert [(code, output.count("the latents of")) for code, output, _ in results] == [(0, 2), (0, 0)], (
        results
    )
    for split in ("train", "test"):
        one, two = (ip.load(tmp_path / name, split).column("latent_mean") for name in ("one", "two"))
        np.testing.assert_allclose(one, two, atol=1e-4)


def test_other_data_in_the_folder_is_neither_replaced_nor_joined(tmp_path, flags):
    photos = write_classes(tmp_path / "photos")
    ip.from_arrays({"image": random_images(2)}).save(tmp_path / "images/train")
    with pytest.raises(SystemExit, match="did not write"):
        cache(photos, tmp_path / "images", *flags)
    assert "image" in ip.load(tmp_path / "images").info.fields
    cache(write_splits(tmp_path / "splits"), tmp_path / "out", *flags)
    with pytest.raises(SystemExit, match="the split 'test', which this data lacks"):
        cache(photos, tmp_path / "out", *flags)


def test_folders_of_patients_are_refused_before_their_paths_are_lost(tmp_path, flags):
    write_classes(tmp_path / "scans", 2, [f"{label}/patient_{label}{n}" for label in "ab" for n in range(2)])
    with pytest.raises(SystemExit, match="--group"):
        cache(tmp_path / "scans", tmp_path / "out", *flags)


def test_the_autoencoder_may_move(tmp_path, flags, encoded):
    cache(write_classes(tmp_path / "photos"), tmp_path / "out", *flags)
    moved = (tmp_path / "vae").rename(tmp_path / "moved")
    cache(tmp_path / "photos", tmp_path / "out", *flags, "--autoencoder", str(moved))
    assert encoded == ["train"]
