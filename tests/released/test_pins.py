"""A seed keeps its draws, and data keeps its digest."""

import json
import re
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import input_pipeline as ip
from tests.helpers import ONE_DEVICE
from tests.released import pins

PINS = json.loads(Path(__file__).with_name("pins_0.1.json").read_text())


@pytest.fixture
def inputs(tmp_path):
    return pins.write_inputs(tmp_path / "data")


@pytest.mark.parametrize(
    "sharding", [pytest.param(None, marks=pytest.mark.slow), ONE_DEVICE], ids=["eight devices", "one device"]
)
@pytest.mark.parametrize(("kind", "text"), [(kind, text) for kind in pins.BATCHES for text in PINS[kind]])
def test_batches_are_as_released(inputs, kind, text, sharding):
    found = pins.BATCHES[kind][0](text, inputs, sharding)
    assert found.keys() == PINS[kind][text].keys()
    for name, (form, projections) in PINS[kind][text].items():
        # Release 0.1's resize rounded differently on each processor. Another draw moves a projection by tens.
        tolerance = (0.5 if kind == "photos" else 0.005) if "image" in name else 2e-4
        # Release 0.1 did not round uint8 arrays after a resize or a colour jitter.
        if name == "image" and form.startswith("float32") and found[name][0].startswith("uint8"):
            form, tolerance = form.replace("float32", "uint8"), 1.0
        elif (
            kind != "photos"
            and name.endswith(("image", "noisy"))
            and re.search("resize|transfer|denoising", text)
        ):
            tolerance = 0.01
        assert found[name] == [form, pytest.approx(projections, abs=tolerance)], name


def test_digests_and_positions_are_as_released(inputs):
    found = pins.digests(inputs)
    for position in (value for name, value in found.items() if name.startswith("position")):
        del position["class_names"], position["pixel_range"]  # Release 0.3 added these optional keys.
    assert found == PINS["digests"]


@pytest.mark.parametrize(
    ("columns", "digest"),
    [
        ({}, "e75c149a3823fc77"),
        ({"image": "img"}, "12ff74ff49dc18a8"),
        ({"label": "fine"}, "b8aef3d7bf1cf437"),
    ],
)
def test_a_hugging_face_data_set_has_the_digest_of_release_0_2_and_one_image_field(columns, digest):
    datasets, generator = pytest.importorskip("datasets"), np.random.RandomState(0)
    images = [Image.fromarray(generator.randint(0, 255, (8, 8, 3)).astype(np.uint8)) for _ in range(6)]
    features = datasets.Features({"img": datasets.Image(), "fine": datasets.ClassLabel(names=["a", "b"])})
    source = ip.as_source(
        datasets.Dataset.from_dict({"img": images, "fine": [0, 1] * 3}, features), **columns
    )
    assert source.digest.startswith(digest) and source.info.fields.keys() == {"image", "label", "fine"}


@pytest.mark.parametrize(("antialias", "checksum"), [(False, 3846010656), (True, 1384969129)])
def test_the_hosts_resize_gives_release_0_2s_x86_pixels_on_any_processor(antialias, checksum, tmp_path):
    pixels = np.random.RandomState(0).randint(0, 256, (40, 50, 3)).astype(np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    resize = ip.resize((27, 61), antialias=antialias)
    for source in (ip.from_files([tmp_path / "a.png"]), ip.from_arrays({"image": pixels[None]})):
        image = ip.Loader(source, 1, transform=resize, sharding=ONE_DEVICE)[0]["image"]
        assert zlib.crc32(np.asarray(image).tobytes()) == checksum


def test_lists_of_strings_keep_the_digests_of_release_0_2():
    lists, ragged = [["a", "bb"], ["ccc", "d"]], np.fromiter([["a"], ["b", "c"]], object)
    sources = [
        ip.from_arrays({"x": np.arange(2), "caption": x}) for x in (lists, np.array(lists, "U9"), ragged)
    ]
    sources.append(ip.as_source([{"x": n, "caption": each} for n, each in enumerate(lists)]))
    wanted = ["b15e75318120", "f2095a94556e", "5f3056a7a929", "112b9e842b22"]
    assert [source.digest[:12] for source in sources] == wanted
