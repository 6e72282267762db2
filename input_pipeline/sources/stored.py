"""Sources over columns, such as a store's."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.base import buckets
from input_pipeline.base.errors import DataError
from input_pipeline.base.schema import Info, Range
from input_pipeline.sources.labels import about_classes, is_plain
from input_pipeline.sources.source import Redescribed, Source
from input_pipeline.stores.columns import Column
from input_pipeline.stores.manifest import Layout, Manifest
from input_pipeline.stores.remote.cache import Caching
from input_pipeline.stores.remote.streaming import Remote
from input_pipeline.stores.store import Store, open_store, store_of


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
    has_label = "label" in info.fields.keys() - info.roles.keys()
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
