"""A class-conditional diffusion model of MNIST, or with :full of CIFAR-10."""

from ml_collections import ConfigDict

from configs import _defaults


def get_config(variant: str = "") -> ConfigDict:
    config = _defaults.denoising("diffusion", variant)
    config.num_steps = 6000
    config.schedule = "cosine"
    config.timesteps = 1000
    config.label_dropout = 0.1
    config.ema_decay = 0.995
    config.sampler = ConfigDict({"steps": 25, "eta": 1.0, "guidance": 2.0})
    if _defaults.is_full(variant):
        config.update(num_steps=400_000, ema_decay=0.9999)
        config.sampler.update(steps=250, guidance=1.0)
    return config
