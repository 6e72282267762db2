"""A source's classes as a whole: whether they fit a step, and whether two sources agree on them."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from input_pipeline.io.resources import ranges
from input_pipeline.schema import NO_LABEL, DataError, Field, Info, field_of, is_plus_or_minus_one
from input_pipeline.sources.source import Redescribed, Source

# The forms that a class comes in, and the number that it stands for.
#
# A class is one value an example, bare or in a column of width one: an integer, a boolean or a word.
# Anything else, such as floats or multi-hot rows, passes through as it is.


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


# A source's classes as a whole: whether they fit a step, and whether two sources agree on them.


PLUS_OR_MINUS_ONE = (
    "The labels are -1 and 1, but -1 means no label. Make them 0 and 1, with (labels + 1) // 2."
)

_LABELS_PER_READ = 1 << 16


def class_numbers(source: Source) -> np.ndarray:
    """Every example's, from a source that `has_classes`."""
    return as_numbers(source.column("label"), source.info)


def in_parts(source: Source) -> Iterator[np.ndarray]:
    """The same, in bounded memory."""
    for rows in ranges(len(source), source.rows_at_once(_LABELS_PER_READ)):
        yield as_numbers(source.read(np.arange(rows.start, rows.stop), ["label"])["label"], source.info)


class LabelCheck:
    """Refuses class numbers of `source` that `step` has no place for."""

    def __init__(self, source: Source, step: str, num_classes: int) -> None:
        self._source, self._step, self._num_classes = source, step, num_classes
        self._knows_minus_one = False

    def __call__(self, numbers: np.ndarray) -> None:
        least, most = int(numbers.min(initial=0)), int(numbers.max(initial=0))
        if least < NO_LABEL:
            raise self._error(least, f"Only {NO_LABEL} means no label: renumber it.")
        if most >= self._num_classes:
            raise self._error(
                most, f"Subtract 1 if they count from 1; use {NO_LABEL} for no label; or add classes."
            )
        if least == NO_LABEL and not self._knows_minus_one:
            self._check_minus_one()
            self._knows_minus_one = True

    def _check_minus_one(self) -> None:
        """It means no label among named classes, beside a class 0, or where no example has a label."""
        found: set[int] = set()
        if "label" in self._source.info.label_names:
            return
        for numbers in in_parts(self._source.unselected):
            if 0 in (found := found.union(np.unique(numbers).tolist())):
                return
        if is_plus_or_minus_one(list(found)):
            raise self._error(-1, PLUS_OR_MINUS_ONE)
        if found != {NO_LABEL}:
            raise self._error(
                -1, "It has no class 0, so -1 may be a class. If it means no label, pass class_names."
            )

    def _error(self, label: int, mend: str) -> ValueError:
        return ValueError(
            f"{self._step} takes labels from 0 to {self._num_classes - 1}, but {self._source.info.name} has "
            f"the label {label}. {mend}"
        )


def with_shared_classes(sources: Mapping[str, Source]) -> dict[str, Source]:
    """The sources, such that a class has one number in all. Words are renumbered; numbers must agree."""
    given = [
        source.info.label_names["label"] for source in sources.values() if "label" in source.info.label_names
    ]
    in_words = {key: source for key, source in sources.items() if has_words(source.info)}
    if in_words:
        words = {name for source in in_words.values() for name in source.info.label_names["label"]}
        names = [*given[0], *in_class_order(words - set(given[0]))]
        others = {
            key: each for key, each in sources.items() if key not in in_words and has_classes(each.info)
        }
        numbered = [key for key, each in others.items() if (class_numbers(each) >= 0).any()]
        if numbered and not any("label" in each.info.label_names for each in others.values()):
            raise DataError(
                f"The labels of {next(iter(in_words))} are words, but those of {numbered[0]} are numbers "
                "with no names. Give that one class_names."
            )
        sources = {**sources, **{key: renamed(source, names) for key, source in in_words.items()}}
    infos = {key: source.info for key, source in sources.items()}
    for field in dict.fromkeys(field for info in infos.values() for field in info.label_names):
        named = {
            key: list(info.label_names[field]) for key, info in infos.items() if field in info.label_names
        }
        longest = max(named, key=lambda key: len(named[key]))
        for key, own in named.items():
            _compare(field, (longest, named[longest]), (key, own))
    return dict(sources)


def _compare(field: str, first: tuple[str, list[str]], second: tuple[str, list[str]]) -> None:
    for number, (ours, theirs) in enumerate(zip(first[1], second[1], strict=False)):
        if ours != theirs:
            raise DataError(
                f"The classes differ: {field} {number} is {ours!r} in {first[0]} and {theirs!r} in "
                f"{second[0]}. Make each split with the same class_names."
            )


def widest(infos: Sequence[Info]) -> Info:
    """The first, with the classes of all. Their names must agree."""
    by_length = sorted(
        (each for info in infos[::-1] for each in info.label_names.items()), key=lambda x: len(x[1])
    )
    names, count = dict(by_length), max(info.num_classes or 0 for info in infos)
    if "label" in names and count > len(names["label"]):
        names["label"] = [*names["label"], *map(str, range(len(names["label"]), count))]
    return dataclasses.replace(infos[0], label_names=names, num_classes=count or None)


def renamed(source: Source, first: Sequence[str]) -> Source:
    """A source whose labels are words, numbered by `first` and then by what other words it has."""
    names = [*first, *in_class_order(set(source.info.label_names["label"]) - set(first))]
    if list(source.info.label_names["label"]) == names:
        return source
    label_names = {**source.info.label_names, "label": names}
    return Redescribed(
        source, dataclasses.replace(source.info, num_classes=len(names), label_names=label_names)
    )
