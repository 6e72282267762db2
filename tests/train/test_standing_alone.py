"""A finished run predicts, samples and exports with its data gone and its workdir moved."""

import contextlib
import csv
import io
import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import train
from tests.helpers import random_images, write_files
from tests.photos import scene, write_classes
from tests.training import linear_config, small_config, small_transfer_config, write_all_data
from train import evaluate, predict
from train.errors import RunError
from train.restore import open_run

pytestmark = pytest.mark.usefixtures("two_devices")


def taken_away(tmp_path):
    """Deletes data/ and the cache, and moves run/."""
    for name in ("data", "cache"):
        shutil.rmtree(tmp_path / name)
    return (tmp_path / "run").rename(tmp_path / "moved")


def in_evaluation(folder):
    """The test split's source, and the answers for it through the run's own loader."""
    run = open_run(folder)
    batches = run.task.data.eval("test")
    answers = [np.asarray(jax.jit(run.task.predict)(run.model, x))[np.asarray(x["mask"])] for x in batches]
    return batches.source, np.concatenate(answers)


def call(file, images):
    return jax.export.deserialize(bytearray(file.read_bytes())).call(images)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cifar10", "lra_cifar10"])
def test_a_run_on_arrays_answers_as_in_evaluation(name, tmp_path):
    train.train_and_evaluate(small_config(name, write_all_data(tmp_path / "data")), tmp_path / "run")
    source, expected = in_evaluation(tmp_path / "run")
    images, names = np.array(source[:]["image"]), source.info.class_names
    run = train.load(taken_away(tmp_path))
    assert run.class_names == names and np.ptp(expected, axis=0).max() > 1e-4
    np.testing.assert_allclose(run.predict(images), expected, atol=1e-6)
    Image.fromarray(images[1].squeeze()).save(tmp_path / "a.png")
    np.testing.assert_allclose(run.predict(tmp_path / "a.png"), expected[1:2], atol=1e-6)
    mixed = run.predict([scene(50, 70), images[2], Image.fromarray(images[3].squeeze())])
    np.testing.assert_allclose(mixed[1:], expected[2:4], atol=1e-6)
    assert run.predict([]).shape == (0, 10)
    with pytest.raises(ValueError, match="trained on uint8 pixels, but these are float"):
        run.predict(images / 255)

    write_files(tmp_path, {"out/model.safetensors": b"pretrained"})
    with pytest.raises(ValueError, match=r"would replace .*model\.safetensors"):
        run.export(tmp_path / "out")
    file = run.export(run.export(tmp_path / "out/net.jax"))
    assert jax.export.deserialize(bytearray(file.read_bytes())).platforms == ("cpu", "cuda", "tpu")
    for count in (1, 7):
        np.testing.assert_allclose(call(file, images[:count]), expected[:count], atol=1e-6)
    assert json.loads((tmp_path / "out/net.classes.json").read_text())["class_names"] == names
    weights = safetensors.numpy.load_file(tmp_path / "out/net.safetensors")
    np.testing.assert_array_equal(weights["head/kernel"], run.model.head.kernel[...])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cifar10", "transfer"])
def test_a_run_on_photos_frames_them_as_in_evaluation(name, tmp_path):
    photos = write_classes(tmp_path / "data", classes=("=cat", "dog"))
    if name == "transfer":
        config = small_transfer_config(photos, photos)
    else:
        config = small_config(name, tmp_path, dataset=str(photos), image_size=16)
        config.photos.store_size = 12
    train.train_and_evaluate(config, tmp_path / "run")
    source, expected = in_evaluation(tmp_path / "run")
    inputs = shutil.copytree(photos, tmp_path / "inputs")
    paths = [inputs / "/".join(path.split("/")[-2:]) for path in source.paths(range(len(source)))]
    run = train.load(moved := taken_away(tmp_path))
    np.testing.assert_allclose(run.predict(paths), expected, atol=1e-6)
    assert not list(tmp_path.glob("cache/stores/*/*"))
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(scene()).save(tmp_path / "turned.png", exif=exif)
    upright = run.predict([Image.open(tmp_path / "turned.png"), np.rot90(scene(), -1), scene()])
    assert (upright[0] == upright[1]).all() and (upright[0] != upright[2]).any()

    write_files(inputs, {"bad.jpg": b"no photo"})
    table = predict.predict(moved, inputs=inputs, output=tmp_path / "out.csv").read_text()
    rows = {row["path"]: row for row in csv.DictReader(io.StringIO(table))}
    some = run.predict([inputs / "bad.jpg", paths[0]], skip_bad_files=True)
    np.testing.assert_allclose(some, [[np.nan] * 2, expected[0]], atol=1e-6)
    with pytest.raises(ValueError, match="channels first"):
        run.predict(scene().transpose(2, 0, 1))
    assert len(rows) == 13 and rows[str(inputs / "bad.jpg")]["error"]
    for path, answer in zip(paths, expected, strict=True):
        assert rows[str(path)]["class"] == ["'=cat", "dog"][answer.argmax()]
        assert float(rows[str(path)]["probability"]) == pytest.approx(answer.max(), abs=2e-6)


