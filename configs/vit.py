"""A plain ViT with RandAugment and mixup, on CIFAR-10. :full is ViT-S/16 for 90 epochs of ImageNet."""

from ml_collections import ConfigDict

from configs import _defaults


def get_config(variant: str = "") -> ConfigDict:
    config = _defaults.classification("cifar10", variant)
    config.update(model="vit", policy="rand_augment", mixup_alpha=0.2, label_smoothing=0.0)
    config.update(num_steps=4500, log_every=250, eval_every=1500)
    config.rand_augment.magnitude = 5
    config.optimizer.update(learning_rate=2e-3, warmup=0.1, weight_decay=0.1, clip_norm=1.0)
    if _defaults.is_full(variant):
        config.update(dataset="imagenet2012", image_size=224, batch_size=1024, num_steps=111_500)
        config.update(eval_every=5000, checkpoint_every=2500)
        config.splits.update(train="train[:99%]", validation="train[99%:]", test="validation")
        config.rand_augment.update(space="big_vision", magnitude=10)
        config.vit.update(patch=16, width=384, depth=12, heads=6, mlp_width=1536)
        config.optimizer.update(learning_rate=1e-3, warmup=10_000 / config.num_steps)
    return config
