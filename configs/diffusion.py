"""Trains a class-conditional diffusion model on MNIST.

The same config trains on images with captions, and on latents that `python -m train.latents` has cached. It
conditions on captions if the data has captions and no labels.

**Variants.** `:full` trains a larger U-Net on CIFAR-10 for 400,000 steps, and samples in 250 steps without
guidance.

**Common changes.**

- `dataset` names your own images, or a folder of cached latents. If the images differ in size, also set
  `image_size`. Each image is then resized to a square, or cropped at its centre if `crop=True`.
- `condition=caption` conditions on captions even if the data has labels.
- `flip=True` mirrors half of the images.
- `sampler.steps`, `sampler.eta` and `sampler.guidance` control sampling. They may change after training.

**Differences from the paper.** `:full` aims at the FID of 3.17 that DDPM reports on CIFAR-10. Unlike DDPM, it
is class-conditional, predicts the velocity, and uses a cosine noise schedule. The Fréchet distance that
`--mode=eval` reports uses DINOv2 features, so it cannot be compared with FID.
"""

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
