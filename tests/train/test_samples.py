"""A finished generative run: samples of chosen classes, and their distance from real images."""

import numpy as np
import pytest
import scipy.linalg

import input_pipeline as ip
import train
from tests.training import small_config, write_all_data, write_vit
from train.evaluate import _real_images, evaluate, frechet_distance
from train.run import run_training
from train.tasks.base import Samples
from train.tasks.diffusion import Diffusion

pytestmark = pytest.mark.usefixtures("two_devices")


def test_the_distance_is_frechets_formula():
    generator = np.random.RandomState(0)
    a, b = (generator.randn(count, 5) @ generator.randn(5, 5) + count / 40 for count in (40, 70))
    ours, theirs = np.cov(a, rowvar=False), np.cov(b, rowvar=False)
    spreads = np.trace(ours + theirs - 2 * scipy.linalg.sqrtm(ours @ theirs).real)
    assert frechet_distance(a, b) == pytest.approx(((a.mean(0) - b.mean(0)) ** 2).sum() + spreads)
    assert frechet_distance(a[:3], a[:3] + 2) == pytest.approx(20)  # fewer rows than features


@pytest.mark.slow
def test_diffusion_samples_chosen_classes_and_has_a_distance(tmp_path, caplog, monkeypatch):
    config = small_config("diffusion", write_all_data(tmp_path / "data"), image_size=4)
    run_training(config, folder := tmp_path / "run")
    run = train.load(folder)
    samples = run.sample(3, classes=["7", 2])
    assert samples["label"].tolist() == [7, 2, 7] and samples["image"].shape == (3, 4, 4, 1)
    assert (samples["image"][0] != samples["image"][2]).any()
    for classes, message in ((["cat"], "class 'cat'"), (10, "A class must"), ([], "is empty")):
        with pytest.raises(ValueError, match=message):
            run.sample(3, classes=classes)

    assert "frechet_distance" not in evaluate(folder) and "--distance_features" in caplog.text
    with pytest.raises(ValueError, match="no file"):
        evaluate(folder, features=str(tmp_path / "missing"))
    # A model that gives the very images that it is compared with is at no distance.
    first_half = np.random.RandomState(0).permutation(
        len(ip.load("mnist", "test", data_dir=config.data_dir))
    )[:10]
    real = lambda task, *_: Samples(_real_images(task, "test", first_half)[0], None)  # noqa: E731
    monkeypatch.setattr(Diffusion, "sample", real)
    found = evaluate(folder, features=str(write_vit(tmp_path / "vit")))["frechet_distance"]
    assert (found["split"], found["count"], found["side"]) == ("test", 10, 16)
    assert "sets of only 10" in caplog.text
    assert found["samples"] < 1e-6 < min(found["floor"], found["noise"])
