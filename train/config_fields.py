"""Declares every config field: its default, its range, its meaning and the tasks that have it.

Validation, `--help`, the types of a saved config and docs/config.md all come from these declarations.
A config that lacks a field gets its default. That includes the configs in old workdirs, so a new field's
default must leave a run as it was without the field, or else train/migrations.py must set it.
"""

import enum
import math
import numbers
import shlex
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict, FieldReference

from input_pipeline.support import is_path

TASKS = (
    "classification",
    "transfer",
    "lra",
    "vae",
    "denoise",
    "diffusion",
    "simclr",
    "segmentation",
    "siglip",
    "detection",
)
LEVELS = ("easy", "intermediate", "hard")
# These fields take a dict. It is kept as pairs, since a ConfigDict would sort it.
ORDERED_DICTS = ("files", "palette")
# Every task has the fields of these sections, a user's task included.
LOOP_SECTIONS = ("The run", "The optimizer", "The data")


class Range(NamedTuple):
    """The set of values that a config field takes.

    Attributes:
        type: What a flag's text is parsed as. `object` stands for any Python literal.
        description: The set in words, to follow "must be".
        contains: Tests a value.
    """

    type: type
    description: str
    contains: Callable[[Any], bool]

    def optional(self) -> "Range":
        """Returns this range with None added, which leaves a field unset."""
        return Range(self.type, f"{self.description}, or None", lambda x: x is None or self.contains(x))

    def union(self, other: "Range") -> "Range":
        """Returns the range of the values that are in this one or in the other."""
        return Range(
            self.type if self.type is other.type else object,
            f"{self.description}, or {other.description}",
            lambda value: self.contains(value) or other.contains(value),
        )

    def tuples(self, *, shortest: int = 0) -> "Range":
        """Returns the range of tuples of these values."""

        def contains(values: Any) -> bool:
            return (
                isinstance(values, tuple | list)
                and len(values) >= shortest
                and all(map(self.contains, values))
            )

        length = f" of {shortest} or more" if shortest else ""
        return Range(tuple, f"a tuple{length}, each {self.description}", contains)


def one_of(*choices: Any) -> Range:
    return Range(type(choices[0]), f"one of {', '.join(map(repr, choices))}", lambda value: value in choices)


def instances(flag_type: type, description: str, types: Any) -> Range:
    return Range(flag_type, description, lambda value: isinstance(value, types))


def is_import_path(value: Any) -> bool:
    """Returns whether a field's value names code, as "file.py:Name" and "package.module:Name" do."""
    return isinstance(value, str) and ":" in value.strip(":")


def _integers(least: int) -> Range:
    return Range(
        int, f"an integer of at least {least}", lambda x: isinstance(x, numbers.Integral) and int(x) >= least
    )


def _numbers(description: str, test: Callable[[Any], bool]) -> Range:
    return Range(float, f"a number {description}", lambda x: isinstance(x, numbers.Real) and test(x))


NATURAL = _integers(0)
COUNT = _integers(1)
FINITE = _numbers("that is finite", math.isfinite)
POSITIVE = _numbers("above 0", lambda value: 0 < value < math.inf)
AMOUNT = _numbers("of at least 0", lambda value: 0 <= value < math.inf)
LIMIT = _numbers("of at least 0", lambda value: value >= 0)
SHARE = _numbers("from 0 to 1", lambda value: 0 <= value <= 1)
BELOW_1 = _numbers("from 0 to below 1", lambda value: 0 <= value < 1)
SIZES = COUNT.tuples(shortest=1)
BOOL = Range(bool, "True or False", lambda value: value in (True, False))
TEXT = instances(str, "text", str)
NAME = Range(str, "a name or a path", lambda value: isinstance(value, str) and bool(value))
IMPORT_PATH = Range(str, "an import path", is_import_path)
ANYTHING = Range(object, "any value that JSON can hold", lambda _: True)
PATTERNS = instances(object, "text, or a tuple or dict of texts", str | tuple | list | dict).optional()
PALETTE = instances(
    object, "a dict, such as {'soil': (0, 0, 0), 'crop': (0, 255, 0)}", tuple | list | dict
).optional()


