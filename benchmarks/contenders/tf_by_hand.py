"""tf.data tuned by hand: whole batches gathered from one tensor and transformed at once."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.contenders import numpy_work
from benchmarks.contenders.tf_usual import Example, crop_photo, delivered, mixup, scaled, tf
from benchmarks.workloads import Job


def batches(job: Job) -> Iterator[Any]:
    rows, classes = numpy_work.arrays(job)
    images, labels = tf.constant(list(map(bytes, rows)) if job.is_photos else rows), tf.constant(classes)
    size, count = job.batch_size, len(labels)
    if job.is_photos:  # nothing to do at once, but it may read the smaller store
        examples = (
            tf.data.Dataset.from_tensor_slices({"image": images, "label": labels}).shuffle(count).repeat()
        )
        crops = examples.map(lambda each: scaled(crop_photo(each)), tf.data.AUTOTUNE, deterministic=False)
        return delivered(crops.batch(size, drop_remainder=True))

    def epoch(_: Any) -> Any:
        order = tf.random.shuffle(tf.range(count))[: count - count % size]
        return tf.data.Dataset.from_tensor_slices(tf.reshape(order, (-1, size)))

    work = {"augment": _augment, "mnist": scaled, "lra": _tokens, "bit": _bit}[job.name]
    ids = tf.data.Dataset.counter().flat_map(epoch)
    return delivered(
        ids.map(
            lambda ids: work({"image": tf.gather(images, ids), "label": tf.gather(labels, ids)}),
            tf.data.AUTOTUNE,
        )
    )


def _augment(batch: Example) -> Example:
    """The images come padded."""
    size = batch["image"].shape[0]
    rows, columns = (tf.random.uniform((size, 1), 0, 9, np.int32) + tf.range(32) for _ in range(2))
    columns = tf.where(tf.random.uniform((size, 1)) < 0.5, columns[:, ::-1], columns)
    cut = tf.gather(tf.gather(batch["image"], rows, axis=1, batch_dims=1), columns, axis=2, batch_dims=1)
    return scaled({**batch, "image": cut})


def _tokens(batch: Example) -> Example:
    return {"inputs": tf.cast(batch["image"], np.int32), "targets": batch["label"]}


def _bit(batch: Example) -> Example:
    """Scales while small, then resizes, crops and flips in one operation."""
    size = batch["image"].shape[0]
    top, left = tf.unstack(tf.random.uniform((2, size), 0, 0.2))
    flipped = tf.random.uniform((size,)) < 0.5
    first, last = tf.where(flipped, left + 0.8, left), tf.where(flipped, left, left + 0.8)
    boxes = tf.stack([top, first, top + 0.8, last], axis=1)
    images = tf.image.crop_and_resize(scaled(batch)["image"], boxes, tf.range(size), (128, 128))
    return mixup({"image": images, "label": tf.one_hot(batch["label"], 10)})
