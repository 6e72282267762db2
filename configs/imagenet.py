"""Trains ResNet-50 on ImageNet, with SGD on random resized crops of 224 pixels.

The default takes only 50 small steps and scores 1% of the validation images, to check your setup.

**Variants.** `:full` is the standard 90 epochs, with a batch size of 1,024. It holds out the last 1% of the
training images as `validation`, and reports ImageNet's validation set as `test`.

**Common changes.** `photos.store_size=256` shrinks the images once, when they are stored, so that they decode
faster.
"""

from ml_collections import ConfigDict
from train.configs import _common

VARIANTS = ("full",)


def get_config(variant: str = "") -> ConfigDict:
    config = _common.start("classification", "imagenet2012", "imagenet", variant, VARIANTS)
    config.update(model="resnet", image_size=224)
    config.resnet.update(depth=50, small_stem=False)
    config.optimizer.update(name="sgd", warmup=5 / 90, weight_decay=1e-4)
    if variant == "full":
        _common.use_imagenet_splits(config)
        config.update(batch_size=1024, num_steps=111_500, eval_every=5000, checkpoint_every=2500)
        config.optimizer.learning_rate = 0.4
    else:
        config.splits.update(train="train[:99%]", validation="", test="validation[:1%]")
        config.update(batch_size=8, num_steps=50, log_every=10)
        config.optimizer.learning_rate = 0.003
    return config
