"""What the Long Range Arena's configs share.

The :full settings are those published for S4 (Gu et al. 2022) and for the benchmark's Transformer
(Tay et al. 2021). Fields that differ between the two follow `config.model`.
"""

from types import SimpleNamespace

from ml_collections import ConfigDict, FieldReference, config_dict

from configs import _defaults


def base(dataset: str, variant: str) -> ConfigDict:
    config = _defaults.base("lra", dataset, variant)
    _defaults.add_sizing(config)
    config.level = "hard"
    config.generator = ConfigDict({"size": 200_000, "seed": 0})
    config.label_smoothing = 0.0
    config.loss = config_dict.placeholder(str)
    config.batch_size = 32
    config.model = "ssm"
    config.model_args = ConfigDict()
    config.ssm = ConfigDict(
        {"width": 32, "depth": 3, "state_size": 16, "bidirectional": False, "min_step": 1e-3, "dropout": 0.0}
    )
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
    config.optimizer.update(weight_decay=0.05, clip_norm=1.0, rates=ConfigDict({"dynamics": 5e-3}))
    config.optimizer.learning_rate = by_model(config, ssm=1e-2, transformer=3e-3)
    return config


def by_model(config: ConfigDict, *, ssm: float, transformer: float) -> FieldReference:
    """A value that follows `config.model` until it is set itself."""
    choose = SimpleNamespace(
        fn=lambda _, model: transformer if model == "transformer" else ssm, args=[config.get_ref("model")]
    )
    return FieldReference(ssm, op=choose)


def use_published(config: ConfigDict, *, ssm: dict[str, float], transformer: dict[str, float]) -> None:
    """Each model's dict gives its batch_size, num_steps, learning_rate and warmup."""

    def chosen(name: str) -> FieldReference:
        return by_model(config, ssm=ssm[name], transformer=transformer[name])

    config.batch_size, config.num_steps = chosen("batch_size"), chosen("num_steps")
    config.update(eval_every=5000, checkpoint_every=5000)
    config.optimizer.update(clip_norm=0.0, rates=ConfigDict({"dynamics": 1e-3}))
    config.optimizer.learning_rate = chosen("learning_rate")
    config.optimizer.warmup = chosen("warmup")
    config.optimizer.weight_decay = by_model(config, ssm=0.05, transformer=0.0)
    config.ssm.update(depth=6, state_size=64, bidirectional=True)
