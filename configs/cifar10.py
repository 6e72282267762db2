"""CIFAR-10 by the recipe of Jordan 2024: a narrow net, or with :full the one that reaches 94%.

Naming another model, or setting a field of `convnet`, `resnet` or `optimizer`, gives the plain recipe: a
conv net with AdamW, or with :full a ResNet-18 with SGD. To tune this one, add --config.model=airbench.
"""

from ml_collections import ConfigDict

from configs import _defaults
from configs._cases import UNSET, when


def get_config(variant: str = "") -> ConfigDict:
    config = _defaults.classification("cifar10", variant)
    config.update(batch_size=64, num_steps=4600, log_every=200, eval_every=2000)
    recipe = {
        "batch_size": 256,
        "num_steps": 1600,
        "label_smoothing": 0.2,
        "augment.alternate": True,
        "optimizer.name": "unit_muon",
        "optimizer.learning_rate": 0.1,
        "optimizer.momentum": 0.6,
        "optimizer.warmup": 0.0,
        "optimizer.decay": "linear",
        "optimizer.weight_decay": 0.0,
        "optimizer.rates.head": 0.3,
    }
    if _defaults.is_full(variant):
        _defaults.use_resnet(config, num_steps=9600)
        config.augment.update(shift=4, cutout=8)
        config.airbench.update(widths=(64, 256, 256), whitening_bias=True, test_views=True)
        recipe |= {"batch_size": 2048, "num_steps": 200, "optimizer.learning_rate": 0.24}
        recipe |= {"augment.shift": 2, "augment.cutout": 0}
    is_untouched = {"task": config.task, "convnet": UNSET, "resnet": UNSET, "optimizer": UNSET}
    when(config, is_untouched, {"model": "airbench"})
    when(config, {"model": "airbench"}, recipe)
    return config
