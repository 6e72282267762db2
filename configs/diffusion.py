"""A class-conditional diffusion model of MNIST, or with :full of CIFAR-10."""

from ml_collections import ConfigDict
from train.configs import _common

VARIANTS = ("full",)


def get_config(variant: str = "") -> ConfigDict:
    config = _common.start("diffusion", "mnist", "diffusion", variant, VARIANTS)
    _common.use_unet(config, variant)
    config.update(num_steps=6000, ema_decay=0.995)
    if variant == "full":
        config.update(num_steps=400_000, ema_decay=0.9999)
        config.sampler.update(steps=250, guidance=1.0)
    return config
