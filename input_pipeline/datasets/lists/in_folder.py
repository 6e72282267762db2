"""The lists that lie in a folder of photos, and how they relate to its split and class folders."""

import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from input_pipeline.base.errors import AmbiguityError
from input_pipeline.datasets.dataset import Request
from input_pipeline.datasets.layouts.layout import Match
from input_pipeline.datasets.listing import Listing, stem_of
from input_pipeline.datasets.lists.photo_list import NoPhotosError, PhotoList, tables_of
from input_pipeline.datasets.patterns import LISTS, PARQUET
from input_pipeline.datasets.split_words import files_by_split, split_in
from input_pipeline.datasets.tables import columns
from input_pipeline.datasets.tables.survey import is_missing, number_in
from input_pipeline.datasets.tables.table import Array, Missing, PathTable, array_of, arrow
from input_pipeline.datasets.tables.tables import Tables
from input_pipeline.datasets.templates import escaped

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
