"""Generated Pathfinder, pixel by pixel: 1,024 steps. --config.dataset=pathfinder32 reads the release.

Without :full, a run on generated images starts on the easier levels, which the benchmark's entries do not.
"""

from ml_collections import ConfigDict

from configs import _defaults, _lra
from configs._cases import Untouched, when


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
        _lra.size_for_pathfinder(config)
        _lra.correct_transformer(config, depth=4, width=32, attention_width=16, mlp_width=32)
    else:
        config.update(log_every=500, eval_every=4000, checkpoint_every=1000)
        _lra.use_quick_recipe(config, num_steps=8000)
        as_shipped = {"edition": 2, "dataset": config.dataset, "order": Untouched(config, "order")}
        when(config, as_shipped, {"curriculum.easy": 0.25, "curriculum.intermediate": 0.2})
    return config
