"""Images that are not uint8."""

import imagecodecs
import jax
import numpy as np
import pytest
import tifffile

import input_pipeline as ip
from input_pipeline.__main__ import main
from tests.helpers import ONE_DEVICE

BANDS = np.random.RandomState(0).randint(4096, size=(8, 20, 20, 6))
RANGE = (0, 4095)


def batch_of(source, *steps, sharding=ONE_DEVICE):
    return np.asarray(
        ip.Loader(source, 8, transform=ip.chain(*steps), shuffle=False, sharding=sharding)[0]["image"]
    )


@pytest.mark.parametrize("dtype", [np.uint16, np.int16, np.float16, np.float32, ">u2"])
@pytest.mark.parametrize("sharding", [ONE_DEVICE, None])
def test_depth_is_kept_through_a_store_and_each_step(tmp_path, dtype, sharding):
    images = BANDS.astype(dtype)
    ip.from_arrays({"image": images}, pixel_range=RANGE).save(tmp_path / "saved")
    source = ip.load(tmp_path / "saved", "train[:100%]")
    moved = batch_of(source, ip.center_crop(10), ip.random_flip(), sharding=sharding)
    middles = images[:, 5:15, 5:15]
    assert moved.dtype.name == images.dtype.name
    assert all((x == own).all() or (x == own[:, ::-1]).all() for x, own in zip(moved, middles, strict=True))
    expected = jax.image.resize(images.astype(np.float32), (8, 13, 13, 6), "bilinear")
    resized = batch_of(source, ip.resize(13), ip.normalize(), sharding=sharding)
    np.testing.assert_allclose(resized, expected / 2047.5 - 1, atol=1e-5)


def test_all_16_bits_survive_normalize_in_a_users_own_jit():
    values = np.arange(2**16, dtype=np.uint16).reshape(8, 64, 128)
    source = ip.from_arrays({"image": values}, pixel_range=(0, 65535))
    loader = ip.Loader(source, 8, transform=ip.normalize(mean=0, std=1), shuffle=False)
    scaled = np.asarray(jax.jit(loader.transform.__call__)(*loader.raw(0))["image"], float)
    np.testing.assert_array_equal((scaled * 65535).round()[..., 0], values)


def test_a_range_is_to_each_step_what_0_to_255_is():
    pixels = (BANDS[..., :3] // 16).astype(np.uint8)
    plain = ip.from_arrays({"image": pixels})
    signed = ip.as_source([{"image": x / np.float32(127.5) - 1} for x in pixels], pixel_range=(-1, 1))
    jitter = ip.color_jitter(brightness=0.5, contrast=0.5)
    unrounded = ip.from_arrays({"image": pixels.astype(np.float32)}, pixel_range=(0, 255))
    expected = batch_of(unrounded, jitter, ip.normalize())
    np.testing.assert_allclose(batch_of(signed, jitter), expected, atol=1e-5)
    np.testing.assert_allclose(batch_of(plain, jitter, ip.normalize()), expected, atol=1 / 127.5)
    dim = ip.from_arrays({"image": pixels // 16}, pixel_range=(0, 15))
    np.testing.assert_allclose(batch_of(dim, ip.normalize(mean=0, std=1)), pixels // 16 / 15, atol=1e-6)
    with pytest.raises(ValueError, match="Normalize only once"):
        batch_of(signed, ip.normalize(), ip.normalize())


@pytest.mark.parametrize("step", [ip.normalize(), ip.color_jitter(brightness=0.1)])
def test_without_a_range_steps_that_need_one_are_refused(step):
    source = ip.from_arrays({"image": BANDS.astype(np.float16)})
    assert batch_of(source, ip.random_resized_crop(8), ip.cutout(2), ip.add_noise(1)).shape == (8, 8, 8, 6)
    for before in (ip.chain(), ip.map_examples(lambda x, _: {"image": x["image"] * 2})):
        with pytest.raises(ValueError, match="pixel_range="):
            batch_of(source, before, step)


@pytest.mark.parametrize("pixel_range", [(1, 1), (2, 1), 255, (0, np.inf), "ab", (0, 1, 2)])
def test_a_range_that_is_none(pixel_range):
    with pytest.raises(ValueError, match="pixel_range must be"):
        ip.from_arrays({"image": BANDS.astype(np.uint16)}, pixel_range=pixel_range)


def test_files_keep_their_depth_and_bands_with_a_range(tmp_path, caplog):
    images, paths = (
        BANDS[:4].astype(np.uint16),
        [tmp_path / name for name in ("a.tif", "b.tif", "c.tif", "d.npy")],
    )
    tifffile.imwrite(paths[0], images[0], photometric=1, planarconfig=1, compression="lzw")
    tifffile.imwrite(paths[1], images[1].transpose(2, 0, 1), photometric=1, planarconfig=2, byteorder=">")
    tifffile.imwrite(paths[2], images[2].transpose(2, 0, 1))
    np.save(paths[3], images[3])
    np.testing.assert_array_equal(
        ip.from_files(paths, pixel_range=RANGE).column("image"), images, strict=True
    )
    (png := tmp_path / "e.png").write_bytes(imagecodecs.png_encode(images[0, ..., :3].copy()))
    np.testing.assert_array_equal(ip.from_files([png], pixel_range=RANGE)[0]["image"], images[0, ..., :3])
    assert not caplog.text


def test_a_folder_of_scans_of_several_sizes(tmp_path, capsys):
    for name, shape in {"a/1.tif": (20, 20), "a/2.tif": (20, 20), "b/1.tif": (30, 40)}.items():
        (path := tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(path, np.full(shape, 3001, np.uint16))
    with pytest.raises(ip.DataError, match=r"b/1\.tif: it is uint16 of shape \(30, 40, 1\).*store_size"):
        ip.load(tmp_path / "set", pixel_range=RANGE)
    source = ip.load(tmp_path / "set", pixel_range=RANGE, store_size=16)
    np.testing.assert_array_equal(
        source.column("image"), np.full((3, 16, 16, 1), 3001, np.uint16), strict=True
    )
    assert ip.load(tmp_path / "set", pixel_range=(0, 1), store_size=16).info.store == source.info.store
    with pytest.raises(SystemExit):
        main(["check", str(tmp_path / "set"), "--store-size=16", "--pixel-range", "0", "255"])
    assert "3 image(s) have values outside pixel_range" in capsys.readouterr().out


def test_deep_images_of_mixed_sizes_or_types_in_an_object_are_refused():
    with pytest.raises(ValueError, match="must be uint8"):
        ip.as_source([{"image": np.zeros((n, 8, 1), np.float32)} for n in (8, 9)])
    mixed = [{"image": np.zeros((8, 8, 1), dtype)} for dtype in (np.uint8, np.uint16)]
    with pytest.raises(ip.DataError, match="example 1 is uint16"):
        ip.as_source(mixed, mixed_sizes=False)[:]
