"""The forms that a class comes in, and the number that it stands for.

A class is one value an example, bare or in a column of width one: an integer, a boolean or a word.
Anything else, such as floats or multi-hot rows, passes through as it is.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from input_pipeline.base.errors import DataError
from input_pipeline.base.schema import Field, Info, field_of

_WORDS = "USTO"


def has_classes(info: Info) -> bool:
    label = info.fields.get("label")
    return has_words(info) or (label is not None and _is_single(label, "iub"))


def has_words(info: Info) -> bool:
    return "label" in info.fields and "label" in info.label_names and may_be_words(info.fields["label"])


def may_be_words(label: Field) -> bool:
    return _is_single(label, _WORDS)


def is_plain(label: Field) -> bool:
    """Whether it is bare integers, or no class at all."""
    return (not label.shape and label.dtype.kind in "iu") or not _is_single(label, f"iub{_WORDS}")


def _is_single(label: Field, kinds: str) -> bool:
    return label.shape in ((), (1,)) and label.dtype.kind in kinds


def about_classes(labels: np.ndarray | None, class_names: Iterable[str] | None) -> dict[str, Any]:
    """`Info`'s `num_classes` and `label_names`, from every label and the names that the user gave."""
    names, count = None if class_names is None else list(class_names), None
    if labels is not None and labels.size and may_be_words(field_of(labels)):
        names = _names_of(labels, names)
    elif labels is not None and labels.size and _is_single(field_of(labels), "iub"):
        largest = int((labels[0] if labels.strides[0] == 0 else labels).max())  # a broadcast has one value
        count = 2 if labels.dtype == bool else largest + 1 if largest >= 0 else None
        if names is not None:
            check_named(np.array(largest), len(names))
    if names is None:
        return {"num_classes": count, "label_names": {}}
    return {"num_classes": len(names), "label_names": {"label": names}}


def check_named(numbers: np.ndarray, count: int) -> None:
    if (largest := numbers.max(initial=0)) >= count:
        raise DataError(f"Label {largest} has no name among {count} class_names. Add the rest.")


def _names_of(labels: np.ndarray, given: list[str] | None) -> list[str]:
    values = labels.ravel().tolist()
    others = [row for row, value in enumerate(values) if not isinstance(value, str | bytes)]
    if others:
        fix = (
            "Convert it, as with astype(int)"
            if len(others) == len(values)
            else "Name it, or leave that row out"
        )
        raise DataError(f"'label' holds {values[others[0]]!r} at row {others[0]}, which is no word. {fix}.")
    if given is None:
        return in_class_order(map(_text, set(values)))
    Numbering(given)(labels)
    return given


def in_class_order(words: Iterable[str]) -> list[str]:
    """Sorted; by value where all are numbers, so that "10" is not class 2."""
    names = sorted(words)
    return sorted(names, key=int) if all(name.isdecimal() for name in names) else names


def _text(word: Any) -> str:
    return word.decode(errors="surrogateescape") if isinstance(word, bytes) else str(word)


class Numbering:
    """Turns an array of words into one of class numbers, of the same shape."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {_text(name): number for number, name in enumerate(self._names)}

    def __call__(self, words: np.ndarray) -> np.ndarray:
        try:
            numbers = [self._numbers[_text(word)] for word in words.ravel().tolist()]
        except KeyError as error:
            raise DataError(
                f"The label {error} is not among class_names. Add it, or mend the label."
            ) from None
        return np.array(numbers, np.int32).reshape(words.shape)


def as_numbers(labels: np.ndarray, info: Info) -> np.ndarray:
    """One integer a row, from a source that `has_classes`."""
    numbers = Numbering(info.label_names["label"])(labels) if has_words(info) else labels
    return numbers.reshape(len(numbers)).astype(
        np.int32 if numbers.dtype == bool else numbers.dtype, copy=False
    )
