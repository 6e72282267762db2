"""A U-Net that removes noise of a fixed level from MNIST, or with :full from CIFAR-10."""

from ml_collections import ConfigDict
from train.configs import _common

VARIANTS = ("full",)


def get_config(variant: str = "") -> ConfigDict:
    config = _common.start("denoise", "mnist", "denoise", variant, VARIANTS)
    _common.use_unet(config, variant)
    config.num_steps = 50_000 if variant == "full" else 4000
    return config
