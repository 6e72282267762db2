"""Trains a U-Net to remove Gaussian noise of a fixed level from MNIST.

**Variants.** `:full` trains a larger U-Net, with attention, on CIFAR-10.

**Common changes.**

- `stddev` sets the noise level.
- `dataset` names your own images. If they differ in size, also set `image_size`. Each image is then resized
  to a square, or cropped at its centre if `crop=True`.
"""

from ml_collections import ConfigDict
from train.configs import _common

VARIANTS = ("full",)


def get_config(variant: str = "") -> ConfigDict:
    config = _common.start("denoise", "mnist", "denoise", variant, VARIANTS)
    _common.use_unet(config, variant)
    config.num_steps = 50_000 if variant == "full" else 4000
    return config