class Change(enum.Enum):
    """When a field may change in a run that has started. The values are the manual's words for that."""

    NEVER = ""
    ALWAYS = "It may change when a run resumes."
    MACHINE = "It is a machine setting."
    IF_UNSET = "If it was unset, it may be set when a run resumes, so long as the data stays the same."
    BEFORE_A_STEP = "It may change when a finished probe is fine-tuned."


class Field(NamedTuple):
    """A config field.

    Attributes:
        name: Its path in the config, with dots.
        default: Its value in a config that does not set it. `{}` makes it a group with any keys.
        range: The values that it takes. In a group with any keys, each key takes these.
        meaning: What it does.
        change: When it may change.
        is_location: For a field that says where files are, tests whether a value is a place that they may
            have moved to. The run checks their content instead.
        section: Its heading in the manual.
        tasks: The built-in tasks that have it.
        needs: Another field and the value without which this one has no effect.
    """

    name: str
    default: Any
    range: Range
    meaning: str
    change: Change = Change.NEVER
    is_location: Callable[[Any], bool] | None = None
    section: str = ""
    tasks: tuple[str, ...] = TASKS
    needs: tuple[str, Any] | None = None


FIELDS: dict[str, Field] = {}


def _section(
    title: str, tasks: tuple[str, ...] = TASKS, needs: tuple[str, Any] | None = None
) -> Callable[..., None]:
    """Returns a function that declares a field in this section."""

    def declare(name: str, *details: Any, **options: Any) -> None:
        FIELDS[name] = Field(name, *details, **{"section": title, "tasks": tasks, "needs": needs, **options})

    return declare


# Short names for the declarations below.
_FREE = Change.ALWAYS
_MACHINE = Change.MACHINE
_PROBE = Change.BEFORE_A_STEP
_IF_UNSET = Change.IF_UNSET
_SUPERVISED = ("classification", "transfer", "lra")
_CONTRASTIVE = ("simclr", "siglip")
_WITH_CLASSIFIER = ("classification", "lra", *_CONTRASTIVE)
_ONE_SIZE = ("lra", "vae", "denoise", "diffusion")
_POLICIES = one_of("rand_augment", "trivial_augment", "")
_OPTIMIZERS = one_of("adamw", "sgd", "muon", "unit_muon").union(
    IMPORT_PATH._replace(description="an import path such as 'optax:lion'")
)
_SPACES = one_of("timm", "torchvision", "big_vision")

