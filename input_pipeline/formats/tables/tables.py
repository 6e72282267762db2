"""A data set whose splits are tables. It chooses their columns, and prepares a store of each."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from input_pipeline.formats.dataset import READER_VERSION, Dataset, Request, open_or_prepare
from input_pipeline.formats.image_contents import Partners, coding_of, image_pieces, roles_of
from input_pipeline.formats.image_files import (
    PhotoFile,
    bytes_per_photo,
    refuse_bad_files,
    stamp_of,
    thumbnail_form,
    usual_form,
)
from input_pipeline.formats.listing import bare_name
from input_pipeline.formats.split_names import split_in
from input_pipeline.formats.tables import columns
from input_pipeline.formats.tables.labels import Faults, Labels, fit_labels
from input_pipeline.formats.tables.survey import Column, Survey, as_field, stored_type, survey
from input_pipeline.formats.tables.table import FIRST_ROW, Batch, PathTable, Table, arrow, with_repeats
from input_pipeline.hashing import digest_of
from input_pipeline.images.masks import MaskCoding, class_names_in
from input_pipeline.schema import DataError, Field, Kind, LabelMapField, Rows
from input_pipeline.sources.fields import standard_images
from input_pipeline.sources.roles import SEGMENTATION
from input_pipeline.sources.source import Source
from input_pipeline.store.shards import Contents, Input

_RESERVED = ("id", "mask", "image", "label", "photo/form", "photo/path", FIRST_ROW)

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Fields:
    """How a split's columns, other than its images, become a store's fields."""

    labels: Labels | None
    types: Mapping[str, np.dtype]  # of the other columns that a store can hold
    label_names: Mapping[str, Sequence[str]]

    @property
    def label_column(self) -> str | None:
        return self.labels.columns[0] if self.labels and len(self.labels.columns) == 1 else None

    def read(self, batch: Batch) -> tuple[Rows, Faults]:
        """Returns a batch's fields, and the reason for each row that is bad."""
        values = collections.defaultdict(lambda: arrow().nulls(batch.size, arrow().string()), batch.values)
        rows, faults = Rows(), Faults()
        if self.labels:
            rows["label"], faults = self.labels.read(*(values[name] for name in self.labels.columns))
        for name, dtype in self.types.items():
            rows[field_name(name)] = as_field(values[name], dtype)
            if dtype.shape:
                gaps = np.flatnonzero(values[name].is_null().to_numpy(zero_copy_only=False))
                faults |= dict.fromkeys(gaps.tolist(), f"it has no {name!r}")
        return rows, faults | dict(batch.faults)


def field_name(column: str) -> str:
    return f"source_{column}" if column in _RESERVED else column


def stacked_rows(parts: Sequence[Rows]) -> Rows:
    """Joins what `Fields.read` gave for some rows, with text as NumPy's."""
    rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return {name: array.astype(str) if array.dtype.hasobject else array for name, array in rows.items()}


def _stack(picks: Sequence[tuple[Rows, int]]) -> Rows:
    runs = (list(run) for _, run in itertools.groupby(picks, lambda pick: id(pick[0])))
    return stacked_rows([{k: v[run[0][1] : run[-1][1] + 1] for k, v in run[0][0].items()} for run in runs])


