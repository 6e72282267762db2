"""Defines `Tables`, a data set whose splits are tables. It chooses columns and prepares the stores."""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from input_pipeline.formats.dataset import READER_VERSION, Dataset, Request, open_or_prepare
from input_pipeline.formats.image_contents import Partners, coding_of, image_pieces, partner_kinds
from input_pipeline.formats.image_files import (
    PhotoFile,
    bytes_per_photo,
    most_common_field,
    refuse_bad_files,
    stamp_of,
    thumbnail_field,
)
from input_pipeline.formats.listing import bare_name
from input_pipeline.formats.split_names import split_in
from input_pipeline.formats.tables import columns
from input_pipeline.formats.tables.boxes import with_boxes
from input_pipeline.formats.tables.captions import Captions, JoinedRows, infer_captions, joined_rows
from input_pipeline.formats.tables.labels import Faults, Labels, infer_labels
from input_pipeline.formats.tables.summary import (
    ColumnSummary,
    TableSummary,
    stored_dtype,
    summarize,
    to_stored,
)
from input_pipeline.formats.tables.table import FIRST_ROW, Batch, PathTable, Table, with_shared_images
from input_pipeline.hashing import digest_of
from input_pipeline.images.masks import MaskCoding, class_names_in
from input_pipeline.schema import (
    CAPTION,
    TEXT_LIST,
    DataError,
    Field,
    Kind,
    LabelMapField,
    Rows,
    TextListField,
    field_of,
)
from input_pipeline.sources.fields import standard_images
from input_pipeline.sources.roles import SEGMENTATION
from input_pipeline.sources.source import Source
from input_pipeline.store.shards import Contents, Input

RowRef = tuple[Rows, int]  # The fields of a batch, and the index of one row in it.

_RESERVED_NAMES = ("id", "mask", "image", "label", "photo/form", "photo/path", FIRST_ROW)
_COMMON_FOLDERS = ("", "data", "annotations")  # These say nothing about which data set it is.
_ARGUMENTS_IN_CACHE_KEY = (
    "class_names",
    "image",
    "label",
    "caption",
    "caption_lines",
    "palette",
    "encoding",
    "group",
)

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Fields:
    """Says how a split's columns, other than its images, become a store's fields.

    Attributes:
        labels: How to read "label", or None if the split has no labels.
        dtypes: The dtype of each other column that a store can hold.
        label_names: The class names of each field that has them.
        captions: How to read "caption", or None if no column was chosen for it.
    """

    labels: Labels | None
    dtypes: Mapping[str, np.dtype]
    label_names: Mapping[str, Sequence[str]]
    captions: Captions | None

    @property
    def label_column(self) -> str | None:
        """The column that "label" is read from, if that is a single column."""
        return self.labels.columns[0] if self.labels and len(self.labels.columns) == 1 else None

    def name_of(self, column: str) -> str:
        """Returns the name of a column's field. A name that the library uses gets the prefix "source_"."""
        is_displaced = column == CAPTION and self.captions and list(self.captions.columns) != [CAPTION]
        return f"source_{column}" if is_displaced else _field_name(column)

    def read(self, batch: Batch) -> tuple[Rows, Faults]:
        """Returns a batch's fields, and the reason why each bad row cannot be used."""
        rows, faults = Rows(), Faults()
        if self.labels:
            rows["label"], faults = self.labels.read(*map(batch.column, self.labels.columns))
        for name, dtype in self.dtypes.items():
            column = batch.column(name)
            rows[self.name_of(name)] = to_stored(column, dtype)
            if dtype.shape:
                missing = np.flatnonzero(column.is_null().to_numpy(zero_copy_only=False))
                faults |= dict.fromkeys(missing.tolist(), f"it has no {name!r}")
        if self.captions:
            rows[CAPTION] = self.captions.read(batch)
        return rows, faults | dict(batch.faults)


