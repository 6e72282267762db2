"""Files that are odd, partly lost or unsupported, each with its true cause."""

import contextlib
import io

import numpy as np
import pytest
import tifffile
from PIL import Image

import input_pipeline as ip
from input_pipeline.formats.image_files import PhotoFile
from tests.helpers import write_files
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


def test_half_a_jpeg_with_an_end_marker_is_a_bad_file_except_in_a_benchmark(tmp_path):
    with pytest.raises(ip.DataError, match=r"a\.jpg: part of its picture is missing"):
        loaded(tmp_path, half := JPEG[: len(JPEG) // 2] + b"\xff\xd9")
    write_files(tmp_path / "val", {"ILSVRC2012_val_00000001.JPEG": half})
    assert ip.load("imagenet2012", "validation", data_dir=tmp_path)[0]["image"].shape == (128, 128, 3)


def test_a_png_with_a_large_profile(tmp_path):
    np.testing.assert_array_equal(
        loaded(tmp_path, encoded(scene(), "PNG", icc_profile=bytes(2**21))), scene()
    )


RGB = np.full((4, 5, 3), [200, 100, 20], np.uint8)


def pages(*images):
    return encoded(images[0], "TIFF", save_all=True, append_images=list(map(Image.fromarray, images[1:])))


def appended(*images):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for image in images:
            writer.write(image)
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "values"),
    [
        (encoded(np.full((4, 5), 4095, np.uint16), "PNG"), [4095]),
        (tiff(np.full((4, 5), -5, np.int16)), [-5]),
        (tiff(np.full((4, 5), 1.5, np.float32)), [1.5]),
        (tiff(np.float32(RGB), photometric="rgb"), [200, 100, 20]),
        (tiff(np.dstack([RGB, RGB[..., 2:]]), photometric="rgb", extrasamples=[0]), [200, 100, 20, 20]),
        (tiff(RGB.transpose(2, 0, 1).astype(np.uint16), photometric="rgb", planarconfig=2), [200, 100, 20]),
        (pages(*RGB.transpose(2, 0, 1)), [200, 100, 20]),
        (appended(*RGB.transpose(2, 0, 1)), [200, 100, 20]),
    ],
    ids=["12 bits", "signed", "float", "float RGB", "fourth band", "planes", "pages", "appended pages"],
)
def test_a_file_that_8_bit_rgb_cannot_show_needs_a_pixel_range(tmp_path, data, values):
    with pytest.raises(ip.DataError, match="pixel_range="):
        loaded(tmp_path, data)
    assert ip.load(tmp_path / "set", pixel_range=(0, 255))[0]["image"][1, 1].tolist() == values


def test_a_16_bit_photo_that_uses_its_range_and_a_tiff_with_a_preview_are_photos(tmp_path):
    assert loaded(tmp_path, encoded(np.full((4, 5), 200 << 8, np.uint16), "PNG"))[1, 1].tolist() == [200] * 3
    np.testing.assert_array_equal(loaded(tmp_path, pages(RGB, RGB[:2, :2])), RGB)


def test_nan_pixels_are_a_bad_file(tmp_path):
    write_files(tmp_path / "set", {f"{x}.tif": tiff(np.full((4, 5), x, np.float32)) for x in (0.5, np.nan)})
    with pytest.raises(ip.DataError, match=r"nan\.tif: it holds NaN"):
        ip.load(tmp_path / "set", pixel_range=(0, 1))


@pytest.mark.parametrize(
    "error", [PermissionError(13, "Permission denied"), OSError(5, "I/O error"), MemoryError()]
)
def test_a_failure_that_may_pass_is_never_cached(tmp_path, monkeypatch, error):
    write_files(tmp_path / "set", {"a.jpg": JPEG, "b.png": encoded(RGB, "PNG")})

    def read(file, real=PhotoFile.read):
        if file.path.endswith("b.png"):
            raise error
        return real(file)

    with monkeypatch.context() as patch, contextlib.suppress(MemoryError):
        patch.setattr(PhotoFile, "read", read)
        assert len(ip.load(tmp_path / "set", skip_bad_files=True)) == 1
    assert len(ip.load(tmp_path / "set", skip_bad_files=True)) == 2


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
