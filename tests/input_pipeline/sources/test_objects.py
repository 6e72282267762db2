"""A user's object gives the pixels that files do, and is read in bounded memory."""

import numpy as np
import pytest
from PIL import Image

import input_pipeline as ip
from tests.helpers import ONE_DEVICE, assert_same, random_images, write_files
from tests.photos import encoded, scene


@pytest.mark.parametrize("mode", ["P", "CMYK", "RGBA", "YCbCr", "LA", "L", "1", "I;16"])
def test_pillow_images_give_the_colours_that_files_do(mode, tmp_path):
    image = Image.fromarray(np.dstack([scene(), scene(seed=1)[..., 0]]))
    image = Image.fromarray(scene()[..., 0] * np.uint16(257)) if mode == "I;16" else image.convert(mode)
    image.save(file := tmp_path / ("image.png" if mode == "P" else "image.tiff"))
    expected = ip.from_files([file])[0]["image"] if mode != "YCbCr" else np.asarray(image.convert("RGB"))
    channels = 1 if mode in ("LA", "L", "1", "I;16") else 3
    for source in (ip.as_source([(image, 0)] * 2), ip.from_arrays({"image": [image] * 2})):
        np.testing.assert_array_equal(source[1]["image"], expected[..., :channels])
    np.testing.assert_array_equal(ip.as_source([(image, 0)], mixed_sizes=True)[0]["image"], expected)


class Reusing:
    def __init__(self):
        self.example = {"image": np.zeros((4, 4, 3), np.uint8), "x": np.zeros(2)}

    def __len__(self):
        return 8

    def __getitem__(self, index):
        for buffer in self.example.values():
            buffer[...] = index
        return self.example


class ReusingInBatches(Reusing):
    def __getitems__(self, ids):
        return [self[index] for index in ids]


class ReusingTwoImages(ReusingInBatches):
    images = Image.new("RGB", (4, 4)), Image.new("RGB", (4, 4))

    def __getitem__(self, index):
        self.images[index % 2].paste((index,) * 3, (0, 0, 4, 4))
        return {"image": self.images[index % 2], "x": [index]}


@pytest.mark.parametrize("mixed_sizes", [False, True])
@pytest.mark.parametrize("kind", [Reusing, ReusingInBatches, ReusingTwoImages])
def test_an_object_may_reuse_its_buffers(kind, mixed_sizes):
    rows = ip.as_source(kind(), mixed_sizes=mixed_sizes)[:]
    assert [image[0, 0, 0] for image in rows["image"]] == rows["x"][:, 0].tolist() == list(range(8))