field = _section("The run")
field("task", "", NAME, f"What is learned: {', '.join(TASKS)}, or the import path of a `train.Task`.")
field(
    "base_task",
    None,
    one_of(*TASKS).optional(),
    "The built-in task that a task of your own subclasses, and whose fields it has. The run sets it.",
)
field("based_on", None, NAME.optional(), "The shipped config that this one started from.", _FREE)
field("seed", 0, NATURAL, "Sets the first weights, the order of examples and their augmentation.")
field("batch_size", 128, COUNT, "Examples in a step, over all devices.")
field("num_steps", 1000, NATURAL.optional(), "Steps to train for. It may grow. Only a probe takes 0.")
field("num_epochs", None, POSITIVE.optional()._replace(type=object), "Use it in place of `num_steps`.", _FREE)
field("accumulation_steps", 1, COUNT, "Cuts each batch into this many parts, to save memory.", _MACHINE)
field("fsdp", False, BOOL, "Shards the parameters and the optimizer's state over the devices.", _MACHINE)
field(
    "on_device",
    None,
    BOOL.optional(),
    "Keeps the training data on the devices, which then make their own batches and take many steps in one "
    "dispatch. If unset, it is on for a GPU or TPU if the data takes at most a tenth of a device's memory.",
    _MACHINE,
)
field("deterministic", False, BOOL, "Makes steps on a GPU repeat bit for bit, which can be slower.", _MACHINE)
field("mixed_precision", False, BOOL, "Computes convolutions and matrix products in bfloat16.")
field("ema_decay", 0.0, BELOW_1, "If not 0, a moving average of the parameters is scored and used.")
field(
    "keep_best",
    None,
    instances(object, "True, False or a metric's name", str | bool).optional(),
    "Keeps the weights that did best on the validation split. True goes by the task's main metric.",
)
field(
    "patience",
    None,
    COUNT.optional()._replace(type=object),
    "Ends the run when this many validations in a row have not improved on the metric of `keep_best`.",
    _FREE,
)
field(
    "init_from", None, NAME.optional(), "An earlier run's workdir or export, whose weights this starts from."
)
field(
    "callbacks",
    (),
    IMPORT_PATH.union(IMPORT_PATH.tuples()).optional(),
    "Functions of `(step, metrics)` that get every metric, such as `track.py:log`. True ends the run.",
    _FREE,
)
field("log_every", 100, COUNT, "Steps between lines of the log.", _FREE)
field("eval_every", 1000, COUNT, "Steps between scores on the validation split.", _FREE)
field("checkpoint_every", 500, COUNT, "Steps between checkpoints.", _FREE)
field("profile_step", 0, NATURAL, "If not 0, traces five steps from this one, for TensorBoard.", _FREE)

field = _section("The optimizer")
field(
    "optimizer.name",
    "adamw",
    _OPTIMIZERS,
    "SGD has Nesterov momentum. `unit_muon` is Muon that keeps each convolution's norm. An import path, such "
    "as `my_file.py:make`, names a function from a schedule to an Optax optimizer.",
)
field("optimizer.args", {}, ANYTHING, "Keyword arguments for that function.")
field("optimizer.learning_rate", 1e-3, POSITIVE.optional(), "The peak learning rate.", _PROBE)
field("optimizer.rates", {}, AMOUNT, "Other peak rates, by a part of a parameter's path: `head`.", _PROBE)
field("optimizer.warmup", 0.1, SHARE, "The share of the steps in which the rate rises.", _PROBE)
field("optimizer.schedule", "cosine", one_of("cosine", "linear"), "How the rate then falls to 0.")
field("optimizer.drops", (), SHARE.tuples(), "Shares of the steps at which it falls tenfold instead.")
field("optimizer.momentum", 0.9, BELOW_1, "SGD's or `unit_muon`'s momentum.")
field("optimizer.beta1", None, BELOW_1.optional(), "Adam's first decay rate. If unset, it is `momentum`.")
field("optimizer.beta2", 0.999, BELOW_1, "Adam's second decay rate.")
field("optimizer.weight_decay", 0.0, AMOUNT, "The weight decay of kernels. Nothing else decays.", _PROBE)
field("optimizer.clip_norm", 0.0, LIMIT, "The largest norm of the gradient. 0 clips nothing.")
field(
    "optimizer.matrices", (), NAME.tuples(), "Parts of paths whose matrices Muon takes beside convolutions."
)

field = _section("The data")
field("dataset", "", NAME, "Anything that `ip.load` takes, such as a name or a folder.", is_location=is_path)
field("data_dir", None, TEXT.optional(), "Where named data sets are kept.", _MACHINE, lambda _: True)
field("order", None, TEXT.optional(), "One of `ip.orders`, written as its call: `blocks`, `repeated(3)`.")
field(
    "antialias",
    None,
    BOOL.optional(),
    "Whether a bilinear resize averages when it shrinks. If unset, it is True for a new run, and a resumed "
    "run keeps its own. A run of release 0.1 or 0.2 has False.",
)

