"""Finds out what each column of a table holds, and turns the columns into a store's fields."""

import collections
import dataclasses
import math
import re
import unicodedata
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.formats.tables.table import FOLDER_SPLIT, Array, Table, arrow, as_numpy, is_list

# How R, SQL, spreadsheets and Python write a missing value.
NOT_AVAILABLE = {"na", "n/a", "#n/a", "<na>", "null", "nan", "\\n"}
_GAPS = NOT_AVAILABLE | {"", "none", "-", "--", "?", ".", "unknown", "missing"}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?|[+-]?(inf|infinity)", re.ASCII)
_GROUPED = re.compile(r"-?\d{1,3}(,\d{3})+\.\d+")  # Without the point, 1,234 could be either.
_TRUTHS = {"true": 1, "false": 0}
_SCALARS = ("empty", "int", "float", "text")  # Each can hold those before it.
_VALUES_ALWAYS_COUNTED = 1000
_MOST_EXACT_IN_FLOAT32 = 1 << 24


def number_in(value: Any) -> float | None:
    """Returns the number that a cell holds, as an int where it is a whole number."""
    if isinstance(value, str):
        if len(value) < 16 and value.isdecimal():
            return int(value)
        text = unicodedata.normalize("NFKC", value).replace("\N{MINUS SIGN}", "-").strip().lower()
        text = text.replace(",", "") if _GROUPED.fullmatch(text) else text
        value = float(text) if _NUMBER.fullmatch(text) else _TRUTHS.get(text)
    if not isinstance(value, int | float):
        return None
    return int(value) if isinstance(value, int) or value.is_integer() else value


def is_missing(value: Any) -> bool:
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def distinct(array: Array) -> tuple[list[Any], np.ndarray]:
    """Returns the different values of an array of single values, and each row's place among them."""
    encoded = arrow().compute.dictionary_encode(array, null_encoding="encode")
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def _as_numbers(array: Array) -> Array | None:
    """Returns a column of text as numbers, if it holds only numbers and gaps. "007" is an id."""
    (values, rows), numbers = distinct(array), []
    for value in values:
        is_gap = value is None or value.lower() in _GAPS
        number = None if is_gap else number_in(value)
        if not is_gap and (number is None or re.match(r"0\d", value)):
            return None
        if isinstance(number, int) and abs(number) >= 2**31:
            return None
        numbers.append(number)
    return arrow().array(numbers).take(rows)


