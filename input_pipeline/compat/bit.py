"""Big Transfer's input pipeline, as tf.data data sets."""

from pathlib import Path
from typing import Any

import numpy as np

import input_pipeline as ip
from input_pipeline.compat._streams import batch_function, on_host
from input_pipeline.io.files import StrPath
from input_pipeline.io.packages import import_tensorflow
from input_pipeline.loading.export import tf_dataset
from input_pipeline.recipes.splits import class_info
from input_pipeline.schema import Rows, unknown_name, whole_number
from input_pipeline.support import declare_tensors
from input_pipeline.transforms.geometry import exact_resize

__all__ = ["DATASET_SPLITS", "get_data", "get_dataset_info", "sample_subset"]

tf = import_tensorflow()

# The split strings for each data set and mode. Add your own data sets here.
DATASET_SPLITS = {
    "cifar10": {"train": "train[:98%]", "test": "test"},
    "cifar100": {"train": "train[:98%]", "test": "test"},
    "imagenet2012": {"train": "train[:99%]", "test": "validation"},
}

_LABELS_AT_ONCE = 4096


def get_dataset_info(
    dataset: str, split: str, examples_per_class: int | None, *, data_dir: StrPath | None = None
) -> dict[str, int]:
    """Counts a split's examples and classes.

    Args:
        dataset: A name that `load` takes.
        split: A split string.
        examples_per_class: The size of a few-shot subset, or None for the whole split.
        data_dir: As for `load`.

    Returns:
        A dict of "original_num_examples", the few-shot subset's "num_examples", and "num_classes".
    """
    source = ip.load(dataset, split, data_dir=data_dir, use_exif=False)
    num_classes = class_info({"train": source}).num_classes or 0
    size = len(source) if examples_per_class is None else examples_per_class * num_classes
    return {"original_num_examples": len(source), "num_examples": size, "num_classes": num_classes}


def sample_subset(
    data: Any, num_examples: int, num_classes: int, examples_per_class: int, examples_per_class_seed: int
) -> Any:
    """Picks a few-shot subset, as Big Transfer does.

    `data` is read twice, labels first, so that only the chosen images are ever held in memory.

    Args:
        data: A tf.data data set of dicts with "image" and "label".
        num_examples: How many of its first examples to choose from.
        num_classes: The number of classes.
        examples_per_class: How many examples of each class to choose.
        examples_per_class_seed: Chooses them.

    Returns:
        A data set of the chosen examples, class by class.

    Raises:
        ValueError: If `data` has another order when it is read again.
    """
    data = data.take(num_examples)
    chunks = data.map(lambda example: example["label"]).batch(_LABELS_AT_ONCE).as_numpy_iterator()
    labels = np.concatenate([np.zeros(0, np.int64), *chunks])
    fields = {"label": labels, "position": np.arange(len(labels))}
    everything = ip.from_arrays(fields, class_names=list(map(str, range(num_classes))))
    positions = ip.few_shot(everything, examples_per_class, seed=examples_per_class_seed).column("position")

    wanted = tf.constant(np.isin(fields["position"], positions))
    found = {int(at): example for at, example in data.enumerate().filter(lambda at, _: wanted[at])}
    if any(at not in found or found[at]["label"] != labels[at] for at in positions):
        raise ValueError("data gave another order the second time it was read. Shuffle after sample_subset.")
    spec = {name: data.element_spec[name] for name in ("image", "label")}
    chosen = [{name: found[at][name] for name in spec} for at in positions]
    if spec["image"].shape.is_fully_defined():
        return tf.data.Dataset.from_tensor_slices({k: tf.stack([each[k] for each in chosen]) for k in spec})
    mixed_sizes = tf.data.Dataset.from_generator(lambda: iter(chosen), output_signature=spec)
    return mixed_sizes.apply(tf.data.experimental.assert_cardinality(len(chosen)))


def get_data(
    dataset: str,
    mode: str,
    repeats: int | None,
    batch_size: int,
    resize_size: int,
    crop_size: int,
    mixup_alpha: float | None,
    examples_per_class: int | None,
    examples_per_class_seed: int,
    num_devices: int | None,
    tfds_manual_dir: StrPath | None,
    *,
    data_dir: StrPath | None = None,
    seed: int = 0,
) -> Any:
    """Makes Big Transfer's training or test batches. Resizing does not antialias, as in TensorFlow.

    Args:
        dataset: A key of `DATASET_SPLITS`.
        mode: "train" or "test".
        repeats: The number of passes. None or -1 repeats for ever.
        batch_size: Rows in a batch. Every batch is full.
        resize_size: The side that training resizes to before it crops.
        crop_size: The side that the model sees.
        mixup_alpha: The strength of mixup in training. None or 0 switches it off.
        examples_per_class: Trains on only this many examples of each class, unless it is None.
        examples_per_class_seed: Chooses those examples.
        num_devices: Splits the batch axis into (num_devices, -1), unless it is None.
        tfds_manual_dir: The folder of ImageNet's archives.
        data_dir: As for `load`.
        seed: Sets the training order and augmentation.

    Returns:
        A tf.data data set of dicts with float32 "image" on -1 to 1, and one-hot "label".

    Raises:
        ValueError: If `dataset` or `mode` is not in `DATASET_SPLITS`.
    """
    if dataset not in DATASET_SPLITS:
        raise ValueError(f"{unknown_name('data set', dataset, DATASET_SPLITS)} Or add it to DATASET_SPLITS.")
    if mode not in DATASET_SPLITS[dataset]:
        raise unknown_name("mode", mode, DATASET_SPLITS[dataset])
    if dataset == "imagenet2012" and tfds_manual_dir and any(Path(tfds_manual_dir).glob("ILSVRC2012_img_*")):
        data_dir = tfds_manual_dir
    source = ip.load(dataset, DATASET_SPLITS[dataset][mode], data_dir=data_dir, use_exif=False)
    finish = ip.chain(ip.normalize(), ip.one_hot(class_info({"train": source}).num_classes or 0))
    training = mode == "train"
    if training and examples_per_class is not None:
        source = ip.few_shot(source, examples_per_class, seed=examples_per_class_seed)
    if training:
        # Arrays keep TensorFlow's unrounded pixels. Photos would then have to be decoded at full size.
        resize = ip.resize if source.info.encoded else exact_resize
        mixing = ip.mixup(mixup_alpha) if mixup_alpha and mixup_alpha > 0 else ip.chain()
        transform = ip.chain(
            resize(resize_size, antialias=False), ip.random_crop(crop_size), ip.random_flip(), finish, mixing
        )
    else:
        transform = ip.chain(exact_resize(crop_size, antialias=False), finish)
    source = declare_tensors(source)
    loader = ip.Loader(
        source, batch_size, seed=seed, transform=transform, sharding=on_host(), shuffle=training
    )

    def element(batch: Rows) -> Rows:
        batch = {"image": batch["image"], "label": batch["label"]}
        return batch if num_devices is None else ip.for_pmap(batch, num_devices)

    steps = None if repeats in (None, -1) else whole_number("repeats", repeats) * len(source) // batch_size
    return tf_dataset(batch_function(loader, element), 0, steps)
