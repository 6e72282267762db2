"""A folder of image files. Its layout is the user's, a published one, a list's, or that of class folders."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from input_pipeline.formats import parquet as hub
from input_pipeline.formats.dataset import Dataset, Request
from input_pipeline.formats.layouts import published, suggestions
from input_pipeline.formats.layouts.inferred import BATCH, NotClassFoldersError, infer
from input_pipeline.formats.layouts.layout import THE_REST, Layout, Match
from input_pipeline.formats.layouts.pairs import find_pairs
from input_pipeline.formats.leftovers import leftovers, refusal
from input_pipeline.formats.listing import LISTS, PARQUET, Listing, stem_of
from input_pipeline.formats.split_names import among_siblings, files_by_split, split_in
from input_pipeline.formats.tables import columns
from input_pipeline.formats.tables.file_tables import NoPhotosError, PhotoList, tables_of
from input_pipeline.formats.tables.survey import is_missing, number_in
from input_pipeline.formats.tables.table import Array, Missing, PathTable, Table, array_of, arrow, plain
from input_pipeline.formats.tables.tables import Tables
from input_pipeline.formats.templates import FOLDERS, escaped
from input_pipeline.schema import AmbiguityError, DataError
from input_pipeline.sources.holdout import GROUP_FOLDER
from input_pipeline.sources.source import Source

# The lists that lie in a folder of photos, and how they relate to its split and class folders.


_MOST_CALLS = 4


class FolderLists:
    """A folder's lists that name photos. Hugging Face's metadata files go before any others.

    Attributes:
        files: The lists.
        tables: Their rows, by split.
        claimed: The lists, and the files that they name.
    """

    def __init__(self, listing: Listing, request: Request) -> None:
        self._listing, self._request = listing, request
        files = [file for file in listing.with_suffix((*LISTS, *PARQUET)) if "submission" not in file.lower()]
        metadata = [file for file in files if stem_of(file).lower() == "metadata"]
        lists, photos = {}, list(map(listing.path, listing.images))
        for file in metadata or files:
            with contextlib.suppress(NoPhotosError):  # It is reported as left over.
                lists[listing.root / file] = PhotoList(listing.root / file, request, photos)
        self.files = [path.relative_to(listing.root).as_posix() for path in lists]
        self._are_metadata, self._are_named_for_splits = bool(metadata), any(map(split_in, self.files))
        by_split = files_by_split(lists, listing.root)
        if not metadata and len(lists) > (len(by_split) if self._are_named_for_splits else 1):
            others = {
                x: [escaped(file) for file in self.files if file != x] for x in self.files[:_MOST_CALLS]
            }
            fixes = [(f"For {file} alone", {"ignore": own}) for file, own in others.items()]
            raise AmbiguityError(f"{', '.join(self.files)} in {listing.root} all name photos.", *fixes)
        named = {
            k if self._are_named_for_splits else None: [lists[x] for x in v] for k, v in by_split.items()
        }
        self.tables = tables_of(named) if lists else {}
        self.claimed = {*self.files, *(file for table in self.tables.values() for file in self._named(table))}

    def _named(self, table: PathTable) -> Iterator[str]:
        partners = filter(None, (columns.find(x, table.values.column_names) for x in self._request.roles))
        start = len(self._listing.path(""))
        for paths in (table.images, *map(table.paths_in, partners)):
            yield from (path[start:] for path in paths if isinstance(path, str))

    def _classes(self, folders: Match) -> dict[str | Missing, str | None]:
        return dict(zip(map(self._listing.path, folders.images), folders.labels, strict=True))

    def leave_labels_to(self, folders: Match) -> bool:
        """Whether class folders give the labels, so that the lists only say more about the images.

        A column that is named as a label goes before the folders, unless it agrees with them.

        Raises:
            AmbiguityError: If the lists have another column that may be the label.
        """
        if len(folders.classes or ()) < 2 or self._request.label is not None or self._request.roles:
            return False
        classes, pairs = self._classes(folders), collections.defaultdict[str, set[tuple[Any, Any]]](set)
        for table in self.tables.values():
            for name, column in _single_values(table.values).items():
                both = zip(column.to_pylist(), map(classes.get, table.images), strict=True)
                pairs[name].update(pair for pair in both if pair[1] and not is_missing(pair[0]))
        numbered: dict[Any, str] = dict(enumerate(folders.classes or ()))
        agreeing = {
            name
            for name, own in pairs.items()
            if all(folder in (str(value), numbered.get(number_in(value))) for value, folder in own)
        }
        if labels := {*filter(columns.is_named_label, pairs)}:
            return bool(labels & agreeing)
        if self._are_metadata or any(pairs[name] for name in agreeing):
            return True
        if others := Tables("a list", self.tables, self._request).label_candidates():
            raise AmbiguityError(
                f"The labels in {self._listing.root} could be its folders, or a column of {self.files[0]}.",
                *((f"If they are {name!r}", {"label": name}) for name in others[:_MOST_CALLS]),
                ("If they are the folders", {"ignore": list(map(escaped, self.files))}),
            )
        return True

    def beside(self, folders: Match) -> dict[str, PathTable] | None:
        """Returns the folders' tables with the lists' columns added.

        It returns None if the lists decide more than that: an image has several rows, or another split.
        """
        pa, lists = arrow(), list(self.tables.values())
        files = [None if row in x.faults else file for x in lists for row, file in enumerate(x.images)]
        rows = {file: row for row, file in enumerate(files) if file}
        annotated = {split: folders.table(split) for split in folders.rows}
        if len(rows) < len(files) - files.count(None) or not self._agree_on_splits(annotated):
            return None
        if not all(table.values.num_columns for table in lists):
            return annotated
        values = pa.concat_tables([table.values for table in lists], promote_options="permissive")
        for table in annotated.values():
            added = _single_values(values.take(pa.array(list(map(rows.get, table.images)), pa.int64())))
            added = {name: column for name, column in added.items() if not columns.is_named_label(name)}
            table.values = _with_columns(table.values, added)
            table.sources = [*table.sources, *map(self._listing.path, self.files)]
            table.is_text, table.undigested = lists[0].is_text, list(added)
        return annotated

    def _agree_on_splits(self, folders: Mapping[str, PathTable]) -> bool:
        if [*self.tables] == ["train"] and not self._are_named_for_splits:
            return True
        for split, table in self.tables.items():
            listed = {file for file in table.images if isinstance(file, str)}
            own = {*folders[split].images} if split in folders else set()
            if not listed <= own or (len(folders) == 1 and listed != own):
                return False
        return True

    def take_labels_from(self, folders: Match) -> None:
        """Gives each list that has no labels those of its photos' class folders."""
        classes, names = self._classes(folders), folders.classes or []
        numbers: dict[str | None, int] = {name: number for number, name in enumerate(names)}
        for table in self.tables.values():
            if not any(map(columns.is_named_label, table.values.column_names)):
                labels = array_of([numbers.get(classes.get(file)) for file in table.images])
                table.values = _with_columns(table.values, {"label": labels})
                table.class_names, table.label, table.version = {"label": names}, ["label"], names

    def add_unlisted_splits(self, folders: Match) -> None:
        """Adds the split folders that no list names, such as a competition's test photos."""
        for split, rows in folders.rows.items():
            files: Sequence[str] = [folders.images[row] for row in rows]
            if split in self.tables or not self.claimed.isdisjoint(files):
                continue
            if not (table := folders.table(split)).label:  # Class folders may be numbered otherwise.
                self.tables[split] = table
                self.claimed.update(files)


