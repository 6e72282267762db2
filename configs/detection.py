"""Trains a small anchor-free object detector on your own images and boxes.

There is no default data set. Set `dataset` to any data with boxes that `ip.load` reads, such as a folder in
the COCO, Pascal VOC or YOLO layout.

**Variants.** `:full` is sized for COCO. It trains a larger model on images of 640 pixels, with large-scale
jitter from 0.1 to 2.

**Common changes.**

- `image_size` is the size that each image is fitted into. The default is 256 pixels. Raise it for small
  objects.
- `vertical_flip=True` suits images that have no natural orientation, such as microscope slides.
- `box_format` says what a box's four numbers mean, for a table that does not say so itself.
"""

from ml_collections import ConfigDict
from train.configs import _common

VARIANTS = ("full",)


def get_config(variant: str = "") -> ConfigDict:
    config = _common.start("detection", "", "detection", variant, VARIANTS)
    config.update(batch_size=4, num_steps=6000, log_every=500, eval_every=2000, checkpoint_every=2000)
    config.update(image_size=256, flip=True, jitter=0.2)
    config.pipeline.scale = (0.8, 1.25)
    config.optimizer.update(name="muon", learning_rate=0.02, warmup=0.05, weight_decay=0.25)
    if variant == "full":
        config.update(
            batch_size=32, num_steps=180_000, eval_every=10_000, checkpoint_every=5000, image_size=640
        )
        config.pipeline.scale = (0.1, 2.0)
        config.detector.update(widths=(96, 192, 256, 384, 512), blocks=3)
        config.optimizer.update(learning_rate=0.005, weight_decay=0.03)
    return config
