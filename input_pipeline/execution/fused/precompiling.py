"""Compiling the usual loops when a store is prepared, so that no later first batch waits for Numba."""

import numpy as np

from input_pipeline.execution.fused import kernels
from input_pipeline.execution.fused.stages import AXIS
from input_pipeline.photos.decode import decode
from input_pipeline.photos.photo import unstacked
from input_pipeline.sources.source import Source

_PHOTOS_LOOKED_AT = 1000


def precompile(source: Source) -> None:
    """Calls each with no rows, and with the types that the stages pass. It starts no JAX backend."""
    images, picks, row = np.empty((0, 1, 1), np.uint8), np.empty(0, np.int64), np.empty(1, np.float32)
    images.flags.writeable = False
    out = np.empty(images.shape, np.float32)
    kernels.normalize(images, picks, row, row, out)
    if not source.info.encoded:
        kernels.crop(images, picks, np.empty((0, 2), AXIS), 1, row, row, out)
        return
    photos = source.read(np.arange(min(len(source), _PHOTOS_LOOKED_AT)), ["image"])["image"]
    for photo in unstacked(photos[photos["index_at"] > 0][:1]):
        decode(photo, (0, 0, 1, 1))
