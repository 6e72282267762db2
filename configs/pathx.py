"""Generated Path-X: 16,384 steps. --config.dataset=pathfinder128 reads the release.

On a CPU it only shows that the sequences fit and train; learning the task takes :full.
"""

from ml_collections import ConfigDict
from train.configs import _common, _lra

VARIANTS = ("full", "transformer", "full_transformer")


def get_config(variant: str = "") -> ConfigDict:
    config = _common.start("lra", "generated_pathfinder128", "pathx", variant, VARIANTS)
    config.ssm.update(bidirectional=True, min_step=1e-4)
    if variant.startswith("full"):
        _lra.use_published(config, variant)
        _lra.use_pathfinder_sizes(config)
        config.transformer.heads = 2
    else:
        _lra.use_adamw(config, variant, num_steps=100)
        config.update(batch_size=8, log_every=10, checkpoint_every=50, generator={"size": 2000})
    if variant == "full":
        config.update(batch_size=16, num_steps=500_000, optimizer={"learning_rate": 2e-3})
    if variant == "full_transformer":
        config.update(batch_size=64, num_steps=500_000, optimizer={"learning_rate": 1e-3, "clip_norm": 1.0})
        config.transformer.learn_positions = True
    return config
