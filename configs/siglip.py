"""Two small towers on --config.dataset=FOLDER, whose images have captions. :full is SigLIP's B/16 in size."""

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
        # A few thousand images are soon learned by heart without strong augmentation.
        config.update(flip=True, rotation=30.0, gray=0.15)
        config.pipeline.least_area = 0.35
        config.projection.outputs = 128
        config.optimizer.update(name="muon", learning_rate=0.02, warmup=0.05, weight_decay=0.05)
        config.optimizer.matrices = ("hidden", "head")
    return config
