"""What the Long Range Arena's configs share.

The :full settings are those published for S4 (Gu et al. 2022) and for the benchmark's Transformer
(Tay et al. 2021). Fields that differ between the two follow `config.model`.
"""

from ml_collections import ConfigDict, config_dict

from configs import _defaults
from configs._cases import Untouched, second_edition_when, when


def base(dataset: str, variant: str) -> ConfigDict:
    config = _defaults.base("lra", dataset, variant)
    _defaults.add_sizing(config)
    _defaults.add_pathfinder(config, level="hard", size=200_000)
    config.label_smoothing = 0.0
    config.loss = config_dict.placeholder(str)
    config.batch_size = 32
    config.model = "ssm"
    config.model_args = ConfigDict()
    config.ssm = ConfigDict(
        {"width": 32, "depth": 3, "state_size": 16, "bidirectional": False, "min_step": 1e-3, "dropout": 0.0}
    )
    config.ssm.update(max_step=0.1, frequencies="inverse", pools=())
    config.transformer = ConfigDict(
        {
            "width": 32,
            "depth": 1,
            "heads": 4,
            "attention_width": 32,
            "mlp_width": 64,
            "class_token": True,
            "learn_positions": True,
            "dropout": 0.0,
            "attention_dropout": 0.0,
        }
    )
    config.optimizer.update(learning_rate=1e-2, weight_decay=0.05, clip_norm=1.0, rates={"dynamics": 5e-3})
    if not _defaults.is_full(variant):
        when(config, {"model": "transformer"}, {"optimizer.learning_rate": 3e-3})
    return config


def use_quick_recipe(config: ConfigDict, *, num_steps: int) -> None:
    """Edition 2, for two cores: the state-space model shortens the sequence as it goes, and Muon trains it.

    Naming another model, or setting a field of `optimizer`, gives edition 1.
    """
    config.tuned_optimizer = _defaults.optimizer(
        name="muon", learning_rate=0.02, warmup=0.02, schedule="linear", weight_decay=0.03, clip_norm=1.0
    )
    rates = {"dynamics": 5e-3, "readout": 0.3, "skip": 0.1, "bias": 0.1, "head": 0.05}
    config.tuned_optimizer.update(matrices=("blocks", "pools"), rates=rates)
    second_edition_when(config, {"model": "ssm", "optimizer": Untouched(config, "optimizer")})
    when(config, {"edition": 2}, {"batch_size": 48, "num_steps": num_steps})
    ssm = {"width": 48, "depth": 6, "bidirectional": True, "pools": (4, 1, 2, 1, 2, 2)}
    ssm |= {"frequencies": "linear", "min_step": 0.1, "max_step": 0.125}
    when(config, {"edition": 2}, {f"ssm.{name}": value for name, value in ssm.items()})


def size_for_pathfinder(config: ConfigDict) -> None:
    """As published, at either side."""
    config.ssm.width = 256
    config.transformer.update(width=128, attention_width=64, mlp_width=128, dropout=0.2)
    config.transformer.update(attention_dropout=0.1, class_token=False, learn_positions=False)


def correct_transformer(config: ConfigDict, **sizes: int) -> None:
    """Edition 2 has the sizes as the benchmark's authors corrected them."""
    second_edition_when(config, {})
    when(config, {"edition": 2}, {f"transformer.{name}": value for name, value in sizes.items()})


def use_published(config: ConfigDict, *, ssm: dict[str, float], transformer: dict[str, float]) -> None:
    """Each model's dict gives its batch_size, num_steps, learning_rate and warmup."""

    def by_field(settings: dict[str, float]) -> dict[str, float]:
        return {name if name in config else f"optimizer.{name}": value for name, value in settings.items()}

    config.update(eval_every=5000, checkpoint_every=5000)
    config.optimizer.update(clip_norm=0.0, rates={"dynamics": 1e-3})
    config.ssm.update(depth=6, state_size=64, bidirectional=True)
    config.update_from_flattened_dict(by_field(ssm))
    when(config, {"model": "transformer"}, by_field({**transformer, "weight_decay": 0.0}))
