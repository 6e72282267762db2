"""The release's metadata files: text despite their .npy names, or real NumPy arrays of text."""

import io
import math
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from input_pipeline.base.errors import DataError


class Entry(NamedTuple):
    image: str  # relative to the level's folder
    label: int
    key: str  # TFDS orders by it
    where: str  # the file and line that say so


def parse_metadata(data: bytes, filename: str) -> Iterator[Entry]:
    lines = _array_lines(data, filename) if data.startswith(b"\x93NUMPY") else data.splitlines()
    if not data.strip():
        raise DataError(
            f"{filename} is empty, so its images would be left out and the splits would not be the "
            "benchmark's. Restore it, or delete it from the unpacked release to do without those images."
        )
    for number, raw in enumerate(lines, 1):
        line, where = raw.decode("utf-8-sig", errors="replace"), f"{filename}, line {number}"
        if not (columns := line.split()):
            continue
        image = PurePosixPath(*columns[:2])
        if len(columns) < 4 or columns[3] not in ("0", "1") or image.is_absolute() or ".." in image.parts:
            raise DataError(
                f"{where}: expected a folder, a file, an index and a label of 0 or 1, as in "
                f"'imgs/0 sample_0.png 0 1', but found {line[:80]!r}. Mend or remove the line."
            )
        yield Entry(str(image), int(columns[3]), f"{columns[0]}_{columns[1]}_{number}", where)


def _array_lines(data: bytes, filename: str) -> list[bytes]:
    """Reads the header itself, so that a false size allocates nothing and a pickle never runs."""
    try:
        file, npy = io.BytesIO(data), np.lib.format
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        )
        shape, fortran, dtype = read_header(file)
        if dtype.kind not in "SU" or len(shape) != 2 or 0 in shape:
            raise ValueError(f"it holds {dtype} of shape {shape}")
        table = np.frombuffer(file.read(), dtype, math.prod(shape)).reshape(
            shape, order="F" if fortran else "C"
        )
        return [" ".join(row).encode() for row in table.astype(str).tolist()]
    except Exception as error:  # NumPy's header parser raises many kinds
        raise DataError(f"{filename} is not a whole table of text: {error}. Replace it.") from None
