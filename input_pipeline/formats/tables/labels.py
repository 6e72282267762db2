"""Works out "label" from the values of a table's label columns, or from the names of class folders.

A label is one class, a set of classes, or amounts. Every format's labels are numbered here.
"""

import collections
import functools
import logging
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.formats.listing import composed
from input_pipeline.formats.tables.survey import NOT_AVAILABLE, Column, distinct, is_missing, number_in
from input_pipeline.formats.tables.table import Array, arrow, as_numpy, is_list, plain
from input_pipeline.schema import NO_LABEL, AmbiguityError, is_plus_or_minus_one
from input_pipeline.sources.classes import in_class_order

Counts = collections.Counter[Any]
Classes = dict[Any, int | str]  # each value's class, or what is wrong with it
Faults = dict[int, str]

_LIKE_A_NUMBER = re.compile(r"[-+]?\d[\d.,\s]*[.,]\d+")
_SPACES = r"\s+"
_TAG_SEPARATORS = (r"\s*[|;+]\s*|[\[\]]", r"['\"]?\s*,\s*['\"]?|\[['\"]?|['\"]?\]", _SPACES)
_MOST_UNUSED_CLASSES, _SHARE_OF_DISTINCT_AMOUNTS = 1000, 0.8

_log = logging.getLogger(__name__)


class Labels(NamedTuple):
    """How to read a table's labels.

    Attributes:
        columns: Their columns.
        read: Takes a batch of each column. It returns the labels, and the reason for each row that is bad.
        names: The names of the classes, or of the amounts.
        num_classes: How many classes there are, if that is known.
    """

    columns: Sequence[str]
    read: Callable[..., tuple[np.ndarray, Faults]]
    names: Sequence[str] | None = None
    num_classes: int | None = None


def folder_classes(folders: Collection[str]) -> list[str]:
    """Returns the classes that these folders stand for, in label order. Numbered ones keep their numbers."""
    numbers = {int(name): name for name in folders if name.isascii() and name.isdecimal()}
    if len(numbers) == len(folders) > 0 and max(numbers) + 1 - len(numbers) <= _MOST_UNUSED_CLASSES:
        return [numbers.get(number, str(number)) for number in range(max(numbers) + 1)]
    return in_class_order(folders)


def fit_labels(
    names: Sequence[str],
    splits: Sequence[Column],
    declared: Sequence[str] | None,
    given: Sequence[str] | None,
    *,
    keeps_types: bool,
) -> Labels:
    """Returns the way to read the labels.

    Args:
        names: The label's columns.
        splits: What the first of them holds in each split. The first split's classes are numbered first.
        declared: The class names that the file gives.
        given: The user's `class_names`.
        keeps_types: Whether a column of floats holds amounts even if all are whole numbers.

    Raises:
        AmbiguityError: If the values could mean several things.
    """
    if len(names) > 1:
        return _amounts(names, given or names)
    name, first = names[0], next(column for column in splits if column.kind != "empty" or column.counts)
    counts = sum((column.counts for column in splits), Counts())
    has_lists = any(column.kind in ("array", "list") for column in splits)
    if first.kind == "array" and not declared:
        return _vectors(name, first.shape, given)
    numbers = {value: number_in(value) for value in counts}
    known = {value: number for value, number in numbers.items() if not is_not_available(value)}
    by_name = given and {_text(x) for x, number in known.items() if number != NO_LABEL} <= {*given}
    class_names: Sequence[str] | None
    if not declared and (by_name or _are_words(known, counts)):
        if not has_lists and (tags := _tags(name, counts, given)):
            return tags
        class_names, classes = _by_name(name, [column.counts for column in splits], given)
    elif not declared and _are_amounts(first, known, given, keeps_types):
        return _amounts(names, None)
    else:
        class_names, classes = _by_number(numbers, declared, given)
    used = {number for number in classes.values() if isinstance(number, int)}
    count: int | None = len(class_names) if class_names else 1 + max(used, default=-1)
    if not class_names:
        count = _checked_count(name, [int(x or 0) for x in known.values() if isinstance(x, int)], counts)
    if has_lists:
        return Labels(names, lambda array: _read_sets(array, classes, count or 0), class_names, count)
    return Labels(names, lambda array: _read_classes(array, classes), class_names, count or None)


