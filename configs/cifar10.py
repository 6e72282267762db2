"""Trains an image classifier on CIFAR-10, with the "airbench" method of Jordan 2024.

The model starts with a frozen layer that whitens 2 x 2 patches, and its convolutions are initialized to the
identity. The optimizer is Muon, with the norm of each convolution held fixed. Images are flipped in alternate
epochs (`augment.alternate`). The default is a narrow version of the paper's network, trained for about 9
epochs.

**Variants.**

- `:full` has the paper's widths, and trains for about 8 epochs with a batch size of 2,048. It aims at the
  paper's 94% accuracy. Like that result, it averages six views of each test image (`airbench.test_views`).
- `:convnet` is a plain convolutional network with AdamW. It is a good starting point for your own model.
- `:resnet` is ResNet-18 with SGD for 100 epochs. It needs an accelerator.

**Common changes.** Set `dataset` to a folder to train on your own images, and `airbench.widths` to change the
model's size. Setting `model` alone keeps the optimizer that was tuned for airbench, so start from `:convnet`
or `:resnet` to train another model.

**Differences from the paper.** The biases and the head are trained with Adam instead of SGD. In `:full`, the
whitening layer's bias is trained until the end of the run.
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
