"""Sources over arrays, in memory or memory-mapped."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from input_pipeline.base.hashing import digest_of
from input_pipeline.base.schema import UNLABELLED, Field, Info, Range, Role, checked_range, fields_of
from input_pipeline.sources.fields import check_finite, standard_fields
from input_pipeline.sources.labels import about_classes
from input_pipeline.sources.roles import Roles, checked_roles, described
from input_pipeline.sources.source import Source
from input_pipeline.sources.stored import ColumnSource
from input_pipeline.stores.columns import ArrayColumn

_BYTES_PER_HASH_UPDATE = 1 << 24


def from_arrays(
    arrays: Mapping[str, Any],
    *,
    class_names: Sequence[str] | None = None,
    pixel_range: Range | None = None,
    roles: Roles | None = None,
) -> Source:
    """A source over arrays of equal length. They are not copied, so leave them unchanged.

    Args:
        arrays: Field name to array. "image" is (N, H, W, C) or (N, H, W), of uint8, uint16, int16,
            float16 or float32.
        class_names: The names of "label"'s classes. By default the largest label sets their number;
            labels that are words are sorted.
        pixel_range: The values of black and white, such as (0, 4095). Unless the images are uint8,
            `normalize` and `color_jitter` need it.
        roles: The other fields that move with the image: `{"segmentation": "label_map"}`. A "label_map"
            is never blended, and is padded with 255; if it holds only 0 and 255, those are the classes 0
            and 1. An "image" is resized as the image is.
    """
    if not isinstance(arrays, Mapping) or not arrays:
        raise ValueError("from_arrays takes a dict of arrays, such as {'image': x, 'label': y}.")
    columns = standard_fields(arrays)
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"Every array needs one row for each example, but their lengths are {lengths}.")
    if "image" in columns and len(columns["image"]):
        check_finite(columns["image"][:1] if columns["image"].strides[0] == 0 else columns["image"])
    classes = about_classes(columns.get("label"), class_names)
    info = Info(
        "arrays", fields_of(columns), origin="memory", pixel_range=checked_range(pixel_range), **classes
    )
    info = described(info, checked_roles(roles))
    for name in (name for name, role in info.roles.items() if role is Role.LABEL_MAP):
        columns[name] = _as_classes(columns[name])
    return ArraySource(columns, info)


def _as_classes(masks: np.ndarray) -> np.ndarray:
    """Returns masks that hold only 0 and 255 as the classes 0 and 1, and any others as they are."""
    has_white = False
    for chunk in _chunks(masks):
        is_white = chunk == UNLABELLED
        if (is_white != (chunk != 0)).any():
            return masks
        has_white |= bool(is_white.any())
    return (masks != 0).astype(masks.dtype) if has_white else masks


class ArraySource(ColumnSource):
    """Its digest is worked out only when it is asked for."""

    def __init__(
        self, arrays: Mapping[str, np.ndarray | ArrayColumn], info: Info, reopen: Any = None
    ) -> None:
        columns = {k: v if isinstance(v, ArrayColumn) else ArrayColumn(v) for k, v in arrays.items()}
        super().__init__(columns, info, "", reopen)
        self._arrays = {name: column.array for name, column in columns.items()}

    def _digest(self) -> str:
        return content_digest(self.info.fields, {k: column_hash(v) for k, v in self._arrays.items()})


def content_digest(fields: Mapping[str, Field], hashes: Mapping[str, str]) -> str:
    return digest_of({name: [f.shape, f.dtype.str, hashes[name]] for name, f in fields.items()})


def column_hash(column: np.ndarray) -> str:
    hasher = hashlib.sha256()
    for chunk in _chunks(column):
        hasher.update(repr(chunk.tolist()).encode() if chunk.dtype.hasobject else chunk.tobytes())
    return hasher.hexdigest()


def _chunks(column: np.ndarray) -> Iterable[np.ndarray]:
    rows = max(1, _BYTES_PER_HASH_UPDATE // max(1, column[:1].nbytes))
    return (column[start : start + rows] for start in range(0, len(column), rows))