field = _section("Reading files")
field("files", None, PATTERNS, "A folder's path template, or a dict with one for each field.", _IF_UNSET)
field("ignore", None, PATTERNS, "A pattern of files to leave out, or a tuple of them.", _IF_UNSET)
field("image", None, TEXT.optional(), "A table's column of images.", _IF_UNSET)
field(
    "label", None, TEXT.optional(), "A table's label column, several with commas, or '' for none.", _IF_UNSET
)
field("caption", None, TEXT.optional(), "A table's column of captions, or '' for none.", _IF_UNSET)
field("caption_lines", None, BOOL.optional(), "Whether each line of a caption is one of its own.", _IF_UNSET)
field("group", None, TEXT.optional(), "The column whose values a held-out split never divides.", _IF_UNSET)
field(
    "class_names",
    None,
    instances(str, "a name", str | int).tuples(shortest=1).optional(),
    "The classes in the order of their numbers, or the names of the targets.",
    _IF_UNSET,
)
field("palette", None, PALETTE, "A dict with each class's colour or gray level in the masks.", _IF_UNSET)
field("encoding", None, NAME.optional(), "The encoding of text files, and of a zip's names.", _IF_UNSET)
field("pixel_range", None, FINITE.tuples(shortest=2).optional(), "The values of black and white.")
field("photos.store_size", None, COUNT.optional(), "Shrinks photos to this short side as they are stored.")
field("photos.skip_bad_files", False, BOOL, "Leaves out the files that cannot be read.")
field(
    "photos.use_exif",
    None,
    BOOL.optional(),
    "Whether photos are turned upright by their EXIF tag.",
    _IF_UNSET,
)
field("photos.check_input", True, BOOL, "Checks the files for changes at each start.", _MACHINE)
field(
    "cache_limit", None, AMOUNT.optional(), "Streams from a bucket, with this many bytes of disk.", _MACHINE
)

field = _section("Splits")
field("splits.train", "train[:98%]", PATTERNS, "A named data set's part to train on, or a folder's list.")
field("splits.validation", "train[98%:]", PATTERNS, "The part that is scored during training.")
field("splits.test", "test", PATTERNS, "The part that is scored only at the end.")
field("splits.unassigned", None, PATTERNS, "The images that are not used: '*' is those in no list.")
field("splits.column", None, TEXT.optional(), "A table's column of splits, or '' for none.", _IF_UNSET)
field(
    "hold_out",
    None,
    one_of("hashed", "last").optional(),
    "Which of each class to hold out where there is no test split. A new run's default is `hashed`.",
)

field = _section("Image size", ("classification", *_CONTRASTIVE, *_ONE_SIZE, "detection"))
field("image_size", None, COUNT.optional(), "The side of the images that the model sees.")
field("crop", False, BOOL, "Cuts out each image's middle instead of squashing it.", tasks=_ONE_SIZE)

field = _section("Targets", _SUPERVISED)
field("loss", None, one_of("softmax", "sigmoid", "mse").optional(), "If unset, the labels' form chooses it.")
field("label_smoothing", 0.0, BELOW_1, "The share of a label that softmax spreads over all classes.", _PROBE)

field = _section("Augmentation", ("classification",))
field("augment.flip", True, BOOL.optional(), "Mirrors half of the images. If unset, only photos.")
field("augment.alternate", False, BOOL, "Mirrors the other half in the next epoch. Not for photos.")
field("augment.shift", 2, NATURAL, "The most pixels by which an image is shifted. Not for photos.")
field("augment.cutout", 0, NATURAL, "The side of a square that is blanked. Not for photos.")
field("mixup_alpha", 0.0, AMOUNT, "The strength of mixup. 0 turns it off.")
field("cutmix_alpha", 0.0, AMOUNT, "The strength of CutMix. With mixup too, each batch gets one of them.")

