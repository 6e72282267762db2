import json
import os
import signal
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from PIL import Image

import train
from tests.forks import Fork, forked
from tests.helpers import small_source, write_files
from tests.training import (
    linear_config,
    logged,
    saved_bytes,
    small_command,
    small_config,
    write_all_data,
    write_arrays,
)
from train import claims
from train.errors import RunError
from train.hosts import Stopped
from train.run import open_task, run_training
from train.stepping import Stepper
from train.tasks.classification import Classification


@pytest.fixture
def data_dir(tmp_path):
    return write_all_data(tmp_path / "data")


@pytest.mark.parametrize("name", ["mnist", pytest.param("mnist:full", marks=pytest.mark.slow)])
def test_a_config_trains_and_fills_its_workdir(name, shallow_resnet, two_devices, data_dir, tmp_path):
    results = run_training(small_config(name, data_dir), tmp_path / "run")
    assert results == json.loads((tmp_path / "run/results.json").read_text())
    assert results["step"] == 2 and results["eval"]["test"]["count"] == 21 and 0 < results["input_wait"] < 1
    for pattern in ("config.json", "events.out.*", "parameters.txt", "predictions.png", "checkpoints/2"):
        assert list((tmp_path / "run").glob(pattern)), pattern
    colours = {colour for _, colour in Image.open(tmp_path / "run/curves.png").getcolors(1 << 16)}
    assert {(0x1F, 0x77, 0xB4), (0xFF, 0x7F, 0x0E)} <= colours  # training's, and validation's


@pytest.mark.slow
def test_a_workdir_named_like_a_pattern_resumes_and_may_be_renamed(data_dir, tmp_path, caplog):
    caplog.set_level("INFO")
    names = [tmp_path / name for name in ("widths=[8, 16]*", "plain", "again[1]")]
    for steps, folder in enumerate(names, 2):
        run_training(small_config("mnist", data_dir, num_steps=steps), folder)
        folder.rename(names[(steps - 1) % 3])
    assert "Resuming at step 2" in caplog.text and "Resuming at step 3" in caplog.text


