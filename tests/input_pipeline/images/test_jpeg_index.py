"""A box that is cut out before decoding has the pixels that it has in the whole photo."""

import itertools
import re

import numpy as np
import pytest
import simplejpeg
from PIL import Image

import input_pipeline as ip
from input_pipeline.images.check import check_photo, indexed
from input_pipeline.images.decode import decode
from input_pipeline.images.jpeg_index import cut
from input_pipeline.images.photo import Encoding, unstacked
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
        whole = decode(photo._replace(kind=Encoding.JPEG), box, shrink=shrink)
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
    assert prepared(**options).kind == Encoding.JPEG


@pytest.mark.parametrize("width", range(161, 167))
def test_a_sliver_at_the_right_edge_keeps_its_colours(width):
    photo = prepared(NOISY[:, :width], subsampling="4:2:0")
    for left in range(width - 3, width):
        np.testing.assert_array_equal(decode(photo, (20, left, 90, width)), decode(photo)[20:90, left:])


def test_fill_bytes_before_restart_markers_change_nothing():
    kinds = set()
    for image, rows in itertools.product([NOISY, scene(320, 320), NOISY[..., 0]], [1, 3]):
        header, start, scan = encoded(image, restart_marker_rows=rows).partition(b"\xff\xda")
        filled = header + start + re.sub(rb"\xff[\xd0-\xd7]", lambda marker: b"\xff" + marker[0], scan)
        assert_boxes_match(photo := indexed(check_photo(filled, use_exif=True)))
        kinds.add(photo.kind)
    assert Encoding.INDEXED_JPEG in kinds  # as released stores have it, and their digests


@pytest.mark.parametrize("width", [161, 176, 177, 178, 193])
def test_single_pixels_of_the_last_column_and_row(width):
    whole = decode(photo := prepared(NOISY[:width, :width], subsampling="4:2:0"))
    height = photo.height
    for top, left in [
        *((y, width - 1) for y in range(0, height, 7)),
        (height - 1, 15),
        (height - 1, width - 1),
    ]:
        np.testing.assert_array_equal(decode(photo, (top, left, top + 1, left + 1))[0, 0], whole[top, left])


def test_a_damaged_index_never_leads_outside_its_blob():
    """What lies around the blob must not show. docs/contributing.md says how to have Numba check too."""
    photo, generator = prepared(), np.random.RandomState(0)
    for bit in [*range(8 * 28), *generator.randint(8 * (len(photo.data) - photo.index_at), size=400)]:
        (damaged := bytearray(photo.data))[photo.index_at + bit // 8] ^= 1 << bit % 8
        blobs = (
            memoryview(around + damaged + around)[70_000:-70_000] for around in (bytes(70_000), b"U" * 70_000)
        )
        first, second = (decode(photo._replace(data=blob), (40, 40, 171, 203)) for blob in blobs)
        assert first.shape == (131, 163, 3) and (first == second).all()


def test_a_large_jpeg_with_no_index_is_cut_before_it_is_decoded(monkeypatch):
    photo = check_photo(encoded(np.tile(NOISY, (7, 6, 1))), use_exif=True)
    whole, sizes, plain = decode(photo), [], simplejpeg.decode_jpeg
    monkeypatch.setattr(
        simplejpeg, "decode_jpeg", lambda data, **k: sizes.append(len(data)) or plain(data, **k)
    )
    np.testing.assert_array_equal(decode(photo, (500, 600, 560, 700)), whole[500:560, 600:700])
    assert len(sizes) == 1 and sizes[0] < len(photo.data) / 20


def test_real_photos(real_data):
    source = ip.load(real_data / "imagenet-sample")
    photos = unstacked(source.read(np.arange(len(source)), ["image"])["image"])
    assert sum(photo.kind == Encoding.INDEXED_JPEG for photo in photos) > 0.9 * len(photos)
    for photo in photos:
        assert_boxes_match(photo, 4)
    for photo in (
        photo for photo in photos if photo.kind == Encoding.INDEXED_JPEG and photo.orientation == 1
    ):
        data, index = photo.data[: photo.index_at], photo.data[photo.index_at :]
        simplejpeg.decode_jpeg(
            cut(data, index, (30, 30, 90, 90), photo[1:3])[0], strict=True
        )  # needs no way out
