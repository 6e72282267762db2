"""The fields that experiments share. docs/training.md describes each."""

from typing import Any

from ml_collections import ConfigDict, config_dict


def is_full(variant: str) -> bool:
    if variant not in ("", "full"):
        raise ValueError(f"Unknown variant {variant!r}. Write :full after the config's name, or nothing.")
    return variant == "full"


def base(task: str, dataset: str, variant: str) -> ConfigDict:
    config = ConfigDict()
    config.task = task
    config.dataset = dataset
    config.data_dir = config_dict.placeholder(str)
    config.image = config_dict.placeholder(str)
    config.label = config_dict.placeholder(str)
    config.class_names = config_dict.placeholder(tuple)
    config.pixel_range = config_dict.placeholder(tuple)
    config.photos = ConfigDict(
        {"store_size": config_dict.placeholder(int), "skip_bad_files": False, "check_input": True}
    )
    config.photos.use_exif = config_dict.placeholder(bool)
    config.cache_limit = config_dict.placeholder(float)  # bytes, so that 20e9 will do
    config.order = config_dict.placeholder(str)
    config.seed = 0
    config.batch_size = 128
    config.num_steps = 1000
    config.num_epochs = config_dict.placeholder(object)  # a number, whole or not
    config.accumulation_steps = 1
    config.ema_decay = 0.0
    config.keep_best = config_dict.placeholder(object)  # a metric's name, or True
    config.fsdp = False
    config.log_every = 100
    config.eval_every = 1000
    config.checkpoint_every = 500
    config.profile_step = 0
    config.mixed_precision = is_full(variant)
    config.optimizer = optimizer()
    return config


def optimizer(**changes: Any) -> ConfigDict:
    rate = {"learning_rate": 1e-3, "warmup": 0.1, "schedule": "cosine", "drops": (), "rates": {}}
    others = {"name": "adamw", "momentum": 0.9, "weight_decay": 0.0, "clip_norm": 0.0, "matrices": ()}
    return ConfigDict(rate | others | changes)


def add_sizing(config: ConfigDict) -> None:
    """For a task that gives every image one size."""
    config.image_size = config_dict.placeholder(int)
    config.crop = False


def add_policy(config: ConfigDict) -> None:
    config.policy = config_dict.placeholder(str)
    config.rand_augment = ConfigDict({"num_ops": 2, "magnitude": 9.0, "space": "timm"})


def add_pathfinder(config: ConfigDict, *, level: str, size: int) -> None:
    config.level = level
    config.generator = ConfigDict({"size": size, "seed": 0})
    config.curriculum = ConfigDict({"easy": 0.0, "intermediate": 0.0})


def add_classifiers(config: ConfigDict) -> None:
    config.model = "convnet"
    config.model_args = ConfigDict()
    config.airbench = ConfigDict({"widths": (32, 64, 128), "whitening_bias": False, "test_views": False})
    config.convnet = ConfigDict(
        {"widths": (32, 64, 128, 128, 128), "strides": (2, 2, 2, 1, 1), "max_pool": True}
    )
    config.resnet = ConfigDict({"depth": 18, "width": 64, "small_stem": True})
    config.vit = ConfigDict({"patch": 8, "width": 128, "depth": 4, "heads": 4, "mlp_width": 256})


def classification(dataset: str, variant: str) -> ConfigDict:
    config = base("classification", dataset, variant)
    config.splits = ConfigDict({"train": "train[:98%]", "validation": "train[98%:]", "test": "test"})
    config.augment = ConfigDict({"shift": 2, "flip": True, "alternate": False, "cutout": 0})
    config.image_size = config_dict.placeholder(int)
    config.label_smoothing = 0.1
    config.loss = config_dict.placeholder(str)
    config.mixup_alpha = config.cutmix_alpha = 0.0
    add_policy(config)
    add_classifiers(config)
    config.optimizer.update(learning_rate=4e-3, warmup=0.2, weight_decay=0.1)
    return config


def use_resnet(config: ConfigDict, *, num_steps: int) -> None:
    """The usual recipe for ResNet-18 on small images."""
    config.update(model="resnet", batch_size=512, num_steps=num_steps, checkpoint_every=2000)
    config.optimizer.update(name="sgd", learning_rate=0.4, warmup=0.05, weight_decay=5e-4)


def denoising(task: str, variant: str) -> ConfigDict:
    config = base(task, "mnist", variant)
    config.update(batch_size=32, log_every=250, eval_every=3000, checkpoint_every=1000)
    add_sizing(config)
    config.flip = False
    config.unet = ConfigDict(
        {"widths": (32, 64), "blocks": 1, "patch": 2, "attention": False, "dropout": 0.0}
    )
    config.optimizer.update(learning_rate=3e-3, warmup=0.05, clip_norm=1.0)
    if is_full(variant):
        config.update(
            dataset="cifar10", flip=True, batch_size=128, eval_every=10_000, checkpoint_every=10_000
        )
        config.unet.update(widths=(128, 256, 256), blocks=3, patch=1, attention=True, dropout=0.1)
        config.optimizer.update(learning_rate=2e-4, warmup=0.01)
    return config
