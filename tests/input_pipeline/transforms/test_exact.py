"""The steps that give TensorFlow's own pixels and boxes: in JAX, in the kernels and in TensorFlow."""

import jax
import numpy as np
import pytest
import tensorflow as tf
from scipy.stats import ks_2samp

import input_pipeline as ip
from input_pipeline.transforms.geometry import exact_center_crop, exact_distorted_crop, exact_resize
from input_pipeline.transforms.rng import KEY_WORDS, Rng
from tests.helpers import ONE_DEVICE, random_images

pytestmark = pytest.mark.optimized

DRAWS = 20_000
KEYS = np.random.RandomState(0).randint(0, 2**32, (DRAWS, KEY_WORDS), np.uint32)


def from_kernel_and_jax(transform, images):
    source = ip.from_arrays({"image": images})
    loader = ip.Loader(source, len(images), transform=transform, sharding=ONE_DEVICE, shuffle=False)
    assert loader.runner().host.is_whole_chain
    return loader[0]["image"], jax.jit(transform)(*loader.raw(0))["image"]


@pytest.mark.parametrize("method", ["bilinear", "bicubic"])
@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((12, 10, 3), (5, 23)),
        ((90, 131, 3), (7, 16)),
        ((37, 50, 3), (224, 224)),
        ((1, 2, 3), (4, 5)),
        ((3, 1, 1), (1, 3)),
        ((19, 14, 5), (11, 21)),
    ],
    ids=str,
)
def test_an_exact_resize_is_tensorflows(shape, size, method):
    images = random_images(3, shape)
    for ours in from_kernel_and_jax(exact_resize(size, method=method), images):
        np.testing.assert_allclose(
            ours, tf.image.resize(images, size, method), atol=2e-3, rtol=0, strict=True
        )


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("step", [exact_resize, exact_center_crop, exact_distorted_crop])
def test_the_kernel_agrees_with_jax_among_flips_and_padding(step, channels):
    before = ip.chain(ip.random_flip(), ip.random_crop((30, 41)))
    after = ip.chain(ip.random_crop(15, pad=3), ip.random_flip(), ip.random_vertical_flip(), ip.normalize())
    transform = ip.chain(before, step(17, method="bicubic"), after)
    kernel, defined = from_kernel_and_jax(transform, random_images(32, (33, 45, channels)))
    np.testing.assert_allclose(kernel, defined, atol=1e-5, rtol=0, strict=True)


def test_an_exact_resize_refuses_other_methods():
    with pytest.raises(ValueError, match="area"):
        exact_resize(8, method="area")


@pytest.mark.parametrize(
    ("shape", "box"), [((375, 500), (24, 86, 328, 328)), ((256, 257), (16, 17, 224, 224))], ids=str
)
def test_the_central_box_rounds_its_offset_up(shape, box):
    assert exact_center_crop(224).box(*shape, Rng(KEYS, "crop")) == box


def tensorflows_boxes(height, width):
    def draw(number):
        corner, size, _ = tf.image.stateless_sample_distorted_bounding_box(
            (height, width, 3),
            tf.zeros((1, 0, 4)),
            seed=(number, 0),
            min_object_covered=0.1,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.08, 1),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        return tf.concat([corner[:2], size[:2]], 0)

    draws = tf.data.Dataset.range(DRAWS).map(tf.autograph.experimental.do_not_convert(draw))
    return next(draws.batch(DRAWS).as_numpy_iterator()).copy()


@pytest.mark.parametrize("shape", [(375, 500), (500, 333), (64, 64), (60, 740), (700, 50), (9, 7)], ids=str)
def test_distorted_boxes_have_tensorflows_distribution(shape):
    """Of the two thin shapes, one often has no usable attempt, and the other never has one."""
    rng = Rng(KEYS, "crop")
    ours, theirs = np.transpose(exact_distorted_crop(224).box(*shape, rng)), tensorflows_boxes(*shape)
    theirs[(theirs[:, 2:] == shape).all(axis=1)] = exact_center_crop(224).box(*shape, rng)

    def measures(boxes):
        top, left, height, width = boxes.T
        return top, left, height, width, top + height, left + width, height * width, width / height

    for one, other in zip(measures(ours), measures(theirs), strict=True):
        # Two samples of one distribution are this far apart less than once in a thousand times.
        assert ks_2samp(one, other, method="asymp").statistic < 0.02


def test_a_seed_keeps_its_distorted_boxes_on_the_host_and_under_jit():
    sizes = np.random.RandomState(0).randint(1, 3000, (2, DRAWS))

    def boxes(keys):
        return exact_distorted_crop(224).box(*sizes, Rng(keys, "crop"))

    np.testing.assert_array_equal(boxes(KEYS), jax.jit(boxes)(KEYS))
    assert np.transpose(boxes(KEYS))[:2].tolist() == [[1158, 71, 923, 868], [776, 307, 1705, 1547]]
