"""Sources over arrays, in memory or memory-mapped."""

import dataclasses
import functools
import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.hashing import digest_of
from input_pipeline.io import buckets
from input_pipeline.schema import (
    UNLABELLED,
    DataError,
    Field,
    Info,
    LabelMapField,
    Range,
    checked_range,
    fields_of,
)
from input_pipeline.sources.classes import about_classes, is_plain
from input_pipeline.sources.fields import check_finite, standard_fields
from input_pipeline.sources.roles import Roles, checked_roles, described
from input_pipeline.sources.source import Redescribed, Source
from input_pipeline.store.columns import ArrayColumn, Column
from input_pipeline.store.format import Layout, Manifest
from input_pipeline.store.ranges import Caching
from input_pipeline.store.reading import Store, open_store, store_of
from input_pipeline.store.remote import Remote

# Sources over columns, such as a store's.


class ColumnSource(Source):
    """With `reopen`, it reaches another process, such as one of Grain's workers, as that call."""

    def __init__(self, columns: Mapping[str, Column], info: Info, digest: str, reopen: Any = None) -> None:
        super().__init__(len(next(iter(columns.values()))), info)
        self.columns, self._known_digest, self._reopen = columns, digest, reopen

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (self._reopen, ()) if self._reopen else super().__reduce_ex__(protocol)

    def read(self, ids: np.ndarray, fields: Sequence[str], leave: Collection[str] = ()) -> dict[str, Any]:
        return {k: self.columns[k].pick(ids) if k in leave else self.columns[k].read(ids) for k in fields}

    def fetch_ahead(self, ids: np.ndarray, fields: Sequence[str]) -> object:
        return [self.columns[name].fetch_ahead(ids) for name in fields]

    def bounds(self, name: str) -> tuple[int, int] | None:
        return self.columns[name].bounds

    def photo_sizes(self, ids: np.ndarray) -> np.ndarray | None:
        return self.columns["image"].photo_sizes(ids)

    def _digest(self) -> str:
        return self._known_digest


def stored_source(path: Path, *, stamp: str | None = None) -> ColumnSource:
    """Raises DataError if the store is damaged, or was made from an input with another `stamp`."""
    columns, info, digest = _with_classes(open_store(path, stamp=stamp))
    return ColumnSource(columns, info, digest, functools.partial(_reopened, path, digest, info.label_names))


class StreamedSource(ColumnSource):
    """A store that is read in place from a bucket. Wherever it is unpickled, it is this very store."""

    def __init__(self, address: str, manifest: Manifest, layout: Layout, caching: Caching | None) -> None:
        self._remote = Remote(folder := buckets.local_path(address), manifest, layout, caching)
        reopen = functools.partial(StreamedSource, address, manifest, layout, caching)
        super().__init__(*_with_classes(store_of(folder, manifest, layout, self._remote)), reopen)

    @property
    def remotes(self) -> Sequence[Remote]:
        return [self._remote]


def _with_classes(store: Store) -> Store:
    columns, info, _ = store
    # Release 0.1 counted the classes only of bare integers.
    has_label = "label" in info.fields.keys() - info.kinds.keys()
    if info.num_classes is None and has_label and not is_plain(info.fields["label"]):
        classes = about_classes(columns["label"].read(np.arange(len(columns["label"]))), None)
        info = dataclasses.replace(info, **classes)
    return store._replace(info=info)


def with_pixel_range(source: Source, pixel_range: Range | None) -> Source:
    """It is no part of the content, so another range needs no other store."""
    if pixel_range is None:
        return source
    if source.info.encoded:
        raise ValueError(f"{source.info.name} is stored as 8-bit photos, on 0 to 255. Leave out pixel_range.")
    if (image := source.info.fields.get("image")) and image.dtype == np.uint8 and pixel_range[1] > 255:
        raise ValueError(
            f"{source.info.name}'s images are uint8, which cannot reach {pixel_range[1]}. Leave out "
            "pixel_range, or give deeper images as arrays."
        )
    return Redescribed(source, dataclasses.replace(source.info, pixel_range=pixel_range))


def _reopened(path: Path, digest: str, label_names: Mapping[str, Sequence[str]]) -> ColumnSource:
    source = stored_source(path)
    if (source.digest, source.info.label_names) != (digest, label_names):
        raise DataError(
            f"The store {path} has been rebuilt from other data since this source was pickled. "
            "Load it again, or use source.save for a copy that does not change."
        )
    return source


# Sources over arrays, in memory or memory-mapped.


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
    for name in (name for name, role in info.kinds.items() if role is LabelMapField):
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
