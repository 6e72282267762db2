import jax
import numpy as np
import pytest
import tensorflow as tf

import input_pipeline as ip
from input_pipeline.transforms.geometry import exact_resize
from tests.helpers import ONE_DEVICE, random_images, small_source, transformed

pytestmark = pytest.mark.optimized

DRAWS = 10_000
# Each pixel holds its own row and column, counted from 1, so a crop shows where it was cut.
GRID = np.stack(np.meshgrid(np.arange(1, 13), np.arange(1, 13), indexing="ij"), -1).astype(np.uint8)
GRIDS = np.broadcast_to(GRID, (DRAWS, *GRID.shape))


def test_half_are_flipped():
    images = transformed(ip.random_flip(), GRIDS)["image"]
    flipped = (images == GRID[:, ::-1]).all(axis=(1, 2, 3))
    assert (images[~flipped] == GRID).all() and flipped.mean() == pytest.approx(0.5, abs=0.02)


def test_every_crop_offset_occurs_and_padding_is_zeros():
    images = transformed(ip.random_crop(12, pad=4), GRIDS)["image"]
    offsets = images[:, 6, 6].astype(int) - 3
    counts = np.bincount(offsets[:, 0] * 9 + offsets[:, 1])
    assert len(counts) == 81 and counts.min() > 80
    padded = np.pad(GRID, [(4, 4), (4, 4), (0, 0)])
    for image, (top, left) in zip(images[:200], offsets, strict=False):
        np.testing.assert_array_equal(image, padded[top : top + 12, left : left + 12])


def test_two_transforms_draw_independently():
    images = transformed(ip.chain(ip.random_crop(11), ip.random_flip()), GRIDS)["image"]
    flipped, top, left = images[:, 0, 0, 1] > 6, images[:, 0, 0, 0] - 1, images[:, 0, :, 1].min(axis=1) - 1
    np.testing.assert_allclose(np.bincount(4 * flipped + 2 * top + left) / DRAWS, 1 / 8, atol=0.015)


def test_the_same_transform_twice_draws_independently():
    flip = ip.random_flip()
    images = transformed(ip.chain(flip, ip.chain(flip)), GRIDS)["image"]
    assert (images[:, 0, 0, 1] == 1).mean() == pytest.approx(0.5, abs=0.02)


def test_inserting_a_transform_leaves_the_others_draws_alone():
    plain = transformed(ip.random_crop(8), GRIDS[:64])
    without_noisy = ip.map_batch(lambda batch, key: {"image": batch["image"]})
    longer = transformed(ip.chain(ip.add_noise(1), without_noisy, ip.random_crop(8)), GRIDS[:64])
    np.testing.assert_array_equal(plain["image"], longer["image"])


def test_a_seed_keeps_its_crops_and_flips():
    augment = ip.chain(ip.random_crop(4), ip.random_flip())
    batch = ip.Loader(ip.from_arrays({"image": GRIDS}), 4, transform=augment, sharding=ONE_DEVICE)[0]
    assert batch["image"][:, 0, 0].tolist() == [[6, 6], [3, 8], [2, 3], [4, 8]]


@pytest.mark.parametrize("size", [5, 20, (7, 16)])
def test_resize_matches_tensorflow(size):
    images = random_images(4, (12, 10, 3))
    expected = tf.image.resize(images, size if isinstance(size, tuple) else (size, size))
    step = ip.resize(size, antialias=False)
    np.testing.assert_allclose(transformed(step, images.astype(np.float32))["image"], expected, atol=1e-3)
    np.testing.assert_allclose(transformed(step, images)["image"], expected, atol=1)
    np.testing.assert_allclose(transformed(exact_resize(size), images)["image"], expected, atol=1e-3)


def test_center_crop():
    np.testing.assert_array_equal(transformed(ip.center_crop((4, 7)), GRIDS[:1])["image"][0], GRID[4:8, 2:9])