class Tables(Dataset):
    """A data set of a user's own files.

    Args:
        form: What the files were taken for, such as "Parquet". It is logged, and is part of a store's stamp.
        tables: The table of each split.
        request: `load`'s arguments.
        train: The train split that lies beside a held-out file which was loaded by its own path. The held-out
            file's classes are then numbered as the train split's are.
    """

    is_users_files = True
    is_folder = False  # Whether a layout made the tables, so that they have no files or columns of their own.

    def __init__(
        self, form: str, tables: Mapping[str, Table], request: Request, train: Table | None = None
    ) -> None:
        self._form, self._request = form, request
        self._path = Path(str(request.path))
        self._summaries: dict[Table, TableSummary] = {}
        if not self.is_folder:
            order = sorted(tables, key=lambda split: split != "train")
            found = with_boxes(
                [*([] if train is None else [train]), *map(tables.__getitem__, order)], request
            )
            train = None if train is None else found.pop(0)
            tables = {split: found[order.index(split)] for split in tables}
        if any(table.boxes and table.label == [] for table in tables.values()):
            self._request = dataclasses.replace(request, label=None)  # It named the boxes' classes.
        self.tables = dict(tables)
        if len(tables) == 1 and not request.listing:
            # Files that the user named are loaded by default, whichever split their names suggest.
            ((split, table),) = tables.items()
            self.tables = {"train": table}
            self.aliases = {split: "train"}
        self.splits = list(self.tables)
        self._train = self.tables.get("train") if train is None else train

    @property
    def name(self) -> str:
        """The name of its file or folder. For a name such as "train" or "data", the parent's is used."""
        if self.is_folder:
            return self._path.name
        names = (bare_name(path) for path in (self._path, *self._path.parents) if path.exists())
        return next((name for name in names if name not in _COMMON_FOLDERS and not split_in(name)), "data")

    def open(self, split: str, request: Request) -> Source:
        table = self.tables[split]
        identity = [READER_VERSION, str(self._path), request.file_options.identity, request.ignore]
        roles = {name: kind.role for name, kind in request.roles.items()}
        identity += [repr((request.templates, request.splits, roles))]
        identity += [getattr(request, name) for name in _ARGUMENTS_IN_CACHE_KEY]
        has_boxes = any(each.boxes for each in self.tables.values())
        if has_boxes:
            identity += [request.box_format, request.box_column, request.keypoint_names]

        def fetch() -> Input:
            stamps = [table.stamp([self._image_column(table)])]
            for other in self._tables_train_first():  # Their labels and masks affect how this split is read.
                if table is not self._train or has_boxes:
                    stamps.append(stamp_of(other.sources))
                if isinstance(other, PathTable) and (table.kinds or request.roles):
                    stamps.append(other.stamp(self._paired_kinds(other)))
            # A store that the user keeps must stand alone, so only a cached one shares images among rows.
            is_cached = request.prepare is open_or_prepare
            return Input(digest_of(self._form, stamps), functools.partial(self._contents, table, is_cached))

        source = request.prepare(self.name, split, identity, fetch=fetch, check=request.check_input)
        if FIRST_ROW not in source.info.fields:
            return source
        return with_shared_images(source, lambda: self._undigested(table, self.fields(table)))  # type: ignore[arg-type]

    def label_candidates(self) -> list[str]:
        """Returns the columns that could be the label."""
        table = self._tables_train_first()[0]
        return columns.label_candidates(self._eligible_columns(table), table.class_names)[0]

    def check_columns(self) -> None:
        """Raises the error that preparing would raise, if a column of images needs a role."""
        table = self._tables_train_first()[0]
        if any(map(columns.holds_images, self._eligible_columns(table).values())):
            self._label_columns(table)

    def fields(self, table: Table) -> Fields:
        """Works out a split's fields, and logs how its columns were understood."""
        labels = self._labels(table)
        label_columns = self._label_columns(table)
        summary = self._summary(table)
        dtypes, left_out = {}, []
        for name, column in sorted(summary.columns.items()):
            if name in label_columns:
                continue
            if (dtype := stored_dtype(column, summary.good_rows)) is not None:
                dtypes[name] = dtype
            elif column.type != "empty":
                left_out.append(name)
        names = {_field_name(name): table.class_names[name] for name in dtypes if name in table.class_names}
        if labels and labels.names:
            names["label"] = labels.names
        about = f"labels from {', '.join(map(repr, labels.columns))}" if labels else "no labels"
        if labels and labels.num_classes:
            about += f"; {labels.num_classes:,} {'classes' if labels.num_classes > 1 else 'class'}"
        if captions := self._captions(table, label_columns):
            about += f"; captions from {', '.join(map(repr, captions.columns))}"
        if table.boxes:
            about += "; boxes"
        message = "Took %s for %s: splits %s; images from %r; %s."
        _log.info(message, self._path, self._form, ", ".join(self.splits), self._image_column(table), about)
        if left_out:
            _log.info("Left out the columns that a store cannot hold: %s.", ", ".join(map(repr, left_out)))
        return Fields(labels, dtypes, names, captions)

    def _captions(self, table: Table, label_columns: Sequence[str]) -> Captions | None:
        """Returns how to read a split's captions, or None if it has none. A held-out split may lack them."""
        request = self._request
        summaries = {k: v for k, v in self._summary(table).columns.items() if k not in label_columns}
        is_first = table is self._train or self._train is None
        if request.caption is None:
            names = columns.caption_columns(summaries)
        else:
            wanted = columns.given_labels(request.caption, summaries)
            wanted = [name for name in wanted if is_first or columns.find(name, summaries)]
            names = [columns.find_or_raise(name, summaries, "caption") for name in wanted]
        chosen = {name: summaries[name] for name in names if summaries[name].has_values}
        for name, column in chosen.items():
            if column.type not in ("text", "int", "float") and not column.has_text_lists:
                raise DataError(
                    f"In {self._location(table)}, {name!r} holds neither strings nor lists of strings, so it "
                    "cannot give the captions. Name another column with caption=."
                )
        if request.caption_lines and is_first and not chosen:
            raise ValueError(
                f"caption_lines is for captions, and {self._path} has none. Name their column with caption=, "
                "or leave it out."
            )
        if not chosen:
            return None
        captions = infer_captions(chosen, is_text=table.is_text, by_line=bool(request.caption_lines))
        texts = (str(text).strip() for column in chosen.values() for text in column.counts)
        if request.caption_lines is None and not captions.is_list and any("\n" in text for text in texts):
            _log.info("Each text is one caption, though some have several lines. See caption_lines.")
        return captions

    def _tables_train_first(self) -> list[Table]:
        """Returns every table, in the order in which their classes are numbered."""
        return [table for table in dict.fromkeys([self._train, *self.tables.values()]) if table is not None]

    def _location(self, table: Table) -> Path:
        """Returns the path by which messages name a table."""
        return table.sources[0] if table.sources and not self.is_folder else self._path

    def _image_column(self, table: Table) -> str:
        candidates = [name for name in table.image_columns() if not columns.find(name, self._request.roles)]
        return columns.image_column(candidates, self._request.image, self._location(table))

    def _paired_kinds(self, table: Table) -> dict[str, Kind]:
        """Returns the kind of each column that is paired with the image. A held-out split may lack them."""
        if table.kinds or self.is_folder:
            return dict(table.kinds)
        if not (given := self._request.roles):
            return {}
        present = [*table.image_columns(), *table.first_values()]
        if table is not self._train and not any(columns.find(name, present) for name in given):
            return {}
        return {columns.find_or_raise(name, present, "role's"): kind for name, kind in given.items()}

    def _summary(self, table: Table, counted: Sequence[str] = ()) -> TableSummary:
        """Returns a table's cached summary, in which every value of the `counted` columns is counted."""
        cached = self._summaries.get(table)
        if cached and all(
            cached.columns[name].is_fully_counted for name in counted if name in cached.columns
        ):
            return cached
        wanted = [*counted, *table.class_names, *columns.given_labels(self._request.label or (), ())[:1]]
        self._summaries[table] = summarize(
            table,
            [self._image_column(table), *self._paired_kinds(table), *table.box_columns],
            count_all=lambda name: columns.is_named_label(name) or bool(columns.find(name, wanted)),
        )
        return self._summaries[table]

    def _is_readable(self, table: Table) -> bool:
        """Returns whether a table has usable rows. Its errors are left for when its own split is loaded."""
        with contextlib.suppress(DataError, ValueError):
            return self._summary(table).good_rows > 0
        return False

    def _eligible_columns(self, table: Table) -> dict[str, ColumnSummary]:
        """Returns the columns among which the label is sought: those that have no other purpose."""
        summaries = self._summary(table).columns
        taken = columns.given_labels(self._request.caption or (), summaries)
        taken += [self._request.group] if self._request.group else []
        return {name: column for name, column in summaries.items() if not columns.find(name, taken)}

    def _label_columns(self, table: Table) -> list[str]:
        """Returns a split's label columns. A held-out split uses the train split's, if it has them."""
        eligible = self._eligible_columns(table)
        is_first = table is self._train or self._train is None
        if self._request.label is not None and (is_first or table.label != []):
            wanted = columns.given_labels(self._request.label, eligible)
            if is_first:
                return [columns.find_or_raise(name, self._summary(table).columns, "label") for name in wanted]
            return self._held_out_label_columns(table, wanted)
        if table.label is not None:
            return list(table.label)
        if table.boxes:  # The boxes are what is learned, so only a column's name makes it a label too.
            return list(filter(columns.is_named_label, eligible))[:1]
        if self._train is None or table is self._train or not self._is_readable(self._train):
            return columns.label_column(eligible, table.class_names, self._location(table))
        names, is_certain = columns.label_candidates(eligible, table.class_names)
        if (
            is_certain
            and columns.is_named_label(names[0])
            and names[0] not in self._eligible_columns(self._train)
        ):
            return names
        return self._held_out_label_columns(table, self._label_columns(self._train))

    def _held_out_label_columns(self, table: Table, wanted: Sequence[str]) -> list[str]:
        """Returns a held-out split's names for the train split's label columns, or [] if it is unlabelled."""
        found = [columns.find(name, self._summary(table).columns) for name in wanted]
        if all(found):
            return list(filter(None, found))
        in_train = self._summary(self._train).columns if self._train else {}
        extra = {
            name: column for name, column in self._eligible_columns(table).items() if name not in in_train
        }
        if candidates := columns.label_candidates(extra, ())[0]:
            raise DataError(
                f"{self._location(table)} lacks the label column {wanted[found.index(None)]!r}, but has "
                f"{candidates[0]!r}. If that is its label, rename it. Otherwise add an empty label column."
            )
        return []

    def _labels(self, table: Table) -> Labels | None:
        """Returns how to read a split's labels, or None if it has none."""
        names = self._label_columns(table)
        summaries = self._summary(table, names[:1]).columns
        if not any(summaries[name].has_values for name in names):
            return None
        first = summaries[names[0]]
        declared = table.class_names.get(names[0])
        is_already_numbered = declared or (first.type == "int" and not isinstance(table, PathTable))
        splits = [first] if table is self._train or is_already_numbered else self._label_summaries(table)
        given = self._request.class_names
        if len(names) > 1 and not given and self._request.label is not None:
            given = columns.given_labels(self._request.label, summaries)
        return infer_labels(names, splits, declared, given, keeps_types=table.keeps_types)

    def _label_summaries(self, table: Table) -> list[ColumnSummary]:
        """Returns a summary of every split's first label column, to number a held-out table's classes."""
        summaries = []
        for other in filter(self._is_readable, self._tables_train_first()):
            try:
                if names := self._label_columns(other)[:1]:
                    summaries.append(self._summary(other, names).columns[names[0]])
            except (DataError, ValueError):
                if other in (table, self._train):  # A fault in a third split does not stop this one.
                    raise
        return summaries

    def _paired_fields(self, table: Table, has_label: bool) -> tuple[Partners, dict[str, Sequence[str]]]:
        """Returns the fields that are paired with the image, and the class names of the label maps.

        Each label map comes with the coding of its pixels, and each paired image with None.
        """
        palette = self._request.palette
        codings: dict[str, MaskCoding | None] = {}
        label_names: dict[str, Sequence[str]] = {}
        for column, kind in self._paired_kinds(table).items():
            if kind is not LabelMapField:
                codings[_field_name(column)] = None
                continue
            field = SEGMENTATION if column in _RESERVED_NAMES else column
            given = None if has_label else self._request.class_names
            names = class_names_in(palette) if palette else (given or table.class_names.get(column))
            tables = (other for other in self._tables_train_first() if column in self._paired_kinds(other))
            samples = (other.sample(column) for other in tables)
            codings[field] = coding_of(samples, palette, len(names) if names else table.num_mask_classes)
            if names:
                label_names[field] = names
        if palette and table is self._train and not label_names:
            raise ValueError(f"palette is for masks, and {self._path} was loaded with none. Leave it out.")
        return codings, label_names

    def _array_field(self, table: Table, column: str) -> Field | None:
        """Returns the shape and dtype of the images if they are stored decoded, or None if they are not."""
        options = self._request.file_options
        first = next(table.sample(column), PhotoFile("", 0))
        if options.store_size and isinstance(first.data, np.ndarray):
            raise ValueError("store_size is for image files, not for arrays. Resize them in the transform.")
        if options.keep_depth or isinstance(first.data, np.ndarray) or first.path.lower().endswith(".npy"):
            return checked_image_field(
                most_common_field(table.sample(column), options), self._location(table)
            )
        if isinstance(table, PathTable) or options.store_size:
            return None
        return thumbnail_field(table.sample(column))

    def _contents(self, table: Table, may_share_images: bool) -> Contents:
        """Returns what the split's store will hold."""
        options = self._request.file_options
        fields = self.fields(table)
        size = self._summary(table).size
        if not size:
            raise DataError(f"{self._location(table)} holds no rows. Fetch or write it again.")
        images = [self._image_column(table), *self._paired_kinds(table)]
        paired, mask_names = self._paired_fields(table, has_label=fields.labels is not None)
        array_field = self._array_field(table, images[0])
        coding, annotations = table.boxes() if table.boxes else (None, None)
        joined = None if coding else _joined_rows(table, images, fields)
        if joined:
            message = (
                'Joined %d rows into %d examples, each with all its captions. caption="" keeps the rows.'
            )
            _log.info(message, size, joined.is_first.sum())
            size = int(joined.is_first.sum())
        share_images, bytes_per_row = False, None
        if isinstance(table, PathTable) and not array_field:
            paths = [path for path in table.images if isinstance(path, str)]
            share_images = may_share_images and table.repeats_images and not (joined or coding)
            if files := list(map(PhotoFile.at, dict.fromkeys(paths) if share_images or joined else paths)):
                bytes_per_row = bytes_per_photo(files, options) * len(files) / size
        what = "files" if isinstance(table, PathTable) and not table.place else "rows"
        examples = _examples(table, images, fields, share_images, joined)
        if annotations is not None:
            examples = (
                (x._replace(annotation=own), ref) for (x, ref), own in zip(examples, annotations, strict=True)
            )
        return Contents(
            image_pieces(examples, _gather, options, array_field, paired, coding),
            size,
            {**fields.label_names, **mask_names, **(coding.label_names if coding else {})},
            str(self._location(table) if len(table.sources) == 1 else self._path),
            f"Checking {what}",
            functools.partial(refuse_bad_files, options, size, what=what),
            num_classes=fields.labels.num_classes if fields.labels else None,
            bytes_per_photo=bytes_per_row,
            roles=partner_kinds(paired),
            label_column=None if table.label and self.is_folder else fields.label_column,
            undigested=[] if joined else self._undigested(table, fields),
            category_ids=coding.category_ids if coding else None,
        )

    def _undigested(self, table: Table, fields: Fields) -> list[str]:
        """Returns the fields that are left out of the digest, so that earlier releases' positions still fit.

        Those are the annotations, any lists of strings but the captions, and a "caption" that only repeats
        other columns without being asked to.
        """
        lists = [name for name, dtype in fields.dtypes.items() if dtype == TEXT_LIST.dtype]
        names = set(map(fields.name_of, [*table.undigested, *lists]))
        if captions := fields.captions:
            is_asked_for = self._request.caption or self._request.caption_lines
            if is_asked_for or any(name in lists for name in captions.columns):
                names.discard(CAPTION)
            elif CAPTION not in captions.columns:
                names.add(CAPTION)
        return sorted(names)


