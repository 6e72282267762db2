"""Sources that read from a user's own indexable object, such as a Grain, TFDS or Hugging Face data set.

Nothing is copied ahead. The fields are inferred from a few examples, and every other example is checked
against them when it is read. None of those packages is imported.
"""

import contextlib
import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from input_pipeline.hashing import digest_of
from input_pipeline.images.check import file_pixels
from input_pipeline.images.decode import decode
from input_pipeline.images.masks import (
    Mask,
    MaskCoding,
    Palette,
    checked_palette,
    class_names_in,
    infer_coding,
    open_mask,
    spread_first,
)
from input_pipeline.images.photo import Photo, stacked
from input_pipeline.io.resources import progress_bar, ranges
from input_pipeline.schema import (
    ANY_LABEL_MAP,
    ANY_PHOTO,
    BOX_LABELS,
    BOXES,
    DataError,
    Field,
    Info,
    Kind,
    LabelMapField,
    Range,
    Rows,
    TextListField,
    cast_for_batch,
    checked_range,
    field_of,
    fields_of,
    is_extension,
    is_text_list,
    text_lists,
    unknown_name,
)
from input_pipeline.sources.arrays import column_hash, content_digest, texts_to_hash, with_pixel_range
from input_pipeline.sources.boxes import checked_format
from input_pipeline.sources.classes import infer_classes, may_be_string_label
from input_pipeline.sources.derived import with_boxes
from input_pipeline.sources.fields import (
    FILE_TYPES,
    USE_ONE_SIZE,
    FileWithoutExif,
    as_photo,
    has_text_lists,
    image_field,
    image_photo,
    image_pixels,
    label_map_classes,
    paired_pixels,
    standard_fields,
)
from input_pipeline.sources.object_boxes import declared_classes, read_boxes
from input_pipeline.sources.roles import Roles, checked_roles, field_for, info_with_kinds, with_roles
from input_pipeline.sources.source import Source

_EXAMPLES_IN_DIGEST = 64
# Where a label cannot be read without its image, `labels_digest` reads this many small or large examples.
_SMALL_EXAMPLES_WITH_LABELS, _LARGE_EXAMPLES_WITH_LABELS, _SMALL_EXAMPLE_BYTES = 100_000, 10_000, 16 << 10
_LABELS_PER_READ = 1024
_EXAMPLES_TO_SAMPLE = 8
_SLOW_SCAN_EXAMPLES = 10_000  # Reading more than this to find the class names deserves a warning.
_MUTABLE_TYPES = (Image.Image, bytearray, memoryview, list)

_log = logging.getLogger(__name__)


