"""Sources whose fields are columns: a user's arrays, a store on disk, or a store in a bucket."""

import dataclasses
import functools
import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from input_pipeline.hashing import digest_of
from input_pipeline.io.paths import AnyPath
from input_pipeline.schema import (
    UNLABELLED,
    DataError,
    Field,
    Info,
    LabelMapField,
    Range,
    Rows,
    TextListField,
    checked_range,
    fields_of,
    text_lists,
)
from input_pipeline.sources.boxes import box_rows, checked_format, split_boxes
from input_pipeline.sources.classes import infer_classes, may_be_string_label
from input_pipeline.sources.fields import check_finite, standard_fields
from input_pipeline.sources.roles import Roles, checked_roles, info_with_kinds
from input_pipeline.sources.source import Source, WithInfo
from input_pipeline.store.columns import ArrayColumn, Column, Layout
from input_pipeline.store.format import Manifest, parsed
from input_pipeline.store.ranges import Caching
from input_pipeline.store.reading import Store, mapped_store, open_store, store_of
from input_pipeline.store.remote import Remote, read_manifest
from input_pipeline.store.staging import bytes_to_hash

if TYPE_CHECKING:
    from upath import UPath

_BYTES_PER_CHUNK = 1 << 24


def from_arrays(
    arrays: Mapping[str, Any],
    *,
    class_names: Sequence[str] | None = None,
    pixel_range: Range | None = None,
    roles: Roles | None = None,
    box_format: str | None = None,
    keypoint_names: Sequence[str] | None = None,
) -> Source:
    """Returns a source that reads from arrays of equal length.

    The arrays are not copied, so do not change them afterwards.

    Args:
        arrays: An array for each field, in memory or memory-mapped. `"image"` has the shape `(N, H, W, C)` or
            `(N, H, W)` and the dtype uint8, uint16, int16, float16 or float32. It may also be a list of
            Pillow images of one size. A field such as `"caption"` may have a list of any number of strings
            for each example, which is read as a tuple. `"boxes"` has an array of shape `(n, 4)` for each
            example, and `"box_labels"` and `"keypoints"` have a value for each box.
        class_names: The names of the classes of `"label"`. By default, the largest integer label sets the
            number of classes, and string labels are numbered in sorted order. If there is no `"label"`, these
            name the classes of `"box_labels"`.
        pixel_range: The values of black and white, such as `(0, 4095)`. `normalize` and `color_jitter` need
            it unless the images are uint8.
        roles: How other fields follow the image under geometric transforms, such as
            `{"segmentation": "label_map"}`. The roles are `"label_map"`, `"image"`, `"value_map"`,
            `"tensor"`, `"boxes"` and `"keypoints"`. If label maps hold only 0 and 255, those values become
            the classes 0 and 1.
        box_format: What the four numbers of a box mean, as for `load`. The default is `"xyxy"`.
        keypoint_names: The names of the keypoints. A horizontal flip swaps the keypoints whose names differ
            only in `left` and `right`.

    Raises:
        ValueError: If the arrays differ in length, or if a field has an unusable name, shape or dtype.
        DataError: If an image is not finite, a label is not among `class_names`, or a box is bad.

    Example:
        source = ip.from_arrays({"image": np.zeros((10, 28, 28), np.uint8), "label": np.arange(10)})
    """
    if not isinstance(arrays, Mapping) or not arrays:
        raise ValueError("from_arrays takes a dict of arrays, such as {'image': x, 'label': y}.")
    box_format = checked_format(box_format)
    arrays, per_box, kinds = split_boxes(arrays, checked_roles(roles), box_format)
    columns, box_names = standard_fields(arrays), dict[str, Sequence[str]]()
    if per_box or box_format:
        count = len(next(iter((columns or per_box).values())))
        sizes = [columns["image"].shape[1:3] if "image" in columns else None] * count
        names, class_names = (None, class_names) if "label" in columns else (class_names, None)
        rows, box_names = box_rows(per_box, sizes, box_format, names, keypoint_names)
        columns |= rows
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"Every array needs one row for each example, but their lengths are {lengths}.")
    if "image" in columns and len(columns["image"]):
        is_broadcast = columns["image"].strides[0] == 0
        check_finite(columns["image"][:1] if is_broadcast else columns["image"])
    classes = infer_classes(columns.get("label"), class_names)
    classes["label_names"] |= box_names
    pixel_range = checked_range(pixel_range)
    info = Info("arrays", fields_of(columns), origin="memory", pixel_range=pixel_range, **classes)
    info = info_with_kinds(info, kinds)
    for name, field in info.fields.items():
        if isinstance(field, LabelMapField):
            columns[name] = binary_masks_as_classes(columns[name])
    given = {"source_id" if name == "id" else name: values for name, values in arrays.items()}
    lists = {name: given[name] for name, field in info.fields.items() if isinstance(field, TextListField)}
    return ArraySource(columns, info, given_lists=lists)