def is_not_available(value: Any) -> bool:
    return isinstance(value, str) and (value.strip().lower() in NOT_AVAILABLE or value in ("None", "?"))


def _is_an_amount(value: Any, number: float | None) -> bool:
    if number is None:
        return bool(_LIKE_A_NUMBER.fullmatch(str(value)))
    return math.isfinite(number) and (isinstance(number, float) or number < NO_LABEL)


def _are_words(numbers: Mapping[Any, float | None], counts: Counts) -> bool:
    """A few words among numbers are bad rows. Numbers that are too large for a class are ids."""
    if any(isinstance(number, int) and number >= 2**31 for number in numbers.values()):
        return not any(_is_an_amount(*pair) for pair in numbers.items())
    words = sum(counts[x] for x, number in numbers.items() if number is None and not _is_an_amount(x, None))
    return 3 * words >= sum(counts[value] for value in numbers) > 0


def _are_amounts(
    first: Column, numbers: Mapping[Any, float | None], given: Sequence[str] | None, keeps_types: bool
) -> bool:
    """The first split decides. One class name for numbers that are not all 0 names an amount."""
    if any(_is_an_amount(value, numbers[value]) for value in first.counts if value in numbers):
        return True
    if given:
        return len(given) == 1 and any(numbers.values())
    return keeps_types and first.has_floats and not first.has_gaps


def _checked_count(column: str, numbers: Sequence[int], counts: Counts) -> int | None:
    """Returns how many classes some numbers make, or None if they do not repeat as classes do."""
    if is_plus_or_minus_one(numbers):
        raise AmbiguityError(
            f"{column!r} holds only -1 and 1, but -1 usually means no label.",
            ("If they are two classes", {"class_names": [-1, 1]}),
            ("If -1 means no label", {"class_names": [0, 1]}),
        )
    count, used = 1 + max(numbers, default=-1), sorted({*numbers} - {NO_LABEL})
    if count - len(used) <= _MOST_UNUSED_CLASSES:
        return count
    if len(used) > _SHARE_OF_DISTINCT_AMOUNTS * counts.total():
        return None
    raise AmbiguityError(
        f"{column!r} holds {len(used):,} different numbers, which would make {count:,} classes.",
        ("If they are ids of classes", {"class_names": used}),
        ("If they are amounts", {"class_names": [column]}),
    )


def _by_number(
    numbers: Mapping[Any, float | None], declared: Sequence[str] | None, given: Sequence[str] | None
) -> tuple[Sequence[str] | None, Classes]:
    """Numbers keep their values, unless `given` puts the declared names in another order."""
    names, renumbered = given or declared, dict[int, int]()
    if given and declared and set(declared) <= set(given):
        places = {name: number for number, name in reversed(list(enumerate(given)))}
        renumbered = {number: places[name] for number, name in enumerate(declared)}
    limit = len(renumbered) or min(len(each) if each else math.inf for each in (given, declared))

    def class_of(value: Any, number: float | None) -> int | str:
        if is_not_available(value):
            return NO_LABEL
        if not isinstance(number, int):
            return "is not a class's number, as the others are; if it is a class, pass class_names"
        if not NO_LABEL <= number < limit:
            return f"is not among the {len(names or ())} classes that have names"
        return renumbered.get(number, number)

    return names, {value: class_of(value, number) for value, number in numbers.items()}