field = _section("Policies", ("classification", "transfer"), ("policy", "rand_augment"))
field("policy", None, _POLICIES.optional(), "Augments images after the crop and flip.", _PROBE, needs=None)
field("rand_augment.num_ops", 2, COUNT, "Operations drawn for each image.", _PROBE)
field("rand_augment.magnitude", 9.0, AMOUNT, "The operations' strength, on the space's own scale.", _PROBE)
field("rand_augment.space", "timm", _SPACES, "Whose operations and strengths are used.", _PROBE)

field = _section("The model")
field(
    "model",
    "convnet",
    NAME,
    "An import path such as `my_file.py:MyNet`, or the name of one of the task's models, whose sizes are in "
    "the group of that name. Transfer's default is the model that its weights are from.",
)
field("model_args", {}, ANYTHING, "Keyword arguments for a model of your own.")

field = _section("Airbench", _WITH_CLASSIFIER, ("model", "airbench"))
field("airbench.widths", (32, 64, 128), SIZES, "Each block's channels.")
field("airbench.whitening_bias", False, BOOL, "Whether the whitening layer learns a bias.")
field("airbench.test_views", False, BOOL, "Whether evaluation averages six views of each image.")

field = _section("The conv net", _WITH_CLASSIFIER, ("model", "convnet"))
field("convnet.widths", (32, 64, 128, 128, 128), SIZES, "Each convolution's channels.")
field("convnet.strides", (2, 2, 2, 1, 1), SIZES, "By how much each one shrinks the image.")
field("convnet.max_pool", True, BOOL, "Whether it shrinks by max pooling instead of by striding.")

field = _section("ResNet", (*_WITH_CLASSIFIER, "transfer"), ("model", "resnet"))
field("resnet.depth", 18, one_of(18, 34, 50, 101), "The number of layers.")
field("resnet.width", 64, COUNT, "The first stage's channels.")
field("resnet.small_stem", True, BOOL, "Starts at full resolution, for small images.", tasks=_WITH_CLASSIFIER)

field = _section("The Vision Transformer", ("classification", *_CONTRASTIVE), ("model", "vit"))
field("vit.patch", 8, COUNT, "The side of the square of pixels that makes a token.")
field("vit.width", 128, COUNT, "The size of a token.")
field("vit.depth", 4, COUNT, "The number of blocks.")
field("vit.heads", 4, COUNT, "The number of attention heads.")
field("vit.mlp_width", 256, COUNT, "The hidden size of each MLP.")

field = _section("The state-space model", ("lra",), ("model", "ssm"))
field("ssm.width", 32, COUNT, "Channels, each with a linear system of its own.")
field("ssm.depth", 3, NATURAL, "The number of blocks.")
field("ssm.state_size", 16, COUNT, "Real numbers in each system's state.")
field("ssm.bidirectional", False, BOOL, "Whether a second system reads the sequence backwards.")
field("ssm.frequencies", "inverse", one_of("inverse", "linear"), "Starts the modes as S4D-Inv or S4D-Lin.")
field("ssm.min_step", 1e-3, POSITIVE, "The smallest first time step. Its inverse is the longest memory.")
field("ssm.max_step", 0.1, POSITIVE, "The largest first time step.")
field("ssm.pools", (), COUNT.tuples(), "How many neighbouring steps become one, ahead of each block.")
field("ssm.dropout", 0.0, BELOW_1, "The share of channels dropped in each block.")

field = _section("The Transformer", ("lra",), ("model", "transformer"))
field("transformer.width", 32, COUNT, "The size of a token.")
field("transformer.depth", 1, NATURAL, "The number of blocks.")
field("transformer.heads", 4, COUNT, "The number of attention heads.")
field("transformer.attention_width", 32, COUNT, "The size of all heads' queries together.")
field("transformer.mlp_width", 64, COUNT, "The hidden size of each MLP.")
field("transformer.class_token", True, BOOL, "Classifies from an added token instead of from the mean.")
field("transformer.learn_positions", True, BOOL, "Learns position embeddings instead of using sinusoids.")
field("transformer.dropout", 0.0, BELOW_1, "The dropout rate of activations.")
field("transformer.attention_dropout", 0.0, BELOW_1, "The dropout rate of attention weights.")

