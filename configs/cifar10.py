"""CIFAR-10 by the recipe of Jordan 2024: a narrow net, or with :full the net that gets 94% in the paper.

:convnet is a plain conv net with AdamW, and a good start for a model of your own. :resnet is ResNet-18 with
SGD for 100 epochs, and needs an accelerator.
"""

from ml_collections import ConfigDict
from train.configs import _common

VARIANTS = ("full", "convnet", "resnet")


def get_config(variant: str = "") -> ConfigDict:
    config = _common.start("classification", "cifar10", "cifar10", variant, VARIANTS)
    config.update(log_every=200, eval_every=2000)
    if variant in ("convnet", "resnet"):
        config.update(batch_size=64, num_steps=4600)
        _common.use_adamw_for_classifying(config)
    else:
        config.update(model="airbench", batch_size=256, num_steps=1750, label_smoothing=0.2)
        config.augment.alternate = True
        config.optimizer.update(name="unit_muon", learning_rate=0.1, momentum=0.6, rates={"head": 0.3})
        config.optimizer.update(warmup=0.0, schedule="linear")
    if variant == "full":
        config.update(batch_size=2048, num_steps=200, checkpoint_every=2000)
        config.airbench.update(widths=(64, 256, 256), whitening_bias=True, test_views=True)
        config.optimizer.learning_rate = 0.24
    if variant == "resnet":
        _common.use_resnet(config, num_steps=9600)
        config.augment.update(shift=4, cutout=8)
    return config
