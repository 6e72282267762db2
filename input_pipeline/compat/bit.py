"""Replaces Big Transfer's input module, and returns `tf.data` data sets.

Change `import input_pipeline` to `from input_pipeline.compat import bit as input_pipeline`.

`DATASET_SPLITS` is a dict with the split string for each data set and mode. It has `"cifar10"`, `"cifar100"`
and `"imagenet2012"`. To use another data set, add an entry to it.

It differs from the original in these ways:

- Training flips half of the images. The original flips all of them.
- Each epoch has every example exactly once. The original shuffles across epochs.
- Few-shot examples are drawn from the whole split, and the original draws from the first 200,000. For a split
  of at most that size, both pick the same examples.
- `sample_subset` reads its input twice, and rejects one that is reshuffled. The original holds all of it in
  memory.
- It changes neither NumPy's global generator nor the limit on open files. The original changes both.
"""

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
        dataset: A name that `ip.load` takes.
        split: A split string.
        examples_per_class: The number of examples of each class in a few-shot subset, or None for the whole
            split.
        data_dir: Where to look for the data set, as in `ip.load`.

    Returns:
        A dict with the size of the split as `"original_num_examples"`, the size of the subset as
        `"num_examples"`, and `"num_classes"`.
    """
    source = ip.load(dataset, split, data_dir=data_dir, use_exif=False)
    num_classes = class_info({"train": source}).num_classes or 0
    size = len(source) if examples_per_class is None else examples_per_class * num_classes
    return {"original_num_examples": len(source), "num_examples": size, "num_classes": num_classes}


def sample_subset(
    data: Any, num_examples: int, num_classes: int, examples_per_class: int, examples_per_class_seed: int
) -> Any:
    """Picks a few-shot subset, as Big Transfer does.

    It reads `data` twice, first for the labels, so that only the chosen images are held in memory.

    Args:
        data: A `tf.data` data set of dicts with `"image"` and `"label"`.
        num_examples: The subset is chosen from this many examples at the start of `data`.
        num_classes: The number of classes.
        examples_per_class: The number of examples to choose from each class.
        examples_per_class_seed: The seed that chooses them.

    Returns:
        A `tf.data` data set of the chosen examples, ordered by class.

    Raises:
        ValueError: If `data` has a different order when it is read again.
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
    """Makes Big Transfer's training or test batches. As in TensorFlow, resizing does not antialias.

    Args:
        dataset: A key of `DATASET_SPLITS`.
        mode: `"train"` or `"test"`.
        repeats: The number of epochs. With None or -1, the data set is endless.
        batch_size: The number of examples in a batch. Examples that do not fill the last batch are dropped.
        resize_size: The side of the square that training resizes to before it crops.
        crop_size: The side of the images that the model sees.
        mixup_alpha: The `alpha` of mixup in training, or None or 0 for no mixup.
        examples_per_class: Unless it is None, training uses only this many examples of each class.
        examples_per_class_seed: The seed that chooses those examples.
        num_devices: Unless it is None, the batch axis is reshaped to `(num_devices, -1)`.
        tfds_manual_dir: The folder that holds ImageNet's archives, or None.
        data_dir: Where to look for the data set, as in `ip.load`.
        seed: The seed of the training order and the augmentation.

    Returns:
        A `tf.data` data set of dicts with `"image"`, as float32 from -1 to 1, and a one-hot `"label"`.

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
