"""The values in a table's label column decide what the field `"label"` holds.

| Values | `"label"` |
|---|---|
| Integers from 0, or true and false | Those numbers, as int32 |
| Strings | The index of the class, as int32 |
| Other numbers, or a Parquet float column without gaps | A float32 regression target |
| Several columns, or lists of numbers | A float32 vector. The columns are its class names |
| Lists of strings, or of Hugging Face `ClassLabel` values | A float32 multi-hot vector |

**Integer labels.** `class_names` names the classes. If it lists the integers themselves, they are renumbered
in that order. If more than two thirds of a column are numbers, a string among them is a bad row, unless
`class_names` contains it.

**String labels.** The classes are the train split's strings in sorted order, or else `class_names`. A class
that occurs only in a held-out split comes last. A file such as `test.csv` that you load by its own path
numbers its classes as the `train.csv` beside it does. Strings that differ only in letter case, spacing or a
final full stop are one class, unless they are single letters or `class_names` lists both.

**Missing labels.** An empty cell, `#N/A` or -1 gives the label -1, which means that the example has no label.
Among integers, so do `NA`, `NULL` and `nan`. Recipes never hold out such rows. A missing regression target is
a bad row. A split whose label column is empty or absent has no `"label"` field.

**Ambiguous labels.** These values raise a `DataError` until `class_names` says what they mean:

- Only -1 and 1. Pass `[-1, 1]` for two classes, or `[0, 1]` if -1 means no label.
- Integers that repeat, but would leave more than 1,000 classes unused. Pass the integers if they are class
  ids, or a single name if they are a regression target.
- `NA`, `N/A`, `NULL`, `nan`, `None` or `?` among strings. Pass the classes, with or without that string.
- Cells such as `scab rust` or `Mass|Edema`, whose parts also occur alone or in other combinations. Pass the
  single tags for multi-hot labels, or the whole cells for one class each. Names such as `tomato healthy` and
  `potato healthy`, which merely share a word, are single classes unless the column is called `tags` or
  `labels`.
- Two-letter codes that differ only in case, such as `AA` and `Aa`. Pass the classes.
"""

# The classes of every format are numbered here, including those of class folders and of boxes.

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
from input_pipeline.formats.tables.summary import (
    NOT_AVAILABLE,
    ColumnSummary,
    distinct,
    is_missing,
    parse_number,
)
from input_pipeline.formats.tables.table import Array, arrow, as_numpy, is_list, plain
from input_pipeline.schema import BOX_LABELS, NO_LABEL, AmbiguityError, is_plus_or_minus_one
from input_pipeline.sources.classes import in_class_order

Counts = collections.Counter[Any]
Numbers = Mapping[Any, float | None]  # The number that each value holds, if any.
Classes = dict[Any, int | str]  # Each value's class, or the reason why it has none.
Faults = dict[int, str]  # The reason why each bad row cannot be used.

_LOOKS_LIKE_DECIMAL = re.compile(r"[-+]?\d[\d.,\s]*[.,]\d+")
_SPACES = r"\s+"
_TAG_SEPARATORS = (r"\s*[|;+]\s*|[\[\]]", r"['\"]?\s*,\s*['\"]?|\[['\"]?|['\"]?\]", _SPACES)
_SHORT_WORDS = {"ok", "no", "ng"}  # These are not codes, so their letter case does not matter.
_MAX_UNUSED_CLASSES = 1000
_MAX_DISTINCT_FRACTION = 0.8  # Integers that repeat less than this are not classes.

_log = logging.getLogger(__name__)


class Labels(NamedTuple):
    """Says how to read a table's labels.

    Attributes:
        columns: The columns that hold them.
        read: Takes a batch of each column, and returns the labels and the bad rows.
        names: The names of the classes, or of the regression targets.
        num_classes: How many classes there are, if that is known.
    """

    columns: Sequence[str]
    read: Callable[..., tuple[np.ndarray, Faults]]
    names: Sequence[str] | None = None
    num_classes: int | None = None


