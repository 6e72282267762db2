"""One look at every value of a table but the images, to learn what each column holds."""

import collections
import dataclasses
import math
import re
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from input_pipeline.datasets.tables.table import Table

_MOST_VALUES_COUNTED = 50_000  # in a column that is not known to hold the labels
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?|[+-]?(nan|inf|infinity)", re.ASCII)
_GROUPED = re.compile(r"-?\d{1,3}(,\d{3})+\.\d+")  # without the point, 1,234 could be either
_TRUTHS = {"true": 1, "false": 0}


def number_in(value: Any) -> float | None:
    """An int where it is a whole number."""
    if isinstance(value, str):
        text = unicodedata.normalize("NFKC", value).replace("\N{MINUS SIGN}", "-").strip().lower()
        text = text.replace(",", "") if _GROUPED.fullmatch(text) else text
        value = float(text) if _NUMBER.fullmatch(text) else _TRUTHS.get(text)
    if not isinstance(value, int | float):
        return None
    return int(value) if isinstance(value, int) or value.is_integer() else value


def is_missing(value: Any) -> bool:
    return (
        value is None
        or (isinstance(value, float) and math.isnan(value))
        or (isinstance(value, str) and not value)
    )


@dataclasses.dataclass
class Tally:
    """`forms` counts "int", "float", "text", "words", "other", and the shapes of arrays of numbers."""

    forms: collections.Counter[Any] = dataclasses.field(default_factory=collections.Counter)
    values: collections.Counter[Any] = dataclasses.field(default_factory=collections.Counter)
    has_every_value: bool = True
    has_fractions: bool = False

    def add(self, value: Any, *, is_text: bool, counts_all: bool) -> None:
        self.forms[form := _form_of(value, is_text)] += 1
        self.has_fractions |= form == "float" or (
            isinstance(form, tuple) and np.asarray(value).dtype.kind == "f"
        )
        if len(self.values) > _MOST_VALUES_COUNTED and not counts_all:
            self.has_every_value = False
        elif form == "words" or (isinstance(value, list) and form != "other" and len(form) == 1):
            self.values.update(() if self.has_fractions else value)
        elif form in ("int", "float", "text"):
            self.values[value] += 1

    @property
    def has_lists(self) -> bool:
        return any(form == "words" or isinstance(form, tuple) for form in self.forms)


def _form_of(value: Any, is_text: bool) -> Any:
    if isinstance(value, list | np.ndarray):
        try:
            kind, shape = (array := np.asarray(value)).dtype.kind, array.shape
        except ValueError:  # lists of several lengths
            return "other"
        is_words = kind == "U" and len(shape) == 1
        return shape if kind in "biuf" else "words" if is_words else "other"
    if not isinstance(value, str | int | float):
        return "other"
    if isinstance(value, str) and (not is_text or re.match(r"0\d", value)):  # such as an id
        return "text"
    if (number := number_in(value)) is None or (isinstance(number, int) and abs(number) >= 2**31):
        return "float" if isinstance(value, float) else "text"  # a batch's int32 could not hold it
    return "int" if isinstance(number, int) and not isinstance(value, float) else "float"


class Survey(NamedTuple):
    size: int
    tallies: dict[str, Tally]
    bad_rows: int


def survey(table: Table, image: str, may_be_label: Callable[[str], bool]) -> Survey:
    tallies: dict[str, Tally] = {}
    size, bad_rows, counts_all = 0, 0, dict[str, bool]()
    for row in table.rows(without=[image]):
        size, bad_rows = size + 1, bad_rows + bool(row.fault)
        for name, value in row.values.items():
            if name != image and name not in tallies:
                tallies[name], counts_all[name] = Tally(), may_be_label(name)
            if name != image and not row.fault and not is_missing(value):
                tallies[name].add(value, is_text=table.is_text, counts_all=counts_all[name])
    return Survey(size, tallies, bad_rows)
