"""A folder of image files. Its layout is the user's, a published one, a list's, or that of class folders."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping, Sequence

from input_pipeline.base.errors import AmbiguityError, DataError
from input_pipeline.datasets.dataset import Dataset, Request
from input_pipeline.datasets.layouts import published, suggestions
from input_pipeline.datasets.layouts.inferred import NotClassFoldersError, infer
from input_pipeline.datasets.layouts.layout import THE_REST, Layout, Match
from input_pipeline.datasets.layouts.pairs import find_pairs
from input_pipeline.datasets.leftovers import Fix, leftovers, refusal
from input_pipeline.datasets.listing import Listing, folder_of, name_of, stem_of
from input_pipeline.datasets.lists.photo_list import NoPhotosError, PhotoList, parts_by_split, table_of
from input_pipeline.datasets.patterns import LISTS, PARQUET
from input_pipeline.datasets.split_words import UNASSIGNED, among_siblings, files_by_split, split_in
from input_pipeline.datasets.tables import columns
from input_pipeline.datasets.tables.survey import is_missing, number_in
from input_pipeline.datasets.tables.table import PathTable, Table, array_of, arrow
from input_pipeline.datasets.tables.tables import Tables
from input_pipeline.datasets.templates import escaped
from input_pipeline.sources.source import Source

_MOST_LISTS_NAMED = 4


def recognise(request: Request) -> Dataset | None:
    if not (listing := request.listing):
        return None
    given = request.splits if isinstance(request.splits, dict) else {}
    if request.templates:
        layout = Layout("files= describes it", request.templates, given, is_given=True, has_users_splits=True)
        if not (match := Match(layout, listing, request)).rows:
            raise DataError(
                f"No image in {listing.root} fits {' or '.join(request.templates['image'])}. A template is "
                f"matched against a whole path, such as {next(iter(listing.photos or listing.others), '')!r}."
            )
        return _accounted_for(match, request)
    if not (images := listing.photos or listing.with_suffix((".npy",))):
        raise DataError(
            f"{listing.root} holds no photos, and no Parquet, WebDataset, NumPy or HDF5 files. Put photos in "
            "it, in a folder for each class if they have labels."
        )
    has_lists = not given and any(file.lower().endswith((*LISTS, *PARQUET)) for file in listing.others)
    if not (has_lists and (request.image or request.label)) and (known := published.recognise(listing)):
        match = Match(_with_splits(known, given), listing, request)
        return _accounted_for(match, request, may_be_other=True)
    if has_lists and (lists := _lists_of_photos(listing, images, request)):
        return _from_lists(lists, listing, images, request)
    return _accounted_for(_class_folders(listing, images, request), request)


def _with_splits(layout: Layout, given: Mapping[str, Sequence[str]]) -> Layout:
    """The user's lists are relative to the folder that was given, and not to any wrapper in it."""
    if not given:
        return layout
    files = {field: [layout.prefix + text for text in own] for field, own in layout.files.items()}
    unread = [layout.prefix + text for text in (*layout.unread, *layout.needs)]
    return dataclasses.replace(
        layout, files=files, unread=unread, splits=given, prefix="", has_users_splits=True
    )


def _class_folders(listing: Listing, images: Sequence[str], request: Request) -> Match:
    """Returns the images as split and class folders. Raises an AmbiguityError if they may be anything else."""
    if pairs := list(find_pairs(listing, images)):
        fixes = (
            suggestions.for_pairs(listing, request, pairs)
            + suggestions.for_folders(listing, request, images)[:1]
        )
        raise AmbiguityError(
            f"{listing.root} has files like {pairs[0].image} that pair with {pairs[0].partner}, so they are "
            "not all examples of their own.",
            *fixes,
        )
    try:
        layout = infer(listing, images, request)
    except NotClassFoldersError as error:
        fixes = suggestions.for_folders(listing, request, images)
        raise AmbiguityError(f"{listing.root} {error}, so its folders may not be classes.", *fixes) from None
    return Match(
        _with_splits(layout, request.splits if isinstance(request.splits, dict) else {}), listing, request
    )


