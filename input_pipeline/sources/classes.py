"""Turns labels into class numbers, and checks that they fit a step and that several sources agree on them.

A class label is one value for each example, as a scalar or in a column of width one. It is an integer, a
boolean or a string. Any other label, such as a float or a multi-hot row, passes through as it is.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from input_pipeline.io.resources import ranges
from input_pipeline.schema import (
    NO_LABEL,
    ClassLabelField,
    DataError,
    Field,
    Info,
    field_of,
    is_plus_or_minus_one,
)
from input_pipeline.sources.source import Source, WithInfo

PLUS_OR_MINUS_ONE = (
    "The labels are -1 and 1, but -1 means no label. Make them 0 and 1, with (labels + 1) // 2."
)

_SINGLE_SHAPES = ((), (1,))
_LABELS_PER_READ = 1 << 16


def has_classes(info: Info) -> bool:
    """Returns whether "label" holds one class for each example."""
    return isinstance(info.fields.get("label"), ClassLabelField)


def has_string_labels(info: Info) -> bool:
    """Returns whether "label" holds class names as strings, which a batch must turn into numbers."""
    return has_classes(info) and may_be_string_label(info.fields["label"])


def may_be_string_label(label: Field) -> bool:
    """Returns whether a field has one string or Python object for each example."""
    return label.shape in _SINGLE_SHAPES and label.dtype.kind in "USTO"


def infer_classes(labels: np.ndarray | None, class_names: Iterable[str] | None) -> dict[str, Any]:
    """Returns the `num_classes` and `label_names` arguments of an `Info`.

    Args:
        labels: Every example's label, or None if they are not known.
        class_names: The names that the user gave, if any.

    Raises:
        DataError: If a label is not among `class_names`, or if string labels are mixed with other values.
    """
    names = None if class_names is None else list(class_names)
    count = None
    if labels is not None and labels.size:
        if may_be_string_label(field_of(labels)):
            names = _names_of_string_labels(labels, names)
        elif labels.shape[1:] in _SINGLE_SHAPES and labels.dtype.kind in "iub":
            is_broadcast = labels.strides[0] == 0
            largest = int((labels[0] if is_broadcast else labels).max())
            count = 2 if labels.dtype == bool else max(largest + 1, 0)
            if names is not None:
                check_named(np.array(largest), len(names))
    if names is None:
        return {"num_classes": count or None, "label_names": {}}
    return {"num_classes": len(names), "label_names": {"label": names}}


def check_named(numbers: np.ndarray, count: int) -> None:
    """Raises DataError if a class number is too large to be one of `count` named classes."""
    largest = numbers.max(initial=0)
    if largest >= count:
        raise DataError(f"Label {largest} has no name among {count} class_names. Add the missing names.")


def _names_of_string_labels(labels: np.ndarray, given: list[str] | None) -> list[str]:
    values = labels.ravel().tolist()
    bad_rows = [row for row, value in enumerate(values) if not isinstance(value, str | bytes)]
    if bad_rows:
        row = bad_rows[0]
        has_strings = len(bad_rows) < len(values)
        fix = "Give it a name, or leave that row out" if has_strings else "Convert it, as with astype(int)"
        raise DataError(f"'label' holds {values[row]!r} at row {row}, which is not a string. {fix}.")
    if given is None:
        return in_class_order(map(_as_text, set(values)))
    LabelEncoder(given)(labels)  # This raises for a label that is not among them.
    return given


def in_class_order(names: Iterable[str]) -> list[str]:
    """Sorts class names. If all are numbers they are sorted by value, so that "10" comes after "9"."""
    ordered = sorted(names)
    return sorted(ordered, key=int) if all(name.isdecimal() for name in ordered) else ordered


def _as_text(label: Any) -> str:
    return label.decode(errors="surrogateescape") if isinstance(label, bytes) else str(label)


class LabelEncoder:
    """Turns an array of string labels into int32 class numbers of the same shape."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {_as_text(name): number for number, name in enumerate(self._names)}

    def __call__(self, labels: np.ndarray) -> np.ndarray:
        try:
            numbers = [self._numbers[_as_text(label)] for label in labels.ravel().tolist()]
        except KeyError as error:
            raise DataError(
                f"The label {error} is not among class_names. Add it, or fix the label."
            ) from None
        return np.array(numbers, np.int32).reshape(labels.shape)


def class_numbers(source: Source) -> np.ndarray:
    """Returns every example's class number, for a source that `has_classes`."""
    return _as_numbers(source.column("label"), source.info)


def class_number_chunks(source: Source) -> Iterator[np.ndarray]:
    """Yields the source's `class_numbers` a chunk at a time, so that memory stays bounded."""
    for rows in ranges(len(source), source.rows_at_once(_LABELS_PER_READ)):
        yield _as_numbers(source.read(np.arange(rows.start, rows.stop), ["label"])["label"], source.info)


def _as_numbers(labels: np.ndarray, info: Info) -> np.ndarray:
    if has_string_labels(info):
        labels = LabelEncoder(info.label_names["label"])(labels)
    elif labels.dtype == bool:
        labels = labels.astype(np.int32)
    return labels.reshape(len(labels))


