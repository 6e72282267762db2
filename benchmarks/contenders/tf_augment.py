"""RandAugment, SimCLR's views and label maps in TensorFlow's own operations. Each gives uint8."""

import math
from typing import Any

import numpy as np

from input_pipeline.io.packages import import_tensorflow

tf = import_tensorflow()

Example = dict[str, Any]

_SIDE = 224
_SMOOTH = np.tile(np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32)[..., None, None] / 13, (1, 1, 3, 1))


def random_box(shape: Any) -> tuple[Any, Any]:
    return tf.image.sample_distorted_bounding_box(
        shape,
        tf.zeros((0, 0, 4)),
        min_object_covered=0,
        aspect_ratio_range=(3 / 4, 4 / 3),
        area_range=(0.08, 1),
        max_attempts=10,
        use_image_if_no_bounding_boxes=True,
    )[:2]


def _maybe(odds: float, change: Any, image: Any) -> Any:
    return tf.cond(tf.random.uniform(()) < odds, lambda: change(image), lambda: image)


def _as_bytes(image: Any) -> Any:
    return tf.cast(tf.clip_by_value(image, 0, 255), np.uint8)


def rand_augment(example: Example) -> Example:
    """timm's space, on a float crop. TensorFlow has no bicubic warp, so all are bilinear."""
    image = example["image"]
    for _ in range(2):
        image = tf.ensure_shape(_maybe(0.5, _one_operation, image), (_SIDE, _SIDE, 3))
    return {**example, "image": _as_bytes(image)}


def _one_operation(image: Any) -> Any:
    m = tf.clip_by_value(tf.random.normal((), 0.9, 0.05), 0, 1)
    signed = m * tf.sign(tf.random.uniform((), -1, 1))

    def moved(*matrix: Any) -> Any:
        options = {"output_shape": (_SIDE, _SIDE), "fill_value": 128.0, "interpolation": "BILINEAR"}
        transforms = tf.stack([*matrix, 0.0, 0.0])[None]
        return tf.raw_ops.ImageProjectiveTransformV3(images=image[None], transforms=transforms, **options)[0]

    def rotated() -> Any:
        cos, sin, middle = tf.cos(signed * math.pi / 6), tf.sin(signed * math.pi / 6), _SIDE / 2
        return moved(cos, -sin, middle * (1 - cos + sin), sin, cos, middle * (1 - sin - cos))

    def away_from(base: Any) -> Any:
        return tf.clip_by_value(base + (1 + 0.9 * signed) * (image - base), 0, 255)

    def stretched() -> Any:
        low, high = tf.reduce_min(image, (0, 1)), tf.reduce_max(image, (0, 1))
        return (image - low) * (255 / tf.maximum(high - low, 1))

    def equalized() -> Any:
        places = tf.cast(image, np.int32) + np.array([0, 256, 512], np.int32)
        counts = tf.cast(tf.reshape(tf.math.bincount(places, minlength=768), (3, 256)), np.float32)
        return tf.gather(tf.reshape(tf.cumsum(counts, 1) * (255 / _SIDE**2), (-1,)), places)

    operations = [
        rotated,
        lambda: moved(1.0, 0.3 * signed, 0.0, 0.0, 1.0, 0.0),
        lambda: moved(1.0, 0.0, 0.0, 0.3 * signed, 1.0, 0.0),
        lambda: moved(1.0, 0.0, 0.45 * _SIDE * signed, 0.0, 1.0, 0.0),
        lambda: moved(1.0, 0.0, 0.0, 0.0, 1.0, 0.45 * _SIDE * signed),
        stretched,
        equalized,
        lambda: 255 - image,
        lambda: image - image % 2 ** (4 + tf.floor(4 * m)),
        lambda: tf.where(image < 256 * (1 - m), image, 255 - image),
        lambda: tf.where(image < 128, image + 110 * m, image),
        lambda: away_from(tf.image.rgb_to_grayscale(image)),
        lambda: away_from(tf.reduce_mean(image)),
        lambda: away_from(0.0),
        lambda: away_from(tf.nn.depthwise_conv2d(image[None], _SMOOTH, (1, 1, 1, 1), "SAME")[0]),
    ]
    return tf.switch_case(tf.random.uniform((), 0, len(operations), np.int32), operations)


def views(example: Example) -> Example:
    """The photo is decoded once."""
    photo = tf.io.decode_jpeg(example["image"], channels=3)
    return {**example, "image": tf.stack([_view(photo), _view(photo)])}


def _view(photo: Any) -> Any:
    image = tf.image.resize(tf.slice(photo, *random_box(tf.shape(photo))), (_SIDE, _SIDE))
    image = _maybe(0.8, _jittered, tf.image.random_flip_left_right(tf.ensure_shape(image, (_SIDE, _SIDE, 3))))
    image = _maybe(0.2, lambda x: tf.image.grayscale_to_rgb(tf.image.rgb_to_grayscale(x)), image)
    return _as_bytes(_maybe(0.5, _blurred, image))


def _jittered(image: Any) -> Any:
    image = tf.clip_by_value(image * tf.random.uniform((), 0.2, 1.8), 0, 255)
    image = tf.clip_by_value(tf.image.random_contrast(image, 0.2, 1.8), 0, 255)
    return tf.image.random_hue(tf.image.random_saturation(image, 0.2, 1.8), 0.2)


def _blurred(image: Any) -> Any:
    weights = tf.nn.softmax(-0.5 * (tf.range(-5.0, 6.0) / tf.random.uniform((), 0.1, 2.0)) ** 2)
    for shape in ((-1, 1, 1, 1), (1, -1, 1, 1)):
        kernel = tf.tile(tf.reshape(weights, shape), (1, 1, 3, 1))
        image = tf.nn.depthwise_conv2d(image[None], kernel, (1, 1, 1, 1), "SAME")[0]
    return image


def with_label_map(example: Example) -> Example:
    image, labels = tf.io.decode_jpeg(example["image"], channels=3), tf.io.decode_png(example["label"], 1)
    size = tf.cast(tf.cast(tf.shape(image)[:2], np.float32) * tf.random.uniform((), 0.5, 2.0), np.int32)
    image, labels = tf.cast(tf.image.resize(image, size), np.uint8), tf.image.resize(labels, size, "nearest")
    both = tf.concat([image, 255 - labels], axis=-1)  # so that padding with zeros means unlabelled
    both = tf.image.pad_to_bounding_box(both, 0, 0, tf.maximum(size[0], _SIDE), tf.maximum(size[1], _SIDE))
    both = tf.image.random_flip_left_right(tf.image.random_crop(both, (_SIDE, _SIDE, 4)))
    return {"image": both[..., :3], "label": 255 - both[..., 3]}
