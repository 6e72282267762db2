"""Loading and noising images for a denoising diffusion model."""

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
    """Images and their labels, or noisy images and their clean originals."""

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
        name: A name that `load` takes.
        split: A split string.
        shuffle: Whether each pass has a new order.
        batch_size: Rows in a batch.
        image_size: Resizes the images to this square, as `tf.image.resize` does.
        data_dir: As for `load`.
        seed: Sets the order.

    Returns:
        Batches of float32 images on -1 to 1, and int64 labels.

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
    """Returns an endless tf.data data set of (uint8 images, int64 labels) batches.

    The arguments and errors are those of `load_dataset`. `cache` has no effect, as the data is always cached.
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
    """Resizes the images of (images, labels) pairs bilinearly to a square, and scales them to -1 to 1."""
    tf = import_tensorflow()
    size = whole_number("image_size", image_size, least=1)

    def preprocess(images: Any, labels: Any) -> tuple[Any, Any]:
        return tf.cast(tf.image.resize(images, (size, size)) / 127.5 - 1, dtype), labels

    return dataset.map(preprocess, num_parallel_calls=tf.data.AUTOTUNE)


def make_denoising_dataset(dataset: Any, *, stddev: float = 1.0, seed: int = 0) -> Any:
    """Turns (images, labels) pairs into (images + noise, images).

    Args:
        dataset: A tf.data data set of pairs, with float images.
        stddev: The standard deviation of the Gaussian noise.
        seed: Sets the noise. Each pass and each process has its own.

    Returns:
        A tf.data data set of noisy and clean images.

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
    """Converts a tf.data data set of pairs to an iterator of NumPy `Batch`."""
    return map(Batch._make, ds.as_numpy_iterator())


def prepare_tf_data(xs: Any) -> Any:
    """Converts a tree of tensors to NumPy arrays of shape (local devices, -1, ...)."""
    return ip.for_pmap(xs)
