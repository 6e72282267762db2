"""Sources over a user's own indexable object, read in place."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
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
from input_pipeline.io.resources import ranges
from input_pipeline.schema import (
    ANY_LABEL_MAP,
    ANY_PHOTO,
    DataError,
    Field,
    ImageField,
    Info,
    Kind,
    LabelMapField,
    Range,
    Rows,
    checked_range,
    fields_of,
    unknown_name,
)
from input_pipeline.sources import fields as object_images
from input_pipeline.sources.arrays import column_hash, content_digest, with_pixel_range
from input_pipeline.sources.classes import about_classes, may_be_words
from input_pipeline.sources.fields import standard_fields
from input_pipeline.sources.roles import Roles, checked_roles, described, field_for, with_roles
from input_pipeline.sources.source import Source

# A `datasets.Dataset` as an object whose examples have "image" and "label". That package is not imported.


def is_dataset(obj: Any) -> bool:
    """One with a transform of the user's may give anything, whatever its features say."""
    is_theirs = any(each.__module__ == "datasets.arrow_dataset" for each in type(obj).__mro__)
    return is_theirs and obj.format["type"] != "custom"


class HuggingFace:
    """`image` and `label` name its columns, where they are not evident."""

    def __init__(
        self, dataset: Any, image: str | None, label: str | None, *, keep_depth: bool = False
    ) -> None:
        features, self._keep_depth = dataset.features, keep_depth
        self.image = _column(features, "image", image, "Image")
        self._label = _column(features, "label", label, "ClassLabel")
        self.class_names: Sequence[str] | None = getattr(features.get(self._label), "names", None)
        self._feature = features.get(self.image)
        if keep_depth and hasattr(self._feature, "decode"):  # Pillow would lose some
            dataset = dataset.cast_column(self.image, type(self._feature)(decode=False))
        self._dataset = dataset.remove_columns("label") if label == "" and "label" in features else dataset
        self._was_named = {"image": image is not None, "label": label is not None}

    def digested_columns(self, ids: Sequence[int], *, are_photos: bool) -> tuple[list[str], Rows]:
        """Returns the fields that a digest leaves out, and the columns that it hashes in their place.

        Saved positions hold the digest, in which a column that we chose counts under its own name.
        """
        left_out = ["label"] if not self._was_named["label"] and self._label not in (None, "label") else []
        if self._was_named["image"] or self.image in (None, "image") or are_photos:
            return left_out, {}
        images = [np.asarray(self._dataset[index][self.image]) for index in ids]
        if len({image.shape for image in images}) > 1 or not images[0].shape:
            return left_out, {}
        return [*left_out, "image"], {str(self.image): np.stack(images)}

    def without_images(self) -> "HuggingFace":
        """It reads the other columns and decodes nothing."""
        if self.image is None or self._dataset.num_columns == 1:
            return self
        return HuggingFace(self._dataset.remove_columns(self.image), "", self._label or "")

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._renamed(self._dataset[index])

    def __getitems__(self, indices: list[int]) -> list[dict[str, Any]]:
        return list(map(self._renamed, self._dataset.__getitems__(indices)))

    def _renamed(self, example: dict[str, Any]) -> dict[str, Any]:
        if self.image:
            example["image"] = self._pixels_or_file(example[self.image])
            if self.image != "image":
                del example[self.image]
        return example | ({"label": example[self._label]} if self._label else {})

    def _pixels_or_file(self, image: Any) -> Any:
        if type(self._feature).__name__ in ("Array2D", "Array3D"):  # they come as Python's numbers
            return np.asarray(image, self._feature.dtype)
        if not isinstance(image, Mapping):
            return image
        data = image["bytes"] or Path(image["path"]).read_bytes()
        try:
            return file_pixels(data, keep_depth=True, use_exif=True) if self._keep_depth else data
        except ValueError as error:
            raise DataError(f"Cannot decode an image: {error}. Mend or remove it.") from None


def _column(features: Mapping[str, Any], role: str, given: str | None, kind: str) -> str | None:
    if given and given not in features:
        if not (alike := [name for name in features if name.casefold() == given.casefold()]):
            raise unknown_name(f"{role} column", given, features)
        return alike[0]
    if given is not None or role in features:
        return role if given is None else given or None
    fitting = [name for name, feature in features.items() if type(feature).__name__ == kind]
    if len(fitting) > 1:
        raise DataError(
            f'Any of {", ".join(fitting)} could be the {role}. Pass {role}=, or {role}="" for none.'
        )
    return fitting[0] if len(fitting) == 1 else None


