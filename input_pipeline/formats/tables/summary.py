"""Summarizes what each column of a table holds, and converts the columns to the dtypes that a store uses."""

import collections
import dataclasses
import math
import re
import unicodedata
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.formats.tables.table import FOLDER_SPLIT, Array, Table, arrow, as_numpy, is_list
from input_pipeline.schema import TEXT_LIST

# These are how R, SQL, spreadsheets and Python write a missing value.
NOT_AVAILABLE = {"na", "n/a", "#n/a", "<na>", "null", "nan", "\\n"}
_MISSING_AMONG_NUMBERS = NOT_AVAILABLE | {"", "none", "-", "--", "?", ".", "unknown", "missing"}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?|[+-]?(inf|infinity)", re.ASCII)
_WITH_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+\.\d+")  # Without a point, 1,234 could have a decimal comma.
_BOOLEANS = {"true": 1, "false": 0}
_SCALAR_TYPES = ("empty", "int", "float", "text")  # Each can hold those before it.
_VALUES_ALWAYS_COUNTED = 1000
_MAX_EXACT_IN_FLOAT32 = 1 << 24


def parse_number(value: Any) -> float | None:
    """Returns the number that a cell holds, or None. A whole number is returned as an int."""
    if isinstance(value, str):
        if len(value) < 16 and value.isdecimal():
            return int(value)
        text = unicodedata.normalize("NFKC", value).replace("\N{MINUS SIGN}", "-").strip().lower()
        if _WITH_THOUSANDS.fullmatch(text):
            text = text.replace(",", "")
        value = float(text) if _NUMBER.fullmatch(text) else _BOOLEANS.get(text)
    if not isinstance(value, int | float):
        return None
    return int(value) if isinstance(value, int) or value.is_integer() else value


def number_or_cell(value: Any) -> Any:
    """Returns the number that a cell holds, or else the cell itself, for an error to show."""
    return value if (number := parse_number(value)) is None else number


def is_missing(value: Any) -> bool:
    """Returns whether a cell is None, an empty string or NaN."""
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def as_texts(cell: Any) -> tuple[str, ...]:
    """Returns the texts in a cell that holds one value or a list, without those that are missing."""
    items = cell if isinstance(cell, list | tuple) else [cell]
    return tuple([str(item) for item in items if not is_missing(item)])


def distinct(array: Array) -> tuple[list[Any], np.ndarray]:
    """Returns the distinct values of an array of scalars, and each row's index among them."""
    encoded = arrow().compute.dictionary_encode(array, null_encoding="encode")
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


@dataclasses.dataclass
class ColumnSummary:
    """Describes what a column holds. It is built up one batch at a time.

    Attributes:
        type: "empty", "int", "float" or "text" for scalars; "array" for lists of numbers that all have one
            shape; "list" for other lists of numbers or strings; "file" for images; or "other".
        shape: The shape of each value of an "array".
        has_floats: Whether its values, or the items of its lists, have a floating-point type.
        has_missing: Whether any row has no value.
        max_magnitude: The greatest absolute value of an "int".
        num_present: How many rows have a value.
        counts: How often each value occurs, or each item of its lists.
        is_fully_counted: False if `counts` stopped early because there were many distinct values.
    """

    type: str = "empty"
    shape: tuple[int, ...] = ()
    has_floats: bool = False
    has_missing: bool = False
    max_magnitude: int = 0
    num_present: int = 0
    counts: collections.Counter[Any] = dataclasses.field(default_factory=collections.Counter)
    is_fully_counted: bool = True

    @property
    def has_values(self) -> bool:
        return self.type != "empty" or bool(self.counts)

    @property
    def has_text_lists(self) -> bool:
        """Whether its values are lists of strings. Some may be single strings instead."""
        return self.type == "list" and bool(self.counts) and all(isinstance(x, str) for x in self.counts)

    def add(self, array: Array, *, is_text: bool, count_all: bool) -> None:
        """Adds one batch of the column.

        Args:
            array: The batch's values.
            is_text: Whether strings may stand for numbers.
            count_all: Whether to go on counting values, however many distinct ones there are.
        """
        if len(self.counts) > _VALUES_ALWAYS_COUNTED and not count_all:
            self.is_fully_counted = False
        else:
            self._count(array)
        if is_text and arrow().types.is_string(array.type) and self.type != "text":
            array = _parse_if_numeric(array)
        present_before = self.num_present
        new_type, shape = self._measure(array)
        self.has_missing |= self.num_present - present_before < len(array)
        if new_type in _SCALAR_TYPES and self.type in _SCALAR_TYPES:
            self.type = max(new_type, self.type, key=_SCALAR_TYPES.index)
        elif self.type == "empty":
            self.type, self.shape = new_type, shape
        elif new_type != "empty" and (new_type, shape) != (self.type, self.shape):
            types = {new_type, self.type}
            self.type = "list" if types <= {"array", "list"} or types == {"text", "list"} else "other"

    def _count(self, array: Array) -> None:
        types = arrow().types
        items = array.flatten() if is_list(array.type) else array
        is_float_list = is_list(array.type) and types.is_floating(items.type)
        if not (is_float_list or types.is_nested(items.type) or types.is_binary(items.type)):
            values, indices = distinct(items)
            pairs = zip(values, np.bincount(indices, minlength=len(values)).tolist(), strict=True)
            self.counts.update({value: count for value, count in pairs if not is_missing(value)})

    def _measure(self, array: Array) -> tuple[str, tuple[int, ...]]:
        """Updates the running statistics with a batch, and returns the batch's own type and shape."""
        pa = arrow()
        if pa.types.is_binary(array.type):
            return "file", ()
        if pa.types.is_floating(array.type):
            array = array.filter(pa.compute.invert(pa.compute.is_nan(array.cast(pa.float64()))))
        elif pa.types.is_string(array.type):
            array = array.filter(pa.compute.not_equal(array, ""))
        array = array.drop_null()
        self.num_present += len(array)
        if not len(array):
            return "empty", ()
        if pa.types.is_string(array.type):
            return "text", ()
        if (numbers := as_numpy(array)) is None:
            is_flat_list = is_list(array.type) and not pa.types.is_nested(array.type.value_type)
            return "list" if is_flat_list else "other", ()
        self.has_floats |= numbers.dtype.kind == "f"
        if is_list(array.type):
            return "array", numbers.shape[1:]
        if numbers.dtype.kind == "f":
            return "float", ()
        self.max_magnitude = max(self.max_magnitude, int(numbers.max()), -int(numbers.min()))
        return "int", ()


