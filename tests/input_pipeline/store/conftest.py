import pytest


@pytest.fixture
def small_shards(monkeypatch):
    """Makes each piece four rows long, and each shard one piece."""
    monkeypatch.setattr("input_pipeline.store.writing._rows_per_shard", lambda *_: 1)
    monkeypatch.setattr("input_pipeline.store.copying._rows_per_piece", lambda _: 4)
    monkeypatch.setattr("input_pipeline.formats.image_contents._MAX_IMAGES_PER_PIECE", 4)
