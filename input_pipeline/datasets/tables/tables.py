"""A data set whose splits are tables."""

import contextlib
import functools
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.base.errors import DataError
from input_pipeline.base.hashing import digest_of
from input_pipeline.base.schema import Field, Role
from input_pipeline.datasets.array_files import thumbnail_form, usual_form
from input_pipeline.datasets.dataset import Dataset, Request, say_understood
from input_pipeline.datasets.image_contents import image_pieces
from input_pipeline.datasets.patterns import bare_name
from input_pipeline.datasets.photo_files import PhotoFile, refuse_bad_files
from input_pipeline.datasets.split_words import files_by_split, split_in
from input_pipeline.datasets.tables import choosing
from input_pipeline.datasets.tables.fields import Fields, image_of
from input_pipeline.datasets.tables.labels import Labels, fit_labels
from input_pipeline.datasets.tables.survey import Survey, Tally, survey
from input_pipeline.datasets.tables.table import SPLIT_COLUMNS, Table, plain, stamp_of
from input_pipeline.sources.fields import doubt_layout, standard_images
from input_pipeline.sources.roles import field_for
from input_pipeline.sources.source import Source
from input_pipeline.stores.contents import Contents, Input

_log = logging.getLogger(__name__)


def tables_of(
    files: Sequence[Path], request: Request, table: Callable[[list[Path]], Table]
) -> dict[str, Table]:
    """A table for each split's files. A folder must not hold several versions of a split."""
    is_folder = bool(request.path and request.path.is_dir())
    common = Path(os.path.commonpath([file.parent for file in files]))
    splits = files_by_split(files, request.path if request.path and is_folder else common)
    for own in splits.values() if is_folder else ():
        _doubt_count(own)
        folders = {file.parent for file in own if "=" not in file.parent.name}  # not a table's partitions
        if len(folders) > 1 and len({file.name for file in own}) < len(own):
            raise DataError(
                f"{request.path} holds several data sets: {', '.join(sorted(map(str, folders))[:10])}. "
                "Load one of those, or join them with a pattern."
            )
    return {split: table(own) for split, own in splits.items()}


def _doubt_count(files: Sequence[Path]) -> None:
    if (told := re.search(r"-of-(\d{5})", files[0].name)) and len(files) < int(told[1]):
        message = "Only %d of the %d files like %s are there. Fetch the others, unless that is meant."
        _log.warning(message, len(files), int(told[1]), files[0])


