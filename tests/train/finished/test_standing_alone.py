"""A finished run predicts, samples and exports with its data gone and its workdir moved."""

import csv
import io
import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import input_pipeline as ip
import train
from tests.forks import forked
from tests.helpers import random_images, write_files, write_idx
from tests.photos import scene, write_classes
from tests.training import small_config, small_transfer_config, write_all_data
from train.errors import RunError
from train.finished import predictions, sampling, scoring, spreadsheet
from train.finished.opening import open_run

pytestmark = pytest.mark.usefixtures("two_devices")

OWN = """
import jax.numpy as jnp
from flax import nnx

import input_pipeline as ip
import train


def halve(example, key):
    return {{**example, "image": example["image"] / 2}}


class Brightness(train.Task):
    def load_data(self, **options):
        source = ip.load("mnist", "train", data_dir=options["data_dir"])
        self.offset = source[:]["image"].mean(axis=(0, 1, 2))
        steps = ip.chain(ip.center_crop(20), ip.map_examples({function}))
        return ip.recipes.Recipe({{"train": source}}, train_transform=steps, eval_transform=steps, **options)

    def create_model(self, rngs):
        return nnx.Linear(1, 1, rngs=rngs)

    def score(self, model, batch, rngs, *, training):
        return {{"loss": model(batch["image"][:, 0, 0])[:, 0] ** 2}}

    def predict(self, model, batch):
        return batch["image"].sum(axis=(1, 2)) + self.offset
"""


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
    table = predictions.predict(moved, inputs=inputs, output=tmp_path / "out.csv").read_text()
    rows = {row["path"]: row for row in csv.DictReader(io.StringIO(table))}
    some = run.predict([inputs / "bad.jpg", paths[0]], skip_bad_files=True)
    np.testing.assert_allclose(some, [[np.nan] * 2, expected[0]], atol=1e-6)
    with pytest.raises(ValueError, match="channels first"):
        run.predict(scene().transpose(2, 0, 1))
    assert len(rows) == 13 and rows[str(inputs / "bad.jpg")]["error"]
    for path, answer in zip(paths, expected, strict=True):
        assert rows[str(path)]["class"] == ["'=cat", "dog"][answer.argmax()]
        assert float(rows[str(path)]["probability"]) == pytest.approx(answer.max(), abs=2e-6)


def test_a_vae_samples_the_same_without_its_data(tmp_path):
    train.train_and_evaluate(small_config("color_mnist", write_all_data(tmp_path / "data")), tmp_path / "run")
    run = open_run(tmp_path / "run")
    expected = run.task.sample(run.model, jax.random.fold_in(jax.random.key(0), 0), np.arange(3)).images
    found = np.load(sampling.sample(moved := taken_away(tmp_path), count=3))["image"]
    np.testing.assert_allclose(found, (expected + 1) * 127.5, atol=0.501)
    with pytest.raises(RunError, match="makes no predictions"):
        train.load(moved).export(tmp_path)
    with pytest.raises(RunError, match="takes no class"):
        sampling.chosen(run.task, run.model, 3, 0, [1])


def own_run(tmp_path, function):
    write_idx(tmp_path / "data/mnist")
    (file := tmp_path / "mine.py").write_text(OWN.format(function=function))
    config = small_config("denoise", tmp_path / "data", task=f"{file}:Brightness")
    train.train_and_evaluate(config, tmp_path / "run")
    images = random_images(3, (28, 28, 1))
    offset = ip.load("mnist", data_dir=tmp_path / "data")[:]["image"].mean()
    return file, images, images[:, 4:24, 4:24].sum(axis=(1, 2)) / 2 + offset


def test_an_own_task_keeps_its_chain_and_attributes_and_names_its_file(tmp_path, caplog):
    file, images, expected = own_run(tmp_path, "halve")
    moved, text = taken_away(tmp_path), file.read_text()
    np.testing.assert_allclose(train.load(moved).predict(images), expected, rtol=1e-6)
    file.unlink()
    result = forked("-m", "train.main", f"--workdir={moved}", "--mode=export")
    assert f"needs your file mine.py, which is gone from {file}" in result.stderr
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    (moved / "mine.py").write_text(text)
    np.testing.assert_allclose(call(train.load(moved).export(moved), images), expected, rtol=1e-6)
    assert "has changed" not in caplog.text
    (moved / "mine.py").write_text(f"{text}\n# edited")
    train.load(moved)
    assert "mine.py has changed since" in caplog.text


