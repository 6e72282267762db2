"""Replaces a module that loads images and adds noise to them, for a denoising diffusion model.

Change `import input_pipeline` to `from input_pipeline.compat import diffusion as input_pipeline`.

It differs from the original in these ways:

- `shuffle` shuffles the examples. The original shuffles only the files, so it never shuffles MNIST.
- `cache` has no effect.
- `make_denoising_dataset` takes `stddev` and `seed`, and works with any batch size. The original has no seed,
  fixes the standard deviation at 1, and needs a static batch size.
- The new argument `image_size` lets images of mixed sizes be batched. The original fails on them.
- `prepare_tf_data` works. In the original it is empty.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import input_pipeline as ip
from input_pipeline import hashing
from input_pipeline.compat._streams import batch_function, on_host
from input_pipeline.io.files import StrPath
from input_pipeline.io.packages import import_tensorflow
from input_pipeline.loading.export import tf_dataset
from input_pipeline.schema import Rows, whole_number
from input_pipeline.support import declare_tensors
from input_pipeline.transforms.geometry import exact_resize

__all__ = [
    "Batch",
    "convert2iterator",
    "create_split",
    "load_dataset",
    "make_denoising_dataset",
    "prepare_tf_data",
    "preprocess_image_dataset",
]


class Batch(NamedTuple):
    """A batch of images and their labels, or of noisy images and their clean originals.

    Attributes:
        images: The images, which may be noisy.
        labels: Their labels, or the clean images.
    """

    images: np.ndarray
    labels: np.ndarray


def load_dataset(
    name: str,
    split: str,
    shuffle: bool = False,
    batch_size: int = 128,
    *,
    image_size: int | None = None,
    data_dir: StrPath | None = None,
    seed: int = 0,
) -> Iterator[Batch]:
    """Makes an endless iterator over NumPy batches.

    Args:
        name: A name that `ip.load` takes.
        split: A split string.
        shuffle: Whether each epoch has a new order.
        batch_size: The number of examples in a batch.
        image_size: If given, the images are resized to a square of this side, as by `tf.image.resize`.
        data_dir: Where to look for the data set, as in `ip.load`.
        seed: The seed of the order.

    Returns:
        An iterator of `Batch`, with float32 images from -1 to 1, and int64 labels. If the data set has no
        labels, they are all -1.

    Raises:
        ValueError: If the images differ in size and there is no `image_size`.
    """
    source = declare_tensors(ip.load(name, split, data_dir=data_dir, use_exif=False))
    transform = ip.chain(_resizing(source, image_size), ip.normalize())
    loader = ip.Loader(
        source, batch_size, seed=seed, transform=transform, sharding=on_host(), shuffle=shuffle
    )
    return (Batch(batch["image"], _labels(batch)) for batch in loader.as_numpy())


def create_split(
    name: str,
    split: str,
    shuffle: bool = False,
    batch_size: int = 128,
    cache: bool = False,
    *,
    image_size: int | None = None,
    data_dir: StrPath | None = None,
    seed: int = 0,
) -> Any:
    """Makes an endless `tf.data` data set of batches.

    Args:
        name: A name that `ip.load` takes.
        split: A split string.
        shuffle: Whether each epoch has a new order.
        batch_size: The number of examples in a batch.
        cache: Has no effect, because the data is always cached.
        image_size: If given, the images are resized to a square of this side, as by `tf.image.resize`, and
            rounded.
        data_dir: Where to look for the data set, as in `ip.load`.
        seed: The seed of the order.

    Returns:
        A `tf.data` data set of pairs of uint8 images and int64 labels.

    Raises:
        ValueError: If the images differ in size and there is no `image_size`.
    """
    import_tensorflow()
    source = declare_tensors(ip.load(name, split, data_dir=data_dir, use_exif=False))
    transform = _resizing(source, image_size)
    loader = ip.Loader(
        source, batch_size, seed=seed, transform=transform, sharding=on_host(), shuffle=shuffle
    )

    def element(batch: Rows) -> tuple[np.ndarray, np.ndarray]:
        images = batch["image"] if image_size is None else batch["image"].round().astype(np.uint8)
        return images, _labels(batch)

    return tf_dataset(batch_function(loader, element), 0, None)


def _resizing(source: ip.Source, image_size: int | None) -> ip.Transform:
    if image_size is None and None in source.info.fields["image"].shape:
        raise ValueError(
            f"{source.info.name}'s images differ in size. Give image_size, to resize them to it."
        )
    return ip.chain() if image_size is None else exact_resize(image_size, antialias=False)


def _labels(batch: Rows) -> np.ndarray:
    """Returns a batch's labels, or -1 where the data set has none, as TFDS marks them."""
    return batch.get("label", np.full(len(batch["id"]), -1)).astype(np.int64)


def preprocess_image_dataset(dataset: Any, image_size: int, dtype: Any = "float32") -> Any:
    """Resizes a data set's images to a square with the bilinear filter, and scales them to -1 to 1.

    Args:
        dataset: A `tf.data` data set of `(images, labels)` pairs, with pixels from 0 to 255.
        image_size: The side of the square.
        dtype: The dtype of the new images.

    Returns:
        A `tf.data` data set of `(images, labels)` pairs.
    """
    tf = import_tensorflow()
    size = whole_number("image_size", image_size, least=1)

    def preprocess(images: Any, labels: Any) -> tuple[Any, Any]:
        return tf.cast(tf.image.resize(images, (size, size)) / 127.5 - 1, dtype), labels

    return dataset.map(preprocess, num_parallel_calls=tf.data.AUTOTUNE)


def make_denoising_dataset(dataset: Any, *, stddev: float = 1.0, seed: int = 0) -> Any:
    """Converts `(images, labels)` pairs to `(images + noise, images)` pairs.

    Args:
        dataset: A `tf.data` data set of pairs, with float images.
        stddev: The standard deviation of the Gaussian noise.
        seed: The seed of the noise. Each process, and each iteration over the data set, has its own noise.

    Returns:
        A `tf.data` data set of pairs of noisy and clean images.

    Raises:
        ValueError: If `stddev` is negative, or the images are not floats.
    """
    tf = import_tensorflow()
    if not stddev >= 0:
        raise ValueError(f"stddev must be at least 0, not {stddev}.")
    if not dataset.element_spec[0].dtype.is_floating:
        raise ValueError(
            "Noise needs float images. Pass the data set through preprocess_image_dataset first."
        )
    stream = f"noise/{whole_number('seed', seed)}/{jax.process_index()}"
    tf_seed = int(hashing.named_key(stream)[0][0]) >> 1
    keys = tf.data.Dataset.random(tf_seed, rerandomize_each_iteration=True).batch(2, drop_remainder=True)

    def add_noise(pair: Any, key: Any) -> tuple[Any, Any]:
        images = pair[0]
        return images + tf.random.stateless_normal(tf.shape(images), key, 0, stddev, images.dtype), images

    return tf.data.Dataset.zip(dataset, keys).map(add_noise, num_parallel_calls=tf.data.AUTOTUNE)


def convert2iterator(ds: Any) -> Iterator[Batch]:
    """Converts a `tf.data` data set to an iterator of `Batch` that holds NumPy arrays.

    Args:
        ds: A `tf.data` data set of pairs.
    """
    return map(Batch._make, ds.as_numpy_iterator())


def prepare_tf_data(xs: Any) -> Any:
    """Converts tensors to NumPy arrays of shape `(local devices, -1, ...)`, for `jax.pmap`.

    Args:
        xs: A pytree of tensors, each with the batch as its first axis.

    Returns:
        A pytree with the same structure.
    """
    return ip.for_pmap(xs)