# Sources over a user's own indexable object, read in place.


AS_PHOTO = "image/photo"  # reading this gives "image" as photos, even where they have one size

_EXAMPLES_IN_DIGEST, _EXAMPLES_TO_COMPARE = 64, 8
_MANY_TO_READ = 10_000
_MUTABLE = (Image.Image, bytearray, memoryview, list)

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
) -> Source:
    """A source over anything with `__len__` and `__getitem__`: a Grain, TFDS or `datasets` one, or your own.

    Args:
        obj: Gives a dict, or an (image, label) pair, for an integer; always the same one. The image
            may be an array, a Pillow image or a file's bytes. If it has `__getitems__`, many examples
            are read in one call.
        class_names: The names of "label"'s classes. TFDS and `datasets` bring their own. Where labels
            are words and this is not given, every example is read once to find them.
        digest: Names this version of the data in saved positions. The default hashes the length
            and 64 evenly spaced examples, so it misses a change that touches none of them.
        mixed_sizes: Whether the images are photos of differing sizes. The default is what TFDS
            declares, or else what eight examples suggest.
        pixel_range: As for `from_arrays`.
        image: The column of a `datasets.Dataset` that holds the images, where that is not evident.
        label: And the one that holds the labels.
        roles: As for `from_arrays`. Those fields may be Pillow images or files' bytes too.
        palette: As for `load`.
    """
    kinds = checked_roles(roles)
    if isinstance(obj, Source):
        return with_pixel_range(with_roles(obj, kinds), checked_range(pixel_range))
    partners = {field_for(name): kind for name, kind in kinds.items() if kind.is_spatial}
    if isinstance(obj, str) or not (hasattr(obj, "__len__") and hasattr(obj, "__getitem__")):
        raise ValueError(
            f"as_source needs examples with __len__ and __getitem__, not a {type(obj).__name__}. "
            "For a data set's name, use load."
        )
    if isinstance(obj, Mapping) and 0 not in obj:
        raise ValueError("For a dict of arrays, use from_arrays. Of a dict of splits, give one.")
    if is_dataset(obj):
        obj = HuggingFace(obj, image, label, keep_depth=pixel_range is not None)
        class_names = obj.class_names if class_names is None else class_names
    elif image or label:
        raise ValueError(
            "image and label name a datasets.Dataset's columns. Give your own fields those names."
        )
    source = ObjectSource(obj, class_names, digest, mixed_sizes, partners, checked_palette(palette))
    return with_pixel_range(with_roles(source, kinds), checked_range(pixel_range))