def folder_classes(folders: Collection[str]) -> list[str]:
    """Returns the classes that these folders stand for, in label order. Numbered ones keep their numbers."""
    numbers = {int(name): name for name in folders if name.isascii() and name.isdecimal()}
    if len(numbers) == len(folders) > 0 and max(numbers) + 1 - len(numbers) <= _MAX_UNUSED_CLASSES:
        return [numbers.get(number, str(number)) for number in range(max(numbers) + 1)]
    return in_class_order(folders)


def infer_labels(
    columns: Sequence[str],
    splits: Sequence[ColumnSummary],
    declared: Sequence[str] | None,
    given: Sequence[str] | None,
    *,
    keeps_types: bool,
) -> Labels:
    """Decides what a table's label columns mean, and returns how to read them.

    Args:
        columns: The label's columns. Several columns are regression targets.
        splits: What the first column holds in each split. The first split's classes are numbered first.
        declared: The class names that the file gives.
        given: The user's `class_names`.
        keeps_types: Whether a column of floats holds regression targets even if all are whole numbers.

    Raises:
        AmbiguityError: If the values could mean several things.
        ValueError: If `given` does not have a name for each of several columns.
    """
    if len(columns) > 1:
        return _regression_labels(columns, given or columns)
    column = columns[0]
    first = next(split for split in splits if split.has_values)
    if first.type == "array" and not declared:
        return _vector_labels(column, first.shape, given)
    counts = sum((split.counts for split in splits), Counts())
    has_lists = any(split.type in ("array", "list") for split in splits)
    numbers = {value: parse_number(value) for value in counts}
    present = {value: number for value, number in numbers.items() if not is_not_available(value)}
    are_given_names = given and set(given).issuperset(
        _label_text(value) for value, number in present.items() if number != NO_LABEL
    )
    names: Sequence[str] | None
    if not declared and (are_given_names or _are_string_labels(present, counts)):
        if not has_lists and (tags := _tag_labels(column, counts, given)):
            return tags
        names, classes = _classes_by_name(column, [split.counts for split in splits], given)
    elif not declared and _are_regression_targets(first, present, given, keeps_types):
        return _regression_labels(columns, None)
    else:
        names, classes = _classes_by_number(numbers, declared, given)
    integers: list[Any] = [number for number in present.values() if isinstance(number, int)]
    count = len(names) if names else _count_classes(column, integers, counts.total())
    if has_lists:
        return Labels(columns, lambda array: _read_class_sets(array, classes, count or 0), names, count)
    return Labels(columns, lambda array: _read_classes(array, classes), names, count or None)


def box_classes(
    labels: Iterable[Any],
    *,
    declared: Sequence[str] | None,
    given: Sequence[str] | None,
    are_names: bool = False,
) -> tuple[dict[Any, int], list[str]]:
    """Returns the class of each usable label of a data set's boxes, and the classes' names.

    The labels are read as `infer_labels` reads single classes. With `are_names`, even digits are names.
    """
    counts = Counts(x for x in labels if isinstance(x, str | int | float) and not is_missing(x))
    numbers = {value: parse_number(value) for value in counts}
    are_names = are_names or bool(given and set(given).issuperset(map(_label_text, counts)))
    names: Sequence[str] | None
    if not declared and counts and (are_names or _are_string_labels(numbers, counts)):
        names, classes = _classes_by_name(BOX_LABELS, [counts], given)
    else:
        names, classes = _classes_by_number(numbers, declared, given)
        integers = [number for number in classes.values() if isinstance(number, int)]
        names = names or list(map(str, range(_count_classes(BOX_LABELS, integers, counts.total()) or 1)))
    return {k: v for k, v in classes.items() if isinstance(v, int) and 0 <= v < len(names)}, list(names)


def is_not_available(value: Any) -> bool:
    """Returns whether a cell is a string that usually marks a missing value, such as "N/A"."""
    return isinstance(value, str) and (value.strip().lower() in NOT_AVAILABLE or value in ("None", "?"))


def _is_continuous(value: Any, number: float | None) -> bool:
    """Returns whether a value is a number that cannot be a class: a fraction, or an integer below -1."""
    if number is None:
        return bool(_LOOKS_LIKE_DECIMAL.fullmatch(str(value)))
    return math.isfinite(number) and (isinstance(number, float) or number < NO_LABEL)


