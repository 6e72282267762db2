"""Gray CIFAR-10, pixel by pixel: 1,024 steps. Try --config.model=transformer too."""

from ml_collections import ConfigDict

from configs import _defaults, _lra
from configs._cases import when


def get_config(variant: str = "") -> ConfigDict:
    config = _lra.base("cifar10", variant)
    config.num_steps = 3000
    if _defaults.is_full(variant):
        _lra.use_published(
            config,
            ssm={"batch_size": 50, "num_steps": 180_000, "learning_rate": 1e-2, "warmup": 0.1},
            transformer={"batch_size": 256, "num_steps": 35_000, "learning_rate": 5e-4, "warmup": 0.005},
        )
        config.ssm.update(width=512, dropout=0.1)
        config.transformer.update(heads=1, dropout=0.3, attention_dropout=0.2)
        _lra.correct_transformer(config, width=128, heads=8, attention_width=64, mlp_width=128)
        when(
            config, {"edition": 2, "model": _has_s4s_batch}, {"batch_size": 48}
        )  # 8 devices do not divide 50
    else:
        _lra.use_quick_recipe(config, num_steps=2500)
    return config


def _has_s4s_batch(model: str) -> bool:
    return model != "transformer"
