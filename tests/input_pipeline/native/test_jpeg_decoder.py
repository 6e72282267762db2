"""Any box that the kernel decodes has the pixels that libjpeg-turbo gives it in the whole photo."""

import hashlib
import io
import itertools
import re

import numpy as np
import pytest
from PIL import Image

import input_pipeline as ip
from input_pipeline.execution.warping import located
from input_pipeline.images.check import check_photo, indexed
from input_pipeline.images.decode import upright
from input_pipeline.images.jpeg_index import build_index
from input_pipeline.images.photo import Encoding, Photo, stacked, unstacked
from input_pipeline.native.binding import AXIS, Filter, Job, words_of
from tests.helpers import random_images
from tests.photos import encoded, samplings, scene, with_sampling

NOISY = np.where(scene(171, 203) > 128, random_images(1, (171, 203, 3))[0], scene(171, 203, 1))


def prepared(image=NOISY, **options):
    return indexed(check_photo(encoded(image, **options), use_exif=True))


def unindexed(photo):
    return photo._replace(data=photo.data[: photo.index_at or None], kind=Encoding.JPEG, index_at=0)


def decoded(photo, box=None, factor=1):
    """A box as the kernel decodes it, or None if it refuses. The box counts pixels of the reduced size."""
    top, left, bottom, right = box or (0, 0, photo.height // factor, photo.width // factor)
    axes, out = np.zeros((1, 1, 2), AXIS), np.zeros((1, bottom - top, right - left, 3), np.uint8)
    axes["box_start"], axes["sign"] = [factor * top, factor * left], 1
    axes["resized_length"] = axes["length"] = axes["stop"] = out.shape[1:3]
    axes["box_length"] = factor * axes["length"]
    photos, views = located(stacked([photo])), np.array([(0, 1, *words_of(out))])
    warps = axes, np.array([Filter.BILINEAR]), views, np.empty((2, 0), np.float32)
    job = Job("warp_jpeg", photos.files, photos.forms, *warps, True)
    return out[0] if job.attempt() else None


def pillows(photo, factor=1):
    image = Image.open(io.BytesIO(photo.data))
    image.draft(None, (image.width // factor, image.height // factor))
    return upright(np.asarray(image.convert("RGB")), photo.orientation)


def assert_boxes_match(photo, count=30):
    generator = np.random.RandomState(0)
    wholes = {factor: pillows(photo, factor) for factor in (1, 2, 4, 8)}
    np.testing.assert_array_equal(decoded(photo), wholes[1])
    for number in range(count):
        factor = 1 << number % 4 if photo.orientation == 1 else 1
        height, width = photo.height // factor, photo.width // factor
        (top, bottom), (left, right) = (
            sorted(generator.choice(side + 1, 2, replace=False).tolist()) for side in (height, width)
        )
        box = [(top, left, bottom, right), (0, 0, bottom, right), (top, left, height, width)][number % 3]
        for form in (photo, unindexed(photo)):
            expected = wholes[factor][box[0] : box[2], box[1] : box[3]]
            np.testing.assert_array_equal(decoded(form, box, factor), expected)


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"quality": 2},
        {"quality": 100},
        {"optimize": True},
        {"restart_marker_rows": 1},
        {"restart_marker_rows": 3},
    ],
)
@pytest.mark.parametrize("image", [NOISY, scene(160, 192), NOISY[..., 0]], ids=["noisy", "smooth", "gray"])
def test_every_baseline_kind(image, options, subsampling):
    photo = prepared(image, subsampling=subsampling, **options)
    assert photo.data[: photo.index_at] == encoded(image, subsampling=subsampling, **options)
    assert_boxes_match(photo)


def test_every_choice_of_sampling_factors():
    choices = list(samplings())
    assert len(choices) > 200
    for seed, factors in enumerate(choices):
        height, width = 33 + seed % 40, 97 - seed % 50
        data = with_sampling(height, width, factors, seed)
        index = build_index(data)
        assert_boxes_match(Photo(data + index, height, width, 1, Encoding.INDEXED_JPEG, len(data)), 4)


@pytest.mark.parametrize("subsampling", ["4:2:2", "4:2:0"])
def test_the_smallest_sizes(subsampling):
    for height, width in itertools.product(range(1, 10), repeat=2):
        photo = prepared(NOISY[-height:, -width:], subsampling=subsampling)
        np.testing.assert_array_equal(decoded(photo), pillows(photo))


@pytest.mark.parametrize(
    "options", [{"keep_rgb": True}, {"qtables": [[300] * 64]}], ids=["RGB", "16-bit table"]
)
def test_unusual_headers(options):
    Image.fromarray(NOISY).save(file := io.BytesIO(), "JPEG", **options)
    assert_boxes_match(indexed(check_photo(file.getvalue(), use_exif=True)))


