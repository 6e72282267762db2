"""The values that each field of a config may hold."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from train.settings.fields import flatten, group_of
from train.tasks.architectures import CLASSIFIERS
from train.tasks.catalogue import TASKS
from train.tasks.losses import LOSSES
from train.tasks.pathfinder_levels import LEVELS
from train.tasks.policies import POLICIES


class Range(NamedTuple):
    words: str
    holds: Callable[[Any], bool]

    def or_none(self) -> "Range":
        return Range(f"{self.words}, or None", lambda value: value is None or self.holds(value))

    def each(self, *, least: int = 0) -> "Range":
        def holds(values: Any) -> bool:
            return isinstance(values, tuple | list) and len(values) >= least and all(map(self.holds, values))

        return Range(f"a tuple of which each is {self.words}", holds)


def _number(words: str, test: Callable[[Any], bool], kind: type = numbers.Real) -> Range:
    return Range(words, lambda value: isinstance(value, kind) and test(value))


def _one_of(*choices: object) -> Range:
    return Range(f"one of {', '.join(map(str, choices))}", lambda value: value in choices)


_WHOLE = _number("a whole number of at least 0", lambda value: value >= 0, numbers.Integral)
_COUNT = _number("a whole number of at least 1", lambda value: value >= 1, numbers.Integral)
_POSITIVE = _number("a number above 0", lambda value: 0 < value < math.inf)
_AMOUNT = _number("a number of at least 0", lambda value: 0 <= value < math.inf)
_SHARE = _number("a share from 0 to 1", lambda value: 0 <= value <= 1)
_BELOW_1 = _number("at least 0 and below 1", lambda value: 0 <= value < 1)
_FLAG = _one_of(True, False)
_TEXT = Range("text", lambda value: isinstance(value, str))
_NAME = Range("a name or a path", lambda value: isinstance(value, str) and bool(value))
_SIZE = Range(
    f"{_COUNT.words}, or two", lambda value: _COUNT.holds(value) or _COUNT.each(least=2).holds(value)
)


def _table(*rows: tuple[Range, str]) -> dict[str, Range]:
    return {name: allowed for allowed, names in rows for name in names.split()}


# What the loop reads, whatever the task. A group's range is that of each field in it.
LOOP = _table(
    (_NAME, "task"),
    (_NAME._replace(words="a name or a path, as in --config.dataset=my/folder"), "dataset"),
    (_TEXT.or_none(), "data_dir order"),
    (_COUNT, "batch_size num_steps accumulation_steps log_every eval_every checkpoint_every"),
    (_WHOLE, "seed profile_step"),
    (_FLAG, "mixed_precision fsdp"),
    (_POSITIVE.or_none(), "num_epochs"),
    (Range("a metric's name, True or False", lambda x: isinstance(x, str | bool)).or_none(), "keep_best"),
    (_one_of("adamw", "muon", "unit_muon", "sgd"), "optimizer.name"),
    (_one_of("cosine", "linear"), "optimizer.schedule"),
    (_POSITIVE, "optimizer.learning_rate"),
    (_SHARE, "optimizer.warmup"),
    (_SHARE.each(), "optimizer.drops"),
    (_NAME.each(), "optimizer.matrices"),
    (_BELOW_1, "optimizer.momentum ema_decay"),
    (_AMOUNT, "optimizer.weight_decay optimizer.rates"),
    (_number(_AMOUNT.words, lambda value: value >= 0), "optimizer.clip_norm"),
)
LOOP |= {f"tuned_{name}": allowed for name, allowed in LOOP.items() if name.startswith("optimizer.")}
# What our tasks read. To a task of the user's own, these names may mean anything.
OUR_TASKS = _table(
    (_NAME, "model pretrained splits.train"),
    (Range("anything", lambda _: True), "model_args"),
    (_TEXT.or_none(), "splits.validation splits.test image"),
    (
        Range("a column's name, or several", lambda x: _TEXT.holds(x) or _TEXT.each().holds(x)).or_none(),
        "label",
    ),
    (Range("a name", lambda value: isinstance(value, str | int)).each(least=1).or_none(), "class_names"),
    (_number("a number", math.isfinite).each(least=2).or_none(), "pixel_range"),
    (_one_of(*LEVELS), "level"),
    (_one_of("inverse", "linear"), "ssm.frequencies"),
    (_one_of("bilinear", "bicubic", "area", "nearest"), "pipeline.method"),
    (_one_of(1, 2), "edition"),
    (_one_of("resnet", "vit"), "backbone"),
    (_COUNT.each(), "ssm.pools"),
    (_COUNT.each(least=1), "airbench.widths"),
    (_FLAG, "airbench.whitening_bias airbench.test_views augment.alternate probe"),
    (_one_of(*LOSSES).or_none(), "loss"),
    (_one_of("linear", "cosine"), "schedule"),
    (_one_of(18, 34, 50, 101), "resnet.depth"),
    (_SIZE.or_none(), "image_size"),
    (_COUNT.or_none(), "photos.store_size pipeline.resize_size pipeline.crop_size"),
    (_WHOLE.or_none(), "per_class benchmark_per_class"),
    (_WHOLE, "augment.shift augment.cutout generator.seed pipeline.subset_seed"),
    (_WHOLE, "ssm.depth transformer.depth unet.blocks"),
    (_COUNT, "generator.size timesteps sampler.steps resnet.width ssm.width ssm.state_size unet.patch"),
    (_COUNT, "transformer.width transformer.heads transformer.attention_width transformer.mlp_width"),
    (_COUNT, "vae.latents vae.width vae.hidden"),
    (_COUNT.each(least=1), "convnet.widths convnet.strides unet.widths"),
    (
        _BELOW_1,
        "label_smoothing rho ssm.dropout transformer.dropout transformer.attention_dropout unet.dropout",
    ),
    (_SHARE, "label_dropout sampler.eta curriculum"),
    (_AMOUNT, "stddev sampler.guidance"),
    (_AMOUNT.or_none(), "pipeline.mixup_alpha cache_limit"),
    (_POSITIVE, "ssm.min_step ssm.max_step"),
    (_FLAG, "augment.flip flip crop autoencoding freeze_batch_norm photos.skip_bad_files photos.check_input"),
    (_FLAG, "pipeline.mixup_per_example convnet.max_pool resnet.small_stem ssm.bidirectional unet.attention"),
    (_FLAG, "transformer.class_token transformer.learn_positions"),
    (_one_of(*POLICIES)._replace(holds=lambda value: value in (*POLICIES, "")).or_none(), "policy"),
    (_FLAG.or_none(), "photos.use_exif"),
    (_one_of("timm", "torchvision", "big_vision"), "rand_augment.space"),
    (_AMOUNT, "rand_augment.magnitude mixup_alpha cutmix_alpha"),
    (_COUNT, "rand_augment.num_ops vit.patch vit.width vit.depth vit.heads vit.mlp_width"),
    (_COUNT, "probe_examples projection.hidden projection.outputs segmenter.blocks segmenter.patch"),
    (_COUNT.each(least=1), "segmenter.widths"),
    (_COUNT.or_none(), "pipeline.short_side"),
    (_POSITIVE, "temperature pipeline.least_area"),
    (_POSITIVE.each(least=2), "pipeline.scale"),
    (_AMOUNT.or_none(), "pipeline.color_strength"),
    (_SHARE, "jitter class_balance"),
    (_TEXT.or_none(), "mask"),
)


def check(config: ConfigDict) -> None:
    """Names every field that is out of its range."""
    ranges, faults = LOOP | (OUR_TASKS if config.task in TASKS else {}), []
    if config.task == "transfer":
        of_fine_tuning = _COUNT._replace(words=f"{_COUNT.words} where probe is False")
        ranges["num_steps"] = _WHOLE if config.get("probe") else of_fine_tuning
    other_models = CLASSIFIERS.keys() - {config.model} if "model" in config else ()
    for name, value in flatten(config.to_dict()).items():
        group = None if group_of(name, other_models) else group_of(name, ranges)
        if group and not ranges[group].holds(value):
            faults.append(f"config.{name} must be {ranges[group].words}, not {value!r}.")
    if not faults and config.batch_size % (parts := config.get("accumulation_steps", 1)):
        faults.append(
            f"config.accumulation_steps must divide the batch_size of {config.batch_size}, not be {parts}."
        )
    if faults:
        raise ValueError(" ".join(faults))
