"""CIFAR-10: a small conv net for 6 epochs, or with :full a ResNet-18 for 100."""

from ml_collections import ConfigDict

from configs import _defaults


def get_config(variant: str = "") -> ConfigDict:
    config = _defaults.classification("cifar10", variant)
    config.update(batch_size=64, num_steps=4600, log_every=200, eval_every=2000)
    if _defaults.is_full(variant):
        _defaults.use_resnet(config, num_steps=9600)
        config.augment.update(shift=4, cutout=8)
    return config
