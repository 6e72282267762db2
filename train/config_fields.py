"""Declares every config field: its default, its range, its meaning and the tasks that have it.

Validation, `--help`, the types of a saved config and docs/reference/config.md all come from here.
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

    def tuples(self, *, min_length: int = 0) -> "Range":
        """Returns the range of tuples of these values."""

        def contains(values: Any) -> bool:
            return (
                isinstance(values, tuple | list)
                and len(values) >= min_length
                and all(map(self.contains, values))
            )

        length = f" of {min_length} or more items" if min_length else ""
        return Range(tuple, f"a tuple{length}, each {self.description}", contains)


def one_of(*choices: Any) -> Range:
    return Range(type(choices[0]), f"one of {', '.join(map(repr, choices))}", lambda value: value in choices)


def instances(flag_type: type, description: str, types: Any) -> Range:
    return Range(flag_type, description, lambda value: isinstance(value, types))


def is_import_path(value: Any) -> bool:
    """Returns whether a field's value names code, as "file.py:Name" and "package.module:Name" do."""
    return isinstance(value, str) and ":" in value.strip(":")


def _integers(minimum: int) -> Range:
    return Range(
        int,
        f"an integer of at least {minimum}",
        lambda x: isinstance(x, numbers.Integral) and int(x) >= minimum,
    )


def _numbers(description: str, test: Callable[[Any], bool]) -> Range:
    return Range(float, f"a number {description}", lambda x: isinstance(x, numbers.Real) and test(x))


NATURAL = _integers(0)
COUNT = _integers(1)
FINITE = _numbers("that is finite", math.isfinite)
POSITIVE = _numbers("above 0", lambda value: 0 < value < math.inf)
NON_NEGATIVE = _numbers("of at least 0", lambda value: 0 <= value < math.inf)
NON_NEGATIVE_OR_INF = _numbers("of at least 0", lambda value: value >= 0)
FRACTION = _numbers("from 0 to 1", lambda value: 0 <= value <= 1)
BELOW_1 = _numbers("of at least 0 and below 1", lambda value: 0 <= value < 1)
SIZES = COUNT.tuples(min_length=1)
BOOL = Range(bool, "True or False", lambda value: value in (True, False))
TEXT = instances(str, "a string", str)
NAME = Range(str, "a name or a path", lambda value: isinstance(value, str) and bool(value))
IMPORT_PATH = Range(str, "an import path", is_import_path)
ANYTHING = Range(object, "any JSON value", lambda _: True)
PATTERNS = instances(object, "a string, or a tuple or dict of strings", str | tuple | list | dict).optional()
PALETTE = instances(
    object, "a dict, such as {'soil': (0, 0, 0), 'crop': (0, 255, 0)}", tuple | list | dict
).optional()


class Change(enum.Enum):
    """When a field can change after a run has started. Each value is the sentence that documents it."""

    NEVER = ""
    ALWAYS = "It can change when a run resumes."
    MACHINE = "It is a machine setting, so it can change when a run resumes."
    IF_UNSET = "If it was unset, it can be set when a run resumes, provided that the data stays the same."
    AFTER_PROBE = "It can change when a finished linear probe is fine-tuned."


