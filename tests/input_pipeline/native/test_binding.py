"""The binding loads the right library, and the kernels refuse arguments that do not fit together."""

import ctypes
import re
import shutil
import threading

import numpy as np
import pytest

from input_pipeline.io import resources
from input_pipeline.native import binding, build
from input_pipeline.native.binding import AXIS, Edit, Filter, Job, Workers

NO_SCALING = np.empty((2, 0), np.float32)


def flipping(side=8, out_side=None, pick=0, filter_=Filter.NONE, **changes):
    """A job that flips one square image, and its output."""
    image = np.arange(side * side * 3).astype(np.uint8).reshape(1, side, side, 3)
    axes, out = np.zeros((1, 1, 2), AXIS), np.zeros((1, out_side or side, side, 3), np.uint8)
    fields = {"box_length": side, "resized_length": side, "length": side, "stop": side}
    for name, value in (fields | {"offset": side - 1, "sign": -1} | changes).items():
        axes[name] = value
    warps = np.zeros(3, np.uint8), axes, np.array([filter_]), NO_SCALING, out
    return Job("warp_arrays", 1, image, np.array([pick]), side, side, *warps), image, out


def test_a_kernel_writes_its_output():
    job, image, out = flipping()
    job.run()
    np.testing.assert_array_equal(out, image[:, ::-1, ::-1])


@pytest.mark.parametrize(
    "fault",
    [
        {"pick": 1},
        {"pick": -1},
        {"out_side": 7},
        {"filter_": 99},
        {"filter_": Filter.EXACT},
        {"box_start": 1},
        {"box_start": -1},
        {"box_length": 0},
        {"resized_length": 9},
        {"stop": 9},
        {"first": -1},
        {"offset": 8},
        {"offset": 6},
        {"sign": -2},
    ],
    ids=str,
)
def test_a_warp_that_would_leave_its_arrays_is_refused(fault):
    job, _, out = flipping(**fault)
    with pytest.raises(ValueError, match="warp_arrays refused"):
        job.run()
    assert not out.any()


def test_an_unknown_edit_and_a_wrong_size_are_refused():
    image, fill = np.ones((1, 4, 4, 3), np.uint8), np.zeros(3, np.uint8)
    assert Job("edit_image", image, 4, 4, fill, Edit.GRAY.rows(1)).attempt()
    assert not Job("edit_image", image, 4, 5, fill, Edit.GRAY.rows(1)).attempt()
    assert not Job("edit_image", image, 4, 4, fill, Edit.GRAY.rows(1) + 1).attempt()
    assert not Job("edit_image", image, 4, 4, fill, Edit.GRAY.rows(1)).attempt(item=1)


def test_a_strided_array_is_refused():
    with pytest.raises(TypeError, match="C-contiguous"):
        Job("mixup", 2, np.ones((2, 4), np.float32)[:, ::2], np.ones(2, np.float32))


def test_an_item_that_needs_more_scratch_gets_it_within_the_budget(monkeypatch):
    sizes, plain = [], resources.room_to_decode
    monkeypatch.setattr(resources, "room_to_decode", lambda size: sizes.append(size) or plain(size))
    image = np.random.RandomState(0).randint(0, 256, (1, 1200, 1200, 3), np.uint8)
    moved, one_to_the_left = image.copy(), Edit.MOVE_NEAREST.rows(1, 1, 0, 1, 0, 1, 0)
    Workers(2).run(Job("edit_image", moved, 1200, 1200, np.zeros(3, np.uint8), one_to_the_left), 1)
    np.testing.assert_array_equal(moved[:, :, :-1], image[:, :, 1:])
    assert len(sizes) == 1 and resources.LEAST_COUNTED < sizes[0] < 3 * image.size


def test_a_job_with_no_items_returns():
    assert Workers(2).attempt(flipping()[0], 0) == []


def test_no_helper_goes_on_after_a_failure_has_been_raised():
    caller, helper_is_busy, may_finish, finished = (
        threading.get_ident(),
        threading.Event(),
        threading.Event(),
        [],
    )

    def job(number):
        if threading.get_ident() == caller:
            helper_is_busy.wait(60)
            threading.Timer(0.05, may_finish.set).start()
            raise KeyError
        helper_is_busy.set()
        may_finish.wait(60)
        finished.append(number)

    with pytest.raises(KeyError):
        Workers(2).run_python(job, range(10))
    assert finished


def test_python_and_c_agree_on_their_codes():
    source = "".join(path.read_text() for path in build.FOLDER.glob("*.[ch]"))

    def names(kind, name):
        return re.findall(
            r"(\w+)\s*(?:[,;]|$)", re.search(rf"typedef {kind} {{([^}}]*)}} {name};", source)[1]
        )

    assert names("enum", "Filter") == [each.name.replace("NONE", "NO_FILTER") for each in Filter]
    assert names("enum", "EditKind") == [each.name for each in Edit]
    assert names("struct", "Axis") == list(AXIS.names)
    for name in ("ROTATION_BITS", "BLUR_BITS"):
        assert f"{name} = {getattr(binding, name)}" in source


def test_bytes_are_found_in_any_buffer():
    array = np.arange(5, dtype=np.uint8)
    objects = np.array([b"abc", None, memoryview(array)[2:], bytearray(b"z")], object)
    found = binding.find_bytes(objects)
    assert [ctypes.string_at(*row) for row in found.tolist()] == [b"abc", b"", b"\2\3\4", b"z"]
    with pytest.raises(TypeError, match="bytes-like"):
        binding.find_bytes(np.array(["text"], object))


def test_a_library_that_is_older_than_its_sources_is_not_used(tmp_path, monkeypatch):
    monkeypatch.delenv("INPUT_PIPELINE_KERNELS", raising=False)
    monkeypatch.setattr(build, "FOLDER", shutil.copytree(build.FOLDER, tmp_path / "native"))
    assert build.library_paths()
    (build.FOLDER / "resize.c").write_text("// changed")
    monkeypatch.setattr(binding, "_LIBRARIES", build.library_paths())
    with pytest.raises(ImportError, match=r"have changed since.*pip install --editable"):
        binding.library.__wrapped__()


def test_a_checkout_uses_the_libraries_of_an_install_of_the_same_sources(tmp_path, monkeypatch):
    installed = shutil.copytree(build.library_paths()[0].parent, tmp_path / "site/input_pipeline/native")
    checkout = shutil.copytree(installed, tmp_path / "checkout", ignore=shutil.ignore_patterns("kernels-*"))
    monkeypatch.setattr(build, "FOLDER", checkout)
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert {path.parent for path in build.library_paths()} == {installed}


@pytest.mark.parametrize("has_avx2", [False, True])
def test_the_processor_chooses_the_library(has_avx2, monkeypatch):
    class Library(ctypes.CDLL):
        def has_avx2(self):
            return has_avx2

    monkeypatch.delenv("INPUT_PIPELINE_KERNELS", raising=False)
    monkeypatch.setattr(ctypes, "CDLL", Library)
    expected = build.BuildTarget.here().processors[-1 if has_avx2 else 0]
    assert expected in binding.library.__wrapped__()._name