def _are_string_labels(numbers: Numbers, counts: Counts) -> bool:
    """Returns whether the values are the names of classes.

    They are if a third of the rows hold strings. Fewer strings among numbers are bad rows. Integers that are
    too large for a class's number are ids, and so count as names too.
    """
    if any(isinstance(number, int) and number >= 2**31 for number in numbers.values()):
        return not any(_is_continuous(value, number) for value, number in numbers.items())
    strings = [value for value in numbers if numbers[value] is None and not _is_continuous(value, None)]
    return 3 * sum(counts[value] for value in strings) >= sum(counts[value] for value in numbers) > 0


def _are_regression_targets(
    first: ColumnSummary, numbers: Numbers, given: Sequence[str] | None, keeps_types: bool
) -> bool:
    """Returns whether the numbers are regression targets, judging by the first split.

    A single class name, given for numbers that are not all 0, is the name of a regression target.
    """
    if any(_is_continuous(value, numbers[value]) for value in first.counts if value in numbers):
        return True
    if given:
        return len(given) == 1 and any(numbers.values())
    return keeps_types and first.has_floats and not first.has_missing


def _count_classes(column: str, numbers: Sequence[int], num_rows: int) -> int | None:
    """Returns how many classes some integer labels imply, or None if they do not repeat as classes do."""
    if is_plus_or_minus_one(numbers):
        raise AmbiguityError(
            f"{column!r} holds only -1 and 1, but -1 usually means no label.",
            ("If they are two classes", {"class_names": [-1, 1]}),
            ("If -1 means no label", {"class_names": [0, 1]}),
        )
    count = 1 + max(numbers, default=-1)
    used = sorted(set(numbers) - {NO_LABEL})
    if count - len(used) <= _MAX_UNUSED_CLASSES:
        return count
    if len(used) > _MAX_DISTINCT_FRACTION * num_rows:
        return None
    raise AmbiguityError(
        f"{column!r} holds {len(used):,} different numbers, which would make {count:,} classes.",
        ("If they are ids of classes", {"class_names": used}),
        ("If they are regression targets", {"class_names": [column]}),
    )


def _classes_by_number(
    numbers: Numbers, declared: Sequence[str] | None, given: Sequence[str] | None
) -> tuple[Sequence[str] | None, Classes]:
    """Returns the class names, if any, and the class of each integer label.

    The integers keep their values, unless `given` puts the declared names in another order.
    """
    names = given or declared
    renumbered = {}
    if given and declared and set(declared) <= set(given):
        first_index = {name: index for index, name in reversed(list(enumerate(given)))}
        renumbered = {number: first_index[name] for number, name in enumerate(declared)}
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


def _classes_by_name(
    column: str, splits: Sequence[Counts], given: Sequence[str] | None
) -> tuple[list[str], Classes]:
    """Returns the class names, and the class of each string label.

    Spellings of one name, such as "Cat" and "cat", are one class unless `given` tells them apart.
    """
    names = list(given) if given else _infer_class_names(column, splits)
    name_by_key = {_spelling_key(name): name for name in reversed(names)}
    numbers = {composed(name): number for number, name in enumerate(names)}
    classes = Classes()
    for value in dict.fromkeys(value for counts in splits for value in counts):
        text = _label_text(value)
        if text not in numbers and (name := name_by_key.get(_spelling_key(text))):
            _log.info("The label %r is taken for %r. To keep both, pass class_names.", text, name)
            text = composed(name)
        is_unlabelled = parse_number(value) == NO_LABEL or is_not_available(value)
        classes[value] = numbers.get(text, NO_LABEL if is_unlabelled else "is not in class_names")
    return names, classes


