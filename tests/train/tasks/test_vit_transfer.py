"""Transfer from a Vision Transformer, by a probe and by fine-tuning."""

import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from ml_collections import ConfigDict
from PIL import Image

import train
from tests.helpers import random_images
from tests.training import write_vit
from train import evaluate as scoring
from train import models
from train.errors import RunError
from train.run import run_training

pytestmark = pytest.mark.usefixtures("two_devices")

# The first four features that the transformers package gives `write_vit`'s weights, by family and image size.
THEIRS = {
    ("dinov2", (10, 28)): [-0.39659, -0.69084, -0.29783, 0.87543],
    ("vit", (16, 16)): [-0.19968, -0.06289, 0.58093, -1.33117],
}


@pytest.mark.parametrize(("family", "size"), THEIRS)
def test_the_features_are_those_of_the_transformers_package(family, size, tmp_path):
    arguments = models.vit_settings(write_vit(tmp_path, family))["arguments"]
    model = nnx.eval_shape(lambda: models.ClassTokenViT((*size, 3), 1, **arguments, rngs=nnx.Rngs(0)))
    models.load_pretrained(model, tmp_path, head=False)
    del model.head
    features = jax.jit(models.ClassTokenViT.features)(model, random_images(1, (*size, 3)) / np.float32(255))
    np.testing.assert_allclose(features[0, :4], THEIRS[family, size], atol=1e-4)


def test_antialiased_positions_are_averages(tmp_path):
    arguments = models.vit_settings(write_vit(tmp_path))["arguments"]
    model = nnx.eval_shape(lambda: models.ClassTokenViT((4, 4, 3), 1, **arguments, rngs=nnx.Rngs(0)))
    models.load_pretrained(model, tmp_path, head=False, antialias=True)
    saved = safetensors.numpy.load_file(tmp_path / "model.safetensors")["embeddings.position_embeddings"][0]
    shrunk = [Image.fromarray(x.reshape(4, 4)).resize((1, 1), Image.BICUBIC) for x in saved[1:].T]
    np.testing.assert_allclose(model.positions[...], [saved[0], np.ravel(shrunk)], atol=1e-5)


def test_weights_that_do_not_fit_are_named(tmp_path):
    resnet = nnx.eval_shape(lambda: models.ResNet((8, 8, 3), 2, width=2, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="backbone=vit"):
        models.load_pretrained(resnet, write_vit(tmp_path))
    for text, message in (('{"model_type": "swin"}', "model_type is 'swin'"), ("{", "not a JSON object")):
        (tmp_path / "config.json").write_text(text)
        with pytest.raises(ValueError, match=message):
            models.vit_settings(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(ValueError, match=r"no file .*config\.json"):
        models.vit_settings(tmp_path / "model.safetensors")


def config_for(tmp_path, labels):
    """Each image's brightness tells its label. The held-out images differ by one level in one pixel."""
    images = np.broadcast_to(np.uint8(60 * (np.arange(24) % 3))[:, None, None], (24, 8, 8))
    held_out = images.copy()
    held_out[:, 0, 0] += 1
    np.savez(tmp_path / "set.npz", x_train=images, y_train=labels, x_val=held_out, y_val=labels)
    config = train.shipped_config("transfer")
    config.update(dataset=str(tmp_path / "set.npz"), pretrained=str(write_vit(tmp_path / "w")), batch_size=16)
    config.pipeline.crop_size = 8
    return config, images[..., None]


@pytest.mark.slow
def test_a_probe_changes_only_the_head_and_fine_tuning_can_follow(tmp_path):
    (config, images), run = config_for(tmp_path, np.arange(24) % 3), tmp_path / "run"
    results = run_training(config, run)
    assert (results["step"], results["eval"]["test"]["accuracy"]) == (0, 1)
    assert run_training(config, run) == results and scoring.evaluate(run)["eval"] == results["eval"]
    probed = train.load(run).model.embed.bias[...]
    with pytest.raises(RunError, match="pretrained was"):
        run_training(ConfigDict(config.to_dict() | {"pretrained": "google/vit-base-patch16-224"}), run)
    with pytest.raises(RunError, match="the pretrained weights was"):
        run_training(
            ConfigDict(config.to_dict() | {"pretrained": str(write_vit(tmp_path / "v", "vit"))}), run
        )
    config.num_steps, config.optimizer.learning_rate = 1, 2e-5
    assert run_training(config, run)["eval"]["test"]["accuracy"] == 1
    tuned = train.load(run).model
    assert (tuned.embed.bias[...] != probed).any()
    models.load_pretrained(tuned, tmp_path / "w", head=False)
    np.testing.assert_array_equal(tuned.embed.bias[...], probed)
    shutil.rmtree(tmp_path / "w")
    assert train.load(run).predict(images[:3]).argmax(axis=1).tolist() == [0, 1, 2]


@pytest.mark.slow
def test_a_probe_fits_values_too_and_is_kept_where_fine_tuning_does_worse(tmp_path):
    config, _ = config_for(tmp_path, 100.5 + 10 * (np.arange(24) % 3))
    config.update(keep_best=True, num_steps=1, optimizer={"learning_rate": 1.0})
    results = run_training(config, tmp_path / "run")
    assert results["best"]["step"] == 0 and results["eval"]["validation"]["mean_absolute_error"] < 0.5
