"""Reads a folder of image files.

The folder's layout is the first of these that applies: the templates that the user gave as `files=`, a
published layout, tables in the folder that name the images, or class folders. Every file must then be
accounted for. If the folder could mean something else, loading stops and suggests the calls that settle it.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from input_pipeline.formats.box_files import yolo_splits
from input_pipeline.formats.dataset import Dataset, Request
from input_pipeline.formats.layouts import published, suggestions
from input_pipeline.formats.layouts.inferred import BATCH, NotClassFoldersError, infer
from input_pipeline.formats.layouts.layout import THE_REST, Layout, Match
from input_pipeline.formats.layouts.pairs import find_pairs
from input_pipeline.formats.leftovers import leftovers, refusal
from input_pipeline.formats.listing import PARQUET, TEXT_TABLES, Listing, name_of, stem_of
from input_pipeline.formats.parquet import card_patterns
from input_pipeline.formats.split_names import files_by_split, split_in, split_names_among
from input_pipeline.formats.tables import columns
from input_pipeline.formats.tables.file_tables import TABLE_FORM, NoImagesError, TableFile, tables_by_split
from input_pipeline.formats.tables.summary import is_missing, parse_number
from input_pipeline.formats.tables.table import (
    Array,
    Missing,
    PathTable,
    Table,
    array_of,
    arrow,
    is_list,
    plain,
)
from input_pipeline.formats.tables.tables import Tables
from input_pipeline.formats.templates import FOLDERS, escaped, other_label
from input_pipeline.schema import BOXES, AmbiguityError, DataError
from input_pipeline.sources.holdout import GROUP_FOLDER
from input_pipeline.sources.source import Source

_TABLE_SUFFIXES = (*TEXT_TABLES, *PARQUET)
_CAPTIONS_TABLE = "captions.txt"  # Flickr8k's CSV file has this name.
_MAX_SUGGESTIONS = 4
_PATHS_SAMPLED = 100


def recognise(request: Request) -> Dataset | None:
    """Recognises any folder on a disk, or raises a DataError that says why it cannot be read."""
    listing = request.listing
    if not listing:
        return None
    if request.templates:
        return _from_templates(listing, request.templates, request)
    if not listing.images:
        raise DataError(
            f"{listing.root} holds no images, and no Parquet, WebDataset, NumPy or HDF5 files. Put images in "
            "it, in a folder for each class if they have labels."
        )
    has_tables = not request.split_patterns and bool(_table_files(listing))
    if not has_tables and not request.splits:
        declared = card_patterns(listing, listing.images)
        if len(declared) > 1:
            request = dataclasses.replace(request, splits=declared)
    if not (has_tables and (request.image or request.label)):
        for layout in published.candidates(listing, prefers_boxes=bool(request.box_format)):
            if has_tables and BOXES in layout.files and not (layout.required or request.box_format):
                continue  # The tables may give labels, so they are tried first.
            if not (match := Match(layout, listing, request)).joins:
                continue
            if BOXES not in layout.files or layout.required:
                _check_no_hidden_classes(match, request)
                return _checked_folder(match, request)
            if request.box_format or request.yaml or not _may_be_class_folders(match, request):
                return (
                    _yolo_folder(match, request)
                    if layout.name == published.YOLO
                    else _checked_folder(match, request)
                )
    if has_tables and (dataset := _from_tables(listing, request)):
        return dataset
    return _checked_folder(_class_folders(listing, request), request)


def _table_files(listing: Listing) -> list[str]:
    """Returns the files that may be tables."""
    files = listing.with_suffix((*_TABLE_SUFFIXES, _CAPTIONS_TABLE))
    return [x for x in files if x.lower().endswith(_TABLE_SUFFIXES) or name_of(x).lower() == _CAPTIONS_TABLE]


class Folder(Tables):
    """A folder whose files a layout explains. If `tables` are given, they replace the layout's own."""

    is_folder = True

    def __init__(self, match: Match, request: Request, tables: Mapping[str, Table] | None = None) -> None:
        if request.splits and not request.split_patterns:
            raise ValueError(f"splits names a column, but {request.name} has no table. Give a dict of files.")
        super().__init__(match.layout.name, tables or {x: match.table(x) for x in match.rows}, request)
        self._match = match
        self.aliases, self.is_hashed = match.aliases, match.is_hashed

    def open(self, split: str, request: Request) -> Source:
        if unknown_classes := self._match.unknown_classes(split):
            expected = "in class_names" if request.class_names else "a class of the train split"
            name, file = min(unknown_classes.items())
            raise AmbiguityError(
                f"{name!r}, the class of {self._match.listing.path(file)}, is not {expected}. Remove it.",
                ("Or to keep it", {"class_names": [*(self._match.classes or ()), *sorted(unknown_classes)]}),
            )
        return super().open(split, request)

    def check_no_groups(self) -> None:
        match = self._match
        if match.layout.is_given or len(match.listing.folders) == len(match.images):
            return
        for row in match.rows["train"][:: 1 + len(match.images) // _PATHS_SAMPLED]:
            folders, label = match.images[row].split("/")[:-1], match.labels[row]
            if group := next((x for x in folders if GROUP_FOLDER.fullmatch(x) and x != label), None):
                parts = [{label: "{label}", group: "{group}"}.get(folder, "*") for folder in folders]
                raise AmbiguityError(
                    f"{match.listing.root} has no test split, and one that is held out at random could share "
                    f"folders such as {group}/ with training. Describe them with {{group}} in files=.",
                    ("To keep each on one side", {"files": "/".join([*parts, "*"]), "group": "group"}),
                    ("If that does not matter", {"group": ""}),
                )


def _from_templates(listing: Listing, templates: Mapping[str, Sequence[str]], request: Request) -> Folder:
    match = Match(Layout("the layout that files= gives", templates, is_given=True), listing, request)
    lacking = [field for field, files in match.partners.items() if not any(isinstance(x, str) for x in files)]
    if lacking or not match.rows:
        field = lacking[0] if match.rows else "image"
        problem = f"No file in {listing.root} fits {' or '.join(templates[field])}"
        if field != "image":
            problem += " and joins an image"
        example = next(iter(listing.images or listing.others), "")
        raise DataError(f"{problem}. A template is matched against a whole path, such as {example!r}.")
    for found in match.groups:
        if other := other_label(found):
            raise DataError(
                f"The template could give {found.string} the class {other!r} or {found['label']!r}. Replace "
                "the placeholder before {label} with a ? for each of its characters, or with * to get the "
                "shorter class."
            )
    return _checked_folder(match, request)


def _class_folders(listing: Listing, request: Request) -> Match:
    """Reads the images as split and class folders. Raises an AmbiguityError if they may be something else."""
    if pair := next(find_pairs(listing), None):
        cause = f"has files like {pair.image} that pair with {pair.partner}, so not all are examples"
    else:
        try:
            return Match(infer(listing, request), listing, request)
        except NotClassFoldersError as error:
            cause = f"{error}, so its folders may not be classes"
    raise AmbiguityError(f"{listing.root} {cause}.", *suggestions.suggest_layouts(listing, request))


def _checked_folder(match: Match, request: Request, tables: Mapping[str, Table] | None = None) -> Folder:
    """Returns the data set, or raises an AmbiguityError if files are left over."""
    listing = match.listing
    if len(match.rows) == 1 and not (request.templates or request.split_patterns):
        _check_no_hidden_splits(match, request)
    left = leftovers(listing, match.claimed)
    if not left:
        return Folder(match, request, tables)
    fixes = suggestions.suggest_split_lists(match, request)
    if not request.templates and {*left}.intersection(listing.images).difference(match.images):
        fixes += suggestions.suggest_layouts(listing, request)
    raise refusal(listing, left, match.claimed, match.layout.name, fixes)


def _check_no_hidden_splits(match: Match, request: Request) -> None:
    """Raises an AmbiguityError if the images' folders or names suggest several splits instead of one."""
    listing = match.listing
    if "label" not in match.groups[0].groupdict():
        start = len(match.layout.prefix)
        splits = split_names_among(sorted({name for x in listing.folders for name in x[start:].split("/")}))
        if len(splits) > 1:
            cause = f"{listing.root} has folders such as {splits[0]}/ and {splits[1]}/, as splits do."
            raise AmbiguityError(cause, *suggestions.suggest_layouts(listing, request))
    if patterns := suggestions.splits_in_names(match.images):
        raise AmbiguityError(
            f"The names of the images in {listing.root} contain splits.",
            ("If they give the splits", {"splits": patterns}),
            ("If they do not", {"splits": {"train": THE_REST}}),
        )


def _yolo_folder(match: Match, request: Request) -> Folder:
    """Returns YOLO's data set with the YAML's splits, or raises an AmbiguityError if labels seem misnamed."""
    listing, has_split_folders = match.listing, "split" in match.groups[0].groupdict()
    splits = {} if request.splits else yolo_splits(request, has_split_folders=has_split_folders)
    if splits:
        as_declared = dataclasses.replace(request, splits=splits)
        declared = Match(match.layout, listing, as_declared)
        if any(rows != match.rows.get(split) for split, rows in declared.rows.items()):
            match, request = declared, as_declared
    if request.box_format != "" and (strays := match.stray_box_files()):
        refused = refusal(listing, strays, match.claimed - {*strays}, published.YOLO)
        advice = (
            "Some images have no file of boxes. If these are theirs, give each its image's name and folder."
        )
        raise AmbiguityError(f"{refused.cause}\n{advice}", *refused.fixes)
    # A YAML file that the user named says which files count, as a table does.
    return Folder(match, request) if request.yaml and splits else _checked_folder(match, request)


def _possible_classes(match: Match) -> list[str]:
    """Returns the folders inside images/ that could be classes. Only those that every split has could be."""
    folders = [
        {match.groups[row].groupdict().get(FOLDERS) or "" for row in rows} for rows in match.rows.values()
    ]
    names = sorted(name.rstrip("/") for name in set.intersection(*folders) if name)
    are_others = all(BATCH.fullmatch(plain(x)) or GROUP_FOLDER.fullmatch(x) for x in names)
    return [] if len(names) < 2 or are_others else names


def _may_be_class_folders(match: Match, request: Request) -> bool:
    """Returns whether the images' folders could be classes. Those that YOLO's YAML names are splits."""
    names = _possible_classes(match)
    if not names or match.layout.name != published.YOLO:
        return bool(names)
    splits = yolo_splits(request, has_split_folders=True)
    declared = {name_of(pattern) for patterns in splits.values() for pattern in patterns}
    return declared.isdisjoint(map(escaped, names))


def _check_no_hidden_classes(match: Match, request: Request) -> None:
    if match.layout.name != published.BESIDE_MASKS or not (names := _possible_classes(match)):
        return
    cause = f"{match.listing.root} has images and masks in folders such as {names[0]}/, which may be classes."
    raise AmbiguityError(cause, *suggestions.with_and_without_classes(match.listing, request))


def _from_tables(listing: Listing, request: Request) -> Dataset | None:
    """Returns the data set that the folder's tables describe, or None if none of them names images."""
    folders = None
    with contextlib.suppress(DataError):
        folders = _class_folders(listing, request)
    try:
        found = _FolderTables(listing, request)
    except DataError as error:
        cause, fixes = getattr(error, "cause", str(error)), getattr(error, "fixes", ())
        raise AmbiguityError(cause, *fixes, *suggestions.suggest_layouts(listing, request)) from None
    if not found.tables:
        return None
    if folders and found.labels_come_from(folders):
        if annotated := found.added_to(folders):
            folders.claimed.update(found.files)
            return _checked_folder(folders, request, annotated)
        found.take_labels_from(folders)
    if folders:
        found.add_unlisted_splits(folders)
    dataset = Tables(TABLE_FORM, found.tables, request)
    if left := leftovers(listing, found.claimed):
        dataset.check_columns()
        fixes = suggestions.suggest_layouts(listing, request) if {*left} & {*listing.images} else []
        refused = refusal(listing, left, found.claimed, f"the table {', '.join(found.files)}", fixes)
        advice = f"To read only what a table names, load it by its own path: {listing.path(found.files[0])}"
        raise AmbiguityError(f"{refused.cause}\n{advice}", *refused.fixes)
    return dataset


class _FolderTables:
    """The tables in a folder that name its images, and how they relate to its split and class folders.

    If there are Hugging Face metadata files, other tables are not considered.

    Attributes:
        files: The tables' files.
        tables: Their rows, by split.
        claimed: The tables' files, and the files that they name.
    """

    def __init__(self, listing: Listing, request: Request) -> None:
        self._listing, self._request = listing, request
        files = [file for file in _table_files(listing) if "submission" not in file.lower()]
        metadata = [file for file in files if stem_of(file).lower() == "metadata"]
        photos = list(map(listing.path, listing.images))
        by_path = {}
        for file in metadata or files:
            with contextlib.suppress(NoImagesError):  # It is reported as left over.
                by_path[listing.root / file] = TableFile(listing.root / file, request, photos)
        self.files = [path.relative_to(listing.root).as_posix() for path in by_path]
        self._are_metadata = bool(metadata)
        self._are_named_for_splits = any(map(split_in, self.files))

        by_split = files_by_split(by_path, listing.root)
        if not metadata and len(by_path) > (len(by_split) if self._are_named_for_splits else 1):
            fixes = [
                (f"For {file} alone", {"ignore": [escaped(other) for other in self.files if other != file]})
                for file in self.files[:_MAX_SUGGESTIONS]
            ]
            raise AmbiguityError(f"{', '.join(self.files)} in {listing.root} all name images.", *fixes)
        grouped = {
            split if self._are_named_for_splits else None: [by_path[path] for path in paths]
            for split, paths in by_split.items()
        }
        self.tables = tables_by_split(grouped) if by_path else {}
        self.claimed = {
            *self.files,
            *(file for x in self.tables.values() for file in self._files_named_by(x)),
        }

    def _files_named_by(self, table: PathTable) -> Iterator[str]:
        partners = filter(None, (columns.find(x, table.values.column_names) for x in self._request.roles))
        start = len(self._listing.path(""))
        for paths in (table.images, *map(table.paths_in, partners)):
            yield from (path[start:] for path in paths if isinstance(path, str))

    def _class_by_path(self, folders: Match) -> dict[str | Missing, str | None]:
        return dict(zip(map(self._listing.path, folders.images), folders.labels, strict=True))

    def labels_come_from(self, folders: Match) -> bool:
        """Returns whether the class folders give the labels, so that the tables only add other columns.

        A column that is named like a label takes precedence over the folders, unless it agrees with them.

        Raises:
            AmbiguityError: If the tables have another column that may be the label.
        """
        if len(folders.classes or ()) < 2 or self._request.label is not None or self._request.roles:
            return False
        classes = self._class_by_path(folders)
        pairs = collections.defaultdict[str, set[tuple[Any, Any]]](set)  # Each column's (value, class) pairs.
        for table in self.tables.values():
            for name, column in _flat_columns(table.values).items():
                rows = zip(column.to_pylist(), map(classes.get, table.images), strict=True)
                pairs[name].update(
                    (value, folder) for value, folder in rows if folder and not is_missing(value)
                )
        numbered: dict[Any, str] = dict(enumerate(folders.classes or ()))
        agreeing = {
            name
            for name, own in pairs.items()
            if all(folder in (str(value), numbered.get(parse_number(value))) for value, folder in own)
        }
        if label_columns := {*filter(columns.is_named_label, pairs)}:
            return bool(label_columns & agreeing)
        if self._are_metadata or any(pairs[name] for name in agreeing):
            return True
        if candidates := Tables(TABLE_FORM, self.tables, self._request).label_candidates():
            raise AmbiguityError(
                f"The labels in {self._listing.root} could be its folders, or a column of {self.files[0]}.",
                *((f"If they are {name!r}", {"label": name}) for name in candidates[:_MAX_SUGGESTIONS]),
                ("If they are the folders", {"ignore": list(map(escaped, self.files))}),
            )
        return True

    def added_to(self, folders: Match) -> dict[str, PathTable] | None:
        """Returns the class folders' tables with the columns of these tables added.

        Returns None if these tables decide more than that, by giving an image several rows or another split.
        """
        pa, tables = arrow(), list(self.tables.values())
        files = [None if row in x.faults else file for x in tables for row, file in enumerate(x.images)]
        rows = {file: row for row, file in enumerate(files) if file}
        annotated = {split: folders.table(split) for split in folders.rows}
        if len(rows) < len(files) - files.count(None) or not self._agree_on_splits(annotated):
            return None
        if not all(table.values.num_columns for table in tables):
            return annotated
        values = pa.concat_tables([table.values for table in tables], promote_options="permissive")
        for table in annotated.values():
            own = values.take(pa.array(list(map(rows.get, table.images)), pa.int64()))
            added = _flat_columns(own) | _text_list_columns(own)
            added = {name: column for name, column in added.items() if not columns.is_named_label(name)}
            table.values = _with_columns(table.values, added)
            table.sources = [*table.sources, *map(self._listing.path, self.files)]
            table.is_text = tables[0].is_text
            table.undigested = list(added)
        return annotated

    def _agree_on_splits(self, folders: Mapping[str, PathTable]) -> bool:
        if [*self.tables] == ["train"] and not self._are_named_for_splits:
            return True
        for split, table in self.tables.items():
            listed = {file for file in table.images if isinstance(file, str)}
            in_folder = {*folders[split].images} if split in folders else set()
            if not listed <= in_folder or (len(folders) == 1 and listed != in_folder):
                return False
        return True

    def take_labels_from(self, folders: Match) -> None:
        """Gives each table that has no labels those of its images' class folders."""
        classes, names = self._class_by_path(folders), folders.classes or []
        numbers: dict[str | None, int] = {name: number for number, name in enumerate(names)}
        for table in self.tables.values():
            if not any(map(columns.is_named_label, table.values.column_names)):
                labels = array_of([numbers.get(classes.get(file)) for file in table.images])
                table.values = _with_columns(table.values, {"label": labels})
                table.class_names = {"label": names}
                table.label = ["label"]
                table.version = names

    def add_unlisted_splits(self, folders: Match) -> None:
        """Adds the split folders that no table names, such as a competition's test images."""
        for split, rows in folders.rows.items():
            files = [folders.images[row] for row in rows]
            if split in self.tables or not self.claimed.isdisjoint(files):
                continue
            table = folders.table(split)
            if not table.label:  # Class folders might be numbered differently from the tables' labels.
                self.tables[split] = table
                self.claimed.update(files)


def _flat_columns(table: Any) -> dict[str, Array]:
    """Returns the columns of an Arrow table that hold one value in each row."""
    return {name: table[name] for name in table.column_names if not arrow().types.is_nested(table[name].type)}


def _text_list_columns(table: Any) -> dict[str, Array]:
    """Returns the columns of an Arrow table that hold lists of strings."""
    pa = arrow()
    lists = (field for field in table.schema if is_list(field.type))
    return {x.name: table[x.name] for x in lists if x.type.value_type in (pa.string(), pa.large_string())}


def _with_columns(table: Any, added: Mapping[str, Array]) -> Any:
    """Returns an Arrow table with more columns. It keeps its own if a name is in both."""
    return arrow().table({**added, **{name: table[name] for name in table.column_names}})
