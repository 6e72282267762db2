"""Trains a small image tower and a small text tower with SigLIP's loss, on your own images and captions.

There is no default data set. Set `dataset` to any data with captions that `ip.load` reads. The default config
works on images of 32 pixels, and its strong augmentation suits a few thousand of them.

**Variants.** `:full` has the sizes of SigLIP's B/16, and no augmentation. Its batch size of 256 fits one
H100, so raise it if you have more devices.

**Common changes.**

- `image_size` sets the resolution.
- Training crops, mirrors and rotates the images, and changes their colours. If your captions depend on
  orientation or colour, set `flip=False`, `rotation=0` or `gray=0`.
- `text.depth` is the number of attention blocks in the text tower. The default of 0 ignores word order, so
  use 2 or more for long captions.
- `text.tokenizer` is `words`, a SigLIP vocabulary such as `google/siglip-base-patch16-224`, or your own
  `file.py:function`. Set `text.vocabulary_size` and `text.end_token` to match it.
"""

from ml_collections import ConfigDict
from train.configs import _common

VARIANTS = ("full",)


def get_config(variant: str = "") -> ConfigDict:
    config = _common.start("siglip", "", "siglip", variant, VARIANTS)
    if variant == "full":
        config.update(model="vit", image_size=224, batch_size=256, num_steps=100_000, jitter=0.0)
        config.update(eval_every=5000, checkpoint_every=5000)
        config.pipeline.least_area = 1.0
        config.vit.update(patch=16, width=768, depth=12, heads=12, mlp_width=3072)
        config.text.update(vocabulary_size=65_536, width=768, depth=12, heads=12)
        config.projection.update(hidden=3072, outputs=768)
        config.optimizer.update(warmup=0.05, beta2=0.95, weight_decay=0.1, clip_norm=1.0)
    else:
        config.update(image_size=32, num_steps=3400, log_every=200, checkpoint_every=1000, logit_bias=-8.0)
        # A few thousand images are soon memorized without strong augmentation.
        config.update(flip=True, rotation=30.0, gray=0.15)
        config.pipeline.least_area = 0.35
        config.projection.outputs = 128
        config.optimizer.update(name="muon", learning_rate=0.02, warmup=0.05, weight_decay=0.05)
        config.optimizer.matrices = ("hidden", "head")
    return config
