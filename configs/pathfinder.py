"""Generated Pathfinder, pixel by pixel: 1,024 steps. --config.dataset=pathfinder32 reads the release."""

from ml_collections import ConfigDict

from configs import _defaults, _lra


def get_config(variant: str = "") -> ConfigDict:
    config = _lra.base("generated_pathfinder32", variant)
    config.num_steps = 6000
    config.ssm.bidirectional = True
    if _defaults.is_full(variant):
        _lra.use_published(
            config,
            ssm={"batch_size": 64, "num_steps": 500_000, "learning_rate": 4e-3, "warmup": 0.1},
            transformer={"batch_size": 512, "num_steps": 62_400, "learning_rate": 1e-3, "warmup": 0.005},
        )
        config.ssm.width = 256
        config.transformer.update(
            width=128, attention_width=64, mlp_width=128, dropout=0.2, attention_dropout=0.1
        )
        config.transformer.update(class_token=False, learn_positions=False)
    return config