def test_what_is_no_workdir_is_refused_and_left_alone(data_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text('{"hidden_size": 768}')
    with pytest.raises(RunError, match="is not a run's config"):
        run_training(small_config("mnist", data_dir), tmp_path)
    with pytest.raises(ValueError, match="like gs://bucket/folder"):
        run_training(small_config("mnist", data_dir), "gs:/bucket/run")
    assert "hidden_size" in (tmp_path / "config.json").read_text() and not (tmp_path / "gs:").exists()


@pytest.mark.parametrize("name", ["metrics.jsonl", "results.json", "checkpoints/1/model.pt", "samples.png"])
def test_another_programs_results_are_left_alone(name, data_dir, tmp_path):
    write_files(tmp_path / "out", {name: b'{"step": 500}'})
    with pytest.raises(RunError, match="holds no run of ours"):
        run_training(small_config("mnist", data_dir), tmp_path / "out")
    assert [file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file()] == [
        b'{"step": 500}'
    ]


@pytest.mark.usefixtures("light_runs")
def test_a_stopped_run_logs_what_an_unbroken_one_does_to_its_file_and_to_a_writer(tmp_path):
    def run(name, writer):
        data = write_arrays(tmp_path / "a.npz", [0, 1] * 8, test=1)
        config = linear_config(data, tmp_path, num_steps=20, log_every=8)
        config.optimizer.update(learning_rate=0.5, warmup=0.0, schedule="linear")
        train.train_and_evaluate(config, tmp_path / name, writers=[writer])
        return [
            {k: v for k, v in x.items() if k not in ("examples_per_second", "input_wait")}
            for x in logged(tmp_path / name)
        ]

    write_files(tmp_path / "whole", {"train.log": b"A file that no run would replace is no obstacle."})
    whole = run("whole", writer := mock.Mock())

    def take_steps(self, most, flags, usual=Stepper.take_steps):
        usual(self, most, flags)
        if self.step == 11:
            os.kill(os.getpid(), signal.SIGTERM)

    with mock.patch.object(Stepper, "take_steps", take_steps), pytest.raises(Stopped, match="at step 11"):
        run("broken", mock.Mock())
    assert run("broken", mock.Mock()) == whole
    assert [line["learning_rate"] for line in whole] == pytest.approx(
        [0.5 * (21 - n) / 20 for n in (8, 16, 20)]
    )
    *lines, final = ({"step": call.args[0], **call.args[1]} for call in writer.write_scalars.call_args_list)
    scores = json.loads((tmp_path / "whole/results.json").read_text())["eval"]["test"]
    assert lines == logged(tmp_path / "whole")
    assert final == {"step": 20, **{f"results/test/{name}": value for name, value in scores.items()}}
    assert writer.write_hparams.call_args.args[0]["optimizer.learning_rate"] == 0.5
    assert writer.write_images.call_args.args[1]["predictions"].ndim == 4
    assert writer.flush.called and not writer.close.called


@pytest.mark.slow
@pytest.mark.usefixtures("light_runs")
def test_a_used_workdir_may_grow_but_not_change(data_dir, tmp_path, caplog):
    def run(**changes):
        return run_training(linear_config("mnist", data_dir, log_every=1, **changes), tmp_path / "run")

    assert run() == run() == run(checkpoint_every=7)
    with pytest.raises(RunError, match=r"optimizer\.warmup was 0\.2 and is now 0\.5"):
        run(**{"optimizer.warmup": 0.5})
    with pytest.raises(RunError, match="num_steps was 2 and is now 1"):
        run(num_steps=1)
    assert run(num_steps=5, profile_step=4)["step"] == 5 and "schedule" in caplog.text
    assert [line["step"] for line in logged(tmp_path / "run")] == [1, 2, 3, 4, 5]
    assert list((tmp_path / "run").rglob("*.xplane.pb"))


def test_two_runs_cannot_share_a_workdir(data_dir, tmp_path):
    with claims.claim(tmp_path / "run"), pytest.raises(RunError, match="Another run"):
        run_training(small_config("mnist", data_dir), tmp_path / "run")


def test_a_nan_loss_stops_the_run_and_shows_the_batch(data_dir, tmp_path, monkeypatch):
    config = small_config("mnist", data_dir, num_steps=20, checkpoint_every=4)
    ids, sound = open_task(config).data.train[3]["id"].tolist(), Classification.score

    def poisoned(self, model, batch, rngs, training):
        poison = jnp.where(batch["id"] == ids[0], jnp.nan, 1)[:, None, None, None]
        return sound(self, model, {**batch, "image": batch["image"] * poison}, rngs, training=training)

    monkeypatch.setattr(Classification, "score", poisoned)
    with pytest.raises(RunError, match="loss became NaN at step 3"):
        run_training(config, tmp_path / "run")
    assert json.loads((tmp_path / "run/nan_step_3.json").read_text())["ids"] == ids
    assert (tmp_path / "run/nan_step_3.png").exists() and not list((tmp_path / "run").glob("checkpoints/*"))


@pytest.mark.slow
def test_a_killed_run_ends_as_one_left_alone(data_dir, tmp_path):
    def command(name):
        return small_command(
            "mnist", data_dir, tmp_path / name, num_steps=300, checkpoint_every=50, log_every=10
        )

    (victim := Fork(command("killed"))).wait_for("step 130/")
    victim.kill()
    assert "Resuming at step" in forked(*command("killed")).stderr
    assert forked(*command("alone")).returncode == 0
    assert saved_bytes(tmp_path / "killed", 300) == saved_bytes(tmp_path / "alone", 300)
    killed, alone = (
        [(x["step"], x["train/loss"]) for x in logged(tmp_path / n)] for n in ("killed", "alone")
    )
    assert killed == alone


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.batchsize=8", "Did you mean 'batch_size'"),
        ("--config.learning_rate=1", "Did you mean 'optimizer.learning_rate'"),
        ("--config.seed=one", "seed"),
        ("--config=configs/cifar10.py:resent", "Write :full or :convnet or :resnet"),
        ("--config=configs/cifar1.py", "Did you mean 'configs/cifar10.py'"),
        ("--batch_size=8", "Did you mean --config.batch_size?"),
        ("--inputs=photos", "--inputs has no effect without --mode=predict"),
        ("--config.dataset=cifar", "Did you mean 'cifar10'"),
        ("--config.seed=0", "cifar-10-binary.tar.gz failed"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, flag, message):
    result = forked("-m", "train.main", "--config=configs/cifar10.py", f"--workdir={tmp_path}/run", flag)
    assert result.returncode == 1 and message in result.stderr and result.stderr.count("\n") == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_asks_xla_for_repeatable_steps(tmp_path, monkeypatch, light_runs, deterministic):
    options = {}

    def jit(function, usual=jax.jit, **arguments):
        options[getattr(function, "__name__", "")] = arguments.get("compiler_options")
        return usual(function, **arguments)

    monkeypatch.setattr("train.learner.jax", SimpleNamespace(**vars(jax) | {"jit": jit}))
    for split in ("train", "test"):
        small_source(20 + len(split), (28, 28, 1), seed=len(split)).save(tmp_path / "set" / split)
    run_training(linear_config(tmp_path / "set", tmp_path, deterministic=deterministic), tmp_path / "run")
    expected = {"xla_gpu_deterministic_ops": True} if deterministic else None
    assert options["_train_step"] == options["_train_steps"] == options["_score_batch"] == expected
