"""MNIST, pixel by pixel: 784 steps. The benchmark has no settings for it, so it takes CIFAR-10's."""

from ml_collections import ConfigDict
from train.configs import lra_cifar10

VARIANTS = lra_cifar10.VARIANTS


def get_config(variant: str = "") -> ConfigDict:
    config = lra_cifar10.get_config(variant)
    config.update(dataset="mnist", based_on=config.based_on.replace("lra_cifar10", "lra_mnist"))
    if not variant.startswith("full"):
        config.num_steps = 1500
    return config
