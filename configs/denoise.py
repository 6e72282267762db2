"""A U-Net that removes noise of a fixed level from MNIST, or with :full from CIFAR-10."""

from ml_collections import ConfigDict

from configs import _defaults


def get_config(variant: str = "") -> ConfigDict:
    config = _defaults.denoising("denoise", variant)
    config.stddev = 1.0
    config.num_steps = 50_000 if _defaults.is_full(variant) else 4000
    return config