@dataclasses.dataclass
class Column:
    """What a column holds.

    Attributes:
        kind: One of "empty", "int", "float" and "text"; "array", for lists of numbers that have one shape;
            "list", for other lists of numbers or words; "file", for images; or "other".
        shape: That of an "array".
        has_floats: Whether its type, or that of its lists' items, is a float.
        has_gaps: Whether any row has no value.
        largest: The greatest magnitude of an "int".
        filled: How many rows have a value.
        counts: How often each value occurs, or each item of its lists.
        is_counted: False if `counts` stopped early, as there were many values.
    """

    kind: str = "empty"
    shape: tuple[int, ...] = ()
    has_floats: bool = False
    has_gaps: bool = False
    largest: int = 0
    filled: int = 0
    counts: collections.Counter[Any] = dataclasses.field(default_factory=collections.Counter)
    is_counted: bool = True

    def add(self, array: Array, *, is_text: bool, counts_all: bool) -> None:
        pa, items = arrow(), array.flatten() if is_list(array.type) else array
        is_countable = not (pa.types.is_nested(items.type) or pa.types.is_binary(items.type))
        if len(self.counts) > _VALUES_ALWAYS_COUNTED and not counts_all:
            self.is_counted = False
        elif is_countable and not (items is not array and pa.types.is_floating(items.type)):
            values, rows = distinct(items)
            pairs = zip(values, np.bincount(rows, minlength=len(values)).tolist(), strict=True)
            self.counts.update({value: count for value, count in pairs if not is_missing(value)})
        if is_text and pa.types.is_string(array.type) and self.kind != "text":
            array = array if (numbers := _as_numbers(array)) is None else numbers
        filled, (kind, shape) = self.filled, self._kind_of(array)
        self.has_gaps |= self.filled - filled < len(array)
        if kind in _SCALARS and self.kind in _SCALARS:
            self.kind = max(kind, self.kind, key=_SCALARS.index)
        elif self.kind == "empty":
            self.kind, self.shape = kind, shape
        elif kind != "empty" and (kind, shape) != (self.kind, self.shape):
            self.kind = "list" if {kind, self.kind} <= {"array", "list"} else "other"

    def _kind_of(self, array: Array) -> tuple[str, tuple[int, ...]]:
        pa, kind = arrow(), array.type
        if pa.types.is_binary(kind):
            return "file", ()
        if pa.types.is_floating(kind):
            array = array.filter(pa.compute.invert(pa.compute.is_nan(array.cast(pa.float64()))))
        elif pa.types.is_string(kind):
            array = array.filter(pa.compute.not_equal(array, ""))
        self.filled += len(array := array.drop_null())
        if not len(array):
            return "empty", ()
        if pa.types.is_string(kind):
            return "text", ()
        if (numbers := as_numpy(array)) is None:
            return "list" if is_list(kind) and not pa.types.is_nested(kind.value_type) else "other", ()
        self.has_floats |= numbers.dtype.kind == "f"
        if is_list(kind):
            return "array", numbers.shape[1:]
        if numbers.dtype.kind == "f":
            return "float", ()
        self.largest = max(self.largest, int(numbers.max()), -int(numbers.min()))
        return "int", ()


class Survey(NamedTuple):
    size: int
    good_rows: int
    columns: dict[str, Column]


def survey(table: Table, images: Collection[str], counts_all: Callable[[str], bool]) -> Survey:
    """Reads every column but the `images`. `counts_all` picks those whose every value is wanted."""
    size, good_rows, columns = 0, 0, dict[str, Column]()
    for batch in table.batches(images, with_files=False):
        size, good_rows = size + batch.size, good_rows + batch.size - len(batch.faults)
        good = batch.take(np.setdiff1d(np.arange(batch.size), list(batch.faults))) if batch.faults else batch
        for name, array in good.values.items():
            columns.setdefault(name, Column()).add(array, is_text=table.is_text, counts_all=counts_all(name))
    columns.pop(FOLDER_SPLIT, None)
    return Survey(size, good_rows, columns)


def stored_type(column: Column, good_rows: int) -> np.dtype | None:
    """Returns the type in which a store holds a column, or None if it cannot.

    Integers that a batch could not hold exactly become text. A gap among numbers is NaN.
    """
    if column.kind == "int" and column.filled == good_rows and column.largest < 2**31:
        return np.dtype(np.int32)
    if column.kind == "text" or (column.kind == "int" and column.largest > _MOST_EXACT_IN_FLOAT32):
        return np.dtype(str)
    if column.kind == "array":
        return np.dtype((np.float32 if column.has_floats else np.int64, column.shape))
    return np.dtype(np.float64) if column.kind in ("int", "float") else None


def as_field(array: Array, dtype: np.dtype) -> np.ndarray:
    """Returns a batch's column in its `stored_type`. Text is left as Python's strings, which are smaller."""
    if dtype.shape:
        rows, present = np.zeros(len(array), dtype), array.drop_null()
        if (numbers := as_numpy(present)) is not None and numbers.shape[1:] == dtype.shape:
            rows[array.is_valid().to_numpy(zero_copy_only=False)] = numbers
        return rows
    values, places = distinct(array)
    if dtype.kind == "U":
        return np.array(["" if is_missing(value) else str(value) for value in values], object)[places]
    blank = np.nan if dtype.kind == "f" else 0
    numbers_or_blanks = [blank if (number := number_in(value)) is None else number for value in values]
    return np.array(numbers_or_blanks, np.float64)[places].astype(dtype)
