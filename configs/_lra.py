"""Settings that the Long Range Arena's configs share.

The full sizes are those published for S4 (Gu et al. 2022), and those of the benchmark's Transformer (Tay et
al. 2021) as its authors later corrected them.
"""

from ml_collections import ConfigDict


def use_adamw(config: ConfigDict, variant: str, *, num_steps: int) -> None:
    """Sets a small state-space model, or for the variant "transformer" a small Transformer, with AdamW."""
    config.update(model="ssm", batch_size=32, num_steps=num_steps)
    config.optimizer.update(learning_rate=1e-2, weight_decay=0.05, clip_norm=1.0, rates={"dynamics": 5e-3})
    if variant == "transformer":
        config.model = "transformer"
        config.optimizer.learning_rate = 3e-3


def use_pooling_and_muon(config: ConfigDict, *, num_steps: int) -> None:
    """Sets the recipe for two cores: the state-space model shortens the sequence, and Muon trains it."""
    config.update(model="ssm", batch_size=48, num_steps=num_steps)
    config.ssm.update(width=48, depth=6, bidirectional=True, pools=(4, 1, 2, 1, 2, 2))
    config.ssm.update(frequencies="linear", min_step=0.1, max_step=0.125)
    config.optimizer.update(name="muon", matrices=("blocks", "pools"), learning_rate=0.02, warmup=0.02)
    config.optimizer.update(schedule="linear", weight_decay=0.03, clip_norm=1.0)
    config.optimizer.rates = {"dynamics": 5e-3, "readout": 0.3, "skip": 0.1, "bias": 0.1, "head": 0.05}


def use_published(config: ConfigDict, variant: str) -> None:
    """Sets what the variants "full" and "full_transformer" have in every task."""
    config.update(eval_every=5000, checkpoint_every=5000)
    config.ssm.update(depth=6, state_size=64, bidirectional=True)
    config.optimizer.rates = {"dynamics": 1e-3}
    if variant == "full":
        config.model = "ssm"
        config.optimizer.weight_decay = 0.05
    else:
        config.model = "transformer"
        config.optimizer.warmup = 0.005


def use_pathfinder_sizes(config: ConfigDict) -> None:
    """Sets the published sizes that Pathfinder and Path-X share."""
    config.ssm.width = 256
    config.transformer.update(attention_width=16, mlp_width=32, dropout=0.2, attention_dropout=0.1)
    config.transformer.update(class_token=False, learn_positions=False)
