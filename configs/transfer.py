"""Transfer from pretrained weights to --config.dataset=NAME_OR_FOLDER: by default, 10-shot CIFAR-10.

The fields that depend on the weights are left unset, and the run works them out: a ResNet is fine-tuned, and
a Vision Transformer, such as --config.pretrained=facebook/dinov2-small, gets a linear probe. :full fine-tunes
either, in Big Transfer's setting for under 20,000 examples.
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