def _accounted_for(match: Match, request: Request, *, may_be_other: bool = False) -> "Folder":
    """Returns the data set, unless files are left over. `may_be_other` checks the folders that it passed."""
    listing = match.listing
    if may_be_other and len(match.rows) == 1 and not match.layout.splits:
        below = {name for folder in set(map(folder_of, match.images)) for name in folder.split("/")[1:]}
        if len(splits := among_siblings(below - set(match.layout.prefix.split("/")))) > 1:
            pairs = find_pairs(listing, listing.photos)
            cause = f"{listing.root} has folders such as {splits[0]}/ and {splits[1]}/, which may be splits."
            raise AmbiguityError(cause, *suggestions.for_pairs(listing, request, pairs))
    if not (left := leftovers(listing, match.claimed)):
        return Folder(match, request)
    fixes, unlisted = list[Fix](), {*left} & {*match.images}
    if unlisted and isinstance(request.splits, dict):
        splits = {split: own[0] if len(own) == 1 else own for split, own in request.splits.items()}
        layout = dataclasses.replace(match.layout, splits={**request.splits, UNASSIGNED: [THE_REST]})
        rest = suggestions.with_the_rest(listing, dataclasses.replace(request, splits=None), layout, {})
        fixes.append(
            (
                "For a split of the images in no list",
                {"splits": splits | {UNASSIGNED: THE_REST}, **(rest or {})},
            )
        )
    elif not request.templates:
        with_lists = suggestions.with_the_rest(listing, request, match.layout, {})
        if with_lists and "splits" in with_lists:
            fixes.append(("If the lists give the splits", with_lists))
        if {*left} & {*listing.photos}:
            pairs = list(find_pairs(listing, listing.photos)) if may_be_other else []
            fixes += suggestions.for_pairs(listing, request, pairs)
            fixes += [] if may_be_other else suggestions.for_folders(listing, request, listing.photos)[:2]
    raise refusal(listing, left, match.claimed, match.layout.name, fixes)


class Folder(Tables):
    """A folder whose files a layout explains."""

    is_folder = True

    def __init__(self, match: Match, request: Request, tables: Mapping[str, Table] | None = None) -> None:
        super().__init__(match.layout.name, tables or {x: match.table(x) for x in match.rows}, request)
        self._match, self.aliases = match, match.aliases
        self.is_hashed = not match.images[0].lower().endswith(".npy")

    def open(self, split: str, request: Request) -> Source:
        if strangers := self._match.strangers(split):
            owner = "in class_names" if request.class_names else "a class of the train split"
            name, file = min(strangers.items())
            raise AmbiguityError(
                f"{name!r}, the class of {self._match.listing.path(file)}, is not {owner}. Remove it.",
                ("Or to keep it", {"class_names": [*(self._match.classes or ()), *sorted(strangers)]}),
            )
        return super().open(split, request)


def _lists_of_photos(listing: Listing, images: Sequence[str], request: Request) -> dict[str, PhotoList]:
    """Returns the lists that name photos. Hugging Face's metadata files go before any others."""
    files = [file for file in listing.with_suffix((*LISTS, *PARQUET)) if "submission" not in file.lower()]
    lists, paths = {}, list(map(listing.path, images))
    for file in [file for file in files if stem_of(file).lower() == "metadata"] or files:
        with contextlib.suppress(NoPhotosError):  # It is reported as left over.
            lists[file] = PhotoList(listing.root / file, request, paths)
    return lists


def _from_lists(
    lists: Mapping[str, PhotoList], listing: Listing, images: Sequence[str], request: Request
) -> Dataset:
    by_path = {each.file: each for each in lists.values()}
    by_split = files_by_split(by_path, listing.root)
    are_metadata = all(file.stem.lower() == "metadata" for file in by_path)
    rivals = max(by_split.values(), key=len) if any(map(split_in, by_split)) else list(by_path)
    if len(rivals) > 1 and not are_metadata:
        names = [file.relative_to(listing.root).as_posix() for file in rivals]
        fixes = [(f"For {x} alone", {"ignore": [escaped(y) for y in names if y != x]}) for x in names]
        raise AmbiguityError(
            f"{', '.join(names)} in {listing.root} all name photos.", *fixes[:_MOST_LISTS_NAMED]
        )
    has_splits = len(by_split) > 1 or any(split_in(file) for file in lists)
    parts = parts_by_split(
        {k if has_splits else None: [by_path[x] for x in own] for k, own in by_split.items()}
    )
    start = len(listing.path(""))
    named = {x[start:] for own in parts.values() for part in own for x in part.files if isinstance(x, str)}
    folders = None
    with contextlib.suppress(DataError):
        folders = _class_folders(listing, images, request)
    tables: dict[str, PathTable] = {split: table_of(own) for split, own in parts.items()}
    if folders and len(folders.classes or ()) > 1 and not request.label and not request.roles:
        classes = dict(zip(map(listing.path, folders.images), folders.labels, strict=True))
        if _only_annotate(tables, folders, classes, lists, request):
            if _have_splits_of(folders, tables) and (annotated := _annotated(folders, tables)):
                folders.claimed.update(lists)
                _accounted_for(folders, request)
                return Folder(folders, request, annotated)
            for table in tables.values():
                _add_classes(table, classes, folders.classes or ())
    claimed = {*lists, *named}
    for table in tables.values():
        for name in filter(None, (columns.find(x, table.values.column_names) for x in request.roles)):
            claimed.update(x[start:] for x in table.paths_in(name) if isinstance(x, str))
    # A split folder that has no list, such as a competition's test photos, is a split too.
    for split, rows in folders.rows.items() if folders else ():
        if folders and split not in tables and named.isdisjoint(own := [folders.images[row] for row in rows]):
            tables[split] = _unlabelled(folders, split, request)
            claimed.update(own)
    dataset = Tables("a list", tables, request)
    if left := leftovers(listing, claimed):
        dataset.check_columns()
        error = refusal(listing, left, claimed, f"the list {', '.join(lists)}")
        unlisted = f"\nTo read only what a list names: ip.load({listing.path(next(iter(lists)))!r})"
        raise AmbiguityError(error.cause + unlisted, *error.fixes)
    return dataset


