"""The kernel gives a JPEG the very pixels that Python does, on threads that come and go cleanly."""

import collections
import contextlib
import gc
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import input_pipeline as ip
from benchmarks import mutations
from input_pipeline.execution import warping
from tests.helpers import ONE_DEVICE, assert_same, random_images, write_files
from tests.photos import encoded, hide_bytes_from_kernels, scene, with_sampling

CHAINS = {
    "train": ip.chain(ip.random_resized_crop(61, antialias=False), ip.random_flip(), ip.normalize()),
    "shrunk": ip.random_resized_crop((9, 14), scale=(0.001, 1), antialias=False),
    "enlarged": ip.chain(ip.random_flip(), ip.resize((230, 301))),
    "antialiased": ip.chain(ip.resize(short_side=40, antialias=True), ip.center_crop(33), ip.random_flip()),
    "tall": ip.random_resized_crop((20, 90), scale=(0.01, 1), ratio=(0.2, 2), antialias=True),
    "rotated": ip.chain(ip.random_flip(), ip.random_rotate(40), ip.random_resized_crop(30)),
    "padded": ip.chain(ip.random_crop(150, pad=70), ip.random_flip()),
    "three warps": ip.chain(
        ip.random_resized_crop(50), ip.resize(37), ip.random_crop(30, pad=9), ip.resize(8)
    ),
}


def noisy(height, width, seed=0):
    return np.where(scene(height, width, seed) > 128, random_images(1, (height, width, 3))[0], 90)


def source_of(folder, files):
    write_files(folder, {str(n): data for n, data in enumerate(files)})
    return ip.from_files([folder / str(n) for n in range(len(files))])


@pytest.fixture
def jpegs(tmp_path):
    files = [encoded(noisy(171, 203), subsampling=each) for each in ("4:4:4", "4:2:2", "4:2:0")]
    files += [encoded(noisy(190, 161)[..., 0]), encoded(noisy(45, 70)), encoded(noisy(400, 330))]
    files.append(encoded(noisy(180, 180), restart_marker_rows=1))
    files += [encoded(noisy(120, 131), quality=q, optimize=own) for q in (3, 100) for own in (False, True)]
    for orientation in range(2, 9):
        (exif := Image.Exif())[0x0112] = orientation
        files.append(encoded(noisy(163, 190, orientation), exif=exif))
    return source_of(tmp_path, files)


@pytest.fixture
def in_python(monkeypatch):
    """The photos that the kernel left."""
    left, plain = [], warping.decode
    monkeypatch.setattr(
        warping, "decode", lambda photo, *given, **more: left.append(photo) or plain(photo, *given, **more)
    )
    return left


def assert_as_in_python(source, transform, in_python, monkeypatch, batch_size=96):
    """Returns how many photos the kernel left."""
    loader = ip.Loader(source, batch_size, transform=transform, sharding=ONE_DEVICE)
    batch, left = loader[1], len(in_python)
    hide_bytes_from_kernels(monkeypatch)
    assert_same(batch, loader[1])
    assert len(in_python) == left + batch_size
    return left


@pytest.mark.slow
@pytest.mark.parametrize("name", CHAINS)
def test_the_pixels_are_pythons(jpegs, name, in_python, monkeypatch):
    assert assert_as_in_python(jpegs, CHAINS[name], in_python, monkeypatch) == 0


@pytest.mark.parametrize("name", ["train", "antialiased"])
def test_real_photos_pixels_are_pythons(real_data, name, in_python, monkeypatch):
    source = ip.load(real_data / "imagenet-sample")
    assert assert_as_in_python(source, CHAINS[name], in_python, monkeypatch, len(source)) == 0


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("size", [5, 14, 61])
def test_a_view_is_not_marked_by_the_blocks_that_no_view_needs(
    jpegs, size, antialias, in_python, monkeypatch
):
    views = ip.views(image=(ip.random_resized_crop(size, scale=(0.03, 0.4), antialias=antialias), 2))
    assert assert_as_in_python(jpegs, views, in_python, monkeypatch) == 0


def test_other_photos_share_a_batch_with_jpegs(tmp_path, in_python, monkeypatch):
    progressive = encoded(noisy(180, 180), progressive=True)
    source = source_of(tmp_path, [encoded(noisy(60, 70)), encoded(noisy(60, 70), "PNG"), progressive])
    assert assert_as_in_python(source, CHAINS["train"], in_python, monkeypatch, 6) == 4