field = _section("Pathfinder", ("lra",))
field("level", "hard", one_of(*LEVELS), "The difficulty that is trained on last, and scored.")
field("generator.size", 200_000, COUNT, "How many images are generated for a level.")
field("generator.seed", 0, NATURAL, "Which images are generated.")
field("curriculum.easy", 0.0, SHARE, "The share of the steps that is spent first on easy images.")
field("curriculum.intermediate", 0.0, SHARE, "The share that is spent next on intermediate ones.")

field = _section("Transfer", ("transfer",))
field(
    "pretrained",
    "timm/resnet18.a1_in1k",
    NAME,
    "The weights: a name on the Hugging Face hub, a folder or file of such weights, or a run or its export.",
    is_location=lambda weights: Path(weights).expanduser().exists(),
)
field(
    "backbone", "resnet", one_of("resnet", "vit", "run").optional(), "If unset, it is read from the weights."
)
field("probe", False, BOOL.optional(), "Fits the head to fixed features first. If unset, the weights decide.")
field("freeze_batch_norm", True, BOOL, "Keeps the pretrained batch statistics.")
field("per_class", None, NATURAL.optional(), "Trains on this many examples of each class. 0 is all.")
field("benchmark_per_class", 10, NATURAL.optional(), "What an unset `per_class` means for CIFAR and MNIST.")
field(
    "published_crop_size",
    None,
    COUNT.optional(),
    "What an unset `pipeline.crop_size` means for published weights. For a run's, it means that run's size.",
    _IF_UNSET,
)
field("pipeline.subset_seed", 0, NATURAL, "Chooses those examples.")
field("pipeline.resize_size", None, COUNT.optional(), "The side that training resizes to before it crops.")
field(
    "pipeline.method",
    "bilinear",
    one_of("bilinear", "bicubic", "area", "nearest").optional(),
    "The filter of that resize.",
)
field("pipeline.mixup_alpha", None, AMOUNT.optional(), "The strength of mixup. If unset, Big Transfer's.")
field("pipeline.mixup_per_example", False, BOOL, "Whether each example has its own mixup weight.")
field(
    "pipeline.crop_size",
    None,
    COUNT.optional(),
    "A training crop's side.",
    tasks=("transfer", "segmentation"),
)

field = _section("Segmentation", ("segmentation",))
field("mask", None, TEXT.optional(), "A table's column of label maps.")
field(
    "pipeline.scale",
    (0.75, 1.5),
    POSITIVE.tuples(shortest=2),
    "The range of factors that training resizes by.",
    tasks=("segmentation", "detection"),
)
field("pipeline.short_side", 192, COUNT.optional(), "If most images are larger, all are shrunk to this.")
field(
    "jitter",
    0.4,
    SHARE,
    "How far brightness, contrast and saturation vary.",
    tasks=("segmentation", "siglip", "detection"),
)
field("class_balance", 0.35, SHARE, "A pixel's loss is weighted by its class's share to minus this power.")

field = _section("The segmenter", ("segmentation",), ("model", "segmenter"))
field("segmenter.widths", (16, 32, 64, 96, 128), SIZES, "The channels at each resolution.")
field("segmenter.blocks", 2, COUNT, "Convolutions at each resolution.")
field("segmenter.patch", 2, COUNT, "The side of the squares of pixels that the first layer takes as one.")

field = _section("Detection", ("detection",))
field(
    "box_format", None, NAME.optional(), "What a box's four numbers are, where the files do not say: `xywh`."
)
field("vertical_flip", False, BOOL, "Turns half of the images upside down, for scenes that have no up.")

