"""What earlier releases stored still opens. Never change these fixtures: add new ones beside them."""

import base64
import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import input_pipeline as ip
import train
from input_pipeline.store.reading import damaged_files
from tests.helpers import ROOT, assert_same, random_images, small_source, write_files
from tests.photos import scene
from tests.released import pins
from train import evaluate as scoring
from train.errors import RunError
from train.run import run_training
from train.workdir import saved_config

FIXTURES = ROOT / "tests/fixtures"

pytestmark = pytest.mark.usefixtures("light_runs")


@pytest.mark.parametrize("version", [1, 2])
def test_a_store_of_arrays(version):
    source = ip.load(FIXTURES / f"arrays_v{version}")
    assert_same(source[:], {**small_source(10, (4, 4, 3))[:], "name": list("abcdefghié")})
    assert source.info.class_names == list("wxyz") and not damaged_files(source.info.store)


@pytest.mark.parametrize("version", [1, 2])
def test_a_store_of_photos(version):
    source = ip.load(FIXTURES / f"photos_v{version}")
    assert source.paths([0, 1, 2]) == ["plain.jpg", "turned.jpg", "lossless.png"]
    for image, expected in zip(
        source[:]["image"], [scene(160, 170), np.rot90(scene(), -1), scene(9, 7)], strict=True
    ):
        assert np.abs(image.astype(int) - expected).mean() < 3
    cut = ip.Loader(source.select([0]), 8, transform=ip.center_crop(40))[0]["image"][0]
    np.testing.assert_array_equal(cut, source[0]["image"][60:100, 65:105])


def unpack(fixture, folder):
    """The fixture holds each of a store's files in base64."""
    files = json.loads((FIXTURES / fixture).read_text())
    write_files(folder, {name: base64.b64decode(data) for name, data in files.items()})


def test_version_3_of_a_store(tmp_path):
    unpack("captions_v3.json", tmp_path / "old")
    expected = {
        "caption": [("a dog", "un café", "犬"), (), ("",)],
        "latent": np.array([[1.5, -2], [0.15625, 2.0**100], [0, 255]], jnp.bfloat16),
    }
    source = ip.load(tmp_path / "old")
    assert source.column("caption").tolist() == expected["caption"] and not damaged_files(tmp_path / "old")
    np.testing.assert_array_equal(source.column("latent"), expected["latent"], strict=True)
    assert source.digest == ip.from_arrays(expected).digest


def test_version_3_of_a_store_with_boxes(tmp_path):
    unpack("boxes_v3.json", tmp_path / "old")
    expected = {
        "boxes": [[[1, 2, 3, 4.5], [0, 0, 8, 8]], []],
        "box_labels": [[1, 0], []],
        "box_crowd": [[False, True], []],
        "keypoints": [[[[2, 3, 2]], [[0, 0, 0]]], []],
    }
    source = ip.load(tmp_path / "old")
    assert {name: [own.tolist() for own in source.column(name)] for name in expected} == expected
    assert source.info.label_names == {"box_labels": ["cat", "dog"], "keypoints": ["nose"]}
    assert source.digest == ip.from_arrays(expected).digest and not damaged_files(tmp_path / "old")


def test_version_1_of_a_position():
    transform = ip.chain(ip.random_crop(4, pad=1), ip.random_flip(), ip.one_hot(4), ip.mixup(1.0))
    batches = iter(ip.Loader(ip.load(FIXTURES / "arrays_v1"), 8, seed=3, transform=transform))
    batches.restore(FIXTURES / "position_v1.json")
    batch = next(batches)
    assert batch["id"].tolist() == [3, 7, 2, 8, 9, 5, 4, 1]
    assert batch["image"][0, :, 0, 0].tolist() == pytest.approx([156.667, 118.575, 133.32, 18.431], abs=1e-3)


def test_version_1_of_a_workdir(tmp_path):
    run = shutil.copytree(FIXTURES / "workdir_v1", tmp_path / "run")
    stored = json.loads((run / "results.json").read_text())
    assert scoring.evaluate(run)["eval"]["test"] == pytest.approx(stored["eval"]["test"], rel=1e-4)
    config = saved_config(str(run))
    config.num_steps += 1
    assert run_training(config, run)["step"] == stored["step"] + 1
    (run / "format.json").write_text('{"version": 99}')
    with pytest.raises(RunError, match="format version 99"):
        run_training(config, run)


def test_version_1_of_a_workdir_predicts_with_its_data_as_with_its_task_record(tmp_path):
    run = shutil.copytree(FIXTURES / "workdir_v1", tmp_path / "run")
    with_data = train.load(run).predict(images := random_images(3, (32, 32, 1)))
    shutil.rmtree(tmp_path / "cache")
    shutil.copy(FIXTURES / "task_v1.json", run / "task.json")
    np.testing.assert_array_equal(train.load(run).predict(images), with_data)
    assert not (tmp_path / "cache/stores").exists()


def test_version_2_of_a_workdir(tmp_path):
    """Its checkpoints are of version 1, so the fixture holds only the other files."""
    run = shutil.copytree(FIXTURES / "workdir_v1", tmp_path / "run")
    stored = json.loads((run / "results.json").read_text())["eval"]["test"]
    shutil.copytree(FIXTURES / "workdir_v2", run, dirs_exist_ok=True)
    assert train.load(run).class_names == ["apart", "connected"] and not (tmp_path / "cache/stores").exists()
    assert scoring.evaluate(run)["eval"]["test"] == pytest.approx(stored, rel=1e-4)


def test_version_1_of_a_transform():
    for text, saved in json.loads((FIXTURES / "transforms_v1.json").read_text()).items():
        assert ip.support.transform_from_json(saved, vars(pins).get) == pins.chain_of(text)
