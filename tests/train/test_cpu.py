"""JAX's compilation cache, whose programs can abort a run on several CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import compiling
from train import hosts
from train.cpu import avoid_cached_programs


@pytest.fixture
def cache(tmp_path):
    jax.config.update("jax_enable_compilation_cache", True)  # an earlier test may have trained
    compiling.configure(quick=True, cache=str(tmp_path / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    yield tmp_path / "compiled"
    jax.config.update("jax_enable_compilation_cache", True)


def is_kept(cache, work):
    rows = jax.device_put(np.ones(8, np.float32), hosts.by_rows())
    before = {*cache.glob("*")}
    jax.jit(work).lower(rows).compile()
    return {*cache.glob("*")} != before


@pytest.mark.parametrize(
    ("platform", "devices", "stays_on"), [("cpu", 2, False), ("cpu", 1, True), ("gpu", 2, True)]
)
def test_only_several_cpu_devices_lose_the_cache(cache, monkeypatch, caplog, platform, devices, stays_on):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    monkeypatch.setattr(jax, "device_count", lambda: devices)
    assert is_kept(cache, lambda rows: rows + 1)
    avoid_cached_programs()
    avoid_cached_programs()
    assert is_kept(cache, lambda rows: rows + 2) == stays_on
    assert caplog.text.count("compilation cache is now off") == (not stays_on)


def test_a_run_with_no_cache_is_not_warned(caplog):
    jax.config.update("jax_enable_compilation_cache", True)
    compiling.configure(quick=True, cache=None)
    avoid_cached_programs()
    assert "compilation cache" not in caplog.text


@pytest.mark.skipif(not compiling.IS_KNOWN_JAX, reason="On another JAX, training turns the tests' cache off.")
def test_the_tests_cache_no_program_with_a_collective_in_a_loop(cache):
    assert is_kept(cache, lambda rows: jax.lax.fori_loop(0, 3, lambda _, x: jnp.sin(x), rows).sum())
    assert not is_kept(cache, lambda rows: jax.lax.fori_loop(0, 3, lambda _, x: x / x.sum(), rows))