class Tables(Dataset):
    takes_class_names = takes_columns = True

    def __init__(self, form: str, tables: Mapping[str, Table], request: Request) -> None:
        self._form, self._request = form, request
        self.tables, self._path = dict(tables), Path(str(request.path))
        # Files that were named are loaded, whatever their split.
        if len(tables) == 1 and not self._path.is_dir():
            ((own, table),) = tables.items()
            self.tables, self.aliases = {"train": table}, {own: "train"}
        self.splits, self._surveys = list(self.tables), dict[str, Survey]()
        self._partners = dict[str, list[str]]()  # the columns that have roles

    @property
    def name(self) -> str:
        """That of its file or folder, or of the nearest above it that is not a split's."""
        paths = [self._path, *self._path.parents]
        names = (bare_name(path) for path in paths if path.exists())
        return next((name for name in names if name not in ("", "data") and not split_in(name)), "data")

    def open(self, split: str, request: Request) -> Source:
        choices: list[Any] = [request.class_names, request.image, request.label]
        choices += [[name, role.value] for name, role in request.roles.items()]
        identity = [self._form, str(self._path), request.file_options.identity, *choices]

        def fetch() -> Input:
            partners = self.tables[split].files_named_in(list(request.roles))
            others = (table.files for name, table in self.tables.items() if split not in (name, "train"))
            stamp = digest_of(
                self.tables[split].stamp(), stamp_of(map(str, itertools.chain(*others, partners)))
            )
            return Input(stamp, functools.partial(self._contents, split))

        return request.prepare(self.name, split, identity, fetch=fetch, check=request.check_input)

    def _survey(self, split: str) -> Survey:
        if split not in self._surveys:
            table, given = self.tables[split], str(self._request.label)
            image = self._image_column(split)
            self._surveys[split] = survey(
                table,
                image,
                lambda x: (
                    choosing.is_named_label(x) or choosing.is_same_name(x, given) or x in table.class_names
                ),
            )
            self._partners[split] = [
                choosing.named(x, self._surveys[split].tallies, "role's") for x in self._request.roles
            ]
            for column in self._partners[split]:
                del self._surveys[split].tallies[column]
        return self._surveys[split]

    def _image_column(self, split: str) -> str:
        return choosing.image_column(self.tables[split], self._request.image, self._request.roles)

    def _splits_with_a_say(self, split: str) -> list[str]:
        """Those that decide how this one's labels are read: train, and for a held-out split all."""
        own, evident = self._survey(split).tallies, choosing.evident_label(self._survey(split).tallies)
        is_plain = evident and self._request.label is None and set(own[evident].forms) == {"int"}
        if split == "train" or (is_plain and not self.tables[split].names_files):
            return [split]
        readable = []
        for name in sorted(self.tables, key=lambda name: name != "train"):
            with contextlib.suppress(DataError, ValueError):  # loading that split says what is wrong
                readable += [name] if self._survey(name).tallies or name == split else []
        return readable

    def fields(self, split: str) -> Fields:
        """It says what it has understood."""
        own, (columns, labels) = self._survey(split), self._labels(split)
        image = self._image_column(split)
        others = {name: tally for name, tally in own.tallies.items() if name not in columns}
        fields = Fields(image, labels, others, own.size - own.bad_rows, self._partners[split], columns)
        source = labels and ", ".join(map(repr, columns))
        say_understood(
            self._path, self._form, self.splits, repr(image), source, labels and labels.num_classes
        )
        if fields.left_out:
            _log.info("Left out what a store cannot hold: %s.", ", ".join(map(repr, fields.left_out)))
        for name in (name for name in others if plain(name) in SPLIT_COLUMNS):
            if len({split_in(str(value)) for value in others[name].values} - {None}) > 1:
                message = "%r names several splits, but all its rows are in %s. Part them with source.select."
                _log.warning(message, name, split)
        return fields

    def _labels(self, split: str) -> tuple[list[str], Labels | None]:
        """Their columns, and how to read those. A split whose own are absent or empty has no labels."""
        own, splits, given = self._survey(split), self._splits_with_a_say(split), self._request.label
        first = self._survey(splits[0]).tallies
        if given is None:
            asked = choosing.label_columns(self.tables[splits[0]], first)
        else:
            asked = choosing.given_labels(given, first)
        columns = [choosing.named(name, first, "label") for name in asked]
        if not any(own.tallies.get(name, Tally()).forms for name in columns):
            if columns and (
                others := [x for x in own.tallies if x not in first and choosing.is_named_label(x)]
            ):
                _log.warning(
                    "%s has no labels, as it has %r for %r. Rename it.", split, others[0], columns[0]
                )
            return columns, None
        tallies = [self._survey(name).tallies.get(columns[0], Tally()) for name in splits]
        names = self._request.class_names or (asked if len(columns) > 1 else None)
        labels = fit_labels(columns, tallies, self.tables[split].class_names.get(columns[0]), names)
        if labels.blank.dtype.kind == "i":
            lacking = own.size - own.bad_rows - own.tallies[columns[0]].forms.total()
            if lacking:
                _log.warning("%d row(s) of %s have no %r, so their label is -1.", lacking, split, columns[0])
        return columns, labels

    def label_names(self, split: str, fields: Fields) -> dict[str, Sequence[str]]:
        declared = self.tables[split].class_names
        names = {name: declared[column] for column, name in fields.names.items() if column in declared}
        given, roles = self._request.class_names, self._request.roles.items()
        names |= {
            field_for(k): given for k, v in roles if v is Role.LABEL_MAP and given and not fields.labels
        }
        return names | ({"label": fields.labels.names} if fields.labels and fields.labels.names else {})

    def _contents(self, split: str) -> Contents:
        table, size, options = self.tables[split], self._survey(split).size, self._request.file_options
        fields, roles = self.fields(split), {field_for(k): v for k, v in self._request.roles.items()}
        rows = table.rows_with_files(self._partners[split])
        return Contents(
            image_pieces(
                fields.read(rows), fields.stack, options, self._array_form(table, fields.image), roles
            ),
            size,
            self.label_names(split, fields),
            str(table.files[0] if len(table.files) == 1 else self._path),
            "Checking rows",
            functools.partial(refuse_bad_files, options, size, what="rows"),
            num_classes=fields.labels.num_classes if fields.labels else None,
            roles=roles,
            label_column=fields.label_column,
        )

    def _array_form(self, table: Table, column: str) -> Field | None:
        """The form of the arrays that its images are stored as, or None for photos."""

        def files() -> Iterator[PhotoFile]:
            return (file for row in table.rows(only=[column]) if not (file := image_of(row, column)).fault)

        first, options = next(files(), PhotoFile("", 0)), self._request.file_options
        if options.keep_depth or isinstance(first.data, np.ndarray) or first.path.lower().endswith(".npy"):
            if options.store_size and isinstance(first.data, np.ndarray):
                _log.warning("store_size has no effect on arrays. Resize them in the transform.")
            return checked_layout(usual_form(files(), options), table)
        return None if table.names_files or options.store_size else thumbnail_form(files())


def checked_layout(form: Field, table: Table) -> Field:
    try:
        standard_images(np.empty((0, *form.shape), form.dtype))
    except ValueError as error:
        raise DataError(f"In {table.files[0]}, {error}") from None
    doubt_layout(form.shape)
    return form
