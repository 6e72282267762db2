"""A box that is cut out before decoding has the pixels that it has in the whole photo."""

import numpy as np
import pytest
from PIL import Image

import input_pipeline as ip
from input_pipeline.photos.check import check_photo, indexed
from input_pipeline.photos.decode import FORM, WHOLE_ONLY, Form, decode
from tests.helpers import random_images
from tests.photos import encoded, scene

NOISY = np.where(scene(171, 203) > 128, random_images(1, (171, 203, 3))[0], scene(171, 203, 1))


def prepared(image=NOISY, **options):
    data = encoded(image, **options)
    return indexed(data, check_photo(data, use_exif=True))


def assert_boxes_match(data, form, count=30):
    generator = np.random.RandomState(0)
    for number in range(count):
        (top, bottom), (left, right) = (
            sorted(generator.choice(side + 1, 2, replace=False).tolist()) for side in form[:2]
        )
        box = [(top, left, bottom, right), (0, 0, bottom, right), (top, left, *form[:2])][number % 3]
        shrink = min(1 << number % 4, box[2] - box[0], box[3] - box[1])
        whole = decode(data, form._replace(index_at=WHOLE_ONLY), box, shrink=shrink)
        np.testing.assert_array_equal(decode(data, form, box, shrink=shrink), whole)


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize(
    "options", [{}, {"optimize": True}, {"restart_marker_rows": 1}, {"restart_marker_rows": 3}]
)
@pytest.mark.parametrize("image", [NOISY, scene(160, 192), NOISY[..., 0]], ids=["noisy", "smooth", "gray"])
def test_every_baseline_kind(image, options, subsampling):
    data, form = prepared(image, subsampling=subsampling, **options)
    assert data[: form.index_at] == encoded(image, subsampling=subsampling, **options)
    assert_boxes_match(data, form)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_box_is_of_the_upright_photo(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    data, form = prepared(exif=exif)
    np.testing.assert_array_equal(decode(data, form, (20, 50, 90, 77)), decode(data, form)[20:90, 50:77])


@pytest.mark.parametrize("options", [{"progressive": True}, {"restart_marker_blocks": 5}])
def test_other_kinds_are_decoded_whole(options):
    assert prepared(**options)[1].index_at == WHOLE_ONLY


def test_damaged_marks_raise_or_give_pixels():
    data, form = prepared()
    generator, refused = np.random.RandomState(0), 0
    for _ in range(200):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[generator.randint(len(data) - 1000, len(data), 20)] = generator.randint(256, size=20)
        try:
            assert decode(damaged.tobytes(), form, (40, 40, 170, 150)).shape == (130, 110, 3)
        except ValueError:
            refused += 1
    assert refused


def test_real_photos(real_data):
    source = ip.load(real_data / "imagenet-sample")
    forms = list(map(Form._make, source._column(FORM).tolist()))
    assert sum(form.index_at > 0 for form in forms) > 0.9 * len(forms)
    for data, form in zip(source._column("image"), forms, strict=True):
        assert_boxes_match(data, form, 4)