def as_source(
    obj: Any,
    *,
    class_names: Sequence[str] | None = None,
    digest: str | None = None,
    mixed_sizes: bool | None = None,
    pixel_range: Range | None = None,
    image: str | None = None,
    label: str | None = None,
    roles: Roles | None = None,
    palette: Mapping[str, Any] | None = None,
    box_format: str | None = None,
    keypoint_names: Sequence[str] | None = None,
) -> Source:
    """Returns a source that reads from any object with `__len__` and `__getitem__`, without copying it.

    Use it for data that is too large to copy into a store, such as a Grain source, a Hugging Face
    `datasets.Dataset`, or `tfds.data_source(...)` on ArrayRecord files.

    Examples are not checked in advance. A bad example raises an error with its index when a batch needs it.
    The object may reuse its buffers. A loader reads it on one thread by default, so raise the loader's
    `num_threads` if the object is thread-safe.

    **Images** may be arrays, Pillow images or the bytes of image files, and may differ in size.

    - A file is decoded only when its pixels are needed. Its EXIF orientation is applied, except in TFDS data.
    - Images of mixed sizes are treated as encoded images, so a file is decoded only as far as the crop needs.
      They must be uint8, and grayscale or RGB.
    - Images of one size give the same batches as `from_arrays` would. Those of 3 MiB or more, which is an RGB
      megapixel, are cropped one at a time if a batch of them would exceed 128 MiB.
    - Large examples are read a few at a time, within the decoding memory budget.

    **A `datasets.Dataset`** may have decoding turned on or off, and is faster with it off. Its `Image` column
    becomes `"image"`. Its `ClassLabel` column becomes `"label"` and gives the class names. With
    `pixel_range`, its image files keep their bit depth.

    **Saved positions** identify the object by its length, 64 evenly spaced examples and its labels. The
    labels are read once for this purpose:

    - For a list, a `datasets.Dataset`, or an object with `targets` as in torchvision, all labels are covered.
    - For any other object, up to 10,000 evenly spaced labels are covered. The limit is 100,000 if its
      examples are arrays of at most 16 KiB.

    Args:
        obj: The data set. For an integer index it must return a dict or an `(image, label)` pair, and always
            the same one. If it has `__getitems__`, many examples are read in one call.
        class_names: The names of the classes of `"label"`. TFDS and `datasets` provide their own. If the
            labels are strings and this is not given, every example is read once to find them.
        digest: A name for this version of the data, such as `"v2"`. Saved positions then use it, and nothing
            is read to identify the object. You must change the name whenever the data changes.
        mixed_sizes: Whether the images differ in size. The default is what TFDS declares, or else what a
            sample of eight examples shows.
        pixel_range: The values of black and white, as for `from_arrays`.
        image: The column of a `datasets.Dataset` that holds the images. It is required if several could.
        label: The column of a `datasets.Dataset` that holds the labels, or `""` for none. It is required if
            several could.
        roles: The roles of other fields, as for `from_arrays`. Paired images and label maps may also be
            Pillow images or the bytes of files.
        palette: The colour or gray level of each class in the label maps, as for `load`.
        box_format: What the four numbers of a box mean, as for `from_arrays`. If it is given, or if the
            examples have `"boxes"` and their labels, every example's boxes are read immediately. They come
            from those fields, or from a record such as `"objects"`.
        keypoint_names: The names of the keypoints, as for `from_arrays`.

    Raises:
        ValueError: If `obj` cannot be indexed, or if an argument does not apply to it.
        DataError: If the first example cannot be used.
    """
    kinds = checked_roles(roles)
    if isinstance(obj, Source):
        return with_pixel_range(with_roles(obj, kinds), checked_range(pixel_range))
    if isinstance(obj, str) or not (hasattr(obj, "__len__") and hasattr(obj, "__getitem__")):
        raise ValueError(
            f"as_source needs examples with __len__ and __getitem__, not a {type(obj).__name__}. "
            "For a data set's name, use load."
        )
    if isinstance(obj, Mapping) and 0 not in obj:
        raise ValueError("For a dict of arrays, use from_arrays. For a dict of splits, give one of them.")
    if _is_hugging_face(obj):
        obj = HuggingFace(obj, image, label, keep_depth=pixel_range is not None)
        class_names = obj.class_names if class_names is None else class_names
    elif image or label:
        raise ValueError(
            "image and label name a datasets.Dataset's columns. Give your own fields those names."
        )
    paired = {field_for(name): kind for name, kind in kinds.items() if kind.is_spatial}
    box_format = checked_format(box_format)
    per_box, hidden = dict[str, list[Any]](), list[str]()
    if box_format != "" and BOXES not in kinds:
        per_box, hidden = read_boxes(
            obj.without_images() if isinstance(obj, HuggingFace) else obj, box_format
        )
    source: Source = ObjectSource(
        obj, class_names, digest, mixed_sizes, paired, checked_palette(palette), hidden
    )
    if per_box:
        names = None if "label" in source.info.fields else class_names
        declared = declared_classes(obj.features[hidden[0]]) if isinstance(obj, HuggingFace) else None
        if names and declared and set(declared) <= set(names):  # They are put in another order.
            per_box[BOX_LABELS] = [[declared[n] if n >= 0 else n for n in own] for own in per_box[BOX_LABELS]]
        source = with_boxes(source, per_box, box_format, names or declared, keypoint_names)
    return with_pixel_range(with_roles(source, kinds), checked_range(pixel_range))


