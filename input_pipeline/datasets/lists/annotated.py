"""Class folders with the columns of a list that lies among them. The photos stay as the folders give them."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from pathlib import Path

from input_pipeline.base.schema import Rows, fields_of
from input_pipeline.datasets.dataset import Dataset, Request
from input_pipeline.datasets.lists.listed import Listed, PhotoList
from input_pipeline.datasets.tables import choosing
from input_pipeline.datasets.tables.fields import Fields
from input_pipeline.datasets.tables.survey import is_missing, number_in, survey
from input_pipeline.datasets.tables.table import Row
from input_pipeline.sources.source import Source
from input_pipeline.sources.stored import ColumnSource
from input_pipeline.stores.columns import ArrayColumn

_log = logging.getLogger(__name__)


class Annotated(Dataset):
    takes_class_names = takes_columns = True

    def __init__(self, folder: Dataset, lists: Sequence[PhotoList]) -> None:
        self._folder, self.splits, self.aliases = folder, folder.splits, folder.aliases
        self._table = Listed([each.whole() for each in lists])
        rows = zip(self._table.photos(), self._table.rows(without=[str(self._table.image)]), strict=True)
        self._rows, self._faults = dict[str, Row](), list[str]()
        for file, row in rows:
            if row.fault or self._rows.setdefault(str(file), row) is not row:
                self._faults.append(f"{row.place}: {row.fault or 'an earlier line names its photo'}")

    def has_other_labels(self, classes: Sequence[str]) -> bool:
        """Whether it has columns that are called labels, and none gives each photo's class folder."""
        columns = {name for row in self._rows.values() for name in row.values}
        numbered: dict[object, str] = dict(enumerate(classes))

        def agrees(file: str, value: object) -> bool:
            names = {str(value), numbered.get(number_in(value))}
            return is_missing(value) or not names.isdisjoint(Path(file).parts)

        labels = list(filter(choosing.is_named_label, columns))
        return bool(labels) and not any(
            all(agrees(file, row.values.get(name)) for file, row in self._rows.items()) for name in labels
        )

    def open(self, split: str, request: Request) -> Source:
        photos = self._folder.open(split, request)
        if not (isinstance(photos, ColumnSource) and photos.info.encoded):
            _log.warning("With pixel_range, %s is not used. Load it by its own path.", self._table.files[0])
            return photos
        if self._faults:
            _log.warning("%d row(s) are not used:\n  %s", len(self._faults), "\n  ".join(self._faults[:10]))
        tallies = survey(self._table, str(self._table.image), lambda _: False).tallies
        others = {k: x for k, x in tallies.items() if not (x.has_lists or choosing.evident_label({k: x}))}
        paths = photos.paths(slice(None))
        rows = (self._rows.get(path, Row(path, {})) for path in paths)
        fields = Fields("", None, others, len(self._rows.keys() | paths))
        return _with_columns(photos, fields.stack([x for _, x in fields.read(rows, images=False)]))


def _with_columns(photos: ColumnSource, arrays: Rows) -> ColumnSource:
    """The digest stays, so that adding a list does not end the saved positions."""
    return ColumnSource(
        {**photos.columns, **{name: ArrayColumn(array) for name, array in arrays.items()}},
        dataclasses.replace(photos.info, fields={**photos.info.fields, **fields_of(arrays)}),
        photos.digest,
        functools.partial(_with_columns, photos, arrays),
    )