def _joined_rows(table: Table, images: Sequence[str], fields: Fields) -> JoinedRows | None:
    """Returns how to join the rows of a table that has one for each caption, or None for any other table."""
    if not fields.captions:
        return None
    texts = list(dict.fromkeys([CAPTION, *map(fields.name_of, fields.captions.columns)]))
    counters = [fields.name_of(name) for name in fields.dtypes if columns.is_counter(name)]
    return joined_rows(table, images, fields.read, texts, counters)


def _examples(
    table: Table, images: Sequence[str], fields: Fields, share_images: bool, joined: JoinedRows | None
) -> Iterator[tuple[PhotoFile, RowRef]]:
    """Yields each row's image file, and a reference to its other fields.

    Args:
        table: The table.
        images: The column of the main image, and then those that are paired with it.
        fields: How to read the other columns.
        share_images: Whether a row that repeats an earlier row's files points to that row, with FIRST_ROW.
        joined: How the rows of one image become one example, if they do.
    """
    first_rows: dict[tuple[str, ...], int] = {}
    start = 0
    for batch in table.batches(images, with_files=True):
        stop = start + batch.size
        if joined:
            batch = batch.take(np.flatnonzero(joined.is_first[start:stop]))
        values, faults = fields.read(batch)
        if joined:
            values |= {name: x[start:stop][joined.is_first[start:stop]] for name, x in joined.texts.items()}
        if share_images:
            values[FIRST_ROW] = np.arange(start, stop, dtype=np.int32)
        for row, files in enumerate(zip(*(_files_in(batch, name) for name in images), strict=True)):
            image = files[0]._replace(partners=files[1:]) if len(files) > 1 else files[0]
            if row in faults:
                image = image._replace(fault=faults[row])
            elif share_images:
                first_row = first_rows.setdefault(tuple(file.path for file in files), start + row)
                values[FIRST_ROW][row] = first_row
                image = image._replace(is_repeat=first_row < start + row)
            yield image, (values, row)
        start = stop