class ObjectSource(Source):
    """Reads examples from a user's object. `paired` gives the kind of each field that moves with the image.

    `hidden` names the examples' keys that are not fields. The other arguments are those of `as_source`.
    """

    def __init__(
        self,
        obj: Any,
        class_names: Sequence[str] | None,
        digest: str | None,
        mixed_sizes: bool | None,
        paired: Mapping[str, Kind],
        palette: Palette | None,
        hidden: Collection[str] = (),
    ) -> None:
        tfds_info = getattr(obj, "dataset_info", None)
        super().__init__(len(obj), Info(getattr(tfds_info, "name", type(obj).__name__), {}))
        self._obj = obj
        self._obj_without_images = obj.without_images() if isinstance(obj, HuggingFace) else obj
        self._image_names = {"image", obj.image} if isinstance(obj, HuggingFace) else {"image"}
        self._known_digest = digest
        self._paired = paired
        self._is_tfds = tfds_info is not None
        features = dict(_flattened(getattr(tfds_info, "features", None) or {}))
        # A batch cannot hold TFDS's variable-length features, such as lists of boxes.
        spatial = ("image", *paired)
        self._left_out = {k for k, v in features.items() if field_for(k) not in spatial and _varies(v)}
        self._left_out.update(hidden)
        self._mask_codings = {
            name: self._infer_mask_coding(name, palette, len(class_names or ()))
            for name, kind in paired.items()
            if kind is LabelMapField
        }
        if mixed_sizes is None and "image" in features:
            mixed_sizes = _varies(features["image"])
        # Examples are checked against these fields, and the digest holds them.
        self._first_fields = self._infer_fields(mixed_sizes)
        fields = {name: _widened(field) for name, field in self._first_fields.items()}
        self.info = Info(self.info.name, fields, origin="object", is_user_object=True)
        self.bytes_held = self._measure_bytes_held()
        if class_names is None:
            class_names = getattr(features.get("label"), "names", None)
        classes = infer_classes(self._string_labels() if class_names is None else None, class_names)
        if palette:
            classes["label_names"] |= dict.fromkeys(self._mask_codings, class_names_in(palette))
        self.info = dataclasses.replace(self.info, **classes)

    def _infer_mask_coding(self, name: str, palette: Palette | None, classes: int) -> MaskCoding:
        def read_mask(index: int) -> Mask:
            try:
                values = self._example(index)
            except Exception as error:  # A bad example is reported when a batch needs it.
                raise ValueError from error
            return open_mask(values.get(name))

        sample = (functools.partial(read_mask, index) for index in spread_first(len(self)))
        return infer_coding([sample], palette=palette, classes=classes)

    def _infer_fields(self, mixed_sizes: bool | None) -> dict[str, Field]:
        """Returns the first example's fields. If the images differ in size, the spatial ones are encoded."""
        first = self._example(0)
        names = ["source_id" if name == "id" else name for name in first]
        self._text_lists = self._find_text_lists(first)
        fields = fields_of(self._single_rows(first | self._paired_arrays(first, 0, first), first))
        if "image" in first:
            fields["image"] = image = image_field(first["image"], 0)
            if mixed_sizes is None:
                sampled = self._sample(lambda values, index: image_field(values["image"], index))
                mixed_sizes = any(field != image for field in sampled)
            if mixed_sizes and image.dtype != np.uint8:
                raise ValueError(f"Images of mixed sizes or types must be uint8. {USE_ONE_SIZE}")
            if mixed_sizes:
                fields["image"] = ANY_PHOTO
        info = info_with_kinds(Info("", {name: fields[name] for name in names}), self._paired)
        encoded = {k: ANY_LABEL_MAP if k in self._mask_codings else ANY_PHOTO for k in self._paired}
        return {**info.fields, **encoded} if info.encoded else dict(info.fields)

    def _find_text_lists(self, first: Mapping[str, Any]) -> set[str]:
        """Returns the fields that have lists of texts. A bare string or an empty list does not settle that.

        Then the other examples decide: all of them if the object is a list, and otherwise a few.
        """
        texts = {name for name, value in first.items() if isinstance(value, str) or is_text_list(value)}
        found = {name for name in texts if has_text_lists(name, [first[name]])}
        unsettled = texts - found - {"label"}
        if not unsettled:
            return found
        if isinstance(self._obj, list | tuple):
            others = [example for example in self._obj if isinstance(example, Mapping)]
        else:
            others = self._sample(lambda values, _: {name: values.get(name) for name in unsettled})
        return found | {name for name in unsettled if has_text_lists(name, (x.get(name) for x in others))}

    def _single_rows(self, values: Mapping[str, Any], wanted: Collection[str]) -> Rows:
        """Returns copies of one example's wanted fields other than the image, each as a stack of one."""
        rows = {}
        for name, value in values.items():
            if name in wanted and name in self._text_lists:
                rows[name] = text_lists(name, [value])
            elif name in wanted and name != "image":
                rows[name] = np.asarray(value)[None].copy()
        return standard_fields(rows)

    def _measure_bytes_held(self) -> int:
        """Returns the memory that one example's images and label maps take between reading and cropping."""
        if self.info.encoded:
            return max(self._sample(self._photo_bytes), default=0)
        return sum(field.nbytes for field in self.info.fields.values() if field.is_spatial)

    def _photo_bytes(self, values: Mapping[str, Any], index: int) -> int:
        """Counts the image's file or RGB pixels, and the paired fields, which are decoded when read."""
        image = values["image"]
        paired = sum(array.nbytes for array in self._paired_arrays(values, index, values).values())
        if isinstance(image, FILE_TYPES):
            return len(image) + paired
        height, width, _ = image_field(image, index).shape
        return height * width * 3 + paired

    def _sample(self, measure: Callable[[dict[str, Any], int], Any]) -> list[Any]:
        """Returns `measure(values, index)` for a few evenly spaced examples."""
        results = []
        for index in self._evenly_spaced(_EXAMPLES_TO_SAMPLE).tolist():
            with contextlib.suppress(Exception):  # A bad example is reported when a batch needs it.
                results.append(measure(self._example(index), index))
        return results

    def _evenly_spaced(self, count: int) -> np.ndarray:
        return np.unique(np.linspace(0, len(self) - 1, count).astype(np.int64))

    def _string_labels(self) -> np.ndarray | None:
        """Returns every label if the labels are strings, and otherwise None."""
        label = self.info.fields.get("label")
        if label is None or not may_be_string_label(label) or label.dtype.hasobject:
            return None
        level = logging.WARNING if len(self) > _SLOW_SCAN_EXAMPLES else logging.INFO
        message = "Reading all %d examples to number their labels. Pass class_names to skip this."
        _log.log(level, message, len(self))
        return self.column("label")

    def read(self, ids: np.ndarray, fields: Sequence[str], leave: Collection[str] = ()) -> Rows:
        rows = self._read_unwidened(ids, fields)
        for name in rows.keys() & self._mask_codings.keys():
            if not self.info.fields[name].is_encoded:
                rows[name] = cast_for_batch(name, rows[name], self.info.fields[name].dtype)
        return rows

    def _read_unwidened(self, ids: np.ndarray, fields: Sequence[str]) -> Rows:
        photos = {name: list[Photo]() for name in fields if self.info.fields[name].is_encoded}
        array_names = {*fields, "id"} - photos.keys()
        examples = []
        for index, values in self._examples(ids.tolist(), images=not self._image_names.isdisjoint(fields)):
            values |= self._paired_arrays(values, index, fields)
            examples.append(self._single_rows(values, array_names))
            for name, column in photos.items():
                column.append(self._photo(name, values, index))
            if "image" in array_names and "image" in values:
                examples[-1]["image"] = image_pixels(values["image"], index)[None]
        return {k: stacked(photos[k]) if k in photos else self._stack(k, ids, examples) for k in fields}

    def _example(self, index: int) -> dict[str, Any]:
        ((_, values),) = self._examples([index])
        return values

    def _examples(self, ids: list[int], *, images: bool = True) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yields each index with its values. Copy them at once, as the object may reuse its memory."""
        obj = self._obj if images else self._obj_without_images
        read_many = getattr(obj, "__getitems__", None) or getattr(obj, "_getitems", None)  # Grain's name.
        for rows in ranges(len(ids), self.rows_at_once(len(ids))):
            chunk = ids[rows.start : rows.stop]
            with self._noting_errors(f"examples {str(chunk)[:200]}"):
                fetched = list(read_many(chunk)) if read_many else []
            if _reuses_memory(fetched, map(self._values, chunk, fetched)):
                fetched = []  # Each of them would show the last example that was read into that memory.
            for place, index in enumerate(chunk):
                with self._noting_errors(f"example {index}"):
                    example = fetched[place] if place < len(fetched) else obj[index]
                yield index, self._values(index, example)

    @contextlib.contextmanager
    def _noting_errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(f"while reading {what} of {type(self._obj).__name__}")
            raise

    def _values(self, index: int, example: Any) -> dict[str, Any]:
        """Returns what the object gave for one example as a flat dict, under the source's field names."""
        if isinstance(example, tuple | list) and len(example) == 2:
            example = {"image": example[0], "label": example[1]}
        if not isinstance(example, Mapping):
            raise DataError(
                f"Example {index} is a {type(example).__name__}. Return a dict or an (image, label) pair."
            )
        values = {
            field_for(name) if field_for(name) in self._paired else name: value
            for name, value in _flattened(example)
            if name not in self._left_out and name.partition("/")[0] not in self._left_out
        }
        if self._is_tfds:
            files = [name for name in ("image", *self._paired) if isinstance(values.get(name), bytes)]
            values |= {name: FileWithoutExif(values[name]) for name in files}
        return values

    def _paired_arrays(self, values: Mapping[str, Any], index: int, wanted: Collection[str]) -> Rows:
        """Returns the wanted paired images and label maps of one example, decoded."""
        return {
            name: label_map_classes(values[name], values.get("image"), self._mask_codings[name], index)
            if name in self._mask_codings
            else paired_pixels(values[name], index)
            for name in self._paired
            if name in values and name in wanted
        }

    def _photo(self, name: str, values: Mapping[str, Any], index: int) -> Photo:
        if name not in values:
            raise self._mismatch(name, index, "missing")
        if name == "image":
            return image_photo(values[name], index)
        return as_photo(values[name], self._paired[name], f"example {index}", name)

    def _stack(self, name: str, ids: np.ndarray, examples: list[Rows]) -> np.ndarray:
        shape, dtype = self._first_fields[name]
        for index, example in zip(ids, examples, strict=True):
            value = example.get(name)
            if value is not None and dtype.kind == "U" and isinstance(field_of(value), TextListField):
                raise DataError(
                    f"{name!r} of example {index} is a list of strings, but example 0's is one string. "
                    "Return a list for every example, even where it has only one string."
                )
            if value is None or value.shape[1:] != shape or not _can_stack(name, value.dtype, dtype):
                found = "missing" if value is None else f"{value.dtype} of shape {value.shape[1:]}"
                raise self._mismatch(name, index, found)
        return np.concatenate([np.empty((0, *shape), dtype), *(example[name] for example in examples)])

    def _mismatch(self, name: str, index: int, found: str) -> DataError:
        shape, dtype = self._first_fields[name]
        other_fix = ", or pass mixed_sizes=True" if name == "image" else ""
        return DataError(
            f"{name!r} of example {index} is {found}, but example 0's is {dtype} of shape {shape}. "
            f"Make every example alike{other_fix}."
        )

    def _digest(self) -> str:
        if self._known_digest is not None:
            return self._known_digest
        ids = self._evenly_spaced(_EXAMPLES_IN_DIGEST)
        left_out, columns = list[str](), Rows()
        if isinstance(self._obj, HuggingFace):
            left_out, columns = self._obj.digested_columns(ids.tolist(), are_photos=self.info.encoded)
        fields = {name: field for name, field in self._first_fields.items() if name not in left_out}
        spatial = [name for name, field in fields.items() if field.is_spatial]
        columns_to_hash = self.read(ids, [name for name in fields if name not in spatial])
        for name, field in fields.items():
            if isinstance(field, TextListField) and name not in columns:
                columns[name] = texts_to_hash(name, columns_to_hash[name].tolist())
        columns_to_hash |= columns
        hashes = {name: column_hash(column) for name, column in columns_to_hash.items()}
        if spatial:
            hashes |= self._pixel_hashes(ids, spatial)
        return digest_of(len(self), content_digest(fields | fields_of(columns), hashes))

    @functools.cached_property
    def labels_digest(self) -> str | None:
        if self._known_digest is not None or "label" not in self._first_fields:
            return None
        hasher = hashlib.sha256()
        count = len(self)
        targets = getattr(self._obj, "targets", None)  # torchvision's data sets keep their labels there.
        if hasattr(targets, "tolist") or isinstance(targets, list):
            hasher.update(repr(np.asarray(targets, object).tolist()).encode())
            count = _EXAMPLES_IN_DIGEST
        elif not isinstance(self._obj, list | tuple | HuggingFace):
            row_bytes = sum(field.nbytes for field in self._first_fields.values() if not field.is_encoded)
            is_small = not self.info.encoded and row_bytes <= _SMALL_EXAMPLE_BYTES
            count = _SMALL_EXAMPLES_WITH_LABELS if is_small else _LARGE_EXAMPLES_WITH_LABELS
        ids = self._evenly_spaced(count) if count < len(self) else np.arange(len(self))
        with progress_bar("Reading labels", len(ids), unit=" examples") as bar:
            for chunk in np.split(ids, range(_LABELS_PER_READ, len(ids), _LABELS_PER_READ)):
                try:
                    hasher.update(repr(self._labels_if_readable(chunk.tolist())).encode())
                except OSError:
                    return None  # A hash of what could be read during an outage would later match nothing.
                bar.update(len(chunk))
        return hasher.hexdigest()

    def _labels_if_readable(self, ids: list[int]) -> list[Any]:
        """Returns the labels as Python values. A bad example gives None, as the user may have left it out."""
        try:
            return [np.asarray(values["label"]).tolist() for _, values in self._examples(ids, images=False)]
        except Exception as error:
            if isinstance(error, ConnectionError | TimeoutError) or (
                isinstance(error, OSError) and error.errno
            ):
                raise
            if len(ids) == 1:
                return [None]
            return [label for index in ids for label in self._labels_if_readable([index])]

    def _pixel_hashes(self, ids: np.ndarray, fields: Sequence[str]) -> dict[str, str]:
        """Hashes the pixels of spatial fields. They may be large, so it reads one example at a time."""
        hashers = {name: hashlib.sha256() for name in fields}
        for index in ids:
            with contextlib.suppress(DataError):  # The user may have left a bad example out with `select`.
                for name, (value,) in self._read_unwidened(np.array([index]), fields).items():
                    pixels = decode(Photo(*value)) if self.info.encoded else value
                    hashers[name].update(np.ascontiguousarray(pixels).data)
        return {name: hasher.hexdigest() for name, hasher in hashers.items()}


