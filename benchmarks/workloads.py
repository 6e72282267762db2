"""The work that is timed: each pipeline through our public interface, and in tf.data as usually written."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import input_pipeline as ip
from input_pipeline.transforms.rng import Rng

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


def _recipe(recipe: Callable[..., ip.recipes.Recipe], **options: Any) -> Stream:
    return lambda source: iter(recipe({"train": source}, batch_size=BATCH_SIZE, **options).train)


def _lra_tf(source: ip.Source) -> Iterator[Any]:
    import tensorflow as tf

    def tokens(example: dict[str, Any]) -> dict[str, Any]:
        return {
            "inputs": tf.cast(tf.image.rgb_to_grayscale(example["image"]), np.int32),
            "targets": example["label"],
        }

    return _tf_data(source, before_cache=tokens)


def _color_tf(source: ip.Source) -> Iterator[Any]:
    import tensorflow as tf

    palette = tf.constant([[c & 1, c >> 1 & 1, c >> 2] for c in range(1, 8)], np.float32) / 255

    def colorize(example: dict[str, Any]) -> dict[str, Any]:
        color = tf.random.uniform((), 0, 7, np.int32)
        return {**example, "image": tf.cast(example["image"], np.float32) * palette[color], "color": color}

    return _tf_data(source, after_cache=colorize)


def _scaled_tf(example: dict[str, Any]) -> dict[str, Any]:
    import tensorflow as tf

    return {**example, "image": tf.cast(example["image"], np.float32) / 127.5 - 1}


def _denoise_tf(source: ip.Source) -> Iterator[Any]:
    import tensorflow as tf

    def add_noise(example: dict[str, Any]) -> dict[str, Any]:
        return {**example, "noisy": example["image"] + tf.random.normal(example["image"].shape)}

    return _tf_data(source, before_cache=_scaled_tf, after_cache=add_noise)


def _diffusion_tf(source: ip.Source) -> Iterator[Any]:
    import tensorflow as tf

    alpha_bars = ip.recipes.noise_schedule("cosine")
    signal, spread = (tf.constant(np.sqrt(share), np.float32) for share in (alpha_bars, 1 - alpha_bars))

    def diffuse(example: dict[str, Any]) -> dict[str, Any]:
        t, noise = (
            tf.random.uniform((), 0, len(alpha_bars), np.int32),
            tf.random.normal(example["image"].shape),
        )
        return {**example, "t": t, "noise": noise, "noisy": signal[t] * example["image"] + spread[t] * noise}

    return _tf_data(source, before_cache=_scaled_tf, after_cache=diffuse)


def _noise_alone(source: ip.Source) -> Iterator[Any]:
    """The limit: drawing a batch's noise, with nothing read."""
    draw = jax.jit(lambda draws: Rng(draws.keys, "limit").normal("noise", source.info.fields["image"].shape))
    return map(draw, itertools.repeat(ip.Loader(source, BATCH_SIZE).raw(0)[1]))


def _workload(dataset: str, ours: Stream, tf_data: Stream, **limits: Stream) -> Workload:
    return Workload(dataset, {"input_pipeline": ours, "tf.data": tf_data, **limits})


WORKLOADS = {
    "augment": _workload("cifar10", _augment_ours, _augment_tf),
    "lra": _workload("cifar10", _recipe(ip.recipes.lra), _lra_tf),
    "color_mnist": _workload("mnist", _recipe(ip.recipes.color_mnist), _color_tf),
    "denoise": _workload("mnist", _recipe(ip.recipes.denoising), _denoise_tf, noise_alone=_noise_alone),
    "diffusion": _workload(
        "mnist", _recipe(ip.recipes.denoising, schedule="cosine"), _diffusion_tf, noise_alone=_noise_alone
    ),
}
