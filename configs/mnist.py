"""Trains a small convolutional network on MNIST for 2 epochs, with AdamW.

**Variants.** `:full` trains ResNet-18 with SGD for 20 epochs.

**Common changes.** Set `dataset` to a folder to train on your own images. This config does not flip images,
so set `augment.flip=True` if yours may be mirrored.
"""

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