class ObjectSource(Source):
    def __init__(
        self,
        obj: Any,
        class_names: Sequence[str] | None,
        digest: str | None,
        mixed_sizes: bool | None,
        partners: Mapping[str, Kind],
        palette: Palette | None,
    ) -> None:
        self._obj, self._known_digest, self._partners = obj, digest, partners
        self._columns = obj if isinstance(obj, HuggingFace) else None
        self._without_images = self._columns.without_images() if self._columns is not None else obj
        tfds_info = getattr(obj, "dataset_info", None)
        super().__init__(len(obj), Info(getattr(tfds_info, "name", type(obj).__name__), {}))
        features = dict(_flattened(getattr(tfds_info, "features", None) or {}))
        # A batch cannot hold TFDS's lists of boxes and the like.
        self._left_out = {name for name, each in features.items() if name != "image" and _varies(each)}
        self._left_out -= {name for name in self._left_out if field_for(name) in partners}
        self._is_from_tfds = tfds_info is not None
        self._codings = {
            name: self._mask_coding(name, palette, len(class_names or ()))
            for name, role in partners.items()
            if role is LabelMapField
        }
        ((_, first),) = self._examples([0])
        fields = fields_of(_others(first | self._partners_in(first, 0, first), first))
        if "image" in first:
            forms = self._look_at_images(first["image"])
            if mixed_sizes is None:
                mixed_sizes = _varies(features["image"]) if "image" in features else len(set(forms)) > 1
            if mixed_sizes and forms[0].dtype != np.uint8:
                raise ValueError(f"Images of mixed sizes or types must be uint8. {object_images.ONE_SIZE}")
            image = ANY_PHOTO if mixed_sizes else forms[0]
            in_order = ("source_id" if name == "id" else name for name in first)
            fields = {name: fields.get(name, image) for name in in_order}
        self.info = described(Info(self.info.name, fields, origin="object", is_user_object=True), partners)
        if self.info.encoded:
            sized = {
                name: ANY_PHOTO if role is ImageField else ANY_LABEL_MAP for name, role in partners.items()
            }
            self.info = dataclasses.replace(self.info, fields={**self.info.fields, **sized})
        if class_names is None:
            class_names = getattr(features.get("label"), "names", None)
        are_words = (
            "label" in fields and may_be_words(fields["label"]) and not fields["label"].dtype.hasobject
        )
        words = self._every_word() if are_words and class_names is None else None
        classes = about_classes(words, class_names)
        if palette:
            classes["label_names"] |= dict.fromkeys(self._codings, class_names_in(palette))
        self.info = dataclasses.replace(self.info, **classes)

    def _mask_coding(self, name: str, palette: Palette | None, classes: int) -> MaskCoding:
        def read(index: int) -> Mask:
            try:
                ((_, values),) = self._examples([index])
            except Exception as error:  # A bad example is reported when a batch needs it.
                raise ValueError from error
            return open_mask(values.get(name))

        sample = (functools.partial(read, index) for index in spread_first(len(self)))
        return infer_coding([sample], palette=palette, classes=classes)

    def _every_word(self) -> np.ndarray:
        level = logging.WARNING if len(self) > _MANY_TO_READ else logging.INFO
        _log.log(
            level, "Reading all %d examples to number their labels. Pass class_names to skip this.", len(self)
        )
        return self.column("label")

    def _look_at_images(self, first: Any) -> list[Field]:
        """The forms of a few, from which it also learns how much memory one takes."""
        forms, self.bytes_held = [object_images.form_of(first, 0)], object_images.bytes_held(first, 0)
        for index in self._spread(_EXAMPLES_TO_COMPARE)[1:].tolist():
            with contextlib.suppress(Exception):  # a bad example is reported when a batch needs it
                ((_, example),) = self._examples([index])
                forms.append(object_images.form_of(example["image"], index))
                self.bytes_held = max(self.bytes_held, object_images.bytes_held(example["image"], index))
        return forms

    def _spread(self, count: int) -> np.ndarray:
        return np.unique(np.linspace(0, len(self) - 1, count).astype(np.int64))

    def _examples(self, ids: list[int], *, images: bool = True) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each with its index. Use one up before taking the next: the object may reuse its memory."""
        obj = self._obj if images else self._without_images
        read_many = getattr(obj, "__getitems__", None) or getattr(obj, "_getitems", None)  # Grain's name
        for rows in ranges(len(ids), self.rows_at_once(len(ids))):
            some = ids[rows.start : rows.stop]
            with self._reading(f"examples {str(some)[:200]}"):
                ready = list(read_many(some)) if read_many else []
            if _reuses_memory(ready, map(self._values, some, ready)):
                ready = []  # each would show the last that was read into it
            for place, index in enumerate(some):
                with self._reading(f"example {index}"):
                    example = ready[place] if place < len(ready) else obj[index]
                yield index, self._values(index, example)

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(f"while reading {what} of {type(self._obj).__name__}")
            raise

    def _values(self, index: int, example: Any) -> dict[str, Any]:
        if isinstance(example, tuple | list) and len(example) == 2:
            example = {"image": example[0], "label": example[1]}
        if not isinstance(example, Mapping):
            raise DataError(
                f"Example {index} is a {type(example).__name__}. Return a dict or an (image, label) pair."
            )
        values = {
            field_for(name) if field_for(name) in self._partners else name: value
            for name, value in _flattened(example)
            if name not in self._left_out and name.partition("/")[0] not in self._left_out
        }
        if self._is_from_tfds:
            files = (name for name in ("image", *self._partners) if isinstance(values.get(name), bytes))
            values |= {name: object_images.UnturnedFile(values[name]) for name in files}
        return values

    def _partners_in(self, values: Mapping[str, Any], index: int, wanted: Collection[str]) -> Rows:
        return {
            name: object_images.label_map(values[name], values.get("image"), self._codings[name], index)
            if name in self._codings
            else object_images.paired_image(values[name], index)
            for name in self._partners
            if name in values and name in wanted
        }

    def read(self, ids: np.ndarray, fields: Sequence[str], leave: Collection[str] = ()) -> Rows:
        as_photo = AS_PHOTO if AS_PHOTO in fields else "image" if self.info.encoded else None
        beside = {k: list[Photo]() for k in fields if k in self._partners and self.info.encoded}
        wanted, examples, photos = {*fields, "id"} - {*beside}, [], []
        images = {"image", AS_PHOTO, *([] if self._columns is None else [self._columns.image])}
        for index, values in self._examples(ids.tolist(), images=bool(wanted & images)):
            values |= self._partners_in(values, index, fields)
            examples.append(_others(values, wanted))
            for name, own in beside.items():
                if name not in values:
                    raise self._unlike(name, index, "missing")
                own.append(object_images.as_photo(values[name], self._partners[name], f"example {index}"))
            if as_photo in fields:
                photos.append(self._photo(index, values))
            elif "image" in fields and "image" in values:
                examples[-1]["image"] = object_images.pixels_of(values["image"], index)[None]
        beside |= {as_photo: photos} if as_photo else {}
        return {k: stacked(beside[k]) if k in beside else self._stack(k, ids, examples) for k in fields}

    def _photo(self, index: int, values: dict[str, Any]) -> Photo:
        if "image" not in values:
            raise self._unlike("image", index, "missing")
        photo, shape = object_images.photo_of(values["image"], index), self.info.fields["image"].shape
        if None not in shape and photo[1:3] != shape[:2]:
            raise self._unlike("image", index, f"{photo.height} x {photo.width}")
        return photo

    def _stack(self, name: str, ids: np.ndarray, examples: list[Rows]) -> np.ndarray:
        shape, dtype = self.info.fields[name]
        for index, example in zip(ids, examples, strict=True):
            value = example.get(name)
            if value is None or value.shape[1:] != shape or not _is_alike(name, value.dtype, dtype):
                found = "missing" if value is None else f"{value.dtype} of shape {value.shape[1:]}"
                raise self._unlike(name, index, found)
        return np.concatenate([np.empty((0, *shape), dtype), *(example[name] for example in examples)])

    def _unlike(self, name: str, index: int, found: str) -> DataError:
        (shape, dtype), other_way = self.info.fields[name], ", or pass mixed_sizes=True" * (name == "image")
        return DataError(
            f"{name!r} of example {index} is {found}, but example 0's is {dtype} of shape {shape}. "
            f"Make every example alike{other_way}."
        )

    def _digest(self) -> str:
        if self._known_digest is not None:
            return self._known_digest
        ids, left_out, columns = self._spread(_EXAMPLES_IN_DIGEST), list[str](), Rows()
        if self._columns is not None:
            left_out, columns = self._columns.digested_columns(ids.tolist(), are_photos=self.info.encoded)
        fields = {name: field for name, field in self.info.fields.items() if name not in left_out}
        pictures = {name: hashlib.sha256() for name in ("image", *self._partners) if name in fields}
        others = self.read(ids, [name for name in fields if name not in pictures]) | columns
        large = ids.tolist() if pictures else []
        for index in large:  # They are read one at a time.
            for name, (image,) in self.read(np.array([index]), list(pictures)).items():
                pictures[name].update(
                    np.ascontiguousarray(decode(Photo(*image)) if self.info.encoded else image).data
                )
        hashes = {name: column_hash(column) for name, column in others.items()}
        hashes |= {name: each.hexdigest() for name, each in pictures.items()}
        return digest_of(len(self), content_digest(fields | fields_of(columns), hashes))


def _is_alike(name: str, found: np.dtype, first: np.dtype) -> bool:
    """NumPy would turn a NaN among words into the word "nan"."""
    if name == "image":
        return found == first
    return np.can_cast(found, first, "same_kind") and (first.kind not in "SU" or found.kind in "SU")


def _others(values: Mapping[str, Any], wanted: Collection[str]) -> Rows:
    """Copies of the wanted fields but the image, each as a stack of one."""
    names = (name for name in values if name != "image" and name in wanted)
    return standard_fields({name: np.asarray(values[name])[None].copy() for name in names})


def _reuses_memory(examples: list[Any], values: Iterable[Mapping[str, Any]]) -> bool:
    places = [id(example) for example in examples if not isinstance(example, tuple)]
    for own in values:
        arrays = {each.ctypes.data for each in own.values() if isinstance(each, np.ndarray) and each.size}
        places += arrays | {id(each) for each in own.values() if isinstance(each, _MUTABLE)}
    return len(set(places)) < len(places)


def _flattened(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        is_branch = isinstance(value, Mapping) or type(value).__name__ == "FeaturesDict"
        yield from _flattened(value, f"{prefix}{name}/") if is_branch else [(f"{prefix}{name}", value)]


def _varies(feature: Any) -> bool:
    """Whether a TFDS feature has no one shape. That of a sequence of dicts is a dict."""
    return not isinstance(feature.shape, tuple) or None in feature.shape