def test_labels_need_no_pixels_and_a_bad_photo_is_named():
    whole = encoded(scene(200, 200))
    examples = [{"image": whole[: len(whole) // (1 + (n == 5))], "label": n} for n in range(8)]
    for source in (ip.as_source(examples), ip.as_source(examples, mixed_sizes=True)):
        assert source.column("label").tolist() == list(range(8))
        with pytest.raises(ip.DataError, match="example 5: it is cut off"):
            ip.Loader(source, 8, transform=ip.center_crop(20))[0]


def test_an_objects_files_give_the_batches_of_their_pixels_and_are_saved_as_files(tmp_path):
    files = {f"{n}.jpg": encoded(scene(170 + n, 200, n)) for n in range(8)}
    write_files(tmp_path, files)
    source = ip.as_source([{"image": data} for data in files.values()])
    source.save(tmp_path / "saved")
    pixels = ip.as_source([{"image": example["image"]} for example in source])
    files = ip.from_files(sorted(tmp_path.glob("*.jpg")))
    assert_same(*(ip.Loader(each, 8, transform=ip.random_crop(24))[0] for each in (source, pixels)))
    # A step that shrinks decodes any JPEG at a reduced size, whatever holds it.
    for pair in ((source, files), (ip.load(tmp_path / "saved"), files)):
        assert_same(*(ip.Loader(each, 8, transform=ip.random_resized_crop(24))[0] for each in pair))


def test_deep_pillow_images_with_no_set_range_are_refused():
    with pytest.raises(ValueError, match="mode I has no set range"):
        ip.as_source([(Image.new("I", (4, 4), 200), 0)])[0]


def test_large_examples_are_read_a_few_at_a_time(monkeypatch):
    class Counting(list):
        most = 0

        def __getitems__(self, ids):
            self.most = max(self.most, len(ids))
            return [self[index] for index in ids]

    def batches():
        examples = Counting({"image": scene(40 + n, 50, n), "label": n} for n in range(11))
        stream = ip.eval_batches(ip.as_source(examples), 8, transform=ip.resize(8), sharding=ONE_DEVICE)
        return list(stream), examples.most

    expected, most = batches()
    monkeypatch.setenv("INPUT_PIPELINE_DECODING_BYTES", "70000")
    found, fewer = batches()
    assert (most, fewer) == (8, 2)
    for pair in zip(found, expected, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ip.from_arrays({"image": random_images(2, (3, 64, 48))}), "channels first"),
        (lambda: ip.from_arrays({"image": random_images(2, (13, 64, 64))}), "channels first"),
        (lambda: ip.as_source([(random_images(1, (1, 64, 48))[0], 0)]), "channels first"),
        (lambda: ip.as_source([(random_images(1, (8, 8, 4))[0], 0)], mixed_sizes=True)[0], "has 4 channels"),
        (lambda: ip.from_arrays({"x": np.arange(4)}).select(np.array([0, 1, 1, 0])), "mask or indices"),
        (lambda: ip.from_arrays({"x": np.arange(20)})[np.arange(20) % 2], "mask or indices"),
        (lambda: ip.from_arrays({"label": np.array([1, None])}), r"astype\(int\)"),
        (lambda: ip.from_arrays({"label": np.array(["cat", np.nan], object)}), "nan at row 1"),
        (lambda: ip.as_source([{"label": "cat"}, {"label": np.nan}]), "example 1 is float64"),
        (lambda: ip.from_arrays({"image": np.float32([[[0]], [[np.inf]]])}), "example 1 holds NaN"),
        (lambda: ip.as_source([{"image": np.float32([[x]])} for x in (0, np.nan)])[1], "example 1 holds NaN"),
        (lambda: ip.as_source([{"image": Image.fromarray(np.uint16([[4095]]))}])[0], "pixel_range"),
    ],
)
def test_what_would_give_a_wrong_batch_is_refused(make, message):
    with pytest.raises((ValueError, ip.DataError), match=message):
        make()


@pytest.mark.parametrize("as_bytes", [False, True])
def test_an_exif_tag_turns_a_pillow_image_and_a_files_bytes(as_bytes, tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    (file := tmp_path / "a.jpg").write_bytes(encoded(scene(16, 32), exif=exif))
    image = file.read_bytes() if as_bytes else Image.open(file)
    np.testing.assert_array_equal(
        ip.as_source([{"image": image}])[0]["image"], ip.from_files([file])[0]["image"]
    )
    with pytest.raises(ip.DataError, match="EXIF tag turns the image of example 0"):
        ip.as_source([{"image": image, "map": np.zeros((32, 16), np.uint8)}], roles={"map": "label_map"})


def test_the_memory_of_an_example_counts_what_reading_it_gives():
    file = encoded(scene(40, 50))
    assert ip.as_source([{"image": file}]).bytes_held == 40 * 50 * 3
    assert ip.as_source([{"image": file}], mixed_sizes=True).bytes_held == len(file)
    assert ip.as_source([{"image": scene(40, 50)[..., 0]}], mixed_sizes=True).bytes_held == 40 * 50 * 3
    for mixed_sizes in (False, True):
        pair = {"image": scene(40, 50), "target": scene(80, 100)}
        source = ip.as_source([pair], roles={"target": "image"}, mixed_sizes=mixed_sizes)
        assert source.bytes_held == 5 * 40 * 50 * 3


@pytest.mark.parametrize("sides", [(8, 8), (8, 12)], ids=["one size", "mixed sizes"])
def test_paired_fields_may_be_a_multiple_of_the_images_size(sides):
    examples = [
        {"image": scene(n, n), "target": scene(2 * n, 2 * n), "map": np.eye(3 * n, dtype=int), "box": [1, n]}
        for n in sides
    ]
    source = ip.as_source(examples, roles={"target": "image", "map": "label_map", "box": "tensor"})
    assert source.info.roles == {"image": "image", "target": "image", "map": "label_map", "box": "tensor"}
    for found, expected in zip(source, examples, strict=True):
        for name, value in expected.items():
            np.testing.assert_array_equal(found[name], value)


def test_text_cannot_be_a_tensor():
    with pytest.raises(ValueError, match="'name' does not hold numbers"):
        ip.as_source([{"name": "a"}], roles={"name": "tensor"})


def test_a_later_label_map_may_need_more_bits_than_the_first():
    maps = [np.eye(8, dtype=np.uint8), np.eye(8, dtype=np.uint16) * 300]
    options = {"roles": {"map": "label_map"}, "class_names": list(map(str, range(301)))}
    source = ip.as_source([{"image": np.zeros((8, 8), np.uint8), "map": each} for each in maps], **options)
    assert source.info.fields["map"].dtype == source[0]["map"].dtype == np.int32
    assert source.digest == "dc469d3793cbdc6f42e51f1b9eda0adcba11ba9f1adeb414163d94746939d077"
    arrays = ip.from_arrays({"image": np.zeros((1, 8, 8), np.uint8), "map": maps[:1]}, **options)
    assert ip.concat(arrays, source).column("map").max(axis=(1, 2)).tolist() == [1, 1, 300]


@pytest.mark.parametrize("bad", [0, 2])
def test_a_bad_example_that_is_left_out_does_not_stop_a_position(bad):
    images = random_images(5, (6, 6, 3)).astype(np.float32)
    images[bad] = np.nan
    source = ip.as_source([{"image": image} for image in images])
    with ip.Loader(source.select([n for n in range(5) if n != bad]), 8).iterate() as batches:
        assert np.isfinite(next(batches)["image"]).all() and batches.get_state()["step"] == 1
    with pytest.raises(ip.DataError, match=f"example {bad} holds NaN"):
        source[bad]
