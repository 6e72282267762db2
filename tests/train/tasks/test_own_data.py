"""Every task takes a user's data."""

import json
import shlex

import numpy as np
import pytest
import tifffile

import input_pipeline as ip
from tests.forks import forked
from tests.helpers import small_source, write_files
from tests.photos import blocks, encoded, write_classes, write_photos
from tests.training import small_command, small_config
from train import RunError
from train.run import open_task


@pytest.mark.parametrize("name", ["color_mnist", "denoise", "diffusion", "lra_cifar10"])
def test_a_config_takes_photos_with_their_options(name, tmp_path):
    write_files(root := write_classes(tmp_path / "photos"), {"cat/bad.jpg": b""})
    options = {"dataset": str(root), "image_size": 12, "crop": True, "photos.skip_bad_files": True}
    task = open_task(small_config(name, tmp_path, **options))
    assert task.image_shape == (12, 12, 1 if "lra" in name else 3)
    assert "resize_to_fill(12)" in repr(task.data.train.transform)


def write_field(root):
    """Colour masks in a layout of their own, with lists for splits."""
    for n in range(4):
        image, labels = blocks(seed=n)
        mask = np.uint8([[0, 0, 0], [0, 255, 0], [255, 0, 0]])[labels]
        write_files(root, {f"rgb/{n}.jpg": encoded(image), f"gt/{n}_m.png": encoded(mask, "PNG")})
    write_files(root, {"a.txt": b"0\n1\n2\n", "b.txt": b"3\n", "doc/logo.png": encoded(image, "PNG")})
    return root


def test_a_config_describes_a_folder_and_keeps_its_palettes_order(tmp_path):
    config = small_config("segmentation", tmp_path, dataset=str(write_field(tmp_path / "field")))
    config.files = {"image": "rgb/{name}.jpg", "segmentation": "gt/{name}_m.png"}
    config.palette = {"weed": (255, 0, 0), "soil": 0, "crop": (0, 255, 0)}
    config.ignore, config.splits.train, config.splits.test = ("doc/**",), "a.txt", "b.txt"
    data = open_task(config).data
    assert data.info.class_names == ["weed", "soil", "crop"] and len(data.eval("test").source) == 1


@pytest.mark.slow
def test_the_flags_that_refusals_print_train_a_run_that_resumes(tmp_path):
    root, flags = (
        write_field(tmp_path / "field"),
        ["--config.splits.train=a.txt", "--config.splits.test=b.txt"],
    )
    command = small_command("segmentation", tmp_path, run := tmp_path / "run", dataset=root, batch_size=2)
    for choice in ("are masks", "your own names"):
        (line,) = (line for line in forked(*command, *flags).stderr.splitlines() if choice in line)
        flags = shlex.split(line[line.index(": --") + 2 :])
    assert (result := forked(*command, *flags)).returncode == 0, result.stderr
    result = forked("-m", "train.main", f"--workdir={run}", "--config.num_steps=3")
    assert "Resuming at step 2" in result.stderr, result.stderr
    palette = ["--config.palette.soil=0", "--config.palette.crop=0,255,0", "--config.palette.weed=255,0,0"]
    flags = [flag for flag in flags if not flag.startswith("--config.palette.")]
    result = forked(*command, *flags, *palette, f"--workdir={tmp_path / 'named'}")
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "named/task.json").read_text())["info"]["label_names"]["label"] == [
        "soil",
        "crop",
        "weed",
    ]


def test_one_class_is_not_trained_on(tmp_path):
    folder = write_classes(tmp_path / "set/train", classes=["cat"])
    config = small_config("cifar10", tmp_path, dataset=str(folder.parent))
    with pytest.raises(RunError, match="only one class"):
        open_task(config).spec  # noqa: B018
    config.dataset = str(folder.rename(tmp_path / "photos"))
    with pytest.raises(ValueError, match="Put each class's photos in a folder"):
        open_task(config)


@pytest.mark.parametrize("as_photos", [False, True])
def test_crop_cuts_the_middle_in_place_of_squashing(as_photos):
    image = np.zeros((20, 60, 3), np.uint8)
    image[:, 10:50] = 255
    source = ip.as_source([{"image": image}], mixed_sizes=as_photos)
    for crop in (True, False):
        batch = ip.recipes.denoising({"train": source}, (8, 16), crop=crop, batch_size=8).train[0]
        assert batch["image"].shape == (8, 8, 16, 3) and (batch["image"].min() > 0.99) == crop


@pytest.mark.parametrize(
    ("name", "text", "order"),
    [
        ("cifar10", "balanced", ip.orders.balanced("label")),
        ("simclr", "weighted(label)", ip.orders.weighted("label")),
        ("denoise", " repeated(times=3)", ip.orders.repeated(3)),
    ],
)
def test_a_config_names_an_order_and_reads_a_bucket_in_place(name, text, order, tmp_path):
    for split in ("train", "test"):
        small_source(shape=(32, 32, 3)).save(f"memory:/{tmp_path}/{split}")
    task = open_task(small_config(name, tmp_path, dataset=f"memory:/{tmp_path}", order=text, cache_limit=1e6))
    assert task.data.train.order == order and task.data.train.source.remotes


@pytest.mark.parametrize("text", ["balance", "repeated", "repeated(3).times", "blocks(print(1))"])
def test_an_order_that_cannot_be_read_is_refused(text, tmp_path):
    with pytest.raises(ValueError, match=r"Did you mean 'balanced'|Write it like"):
        open_task(small_config("cifar10", tmp_path, order=text))


@pytest.mark.slow
def test_a_vae_trains_on_photos_with_no_labels(tmp_path):
    write_photos(tmp_path / "photos", [f"{n}.jpg" for n in range(10)])
    flags = {"dataset": tmp_path / "photos", "image_size": 8, "batch_size": 2}
    result = forked(*small_command("color_mnist", tmp_path, tmp_path / "run", **flags))
    assert result.returncode == 0, result.stderr
    scores = json.loads((tmp_path / "run/results.json").read_text())["eval"]["test"]
    assert np.isfinite(scores["elbo"]) and "digit_accuracy" not in scores


@pytest.mark.slow
def test_a_classifier_trains_on_listed_scans_and_predicts_them(tmp_path):
    (root := tmp_path / "scans").mkdir()
    for n in range(10):
        tifffile.imwrite(root / f"{n}.tif", np.full((8, 8), 400 * n, np.uint16))
    (root / "a.csv").write_text("scan,site,organ\n" + "".join(f"{n},x,{'ab'[n % 2]}\n" for n in range(10)))
    flags = {"dataset": root / "a.csv", "image": "scan", "label": "organ", "pixel_range": "(0,4095)"}
    flags |= {"class_names": "('b','a')", "batch_size": 2}
    result = forked(*small_command("cifar10", tmp_path, run := tmp_path / "run", **flags))
    assert result.returncode == 0 and "labels from 'organ'; 2 classes" in result.stderr, result.stderr
    result = forked("-m", "train.main", f"--workdir={run}", "--mode=predict", f"--inputs={root}")
    answers = list(map(json.loads, result.stdout.splitlines()))
    assert len(answers) == 10 and all(x["class"] == "ba"[x["label"]] for x in answers), result.stderr