def _single_values(table: Any) -> dict[str, Array]:
    return {name: table[name] for name in table.column_names if not arrow().types.is_nested(table[name].type)}


def _with_columns(table: Any, added: Mapping[str, Array]) -> Any:
    return arrow().table({**added, **{name: table[name] for name in table.column_names}})


# A folder of image files. Its layout is the user's, a published one, a list's, or that of class folders.


_PATHS_LOOKED_AT = 100


def recognise(request: Request) -> Dataset | None:
    if not (listing := request.listing):
        return None
    if request.templates:
        return _as_described(listing, request.templates, request)
    if not listing.images:
        raise DataError(
            f"{listing.root} holds no photos, and no Parquet, WebDataset, NumPy or HDF5 files. Put photos in "
            "it, in a folder for each class if they have labels."
        )
    has_lists = not request.split_patterns and bool(listing.with_suffix((*LISTS, *PARQUET)))
    if not (has_lists or request.splits) and len(declared := hub.card_patterns(listing, listing.images)) > 1:
        request = dataclasses.replace(request, splits=declared)
    if not (has_lists and (request.image or request.label)):
        for layout in published.candidates(listing):
            if (match := Match(layout, listing, request)).joins:
                _check_no_hidden_classes(match, request)
                return _accounted_for(match, request)
    if has_lists and (dataset := _with_lists(listing, request)):
        return dataset
    return _accounted_for(_class_folders(listing, request), request)