def box_source(rows: Rows, label_names: Mapping[str, Sequence[str]]) -> "ArraySource":
    """Returns a source over the result of `box_rows`."""
    return ArraySource(rows, Info("arrays", fields_of(rows), label_names=label_names))


def binary_masks_as_classes(masks: np.ndarray) -> np.ndarray:
    """Returns masks that hold only 0 and 255 as the classes 0 and 1, and any others as they are."""
    has_white = False
    for chunk in _chunks(masks):
        is_white = chunk == UNLABELLED
        if (is_white != (chunk != 0)).any():
            return masks
        has_white |= bool(is_white.any())
    return (masks != 0).astype(masks.dtype) if has_white else masks


def with_pixel_range(source: Source, pixel_range: Range | None) -> Source:
    """Returns the source with this pixel range. The range is not content, so the store and digest stay."""
    if pixel_range is None:
        return source
    if source.info.encoded:
        raise ValueError(f"{source.info.name} is stored as 8-bit photos, on 0 to 255. Leave out pixel_range.")
    image = source.info.fields.get("image")
    if image and image.dtype == np.uint8 and pixel_range[1] > 255:
        raise ValueError(
            f"{source.info.name}'s images are uint8, which cannot reach {pixel_range[1]}. Leave out "
            "pixel_range, or give high-bit-depth images as arrays. A depth map goes to from_arrays, with the "
            "role 'value_map'."
        )
    return WithInfo(source, dataclasses.replace(source.info, pixel_range=pixel_range))


class ColumnSource(Source):
    """A source that has a `Column` for each field.

    Args:
        columns: The columns, which have equal lengths.
        info: What the columns hold.
        digest: The source's digest.
        reopen: A function that opens this source again. If it is given, it is pickled instead of the data
            when the source goes to another process, such as one of Grain's workers.
    """

    def __init__(self, columns: Mapping[str, Column], info: Info, digest: str, reopen: Any = None) -> None:
        super().__init__(len(next(iter(columns.values()))), info)
        self.columns = columns
        self._known_digest = digest
        self._reopen = reopen

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (self._reopen, ()) if self._reopen else super().__reduce_ex__(protocol)

    def read(self, ids: np.ndarray, fields: Sequence[str], leave: Collection[str] = ()) -> dict[str, Any]:
        columns = self.columns
        return {
            name: columns[name].pick(ids) if name in leave else columns[name].read(ids) for name in fields
        }

    def fetch_ahead(self, ids: np.ndarray, fields: Sequence[str]) -> object:
        return [self.columns[name].fetch_ahead(ids) for name in fields]

    def bounds(self, name: str) -> tuple[int, int] | None:
        return self.columns[name].bounds

    def photo_sizes(self, ids: np.ndarray) -> np.ndarray | None:
        return self.columns["image"].photo_sizes(ids)

    def _digest(self) -> str:
        return self._known_digest


class ArraySource(ColumnSource):
    """A source over arrays, which are hashed only when the digest is first needed.

    `given_lists` has the lists of texts as the user gave them, which is the form that the digest covers.
    """

    def __init__(
        self,
        arrays: Mapping[str, np.ndarray | ArrayColumn],
        info: Info,
        reopen: Any = None,
        given_lists: Mapping[str, Any] | None = None,
    ) -> None:
        columns = {k: v if isinstance(v, ArrayColumn) else ArrayColumn(v, k) for k, v in arrays.items()}
        super().__init__(columns, info, "", reopen)
        self._arrays = {name: column.array for name, column in columns.items()}
        self._given_lists = given_lists or {}

    def _digest(self) -> str:
        texts = {name: texts_to_hash(name, values) for name, values in self._given_lists.items()}
        hashes = {name: column_hash(column, name) for name, column in (self._arrays | texts).items()}
        return content_digest({**self.info.fields, **fields_of(texts)}, hashes)