field = _section("The detector", ("detection",), ("model", "detector"))
field(
    "detector.widths",
    (32, 48, 64, 96),
    SIZES,
    "The channels at each resolution, from a quarter of the image's.",
)
field("detector.blocks", 2, COUNT, "Convolutions at each resolution.")

field = _section("Contrastive learning", _CONTRASTIVE)
field("pipeline.least_area", 0.3, POSITIVE, "The smallest share of an image that a training crop covers.")
field("projection.hidden", 256, COUNT, "The hidden size of the projection head.")
field("projection.outputs", 64, COUNT, "The output size of the projection head.")

field = _section("SigLIP", ("siglip",))
field("logit_bias", -10.0, FINITE, "The first value of the sigmoid loss's bias.")
field("rotation", 0.0, AMOUNT, "Turns three images in ten by up to this many degrees.")
field("gray", 0.0, SHARE, "The share of the images that training makes gray.")

field = _section("SimCLR", ("simclr",))
field("temperature", 0.2, POSITIVE, "The temperature of the contrastive loss, which spans the global batch.")
field(
    "pipeline.color_strength", None, AMOUNT.optional(), "Colour jitter: 1 if unset, or 0.5 below 96 pixels."
)
field("probe_examples", 50_000, COUNT, "How many training examples the linear probe is fitted on.", _FREE)

field = _section("The VAE", ("vae",), ("model", "vae"))
field("vae.latents", 64, COUNT, "The size of the latent vector.")
field("vae.width", 16, COUNT, "The outer convolutions' channels.")
field("vae.hidden", 256, COUNT, "The size of the dense layers.")
field("autoencoding", False, BOOL, "Adds the consistency loss of the autoencoding VAE.", needs=None)
field("rho", 0.975, BELOW_1, "That loss's correlation between two latents.", needs=("autoencoding", True))

field = _section("Denoising and diffusion", ("denoise", "diffusion"))
field(
    "flip", False, BOOL, "Mirrors half of the images.", tasks=("denoise", "diffusion", "siglip", "detection")
)
field("stddev", 1.0, AMOUNT, "The standard deviation of the noise, on pixels of -1 to 1.", tasks=("denoise",))

field = _section("The U-Net", ("denoise", "diffusion"), ("model", "unet"))
field("unet.widths", (32, 64), SIZES, "The channels at each resolution.")
field("unet.blocks", 1, NATURAL, "Residual blocks at each resolution.")
field("unet.patch", 2, COUNT, "The side of the squares of pixels that the first layer takes as one.")
field("unet.attention", False, BOOL, "Whether the lowest resolution has self-attention.")
field("unet.dropout", 0.0, BELOW_1, "The dropout rate inside each block.")

field = _section("Diffusion", ("diffusion",))
field("schedule", "cosine", one_of("cosine", "linear"), "How the noise grows with the time step.")
field("timesteps", 1000, COUNT, "The number of noise levels.")
field(
    "condition",
    None,
    one_of("label", "caption").optional(),
    "What the model is told about an image. If unset, it is the label if there is one, and otherwise the "
    "caption for our U-Net. With `label` and no labels, the model is told nothing.",
)
field("label_dropout", 0.1, SHARE, "The share of labels or captions that training hides, for guidance.")
field(
    "autoencoder",
    None,
    NAME.optional(),
    "The VAE that made a store of latents: a name on the Hugging Face hub, or a folder. If unset, it is the "
    "one that the store names.",
    is_location=lambda folder: bool(folder) and Path(folder).expanduser().exists(),
)
field("sampler.steps", 25, COUNT, "The number of DDIM steps.", _FREE)
field("sampler.eta", 1.0, SHARE, "How much fresh noise each one adds.", _FREE)
field("sampler.guidance", 2.0, AMOUNT, "The scale of classifier-free guidance. 1 turns it off.", _FREE)

