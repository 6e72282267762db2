"""Generated Path-X: 16,384 steps. --config.dataset=pathfinder128 reads the release.

On a CPU it only shows that the sequences fit and train; learning the task takes :full.
"""

from ml_collections import ConfigDict

from configs import _defaults, _lra
from configs._cases import when


def get_config(variant: str = "") -> ConfigDict:
    config = _lra.base("generated_pathfinder128", variant)
    config.ssm.update(bidirectional=True, min_step=1e-4)
    if _defaults.is_full(variant):
        _lra.use_published(
            config,
            ssm={"batch_size": 16, "num_steps": 500_000, "learning_rate": 2e-3, "warmup": 0.1},
            transformer={"batch_size": 64, "num_steps": 500_000, "learning_rate": 1e-3, "warmup": 0.005},
        )
        _lra.size_for_pathfinder(config)
        _lra.correct_transformer(config, width=32, heads=2, attention_width=16, mlp_width=32)
        corrected = {"transformer.learn_positions": True, "optimizer.clip_norm": 1.0}
        when(config, {"edition": 2, "model": "transformer"}, corrected)
    else:
        config.update(batch_size=8, num_steps=100, log_every=10, checkpoint_every=50)
        config.generator.size = 2000
    return config
