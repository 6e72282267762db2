"""Trains a small convolutional encoder on CIFAR-10 with SimCLR (Chen et al. 2020).

Training does not use the labels. They are only used to score the encoder with a linear probe.

**Variants.** `:full` trains ResNet-18 for 1,000 epochs. It aims at the published probe accuracy of about 91%.

**Common changes.** `dataset` names your own images, which need no labels. `temperature` sets the temperature
of the loss, and `pipeline.least_area` the smallest fraction of an image that a view covers.

**Differences from the paper.** `:full` uses SGD instead of LARS.
"""

from ml_collections import ConfigDict
from train.configs import _common

VARIANTS = ("full",)


def get_config(variant: str = "") -> ConfigDict:
    config = _common.start("simclr", "cifar10", "simclr", variant, VARIANTS)
    config.update(num_steps=2400, log_every=200, eval_every=2400)
    config.convnet.update(widths=(48, 96, 192, 256), strides=(2, 2, 2, 1), max_pool=False)
    config.optimizer.update(name="muon", learning_rate=0.03, warmup=0.05, weight_decay=0.02)
    if variant == "full":
        _common.use_resnet(config, num_steps=88_000)
        config.update(temperature=0.5, eval_every=8000)
        config.pipeline.least_area = 0.08
        config.projection.update(hidden=512, outputs=128)
        config.optimizer.update(learning_rate=0.5, warmup=0.01, weight_decay=1e-4)
    return config