def test_resuming_finds_the_runs_own_file_and_refuses_a_namesake(tmp_path, monkeypatch, caplog):
    def resume(task, steps):
        config = small_config("denoise", tmp_path / "data", task=task, num_steps=steps)
        return train.train_and_evaluate(config, tmp_path / "run")["step"]

    write_idx(tmp_path / "data/mnist")
    text = OWN.format(function="halve").encode()
    write_files(tmp_path, {"a/mine.py": text, "b/mine.py": text + b"# another"})
    monkeypatch.chdir(tmp_path / "a")
    resume("mine.py:Brightness", 2)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RunError, match=r"holds a run of .*a/mine\.py, and .*b/mine\.py differs"):
        resume("b/mine.py:Brightness", 2)
    assert resume("mine.py:Brightness", 3) == 3 and "has changed" not in caplog.text
    write_files(tmp_path, {"a/mine.py": text + b"# edited"})
    assert resume("a/mine.py:Brightness", 3) == 3 and "has changed" in caplog.text
    write_files(tmp_path, {"a/mine.py": text.replace(b"Linear(1, 1", b"Linear(1, 2")})
    with pytest.raises(RunError, match=r"are whole, but do not fit the model .*bias was \(1,\) and is now"):
        train.load(tmp_path / "run")


def test_a_lambda_in_the_chain_is_warned_of_and_needs_the_data(tmp_path, caplog):
    _, images, expected = own_run(tmp_path, "lambda example, key: halve(example, key)")
    assert "will need the training data" in caplog.text
    np.testing.assert_allclose(train.load(tmp_path / "run").predict(images), expected, rtol=1e-6)
    with pytest.raises(RunError, match=r"needs its training data.*<lambda>"):
        train.load(taken_away(tmp_path)).predict(images)


def test_a_run_with_no_record_needs_its_data_until_it_is_scored(tmp_path):
    train.train_and_evaluate(small_config("mnist", write_all_data(tmp_path / "data")), tmp_path / "run")
    (tmp_path / "run/task.json").unlink()
    shutil.copytree(tmp_path / "run", tmp_path / "unscored")
    expected = train.load(tmp_path / "run").predict(images := random_images(2, (28, 28, 1)))
    scoring.evaluate(tmp_path / "run")
    np.testing.assert_array_equal(train.load(taken_away(tmp_path)).predict(images), expected)
    with pytest.raises(RunError, match=r"no task\.json, so it needs its training data"):
        train.load(tmp_path / "unscored")


@pytest.mark.parametrize(
    ("text", "is_marked"),
    [
        *((x, True) for x in ("=1+1", "+x", "-x", "@a", " =a", "\tx", "007", "1e5", "3/4", "MARCH1", "TRUE")),
        *((x, False) for x in ("cat", "7", "n01440764", "a=b", 'say "x"; y,\nz', "/a/1.jpg", "café", "may")),
    ],
)
def test_text_stays_text_in_a_spreadsheet(text, is_marked):
    table = spreadsheet.as_csv([{text: text, "p": -0.5}], [text, "p"]).decode("utf-8-sig")
    shown = "'" * is_marked + text
    assert list(csv.reader(io.StringIO(table), quoting=csv.QUOTE_NONNUMERIC)) == [[shown, "p"], [shown, -0.5]]


@pytest.mark.parametrize("data", ["'mnist'", "options['data_dir'] + '/photos'"])
def test_a_numpy_function_in_evaluation_predicts_but_does_not_export(tmp_path, data):
    write_idx(tmp_path / "data/mnist")
    write_classes(tmp_path / "data/photos")
    code = (
        OWN.format(function="halve")
        .replace('"mnist"', data)
        .replace('source[:]["image"]', "jnp.ones((1,) * 4)")
    )
    code = code.replace(
        "ip.center_crop(20), ip.map_examples(halve)", "ip.map_numpy(halve), ip.center_crop(20)"
    )
    (tmp_path / "mine.py").write_text(code.replace("/ 2", "// 2").replace("[:, 0, 0]", "[:, 0, 0, :1] / 1"))
    config = small_config("denoise", tmp_path / "data", task=f"{tmp_path}/mine.py:Brightness")
    train.train_and_evaluate(config, tmp_path / "run")
    run = train.load(tmp_path / "run")
    image = np.full((20, 20, 1 if "mnist" in data else 3), 100, np.uint8)
    assert (run.predict(image) == 20 * 20 * 50 + 1).all()
    if "mnist" in data:
        with pytest.raises(ValueError, match="cannot hold Python"):
            run.export(tmp_path / "model.jax")
