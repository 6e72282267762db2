"""Diffusion trains on captions and on cached latents, and decodes its samples."""

import json
import shutil

import numpy as np
import pytest

import input_pipeline as ip
import train
from tests import clusters
from tests.autoencoders import write_autoencoder
from tests.training import logged, small_command, small_config, write_all_data, write_vit
from train import models, workdir
from train.evaluate import evaluate, sample
from train.run import open_task

pytestmark = pytest.mark.usefixtures("two_devices")

OWN_MODEL = """
from flax import nnx

class Net(nnx.Module):
    def __init__(self, input_shape, num_classes, *, rngs):
        self.embed = nnx.Embed(num_classes + 1, input_shape[-1], rngs=rngs)

    def __call__(self, noisy, time, tokens, token_mask):
        return noisy + self.embed(tokens).sum(axis=1, where=token_mask[..., None])[:, None, None]
"""


def write_latents(folder, autoencoder, shape=(2, 4, 4, 4), splits=("train", "test")):
    """Every latent of "high" is 3, and every latent of "low" is -3."""
    mean = np.tile(np.float32([3, -3]), 8).reshape(-1, *[1] * len(shape)) * np.ones(shape, np.float32)
    fields = {"latent_mean": mean, "latent_std": np.full_like(mean, 0.01), "caption": ["high", "low"] * 8}
    if autoencoder:
        fields["autoencoder"] = [str(autoencoder)] * len(mean)
    for split in splits:
        ip.from_arrays(fields).save(folder / split)
    return str(folder)


@pytest.fixture
def autoencoder(tmp_path):
    return write_autoencoder(tmp_path / "vae", scaling_factor=0.5, shift_factor=-1.0)


def test_latents_are_scaled_for_the_model_and_unscaled_for_the_decoder(autoencoder, tmp_path):
    task = open_task(
        small_config("diffusion", tmp_path, dataset=write_latents(tmp_path / "set", autoencoder))
    )
    batch = next(task.data.eval().as_numpy())
    assert batch["image"][:2].mean(axis=(1, 2, 3)) == pytest.approx([2, -1], abs=0.01)
    wanted = models.load_autoencoder(autoencoder).decode(batch["image"][:3] * 2 - 1).clip(-1, 1)
    np.testing.assert_allclose(task.images({"image": batch["image"][:3]}), wanted, atol=1e-4)
    assert (task.input_shape, task.image_shape, task.config.condition) == ((4, 4, 4), (8, 8, 3), "caption")


def test_training_drops_captions_and_evaluation_does_not(tmp_path):
    data = write_all_data(tmp_path) / "captioned"
    changes = {"dataset": str(data), "image_size": 8, "label_dropout": 0.5, "batch_size": 400}
    recipe = open_task(small_config("diffusion", tmp_path, **changes)).data
    assert (recipe.train[0]["token_mask"].sum(axis=1) == 1).mean() == pytest.approx(0.5, abs=0.1)
    assert (next(recipe.eval().as_numpy())["token_mask"].sum(axis=1)[:12] == 4).all()


def test_a_store_that_does_not_fit_is_refused(autoencoder, tmp_path):
    def refuses(message, dataset, **changes):
        with pytest.raises(ValueError, match=message):
            open_task(small_config("diffusion", tmp_path, dataset=dataset, **changes))

    refuses("does not say which autoencoder", write_latents(tmp_path / "a", None))
    refuses("has moved, set config.autoencoder", write_latents(tmp_path / "b", tmp_path / "gone"))
    refuses(
        "flip needs the latents of the mirror",
        write_latents(tmp_path / "c", autoencoder, (4, 4, 4)),
        flip=True,
    )
    refuses("Put their channels last", write_latents(tmp_path / "d", autoencoder, (4, 8, 8)))
    write_latents(tmp_path / "d", "another/vae", (4, 8, 8), splits=["test"])
    refuses("several autoencoders", str(tmp_path / "d"))


