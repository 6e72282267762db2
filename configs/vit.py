"""Trains a small Vision Transformer from scratch on CIFAR-10, with RandAugment, mixup and Muon.

**Variants.** `:full` trains ViT-S/16 on ImageNet for 90 epochs with AdamW, following Beyer et al. 2022. It
aims at their top-1 accuracy of 76.5%.

**Common changes.** `rand_augment.space` chooses whose version of RandAugment is used, and
`rand_augment.magnitude` its strength. `cutmix_alpha` adds CutMix.

**Differences from the paper.**

- The smallest crop covers 8% of the image instead of 5%.
- Evaluation resizes bilinearly with antialiasing, instead of by area.
- Mixup pairs the batch with its reverse.
"""

from ml_collections import ConfigDict
from train.configs import _common

VARIANTS = ("full",)


def get_config(variant: str = "") -> ConfigDict:
    config = _common.start("classification", "cifar10", "vit", variant, VARIANTS)
    config.update(model="vit", policy="rand_augment", mixup_alpha=0.2)
    config.update(batch_size=256, num_steps=2400, log_every=200, eval_every=400)
    config.rand_augment.space = "torchvision"
    config.optimizer.update(name="muon", matrices=("embed", "blocks", "hidden"), clip_norm=1.0)
    config.optimizer.update(learning_rate=0.01, warmup=0.05, weight_decay=0.02)
    if variant == "full":
        _common.use_imagenet_splits(config)
        config.update(dataset="imagenet2012", image_size=224, batch_size=1024, num_steps=111_500)
        config.update(eval_every=5000, checkpoint_every=2500)
        config.rand_augment.update(space="big_vision", magnitude=10)
        config.vit.update(patch=16, width=384, depth=12, heads=6, mlp_width=1536)
        config.optimizer.update(name="adamw", matrices=(), learning_rate=1e-3, weight_decay=0.1)
        config.optimizer.warmup = 10_000 / config.num_steps
    return config