def _infer_class_names(column: str, splits: Sequence[Counts]) -> list[str]:
    """Returns each class under its commonest spelling. Those that the first split lacks come last."""
    names: list[str] = []
    name_by_key: dict[str, str] = {}
    for counts in (splits[0], sum(splits[1:], Counts())):
        ranked = sorted(counts, key=lambda value: (-counts[value], _is_unusual_spelling(_label_text(value))))
        texts = [_label_text(value) for value in ranked if parse_number(value) != NO_LABEL]
        new = {name_by_key.setdefault(_spelling_key(text), text) for text in texts} - set(names)
        if names and new:
            _log.info("The train split has no %s. They are numbered last.", ", ".join(sorted(new)[:10]))
        names += in_class_order(new)
    _check_class_names(column, names, {_label_text(value) for counts in splits for value in counts})
    return names


def _check_class_names(column: str, names: Sequence[str], spellings: Collection[str]) -> None:
    """Raises an AmbiguityError if a name may mark missing values, or if short codes were merged."""
    if missing := [name for name in names if is_not_available(name)]:
        raise AmbiguityError(
            f"The label {missing[0]!r} in {column!r} could be a class or a missing value.",
            ("If it is a missing value", {"class_names": [name for name in names if name not in missing]}),
            ("If it is a class", {"class_names": list(names)}),
        )
    texts = {text for text in spellings if parse_number(text) != NO_LABEL}
    were_merged = len(texts) > len(names)
    if were_merged and max(map(len, texts)) <= 2 and not _SHORT_WORDS.issuperset(map(_spelling_key, texts)):
        raise AmbiguityError(
            f"Some labels in {column!r} differ only in letter case, which matters in short codes.",
            ("If they are different classes", {"class_names": sorted(texts)}),
            ("If they are the same", {"class_names": list(names)}),
        )


def _label_text(value: Any) -> str:
    return composed(str(int(value) if isinstance(value, float) and value.is_integer() else value)).strip()


def _is_unusual_spelling(text: str) -> bool:
    return text.isupper() or text.endswith(".") or not unicodedata.is_normalized("NFKC", text)


def _spelling_key(text: str) -> str:
    """Returns a key that all spellings of a name share. Single letters keep their case."""
    text = unicodedata.normalize("NFKC", text)
    return text if len(text) == 1 else " ".join(text.casefold().removesuffix(".").split())


def _tag_labels(column: str, values: Iterable[Any], given: Sequence[str] | None) -> Labels | None:
    """Reads cells such as "scab rust" as sets of classes, if `given` has the parts and not the whole cell.

    Returns:
        How to read the sets, or None if each cell is one class.

    Raises:
        AmbiguityError: If there is no `given`, and the cells look like sets of classes.
    """
    cells = {value: _label_text(value) for value in values if not is_not_available(value)}
    for separator in _TAG_SEPARATORS:
        tags = {value: list(filter(None, re.split(separator, text))) for value, text in cells.items()}
        compound = [value for value in tags if len(tags[value]) > 1 and cells[value] not in (given or ())]
        if not compound:
            continue
        uses = collections.Counter(tag for parts in tags.values() for tag in set(parts))
        if given:
            if uses.keys() <= set(given):
                multi_hot = {value: np.isin(given, parts) for value, parts in tags.items()}
                return Labels(
                    [column], functools.partial(_read_tags, multi_hot, len(given)), given, len(given)
                )
            continue
        standalone = {parts[0] for parts in tags.values() if len(parts) == 1}
        if separator != _SPACES or plain(column) in ("tags", "labels"):
            are_recombined = any(uses[tag] > 1 for value in compound for tag in tags[value])
        else:  # Single classes such as "tomato healthy" and "potato healthy" share words too.
            are_recombined = len(tags) > len(uses) and len({len(parts) for parts in tags.values()}) > 1
        for value in compound:
            parts_are_classes = standalone.issuperset(tags[value]) or all(map(str.isdecimal, tags[value]))
            if parts_are_classes or are_recombined or re.search(r"\||^\[", cells[value]):
                raise AmbiguityError(
                    f"The label {cells[value]!r} in {column!r} could be one class or several.",
                    ("If it is several", {"class_names": in_class_order(uses)}),
                    ("If it is one", {"class_names": in_class_order(set(cells.values()))}),
                    ("If the column is not a label", {"label": ""}),
                )
    return None


