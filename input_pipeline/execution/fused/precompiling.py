"""Compiling the usual loops when a store is prepared, so that no later first batch waits for Numba."""

import contextlib

import numpy as np

from input_pipeline.execution.fused.stages import AXIS, LOOPS
from input_pipeline.execution.photo_workers import PhotoWorkers, View
from input_pipeline.images.jpeg_index import cut
from input_pipeline.sources.source import Source
from input_pipeline.store.columns import ask_for
from input_pipeline.transforms.warp import Axis, Resampling

_PHOTOS_LOOKED_AT = 1000


def precompile(source: Source) -> None:
    """With the types that the stages pass. It starts no JAX backend."""
    images, picks, row = np.empty((0, 1, 1), np.uint8), np.empty(0, np.int64), np.empty(1, np.float32)
    out = np.empty(images.shape, np.float32)
    LOOPS["normalize"].address(images, picks, row, row, out)
    ask_for(images.ravel(), picks, picks)
    if not source.info.encoded:
        LOOPS["crop"].address(images, picks, np.empty((0, 2), AXIS), 1, row, row, out, images.ravel())
        return
    with contextlib.suppress(ValueError):  # for the photos that go through Python
        cut(b"", b"", (0, 0, 1, 1), (1, 1))
    photos = source.read(np.arange(min(len(source), _PHOTOS_LOOKED_AT)), ["image"])["image"]
    photos = photos[[photos["kind"].argmax()]]  # a JPEG, if there is one
    empty_crop, out = np.zeros((1, 1, 2, len(Axis._fields)), np.int64), np.empty((1, 1, 1, 3), np.uint8)
    with contextlib.closing(PhotoWorkers(1)) as workers:
        workers.warp_jpegs(
            photos, [View(empty_crop, [Resampling.NONE], out)], False, np.empty((2, 0), np.float32)
        )
