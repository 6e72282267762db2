"""A kernel is compiled once for a machine, whatever happens to the file that keeps it."""

import logging

import numpy as np
import pytest

from input_pipeline.native import binding
from tests.helpers import python


@pytest.fixture
def compiles(tmp_path, monkeypatch, caplog):
    """Calls a kernel as a new process would, and says whether it was compiled."""

    def call():
        caplog.clear()
        batches = np.array([[[1], [3]]], np.float32)
        binding.Kernel("normalize.blend_with_reverse")(batches, np.full((1, 2), 0.25, np.float32))
        assert batches.tolist() == [[[2.5], [1.5]]]
        return "Compiling the kernel" in caplog.text

    caplog.set_level(logging.INFO, binding.__name__)
    monkeypatch.setattr(binding, "_load", binding._load.__wrapped__)
    monkeypatch.setattr(
        binding, "_cache_folders", lambda: [tmp_path / "first/loops", tmp_path / "second/loops"]
    )
    return call


def test_a_damaged_file_is_compiled_again(compiles, tmp_path):
    assert [compiles(), compiles()] == [True, False]
    (file,) = tmp_path.rglob("*.kernel")
    file.write_bytes(file.read_bytes()[:-100])
    assert [compiles(), compiles()] == [True, False]


@pytest.mark.parametrize(("unwritable", "again"), [(["first"], False), (["first", "second"], True)])
def test_a_folder_that_cannot_be_written_is_passed_over(compiles, tmp_path, unwritable, again, caplog):
    for name in unwritable:
        (tmp_path / name).touch()
    assert [compiles(), compiles()] == [True, again] and ("Set NUMBA_CACHE_DIR" in caplog.text) is again


def test_a_strided_array_is_refused():
    with pytest.raises(TypeError, match="C-contiguous"):
        binding.Kernel("normalize.blend_with_reverse")(
            np.ones((1, 4, 2), np.float32)[:, ::2], np.ones((1, 2))
        )


@pytest.mark.slow
def test_it_compiles_where_the_users_own_numba_is_switched_off(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    program = f"""
import pathlib, numpy as np
from input_pipeline.native import binding
binding._cache_folders = lambda: [pathlib.Path({str(tmp_path)!r})]
binding.Kernel("normalize.blend_with_reverse")(rows := np.float32([[[1], [3]]]), np.float32([[0, 0]]))
import numba
print(rows.ravel(), numba.config.DISABLE_JIT)
"""
    assert python("-c", program).stdout == "[3. 1.] 1\n"
