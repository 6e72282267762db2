"""From the values of the label columns to "label": a class, a set of classes, or amounts."""

import collections
import logging
import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.base.schema import NO_LABEL
from input_pipeline.datasets.folder_tree import composed
from input_pipeline.datasets.tables.survey import Tally, is_missing, number_in
from input_pipeline.sources.labels import in_class_order

Counts = collections.Counter[Any]

_LIKE_A_NUMBER = re.compile(r"[-+]?\d[\d.,\s]*[.,]\d+")
_MOST_UNUSED_CLASSES = 1000

_log = logging.getLogger(__name__)


class Labels(NamedTuple):
    read: Callable[[Mapping[str, Any]], Any]  # from a row's values; it raises ValueError with the reason
    blank: np.ndarray  # for a bad row; it has the shape and dtype of them all
    names: Sequence[str] | None = None
    num_classes: int | None = None


def fit_labels(
    columns: Sequence[str],
    tallies: Sequence[Tally],
    declared: Sequence[str] | None,
    given: Sequence[str] | None,
) -> Labels:
    """`tallies` are the first column's, in each split. The first split's classes are numbered first."""
    if len(columns) > 1:
        return _amounts(columns, given or columns)
    column, counts = columns[0], sum((tally.values for tally in tallies), Counts())
    forms = sum((tally.forms for tally in tallies), Counts())
    has_lists = any(tally.has_lists for tally in tallies)
    if has_lists and not declared and "words" not in forms:
        shapes = [form for form, _ in forms.most_common() if isinstance(form, tuple)]
        if len(shapes) == 1 or not counts or any(x.has_fractions for x in tallies if x.values):
            return _vectors(column, shapes[0], given)
    numbers = {value: number_in(value) for value in counts}
    by_name = given and {_text(x) for x, number in numbers.items() if number != NO_LABEL} <= {*given}
    if declared or not (by_name or _are_words(numbers, counts)):
        first = next((tally.values for tally in tallies if tally.values), counts)
        if not declared and any(_is_an_amount((value, numbers[value])) for value in first):
            return _amounts(columns, None)
        names, classes = _by_number(numbers, declared, given)
    else:
        names, classes = _by_name([tally.values for tally in tallies], given)
    count = len(names) if names else 1 + max((x for x in classes.values() if isinstance(x, int)), default=-1)
    if not (given or declared):
        _doubt_classes(column, classes, names, count)
    return (_sets if has_lists else _classes)(column, classes, count)._replace(
        names=names, num_classes=count or None
    )


def _doubt_classes(column: str, classes: Mapping[Any, Any], names: Sequence[str] | None, count: int) -> None:
    words = {name: re.findall(r"[^\s|;,'\"[\]]+", name) for name in names or ()}
    alone = {own[0] for own in words.values() if len(own) == 1}
    joined = (k for k, own in words.items() if len(own) > 1 and all(x in alone or x.isdecimal() for x in own))
    if example := next(joined, None):
        message = "%r is one class of %r. If it is several, give each a column of 0 and 1, or use JSON lists."
        _log.warning(message, example, column)
    elif not names and {*classes.values()} == {NO_LABEL, 1}:
        _log.warning(
            "%r has -1 and 1, and -1 means no label. For two classes, pass class_names=[-1, 1].", column
        )
    elif not names and count - len(classes) > _MOST_UNUSED_CLASSES:
        message = "%r has %d different numbers, up to %d. If they are ids, pass them as class_names."
        _log.warning(message, column, len(classes), count - 1)


def _is_an_amount(pair: tuple[Any, float | None]) -> bool:
    value, number = pair
    if number is None:
        return bool(_LIKE_A_NUMBER.fullmatch(value))
    return math.isfinite(number) and (isinstance(number, float) or number < NO_LABEL)


def _are_words(numbers: Mapping[Any, float | None], counts: Counts) -> bool:
    """A few words among numbers are bad rows. Numbers that are too large for a class are ids."""
    if any(isinstance(number, int) and number >= 2**31 for number in numbers.values()):
        return not any(map(_is_an_amount, numbers.items()))
    words = sum(counts[x] for x, number in numbers.items() if number is None and not _is_an_amount((x, None)))
    return 3 * words >= counts.total() > 0


