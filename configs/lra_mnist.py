"""Trains a sequence model on MNIST, as sequences of 784 pixels.

The Long Range Arena has no settings for MNIST, so this config uses those of `lra_cifar10`. It has the same
variants: `:full`, `:full_transformer`, `:adamw` and `:transformer`. The default, `:adamw` and `:transformer`
take 1,500 steps.
"""

from ml_collections import ConfigDict
from train.configs import lra_cifar10

VARIANTS = lra_cifar10.VARIANTS


def get_config(variant: str = "") -> ConfigDict:
    config = lra_cifar10.get_config(variant)
    config.update(dataset="mnist", based_on=config.based_on.replace("lra_cifar10", "lra_mnist"))
    if not variant.startswith("full"):
        config.num_steps = 1500
    return config
