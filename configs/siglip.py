"""Two small towers on --config.dataset=FOLDER, whose images have captions. :full is SigLIP's B/16 in size."""

from ml_collections import ConfigDict
from train.configs import _common

VARIANTS = ("full",)


def get_config(variant: str = "") -> ConfigDict:
    config = _common.start("siglip", "", "siglip", variant, VARIANTS)
    config.update(image_size=32, num_steps=3000, log_every=200, checkpoint_every=1000)
    config.projection.outputs = 128
    config.optimizer.update(name="muon", learning_rate=0.02, warmup=0.05, weight_decay=0.02)
    if variant == "full":
        config.update(model="vit", image_size=224, batch_size=1024, num_steps=100_000, jitter=0.0)
        config.update(logit_bias=-10.0, eval_every=5000, checkpoint_every=5000)
        config.pipeline.least_area = 1.0
        config.vit.update(patch=16, width=768, depth=12, heads=12, mlp_width=3072)
        config.text.update(vocabulary_size=65_536, width=768, depth=12, heads=12)
        config.projection.update(hidden=3072, outputs=768)
        config.optimizer.update(name="adamw", learning_rate=1e-3, beta2=0.95, weight_decay=0.1, clip_norm=1.0)
    return config
