"""A box that is cut out before decoding has the pixels that it has in the whole photo."""

import numpy as np
import pytest
from PIL import Image

import input_pipeline as ip
from input_pipeline.photos.check import check_photo, indexed
from input_pipeline.photos.decode import decode
from input_pipeline.photos.photo import Kind, unstacked
from tests.helpers import random_images
from tests.photos import encoded, scene

NOISY = np.where(scene(171, 203) > 128, random_images(1, (171, 203, 3))[0], scene(171, 203, 1))


def prepared(image=NOISY, **options):
    return indexed(check_photo(encoded(image, **options), use_exif=True))


def assert_boxes_match(photo, count=30):
    generator = np.random.RandomState(0)
    for number in range(count):
        (top, bottom), (left, right) = (
            sorted(generator.choice(side + 1, 2, replace=False).tolist()) for side in photo[1:3]
        )
        box = [(top, left, bottom, right), (0, 0, bottom, right), (top, left, *photo[1:3])][number % 3]
        shrink = min(1 << number % 4, box[2] - box[0], box[3] - box[1])
        whole = decode(photo._replace(kind=Kind.JPEG), box, shrink=shrink)
        np.testing.assert_array_equal(decode(photo, box, shrink=shrink), whole)


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize(
    "options", [{}, {"optimize": True}, {"restart_marker_rows": 1}, {"restart_marker_rows": 3}]
)
@pytest.mark.parametrize("image", [NOISY, scene(160, 192), NOISY[..., 0]], ids=["noisy", "smooth", "gray"])
def test_every_baseline_kind(image, options, subsampling):
    photo = prepared(image, subsampling=subsampling, **options)
    assert photo.data[: photo.index_at] == encoded(image, subsampling=subsampling, **options)
    assert_boxes_match(photo)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_box_is_of_the_upright_photo(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    photo = prepared(exif=exif)
    np.testing.assert_array_equal(decode(photo, (20, 50, 90, 77)), decode(photo)[20:90, 50:77])


@pytest.mark.parametrize("options", [{"progressive": True}, {"restart_marker_blocks": 5}])
def test_other_kinds_are_decoded_whole(options):
    assert prepared(**options).kind == Kind.JPEG


@pytest.mark.parametrize("width", range(161, 167))
def test_a_sliver_at_the_right_edge_keeps_its_colours(width):
    photo = prepared(NOISY[:, :width], subsampling="4:2:0")
    for left in range(width - 3, width):
        np.testing.assert_array_equal(decode(photo, (20, left, 90, width)), decode(photo)[20:90, left:])


def test_damaged_marks_raise_or_give_pixels():
    photo = prepared()
    generator, refused = np.random.RandomState(0), 0
    for _ in range(200):
        damaged = np.frombuffer(photo.data, np.uint8).copy()
        damaged[generator.randint(len(damaged) - 1000, len(damaged), 20)] = generator.randint(256, size=20)
        try:
            assert decode(photo._replace(data=damaged.tobytes()), (40, 40, 170, 150)).shape == (130, 110, 3)
        except ValueError:
            refused += 1
    assert refused


def test_real_photos(real_data):
    source = ip.load(real_data / "imagenet-sample")
    photos = unstacked(source.read(np.arange(len(source)), ["image"])["image"])
    assert sum(photo.kind == Kind.INDEXED_JPEG for photo in photos) > 0.9 * len(photos)
    for photo in photos:
        assert_boxes_match(photo, 4)
