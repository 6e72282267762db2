"""A folder of image files. Its layout is the user's, a published one, a list's, or that of class folders."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

from input_pipeline.base.errors import AmbiguityError, DataError
from input_pipeline.datasets import hub
from input_pipeline.datasets.dataset import Dataset, Request
from input_pipeline.datasets.layouts import published, suggestions
from input_pipeline.datasets.layouts.inferred import BATCH, NotClassFoldersError, infer
from input_pipeline.datasets.layouts.layout import THE_REST, Layout, Match
from input_pipeline.datasets.layouts.pairs import find_pairs
from input_pipeline.datasets.leftovers import leftovers, refusal
from input_pipeline.datasets.listing import Listing
from input_pipeline.datasets.lists.in_folder import FolderLists
from input_pipeline.datasets.patterns import LISTS, PARQUET
from input_pipeline.datasets.split_words import among_siblings
from input_pipeline.datasets.tables.table import Table, plain
from input_pipeline.datasets.tables.tables import Tables
from input_pipeline.datasets.templates import FOLDERS
from input_pipeline.sources.holding_out import GROUP_FOLDER
from input_pipeline.sources.source import Source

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
