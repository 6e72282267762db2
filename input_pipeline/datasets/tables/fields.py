"""A table's rows as a store's fields: the label, and the other columns that have one form."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from input_pipeline.base.schema import Rows
from input_pipeline.datasets.photo_files import PhotoFile
from input_pipeline.datasets.tables.labels import Labels
from input_pipeline.datasets.tables.survey import Tally, is_missing, number_in
from input_pipeline.datasets.tables.table import Row

_RESERVED = ("id", "mask", "image", "label", "photo/form", "photo/path")
_LABEL = "(the label)"  # "label" may be another column
_MOST_EXACT_IN_FLOAT32 = 1 << 24


class Fields:
    """`others` are the tallies of the columns that are not the image, a label or one of `partners`."""

    def __init__(
        self,
        image: str,
        labels: Labels | None,
        others: Mapping[str, Tally],
        good_rows: int,
        partners: Sequence[str] = (),
        label_columns: Sequence[str] = (),
    ) -> None:
        self.image, self.labels, self._partners = image, labels, partners
        self.label_column = label_columns[0] if labels and len(label_columns) == 1 else None
        blanks = {column: _blank(tally, good_rows) for column, tally in sorted(others.items())}
        self._blanks = {column: blank for column, blank in blanks.items() if blank is not None}
        self.left_out = [column for column in others if column not in self._blanks and others[column].forms]
        self.names = {
            column: f"source_{column}" if column in _RESERVED else column for column in self._blanks
        }

    def read(self, rows: Iterable[Row], *, images: bool = True) -> Iterator[tuple[PhotoFile, dict[str, Any]]]:
        """Each row's image, which carries the row's fault, and its other values."""
        for row in rows:
            file = image_of(row, self.image) if images else PhotoFile(row.place, 0)
            file = file._replace(partners=tuple(image_of(row, column) for column in self._partners))
            try:
                if row.fault:
                    raise ValueError(row.fault)
                values = {k: _value(k, row.values.get(k), blank) for k, blank in self._blanks.items()}
                yield file, values | ({_LABEL: self.labels.read(row.values)} if self.labels else {})
            except ValueError as error:
                yield file._replace(fault=str(error)), {}

    def stack(self, rows: Sequence[Mapping[str, Any]]) -> Rows:
        blanks = ({_LABEL: self.labels.blank} if self.labels else {}) | self._blanks
        return {
            self.names.get(k, "label"): np.array([row.get(k, blank) for row in rows], blank.dtype.type)
            for k, blank in blanks.items()
        }


def image_of(row: Row, column: str) -> PhotoFile:
    value = row.values.get(column)
    if isinstance(value, PhotoFile):
        return value._replace(place=value.place or row.place)
    if isinstance(value, np.ndarray):
        return PhotoFile(row.place, value.nbytes, data=value)
    return PhotoFile(row.place, 0, fault=f"it has no {'image in ' * (value is not None)}{column!r}")


def _blank(tally: Tally, good_rows: int) -> np.ndarray | None:
    """What stands for a missing value, or None if a store cannot hold the column."""
    forms = set(tally.forms)
    if forms == {"int"} and tally.forms.total() == good_rows:
        return np.array(0, np.int32)
    if forms == {"int"} and max(abs(number_in(x) or 0) for x in tally.values) > _MOST_EXACT_IN_FLOAT32:
        return np.array("")
    if forms and forms <= {"int", "float", "text"}:
        return np.array("" if "text" in forms else np.nan)
    if len(forms) == 1 and isinstance(shape := forms.pop(), tuple) and all(shape):
        return np.zeros(shape, np.float32 if tally.has_fractions else np.int64)
    return None


def _value(column: str, value: Any, blank: np.ndarray) -> Any:
    if is_missing(value) and blank.shape:
        raise ValueError(f"it has no {column!r}")
    if is_missing(value):
        return blank
    return str(value) if blank.dtype.kind == "U" else value if blank.shape else number_in(value)