class LabelCheck:
    """Raises ValueError for class numbers that a step, such as `one_hot`, cannot represent.

    Args:
        source: The source that the numbers come from.
        step: The step's name, for errors.
        num_classes: The number of classes that the step takes.
    """

    def __init__(self, source: Source, step: str, num_classes: int) -> None:
        self._source = source
        self._step = step
        self._num_classes = num_classes
        self._minus_one_is_checked = False

    def __call__(self, numbers: np.ndarray) -> None:
        smallest, largest = int(numbers.min(initial=0)), int(numbers.max(initial=0))
        if smallest < NO_LABEL:
            raise self._error(smallest, f"Only {NO_LABEL} means no label, so renumber it.")
        if largest >= self._num_classes:
            fix = f"Subtract 1 if they count from 1, use {NO_LABEL} for no label, or add classes."
            raise self._error(largest, fix)
        if smallest == NO_LABEL and not self._minus_one_is_checked:
            self._check_minus_one()
            self._minus_one_is_checked = True

    def _check_minus_one(self) -> None:
        """Accepts -1 as "no label" if the classes have names, if there is a class 0, or if all are -1."""
        if "label" in self._source.info.label_names:
            return
        found: set[int] = set()
        for numbers in class_number_chunks(self._source.unselected):
            found.update(np.unique(numbers).tolist())
            if 0 in found:
                return
        if is_plus_or_minus_one(list(found)):
            raise self._error(-1, PLUS_OR_MINUS_ONE)
        if found != {NO_LABEL}:
            fix = "It has no class 0, so -1 may be a class. If it means no label, pass class_names."
            raise self._error(-1, fix)

    def _error(self, label: int, fix: str) -> ValueError:
        return ValueError(
            f"{self._step} takes labels from 0 to {self._num_classes - 1}, but {self._source.info.name} has "
            f"the label {label}. {fix}"
        )


def with_shared_classes(sources: Mapping[str, Source]) -> dict[str, Source]:
    """Returns the sources such that a class has the same number in all. Their keys are used in errors.

    String labels are renumbered as needed. Integer labels keep their numbers, so their names must agree.

    Raises:
        DataError: If one number has two names, or if string labels meet integer labels that have no names.
    """
    sources = dict(sources)
    with_strings = [key for key, source in sources.items() if has_string_labels(source.info)]
    if with_strings:
        _check_numbers_have_names(sources, with_strings[0])
        all_names = (source.info.label_names.get("label") for source in sources.values())
        first = next(names for names in all_names if names is not None)
        strings = {name for key in with_strings for name in sources[key].info.label_names["label"]}
        names = [*first, *in_class_order(strings - set(first))]
        sources |= {key: renamed(sources[key], names) for key in with_strings}
    label_names = {key: source.info.label_names for key, source in sources.items()}
    for field in dict.fromkeys(field for names in label_names.values() for field in names):
        _check_names_agree(field, {key: names[field] for key, names in label_names.items() if field in names})
    return sources


def _check_numbers_have_names(sources: Mapping[str, Source], key_with_strings: str) -> None:
    numbered = {key: x for key, x in sources.items() if has_classes(x.info) and not has_string_labels(x.info)}
    if any("label" in source.info.label_names for source in numbered.values()):
        return
    for key, source in numbered.items():
        if (class_numbers(source) >= 0).any():
            raise DataError(
                f"The labels of {key_with_strings} are strings, but those of {key} are numbers with no "
                "names. Give that source class_names."
            )


def _check_names_agree(field: str, names: Mapping[str, Sequence[str]]) -> None:
    longest = max(names, key=lambda key: len(names[key]))
    for key in names:
        for number, (expected, found) in enumerate(zip(names[longest], names[key], strict=False)):
            if expected != found:
                raise DataError(
                    f"The classes differ: {field} {number} is {expected!r} in {longest} and {found!r} in "
                    f"{key}. Make each split with the same class_names."
                )


def renamed(source: Source, first: Sequence[str]) -> Source:
    """Renumbers a source's string labels, so that the classes `first` come before any others that it has."""
    current = list(source.info.label_names["label"])
    names = [*first, *in_class_order(set(current) - set(first))]
    if names == current:
        return source
    label_names = {**source.info.label_names, "label": names}
    return WithInfo(source, dataclasses.replace(source.info, num_classes=len(names), label_names=label_names))


def widest(infos: Sequence[Info]) -> Info:
    """Returns the first info, with all the classes that any of them knows. Their names must agree."""
    names: dict[str, Sequence[str]] = {}
    for info in infos:
        for field, own in info.label_names.items():
            names[field] = max(names.get(field, own), own, key=len)
    count = max(info.num_classes or 0 for info in infos)
    if "label" in names and count > len(names["label"]):
        names["label"] = [*names["label"], *map(str, range(len(names["label"]), count))]
    return dataclasses.replace(infos[0], label_names=names, num_classes=count or None)
