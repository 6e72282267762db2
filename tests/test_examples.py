"""The files in examples/ run as they say."""

import json
import shutil

import jax
import numpy as np
import pytest

import train
from tests.forks import forked
from tests.helpers import ROOT, cifar10_files, random_images, write_files, write_idx
from tests.training import saved_bytes, small_config, write_vit

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"


@pytest.fixture(autouse=True)
def data_dir(tmp_path):
    write_idx(tmp_path / "default")
    return tmp_path / "default"


@pytest.mark.usefixtures("two_devices", "no_network")
def test_the_notebook_goes_from_photos_to_predictions(data_dir, tmp_path, monkeypatch):
    """With a tiny model in the hub's cache. scripts/check_install.py runs it with the real one."""
    write_files(data_dir / "cifar10", cifar10_files("binary", 100))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub/models--facebook--dinov2-small"
    write_vit(repository / "snapshots/0", patch=32)
    write_files(repository, {"refs/main": b"0"})
    monkeypatch.chdir(tmp_path)
    names = {}
    for cell in json.loads((EXAMPLES / "photos_to_predictions.ipynb").read_text())["cells"]:
        exec("".join(cell["source"]) if cell["cell_type"] == "code" else "", names)
    assert names["scores"]["count"] == 3 and names["probabilities"].shape == (12, 3)
    assert {caption.split()[0] for caption in names["captions"]} <= {"class0", "class5", "class8"}


def test_the_own_loop_resumes_as_if_unbroken(tmp_path):
    def run(name, epochs):
        result = forked("-m", "examples.own_loop", tmp_path / name, epochs)
        assert result.returncode == 0, result.stderr
        return result.stdout

    whole = run("whole", 3)
    assert run("broken", 1) + run("broken", 3) == whole and whole.count("test accuracy") == 3
    for name in ("whole", "broken"):
        (tmp_path / f"{name}_run").mkdir()
        (tmp_path / name).rename(tmp_path / f"{name}_run/checkpoints")
    assert saved_bytes(tmp_path / "whole_run", 3) == saved_bytes(tmp_path / "broken_run", 3)


def test_the_own_task_runs_as_a_script(tmp_path):
    result = forked("-m", "examples.own_task", tmp_path / "run")
    assert result.returncode == 0 and "step 4/4" in result.stderr, result.stderr
    assert json.loads((tmp_path / "run/results.json").read_text())["eval"]["test"]["count"] == 21
    assert (tmp_path / "run/filled.png").exists()
    assert train.load(tmp_path / "run", trust_code=True).predict(random_images(2, (28, 28, 1))).shape == (
        2,
        28,
        28,
        1,
    )


@pytest.mark.usefixtures("two_devices")
@pytest.mark.parametrize("name", ["Perceptron", "Bridged"])
def test_an_own_model_resumes_bit_for_bit_and_exports(name, data_dir, tmp_path):
    config = small_config("mnist", data_dir, model=f"{EXAMPLES}/own_model.py:{name}", num_steps=4)
    config.update(checkpoint_every=2, accumulation_steps=2, model_args={"width": 4})
    results, arrays = train.train_and_evaluate(config, folder := tmp_path / "run"), saved_bytes(folder, 4)
    shutil.rmtree(folder / "checkpoints/4")
    (folder / "results.json").unlink()
    assert train.train_and_evaluate(config, folder)["eval"] == results["eval"]
    assert saved_bytes(folder, 4) == arrays
    run, images = train.load(folder, trust_code=True), random_images(3, (28, 28, 1))
    exported = jax.export.deserialize(bytearray(run.export(tmp_path / "a.jax").read_bytes()))
    # Alone or together, as dropout is off and batch norm goes by its statistics.
    np.testing.assert_allclose(exported.call(images[:1]), run.predict(images)[:1], atol=1e-6)
    if name == "Bridged":
        assert np.abs(run.model.net.BatchNorm_0["mean"][...]).max() > 0