def test_random_resized_crop_is_a_crop_then_a_resize():
    images = transformed(ip.random_resized_crop(24, scale=(0.25, 1)), GRIDS[:500].astype(np.float32))["image"]
    first, last = images[:, 0, 0].round().astype(int) - 1, images[:, -1, -1].round().astype(int)
    for image, (top, left), (bottom, right) in zip(images[:20], first, last, strict=False):
        np.testing.assert_allclose(image, tf.image.resize(GRID[top:bottom, left:right], (24, 24)), atol=1e-3)
    shares = (last - first).prod(axis=1) / 144
    assert 0.2 < shares.min() < 0.3 and shares.max() > 0.9


def test_cutout_zeroes_one_box():
    holes = (transformed(ip.cutout(4), GRIDS)["image"] == 0).all(axis=-1)
    assert set(holes.sum(axis=(1, 2))) == {4, 6, 8, 9, 12, 16} and holes.any(axis=0).all()


def test_normalize():
    images = np.array([0, 255, 51], np.uint8).reshape(1, 1, 1, 3)
    np.testing.assert_allclose(transformed(ip.normalize(), images)["image"].ravel(), [-1, 1, -0.6], atol=1e-6)
    custom = ip.normalize(mean=(0, 0.5, 0.1), std=(1, 0.25, 0.1))
    np.testing.assert_allclose(transformed(custom, images)["image"].ravel(), [0, 2, 1], atol=1e-6)


@pytest.mark.parametrize("sharding", [None, ONE_DEVICE])
@pytest.mark.parametrize("dtype", ["bfloat16", jax.numpy.bfloat16, np.float16, np.dtype("float16")])
def test_normalize_gives_half_precision_on_request(dtype, sharding):
    def batch(dtype):
        steps = (
            ip.random_flip(),
            ip.normalize(dtype=dtype),
            ip.random_erasing(noise=True),
            ip.one_hot(4),
            ip.mixup(1.0),
        )
        return ip.Loader(small_source(), 8, transform=ip.chain(*steps), sharding=sharding)[0]["image"]

    assert batch(dtype).dtype == jax.numpy.dtype(dtype)
    np.testing.assert_allclose(np.float32(batch(dtype)), batch("float32"), atol=0.03)
    with pytest.raises(ValueError, match="Choose from: float32, bfloat16, float16"):
        ip.normalize(dtype=np.int32)


@pytest.mark.slow
@pytest.mark.parametrize("step", [ip.grayscale(), ip.maybe(ip.grayscale(), p=1)], ids=["jit", "host"])
def test_grayscale_equals_tensorflows_on_every_colour(step):
    colours = np.arange(2**24, dtype="<u4").view(np.uint8).reshape(16, 1024, 1024, 4)[..., :3]
    assert (transformed(step, colours)["image"] == tf.image.rgb_to_grayscale(colours).numpy()).all()


@pytest.mark.parametrize("per_example", [False, True])
def test_mixup_blends_images_and_labels_alike(per_example):
    images = random_images(8)
    mixing = ip.chain(ip.one_hot(8), ip.mixup(2.0, per_example=per_example))
    batch = transformed(mixing, images, label=np.arange(8))
    np.testing.assert_allclose(batch["image"], np.einsum("ij,jhwc->ihwc", batch["label"], images), atol=1e-3)
    assert len(set(np.diag(batch["label"]))) == (8 if per_example else 1)


def test_a_users_functions_get_a_key_for_each_example_or_step():
    def per_example(example, key):
        return {**example, "own": jax.random.uniform(key)}

    def per_batch(batch, key):
        return {**batch, "shared": jax.random.uniform(key) + 0 * batch["own"]}

    transform = ip.chain(ip.map_examples(per_example), ip.map_batch(per_batch))
    loader = ip.Loader(ip.from_arrays({"x": np.arange(8)}), 8, transform=transform)
    for name, distinct in (("own", 16), ("shared", 2)):
        assert len({*loader[0][name].tolist(), *loader[1][name].tolist()}) == distinct


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ip.random_crop(9), "cannot cut 9 x 9 out of 8 x 8"),
        (lambda: ip.mixup(0.1), "one_hot"),
        (lambda: ip.normalize(mean=127.5), "0 to 1"),
        (lambda: ip.normalize(mean=(0.5, 0.5)), "3 channels"),
        (lambda: ip.colorize(), "grayscale"),
        (lambda: ip.map_examples(lambda example, key: example["image"]), "must return a dict"),
    ],
)
def test_mistakes_name_the_fix(make, message):
    with pytest.raises(ValueError, match=message):
        transformed(make(), random_images(2), label=[0, 1])


