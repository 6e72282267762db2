"""MNIST, pixel by pixel: 784 steps. The benchmark has no settings for it, so :full takes CIFAR-10's."""

from ml_collections import ConfigDict

from configs import _defaults, lra_cifar10


def get_config(variant: str = "") -> ConfigDict:
    config = lra_cifar10.get_config(variant)
    config.dataset = "mnist"
    if not _defaults.is_full(variant):
        config.num_steps = 1500
    return config