def _by_number(
    numbers: Mapping[Any, float | None], declared: Sequence[str] | None, given: Sequence[str] | None
) -> tuple[Sequence[str] | None, dict[Any, int | str]]:
    """The names, and each value's class or what is wrong with it."""
    names, is_reordered = given or declared, given and declared and set(declared) <= set(given)
    limit = len(declared or names or ()) or math.inf

    def class_of(number: float | None) -> int | str:
        if not isinstance(number, int):
            return "is not a class's number, as the others are; if it is a class, pass class_names"
        if not NO_LABEL <= number < limit or number >= len(names or ()) > 0 and not is_reordered:  # noqa: RUF021
            return f"is not among the {len(names or ())} classes that have names"
        return (
            given.index(declared[number]) if is_reordered and given and declared and number >= 0 else number
        )

    return names, {value: class_of(number) for value, number in numbers.items()}


def _by_name(splits: Sequence[Counts], given: Sequence[str] | None) -> tuple[list[str], dict[Any, int | str]]:
    """Spellings of one word are one class, under the commonest, unless `given` tells them apart."""
    spellings = {_folded(name): name for name in reversed(given or ())}
    names = list(given or ())
    for counts in () if given else (splits[0], sum(splits[1:], Counts())):
        ranked = sorted(counts, key=lambda value: (-counts[value], _is_odd(_text(value))))
        words = [_text(value) for value in ranked if number_in(value) != NO_LABEL]
        new = {spellings.setdefault(_folded(word), word) for word in words} - {*names}
        if names and new:
            _log.warning("The train split has no %s. They are numbered last.", ", ".join(sorted(new)[:10]))
        names += in_class_order(new)
    numbers, classes = {composed(name): number for number, name in enumerate(names)}, dict[Any, int | str]()
    for value in (value for counts in splits for value in counts if value not in classes):
        word = _text(value)
        if word not in numbers and (name := spellings.get(_folded(word))):
            _log.warning("The label %r is taken for %r. To keep both, pass class_names.", word, name)
            word = composed(name)
        classes[value] = numbers.get(
            word, NO_LABEL if number_in(value) == NO_LABEL else "is not in class_names"
        )
    return names, classes


def _text(value: Any) -> str:
    return composed(str(int(value) if isinstance(value, float) and value.is_integer() else value)).strip()


def _is_odd(word: str) -> bool:
    return word.isupper() or word.endswith(".") or not unicodedata.is_normalized("NFKC", word)


def _folded(word: str) -> str:
    """Letter case tells single letters apart."""
    word = unicodedata.normalize("NFKC", word)
    return word if len(word) == 1 else " ".join(word.casefold().removesuffix(".").split())


def _class_of(value: Any, classes: Mapping[Any, int | str]) -> int:
    found = classes.get(value) if isinstance(value, str | int | float) else None
    if not isinstance(found, int):
        raise ValueError(f"the label {value!r:.80} {found or 'is not one number or word, as the others are'}")
    return found


def _classes(column: str, classes: Mapping[Any, int | str], count: int) -> Labels:
    def read(values: Mapping[str, Any]) -> int:
        return NO_LABEL if is_missing(value := values.get(column)) else _class_of(value, classes)

    return Labels(read, np.array(NO_LABEL, np.int32))


def _sets(column: str, classes: Mapping[Any, int | str], count: int) -> Labels:
    def read(values: Mapping[str, Any]) -> np.ndarray:
        own = [] if is_missing(own := values.get(column)) else own if isinstance(own, list) else [own]
        return np.isin(np.arange(count), [_class_of(each, classes) for each in own])

    return Labels(read, np.zeros(count, np.float32))


def _amounts(columns: Sequence[str], names: Sequence[str] | None) -> Labels:
    if names and len(names) != len(columns):
        raise ValueError(f"class_names needs a name for each of the {len(columns)} label columns.")

    def amount(column: str, value: Any) -> float:
        if (number := number_in(value)) is None or not math.isfinite(number):
            what = "is empty" if is_missing(value) else f"is {value!r:.80}"
            raise ValueError(f"{column!r} {what}, but must be a number such as 1234.5")
        return number

    def read(values: Mapping[str, Any]) -> Any:
        amounts = [amount(column, values.get(column)) for column in columns]
        return amounts if names else amounts[0]

    return Labels(read, np.zeros(len(columns) if names else (), np.float32), names, len(names or ()) or None)


def _vectors(column: str, shape: tuple[int, ...], names: Sequence[str] | None) -> Labels:
    def read(values: Mapping[str, Any]) -> np.ndarray:
        vector = np.asarray(values.get(column))
        if vector.shape != shape or vector.dtype.kind not in "biuf" or not np.isfinite(vector).all():
            raise ValueError(
                f"{column!r} is {values.get(column)!r:.80}, but must be numbers of shape {shape}"
            )
        return vector

    return Labels(read, np.zeros(shape, np.float32), names, len(names or ()) or None)