def _by_name(column: str, splits: Sequence[Counts], given: Sequence[str] | None) -> tuple[list[str], Classes]:
    """Spellings of one word are one class, under the commonest, unless `given` tells them apart."""
    spellings = {_folded(name): name for name in reversed(given or ())}
    names = list(given or ())
    unnamed = [] if given else [splits[0], sum(splits[1:], Counts())]
    for counts in unnamed:
        ranked = sorted(counts, key=lambda value: (-counts[value], _is_odd(_text(value))))
        words = [_text(value) for value in ranked if number_in(value) != NO_LABEL]
        new = {spellings.setdefault(_folded(word), word) for word in words} - {*names}
        if names and new:
            _log.info("The train split has no %s. They are numbered last.", ", ".join(sorted(new)[:10]))
        names += in_class_order(new)
    if not given:
        _check_words(column, names, {_text(value) for counts in splits for value in counts})
    numbers, classes = {composed(name): number for number, name in enumerate(names)}, Classes()
    for value in (value for counts in splits for value in counts if value not in classes):
        word = _text(value)
        if word not in numbers and (name := spellings.get(_folded(word))):
            _log.info("The label %r is taken for %r. To keep both, pass class_names.", word, name)
            word = composed(name)
        is_unlabelled = number_in(value) == NO_LABEL or is_not_available(value)
        classes[value] = numbers.get(word, NO_LABEL if is_unlabelled else "is not in class_names")
    return names, classes


def _check_words(column: str, names: Sequence[str], spellings: Collection[str]) -> None:
    if gaps := [name for name in names if is_not_available(name)]:
        raise AmbiguityError(
            f"The label {gaps[0]!r} in {column!r} could be a class or a missing value.",
            ("If it is a missing value", {"class_names": [name for name in names if name not in gaps]}),
            ("If it is a class", {"class_names": list(names)}),
        )
    words = {word for word in spellings if number_in(word) != NO_LABEL}
    if (
        len(words) > len(names)
        and max(map(len, words)) <= 2
        and not {*map(_folded, words)} <= {"ok", "no", "ng"}
    ):
        raise AmbiguityError(
            f"Some labels in {column!r} differ only in letter case, which matters in short codes.",
            ("If they are different classes", {"class_names": sorted(words)}),
            ("If they are the same", {"class_names": list(names)}),
        )


def _text(value: Any) -> str:
    return composed(str(int(value) if isinstance(value, float) and value.is_integer() else value)).strip()


def _is_odd(word: str) -> bool:
    return word.isupper() or word.endswith(".") or not unicodedata.is_normalized("NFKC", word)


def _folded(word: str) -> str:
    """Letter case tells single letters apart."""
    word = unicodedata.normalize("NFKC", word)
    return word if len(word) == 1 else " ".join(word.casefold().removesuffix(".").split())


def _tags(column: str, values: Iterable[Any], given: Sequence[str] | None) -> Labels | None:
    """Reads cells such as "scab rust" as sets of classes, if `given` has those and not the cell.

    Without `given`, it refuses cells that look like such sets.
    """
    cells = {value: _text(value) for value in values if not is_not_available(value)}
    for separator in _TAG_SEPARATORS:
        tags = {value: [x for x in re.split(separator, text) if x] for value, text in cells.items()}
        several = [value for value, own in tags.items() if len(own) > 1 and cells[value] not in (given or ())]
        uses = collections.Counter(tag for own in tags.values() for tag in {*own})
        if several and given and uses.keys() <= {*given}:
            rows = {value: np.isin(given, own) for value, own in tags.items()}
            return Labels([column], functools.partial(_read_tags, rows, len(given)), given, len(given))
        if not several or given:
            continue
        alone = {own[0] for own in tags.values() if len(own) == 1}
        if separator != _SPACES or plain(column) in ("tags", "labels"):
            are_combined = any(uses[tag] > 1 for value in several for tag in tags[value])
        else:  # Classes such as "tomato healthy" and "potato healthy" share words too.
            are_combined = len(tags) > len(uses) and len({len(own) for own in tags.values()}) > 1
        for value in several:
            are_classes = {*tags[value]} <= alone or all(map(str.isdecimal, tags[value]))
            if are_classes or are_combined or re.search(r"\||^\[", cells[value]):
                raise AmbiguityError(
                    f"The label {cells[value]!r} in {column!r} could be one class or several.",
                    ("If it is several", {"class_names": in_class_order(uses)}),
                    ("If it is one", {"class_names": in_class_order({*cells.values()})}),
                    ("If the column is no label", {"label": ""}),
                )
    return None