@pytest.mark.slow
def test_a_vae_samples_the_same_without_its_data(tmp_path):
    train.train_and_evaluate(small_config("color_mnist", write_all_data(tmp_path / "data")), tmp_path / "run")
    run = open_run(tmp_path / "run")
    expected = run.task.sample(run.model, jax.random.fold_in(jax.random.key(0), 0), np.arange(3)).images
    found = np.load(evaluate.sample(moved := taken_away(tmp_path), count=3))["image"]
    np.testing.assert_allclose(found, (expected + 1) * 127.5, atol=0.501)
    with pytest.raises(RunError, match="makes no predictions"):
        train.load(moved).export(tmp_path)
    with pytest.raises(RunError, match="takes no class"):
        evaluate.draw_samples(run.task, run.model, 3, 0, [1])


@pytest.mark.slow
def test_a_run_with_no_record_needs_its_data_until_it_is_scored(tmp_path):
    train.train_and_evaluate(small_config("mnist", write_all_data(tmp_path / "data")), tmp_path / "run")
    (tmp_path / "run/task.json").unlink()
    shutil.copytree(tmp_path / "run", tmp_path / "unscored")
    expected = train.load(tmp_path / "run").predict(images := random_images(2, (28, 28, 1)))
    evaluate.evaluate(tmp_path / "run")
    np.testing.assert_array_equal(train.load(taken_away(tmp_path)).predict(images), expected)
    with pytest.raises(RunError, match=r"needs its training data, because it has no task\.json"):
        train.load(tmp_path / "unscored")


@pytest.mark.parametrize(
    ("text", "is_marked"),
    [
        *((x, True) for x in ("=1+1", "+x", "-x", "@a", " =a", "\tx", "007", "1e5", "3/4", "MARCH1", "TRUE")),
        *((x, True) for x in ("#N/A", "#DIV/0!", "#NAME?", "1 September", "Sept 2", "june-1", "3 pm")),
        *((x, False) for x in ("cat", "7", "n01440764", "a=b", 'say "x"; y,\nz', "/a/1.jpg", "café", "may")),
    ],
)
def test_text_stays_text_in_a_spreadsheet(text, is_marked):
    table = predict.as_csv([{text: text, "p": -0.5}], [text, "p"]).decode("utf-8-sig")
    shown = "'" * is_marked + text
    assert list(csv.reader(io.StringIO(table), quoting=csv.QUOTE_NONNUMERIC)) == [[shown, "p"], [shown, -0.5]]


@pytest.mark.parametrize("form", ["class", "classes", "values"])
def test_only_earlier_predictions_are_replaced(form, tmp_path):
    line = {"path": "é.jpg", **predict._describe_prediction(np.array([0.2, 0.8]), form, ["a", "b"])}
    ours = [json.dumps(x).encode() + b"\n" for x in (line, {"path": "a", "error": "empty"})]
    ours += [
        b'{"path": "a", "mask": "a.png", "classes": []}\n',
        predict._lines_to_csv([line], ["a", "b"]),
        b"",
    ]
    theirs = [
        b'{"path": "a.jpg", "label": 1}\n',
        b'{"path": "a", "mask": "b"}\n',
        b'"path","age"\r\n"a",3\r\n',
    ]
    for content in (*ours, *theirs):
        (tmp_path / "out").write_bytes(content)
        with contextlib.nullcontext() if content in ours else pytest.raises(ValueError, match="no earlier"):
            predict._check_may_overwrite(tmp_path / "out")


def test_text_is_marked_in_linear_time():
    """A pattern that backtracks would not get through these."""
    for text in ("june" * 50_000 + "1x", " " * 200_000 + "1x", "1e" * 100_000 + "x"):
        assert predict.as_csv([], [text]) == f'"{text}"\r\n'.encode()


@pytest.mark.usefixtures("light_runs")
@pytest.mark.parametrize("pixel_range", [None, (0, 255)], ids=["uint8", "float"])
def test_a_run_on_npy_images_predicts_a_folder_of_them(pixel_range, tmp_path):
    images = random_images(12, (8, 8, 4)).astype(np.float32 if pixel_range else np.uint8)
    for number, image in enumerate(images):
        (folder := tmp_path / f"data/{'ab'[number // 6]}").mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{number:02}.npy", image)
    train.train_and_evaluate(
        linear_config(tmp_path / "data", tmp_path, pixel_range=pixel_range), tmp_path / "run"
    )
    run = train.load(tmp_path / "run", trust_code=True)
    np.testing.assert_allclose(run.predict(tmp_path / "data"), run.predict(images), atol=1e-6)
    Image.fromarray(scene()).save(tmp_path / "data/photo.png")
    with pytest.raises(ValueError, match=r"both photos and \.npy images"):
        run.predict(tmp_path / "data")