class Tables(Dataset):
    """A data set of a user's own files.

    Args:
        form: What the files were taken for, such as "Parquet".
        tables: One for each split.
        request: `load`'s arguments.
        train: For a held-out file that was loaded by its own path, the train split beside it.
    """

    is_users_files = True
    is_folder = False  # whether a layout made its tables, which then have no files or columns of their own

    def __init__(
        self, form: str, tables: Mapping[str, Table], request: Request, train: Table | None = None
    ) -> None:
        self._form, self._request, self._path = form, request, Path(str(request.path))
        self.tables, self._surveys = dict(tables), dict[Table, Survey]()
        if (
            len(tables) == 1 and not request.listing
        ):  # Files that were named are loaded, whatever their split.
            ((own, table),) = tables.items()
            self.tables, self.aliases = {"train": table}, {own: "train"}
        self.splits, self._train = list(self.tables), self.tables.get("train") if train is None else train

    @property
    def name(self) -> str:
        """That of its file or folder. A table takes that of the nearest above it that is not a split's."""
        if self.is_folder:
            return self._path.name
        names = (bare_name(path) for path in (self._path, *self._path.parents) if path.exists())
        return next((name for name in names if name not in ("", "data") and not split_in(name)), "data")

    def open(self, split: str, request: Request) -> Source:
        table, described = (
            self.tables[split],
            ("class_names", "image", "label", "palette", "encoding", "group"),
        )
        identity = [READER_VERSION, str(self._path), request.file_options.identity, request.ignore]
        identity += [repr((request.templates, request.splits, request.roles))]
        identity += [getattr(request, name) for name in described]

        def fetch() -> Input:
            stamps = [table.stamp([self.image_column(table)])]
            for other in self._in_label_order():  # The others' labels and masks have a say in how it is read.
                if table is not self._train:
                    stamps.append(stamp_of(other.sources))
                if isinstance(other, PathTable) and (table.roles or request.roles):
                    stamps.append(other.stamp(self._roles(other)))
            stamp = digest_of(self._form, stamps)
            # A store of the user's own must stand alone, so only one in the cache shares photos among rows.
            return Input(stamp, functools.partial(self._contents, table, request.prepare is open_or_prepare))

        source = request.prepare(self.name, split, identity, fetch=fetch, check=request.check_input)
        return with_repeats(source) if FIRST_ROW in source.info.fields else source  # type: ignore[arg-type]

    def label_candidates(self) -> list[str]:
        """Returns the columns that could be the label."""
        table = self._in_label_order()[0]
        return columns.label_candidates(self._candidates(table), table.class_names)[0]

    def check_columns(self) -> None:
        """Raises what preparing would, if a column of images needs a role."""
        table = self._in_label_order()[0]
        if any(map(columns.holds_images, self._candidates(table).values())):
            self._label_columns(table)

    def _in_label_order(self) -> list[Table]:
        return [x for x in dict.fromkeys([self._train, *self.tables.values()]) if x is not None]

    def image_column(self, table: Table) -> str:
        fitting = [name for name in table.image_columns() if not columns.find(name, self._request.roles)]
        return columns.image_column(fitting, self._request.image, self._place(table))

    def _place(self, table: Table) -> Path:
        return table.sources[0] if table.sources and not self.is_folder else self._path

    def _roles(self, table: Table) -> dict[str, Kind]:
        """Returns the role of each column that moves with the image. A held-out split may lack them."""
        if table.roles or self.is_folder:
            return dict(table.roles)
        if not self._request.roles:
            return {}
        images = table.image_columns()
        first = next((x.values for x in table.batches(images, with_files=False) if x.values), {})
        present, roles = [*images, *first], self._request.roles.items()
        if table is not self._train and not any(columns.find(name, present) for name, _ in roles):
            return {}
        return {columns.named(name, present, "role's"): role for name, role in roles}

    def _survey(self, table: Table, counted: Sequence[str] = ()) -> Survey:
        """Returns the table's survey, in which every value of the `counted` columns is counted."""
        known = self._surveys.get(table)
        if known is None or not all(known.columns.get(name, Column()).is_counted for name in counted):
            wanted = [*counted, *table.class_names, *columns.given_labels(self._request.label or (), ())[:1]]
            self._surveys[table] = known = survey(
                table,
                [self.image_column(table), *self._roles(table)],
                lambda name: columns.is_named_label(name) or bool(columns.find(name, wanted)),
            )
        return known

    def _candidates(self, table: Table) -> dict[str, Column]:
        group = self._request.group
        return {
            k: v for k, v in self._survey(table).columns.items() if not (group and columns.find(k, [group]))
        }

    def _label_columns(self, table: Table) -> list[str]:
        """A held-out split's are the train split's. It has none if it lacks them."""
        own, given = self._candidates(table), self._request.label
        is_first = table is self._train or self._train is None
        if given is not None and (is_first or table.label != []):
            asked = columns.given_labels(given, own)
            if is_first:
                return [columns.named(name, self._survey(table).columns, "label") for name in asked]
        elif table.label is not None:
            return list(table.label)
        elif is_first or self._train is None or not self._is_readable(self._train):
            return columns.label_column(own, table.class_names, self._place(table))
        elif (evident := columns.label_candidates(own, table.class_names))[1] and (
            columns.is_named_label(evident[0][0]) and evident[0][0] not in self._candidates(self._train)
        ):
            return evident[0]
        else:
            asked = self._label_columns(self._train)
        found = [columns.find(name, self._survey(table).columns) for name in asked]
        if all(found):
            return list(filter(None, found))
        in_train = self._survey(self._train).columns if self._train else {}
        if new := columns.label_candidates({k: v for k, v in own.items() if k not in in_train}, ())[0]:
            raise DataError(
                f"{self._place(table)} lacks the label column {asked[found.index(None)]!r}, but has "
                f"{new[0]!r}. If that is its label, rename it. Otherwise add an empty label column."
            )
        return []

    def _is_readable(self, table: Table) -> bool:
        """Loading another split says what is wrong with it."""
        with contextlib.suppress(DataError, ValueError):
            return self._survey(table).good_rows > 0
        return False

    def _labels(self, table: Table) -> Labels | None:
        names = self._label_columns(table)
        own = self._survey(table, names[:1]).columns
        if not any(own[name].kind != "empty" or own[name].counts for name in names):
            return None
        declared, splits = table.class_names.get(names[0]), [own[names[0]]]
        has_own_numbers = declared or (splits[0].kind == "int" and not isinstance(table, PathTable))
        if table is not self._train and not has_own_numbers:
            splits = []
            for other in filter(self._is_readable, self._in_label_order()):
                with contextlib.suppress(*(() if other in (table, self._train) else (DataError, ValueError))):
                    if theirs := self._label_columns(other)[:1]:
                        splits.append(self._survey(other, theirs).columns[theirs[0]])
        given = self._request.class_names
        if len(names) > 1 and not given and self._request.label is not None:
            given = columns.given_labels(self._request.label, own)
        return fit_labels(names, splits, declared, given, keeps_types=table.keeps_types)

    def fields(self, table: Table) -> Fields:
        """Works out a split's fields, and logs what it has understood."""
        labels, label_columns = self._labels(table), self._label_columns(table)
        found = self._survey(table)
        others = {k: v for k, v in sorted(found.columns.items()) if k not in label_columns}
        types = {
            k: dtype for k, v in others.items() if (dtype := stored_type(v, found.good_rows)) is not None
        }
        names = {field_name(name): table.class_names[name] for name in types if name in table.class_names}
        if labels and labels.names:
            names["label"] = labels.names
        about = f"labels from {', '.join(map(repr, labels.columns))}" if labels else "no labels"
        if labels and labels.num_classes:
            about += f"; {labels.num_classes:,} class{'es' if labels.num_classes > 1 else ''}"
        message = "Took %s for %s: splits %s; images from %r; %s."
        _log.info(message, self._path, self._form, ", ".join(self.splits), self.image_column(table), about)
        if left_out := [name for name in others.keys() - types.keys() if others[name].kind != "empty"]:
            _log.info("Left out what a store cannot hold: %s.", ", ".join(map(repr, sorted(left_out))))
        return Fields(labels, types, names)

    def _partners(self, table: Table, has_label: bool) -> tuple[Partners, dict[str, Sequence[str]]]:
        """Returns the fields that move with the image, and the class names of those that are label maps."""
        palette = self._request.palette
        partners, label_names = dict[str, MaskCoding | None](), dict[str, Sequence[str]]()
        for column, role in self._roles(table).items():
            field = SEGMENTATION if role is LabelMapField and column in _RESERVED else field_name(column)
            partners[field] = None
            if role is LabelMapField:
                names = None if has_label else self._request.class_names
                names = class_names_in(palette) if palette else names or table.class_names.get(column)
                samples = (x.sample(column) for x in self._in_label_order() if column in self._roles(x))
                partners[field] = coding_of(samples, palette, len(names or ()) or table.mask_classes)
                label_names |= {field: names} if names else {}
        if palette and table is self._train and not label_names:
            raise ValueError(f"palette is for masks, and {self._path} was loaded with none. Leave it out.")
        return partners, label_names

    def _contents(self, table: Table, may_share: bool) -> Contents:
        fields, size, options = self.fields(table), self._survey(table).size, self._request.file_options
        if not size:
            raise DataError(f"{self._place(table)} holds no rows. Fetch or write it again.")
        images = [self.image_column(table), *self._roles(table)]
        partners, mask_names = self._partners(table, has_label=fields.labels is not None)
        form, stored, shares = self._array_form(table, images[0]), None, False
        if isinstance(table, PathTable) and not form:
            paths = [path for path in table.images if isinstance(path, str)]
            shares = may_share and len(set(paths)) < len(paths)
            photos = list(map(PhotoFile.at, dict.fromkeys(paths) if shares else paths))
            stored = bytes_per_photo(photos, options) * len(photos) / size if photos else None

        def rows() -> Iterator[tuple[PhotoFile, tuple[Rows, int]]]:
            first_rows, start = dict[tuple[str, ...], int](), 0
            for batch in table.batches(images, with_files=True):
                values, faults = fields.read(batch)
                if shares:
                    values[FIRST_ROW] = np.arange(start, start + batch.size, dtype=np.int32)
                for row, own in enumerate(zip(*(_files_in(batch, name) for name in images), strict=True)):
                    file = own[0]._replace(partners=own[1:]) if partners else own[0]
                    if row in faults:
                        file = file._replace(fault=faults[row])
                    elif shares:
                        first = first_rows.setdefault(tuple(each.path for each in own), start + row)
                        file, values[FIRST_ROW][row] = file._replace(is_repeat=first < start + row), first
                    yield file, (values, row)
                start += batch.size

        what = "files" if isinstance(table, PathTable) and not table.place else "rows"
        return Contents(
            image_pieces(rows(), _stack, options, form, partners),
            size,
            {**fields.label_names, **mask_names},
            str(self._place(table) if len(table.sources) == 1 else self._path),
            f"Checking {what}",
            functools.partial(refuse_bad_files, options, size, what=what),
            num_classes=fields.labels.num_classes if fields.labels else None,
            bytes_per_photo=stored,
            roles=roles_of(partners),
            label_column=None if table.label and self.is_folder else fields.label_column,
            undigested=list(map(field_name, table.undigested)),
        )

    def _array_form(self, table: Table, column: str) -> Field | None:
        """Returns the form of the arrays that its images are stored as, or None for photos."""
        first, options = next(table.sample(column), PhotoFile("", 0)), self._request.file_options
        if options.store_size and isinstance(first.data, np.ndarray):
            raise ValueError("store_size is for image files, not for arrays. Resize them in the transform.")
        if options.keep_depth or isinstance(first.data, np.ndarray) or first.path.lower().endswith(".npy"):
            return checked_layout(usual_form(table.sample(column), options), self._place(table))
        is_of_files = isinstance(table, PathTable) or options.store_size
        return None if is_of_files else thumbnail_form(table.sample(column))


def _files_in(batch: Batch, column: str) -> list[PhotoFile]:
    files = batch.files.get(column) or [None] * batch.size
    return [x or PhotoFile(batch.place(row), 0, fault=f"it has no {column!r}") for row, x in enumerate(files)]


def checked_layout(form: Field, file: Path) -> Field:
    try:
        standard_images(np.empty((0, *form.shape), form.dtype))
    except ValueError as error:
        raise DataError(f"In {file}, {error}") from None
    return form
