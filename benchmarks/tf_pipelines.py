"""Each workload in tf.data, as it is usually written."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tensorflow as tf

import input_pipeline as ip


def _batches(
    arrays: Any,
    batch_size: int,
    *,
    before_cache: Any = None,
    after_cache: Any = None,
    after_batch: Any = None,
) -> Iterator[Any]:
    """Cached, shuffled, mapped by element, autotuned and prefetched."""
    dataset = tf.data.Dataset.from_tensor_slices(arrays)
    if before_cache:
        dataset = dataset.map(before_cache, num_parallel_calls=tf.data.AUTOTUNE)
    dataset = dataset.cache().shuffle(10_000, seed=0).repeat()
    if after_cache:
        dataset = dataset.map(after_cache, num_parallel_calls=tf.data.AUTOTUNE)
    dataset = dataset.batch(batch_size, drop_remainder=True)
    if after_batch:
        dataset = dataset.map(after_batch, num_parallel_calls=tf.data.AUTOTUNE)
    return map(jax.device_put, dataset.prefetch(tf.data.AUTOTUNE).as_numpy_iterator())


def augment(source: ip.Source, batch_size: int) -> Iterator[Any]:
    def augment(example: dict[str, Any]) -> dict[str, Any]:
        image = tf.image.random_crop(tf.pad(example["image"], [[4, 4], [4, 4], [0, 0]]), (32, 32, 3))
        return {**example, "image": tf.cast(tf.image.random_flip_left_right(image), np.float32) / 127.5 - 1}

    return _batches(source[:], batch_size, after_cache=augment)


def lra(source: ip.Source, batch_size: int) -> Iterator[Any]:
    def tokens(example: dict[str, Any]) -> dict[str, Any]:
        return {
            "inputs": tf.cast(tf.image.rgb_to_grayscale(example["image"]), np.int32),
            "targets": example["label"],
        }

    return _batches(source[:], batch_size, before_cache=tokens)


def color(source: ip.Source, batch_size: int) -> Iterator[Any]:
    palette = tf.constant([[c & 1, c >> 1 & 1, c >> 2] for c in range(1, 8)], np.float32) / 255

    def colorize(example: dict[str, Any]) -> dict[str, Any]:
        color = tf.random.uniform((), 0, 7, np.int32)
        return {**example, "image": tf.cast(example["image"], np.float32) * palette[color], "color": color}

    return _batches(source[:], batch_size, after_cache=colorize)


def _scaled(example: dict[str, Any]) -> dict[str, Any]:
    return {**example, "image": tf.cast(example["image"], np.float32) / 127.5 - 1}


def denoise(source: ip.Source, batch_size: int) -> Iterator[Any]:
    def add_noise(example: dict[str, Any]) -> dict[str, Any]:
        return {**example, "noisy": example["image"] + tf.random.normal(example["image"].shape)}

    return _batches(source[:], batch_size, before_cache=_scaled, after_cache=add_noise)


def diffusion(source: ip.Source, batch_size: int) -> Iterator[Any]:
    alpha_bars = ip.recipes.noise_schedule("cosine")
    signal, spread = (tf.constant(np.sqrt(share), np.float32) for share in (alpha_bars, 1 - alpha_bars))

    def diffuse(example: dict[str, Any]) -> dict[str, Any]:
        t, noise = (
            tf.random.uniform((), 0, len(alpha_bars), np.int32),
            tf.random.normal(example["image"].shape),
        )
        return {**example, "t": t, "noise": noise, "noisy": signal[t] * example["image"] + spread[t] * noise}

    return _batches(source[:], batch_size, before_cache=_scaled, after_cache=diffuse)


def bit(source: ip.Source, batch_size: int) -> Iterator[Any]:
    def crop(example: dict[str, Any]) -> dict[str, Any]:
        image = tf.image.random_crop(tf.image.resize(example["image"], (160, 160)), (128, 128, 3))
        image = (tf.image.random_flip_left_right(image) - 127.5) / 127.5
        return {"image": image, "label": tf.one_hot(example["label"], source.info.num_classes)}

    def mixup(batch: dict[str, Any]) -> dict[str, Any]:
        gammas = tf.random.gamma([2], 0.1)
        kept = gammas[0] / tf.reduce_sum(gammas)
        return {name: kept * values + (1 - kept) * tf.reverse(values, [0]) for name, values in batch.items()}

    return _batches(source[:], batch_size, after_cache=crop, after_batch=mixup)


def photos(source: ip.Source, batch_size: int) -> Iterator[Any]:
    """Always from the original files, cached in memory, decoding only the crop."""

    def crop(example: dict[str, Any]) -> dict[str, Any]:
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(example["image"]),
            tf.zeros((0, 0, 4)),
            min_object_covered=0,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.08, 1),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        image = tf.io.decode_and_crop_jpeg(example["image"], tf.concat([corner[:2], size[:2]], 0), channels=3)
        return _scaled(
            {**example, "image": tf.image.random_flip_left_right(tf.image.resize(image, (224, 224)))}
        )

    files = [Path(path).read_bytes() for path in source.paths(slice(None))]
    return _batches({"image": files, "label": source.column("label")}, batch_size, after_cache=crop)