@pytest.mark.slow
def test_a_run_on_latents_draws_what_a_caption_says_without_its_data(autoencoder, tmp_path):
    data, folder = write_latents(tmp_path / "set", autoencoder), tmp_path / "run"
    changes = {"num_steps": 400, "flip": True, "unet.widths": (16,), "unet.patch": 1, "sampler.guidance": 1.0}
    config = small_config("diffusion", tmp_path, dataset=data, **changes, **{"optimizer.learning_rate": 0.02})
    results = train.train_and_evaluate(config, folder)
    assert train.train_and_evaluate(config, folder) == results
    distances = evaluate(folder, features=str(write_vit(tmp_path / "vit")))["frechet_distance"]
    assert distances["samples"] < distances["noise"]

    shutil.rmtree(data)
    run = train.load(folder)
    drawn = run.sample(4, captions=["low", "high"])
    assert drawn["caption"].tolist() == ["low", "high"] * 2 and drawn["image"].shape == (4, 8, 8, 3)
    latents = np.float32([-3, 3])[:, None, None, None] * np.ones((4, 4, 4), np.float32)
    wanted = (models.load_autoencoder(autoencoder).decode(latents).clip(-1, 1) + 1) * 127.5
    errors = np.abs(drawn["image"][:, None] - wanted).mean(axis=(2, 3, 4))
    assert errors.argmin(axis=1).tolist() == [0, 1, 0, 1]
    assert set(np.load(sample(folder, count=10))["caption"]) == {"low", "high"}
    with pytest.raises(train.RunError, match="takes a caption, and no class"):
        run.sample(2, classes=[0])
    with pytest.raises(ValueError, match="captions must be"):
        run.sample(2, captions=[])


@pytest.mark.slow
def test_a_run_refuses_other_weights_for_its_autoencoder_and_follows_a_move(autoencoder, tmp_path):
    config = small_config("diffusion", tmp_path, dataset=write_latents(tmp_path / "set", autoencoder))
    train.train_and_evaluate(config, tmp_path / "run")
    config.update(num_steps=3, autoencoder=str(write_autoencoder(tmp_path / "other", seed=1)))
    with pytest.raises(train.RunError, match="the autoencoder was"):
        train.train_and_evaluate(config, tmp_path / "run")
    config.autoencoder = str(autoencoder.rename(tmp_path / "moved"))
    assert train.train_and_evaluate(config, tmp_path / "run")["step"] == 3
    assert train.load(tmp_path / "run").sample(1)["image"].shape == (1, 8, 8, 3)


@pytest.mark.slow
def test_an_own_model_gets_tokens_only_when_asked(tmp_path):
    (tmp_path / "net.py").write_text(OWN_MODEL)
    changes = {"dataset": str(write_all_data(tmp_path) / "captioned"), "model": f"{tmp_path}/net.py:Net"}
    config = small_config("diffusion", tmp_path, image_size=4, **changes)
    assert "tokens" not in open_task(config).data.train[0]
    config.condition = "caption"
    train.train_and_evaluate(config, tmp_path / "run")
    assert train.load(tmp_path / "run", trust_code=True).sample(2, captions="a")["image"].shape == (
        2,
        4,
        4,
        3,
    )


@pytest.mark.slow
def test_an_unconditional_run_from_before_captions_stays_so(tmp_path):
    data, folder = str(write_all_data(tmp_path) / "captioned"), tmp_path / "run"
    train.train_and_evaluate(
        small_config("diffusion", tmp_path, dataset=data, image_size=4, condition="label"), folder
    )
    saved = json.loads((folder / "config.json").read_text())
    old = {k: v for k, v in saved.items() if k not in ("condition", "text", "autoencoder", "checksum")}
    workdir.write_with_checksum(folder, workdir.CONFIG, old)
    config = small_config("diffusion", tmp_path, dataset=data, image_size=4, num_steps=3)
    assert train.train_and_evaluate(config, folder)["step"] == 3
    with pytest.raises(train.RunError, match="takes no caption"):
        train.load(folder).sample(1, captions="a red square")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["diffusion", "siglip"])
def test_two_hosts_train_and_score_on_captions_as_one_does(name, autoencoder, tmp_path):
    changes = {"num_steps": 4, "log_every": 1}
    if name == "diffusion":
        changes |= {"dataset": write_latents(tmp_path / "set", autoencoder), "flip": True}
    write_all_data(tmp_path)
    outcomes = []
    for processes in (1, 2):
        folder = tmp_path / f"on{processes}"
        ended = clusters.run(small_command(name, tmp_path, folder, **changes), processes)
        assert {code for code, _, _ in ended} == {0} and list(folder.glob("[rs]*.png")), ended
        scores = json.loads((folder / "results.json").read_text())["eval"]["test"]
        outcomes.append([*(line["train/loss"] for line in logged(folder)), scores["loss"], scores["count"]])
    assert outcomes[1] == pytest.approx(outcomes[0], rel=1e-3)
