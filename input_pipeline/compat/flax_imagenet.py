"""Replaces the input module of Flax's ImageNet example, and returns `tf.data` data sets.

Delete the example's `input_pipeline.py`. In its `train.py`, change `import input_pipeline` to
`from input_pipeline.compat import flax_imagenet as input_pipeline`.

The module has `create_split`, and the constants `IMAGE_SIZE`, `CROP_PADDING`, `MEAN_RGB` and `STDDEV_RGB`. It
matches the original in these ways:

- Evaluation has the same examples in the same order. Each process takes the same slice of the split,
  interleaves its shards as TFDS does, and drops the same remainder.
- Training crops have the distribution of `tf.image.sample_distorted_bounding_box`, which is not that of
  `random_resized_crop`.
- Images are resized with TensorFlow's bicubic filter, which does not antialias, round or clip. EXIF
  orientation is ignored. On images with thousands of pixels on a side, the resize can differ by a fraction of
  a level, because TensorFlow computes positions in float32.

It differs from the original in these ways:

- It reads a store, and the original reads TFDS's files.
- Each epoch is a full permutation, so `shuffle_buffer_size` and `cache` have no effect. The original shuffles
  with a buffer of 2,000 examples.
- `seed` sets the order, the crops and the flips, which differ between processes. The original seeds only the
  order.
- If the random box is the whole image, every image gets the central crop instead. The original stretches gray
  and CMYK images whole in that case.
- It reads a PNG or another format among the JPEGs. The original fails on those.
- It rejects an evaluation batch that is larger than the process's share of the split, for which the original
  gives no batches. It also rejects an integer `dtype`, which overflows in the original.
- It has none of the functions for a single image, such as `preprocess_for_eval`.
- `tfds.testing.mock_data` has no effect on it, because it never calls `as_dataset`.

**The store.** TFRecord files can only be read in order. So before its first batch, each host copies the whole
split into a store in `INPUT_PIPELINE_CACHE`, which later runs reuse. The images stay encoded, so the store
needs about as much disk space as the TFDS folder.

To avoid that copy on every host, write a store to a bucket once:

```sh
python -m input_pipeline prepare ~/tensorflow_datasets/imagenet2012/5.1.0 --out gs://my-bucket/imagenet
```

Then pass `store="gs://my-bucket/imagenet"` and a `cache_limit`, such as `20e9`, to `create_split`. It streams
the images, with one request for each, and gives the same batches. The builder is still needed for its
metadata.
"""

from typing import Any

import jax
import numpy as np

import input_pipeline as ip
from input_pipeline.compat._streams import on_host
from input_pipeline.formats.tfds_files import INFO
from input_pipeline.io.packages import import_tensorflow
from input_pipeline.io.paths import PathOrAddress, as_path, read_file
from input_pipeline.loading.export import tf_dataset
from input_pipeline.schema import Rows, whole_number
from input_pipeline.support import declare_tensors
from input_pipeline.transforms.geometry import exact_center_crop, exact_distorted_crop

__all__ = ["CROP_PADDING", "IMAGE_SIZE", "MEAN_RGB", "STDDEV_RGB", "create_split"]

tf = import_tensorflow()

IMAGE_SIZE = 224
CROP_PADDING = 32
# These are ImageNet's statistics for each channel, in pixel levels.
MEAN_RGB = [255 * mean for mean in (0.485, 0.456, 0.406)]
STDDEV_RGB = [255 * stddev for stddev in (0.229, 0.224, 0.225)]

_SHARDS_AT_ONCE = _EXAMPLES_PER_TURN = 16  # TFDS interleaves a split's shards in this way by default.
_BATCHES_AT_ONCE = 2  # The second keeps the cores busy while the first is planned or handed over.


