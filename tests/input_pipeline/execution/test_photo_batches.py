"""Photos through the loader: the same draws, and nearly the same pixels, as arrays get."""

import jax
import numpy as np
import pytest
from PIL import Image

import input_pipeline as ip
from tests.helpers import ONE_DEVICE, assert_same, write_files
from tests.photos import encoded, scene, write_classes, write_photos


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transform", "most"),
    [
        (ip.chain(), 0),
        (ip.chain(ip.random_crop(20), ip.random_flip()), 0),
        (ip.chain(ip.random_flip(), ip.random_crop((90, 100), pad=8), ip.center_crop(70)), 0),
        (ip.chain(ip.resize(100, antialias=False), ip.random_crop(80, pad=4), ip.random_flip()), 1),
        (ip.chain(ip.random_resized_crop(64, antialias=False), ip.random_flip()), 1),
        (ip.chain(ip.resize(short_side=50, antialias=True), ip.center_crop(48)), 1.5),
        (
            ip.random_resized_crop(12, antialias=False),
            16,
        ),  # the decoder shrinks these, which shifts and smooths a little
    ],
)
def test_photos_match_arrays(tmp_path, transform, most):
    files = {f"{n}.jpg": encoded(scene(96, 120, n), progressive=n == 0) for n in range(8)}
    write_files(tmp_path, files)
    photos = ip.from_files([tmp_path / name for name in files])
    arrays = ip.from_arrays({"image": photos.column("image")})
    ours, theirs = (ip.Loader(source, 32, transform=transform)[1]["image"] for source in (photos, arrays))
    assert ours.dtype == np.uint8 and np.abs(np.asarray(ours, float) - theirs).max() <= most


def test_mixed_sizes_give_the_same_batches_on_any_threads_and_in_a_users_jit(tmp_path):
    source = ip.load(write_classes(tmp_path / "photos"))
    transform = ip.chain(ip.random_resized_crop(16), ip.random_flip(), ip.cutout(4), ip.random_flip())
    expected = ip.Loader(source, 16, transform=transform, num_threads=1, sharding=ONE_DEVICE)[3]
    loader = ip.Loader(source, 16, transform=transform, num_threads=8)
    assert_same(next(loader.iterate(start=3)), expected)
    assert_same(jax.jit(transform)(*loader.raw(3)), expected)


def test_the_short_side_keeps_the_aspect_and_antialiases_as_pillow_does(tmp_path):
    noise = np.random.RandomState(0).randint(0, 256, (60, 90, 3), np.uint8)
    expected = np.asarray(Image.fromarray(noise).resize((30, 20), Image.Resampling.BILINEAR))
    write_files(tmp_path, {"a.png": encoded(noise, "PNG")})
    for source in (ip.from_files([tmp_path / "a.png"]), ip.from_arrays({"image": noise[None]})):
        image = ip.Loader(source, 8, transform=ip.resize(short_side=20, antialias=True))[0]["image"][0]
        np.testing.assert_allclose(np.asarray(image, float), expected, atol=1)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (ip.chain(ip.normalize(), ip.resize(8)), "differ in size"),
        (ip.resize(short_side=30), "differ in size"),
        (ip.random_crop(42), r"first\.jpg: random_crop cannot cut 42 x 42 out of 40 x 70"),
    ],
)
def test_a_transform_that_would_fail_later_is_refused_at_the_start(tmp_path, transform, message):
    source = ip.from_files(write_photos(tmp_path, ["first.jpg", "second.jpg"])[::-1])
    with pytest.raises(ValueError, match=message):
        ip.Loader(source, 8, transform=transform)


@pytest.mark.parametrize("antialias", [False, True])
def test_an_objects_jpegs_give_the_batches_of_their_saved_copy(tmp_path, antialias):
    source = ip.as_source([{"image": encoded(scene(130 + n, 150, n))} for n in range(8)])
    source.save(tmp_path / "copy")
    step = ip.random_resized_crop(16, antialias=antialias)
    assert_same(*(ip.Loader(each, 8, transform=step)[0] for each in (source, ip.load(tmp_path / "copy"))))


def test_photos_of_mixed_sizes_may_be_rotated_before_they_are_cropped(tmp_path):
    source = ip.load(write_classes(tmp_path / "photos"))
    transform = ip.chain(ip.random_rotate(30), ip.center_crop(16))
    batch = ip.Loader(source, 8, transform=transform, shuffle=False)[0]
    for row in range(8):
        alone = ip.from_arrays({"image": np.stack([source[row]["image"]] * 8)})
        np.testing.assert_array_equal(
            batch["image"][row], ip.Loader(alone, 8, transform=transform, shuffle=False)[0]["image"][row]
        )


def test_photos_get_the_imagenet_crops(tmp_path):
    data = ip.recipes.classification(write_classes(tmp_path / "photos"), batch_size=8)
    assert repr(data.train.transform) == "chain(random_resized_crop(224), random_flip(), normalize())"
    (batch,) = data.eval("test")
    assert batch["image"].shape == (8, 224, 224, 3) and batch["mask"].sum() == 2