def _parse_if_numeric(strings: Array) -> Array:
    """Converts strings to numbers if all are numbers or missing. "007", or a very large integer, is an id."""
    values, indices = distinct(strings)
    numbers: list[float | None] = []
    for value in values:
        if value is None or value.lower() in _MISSING_AMONG_NUMBERS:
            numbers.append(None)
            continue
        number = parse_number(value)
        if number is None or re.match(r"0\d", value) or (isinstance(number, int) and abs(number) >= 2**31):
            return strings
        numbers.append(number)
    return arrow().array(numbers).take(indices)


class TableSummary(NamedTuple):
    """A table's number of rows, how many of them are usable, and a summary of each column's usable rows."""

    size: int
    good_rows: int
    columns: dict[str, ColumnSummary]


def summarize(table: Table, images: Collection[str], count_all: Callable[[str], bool]) -> TableSummary:
    """Reads a whole table, and summarizes its columns.

    Args:
        table: The table.
        images: The columns of images, which are not read.
        count_all: Returns whether a column's counts must include every distinct value.
    """
    size = good_rows = 0
    columns = collections.defaultdict[str, ColumnSummary](ColumnSummary)
    for batch in table.batches(images, with_files=False):
        size += batch.size
        good_rows += batch.size - len(batch.faults)
        good = batch.take(np.setdiff1d(np.arange(batch.size), list(batch.faults))) if batch.faults else batch
        for name, array in good.values.items():
            columns[name].add(array, is_text=table.is_text, count_all=count_all(name))
    columns.pop(FOLDER_SPLIT, None)
    return TableSummary(size, good_rows, dict(columns))


def stored_dtype(column: ColumnSummary, good_rows: int) -> np.dtype | None:
    """Returns the dtype in which a store holds a column, or None if a store cannot hold it.

    Integers that a batch could not hold exactly become strings. A missing number becomes NaN. Lists of
    strings become tuples, whose dtype is `object`.
    """
    if column.has_text_lists:
        return TEXT_LIST.dtype
    if column.type == "int" and column.num_present == good_rows and column.max_magnitude < 2**31:
        return np.dtype(np.int32)
    if column.type == "text" or (column.type == "int" and column.max_magnitude > _MAX_EXACT_IN_FLOAT32):
        return np.dtype(str)
    if column.type == "array":
        return np.dtype((np.float32 if column.has_floats else np.int64, column.shape))
    return np.dtype(np.float64) if column.type in ("int", "float") else None


def to_stored(array: Array, dtype: np.dtype) -> np.ndarray:
    """Converts a batch's column to its `stored_dtype`. Strings stay Python objects, which are smaller."""
    if dtype == TEXT_LIST.dtype:
        return np.fromiter(map(as_texts, array.to_pylist()), object, len(array))
    if dtype.shape:
        rows = np.zeros(len(array), dtype)
        numbers = as_numpy(array.drop_null())
        if numbers is not None and numbers.shape[1:] == dtype.shape:
            rows[array.is_valid().to_numpy(zero_copy_only=False)] = numbers
        return rows
    values, indices = distinct(array)
    if dtype.kind == "U":
        return np.array(["" if is_missing(value) else str(value) for value in values], object)[indices]
    fill = np.nan if dtype.kind == "f" else 0
    filled = [fill if number is None else number for number in map(parse_number, values)]
    return np.array(filled, np.float64)[indices].astype(dtype)