class StoreSource(ColumnSource):
    """A source over a store. `reopen` is as for `ColumnSource`."""

    def __init__(self, store: Store, reopen: Any = None) -> None:
        store = _with_class_count(store)
        super().__init__(store.columns, store.info, store.digest, reopen)
        self.fingerprint, self._labels_digest = store.fingerprint, store.labels_digest

    @property
    def labels_digest(self) -> str | None:
        return self._labels_digest


class StreamedSource(StoreSource):
    """A store that is streamed from a bucket. It pickles with its manifest, so a copy reads this store."""

    def __init__(self, folder: "UPath", manifest: Manifest, layout: Layout, caching: Caching | None) -> None:
        self._remote = Remote(folder, manifest, layout, caching)
        reopen = functools.partial(StreamedSource, folder, manifest, layout, caching)
        super().__init__(store_of(folder, manifest, layout, self._remote), reopen)

    @property
    def remotes(self) -> Sequence[Remote]:
        return [self._remote]


def source_of_manifest(folder: AnyPath, manifest: bytes) -> StoreSource:
    """Opens the store that a manifest describes, even if that is not yet published. A bucket is streamed."""
    if isinstance(folder, Path):
        return StoreSource(mapped_store(folder, parsed(manifest, folder)))
    return StreamedSource(folder, *read_manifest(folder, manifest), None)


def stored_source(path: Path, *, stamp: str | None = None) -> StoreSource:
    """Opens a store on disk.

    Raises:
        DataError: If the store is damaged, or was made from an input with another `stamp`.
    """
    store = open_store(path, stamp=stamp)
    return StoreSource(store, functools.partial(_reopen_store, path, store.fingerprint))


def _reopen_store(path: Path, fingerprint: str) -> StoreSource:
    source = stored_source(path)
    if source.fingerprint != fingerprint:
        raise DataError(
            f"The store {path} has been rebuilt from other data since this source was pickled. "
            "Load it again, or use source.save for a copy that does not change."
        )
    return source


def _with_class_count(store: Store) -> Store:
    """Counts the classes if the manifest has no count, although the labels are classes."""
    columns, info = store.columns, store.info
    label = info.fields.get("label")
    if info.num_classes is not None or label is None:
        return store
    is_boolean = label.shape == () and label.dtype == bool
    is_column = label.shape == (1,) and label.dtype.kind in "iub"
    if not (is_boolean or is_column or may_be_string_label(label)):
        return store
    labels = columns["label"].read(np.arange(len(columns["label"])))
    return store._replace(info=dataclasses.replace(info, **infer_classes(labels, None)))


def content_digest(fields: Mapping[str, Field], hashes: Mapping[str, str]) -> str:
    """Returns the digest of some fields, given the hash of each one's values."""
    return digest_of({name: [field.shape, field.dtype.str, hashes[name]] for name, field in fields.items()})


def texts_to_hash(name: str, lists: Any) -> np.ndarray:
    """Returns lists of texts as a digest covers them: as NumPy stacks them if it can, and else as tuples."""
    try:
        return np.asarray(lists)
    except ValueError:  # The lists differ in length.
        return text_lists(name, lists)


def column_hash(column: np.ndarray, name: str = "") -> str:
    """Returns the SHA-256 of an array's values, which it reads a chunk at a time."""
    hasher = hashlib.sha256()
    for chunk in _chunks(column):
        hasher.update(bytes_to_hash(chunk, name) if chunk.dtype.hasobject else chunk.tobytes())
    return hasher.hexdigest()


def _chunks(column: np.ndarray) -> Iterable[np.ndarray]:
    rows = max(1, _BYTES_PER_CHUNK // max(1, column[:1].nbytes))
    return (column[start : start + rows] for start in range(0, len(column), rows))
