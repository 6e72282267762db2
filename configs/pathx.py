"""Generated Path-X: 16,384 steps. --config.dataset=pathfinder128 reads the release.

On a CPU it only shows that the sequences fit and train; learning the task takes :full.
"""

from ml_collections import ConfigDict

from configs import _defaults, _lra, pathfinder


def get_config(variant: str = "") -> ConfigDict:
    config = pathfinder.get_config(variant)
    config.dataset = "generated_pathfinder128"
    config.ssm.min_step = 1e-4
    if _defaults.is_full(variant):
        _lra.use_published(
            config,
            ssm={"batch_size": 16, "num_steps": 500_000, "learning_rate": 2e-3, "warmup": 0.1},
            transformer={"batch_size": 64, "num_steps": 500_000, "learning_rate": 1e-3, "warmup": 0.005},
        )
    else:
        config.update(batch_size=8, num_steps=100, log_every=10, checkpoint_every=50)
        config.generator.size = 2000
    return config
