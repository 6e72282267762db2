"""A small U-Net on --config.dataset=FOLDER, which holds images/ and masks/. :full is wider."""

from ml_collections import ConfigDict, config_dict

from configs import _defaults


def get_config(variant: str = "") -> ConfigDict:
    config = _defaults.base("segmentation", "", variant)
    config.update(batch_size=8, num_steps=3200, log_every=200, eval_every=800, jitter=0.4, class_balance=0.35)
    config.mask = config_dict.placeholder(str)
    config.pipeline = ConfigDict({"crop_size": 128, "scale": (0.75, 1.5), "short_side": 192})
    config.segmenter = ConfigDict({"widths": (16, 32, 64, 96, 128), "blocks": 2, "patch": 2})
    config.optimizer.update(name="muon", learning_rate=0.03, warmup=0.05, weight_decay=0.03)
    if _defaults.is_full(variant):
        config.update(batch_size=32, num_steps=30_000, eval_every=3000, checkpoint_every=3000)
        config.pipeline.update(crop_size=512, scale=(0.5, 2.0), short_side=768)
        config.segmenter.update(widths=(64, 128, 256, 384, 512), blocks=3)
    return config
