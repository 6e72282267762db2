"""Trains an image classifier on the 100 fine labels of CIFAR-100.

The settings are those of `cifar10`, and so are the variants `:full`, `:convnet` and `:resnet`.
"""

from ml_collections import ConfigDict
from train.configs import cifar10

VARIANTS = cifar10.VARIANTS


def get_config(variant: str = "") -> ConfigDict:
    config = cifar10.get_config(variant)
    config.update(dataset="cifar100", based_on=config.based_on.replace("cifar10", "cifar100"))
    return config
