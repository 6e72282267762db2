"""Sources over a user's own indexable object, read in place."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from input_pipeline.base.errors import DataError
from input_pipeline.base.hashing import digest_of
from input_pipeline.base.schema import ANY_PHOTO, Info, Rows, fields_of
from input_pipeline.photos.check import whole_photo
from input_pipeline.photos.photo import Kind, Photo, stacked
from input_pipeline.sources.arrays import column_hash, content_digest
from input_pipeline.sources.fields import standard_fields
from input_pipeline.sources.source import Source

_EXAMPLES_IN_DIGEST, _EXAMPLES_TO_COMPARE = 64, 8


def as_source(
    obj: Any,
    *,
    class_names: Sequence[str] | None = None,
    digest: str | None = None,
    mixed_sizes: bool | None = None,
) -> Source:
    """A source over anything with `__len__` and `__getitem__`, such as a Grain or TFDS data source.

    Args:
        obj: Gives a dict, or an (image, label) pair, for an integer; always the same one. The image
            may be a file's bytes. If it has `__getitems__`, a whole batch is read in one call.
        class_names: The names of "label"'s classes. A TFDS data source brings its own.
        digest: Names this version of the data in saved positions. The default hashes the length
            and 64 evenly spaced examples, so it misses a change that touches none of them.
        mixed_sizes: Whether the images are photos of differing sizes. The default is what TFDS
            declares, or else what eight examples suggest.
    """
    if isinstance(obj, Source):
        return obj
    if isinstance(obj, str) or not (hasattr(obj, "__len__") and hasattr(obj, "__getitem__")):
        raise ValueError(
            f"as_source needs examples with __len__ and __getitem__, not a {type(obj).__name__}. "
            "For a data set's name, use load."
        )
    if isinstance(obj, Mapping) and 0 not in obj:
        raise ValueError("For a dict of arrays, use from_arrays.")
    return ObjectSource(obj, class_names, digest, mixed_sizes)


class ObjectSource(Source):
    def __init__(
        self, obj: Any, class_names: Sequence[str] | None, digest: str | None, mixed_sizes: bool | None
    ) -> None:
        self._obj, self._known_digest = obj, digest
        tfds_info = getattr(obj, "dataset_info", None)
        super().__init__(len(obj), Info(getattr(tfds_info, "name", type(obj).__name__), {}))
        features = dict(_flattened(getattr(tfds_info, "features", None) or {}))
        # A batch cannot hold TFDS's lists of boxes and the like.
        self._left_out = {name for name, each in features.items() if name != "image" and _varies(each)}
        fields = fields_of(first := self._examples([0])[0])
        if mixed_sizes is None and "image" in first:
            mixed_sizes = _varies(features["image"]) if "image" in features else self._sizes_differ()
        class_names = (
            class_names if class_names is not None else getattr(features.get("label"), "names", None)
        )
        self.info = Info(
            self.info.name,
            {**fields, "image": ANY_PHOTO} if mixed_sizes else fields,
            None if class_names is None else len(class_names),
            {} if class_names is None else {"label": list(class_names)},
            origin="object",
            encoded=bool(mixed_sizes),
            in_place=True,
        )

    def _sizes_differ(self) -> bool:
        shapes = set()
        for index in self._spread(_EXAMPLES_TO_COMPARE).tolist():
            with contextlib.suppress(Exception):  # a bad example is reported when a batch needs it
                shapes.add(self._examples([index])[0]["image"].shape)
        return len(shapes) > 1

    def _spread(self, count: int) -> np.ndarray:
        return np.unique(np.linspace(0, len(self) - 1, count).astype(np.int64))

    def _examples(self, ids: list[int]) -> list[Rows]:
        """Each as a stack of one."""
        read_batch = getattr(self._obj, "__getitems__", None) or getattr(
            self._obj, "_getitems", None
        )  # Grain's
        where, examples = f"examples {str(ids)[:200]}", []
        try:
            if read_batch and ids:
                examples = list(read_batch(ids))
            for index in ids[len(examples) :]:
                where = f"example {index}"
                examples.append(self._obj[index])
        except Exception as error:
            error.add_note(f"while reading {where} of {type(self._obj).__name__}")
            raise
        return [self._standard(*pair) for pair in zip(ids, examples, strict=True)]

    def _standard(self, index: int, example: Any) -> Rows:
        if isinstance(example, tuple | list) and len(example) == 2:
            example = {"image": example[0], "label": example[1]}
        if not isinstance(example, Mapping):
            raise DataError(
                f"Example {index} is a {type(example).__name__}. Return a dict or an (image, label) pair."
            )
        values = {
            name: value
            for name, value in _flattened(example)
            if name not in self._left_out and name.partition("/")[0] not in self._left_out
        }
        if isinstance(values.get("image"), bytes):
            try:
                values["image"] = whole_photo(values["image"])
            except ValueError as error:
                raise DataError(f"Cannot decode example {index}: {error}. Mend or remove it.") from None
        return standard_fields({name: np.asarray(value)[None] for name, value in values.items()})

    def read(self, ids: np.ndarray, fields: Sequence[str], leave: Collection[str] = ()) -> Rows:
        examples = self._examples(ids.tolist())
        photos = {"image": stacked(map(_photo, ids, examples))} if self.info.encoded else {}
        return {name: photos[name] if name in photos else self._stack(name, ids, examples) for name in fields}

    def _stack(self, name: str, ids: np.ndarray, examples: list[Rows]) -> np.ndarray:
        shape, dtype = self.info.fields[name]
        for index, example in zip(ids, examples, strict=True):
            value = example.get(name)
            if value is None or value.shape[1:] != shape or not np.can_cast(value.dtype, dtype, "same_kind"):
                found = "missing" if value is None else f"{value.dtype} of shape {value.shape[1:]}"
                other_way = ", or pass mixed_sizes=True" if name == "image" else ""
                raise DataError(
                    f"{name!r} of example {index} is {found}, but example 0's is {dtype} of shape "
                    f"{shape}. Make every example alike{other_way}."
                )
        return np.concatenate([np.empty((0, *shape), dtype), *(example[name] for example in examples)])

    def _digest(self) -> str:
        if self._known_digest is not None:
            return self._known_digest
        sample = self[self._spread(_EXAMPLES_IN_DIGEST)]
        if self.info.encoded:
            sample["image"] = np.concatenate([image.ravel() for image in sample["image"]])
        hashes = {name: column_hash(column) for name, column in sample.items()}
        return digest_of(len(self), content_digest(self.info.fields, hashes))


def _flattened(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        is_branch = isinstance(value, Mapping) or type(value).__name__ == "FeaturesDict"
        yield from _flattened(value, f"{prefix}{name}/") if is_branch else [(f"{prefix}{name}", value)]


def _varies(feature: Any) -> bool:
    """Whether a TFDS feature has no one shape. That of a sequence of dicts is a dict."""
    return not isinstance(feature.shape, tuple) or None in feature.shape


def _photo(index: int, example: Rows) -> Photo:
    image = example["image"][0]
    rgb = np.ascontiguousarray(image[..., :3] if image.shape[2] >= 3 else image[..., :1].repeat(3, axis=2))
    return Photo(rgb, rgb.shape[0], rgb.shape[1], 1, Kind.PIXELS, path=f"example {index}".encode())