class Folder(Tables):
    """A folder whose files a layout explains. `tables` replace the layout's own."""

    is_folder = True

    def __init__(self, match: Match, request: Request, tables: Mapping[str, Table] | None = None) -> None:
        if request.splits and not request.split_patterns:
            raise ValueError(f"splits names a column, but {request.name} has no table. Give a dict of lists.")
        super().__init__(match.layout.name, tables or {x: match.table(x) for x in match.rows}, request)
        self._match, self.aliases, self.is_hashed = match, match.aliases, match.is_hashed

    def open(self, split: str, request: Request) -> Source:
        if strangers := self._match.strangers(split):
            owner = "in class_names" if request.class_names else "a class of the train split"
            name, file = min(strangers.items())
            raise AmbiguityError(
                f"{name!r}, the class of {self._match.listing.path(file)}, is not {owner}. Remove it.",
                ("Or to keep it", {"class_names": [*(self._match.classes or ()), *sorted(strangers)]}),
            )
        return super().open(split, request)

    def check_no_groups(self) -> None:
        match = self._match
        if match.layout.is_given or len(match.listing.folders) == len(match.images):
            return
        for row in match.rows["train"][:: 1 + len(match.images) // _PATHS_LOOKED_AT]:
            folders, label = match.images[row].split("/")[:-1], match.labels[row]
            if name := next((x for x in folders if GROUP_FOLDER.fullmatch(x) and x != label), None):
                parts = [{label: "{label}", name: "{group}"}.get(each, "*") for each in folders]
                raise AmbiguityError(
                    f"{match.listing.root} has no test split, and one that is held out at random could share "
                    f"folders such as {name}/ with training. Describe them with {{group}} in files=.",
                    ("To keep each on one side", {"files": "/".join([*parts, "*"]), "group": "group"}),
                    ("If that does not matter", {"group": ""}),
                )


def _as_described(listing: Listing, templates: Mapping[str, Sequence[str]], request: Request) -> Folder:
    match = Match(Layout("the layout that files= gives", templates, is_given=True), listing, request)
    lacking = [field for field, files in match.partners.items() if not any(isinstance(x, str) for x in files)]
    if lacking or not match.rows:
        field = lacking[0] if match.rows else "image"
        raise DataError(
            f"No file in {listing.root} fits {' or '.join(templates[field])}"
            f"{'' if field == 'image' else ' and joins an image'}. A template is matched against a whole "
            f"path, such as {next(iter(listing.images or listing.others), '')!r}."
        )
    return _accounted_for(match, request)


def _class_folders(listing: Listing, request: Request) -> Match:
    """Returns the images as split and class folders, or raises an AmbiguityError if they may be more."""
    if pair := next(find_pairs(listing), None):
        cause = f"has files like {pair.image} that pair with {pair.partner}, so not all are examples"
    else:
        try:
            return Match(infer(listing, request), listing, request)
        except NotClassFoldersError as error:
            cause = f"{error}, so its folders may not be classes"
    raise AmbiguityError(f"{listing.root} {cause}.", *suggestions.other_readings(listing, request))


def _accounted_for(match: Match, request: Request, tables: Mapping[str, Table] | None = None) -> Folder:
    """Returns the data set, or raises an AmbiguityError if files are left over."""
    listing = match.listing
    if len(match.rows) == 1 and not (request.templates or request.split_patterns):
        _check_no_hidden_splits(match, request)
    if not (left := leftovers(listing, match.claimed)):
        return Folder(match, request, tables)
    fixes = suggestions.for_split_lists(match, request)
    if not request.templates and {*left}.intersection(listing.images).difference(match.images):
        fixes += suggestions.other_readings(listing, request)
    raise refusal(listing, left, match.claimed, match.layout.name, fixes)


def _check_no_hidden_splits(match: Match, request: Request) -> None:
    """Refuses to take all images for one split if their folders or their names show several."""
    listing, start = match.listing, len(match.layout.prefix)
    names = {name for folder in listing.folders for name in folder[start:].split("/")}
    if "label" not in match.groups[0].groupdict() and len(splits := among_siblings(sorted(names))) > 1:
        cause = f"{listing.root} has folders such as {splits[0]}/ and {splits[1]}/, as splits do."
        raise AmbiguityError(cause, *suggestions.other_readings(listing, request))
    if patterns := suggestions.splits_in_names(match.images):
        raise AmbiguityError(
            f"The names of the images in {listing.root} contain splits.",
            ("If they give the splits", {"splits": patterns}),
            ("If they do not", {"splits": {"train": THE_REST}}),
        )


def _check_no_hidden_classes(match: Match, request: Request) -> None:
    """Refuses folders inside images/ that could be classes. Those that no two splits share cannot be."""
    if match.layout.name != published.BESIDE_MASKS:
        return
    folders = [
        {match.groups[row].groupdict().get(FOLDERS) or "" for row in rows} for rows in match.rows.values()
    ]
    names = sorted(name.rstrip("/") for name in set.intersection(*folders) if name)
    if len(names) < 2 or all(BATCH.fullmatch(plain(x)) or GROUP_FOLDER.fullmatch(x) for x in names):
        return
    fixes = suggestions.with_and_without_classes(match.listing, request)
    cause = f"{match.listing.root} has images and masks in folders such as {names[0]}/, which may be classes."
    raise AmbiguityError(cause, *fixes)


def _with_lists(listing: Listing, request: Request) -> Dataset | None:
    """Returns the data set that the folder's lists describe, or None if none of them names photos."""
    folders = None
    with contextlib.suppress(DataError):
        folders = _class_folders(listing, request)
    try:
        if not (lists := FolderLists(listing, request)).tables:
            return None
    except DataError as error:
        cause, fixes = getattr(error, "cause", str(error)), getattr(error, "fixes", ())
        raise AmbiguityError(cause, *fixes, *suggestions.other_readings(listing, request)) from None
    if folders and lists.leave_labels_to(folders):
        if annotated := lists.beside(folders):
            folders.claimed.update(lists.files)
            return _accounted_for(folders, request, annotated)
        lists.take_labels_from(folders)
    if folders:
        lists.add_unlisted_splits(folders)
    dataset = Tables("a list", lists.tables, request)
    if left := leftovers(listing, lists.claimed):
        dataset.check_columns()
        fixes = suggestions.other_readings(listing, request) if {*left} & {*listing.images} else []
        refused = refusal(listing, left, lists.claimed, f"the list {', '.join(lists.files)}", fixes)
        alone = f"\nTo read only what a list names, load it by its own path: {listing.path(lists.files[0])}"
        raise AmbiguityError(refused.cause + alone, *refused.fixes)
    return dataset
