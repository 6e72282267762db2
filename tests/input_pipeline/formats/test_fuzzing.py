"""Damaged input to each of our parsers gives the right result or a clear error, in little memory."""

import contextlib
import gzip
import io
import json
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import input_pipeline as ip
from input_pipeline.formats.named.cifar import CIFAR10
from input_pipeline.formats.named.idx import read_idx
from input_pipeline.formats.named.pathfinder import parse_metadata
from input_pipeline.sources.source import parse_slice, parse_split
from tests.helpers import assert_same, cifar10_files, idx_bytes, random_images, small_source, write_files
from tests.photos import write_classes

fuzz = settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=5)
    | st.sampled_from([2**70, "blob", "|O", "<f8"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


@st.composite
def damaged(draw, original, header=64):
    """Bytes overwritten, put in or taken out, mostly near the start."""
    data = bytearray(original)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, header) | st.integers(0, len(original)))
        piece = draw(st.binary(max_size=4) | st.sampled_from([b"\xff\xff\xff\x7f", b"9" * 12]))
        data[at : at + draw(st.sampled_from([len(piece), 0, 1, len(original)]))] = piece
    return bytes(data)


@st.composite
def edited(draw, tree):
    """One value, at any depth, replaced or removed."""
    if not isinstance(tree, dict) or not tree or draw(st.integers(0, 9)) == 0:
        return draw(JSON)
    key = draw(st.sampled_from(sorted(tree)))
    return {k: v for k, v in tree.items() if k != key} | (
        {key: draw(edited(tree[key]))} if draw(st.integers(0, 4)) else {}
    )


@contextlib.contextmanager
def right_or(error):
    tracemalloc.start()
    try:
        with contextlib.suppress(error):
            yield
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


IMAGES = random_images(3, (4, 5))


@fuzz
@given(damaged(idx_bytes(IMAGES), 16))
def test_idx(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    with right_or(ip.DataError):
        assert idx_bytes(read_idx(tmp_path / "file", rank=3)) == data


@fuzz
@given(damaged(gzip.compress(idx_bytes(IMAGES), mtime=0)))
def test_gzipped_idx(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    with right_or(ip.DataError):
        np.testing.assert_array_equal(read_idx(tmp_path / "file", rank=3), IMAGES)


def test_a_header_that_claims_a_huge_size_allocates_nothing(tmp_path):
    (tmp_path / "idx").write_bytes(struct.pack(">4I", 0x803, *[2**32 - 1] * 3))
    table = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        table, {"descr": "<U99", "fortran_order": False, "shape": (10**9, 11)}
    )
    pickles = [
        b"\x80\x04\x8e" + struct.pack("<Q", 2**31),
        b"\x80\x04Nr\xff\xff\xff\x0f.",
        b"cnumpy\nndarray\n(I2000000000\ntR.",
    ]
    files = cifar10_files("python", 1)
    with right_or(()):
        with pytest.raises(ip.DataError, match="header"):
            read_idx(tmp_path / "idx", rank=3)
        with pytest.raises(ip.DataError, match="whole table"):
            list(parse_metadata(table.getvalue(), "0.npy"))
        for claim in pickles:
            write_files(tmp_path, files | {"test_batch": claim})
            with pytest.raises(ip.DataError, match="not a CIFAR file"):
                ip.load("cifar10", "test", data_dir=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["binary", "python"])
@fuzz
@given(data=st.data())
def test_cifar(tmp_path, version, data):
    files = {k: v for k, v in cifar10_files(version, 2).items() if not k.startswith("data")}
    name = data.draw(st.sampled_from(sorted(files)))
    write_files(tmp_path, files | {name: data.draw(damaged(files[name], 200))})
    with right_or(ip.DataError):
        contents = CIFAR10.read("test", CIFAR10.find("test", tmp_path))
        (rows,), names = [piece().rows for piece in contents.pieces], contents.label_names["label"]
        assert rows["image"].shape == (len(rows["label"]), 32, 32, 3) and rows["image"].dtype == np.uint8
        assert all(isinstance(names[label], str) for label in rows["label"])


LINES = [f"imgs/0 sample_{n}.png {n} {n % 2} 1.0 6".split() for n in range(3)]
np.save(TABLE := io.BytesIO(), np.array(LINES))


@fuzz
@given(damaged("\n".join(map(" ".join, LINES)).encode()) | damaged(TABLE.getvalue(), 128))
@pytest.mark.filterwarnings("ignore")
def test_pathfinder_metadata(data):
    with right_or(ip.DataError):
        for entry in parse_metadata(data, "0.npy"):
            assert entry.label in (0, 1) and ".." not in entry.image.split("/") and entry.image[0] != "/"


@fuzz
@given(damaged(b"train[10%:-5%]+test[3:7]", 24))
def test_split_strings(data):
    with right_or(ValueError):
        for name, selection in parse_split(data.decode("latin1"), ["train", "test"]):
            rows = parse_slice(selection, 100)
            assert name in ("train", "test") and 0 <= rows.start < rows.stop <= 100


@pytest.mark.slow
@pytest.mark.parametrize("photos", [False, True])
def test_manifests(tmp_path, photos):
    source = ip.load(write_classes(tmp_path / "photos", 2)) if photos else small_source(4)
    source.save(tmp_path / "saved")
    original = (file := tmp_path / "saved/manifest.json").read_bytes()

    @fuzz
    @given(damaged(original) | edited(json.loads(original)).map(lambda tree: json.dumps(tree).encode()))
    def check(data):
        file.write_bytes(data)
        with right_or(ip.DataError):
            opened = ip.load(tmp_path / "saved")
            assert (opened.digest, opened.info.class_names) == (source.digest, source.info.class_names)
            assert_same(opened[-1], source[-1])

    check()


@pytest.mark.slow
def test_saved_positions(tmp_path):
    batches = ip.Loader(small_source(), 8, seed=5).iterate(77)
    state = batches.get_state()

    @fuzz
    @given(damaged(json.dumps(state).encode()) | edited(state).map(lambda tree: json.dumps(tree).encode()))
    def check(data):
        (tmp_path / "position").write_bytes(data)
        with right_or(ValueError):
            batches.restore(tmp_path / "position")
            optional = {key: state[key] for key in ("class_names", "pixel_range")}  # Release 0.2 had neither.
            assert batches.get_state().items() <= (optional | json.loads(data)).items()

    check()
