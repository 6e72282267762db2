"""MNIST: a small conv net for 2 epochs, or with :full a ResNet-18 for 20."""

from ml_collections import ConfigDict

from configs import _defaults


def get_config(variant: str = "") -> ConfigDict:
    config = _defaults.classification("mnist", variant)
    config.update(batch_size=64, num_steps=1800, log_every=200)
    config.augment.update(shift=1, flip=False)
    config.convnet.update(widths=(16, 32, 64, 64), strides=(2, 2, 2, 1))
    if _defaults.is_full(variant):
        _defaults.use_resnet(config, num_steps=2300)
    return config