def create_split(
    dataset_builder: Any,
    batch_size: int,
    train: bool,
    dtype: Any = tf.float32,
    image_size: int = IMAGE_SIZE,
    cache: bool = False,
    shuffle_buffer_size: int | None = 2_000,
    prefetch: int = 10,
    *,
    seed: int = 0,
    store: PathOrAddress | None = None,
    cache_limit: float | None = None,
) -> Any:
    """Makes this process's training or evaluation batches.

    Unless `store` is given, the first call copies the whole split into a store in the cache.

    Args:
        dataset_builder: The builder of a prepared TFDS data set, on a disk or in a bucket. It must have
            images, labels, and the splits `train` and `validation`, as `imagenet2012` and `imagenette` do.
        batch_size: The number of examples in each process's batch. Every batch is full.
        train: Whether to give random crops of the split `train`, or central crops of `validation`.
        dtype: The dtype of the images, which may be any floating-point type.
        image_size: The height and width of the images.
        cache: Has no effect, because the operating system caches the store's files.
        shuffle_buffer_size: Has no effect, because each epoch is a full permutation.
        prefetch: The number of batches to make ahead, or `tf.data.AUTOTUNE`.
        seed: The seed of the training order and the augmentation.
        store: A saved store of the same data set, on a disk or in a bucket, to read instead of the builder's
            files.
        cache_limit: As in `ip.load`. With it, a `store` in a bucket is streamed instead of copied.

    Returns:
        An endless `tf.data` data set of dicts. Each has a normalized `"image"` of shape
        `(batch_size, image_size, image_size, 3)`, and an int64 `"label"`. Evaluation leaves out the examples
        that do not fill a batch.

    Raises:
        ValueError: If an argument is invalid, the data set lacks the split or labels, or this process has too
            few examples.
        DataError: If the data set has not been prepared, or is damaged.
    """
    batch_size = whole_number("batch_size", batch_size, least=1)
    seed = whole_number("seed", seed) * jax.process_count() + jax.process_index()
    if prefetch != tf.data.AUTOTUNE:
        prefetch = whole_number("prefetch", prefetch)
    dtype = _float_dtype(dtype)
    crop = (exact_distorted_crop if train else exact_center_crop)(
        whole_number("image_size", image_size, least=1), method="bicubic", padding=CROP_PADDING
    )
    split = "train" if train else "validation"
    _check_builder(dataset_builder, split, needs_files=store is None)
    rows = _rows_of_process(dataset_builder.info, split, batch_size)
    source = _open(dataset_builder, split, store, cache_limit).select(rows)

    steps: list[ip.Transform] = [crop, ip.random_flip()] if train else [crop]
    if source.info.fields["image"].shape[-1] == 1:  # Gray images of one size are stored with one channel.
        steps.append(ip.map_batch(_gray_to_rgb))
    steps.append(ip.normalize(mean=[x / 255 for x in MEAN_RGB], std=[x / 255 for x in STDDEV_RGB]))
    loader = ip.Loader(
        source, batch_size, seed=seed, transform=ip.chain(*steps), sharding=on_host(), shuffle=train
    )

    def element(step: int) -> Rows:
        batch = loader[step]  # TensorFlow takes over the images' memory, so they are not copied.
        return {"image": np.asarray(batch["image"]), "label": np.array(batch["label"], np.int64)}

    def cast(batch: dict[str, Any]) -> dict[str, Any]:
        return batch | {"image": tf.cast(batch["image"], dtype)}

    batches = tf_dataset(element, 0, None, steps_at_once=_BATCHES_AT_ONCE, prefetch=0)
    return batches.map(tf.autograph.experimental.do_not_convert(cast)).prefetch(prefetch)


def _float_dtype(dtype: Any) -> Any:
    try:
        if tf.as_dtype(dtype).is_floating:
            return tf.as_dtype(dtype)
    except TypeError:
        pass
    raise ValueError(f"Normalized images need a dtype such as tf.float32 or tf.bfloat16, not {dtype!r}.")


def _check_builder(builder: Any, split: str, *, needs_files: bool) -> None:
    """Raises an error unless the builder describes the split and its labels, and has the files if needed."""
    if not (hasattr(builder, "info") and hasattr(builder, "data_dir")):
        raise ValueError(
            f"dataset_builder must be a TFDS builder, such as tfds.builder('imagenet2012'), not {builder!r}."
        )
    info = builder.info
    if not info.splits or (needs_files and read_file(as_path(builder.data_dir) / INFO) is None):
        raise ip.DataError(
            f"{info.name} has not been prepared in {builder.data_dir}. Call the builder's "
            "download_and_prepare() first, or set TFDS_DATA_DIR to the folder that has it."
        )
    if split not in info.splits:
        raise ValueError(
            f"{info.name} has no split {split!r}, but only {', '.join(info.splits)}. Use a data set that has "
            "'train' and 'validation', or ip.recipes.classification, which takes any splits."
        )


def _rows_of_process(info: Any, split: str, batch_size: int) -> slice | np.ndarray:
    """Returns this process's share of a split. For evaluation it is whole batches, in TFDS's order."""
    size, processes = info.splits[split].num_examples, jax.process_count()
    share = size // processes
    if not share:
        raise ValueError(
            f"{info.name}'s {split} split has {size:,} examples for {processes} processes. Use fewer."
        )
    start = jax.process_index() * share
    if split == "train":
        return slice(start, start + share)
    if share < batch_size:
        raise ValueError(
            f"Each process has {share:,} of {info.name}'s {split} examples, which do not fill one batch of "
            f"{batch_size:,}. Use a batch_size of at most {share:,}."
        )
    edges = np.unique(np.cumsum([0, *info.splits[split].shard_lengths]).clip(start, start + share))
    rows = tf.data.Dataset.from_tensor_slices((edges[:-1], edges[1:])).interleave(
        tf.autograph.experimental.do_not_convert(lambda first, stop: tf.data.Dataset.range(first, stop)),
        cycle_length=1 if info.disable_shuffling else _SHARDS_AT_ONCE,
        block_length=_EXAMPLES_PER_TURN,
    )
    return next(rows.batch(share).as_numpy_iterator())[: share - share % batch_size]


def _open(builder: Any, split: str, store: PathOrAddress | None, cache_limit: float | None) -> ip.Source:
    """Opens a whole split, and checks that it is the builder's and has labels."""
    path = as_path(builder.data_dir if store is None else store)
    source, size = ip.load(path, split, cache_limit=cache_limit), builder.info.splits[split].num_examples
    if len(source) != size:
        raise ip.DataError(
            f"{path} has {len(source):,} usable {split} examples, but the builder of {builder.info.name} "
            f"counts {size:,}. Prepare it again from the same data set."
        )
    if "label" not in source.info.fields:
        raise ValueError(
            f"{builder.info.name} has no class labels, but only {', '.join(source.info.fields)}. Use a data "
            "set that has a feature 'label'."
        )
    return declare_tensors(source)


def _gray_to_rgb(batch: Any, key: jax.Array) -> Any:
    return batch | {"image": batch["image"].repeat(3, axis=-1)}
