"""CIFAR-100's fine labels, trained as CIFAR-10 is."""

from ml_collections import ConfigDict

from configs import cifar10


def get_config(variant: str = "") -> ConfigDict:
    config = cifar10.get_config(variant)
    config.dataset = "cifar100"
    return config
