"""Adapts a pretrained ResNet or Vision Transformer, or the model of an earlier run, to new data.

The default fine-tunes `timm/resnet18.a1_in1k` on 10 examples of each CIFAR-10 class. The fields that depend
on the weights are left unset, and the run derives them: a ResNet is fine-tuned, and a Vision Transformer gets
a linear probe.

**Variants.** `:full` fine-tunes either kind of model, by default `timm/resnet50.a1_in1k`. It uses Big
Transfer's image sizes, and its schedule for fewer than 20,000 examples: 500 steps of SGD with a batch size of
512.

**Common changes.**

- `dataset` names your own images. All of them are used, unless you set `per_class`.
- `pretrained` names other weights, such as `facebook/dinov2-small`, or an earlier run.
- `probe=False` fine-tunes a Vision Transformer instead of fitting a probe.
- `pipeline.crop_size=224` shows the model more detail than the default of 128 pixels, at about three times
  the cost.

**Differences from the paper.** Big Transfer's results used a resize that does not antialias. Set
`antialias=False` to match it.
"""

from ml_collections import ConfigDict
from train.configs import _common

VARIANTS = ("full",)


def get_config(variant: str = "") -> ConfigDict:
    config = _common.start("transfer", "cifar10", "transfer", variant, VARIANTS)
    config.log_every = 25
    _common.unset(config, "backbone", "pipeline.method")
    if variant == "full":
        config.update(pretrained="timm/resnet50.a1_in1k", batch_size=512, num_steps=500, checkpoint_every=250)
        config.resnet.depth = 50
        config.optimizer.update(name="sgd", learning_rate=0.003, warmup=0.2, drops=(0.4, 0.6, 0.8))
    else:
        config.update(batch_size=32, checkpoint_every=50)
        config.published_crop_size = 128
        config.optimizer.rates.head = 5e-3
        _common.unset(config, "probe", "num_steps", "optimizer.learning_rate")
    return config
