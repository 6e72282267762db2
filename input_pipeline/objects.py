"""Sources over a user's own indexable object, read in place."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from input_pipeline.arrays import column_hash, content_digest, fields_of
from input_pipeline.errors import DataError
from input_pipeline.fields import standard_fields
from input_pipeline.source import Info, Rows, Source, digest_of

_EXAMPLES_IN_DIGEST = 64


def as_source(obj: Any, *, class_names: Sequence[str] | None = None, digest: str | None = None) -> Source:
    """A source over anything with `__len__` and `__getitem__`.

    Args:
        obj: Gives a dict, or an (image, label) pair, for an integer; always the same one.
        class_names: The names of "label"'s classes.
        digest: Names this version of the data in saved positions. The default hashes the length
            and 64 evenly spaced examples, so it misses a change that touches none of them.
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
    return ObjectSource(obj, class_names, digest)


class ObjectSource(Source):
    def __init__(self, obj: Any, class_names: Sequence[str] | None, digest: str | None) -> None:
        self._obj, self._known_digest = obj, digest
        fields = fields_of(self._example(0)) if len(obj) else {}
        names = {} if class_names is None else {"label": list(class_names)}
        num_classes = None if class_names is None else len(class_names)
        super().__init__(len(obj), Info(type(obj).__name__, fields, num_classes, names, origin="object"))

    def _example(self, index: int) -> Rows:
        """One example, as a stack of one."""
        try:
            example = self._obj[index]
        except Exception as error:
            error.add_note(f"while reading example {index} of {type(self._obj).__name__}")
            raise
        if isinstance(example, tuple | list) and len(example) == 2:
            example = {"image": example[0], "label": example[1]}
        if not isinstance(example, Mapping):
            raise DataError(
                f"Example {index} is a {type(example).__name__}. Return a dict or an (image, label) pair."
            )
        return standard_fields({name: np.asarray(value)[None] for name, value in example.items()})

    def _read(self, ids: np.ndarray, fields: Sequence[str]) -> Rows:
        examples = [self._example(index) for index in ids.tolist()]
        return {name: self._stack(name, ids, examples) for name in fields}

    def _stack(self, name: str, ids: np.ndarray, examples: list[Rows]) -> np.ndarray:
        shape, dtype = self.info.fields[name]
        for index, example in zip(ids, examples, strict=True):
            value = example.get(name)
            if value is None or value.shape[1:] != shape or not np.can_cast(value.dtype, dtype, "same_kind"):
                found = "missing" if value is None else f"{value.dtype} of shape {value.shape[1:]}"
                raise DataError(
                    f"{name!r} of example {index} is {found}, but example 0's is {dtype} of shape "
                    f"{shape}. Make every example alike."
                )
        return np.concatenate([np.empty((0, *shape), dtype), *(example[name] for example in examples)])

    def _digest(self) -> str:
        if self._known_digest is not None:
            return self._known_digest
        sample = self[np.unique(np.linspace(0, len(self) - 1, _EXAMPLES_IN_DIGEST).astype(np.int64))]
        hashes = {name: column_hash(column) for name, column in sample.items()}
        return digest_of(len(self), content_digest(self.info.fields, hashes))