def _unlabelled(folders: Match, split: str, request: Request) -> PathTable:
    table = folders.table(split)
    if table.label and request.label is None:
        raise DataError(
            f"The {split} split of {folders.listing.root} has class folders but no list, while the others "
            "have their labels in lists. Give it a list too, or pass ignore=."
        )
    return table


def _only_annotate(
    tables: Mapping[str, PathTable],
    folders: Match,
    classes: Mapping[str, str | None],
    lists: Collection[str],
    request: Request,
) -> bool:
    """Whether the class folders give the labels, and the lists only say more about the images.

    A column that is named as a label goes before the folders, unless it agrees with them.

    Raises:
        AmbiguityError: If the lists have another column that may be the label.
    """
    if request.label == "":
        return False
    pairs = dict[str, set[tuple[object, str | None]]]()
    for table in tables.values():
        for name in (
            x for x in table.values.column_names if not arrow().types.is_nested(table.values[x].type)
        ):
            both = zip(table.values[name].to_pylist(), table.images, strict=True)
            pairs.setdefault(name, set()).update(
                (x, classes[y]) for x, y in both if classes.get(y) and not is_missing(x)
            )  # type: ignore[index, arg-type]
    numbered = dict(enumerate(folders.classes or ()))
    agreeing = [
        name
        for name, own in pairs.items()
        if all(label in (str(value), numbered.get(number_in(value))) for value, label in own)  # type: ignore[arg-type]
    ]
    if labels := list(filter(columns.is_named_label, pairs)):
        return any(name in agreeing for name in labels)
    if any(pairs[name] for name in agreeing) or all(stem_of(file).lower() == "metadata" for file in lists):
        return True
    if others := Tables("a list", tables, request).label_candidates():
        raise AmbiguityError(
            f"The labels in {folders.listing.root} could be its folders, or a column of {', '.join(lists)}.",
            *((f"If they are {name!r}", {"label": name}) for name in others[:_MOST_LISTS_NAMED]),
            ("If they are the folders", {"ignore": list(map(escaped, lists))}),
        )
    return True


def _have_splits_of(folders: Match, tables: Mapping[str, PathTable]) -> bool:
    """Whether the lists put no image in another split than its folder does."""
    if len(tables) == 1 and "train" in tables and not split_in(name_of(str(tables["train"].sources[0]))):
        return True
    own = {
        split: {folders.listing.path(folders.images[row]) for row in rows}
        for split, rows in folders.rows.items()
    }
    return all(
        split in own and {x for x in table.images if isinstance(x, str)} == own[split]
        for split, table in tables.items()
    )


def _annotated(folders: Match, tables: Mapping[str, PathTable]) -> dict[str, PathTable] | None:
    """Returns the folders' tables with the lists' columns, or None if an image has several rows."""
    pa, lists = arrow(), list(tables.values())
    files = [file if row not in x.faults else None for x in lists for row, file in enumerate(x.images)]
    rows = {file: row for row, file in enumerate(files) if file}
    if len(rows) < len(files) - files.count(None):
        return None
    annotated = {split: folders.table(split) for split in folders.rows}
    if not all(table.values.num_columns for table in lists):
        return annotated
    values = pa.concat_tables([table.values for table in lists], promote_options="permissive")
    for table in annotated.values():
        own = values.take(pa.array([rows.get(file) for file in table.images], pa.int64()))
        taken = {*table.values.column_names}
        names = [
            x
            for x in own.column_names
            if not (columns.is_named_label(x) or x in taken or pa.types.is_nested(own[x].type))
        ]
        table.values = pa.table({**{x: table.values[x] for x in taken}, **{x: own[x] for x in names}})
        table.sources = [*table.sources, *(file for each in lists for file in each.sources)]
        table.is_text, table.undigested = lists[0].is_text, names
    return annotated


def _add_classes(table: PathTable, classes: Mapping[str, str | None], names: Sequence[str]) -> None:
    """Gives a list that has no labels those of its photos' folders."""
    if not any(map(columns.is_named_label, table.values.column_names)):
        numbers = {name: number for number, name in enumerate(names)}
        labels = array_of([numbers.get(classes.get(file) or "") for file in table.images])  # type: ignore[arg-type]
        table.values = arrow().table(
            {**{x: table.values[x] for x in table.values.column_names}, "label": labels}
        )
        table.class_names, table.label, table.version = {"label": names}, ["label"], names
