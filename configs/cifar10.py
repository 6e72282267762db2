"""CIFAR-10 by the recipe of Jordan 2024: a narrow net, or with :full that of the paper's 94%.

Naming another model, or setting a field of `convnet`, `resnet` or `optimizer`, gives edition 1: a plain conv
net with AdamW, or with :full a ResNet-18 with SGD. This recipe's optimizer is `tuned_optimizer`.
"""

from ml_collections import ConfigDict

from configs import _defaults
from configs._cases import Untouched, second_edition_when, when


def get_config(variant: str = "") -> ConfigDict:
    config = _defaults.classification("cifar10", variant)
    config.update(batch_size=64, num_steps=4600, log_every=200, eval_every=2000)
    recipe = {"model": "airbench", "batch_size": 256, "num_steps": 1750, "label_smoothing": 0.2}
    recipe |= {"augment.alternate": True, "augment.shift": 2, "augment.cutout": 0}
    config.tuned_optimizer = _defaults.optimizer(
        name="unit_muon", learning_rate=0.1, momentum=0.6, warmup=0.0, schedule="linear", rates={"head": 0.3}
    )
    if _defaults.is_full(variant):
        _defaults.use_resnet(config, num_steps=9600)
        config.augment.update(shift=4, cutout=8)
        config.airbench.update(widths=(64, 256, 256), whitening_bias=True, test_views=True)
        config.tuned_optimizer.learning_rate = 0.24
        recipe |= {"batch_size": 2048, "num_steps": 200}
    untouched = {name: Untouched(config, name) for name in ("task", "convnet", "resnet", "optimizer")}
    second_edition_when(config, {**untouched, "model": Untouched(config, "model", "airbench")})
    when(config, {"edition": 2}, recipe)
    return config
