"""Trains a small convolutional network on easy Pathfinder images. It needs no download.

The task is to tell whether a dashed path connects two dots. The run generates 100,000 images of 32 pixels
with `ip.pathfinder`.

**Variants.** `:full` trains a larger network on a million hard images.

**Common changes.** `level` is `easy`, `intermediate` or `hard`, and `generator.size` is the number of images.
"""

from ml_collections import ConfigDict
from train.configs import _common

VARIANTS = ("full",)


def get_config(variant: str = "") -> ConfigDict:
    config = _common.start("lra", "generated_pathfinder32", "quickstart", variant, VARIANTS)
    config.update(batch_size=64, num_steps=3500, log_every=250, eval_every=4000, checkpoint_every=1000)
    config.update(level="easy", generator={"size": 100_000})
    config.convnet.update(widths=(24, 48, 48, 64, 64), strides=(2, 2, 1, 2, 1), max_pool=False)
    config.optimizer.update(name="muon", learning_rate=0.02, warmup=0.03, weight_decay=0.01)
    if variant == "full":
        config.update(level="hard", batch_size=512, num_steps=30_000)
        config.generator.size = 1_000_000
        config.convnet.update(widths=(64, 64, 128, 128, 128, 256, 256), strides=(1, 2, 1, 1, 2, 1, 2))
    return config
