"""Gray CIFAR-10, pixel by pixel: 1,024 steps, for a state-space model or a Transformer.

:adamw is a state-space model without pooling or Muon, and a good start for a model of your own.
"""

from ml_collections import ConfigDict
from train.configs import _common, _lra

VARIANTS = ("full", "adamw", "transformer", "full_transformer")


def get_config(variant: str = "") -> ConfigDict:
    config = _common.start("lra", "cifar10", "lra_cifar10", variant, VARIANTS)
    if not variant:
        _lra.use_pooling_and_muon(config, num_steps=2500)
    elif variant in ("adamw", "transformer"):
        _lra.use_adamw(config, variant, num_steps=3000)
    else:
        _lra.use_published(config, variant)
        config.ssm.update(width=512, dropout=0.1)
        config.transformer.update(width=128, heads=8, attention_width=64, mlp_width=128)
        config.transformer.update(dropout=0.3, attention_dropout=0.2)
    if variant == "full":  # S4's batch is 50, which 8 devices do not divide.
        config.update(batch_size=48, num_steps=180_000, optimizer={"learning_rate": 1e-2})
    if variant == "full_transformer":
        config.update(batch_size=256, num_steps=35_000, optimizer={"learning_rate": 5e-4})
    return config
