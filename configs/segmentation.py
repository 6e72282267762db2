"""Trains a small U-Net for semantic segmentation on your own images and masks.

There is no default data set. Set `dataset` to any data with label maps that `ip.load` reads, such as a folder
that holds `images/` and `masks/`.

**Variants.** `:full` trains a wider model on crops of 512 pixels, with a short side of up to 768.

**Common changes.**

- `class_names` names the classes, in the order of their numbers.
- `pipeline.short_side` is the resolution that the model works at. If most images have a short side longer
  than this, all are resized to it. The default is 192 pixels.
- `pipeline.crop_size` is the side of a training crop. The default is 128 pixels.
"""

from ml_collections import ConfigDict
from train.configs import _common

VARIANTS = ("full",)


def get_config(variant: str = "") -> ConfigDict:
    config = _common.start("segmentation", "", "segmentation", variant, VARIANTS)
    config.update(batch_size=8, num_steps=3200, log_every=200, eval_every=800)
    config.pipeline.crop_size = 128
    config.optimizer.update(name="muon", learning_rate=0.03, warmup=0.05, weight_decay=0.03)
    if variant == "full":
        config.update(batch_size=32, num_steps=30_000, eval_every=3000, checkpoint_every=3000)
        config.pipeline.update(crop_size=512, scale=(0.5, 2.0), short_side=768)
        config.segmenter.update(widths=(64, 128, 256, 384, 512), blocks=3)
    return config
