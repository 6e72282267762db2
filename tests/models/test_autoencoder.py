"""The autoencoder computes what `diffusers` does, and refuses what it does not implement."""

import json

import jax
import numpy as np
import pytest

from tests.autoencoders import write_autoencoder
from train import models

IMAGES = (np.arange(2 * 8 * 12 * 3) ** 2 % 101 / 50 - 1).reshape(2, 8, 12, 3).astype(np.float32)
FLUX_LIKE = {
    "widths": (4, 8, 8),
    "layers_per_block": 2,
    "latent_channels": 6,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
    "mid_block_add_attention": False,
    "scaling_factor": 0.3611,
    "shift_factor": 0.1159,
    "latents_mean": None,
}
# What diffusers 0.44 gives at [1, 1, -1, :3]: the mean, the std, and the image decoded from the mean.
USUAL_VALUES = [[0.12512, 0.81959, -0.07875], [1.08369, 0.74789, 0.68985], [0.0335, -0.50823, 0.03605]]
FLUX_LIKE_VALUES = [[-0.5733, -0.20536, 0.16628], [1.0433, 1.13622, 1.02894], [0.19917, -1.01156, 0.44302]]


@pytest.mark.parametrize(
    ("settings", "attributes", "expected"),
    [
        ({}, (0.18215, 0, 2), USUAL_VALUES),
        ({"old_names": True}, (0.18215, 0, 2), USUAL_VALUES),
        (FLUX_LIKE, (0.3611, 0.1159, 4), FLUX_LIKE_VALUES),
    ],
)
def test_it_agrees_with_diffusers(settings, attributes, expected, tmp_path):
    model = models.load_autoencoder(write_autoencoder(tmp_path, **settings))
    assert (model.scale, model.shift, model.factor) == attributes
    mean, std = model.encode(IMAGES)
    decoded = model.decode(mean)
    assert mean.shape == std.shape == (2, 8 // model.factor, 12 // model.factor, model.latent_channels)
    assert decoded.shape == IMAGES.shape
    np.testing.assert_allclose([each[1, 1, -1, :3] for each in (mean, std, decoded)], expected, atol=5e-5)


def test_products_have_full_precision_unless_less_is_asked_for(tmp_path):
    model = models.load_autoencoder(write_autoencoder(tmp_path))

    def products():
        text = jax.jit(models.Autoencoder.encode).lower(model, IMAGES).as_text()
        return [x for x in text.splitlines() if "stablehlo.convolution" in x or "stablehlo.dot" in x]

    assert {"HIGHEST" in line for line in products()} == {True}
    with jax.default_matmul_precision("bfloat16"):
        assert {"HIGHEST" in line for line in products()} == {False}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"act_fn": "relu"}, "act_fn='relu', which is not implemented"),
        ({"_class_name": "VQModel"}, "_class_name='VQModel'"),
        ({"latents_mean": [0, 0, 0, 0]}, "latents_mean="),
        ({"down_block_types": ["AttnDownEncoderBlock2D"] * 2}, "down_block_types="),
        ({"latent_channels": 8}, "does not fit this Autoencoder"),
        ({"use_quant_conv": False}, "no place for, such as quant_conv"),
    ],
)
def test_another_model_is_refused(change, message, tmp_path):
    config = write_autoencoder(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        models.load_autoencoder(tmp_path)


def test_missing_and_damaged_files_are_refused(tmp_path):
    weights = write_autoencoder(tmp_path) / "diffusion_pytorch_model.safetensors"
    for path in (weights, tmp_path / "absent"):
        with pytest.raises(ValueError, match="is not a folder"):
            models.load_autoencoder(path)
    weights.write_bytes(weights.read_bytes()[:-5])
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        models.load_autoencoder(tmp_path)


def test_other_inputs_are_refused(tmp_path):
    model = models.load_autoencoder(write_autoencoder(tmp_path))
    for images in (IMAGES.astype(np.uint8), IMAGES[0], IMAGES.transpose(0, 3, 1, 2)):
        with pytest.raises(ValueError, match="encode takes images on -1 to 1"):
            model.encode(images)
    with pytest.raises(ValueError, match="multiples of 2, not 7 x 12"):
        model.encode(IMAGES[:, 1:])
    with pytest.raises(ValueError, match="decode takes latents"):
        model.decode(IMAGES)
