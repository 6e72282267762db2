"""Transfer from pretrained weights to --config.dataset=NAME_OR_FOLDER: by default, 10-shot CIFAR-10.

A ResNet is fine-tuned. A Vision Transformer, such as --config.pretrained=facebook/dinov2-small, gets a linear
probe. :full fine-tunes either, in Big Transfer's setting for under 20,000 examples.
"""

import re
from pathlib import Path

from ml_collections import ConfigDict, config_dict

from configs import _defaults
from configs._cases import when

_NAME_OF_A_VIT = (
    r"(?!.*resnet).*(?<![a-z])(vit|dino)(v\d|[sblgh]?(?![a-z]))"  # a word, as in vit-base or vitb16
)


def get_config(variant: str = "") -> ConfigDict:
    config = _defaults.base("transfer", "cifar10", variant)
    config.update(batch_size=32, num_steps=150, log_every=25, checkpoint_every=50)
    config.per_class = config_dict.placeholder(int)  # 0 is every example
    config.benchmark_per_class = 10  # where per_class is not set, and the data set is not a folder
    config.pipeline = ConfigDict({"subset_seed": 0, "mixup_per_example": False, "method": "bilinear"})
    config.pipeline.resize_size = config_dict.placeholder(int)
    config.pipeline.crop_size = config_dict.placeholder(int)
    config.pipeline.mixup_alpha = config_dict.placeholder(float)
    _defaults.add_policy(config)
    config.update(pretrained="timm/resnet18.a1_in1k", backbone="resnet", probe=False)
    config.resnet = ConfigDict({"depth": 18, "width": 64})
    config.freeze_batch_norm = True
    config.label_smoothing = 0.0
    config.loss = config_dict.placeholder(str)
    if _defaults.is_full(variant):
        config.update(pretrained="timm/resnet50.a1_in1k", batch_size=512, num_steps=500, checkpoint_every=250)
        config.resnet.depth = 50
        config.optimizer.update(name="sgd", learning_rate=0.003, warmup=0.2, drops=(0.4, 0.6, 0.8))
    else:
        config.pipeline.update(resize_size=160, crop_size=128)
        config.optimizer.update(learning_rate=5e-5, rates=ConfigDict({"head": 5e-3}))
        for_vit = {"probe": True, "optimizer.learning_rate": 1e-5, "pipeline.resize_size": None}
        when(config, {"backbone": "vit"}, for_vit)
    when(config, {"backbone": "vit"}, {"pipeline.method": "bicubic"})
    when(config, {"pretrained": _names_a_vit}, {"backbone": "vit"})
    when(config, {"probe": True}, {"num_steps": 0})
    return config


def _names_a_vit(pretrained: str | None) -> bool:
    """By the config.json beside the weights, or else by their name."""
    path = Path(pretrained or "").expanduser()
    if (file := (path.parent if path.is_file() else path) / "config.json").is_file():
        return b'"patch_size"' in file.read_bytes()
    return not path.exists() and bool(re.match(_NAME_OF_A_VIT, path.name.lower()))