def _widened(field: Field) -> Field:
    """Makes a narrow label map int32, because later examples may hold larger classes than the first."""
    if isinstance(field, LabelMapField) and field.dtype.itemsize < 4:
        return field._replace(dtype=np.dtype(np.int32))
    return field


def _can_stack(name: str, found: np.dtype, first: np.dtype) -> bool:
    """Returns whether a value of the dtype `found` may share a column with the first example's."""
    if name == "image" or is_extension(first):
        return found == first
    if first.kind in "SU" and found.kind not in "SU":  # NumPy would turn a NaN into the string "nan".
        return False
    return np.can_cast(found, first, "same_kind")


def _reuses_memory(examples: list[Any], values: Iterable[Mapping[str, Any]]) -> bool:
    """Returns whether two of the examples that one call gave share a dict, an array or another buffer."""
    addresses = [id(example) for example in examples if not isinstance(example, tuple)]
    for own in values:
        arrays = {each.ctypes.data for each in own.values() if isinstance(each, np.ndarray) and each.size}
        addresses += arrays | {id(each) for each in own.values() if isinstance(each, _MUTABLE_TYPES)}
    return len(set(addresses)) < len(addresses)


def _flattened(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the leaves of nested dicts or TFDS features, with names such as "objects/label"."""
    for name, value in tree.items():
        if isinstance(value, Mapping) or type(value).__name__ == "FeaturesDict":
            yield from _flattened(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def _varies(feature: Any) -> bool:
    """Returns whether a TFDS feature has no fixed shape. A sequence of dicts has a dict as its shape."""
    return not isinstance(feature.shape, tuple) or None in feature.shape


def _is_hugging_face(obj: Any) -> bool:
    """Returns whether `obj` is a `datasets.Dataset` whose features describe its examples.

    One that has a user's transform may return anything, so it is treated as any other object is.
    """
    is_dataset = any(each.__module__ == "datasets.arrow_dataset" for each in type(obj).__mro__)
    return is_dataset and obj.format["type"] != "custom"


class HuggingFace:
    """Wraps a `datasets.Dataset`, so that its examples have the fields "image" and "label".

    Args:
        dataset: The data set.
        image: The column of images. None finds it from the features, and "" says that there is none.
        label: The column of labels, in the same way.
        keep_depth: Whether to decode high-bit-depth images at their own depth.
    """

    def __init__(
        self, dataset: Any, image: str | None, label: str | None, *, keep_depth: bool = False
    ) -> None:
        self.features = features = dataset.features
        self.image = _find_column(features, "image", image, "Image")
        self._label = _find_column(features, "label", label, "ClassLabel")
        self.class_names: Sequence[str] | None = getattr(features.get(self._label), "names", None)
        self._image_feature = features.get(self.image)
        self._keep_depth = keep_depth
        if keep_depth and hasattr(self._image_feature, "decode"):  # Pillow would lose some of the bits.
            dataset = dataset.cast_column(self.image, type(self._image_feature)(decode=False))
        self._dataset = dataset.remove_columns("label") if label == "" and "label" in features else dataset
        self._was_named = {"image": image is not None, "label": label is not None}

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._renamed(self._dataset[index])

    def __getitems__(self, indices: list[int]) -> list[dict[str, Any]]:
        return list(map(self._renamed, self._dataset.__getitems__(indices)))

    def without_images(self) -> "HuggingFace":
        """Returns a view of the other columns, which can be read without decoding any image."""
        if self.image is None or self._dataset.num_columns == 1:
            return self
        return HuggingFace(self._dataset.remove_columns(self.image), "", self._label or "")

    def digested_columns(self, ids: Sequence[int], *, are_photos: bool) -> tuple[list[str], Rows]:
        """Returns the fields that the digest leaves out, and the columns that it hashes instead.

        Saved positions hold the digest, in which a column that the user did not name has its original name.
        """
        left_out = ["label"] if not self._was_named["label"] and self._label not in (None, "label") else []
        if self._was_named["image"] or self.image in (None, "image") or are_photos:
            return left_out, {}
        images = [np.asarray(self._dataset[index][self.image]) for index in ids]
        if len({image.shape for image in images}) > 1 or not images[0].shape:
            return left_out, {}
        return [*left_out, "image"], {str(self.image): np.stack(images)}

    def _renamed(self, example: dict[str, Any]) -> dict[str, Any]:
        if self.image:
            example["image"] = self._pixels_or_file(example[self.image])
            if self.image != "image":
                del example[self.image]
        return example | ({"label": example[self._label]} if self._label else {})

    def _pixels_or_file(self, image: Any) -> Any:
        if type(self._image_feature).__name__ in ("Array2D", "Array3D"):  # These come as nested lists.
            return np.asarray(image, self._image_feature.dtype)
        if not isinstance(image, Mapping):
            return image
        data = image["bytes"] or Path(image["path"]).read_bytes()
        try:
            return file_pixels(data, keep_depth=True, use_exif=True) if self._keep_depth else data
        except ValueError as error:
            raise DataError(f"Cannot decode an image: {error}. Fix or remove it.") from None


def _find_column(features: Mapping[str, Any], field: str, given: str | None, feature_type: str) -> str | None:
    """Returns the column for a field: the one given, the one of that name, or the only one of that type."""
    if given and given not in features:
        alike = [name for name in features if name.casefold() == given.casefold()]
        if not alike:
            raise unknown_name(f"{field} column", given, features)
        return alike[0]
    if given is not None:
        return given or None
    if field in features:
        return field
    candidates = [name for name, feature in features.items() if type(feature).__name__ == feature_type]
    if len(candidates) > 1:
        raise DataError(
            f'Any of {", ".join(candidates)} could be the {field}. Pass {field}=, or {field}="" for none.'
        )
    return candidates[0] if candidates else None
