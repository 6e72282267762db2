"""Files that are odd, partly lost or unsupported, each with its true cause."""

import io

import numpy as np
import pytest
import tifffile

import input_pipeline as ip
from input_pipeline.__main__ import main
from tests.photos import encoded, scene

JPEG = encoded(scene(128, 128))


def loaded(tmp_path, data):
    (tmp_path / "set").mkdir(exist_ok=True)
    (tmp_path / "set/a.jpg").write_bytes(data)
    return ip.load(tmp_path / "set")[0]["image"]


def tiff(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, **options)
    return file.getvalue()


def test_a_jpeg_that_lacks_only_its_end_marker(tmp_path, caplog):
    np.testing.assert_array_equal(loaded(tmp_path, JPEG[:-2]), whole := loaded(tmp_path, JPEG))
    np.testing.assert_array_equal(ip.as_source([(JPEG[:-2], 0)])[0]["image"], whole)
    assert not caplog.text


def test_half_a_jpeg_with_an_end_marker_is_warned_of_and_listed(tmp_path, caplog, capsys):
    assert loaded(tmp_path, JPEG[: len(JPEG) // 2] + b"\xff\xd9").shape == (128, 128, 3)
    assert "a.jpg: part of it is missing" in caplog.text
    with pytest.raises(SystemExit):
        main(["check", str(tmp_path / "set")])
    assert "a.jpg: part of it is missing" in capsys.readouterr().out


def test_a_png_with_a_large_profile(tmp_path):
    np.testing.assert_array_equal(
        loaded(tmp_path, encoded(scene(), "PNG", icc_profile=bytes(2**21))), scene()
    )


RGB = np.full((4, 5, 3), [200, 100, 20], np.uint8)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encoded(np.full((4, 5), 4095, np.uint16), "PNG"), [15] * 3),
        (tiff(np.full((4, 5), -5, np.int16)), [0] * 3),
        (tiff(np.full((4, 5), 1.02, np.float32)), [1] * 3),
        (tiff(np.float32(RGB / 255), photometric="rgb"), [200, 100, 20]),
        (tiff(np.dstack([RGB, RGB[..., 2:]]), photometric="rgb", extrasamples=[0]), [200, 100, 20]),
        (tiff(np.dstack([RGB] * 3).astype(np.uint16) << 8, photometric=1, planarconfig=1), [200, 100, 20]),
        (
            tiff(RGB.transpose(2, 0, 1).astype(np.uint16) << 8, photometric="rgb", planarconfig=2),
            [200, 100, 20],
        ),
    ],
    ids=["12 bits", "signed", "float", "float RGB", "fourth band", "nine bands", "planes"],
)
def test_a_deep_file_read_as_a_photo_names_the_option_that_keeps_it(tmp_path, caplog, data, colour):
    assert loaded(tmp_path, data)[1, 1].tolist() == colour and "pixel_range=" in caplog.text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (JPEG[: len(JPEG) // 2], "cut off or damaged"),
        (JPEG[:30], "cut off or damaged"),
        (JPEG.replace(b"\xff\xc0\x00\x11\x08", b"\xff\xc1\x00\x11\x0c"), "12-bit JPEG"),
        (JPEG.replace(b"\xff\xc0\x00\x11", b"\xff\xc7\x00\x11"), "hierarchical"),
        (b"\xff\x0a" + bytes(99), "JPEG XL"),
        (bytes(128) + b"DICM", "DICOM"),
        (b"<!DOCTYPE html><HTML>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_gives_the_true_cause(tmp_path, data, cause):
    with pytest.raises(ip.DataError, match=cause):
        loaded(tmp_path, data)
