"""MNIST: a small conv net for 2 epochs, or with :full a ResNet-18 for 20."""

from ml_collections import ConfigDict
from train.configs import _common

VARIANTS = ("full",)


def get_config(variant: str = "") -> ConfigDict:
    config = _common.start("classification", "mnist", "mnist", variant, VARIANTS)
    _common.use_adamw_for_classifying(config)
    config.update(batch_size=64, num_steps=1800, log_every=200)
    config.augment.update(shift=1, flip=False)
    config.convnet.update(widths=(16, 32, 64, 64), strides=(2, 2, 2, 1))
    if variant == "full":
        _common.use_resnet(config, num_steps=2300)
    return config