field = _section("Captions", ("diffusion", "siglip"))
field("text.field", "caption", NAME, "The field that holds an example's caption, or several.")
field(
    "text.tokenizer",
    "words",
    NAME,
    "`words` hashes each word. An import path names a function from a string to a list of ids. Anything "
    "else is a SigLIP vocabulary: a name on the Hugging Face hub, a folder or a file.",
    is_location=lambda name: name != "words" and Path(name).expanduser().exists(),
)
field("text.vocabulary_size", 16384, COUNT, "Every token's id is below this.")
field("text.length", 64, COUNT, "The number of tokens that a caption is cut or padded to.")
field(
    "text.end_token",
    1,
    NATURAL.optional()._replace(type=object),
    "The id that ends every caption, even one that is cut. None adds no token.",
)
field("text.width", 128, COUNT, "The size of a token in the text encoder.")
field("text.depth", 0, NATURAL, "Its blocks of attention. With 0, it ignores the order of the words.")
field("text.heads", 4, COUNT, "The number of their attention heads.")


# The tasks that have one built-in model, with its name.
_ONLY_MODELS = {
    "transfer": "pretrained",
    "vae": "vae",
    "denoise": "unet",
    "diffusion": "unet",
    "segmentation": "segmenter",
    "detection": "detector",
}


def fields_of(task: Any) -> dict[str, Field]:
    """Returns a built-in task's fields. A user's task has the loop's, and may add any others."""
    if task not in TASKS:
        return {name: field for name, field in FIELDS.items() if field.section in LOOP_SECTIONS}
    fields = {name: field for name, field in FIELDS.items() if task in field.tasks}
    if task in _ONLY_MODELS:
        model = _ONLY_MODELS[task]
        fields["model"] = fields["model"]._replace(default=model)
        for name, field in fields.items():
            if field.needs and field.needs[0] == "model":  # Transfer shares the group `resnet` with others.
                fields[name] = field._replace(needs=("model", model))
    return fields


def kind_of(config: Mapping[str, Any] | ConfigDict) -> Any:
    """Returns the built-in task whose fields a config has: its own task, or the one that it subclasses."""
    task = config.get("task")
    return task if task in TASKS else config.get("base_task")


def group_of(name: str, groups: Iterable[str]) -> str | None:
    """Returns the first of `groups` that is the field `name` or contains it."""
    return next((group for group in groups if f"{name}.".startswith(f"{group}.")), None)


def flag_for(name: str, value: Any) -> str:
    """Returns the flag that sets a field, quoted for a shell."""
    return f"--config.{shlex.quote(name)}={shlex.quote(str(value))}"


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the values of nested dicts by their dotted names."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        is_group = isinstance(value, Mapping) and prefix + name not in ORDERED_DICTS
        if is_group:
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def add_defaults(tree: dict[str, Any]) -> dict[str, Any]:
    """Gives a config's nested dicts, in place, the default of each field that they lack. Returns them."""
    for name in ORDERED_DICTS:
        if isinstance(tree.get(name), Mapping):
            tree[name] = tuple(tree[name].items())
    for name, field in fields_of(kind_of(tree)).items():
        group, _, key = name.rpartition(".")
        holder = tree.setdefault(group, {}) if group else tree
        if not isinstance(holder, dict):
            raise ValueError(
                f"config.{group} is a group of fields, such as {name}, and cannot be {holder!r}."
            )
        holder.setdefault(key, {} if field.default == {} else field.default)
    return tree


def to_config(tree: Mapping[str, Any], prefix: str = "") -> ConfigDict:
    """Builds a config from nested dicts or saved JSON. Unset fields get their declared types, for flags."""
    config = ConfigDict()
    for key, value in tree.items():
        name = prefix + key
        flag_type = FIELDS[name].range.type if name in FIELDS else None
        if isinstance(value, Mapping):
            config[key] = to_config(value, f"{name}.")
        elif value is None or flag_type is object:
            config[key] = FieldReference(value, flag_type or object)
        else:
            config[key] = tuple(value) if isinstance(value, list) else value
    return config