class Field(NamedTuple):
    """A config field.

    Attributes:
        name: Its path in the config, with dots.
        default: Its value in a config that does not set it. `{}` makes it a group with any keys.
        range: The values that it takes. In a group with any keys, each key takes these.
        meaning: What it does.
        change: When it may change.
        is_location: Tests whether a value is a local path or an address. Such a value can change when a run
            resumes, because the run checks the content of the files instead.
        section: Its heading in the reference and in `--help`.
        tasks: The built-in tasks that have it.
        needs: Another field, and the value that it must have for this one to have an effect.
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
_ALWAYS = Change.ALWAYS
_MACHINE = Change.MACHINE
_PROBE = Change.AFTER_PROBE
_IF_UNSET = Change.IF_UNSET
_SUPERVISED = ("classification", "transfer", "lra")
_CONTRASTIVE = ("simclr", "siglip")
_WITH_CLASSIFIER = ("classification", "lra", *_CONTRASTIVE)
_ONE_SIZE = ("lra", "vae", "denoise", "diffusion")
_TASK_NAMES = ", ".join(f"`{task}`" for task in TASKS)
_POLICIES = one_of("rand_augment", "trivial_augment", "")
_OPTIMIZERS = one_of("adamw", "sgd", "muon", "unit_muon").union(
    IMPORT_PATH._replace(description="an import path such as 'optax:lion'")
)
_SPACES = one_of("timm", "torchvision", "big_vision")

field = _section("The run")
field("task", "", NAME, f"The task: {_TASK_NAMES}, or the import path of a `train.Task`.")
field(
    "base_task",
    None,
    one_of(*TASKS).optional(),
    "The built-in task that your own task subclasses, and whose fields it has. The run sets this.",
)
field(
    "based_on",
    None,
    NAME.optional(),
    "The shipped config that this one started from. A field counts as changed if it differs from that "
    "config.",
    _ALWAYS,
)
field(
    "seed", 0, NATURAL, "The seed for the initial weights, the order of the examples and their augmentation."
)
field(
    "batch_size",
    128,
    COUNT,
    "The number of examples per step, over all devices. It must be a multiple of the number of devices.",
)
field(
    "num_steps",
    1000,
    NATURAL.optional(),
    "The number of training steps. Only a linear probe can have 0. It can grow when a run resumes, which "
    "changes the learning-rate schedule.",
)
field(
    "num_epochs",
    None,
    POSITIVE.optional()._replace(type=object),
    "The length of training in epochs, instead of `num_steps`. It can be a fraction, and the number of "
    "steps is rounded up. That number must never shrink.",
    _ALWAYS,
)
field(
    "accumulation_steps",
    1,
    COUNT,
    "Divides each batch into this many microbatches, to save memory. It must divide `batch_size`.",
    _MACHINE,
)
field(
    "fsdp",
    False,
    BOOL,
    "Whether to shard the parameters and the optimizer's state over the devices, to save memory.",
    _MACHINE,
)
field(
    "on_device",
    None,
    BOOL.optional(),
    "Whether to keep the training data on the devices, which then make their own batches and run many steps "
    "per dispatch. If unset, it is on for a GPU or TPU if the data needs at most a tenth of a device's "
    "memory.",
    _MACHINE,
)
field(
    "deterministic",
    False,
    BOOL,
    "Whether to ask XLA for deterministic operations, so that a run on a GPU repeats bit for bit. This can "
    "be slower.",
    _MACHINE,
)
field(
    "mixed_precision",
    False,
    BOOL,
    "Whether to compute convolutions and matrix products in bfloat16. The parameters and outputs stay "
    "float32. The accelerator-sized variants turn it on.",
)
field(
    "ema_decay",
    0.0,
    BELOW_1,
    "If not 0, the run keeps an exponential moving average of the parameters with this decay, and uses it "
    "for scoring and predicting. Batch norm's statistics are not averaged.",
)
field(
    "keep_best",
    None,
    instances(object, "True, False or a metric's name", str | bool).optional(),
    "Keeps the weights with the best validation metric, and uses them for the results and all later "
    "predictions. They are compared every `eval_every` steps and at the end. `True` uses the task's main "
    "metric. Unless a metric's name has a word such as `loss`, `error` or `accuracy`, add the direction, as "
    "in `max:my_metric` or `min:my_metric`.",
)
field(
    "patience",
    None,
    COUNT.optional()._replace(type=object),
    "Stops the run early after this many validations in a row without a new best value of the `keep_best` "
    "metric. If `keep_best` is unset, this turns it on. The count is saved in checkpoints, so a resumed run "
    "stops at the same step. A run that stopped this way is finished, unless you raise `patience`. The "
    "learning-rate schedule still spans all of `num_steps`, so a run that stops early misses the end of its "
    "decay.",
    _ALWAYS,
)
field(
    "init_from",
    None,
    NAME.optional(),
    "The workdir or export of an earlier run, whose weights this run starts from. Training starts at step 0 "
    "with a new optimizer.",
)
field(
    "callbacks",
    (),
    IMPORT_PATH.union(IMPORT_PATH.tuples()).optional(),
    "The import paths of functions of `(step, metrics)`, such as `track.py:log`. They receive every metric, "
    "and can end the run by returning `True`.",
    _ALWAYS,
)
field("log_every", 100, COUNT, "The number of steps between logs of the training metrics.", _ALWAYS)
field("eval_every", 1000, COUNT, "The number of steps between evaluations on the validation split.", _ALWAYS)
field("checkpoint_every", 500, COUNT, "The number of steps between checkpoints.", _ALWAYS)
field(
    "profile_step",
    0,
    NATURAL,
    "If not 0, the run records a profile of five steps for TensorBoard, starting at this step.",
    _ALWAYS,
)

field = _section("The optimizer")
field(
    "optimizer.name",
    "adamw",
    _OPTIMIZERS,
    "The optimizer. `sgd` uses Nesterov momentum, and `unit_muon` is Muon that keeps each convolution's "
    "norm constant. An import path, such as `my_file.py:make`, names a function that takes a schedule and "
    "returns an Optax optimizer.",
)
field("optimizer.args", {}, ANYTHING, "Keyword arguments for an optimizer that is given as an import path.")
field("optimizer.learning_rate", 1e-3, POSITIVE.optional(), "The peak learning rate.", _PROBE)
field(
    "optimizer.rates",
    {},
    NON_NEGATIVE,
    "Peak learning rates for parts of the model. `NAME` is one or more whole components of a path in "
    "`parameters.txt`, such as `head` or `layers/0`. If several names match a parameter, the deepest one "
    "applies.",
    _PROBE,
)
field(
    "optimizer.warmup",
    0.1,
    FRACTION,
    "The fraction of the steps over which the learning rate rises to its peak.",
    _PROBE,
)
field(
    "optimizer.schedule",
    "cosine",
    one_of("cosine", "linear"),
    "How the learning rate decays to 0 after the warm-up.",
)
field(
    "optimizer.drops",
    (),
    FRACTION.tuples(),
    "The fractions of the run at which the learning rate drops tenfold. If given, they replace "
    "`optimizer.schedule`.",
)
field(
    "optimizer.momentum",
    0.9,
    BELOW_1,
    "The momentum of `sgd` and `unit_muon`, and the default of `optimizer.beta1`.",
)
field(
    "optimizer.beta1",
    None,
    BELOW_1.optional(),
    "The decay rate of Adam's first moment. If unset, it is `optimizer.momentum`.",
)
field("optimizer.beta2", 0.999, BELOW_1, "The decay rate of Adam's second moment.")
field(
    "optimizer.weight_decay",
    0.0,
    NON_NEGATIVE,
    "The weight decay. It applies only to kernels, and not to biases, norms or embeddings.",
    _PROBE,
)
field(
    "optimizer.clip_norm",
    0.0,
    NON_NEGATIVE_OR_INF,
    "Clips the gradient to this global norm. 0 turns clipping off.",
)
field(
    "optimizer.matrices",
    (),
    NAME.tuples(),
    "Components of parameter paths, such as `blocks`, whose matrices Muon updates in addition to the "
    "convolutions. The other parameters use Adam at a tenth of the learning rate.",
)

field = _section("The data")
field(
    "dataset",
    "",
    NAME,
    "The data set: anything that `ip.load` takes, such as a name, a folder or a table. A path can change "
    "when a run resumes, if the data is the same.",
    is_location=is_path,
)
field(
    "data_dir",
    None,
    TEXT.optional(),
    "The folder in which named data sets are kept.",
    _MACHINE,
    lambda _: True,
)
field(
    "order",
    None,
    TEXT.optional(),
    "The order of the training examples, written as a call to a function in `ip.orders`. Examples are "
    "`blocks`, `balanced`, `balanced(site)`, `weighted(weight)`, `repeated(3)` and, for a saved `concat`, "
    "`mixture([0.7,0.3])`. If unset, each epoch is shuffled.",
)
field(
    "antialias",
    None,
    BOOL.optional(),
    "Whether bilinear resizes antialias when they shrink an image. If unset, it is `True` for a new run, "
    "and a resumed run keeps its value. It is `False` for runs from releases 0.1 and 0.2.",
)

field = _section("Reading files")
field(
    "files",
    None,
    PATTERNS,
    "A path template for the files in a folder, or a dict with a template for each field. A flag can set "
    "one entry, as in `--config.files.image=TEMPLATE`.",
    _IF_UNSET,
)
field("ignore", None, PATTERNS, "A pattern of files to leave out, or a tuple of patterns.", _IF_UNSET)
field("image", None, TEXT.optional(), "The table column that holds the images.", _IF_UNSET)
field(
    "label",
    None,
    TEXT.optional(),
    "The table column that holds the labels. Separate several columns with commas, or give `''` for no "
    "label.",
    _IF_UNSET,
)
field(
    "caption",
    None,
    TEXT.optional(),
    "The table column that holds the captions, or `''` for no captions.",
    _IF_UNSET,
)
field(
    "caption_lines",
    None,
    BOOL.optional(),
    "Whether each line of a caption's text is a separate caption.",
    _IF_UNSET,
)
field(
    "group",
    None,
    TEXT.optional(),
    "The column that identifies groups, such as patients. A held-out split never divides a group.",
    _IF_UNSET,
)
field(
    "class_names",
    None,
    instances(str, "a name", str | int).tuples(min_length=1).optional(),
    "The class names in label order, or the names of the regression targets.",
    _IF_UNSET,
)
field(
    "palette",
    None,
    PALETTE,
    "A dict with each class's colour or gray level in the masks. A flag can set one entry, as in "
    "`--config.palette.soil=0`.",
    _IF_UNSET,
)
field(
    "encoding",
    None,
    NAME.optional(),
    "The encoding of text files, and of the file names in a zip archive.",
    _IF_UNSET,
)
field(
    "pixel_range",
    None,
    FINITE.tuples(min_length=2).optional(),
    "The pixel values of black and white, for high-bit-depth or float images.",
)
field(
    "photos.store_size",
    None,
    COUNT.optional(),
    "Shrinks larger encoded images to this short side when they are stored.",
)
field(
    "photos.skip_bad_files",
    False,
    BOOL,
    "Whether to leave out files that cannot be read, instead of raising an error.",
)
field(
    "photos.use_exif", None, BOOL.optional(), "Whether to rotate images by their EXIF orientation.", _IF_UNSET
)
field(
    "photos.check_input",
    True,
    BOOL,
    "Whether to check the input files for changes each time the run starts.",
    _MACHINE,
)
field(
    "cache_limit",
    None,
    NON_NEGATIVE.optional(),
    "Streams a store from its bucket instead of copying it, with a disk cache of this many bytes, such as "
    "`20e9`.",
    _MACHINE,
)

field = _section("Splits")
field(
    "splits.train",
    "train[:98%]",
    PATTERNS,
    "The training split. For a named data set, it is a split string. For a folder, it is a file that lists "
    "the images, or a pattern.",
)
field(
    "splits.validation",
    "train[98%:]",
    PATTERNS,
    "The split that is scored during training, in the same form.",
)
field("splits.test", "test", PATTERNS, "The split that is scored only at the end, in the same form.")
field(
    "splits.unassigned",
    None,
    PATTERNS,
    "The images to leave out of every split. `'*'` means all that no split lists.",
)
field(
    "splits.column",
    None,
    TEXT.optional(),
    "The table column that gives each row's split, or `''` to use no such column.",
    _IF_UNSET,
)
field(
    "hold_out",
    None,
    one_of("hashed", "last").optional(),
    "How examples are held out if the data has no test split. `hashed` chooses them by a hash, and `last` "
    "takes the last examples of each class. If unset, it is `hashed` for a new run.",
)

field = _section("Image size", ("classification", *_CONTRASTIVE, *_ONE_SIZE, "detection"))
field("image_size", None, COUNT.optional(), "The height and width of the images that the model sees.")
field(
    "crop",
    False,
    BOOL,
    "Whether to reach `image_size` with a centre crop, instead of changing the aspect ratio.",
    tasks=_ONE_SIZE,
)

field = _section("Targets", _SUPERVISED)
field(
    "loss",
    None,
    one_of("softmax", "sigmoid", "mse").optional(),
    "The loss function. If unset, it is chosen from the form of the labels.",
)
field(
    "label_smoothing",
    0.0,
    BELOW_1,
    "The fraction of each label that the `softmax` loss spreads over all classes.",
    _PROBE,
)

field = _section("Augmentation", ("classification",))
field(
    "augment.flip",
    True,
    BOOL.optional(),
    "Whether to flip images horizontally with probability 0.5. If unset, images are flipped only if they "
    "are encoded or `image_size` is set.",
)
field(
    "augment.alternate",
    False,
    BOOL,
    "Whether each image's flip alternates from epoch to epoch. It does not apply to encoded images, or with "
    "`image_size`.",
)
field(
    "augment.shift",
    2,
    NATURAL,
    "The largest random shift, in pixels. It does not apply to encoded images, or with `image_size`.",
)
field(
    "augment.cutout",
    0,
    NATURAL,
    "The side of a random square that is erased. It does not apply to encoded images, or with `image_size`.",
)
field("mixup_alpha", 0.0, NON_NEGATIVE, "The `alpha` of mixup. 0 turns it off.")
field(
    "cutmix_alpha",
    0.0,
    NON_NEGATIVE,
    "The `alpha` of CutMix. 0 turns it off. If mixup is on too, each batch gets one of the two.",
)

field = _section("Policies", ("classification", "transfer"), ("policy", "rand_augment"))
field(
    "policy",
    None,
    _POLICIES.optional(),
    "An augmentation policy, which is applied after the crop and the flip.",
    _PROBE,
    needs=None,
)
field("rand_augment.num_ops", 2, COUNT, "The number of operations applied to each image.", _PROBE)
field(
    "rand_augment.magnitude",
    9.0,
    NON_NEGATIVE,
    "The strength of the operations, on the scale of `rand_augment.space`.",
    _PROBE,
)
field("rand_augment.space", "timm", _SPACES, "The library whose operations and strengths are used.", _PROBE)

field = _section("The model")
field(
    "model",
    "convnet",
    NAME,
    "The name of a built-in model, or an import path such as `my_file.py:MyNet`. A built-in model's sizes "
    "are in the group of fields with its name. A task that has only one built-in model uses that by "
    "default. For transfer, the default is the model that the pretrained weights belong to.",
)
field("model_args", {}, ANYTHING, "Keyword arguments for your own model.")

field = _section("Airbench", _WITH_CLASSIFIER, ("model", "airbench"))
field("airbench.widths", (32, 64, 128), SIZES, "The number of channels in each block.")
field("airbench.whitening_bias", False, BOOL, "Whether the whitening layer learns a bias.")
field("airbench.test_views", False, BOOL, "Whether evaluation averages six views of each image.")

field = _section("The conv net", _WITH_CLASSIFIER, ("model", "convnet"))
field("convnet.widths", (32, 64, 128, 128, 128), SIZES, "The number of channels in each convolution.")
field(
    "convnet.strides", (2, 2, 2, 1, 1), SIZES, "The factor by which each convolution downsamples the image."
)
field(
    "convnet.max_pool", True, BOOL, "Whether to downsample with max pooling instead of strided convolutions."
)

field = _section("ResNet", (*_WITH_CLASSIFIER, "transfer"), ("model", "resnet"))
field("resnet.depth", 18, one_of(18, 34, 50, 101), "The number of layers.")
field("resnet.width", 64, COUNT, "The number of channels in the first stage.")
field(
    "resnet.small_stem",
    True,
    BOOL,
    "Whether the first stage runs at full resolution, which suits small images.",
    tasks=_WITH_CLASSIFIER,
)

field = _section("The Vision Transformer", ("classification", *_CONTRASTIVE), ("model", "vit"))
field("vit.patch", 8, COUNT, "The side of a patch, in pixels.")
field("vit.width", 128, COUNT, "The embedding size of a token.")
field("vit.depth", 4, COUNT, "The number of blocks.")
field("vit.heads", 4, COUNT, "The number of attention heads.")
field("vit.mlp_width", 256, COUNT, "The hidden size of each MLP.")

field = _section("The state-space model", ("lra",), ("model", "ssm"))
field("ssm.width", 32, COUNT, "The number of channels. Each has its own linear system.")
field("ssm.depth", 3, NATURAL, "The number of blocks.")
field("ssm.state_size", 16, COUNT, "The number of real values in each system's state.")
field("ssm.bidirectional", False, BOOL, "Whether a second system reads the sequence backwards.")
field(
    "ssm.frequencies",
    "inverse",
    one_of("inverse", "linear"),
    "Whether to initialize the modes as in S4D-Inv (`inverse`) or S4D-Lin (`linear`).",
)
field(
    "ssm.min_step",
    1e-3,
    POSITIVE,
    "The smallest initial time step. Its inverse is the length of the longest memory.",
)
field("ssm.max_step", 0.1, POSITIVE, "The largest initial time step.")
field(
    "ssm.pools",
    (),
    COUNT.tuples(),
    "For each block, the number of neighbouring steps that a linear layer merges into one before it. `()` "
    "keeps every step.",
)
field("ssm.dropout", 0.0, BELOW_1, "The fraction of channels that is dropped in each block.")

field = _section("The Transformer", ("lra",), ("model", "transformer"))
field("transformer.width", 32, COUNT, "The embedding size of a token.")
field("transformer.depth", 1, NATURAL, "The number of blocks.")
field("transformer.heads", 4, COUNT, "The number of attention heads.")
field("transformer.attention_width", 32, COUNT, "The total size of the queries of all heads.")
field("transformer.mlp_width", 64, COUNT, "The hidden size of each MLP.")
field(
    "transformer.class_token",
    True,
    BOOL,
    "Whether to classify from a class token instead of from the mean of the tokens.",
)
field(
    "transformer.learn_positions",
    True,
    BOOL,
    "Whether to learn position embeddings instead of using sinusoids.",
)
field("transformer.dropout", 0.0, BELOW_1, "The dropout rate of activations.")
field("transformer.attention_dropout", 0.0, BELOW_1, "The dropout rate of attention weights.")

field = _section("Pathfinder", ("lra",))
field(
    "level",
    "hard",
    one_of(*LEVELS),
    "The difficulty level that is scored. A curriculum ends with this level.",
)
field("generator.size", 200_000, COUNT, "The number of images that are generated for each level.")
field("generator.seed", 0, NATURAL, "The seed of the generated images.")
field(
    "curriculum.easy", 0.0, FRACTION, "The fraction of the steps that is spent on easy images, at the start."
)
field(
    "curriculum.intermediate",
    0.0,
    FRACTION,
    "The fraction of the steps that is spent on intermediate images, after the easy ones.",
)

field = _section("Transfer", ("transfer",))
field(
    "pretrained",
    "timm/resnet18.a1_in1k",
    NAME,
    "The pretrained weights: a name on the Hugging Face hub, a folder or file of such weights, or an "
    "earlier run's workdir or export.",
    is_location=lambda weights: Path(weights).expanduser().exists(),
)
field(
    "backbone",
    "resnet",
    one_of("resnet", "vit", "run").optional(),
    "The kind of pretrained model. If unset, it is detected from the weights.",
)
field(
    "probe",
    False,
    BOOL.optional(),
    "Whether to start by fitting the head to frozen features, as a linear probe. If unset, it depends on "
    "the backbone.",
)
field("freeze_batch_norm", True, BOOL, "Whether to keep the pretrained batch statistics during fine-tuning.")
field(
    "per_class",
    None,
    NATURAL.optional(),
    "The number of examples of each class to train on. 0 uses all of them.",
)
field(
    "benchmark_per_class",
    10,
    NATURAL.optional(),
    "The value that an unset `per_class` takes for CIFAR and MNIST.",
)
field(
    "published_crop_size",
    None,
    COUNT.optional(),
    "The value that an unset `pipeline.crop_size` takes with published weights. With an earlier run's "
    "weights, it takes that run's image size instead.",
    _IF_UNSET,
)
field("pipeline.subset_seed", 0, NATURAL, "The seed that chooses the `per_class` examples.")
field(
    "pipeline.resize_size",
    None,
    COUNT.optional(),
    "The size that training images are resized to before the random crop.",
)
field(
    "pipeline.method",
    "bilinear",
    one_of("bilinear", "bicubic", "area", "nearest").optional(),
    "The interpolation method for resizing.",
)
field(
    "pipeline.mixup_alpha",
    None,
    NON_NEGATIVE.optional(),
    "The `alpha` of mixup. If unset, it follows Big Transfer's rule.",
)
field("pipeline.mixup_per_example", False, BOOL, "Whether each example has its own mixup weight.")
field(
    "pipeline.crop_size",
    None,
    COUNT.optional(),
    "The height and width of a training crop.",
    tasks=("transfer", "segmentation"),
)

field = _section("Segmentation", ("segmentation",))
field("mask", None, TEXT.optional(), "The table column that holds the label maps.")
field(
    "pipeline.scale",
    (0.75, 1.5),
    POSITIVE.tuples(min_length=2),
    "The range of the random factor by which training images are resized.",
    tasks=("segmentation", "detection"),
)
field(
    "pipeline.short_side",
    192,
    COUNT.optional(),
    "If most images have a longer short side than this, all are resized to it.",
)
field(
    "jitter",
    0.4,
    FRACTION,
    "The strength of random changes to brightness, contrast and saturation.",
    tasks=("segmentation", "siglip", "detection"),
)
field(
    "class_balance",
    0.35,
    FRACTION,
    "How much more weight rare classes get. A pixel's loss is weighted by `frequency ** -class_balance`, "
    "where `frequency` is its class's fraction of the pixels.",
)

field = _section("The segmenter", ("segmentation",), ("model", "segmenter"))
field("segmenter.widths", (16, 32, 64, 96, 128), SIZES, "The number of channels at each resolution.")
field("segmenter.blocks", 2, COUNT, "The number of convolutions at each resolution.")
field("segmenter.patch", 2, COUNT, "The side of the patches that the first layer merges into one position.")

field = _section("Detection", ("detection",))
field(
    "box_format",
    None,
    NAME.optional(),
    "The meaning of a box's four numbers, such as `xywh`, for files that do not specify it.",
)
field(
    "vertical_flip",
    False,
    BOOL,
    "Whether to flip images vertically with probability 0.5. This suits images with no natural orientation, "
    "such as microscope slides.",
)

field = _section("The detector", ("detection",), ("model", "detector"))
field(
    "detector.widths",
    (32, 48, 64, 96),
    SIZES,
    "The number of channels at each resolution, starting at a quarter of the image size.",
)
field("detector.blocks", 2, COUNT, "The number of convolutions at each resolution.")

field = _section("Contrastive learning", _CONTRASTIVE)
field(
    "pipeline.least_area",
    0.3,
    POSITIVE,
    "The smallest fraction of an image's area that a training crop covers.",
)
field("projection.hidden", 256, COUNT, "The hidden size of the projection head.")
field("projection.outputs", 64, COUNT, "The output size of the projection head.")

field = _section("SigLIP", ("siglip",))
field("logit_bias", -10.0, FINITE, "The initial value of the bias in the sigmoid loss.")
field(
    "rotation",
    0.0,
    NON_NEGATIVE,
    "The largest random rotation, in degrees. An image is rotated with probability 0.3.",
)
field("gray", 0.0, FRACTION, "The probability that a training image is converted to grayscale.")

field = _section("SimCLR", ("simclr",))
field("temperature", 0.2, POSITIVE, "The temperature of the contrastive loss, which spans the global batch.")
field(
    "pipeline.color_strength",
    None,
    NON_NEGATIVE.optional(),
    "The strength of the colour jitter. If unset, it is 1, or 0.5 for images below 96 pixels.",
)
field(
    "probe_examples",
    50_000,
    COUNT,
    "The number of training examples that the linear probe is fitted on.",
    _ALWAYS,
)

field = _section("The VAE", ("vae",), ("model", "vae"))
field("vae.latents", 64, COUNT, "The size of the latent vector.")
field("vae.width", 16, COUNT, "The number of channels in the outermost convolutions.")
field("vae.hidden", 256, COUNT, "The size of the dense layers.")
field("autoencoding", False, BOOL, "Whether to add the consistency loss of the autoencoding VAE.", needs=None)
field(
    "rho",
    0.975,
    BELOW_1,
    "The correlation between the two latents in the consistency loss.",
    needs=("autoencoding", True),
)

field = _section("Denoising and diffusion", ("denoise", "diffusion"))
field(
    "flip",
    False,
    BOOL,
    "Whether to flip images horizontally with probability 0.5. On cached latents, it takes the mirror "
    "image's latent instead.",
    tasks=("denoise", "diffusion", "siglip", "detection"),
)
field(
    "stddev",
    1.0,
    NON_NEGATIVE,
    "The standard deviation of the noise, for pixels that range from -1 to 1.",
    tasks=("denoise",),
)

field = _section("The U-Net", ("denoise", "diffusion"), ("model", "unet"))
field("unet.widths", (32, 64), SIZES, "The number of channels at each resolution.")
field("unet.blocks", 1, NATURAL, "The number of residual blocks at each resolution.")
field(
    "unet.patch",
    2,
    COUNT,
    "The side of the patches that the first layer merges into one position. Set it to 1 for small latents.",
)
field("unet.attention", False, BOOL, "Whether the lowest resolution has self-attention.")
field("unet.dropout", 0.0, BELOW_1, "The dropout rate inside each block.")

field = _section("Diffusion", ("diffusion",))
field("schedule", "cosine", one_of("cosine", "linear"), "The noise schedule.")
field("timesteps", 1000, COUNT, "The number of noise levels.")
field(
    "condition",
    None,
    one_of("label", "caption").optional(),
    "What the model is conditioned on. If unset, it is the label if the data has labels. Otherwise the "
    "built-in U-Net uses the caption, if there is one. With `label` and unlabelled data, the model is "
    "unconditional.",
)
field(
    "label_dropout",
    0.1,
    FRACTION,
    "The probability that training drops a label or caption, for classifier-free guidance.",
)
field(
    "autoencoder",
    None,
    NAME.optional(),
    "The autoencoder that made the cached latents: a name on the Hugging Face hub, or a folder. Set it if "
    "the store names none, or if its folder has moved. A run cannot resume with another encoder or scale, "
    "but it can switch to a local folder with another decoder.",
    is_location=lambda folder: bool(folder) and Path(folder).expanduser().exists(),
)
field("sampler.steps", 25, COUNT, "The number of DDIM steps.", _ALWAYS)
field(
    "sampler.eta", 1.0, FRACTION, "The amount of fresh noise that each DDIM step adds. 0 adds none.", _ALWAYS
)
field(
    "sampler.guidance", 2.0, NON_NEGATIVE, "The scale of classifier-free guidance. 1 turns it off.", _ALWAYS
)

field = _section("Captions", ("diffusion", "siglip"))
field("text.field", "caption", NAME, "The field that holds each example's caption or captions.")
field(
    "text.tokenizer",
    "words",
    NAME,
    "The tokenizer. `words` hashes each word. An import path names a function from a string to a list of "
    "token ids. Any other value is a SigLIP vocabulary: a name on the Hugging Face hub, a folder or a file.",
    is_location=lambda name: name != "words" and Path(name).expanduser().exists(),
)
field("text.vocabulary_size", 16384, COUNT, "The size of the vocabulary. Every token id must be below it.")
field("text.length", 64, COUNT, "The number of tokens that a caption is truncated or padded to.")
field(
    "text.end_token",
    1,
    NATURAL.optional()._replace(type=object),
    "The token id that ends every caption, even a truncated one. `None` adds no token.",
)
field("text.width", 128, COUNT, "The embedding size of a token in the text encoder.")
field(
    "text.depth",
    0,
    NATURAL,
    "The number of attention blocks in the text encoder. With 0, it ignores word order.",
)
field("text.heads", 4, COUNT, "The number of attention heads in the text encoder.")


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
    """Adds the default of each missing field to a config's nested dicts, in place, and returns them."""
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