def test_crops_and_flips_fused_into_a_resize_equal_the_steps_apart():
    steps = [ip.resize(20), ip.random_crop(16, pad=3), ip.random_flip(), ip.center_crop((9, 12))]
    apart = [part for step in steps for part in (step, ip.map_batch(lambda batch, key: batch))]
    fused, plain = (
        transformed(ip.chain(*chain), random_images(16).astype(np.float32))["image"]
        for chain in (steps, apart)
    )
    np.testing.assert_allclose(fused, plain, atol=1e-3)


def test_cutmix_labels_follow_the_pasted_area():
    images = np.arange(64, dtype=np.uint8).repeat(100).reshape(64, 10, 10, 1)
    batch = transformed(
        ip.chain(ip.one_hot(64), ip.cutmix(1.0, per_example=True)), images, label=np.arange(64)
    )
    kept = (batch["image"] == images).mean(axis=(1, 2, 3))
    assert ((batch["image"] == images) | (batch["image"] == images[::-1])).all() and 0.5 < kept.mean() < 0.85
    np.testing.assert_allclose(batch["label"], np.diag(kept) + np.diag(1 - kept)[:, ::-1], atol=1e-6)


def test_color_jitter():
    images = np.broadcast_to(np.array([[[140, 100, 90], [60, 80, 100]]], np.float32), (2000, 1, 2, 3))

    def jittered(**amount):
        source = ip.from_arrays({"image": images}, pixel_range=(0, 255))
        return np.asarray(
            ip.Loader(source, len(images), transform=ip.color_jitter(**amount))[0]["image"][:, 0]
        )

    luma = np.array([0.2989, 0.587, 0.114])
    gray, factors = images[:, 0] @ luma, jittered(brightness=0.4) / images[:, 0]
    np.testing.assert_allclose(
        [factors.min(), factors.max(), np.ptp(factors, axis=(1, 2)).max()], [0.6, 1.4, 0], atol=0.01
    )
    contrast, saturation, hue = jittered(contrast=0.5), jittered(saturation=0.5), jittered(hue=0.5)
    np.testing.assert_allclose((contrast @ luma).mean(axis=1), gray.mean(axis=1), atol=0.02)
    np.testing.assert_allclose(saturation @ luma, gray, atol=0.02)
    np.testing.assert_allclose(
        [hue.mean(axis=2), hue.std(axis=2)], [images[:, 0].mean(2), images[:, 0].std(2)], atol=0.01
    )
    assert min(each.std(axis=0).max() for each in (contrast, saturation, hue)) > 5


@pytest.mark.parametrize("on_device", [False, True])
def test_an_alternating_flip_shows_the_other_side_in_the_next_epoch(on_device):
    source = ip.from_arrays({"image": np.tile(np.uint8([0, 1]), (400, 2, 1))})

    def flipped(seed, epoch):
        loader = ip.Loader(source, 400, seed=seed, transform=ip.alternating_flip(), sharding=ONE_DEVICE)
        batch = jax.jit(loader.transform.__call__)(*loader.raw(epoch)) if on_device else loader[epoch]
        return np.asarray(batch["image"])[np.argsort(np.asarray(batch["id"])), 0, 0, 0]

    first = flipped(0, 0)
    assert (flipped(0, 1) != first).all() and (flipped(0, 2) == first).all()
    assert 0.4 < first.mean() < 0.6 and 0.4 < (flipped(1, 0) == first).mean() < 0.6
