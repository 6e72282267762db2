"""Settings that several configs share. `train.config_fields` declares every field, with its default."""

from ml_collections import ConfigDict, config_dict

from train.config_fields import FIELDS, add_defaults, to_config


def start(task: str, dataset: str, name: str, variant: str, variants: tuple[str, ...]) -> ConfigDict:
    """Returns a task's default fields, for the shipped config `name`, which has these `variants`."""
    if variant not in ("", *variants):
        raise ValueError(
            f"{name} has no variant {variant!r}. Write :{' or :'.join(variants)} after it, or nothing."
        )
    based_on = f"{name}:{variant}" if variant else name
    config = to_config(add_defaults({"task": task, "dataset": dataset, "based_on": based_on}))
    config.mixed_precision = variant.startswith("full")
    return config


def unset(config: ConfigDict, *names: str) -> None:
    """Sets fields to None, so that the run derives them. They keep their types, which flags need."""
    for name in names:
        config.update_from_flattened_dict({name: config_dict.placeholder(FIELDS[name].range.type)})


def use_adamw_for_classifying(config: ConfigDict) -> None:
    """Sets AdamW and label smoothing for a small conv net."""
    config.label_smoothing = 0.1
    config.optimizer.update(learning_rate=4e-3, warmup=0.2, weight_decay=0.1)


def use_resnet(config: ConfigDict, *, num_steps: int) -> None:
    """Sets the usual recipe for ResNet-18 on small images, which needs an accelerator."""
    config.update(
        model="resnet", batch_size=512, num_steps=num_steps, checkpoint_every=2000, mixed_precision=True
    )
    config.optimizer.update(name="sgd", learning_rate=0.4, warmup=0.05, weight_decay=5e-4)


def use_imagenet_splits(config: ConfigDict) -> None:
    """Holds out 1% of train for validation, and tests on the published validation split."""
    config.splits.update(train="train[:99%]", validation="train[99%:]", test="validation")


def use_unet(config: ConfigDict, variant: str) -> None:
    """Sets what denoising and diffusion share."""
    if variant == "full":
        config.update(dataset="cifar10", flip=True, log_every=250, eval_every=10_000, checkpoint_every=10_000)
        config.unet.update(widths=(128, 256, 256), blocks=3, patch=1, attention=True, dropout=0.1)
        config.optimizer.update(learning_rate=2e-4, warmup=0.01, clip_norm=1.0)
    else:
        config.update(batch_size=32, log_every=250, eval_every=3000, checkpoint_every=1000)
        config.optimizer.update(learning_rate=3e-3, warmup=0.05, clip_norm=1.0)
