"""Each task through the one train loop, and using the finished run."""

import json
import shutil

import numpy as np
import pytest

from tests.forks import forked
from tests.helpers import python
from tests.training import saved_bytes, small_config, write_all_data
from train import evaluate as sampling
from train.errors import RunError
from train.run import run_training

pytestmark = pytest.mark.usefixtures("two_devices")


@pytest.fixture
def data_dir(tmp_path):
    return write_all_data(tmp_path / "data")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "generated"),
    [
        ("lra_cifar10:full_transformer", {}, False),
        ("pathfinder:full_transformer", {"transformer.heads": 1}, True),
    ],
)
def test_a_long_range_arena_config_trains(data_dir, tmp_path, name, changes, generated):
    results = run_training(small_config(name, data_dir, batch_size=2, **changes), tmp_path / "run")
    assert results["generated"] is generated and results["dataset"].startswith("generated") is generated
    assert np.isfinite(results["eval"]["test"]["loss"]) and (tmp_path / "run/predictions.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "metrics", "picture"),
    [
        ("color_mnist", {"autoencoding": True}, {"elbo", "kl", "drift", "digit_accuracy"}, "reconstructions"),
        ("denoise", {"image_size": 14}, {"mse"}, "denoised"),
        ("diffusion", {}, {"mse"}, "samples"),
    ],
)
def test_a_generative_task_resumes_bit_for_bit(data_dir, tmp_path, name, changes, metrics, picture):
    config, run = small_config(name, data_dir, num_steps=4, checkpoint_every=2, **changes), tmp_path / "run"
    alone, arrays = run_training(config, run), saved_bytes(run, 4)
    assert metrics <= alone["eval"]["test"].keys() and (run / f"{picture}.png").exists()
    shutil.rmtree(run / "checkpoints/4")
    (run / "results.json").unlink()
    assert run_training(config, run)["eval"] == alone["eval"] and saved_bytes(run, 4) == arrays
    if name == "denoise":
        with pytest.raises(RunError, match="makes no samples"):
            sampling.sample(run, count=1)


@pytest.mark.slow
def test_a_finished_run_is_scored_and_sampled_from_its_workdir_alone(data_dir, tmp_path):
    run = tmp_path / "run"
    trained = run_training(small_config("diffusion:full", data_dir, image_size=8), run)
    scored = forked("-m", "train.main", f"--workdir={run}", "--mode=eval", devices=2)
    assert json.loads(scored.stdout)["eval"]["test"] == pytest.approx(trained["eval"]["test"], rel=1e-4)
    flags = ["--mode=sample", "--num_samples=103", "--config.sampler.eta=0"]
    assert forked("-m", "train.main", f"--workdir={run}", *flags).returncode == 0
    samples = np.load(run / "sampled.npz")
    assert samples["image"].shape == (103, 8, 8, 3) and (samples["label"] == np.arange(103) % 10).all()
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["2"]


@pytest.mark.slow
def test_a_workdir_without_a_run_gets_one_line(tmp_path):
    result = python("-m", "train.main", f"--workdir={tmp_path}", "--mode=eval")
    assert result.returncode == 1 and "holds no run" in result.stderr and result.stderr.count("\n") == 1
