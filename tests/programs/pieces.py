"""A piece for Beam's workers, which import it."""

import os

import numpy as np

from input_pipeline.store.shards import Chunk


def failing_once(source, rows, folder, fails):
    (folder / f"process-{os.getpid()}").touch()
    if fails and not (folder / "failed").exists():
        (folder / "failed").touch()
        raise ConnectionError("a passing fault")
    return Chunk(source.read(np.asarray(rows), list(source.info.fields)))
