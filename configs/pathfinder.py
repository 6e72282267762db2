"""Generated Pathfinder, pixel by pixel: 1,024 steps. The variants are as for lra_cifar10.py.

The plain config starts on the easier levels, which the benchmark's entries and the variants do not. :release
is the same model on the published images, as is --config.dataset=pathfinder32 with any other variant.
"""

from ml_collections import ConfigDict
from train.configs import _common, _lra

VARIANTS = ("full", "release", "adamw", "transformer", "full_transformer")


def get_config(variant: str = "") -> ConfigDict:
    config = _common.start("lra", "generated_pathfinder32", "pathfinder", variant, VARIANTS)
    if variant.startswith("full"):
        _lra.use_published(config, variant)
        _lra.use_pathfinder_sizes(config)
        config.transformer.depth = 4
    else:
        config.update(log_every=500, eval_every=4000, checkpoint_every=1000, ssm={"bidirectional": True})
    if not variant:
        _lra.use_pooling_and_muon(config, num_steps=8000)
        config.curriculum.update(easy=0.25, intermediate=0.2)
    elif variant == "release":
        _lra.use_pooling_and_muon(config, num_steps=8000)
        config.dataset = "pathfinder32"
    elif variant == "full":
        config.update(batch_size=64, num_steps=500_000, optimizer={"learning_rate": 4e-3})
    elif variant == "full_transformer":
        config.update(batch_size=512, num_steps=62_400, optimizer={"learning_rate": 1e-3})
    else:
        _lra.use_adamw(config, variant, num_steps=6000)
    return config
