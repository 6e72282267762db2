"""Trains a variational autoencoder (VAE) on ColorMNIST, which is MNIST painted in seven colours.

**Variants.** `:full` is a wider model, trained for 50,000 steps.

**Common changes.**

- `autoencoding=True` trains the autoencoding VAE of Cemgil et al. 2020.
- `vae.latents` sets the size of the latent vector.
- `dataset` names your own images. If they differ in size, also set `image_size`. Each image is then resized
  to a square, or cropped at its centre if `crop=True`.
"""

from ml_collections import ConfigDict
from train.configs import _common

VARIANTS = ("full",)


def get_config(variant: str = "") -> ConfigDict:
    config = _common.start("vae", "mnist", "color_mnist", variant, VARIANTS)
    config.update(batch_size=64, num_steps=4000, log_every=250, eval_every=4000, checkpoint_every=1000)
    config.optimizer.update(learning_rate=3e-3, warmup=0.05, clip_norm=100.0)
    if variant == "full":
        config.update(batch_size=256, num_steps=50_000, eval_every=10_000, checkpoint_every=10_000)
        config.vae.update(width=64, hidden=512)
        config.optimizer.learning_rate = 1e-3
    return config
