"""The work that is timed: each pipeline through our public interface, and in tf.data as usually written."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import input_pipeline as ip

BATCH_SIZE = 256
Stream = Callable[[ip.Source], Iterator[Any]]


class Workload(NamedTuple):
    dataset: str
    contenders: dict[str, Stream]  # ours first


def _tf_data(source: ip.Source, *, before_cache: Any = None, after_cache: Any = None) -> Iterator[Any]:
    """Cached, shuffled, mapped by element, autotuned and prefetched."""
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensor_slices(source[:])
    if before_cache:
        dataset = dataset.map(before_cache, num_parallel_calls=tf.data.AUTOTUNE)
    dataset = dataset.cache().shuffle(10_000, seed=0).repeat()
    if after_cache:
        dataset = dataset.map(after_cache, num_parallel_calls=tf.data.AUTOTUNE)
    dataset = dataset.batch(BATCH_SIZE, drop_remainder=True).prefetch(tf.data.AUTOTUNE)
    return map(jax.device_put, dataset.as_numpy_iterator())


def _augment_ours(source: ip.Source) -> Iterator[Any]:
    augment = ip.chain(ip.random_crop(32, pad=4), ip.random_flip(), ip.normalize())
    return iter(ip.Loader(source, BATCH_SIZE, transform=augment))


def _augment_tf(source: ip.Source) -> Iterator[Any]:
    import tensorflow as tf

    def augment(example: dict[str, Any]) -> dict[str, Any]:
        image = tf.image.random_crop(tf.pad(example["image"], [[4, 4], [4, 4], [0, 0]]), (32, 32, 3))
        return {**example, "image": tf.cast(tf.image.random_flip_left_right(image), np.float32) / 127.5 - 1}

    return _tf_data(source, after_cache=augment)


WORKLOADS = {
    "augment": Workload("cifar10", {"input_pipeline": _augment_ours, "tf.data": _augment_tf}),
}
