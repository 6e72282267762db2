import os
import socket
from pathlib import Path

import jax
import pytest
from hypothesis import settings

jax.config.update("jax_num_cpu_devices", 8)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own cache, and a mirror on a local port that refuses connections."""
    monkeypatch.setenv("INPUT_PIPELINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "default"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("INPUT_PIPELINE_MIRROR", f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield


@pytest.fixture
def real_data():
    if not os.environ.get("INPUT_PIPELINE_REAL_DATA"):
        pytest.skip("INPUT_PIPELINE_REAL_DATA does not name a folder of real data")
    return Path(os.environ["INPUT_PIPELINE_REAL_DATA"])
