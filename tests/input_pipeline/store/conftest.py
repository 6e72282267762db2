import fsspec
import pytest

from benchmarks.streaming.server import serving


@pytest.fixture
def small_shards(monkeypatch):
    """Makes each piece four rows long, and each shard one piece."""
    monkeypatch.setattr("input_pipeline.store.writing._rows_per_shard", lambda *_: 1)
    monkeypatch.setattr("input_pipeline.store.writing._rows_per_piece", lambda _: 4)
    monkeypatch.setattr("input_pipeline.formats.image_contents._MOST_IMAGES_PER_PIECE", 4)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `server.folder / "b"` as gs://b, and makes readers give up on it quickly."""
    for name, value in {"_FIRST_PAUSE_SECONDS": 0.001, "_RETRY_SECONDS": 1}.items():
        monkeypatch.setattr(f"input_pipeline.store.client.{name}", value)
    with serving(tmp_path / "served") as server:
        for name, value in server.variables.items():
            monkeypatch.setenv(name, value)
        for protocol in ("gs", "gcs"):
            settings = {"token": "anon", "endpoint_url": server.variables["STORAGE_EMULATOR_HOST"]}
            monkeypatch.setitem(fsspec.config.conf, protocol, settings)
        yield server
