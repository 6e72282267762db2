"""Trains a sequence model on the Long Range Arena's image task: gray CIFAR-10, as sequences of 1,024 pixels.

The model reads one pixel after another, and is not told the width of the image. The default model is the
state-space model S4D.

**Variants.**

- `:full` has the model size and learning rate published for S4. It aims at S4's accuracy of 88.65%.
- `:full_transformer` has the settings of the benchmark's Transformer, as its authors later corrected them. It
  aims at their 42.44%.
- `:adamw` is a small state-space model with AdamW. It is a good starting point for your own model.
- `:transformer` is a small Transformer with AdamW.

**Common changes.** `dataset` names your own images. If they differ in size, also set `image_size`. Each image
is then resized to a square, or cropped at its centre if `crop=True`.

**Differences from the papers.** The state-space model is the diagonal form of S4. `:full` has a batch size of
48 instead of 50, so that 8 devices divide it. To finish on two cores, the default config makes three more
changes, which none of these variants makes:

- `ssm.pools` shortens the sequence. Before each block, a linear layer merges that many neighbouring steps
  into one, starting with four pixels. Set it to `'()'` to keep every step.
- `ssm.frequencies`, `ssm.min_step` and `ssm.max_step` initialize the systems as in S4D-Lin, with a short
  memory.
- The optimizer is Muon.
"""

from ml_collections import ConfigDict
from train.configs import _common, _lra

VARIANTS = ("full", "adamw", "transformer", "full_transformer")


def get_config(variant: str = "") -> ConfigDict:
    config = _common.start("lra", "cifar10", "lra_cifar10", variant, VARIANTS)
    if not variant:
        _lra.use_pooling_and_muon(config, num_steps=2500)
    elif variant in ("adamw", "transformer"):
        _lra.use_adamw(config, variant, num_steps=3000)
    else:
        _lra.use_published(config, variant)
        config.ssm.update(width=512, dropout=0.1)
        config.transformer.update(width=128, heads=8, attention_width=64, mlp_width=128)
        config.transformer.update(dropout=0.3, attention_dropout=0.2)
    if variant == "full":  # S4's batch is 50, which 8 devices do not divide.
        config.update(batch_size=48, num_steps=180_000, optimizer={"learning_rate": 1e-2})
    if variant == "full_transformer":
        config.update(batch_size=256, num_steps=35_000, optimizer={"learning_rate": 5e-4})
    return config
