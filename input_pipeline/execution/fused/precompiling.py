"""Compiling the usual loops when a store is prepared, so that no later first batch waits for Numba."""

import numpy as np

from input_pipeline.execution.fused import kernels
from input_pipeline.photos.decode import FORM, Form, decode
from input_pipeline.sources.source import Source


def precompile(source: Source) -> None:
    """Calls each with no rows, and with the types that `fused.program` passes. It starts no JAX backend."""
    images, picks, row = np.empty((0, 1, 1), np.uint8), np.empty(0, np.int64), np.empty(1, np.float32)
    images.flags.writeable = False
    out = np.empty(images.shape, np.float32)
    kernels.normalize(images, picks, row, row, out)
    if not source.info.encoded:
        kernels.crop(images, picks, np.empty((0, 2, 7), np.int32), 1, row, row, out)
        return
    photo = source._read(source._column(FORM)[:, 3].argmax(axis=0, keepdims=True), ["image", FORM])
    decode(photo["image"][0], Form(*photo[FORM][0].tolist()), (0, 0, 1, 1))