def test_rows_that_take_very_different_times_keep_their_order():
    image = np.full((400, 24, 3), 128, np.uint8)
    image[8:16], image[200:208] = random_images(2, (8, 24, 3))
    assert_boxes_match(prepared(image, quality=100, subsampling="4:4:4"))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_box_is_of_the_upright_photo(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    assert_boxes_match(prepared(exif=exif), 6)


@pytest.mark.parametrize("options", [{"progressive": True}, {"restart_marker_blocks": 5}])
def test_other_kinds_are_left_to_a_library(options):
    photo = prepared(**options)
    assert photo.kind == Encoding.JPEG and decoded(photo) is None


@pytest.mark.parametrize("width", range(161, 167))
def test_a_sliver_at_the_right_edge_keeps_its_colours(width):
    photo = prepared(NOISY[:, :width], subsampling="4:2:0")
    for left in range(width - 3, width):
        np.testing.assert_array_equal(decoded(photo, (20, left, 90, width)), pillows(photo)[20:90, left:])


def with_fill_bytes():
    for image, rows in itertools.product([NOISY, scene(320, 320), NOISY[..., 0]], [1, 3]):
        header, start, scan = encoded(image, restart_marker_rows=rows).partition(b"\xff\xda")
        filled = header + start + re.sub(rb"\xff[\xd0-\xd7]", lambda marker: b"\xff" + marker[0], scan)
        yield indexed(check_photo(filled, use_exif=True))


def test_marks_that_fill_bytes_have_put_out_of_step_are_not_used():
    photos = list(with_fill_bytes())
    assert any(photo.kind == Encoding.INDEXED_JPEG for photo in photos)  # Released stores have these.
    for photo in photos:
        assert decoded(photo, (100, 0, 120, 50)) is decoded(unindexed(photo), (100, 0, 120, 50)) is None
        if photo.kind == Encoding.INDEXED_JPEG:
            np.testing.assert_array_equal(decoded(photo, (0, 0, 5, 50)), pillows(photo)[:5, :50])


def test_indexes_are_those_of_release_0_2():
    options = [{"subsampling": n} for n in range(3)] + [{"optimize": True}, {"restart_marker_rows": 2}]
    photos = [prepared(image, **each) for image in (NOISY, scene(160, 192)[..., 0]) for each in options]
    indexes = b"".join(
        photo.data[photo.index_at or len(photo.data) :] for photo in [*photos, *with_fill_bytes()]
    )
    assert hashlib.sha256(indexes).hexdigest()[:16] == "f4a9a271e9cfa203"


@pytest.mark.parametrize("width", [161, 176, 177, 178, 193])
def test_single_pixels_of_the_last_column_and_row(width):
    whole = pillows(photo := prepared(NOISY[:width, :width], subsampling="4:2:0"))
    height = photo.height
    for top, left in [
        *((y, width - 1) for y in range(0, height, 7)),
        (height - 1, 15),
        (height - 1, width - 1),
    ]:
        np.testing.assert_array_equal(decoded(photo, (top, left, top + 1, left + 1))[0, 0], whole[top, left])


def test_a_damaged_index_gives_the_right_pixels_or_none():
    photo, generator, refusals = prepared(), np.random.RandomState(0), 0
    expected = pillows(photo)[40:, 40:]
    for bit in [*range(8 * 28), *generator.randint(8 * (len(photo.data) - photo.index_at), size=400)]:
        (damaged := bytearray(photo.data))[photo.index_at + bit // 8] ^= 1 << bit % 8
        pixels = decoded(photo._replace(data=damaged), (40, 40, 171, 203))
        assert pixels is None or (pixels == expected).all()
        refusals += pixels is None
    assert refusals > 30


def test_a_jpeg_that_ends_early_or_has_another_size_is_refused():
    photo = unindexed(prepared())
    half = photo.data[: len(photo.data) // 2]
    for data in (half, half + b"\xff\xd9", half + b"\xff\xd9" + photo.data, photo.data[:100], b""):
        assert decoded(photo._replace(data=data)) is None
    assert decoded(photo._replace(height=170)) is None


def test_an_invalid_code_above_the_box_is_refused():
    photo = unindexed(prepared(NOISY[..., 0]))
    scan_start = photo.data.index(b"\xff\xda\0\x08") + 10
    damaged = photo.data[:scan_start] + b"\xff\0\xff\0" + photo.data[scan_start:]
    assert decoded(photo._replace(data=damaged), (100, 0, 120, 50)) is None


def test_real_photos(real_data):
    source = ip.load(real_data / "imagenet-sample")
    photos = unstacked(source.read(np.arange(len(source)), ["image"])["image"])
    assert sum(photo.kind == Encoding.INDEXED_JPEG for photo in photos) > 0.9 * len(photos)
    for photo in photos:
        assert_boxes_match(photo, 4)