def test_a_crop_too_large_for_a_threads_scratch_is_still_decoded_by_the_kernel(
    tmp_path, in_python, monkeypatch
):
    source = source_of(tmp_path, [encoded(np.tile(noisy(150, 160), (10, 10, 1)))])
    assert assert_as_in_python(source, ip.random_crop(1400), in_python, monkeypatch, 2) == 0


def test_an_offset_that_points_outside_the_store_is_an_error(jpegs, monkeypatch):
    blobs = jpegs.columns["image"]._data
    spans = blobs._spans
    monkeypatch.setattr(blobs._access, "_verifier", None)  # as in version 1, which has no checksums
    monkeypatch.setattr(
        blobs, "_spans", lambda ids: (spans(ids)[0], spans(ids)[1] + 2**40, spans(ids)[2] + 2**40)
    )
    with pytest.raises(ip.DataError, match="Cannot decode"):
        ip.Loader(jpegs, 8, transform=CHAINS["train"], sharding=ONE_DEVICE)[0]


def test_planning_the_next_block_ahead_changes_no_photo(jpegs, monkeypatch):
    monkeypatch.setattr("input_pipeline.orders.order._ROWS_PER_BLOCK", 16 * 4)
    loader, other = (ip.Loader(jpegs, 4, transform=CHAINS["shrunk"], sharding=ONE_DEVICE) for _ in range(2))
    for step, batch in enumerate(loader.iterate(0, 20)):
        assert_same(batch, other[step])


@pytest.mark.parametrize("antialias", [False, True])
def test_a_store_and_a_users_object_shrink_unusual_jpegs_alike(tmp_path, antialias):
    factors = [(3, 1), (1, 1), (1, 1)], [(2, 2), (2, 1), (1, 2)], [(1, 4), (1, 1), (1, 1)]
    files = [with_sampling(170, 180, each) for each in factors]
    files += [encoded(noisy(170, 180))[:-2] + b"\1" * extra + b"\xff\xd9" for extra in (1, 50)]
    sources = source_of(tmp_path, files), ip.as_source([{"image": x} for x in files], mixed_sizes=True)
    resize = ip.resize(16, antialias=antialias)
    assert_same(*(ip.Loader(each, len(files), transform=resize, sharding=ONE_DEVICE)[0] for each in sources))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_half_gray_jpeg_in_a_users_object_is_refused_wherever_it_is_cropped(options):
    whole = encoded(noisy(170, 180), **options)
    examples = [{"image": whole}, {"image": whole[: len(whole) * 9 // 10] + b"\xff\xd9"}]
    with pytest.raises(ip.DataError, match="part of its picture is missing"):
        source = ip.as_source(examples, mixed_sizes=True)
        ip.Loader(source, 2, transform=ip.center_crop(8), sharding=ONE_DEVICE)[0]


def open_files():
    return len(list(Path("/dev/fd").iterdir()))


def kernel_threads():
    return [each for each in threading.enumerate() if each.name.endswith("_kernels")]


@pytest.mark.parametrize("ending", ["closed", "dropped", "exhausted"])
def test_threads_and_pipes_last_as_long_as_the_iterator(jpegs, ending):
    gc.collect()
    loader = ip.Loader(jpegs, 8, transform=CHAINS["train"], num_threads=3, sharding=ONE_DEVICE)
    others, files, batches = set(kernel_threads()), open_files(), loader.iterate(stop=6)
    seen = [set(kernel_threads()) - others for _ in range(5) if next(batches)]
    assert len(seen[0]) == 3 and seen == seen[:1] * 5
    if ending == "dropped":
        del batches
    else:
        batches.close() if ending == "closed" else list(batches)
    assert set(kernel_threads()) <= others and open_files() <= files


def test_more_threads_than_photos_give_the_same_batches(jpegs):
    few, many = (
        ip.Loader(jpegs, 80, transform=CHAINS["shrunk"], num_threads=n, sharding=ONE_DEVICE) for n in (1, 100)
    )
    for step, batch in enumerate(many.iterate(stop=10)):
        assert_same(batch, few[step])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_damage_gives_pixels_or_a_data_error(jpegs):
    counts = collections.Counter(mutations.outcomes(jpegs, 600))
    assert counts["the index", "pixels"] > 100 and counts["the JPEG", "DataError"] > 10


def test_a_thread_that_starts_after_ctrl_c_ends_by_itself(jpegs, monkeypatch):
    def interrupted(thread):
        late.append(thread)
        raise KeyboardInterrupt

    late, loader = [], ip.Loader(jpegs, 8, transform=CHAINS["train"], sharding=ONE_DEVICE)
    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", interrupted)
        loader[0]
    gc.collect()
    late[0].start()
    late[0].join(60)
    assert not late[0].is_alive()