def _by_value(array: Array, read: Callable[[Any], Any], blank: np.ndarray) -> tuple[np.ndarray, Faults]:
    """Calls `read` once for each different value. It returns a label, or the reason why there is none."""
    if arrow().types.is_nested(array.type):
        values, rows = array.to_pylist(), np.arange(len(array))
    else:
        values, rows = distinct(array)
    results = list(map(read, values))
    labels = np.array([blank if isinstance(result, str) else result for result in results], blank.dtype)
    is_bad = np.array([isinstance(result, str) for result in results], bool)
    faults = {row: results[rows[row]] for row in np.flatnonzero(is_bad[rows]).tolist()}
    return labels.reshape(-1, *blank.shape)[rows], faults


def _class_of(value: Any, classes: Classes) -> int | str:
    if is_missing(value):
        return NO_LABEL
    found = classes.get(value) if isinstance(value, str | int | float) else None
    if isinstance(found, int):
        return found
    return f"the label {value!r:.80} {found or 'is not one number or word, as the others are'}"


def _read_classes(array: Array, classes: Classes) -> tuple[np.ndarray, Faults]:
    return _by_value(array, lambda value: _class_of(value, classes), np.array(NO_LABEL, np.int32))


def _read_sets(array: Array, classes: Classes, count: int) -> tuple[np.ndarray, Faults]:
    def read(value: Any) -> Any:
        numbers = [_class_of(each, classes) for each in (value if isinstance(value, list) else [value])]
        return next((x for x in numbers if isinstance(x, str)), None) or np.isin(np.arange(count), numbers)

    return _by_value(array, read, np.zeros(count, np.float32))


def _read_tags(rows: Mapping[Any, np.ndarray], count: int, array: Array) -> tuple[np.ndarray, Faults]:
    blank = np.zeros(count, np.float32)
    return _by_value(array, lambda value: rows.get(value, blank), blank)


def _amounts(columns: Sequence[str], names: Sequence[str] | None) -> Labels:
    if names and len(names) != len(columns):
        raise ValueError(f"class_names needs a name for each of the {len(columns)} label columns.")

    def read_one(column: str, array: Array) -> tuple[np.ndarray, Faults]:
        def amount(value: Any) -> float | str:
            if (number := number_in(value)) is not None and math.isfinite(number):
                return number
            what = "is empty" if is_missing(value) else f"is {value!r:.80}"
            return f"{column!r} {what}, but must be a number such as 1234.5"

        return _by_value(array, amount, np.zeros((), np.float32))

    def read(*arrays: Array) -> tuple[np.ndarray, Faults]:
        amounts, faults = zip(*map(read_one, columns, arrays), strict=True)
        return np.column_stack(amounts) if names else amounts[0], dict(collections.ChainMap(*faults))

    return Labels(columns, read, names, len(names or ()) or None)


def _vectors(column: str, shape: tuple[int, ...], names: Sequence[str] | None) -> Labels:
    def vector(value: Any) -> Any:
        numbers = as_numpy(arrow().array([value])) if isinstance(value, list) else None
        if numbers is not None and numbers.shape[1:] == shape and np.isfinite(numbers).all():
            return numbers[0]
        return f"{column!r} is {value!r:.80}, but must be numbers of shape {shape}"

    def read(array: Array) -> tuple[np.ndarray, Faults]:
        rows = as_numpy(array) if is_list(array.type) else None
        if rows is not None and rows.shape[1:] == shape and np.isfinite(rows).all():
            return rows.astype(np.float32), {}
        return _by_value(array, vector, np.zeros(shape, np.float32))

    return Labels([column], read, names, len(names or ()) or None)