def _files_in(batch: Batch, column: str) -> list[PhotoFile]:
    """Returns a column's files. A row that has none gets a placeholder that carries the fault."""
    files = batch.files.get(column) or [None] * batch.size
    fault = f"it has no {column!r}"
    return [file or PhotoFile(batch.place(row), 0, fault=fault) for row, file in enumerate(files)]


def _gather(refs: Sequence[RowRef]) -> Rows:
    """Returns the fields of some consecutive rows, taking one slice from each batch that they span."""
    parts = []
    for _, group in itertools.groupby(refs, key=lambda ref: id(ref[0])):
        run = list(group)
        (values, first), (_, last) = run[0], run[-1]
        parts.append({name: array[first : last + 1] for name, array in values.items()})
    return stacked_rows(parts)


def stacked_rows(parts: Sequence[Rows]) -> Rows:
    """Concatenates results of `Fields.read`, and converts their single strings to NumPy's."""
    rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    for name, array in rows.items():
        if array.dtype.hasobject and not isinstance(field_of(array), TextListField):
            rows[name] = array.astype(str)
    return rows


def _field_name(column: str) -> str:
    return f"source_{column}" if column in _RESERVED_NAMES else column


def checked_image_field(field: Field, file: Path) -> Field:
    """Returns `field`, or raises a DataError that names `file` if images cannot have its shape and dtype."""
    try:
        standard_images(np.empty((0, *field.shape), field.dtype))
    except ValueError as error:
        raise DataError(f"In {file}, {error}") from None
    return field
