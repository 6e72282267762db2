"""CIFAR-100's fine labels, trained as CIFAR-10 is, with the same variants."""

from ml_collections import ConfigDict
from train.configs import cifar10

VARIANTS = cifar10.VARIANTS


def get_config(variant: str = "") -> ConfigDict:
    config = cifar10.get_config(variant)
    config.update(dataset="cifar100", based_on=config.based_on.replace("cifar10", "cifar100"))
    return config
