"""ResNet-50 on ImageNet. :full is the standard 90 epochs; without it, a few steps check the set-up."""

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
