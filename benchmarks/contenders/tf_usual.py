"""tf.data as it is usually written: cached, shuffled, mapped by element, autotuned and prefetched."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import input_pipeline as ip
from benchmarks.contenders import numpy_work, tf_augment
from benchmarks.workloads import Job
from input_pipeline.io.packages import import_tensorflow

tf = import_tensorflow()

Example = dict[str, Any]
_CONVERTED_UNDER_JIT = ("rand_augment", "views", "label_map")  # These stay uint8 in tf.data.


def batches(job: Job) -> Iterator[Any]:
    before_cache, after_cache = {
        "rand_augment": (None, lambda example: tf_augment.rand_augment(crop_photo(example))),
        "antialiased": (None, lambda example: scaled(crop_photo(example, antialias=True))),
        "views": (None, tf_augment.views),
        "label_map": (None, tf_augment.with_label_map),
        "augment": (None, _augment),
        "mnist": (scaled, None),
        "lra": (_tokens, None),
        "bit": (None, _bit),
    }.get(job.name, (None, lambda example: scaled(crop_photo(example))))
    dataset = _mapped(_examples(job), before_cache).cache().shuffle(10_000, seed=0).repeat()
    dataset = _mapped(dataset, after_cache).batch(job.batch_size, drop_remainder=True)
    if job.name in _CONVERTED_UNDER_JIT:
        pairs = dataset.map(lambda batch: (batch["image"], batch["label"])).prefetch(tf.data.AUTOTUNE)
        return map(numpy_work.finisher(job), pairs.as_numpy_iterator())
    return delivered(_mapped(dataset, mixup if job.name == "bit" else None))


def delivered(dataset: Any) -> Iterator[Any]:
    return map(jax.device_put, dataset.prefetch(tf.data.AUTOTUNE).as_numpy_iterator())


def _mapped(dataset: Any, function: Any) -> Any:
    return dataset.map(function, num_parallel_calls=tf.data.AUTOTUNE) if function else dataset


def _examples(job: Job) -> Any:
    """Returns the examples before any transform. Photos are the original files, never a smaller store."""
    if job.name == "label_map":
        photos, masks = (list(map(bytes, each)) for each in numpy_work.arrays(job))
        return tf.data.Dataset.from_tensor_slices({"image": photos, "label": masks})
    if job.is_photos:
        source = ip.load(str(job.photos))
        files = tf.data.Dataset.from_tensor_slices((source.paths(slice(None)), source.column("label")))
        return files.map(lambda path, label: {"image": tf.io.read_file(path), "label": label})
    if not job.tfds_dir:
        return tf.data.Dataset.from_tensor_slices(job.source()[:])
    import tensorflow_datasets as tfds

    pairs = tfds.load(
        job.workload.dataset, split="train", data_dir=job.tfds_dir, download=False, as_supervised=True
    )
    return pairs.map(lambda image, label: {"image": image, "label": tf.cast(label, np.int32)})


def scaled(example: Example) -> Example:
    return {**example, "image": tf.cast(example["image"], np.float32) / 127.5 - 1}


def _augment(example: Example) -> Example:
    image = tf.image.random_crop(tf.pad(example["image"], [[4, 4], [4, 4], [0, 0]]), (32, 32, 3))
    return scaled({**example, "image": tf.image.random_flip_left_right(image)})


def _tokens(example: Example) -> Example:
    return {
        "inputs": tf.cast(tf.image.rgb_to_grayscale(example["image"]), np.int32),
        "targets": example["label"],
    }


def _bit(example: Example) -> Example:
    image = tf.image.random_crop(tf.image.resize(example["image"], (160, 160)), (128, 128, 3))
    return scaled(
        {"image": tf.image.random_flip_left_right(image), "label": tf.one_hot(example["label"], 10)}
    )


def mixup(batch: Example) -> Example:
    gammas = tf.random.gamma([2], 0.1)
    kept = gammas[0] / tf.reduce_sum(gammas)
    return {name: kept * rows + (1 - kept) * tf.reverse(rows, [0]) for name, rows in batch.items()}


def crop_photo(example: Example, *, antialias: bool = False) -> Example:
    """Decodes only the crop."""
    corner, size = tf_augment.random_box(tf.io.extract_jpeg_shape(example["image"]))
    image = tf.io.decode_and_crop_jpeg(example["image"], tf.concat([corner[:2], size[:2]], 0), channels=3)
    image = tf.image.resize(image, (224, 224), antialias=antialias)
    return {**example, "image": tf.image.random_flip_left_right(image)}