def _regression_labels(columns: Sequence[str], names: Sequence[str] | None) -> Labels:
    """Reads a number from each column. The label is a vector if `names` is given, and otherwise a scalar."""
    if names and len(names) != len(columns):
        raise ValueError(f"class_names needs a name for each of the {len(columns)} label columns.")

    def read_column(column: str, array: Array) -> tuple[np.ndarray, Faults]:
        def convert(value: Any) -> float | str:
            number = parse_number(value)
            if number is not None and math.isfinite(number):
                return number
            found = "empty" if is_missing(value) else f"{value!r:.80}"
            return f"{column!r} is {found}, but must be a number such as 1234.5"

        return _convert_values(array, convert, np.zeros((), np.float32))

    def read(*arrays: Array) -> tuple[np.ndarray, Faults]:
        targets, faults = zip(*map(read_column, columns, arrays), strict=True)
        return np.column_stack(targets) if names else targets[0], dict(collections.ChainMap(*faults))

    return Labels(columns, read, names, len(names) if names else None)


def _vector_labels(column: str, shape: tuple[int, ...], names: Sequence[str] | None) -> Labels:
    """Reads a column whose values are lists of numbers of one shape."""

    def valid_rows(array: Array) -> np.ndarray | None:
        rows = as_numpy(array) if is_list(array.type) else None
        return rows if rows is not None and rows.shape[1:] == shape and np.isfinite(rows).all() else None

    def convert(value: Any) -> Any:
        if isinstance(value, list) and (rows := valid_rows(arrow().array([value]))) is not None:
            return rows[0]
        return f"{column!r} is {value!r:.80}, but must be numbers of shape {shape}"

    def read(array: Array) -> tuple[np.ndarray, Faults]:
        if (rows := valid_rows(array)) is not None:
            return rows.astype(np.float32), {}
        return _convert_values(array, convert, np.zeros(shape, np.float32))

    return Labels([column], read, names, len(names) if names else None)


def _read_classes(array: Array, classes: Classes) -> tuple[np.ndarray, Faults]:
    return _convert_values(array, lambda value: _class_of(value, classes), np.array(NO_LABEL, np.int32))


def _read_class_sets(array: Array, classes: Classes, count: int) -> tuple[np.ndarray, Faults]:
    def convert(value: Any) -> Any:
        found = [_class_of(item, classes) for item in (value if isinstance(value, list) else [value])]
        faults = [fault for fault in found if isinstance(fault, str)]
        return faults[0] if faults else np.isin(np.arange(count), found)

    return _convert_values(array, convert, np.zeros(count, np.float32))


def _read_tags(multi_hot: Mapping[Any, np.ndarray], count: int, array: Array) -> tuple[np.ndarray, Faults]:
    no_tags = np.zeros(count, np.float32)
    return _convert_values(array, lambda value: multi_hot.get(value, no_tags), no_tags)


def _class_of(value: Any, classes: Classes) -> int | str:
    """Returns a value's class, or the reason why it has none."""
    if is_missing(value):
        return NO_LABEL
    found = classes.get(value) if isinstance(value, str | int | float) else None
    if isinstance(found, int):
        return found
    return f"the label {value!r:.80} {found or 'is not a single number or string, as the others are'}"


def _convert_values(
    array: Array, convert: Callable[[Any], Any], fill: np.ndarray
) -> tuple[np.ndarray, Faults]:
    """Converts a batch of a column to labels, and returns them with the bad rows.

    Args:
        array: The batch.
        convert: Returns a value's label, or a string that says why it has none. It is called once for each
            distinct scalar.
        fill: The label of a bad row. It also gives the labels' shape and dtype.
    """
    if arrow().types.is_nested(array.type):
        values, indices = array.to_pylist(), np.arange(len(array))
    else:
        values, indices = distinct(array)
    results = list(map(convert, values))
    labels = np.array([fill if isinstance(result, str) else result for result in results], fill.dtype)
    is_bad = np.array([isinstance(result, str) for result in results], bool)
    faults = {row: results[indices[row]] for row in np.flatnonzero(is_bad[indices]).tolist()}
    return labels.reshape(-1, *fill.shape)[indices], faults
