"""The files that people really have."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

import input_pipeline as ip
from input_pipeline.images import decode
from input_pipeline.images.photo import Encoding, Photo
from tests.helpers import transformed, write_files
from tests.photos import encoded, scene, write_photos

RGB = scene()
PICTURE = Image.fromarray(RGB)
GRAY = np.asarray(PICTURE.convert("L"))
HALF_CLEAR = np.dstack([RGB, np.where(np.arange(64) < 32, 255, 0).astype(np.uint8)[None].repeat(48, 0)])
KINDS = {
    "png_named.JPEG": (encoded(RGB, "PNG"), RGB),
    "cmyk.jpg": (encoded(PICTURE.convert("CMYK")), RGB),
    "gray.jpg": (encoded(GRAY), np.dstack([GRAY] * 3)),
    "progressive.jpg": (encoded(RGB, progressive=True), RGB),
    "palette.png": (encoded(PICTURE.quantize(), "PNG"), RGB),
    "alpha.png": (encoded(HALF_CLEAR, "PNG"), np.where(HALF_CLEAR[..., 3:], RGB, 255)),
    "deep.png": (encoded(GRAY.astype(np.uint16) * 257, "PNG"), np.dstack([GRAY] * 3)),
    "a.webp": (encoded(RGB, "WEBP"), RGB),
    "a.bmp": (encoded(RGB, "BMP"), RGB),
    "a.tif": (encoded(RGB, "TIFF"), RGB),
    "dot.jpg": (encoded(RGB[:1, :1]), RGB[:1, :1]),
    "strip.jpg": (encoded(scene(20, 4000)), scene(20, 4000)),
}


def first_image(source, transform):
    return np.asarray(next(iter(ip.eval_batches(source, 8, transform=transform)))["image"][0])


def difference(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(float) - second).mean()


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_gives_what_a_viewer_shows(tmp_path, name):
    data, expected = KINDS[name]
    write_files(tmp_path / "photos", {name: data})
    source = ip.load(tmp_path / "photos")
    assert difference(source[0]["image"], expected) < 3
    resized = transformed(ip.resize(10), expected[None].astype(np.uint8))["image"][0]
    assert difference(first_image(source, ip.resize(10)), resized) < 4
    assert first_image(source, ip.random_resized_crop(10)).shape == (10, 10, 3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(tmp_path, orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    PICTURE.save(tmp_path / "a", kind, exif=exif)
    with Image.open(tmp_path / "a") as image:
        upright = np.asarray(ImageOps.exif_transpose(image))
    source = ip.from_files([tmp_path / "a"])
    assert difference(source[0]["image"], upright) < 1
    top, left = (side // 2 - 4 for side in upright.shape[:2])
    assert difference(first_image(source, ip.center_crop(8)), upright[top : top + 8, left : left + 8]) < 1
    if kind != "TIFF":  # there it is part of the format
        assert difference(ip.from_files([tmp_path / "a"], use_exif=False)[0]["image"], RGB) < 5


def claiming(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    whole = encoded(RGB, "PNG")
    return whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:]


BAD = {
    "empty.jpg": (b"", "empty"),
    "cut.jpg": (encoded(RGB)[:-200], "cut off"),
    "cut.png": (encoded(RGB, "PNG")[:-200], "cut off"),
    "page.jpg": (b"<html>404</html>", "not an image"),
    "huge.png": (claiming(60_000, 60_000), "limit of 120,000,000 pixels"),
    "phone.HEIC": (b"\0\0\0\x18ftypheic" + bytes(40), "pillow-heif|damaged"),
}


def test_bad_files_are_listed_at_once_or_skipped_and_recorded(tmp_path, caplog):
    good = write_photos(tmp_path / "photos", ["cat/a.jpg", "dog/b.jpg"])
    write_files(tmp_path / "photos/cat", {name: data for name, (data, _) in BAD.items()})
    (tmp_path / "photos/dog/gone.jpg").symlink_to("nowhere")
    with pytest.raises(ip.DataError, match=r"7 of 9 files.*skip_bad_files") as caught:
        ip.load(tmp_path / "photos")
    for name, (_, reason) in BAD.items():
        caught.match(f"photos/cat/{name}: .*({reason})")
    for _ in range(2):  # the second time, from the store
        caplog.clear()
        source = ip.load(tmp_path / "photos", skip_bad_files=True)
        assert sorted(source.paths([0, 1])) == good and len(source) == 2 and len(source.info.skipped) == 7
        assert "left out 7 file" in caplog.text


def test_from_files_keeps_the_order_and_any_fields(tmp_path):
    paths = write_photos(tmp_path, ["c.jpg", "a.jpg", "b.jpg"])
    tags, ages = np.array([[1, 0], [0, 0], [1, 1], [0, 1]], np.float32), [0.5, 9.0, 1.5, 2.5]
    listed = [paths[0], tmp_path / "missing.jpg", *paths[1:]]
    source = ip.from_files(listed, fields={"label": tags, "age": ages}, skip_bad_files=True)
    batch = ip.Loader(source, 8, transform=ip.resize(8))[0]
    assert source.paths(np.arange(3)) == paths and source.paths(1) == paths[1]
    np.testing.assert_array_equal(batch["label"], tags[[0, 2, 3]][batch["id"]])
    assert source.column("age").tolist() == [0.5, 1.5, 2.5]
    assert [image.shape for image in source[:2]["image"]] == [(40, 70, 3), (43, 69, 3)]


def test_a_smaller_store_shrinks_only_larger_photos(tmp_path):
    write_files(tmp_path, {"large.jpg": encoded(scene(300, 400)), "small.png": encoded(RGB, "PNG")})
    large, small = ip.from_files([tmp_path / "large.jpg", tmp_path / "small.png"], store_size=60)[:]["image"]
    assert difference(large, scene(60, 80)) < 3 and difference(small, RGB) == 0


@pytest.mark.parametrize(
    ("kind", "mode", "options", "needs_pillow"),
    [
        ("PNG", "RGB", {}, False),
        ("PNG", "L", {}, False),
        ("PNG", "RGBA", {}, False),
        ("PNG", "RGB", {"icc_profile": b"not a profile"}, False),
        ("PNG", "RGB", {"transparency": tuple(scene()[5, 5].tolist())}, True),
        ("PNG", "RGB", {"save_all": True, "append_images": [Image.fromarray(scene(seed=1))]}, True),
        ("PNG", "P", {}, True),
        ("PNG", "LA", {}, True),
        ("WEBP", "RGB", {}, False),
        ("WEBP", "RGBA", {}, False),
        ("WEBP", "RGB", {"lossless": True}, False),
        ("WEBP", "RGBA", {"lossless": True}, False),
        ("WEBP", "RGB", {"save_all": True, "append_images": [Image.fromarray(scene(seed=1))]}, True),
    ],
)
def test_pngs_and_webps_have_pillows_pixels_whoever_decodes_them(
    kind, mode, options, needs_pillow, monkeypatch
):
    image = Image.fromarray(np.dstack([scene(), scene(seed=2)[..., 0]]))
    data = encoded((image if "A" in mode else image.convert("RGB")).convert(mode), kind, **options)
    expected, opened, plain = decode.viewed_pixels(decode.open_image(data))[3:40, 5:60], [], decode.open_image
    monkeypatch.setattr(decode, "open_image", lambda data: opened.append(data) or plain(data))
    photo = Photo(memoryview(data), 48, 64, 1, Encoding.OTHER)
    np.testing.assert_array_equal(decode.decode(photo, (3, 5, 40, 60)), expected)
    assert bool(opened) == needs_pillow
