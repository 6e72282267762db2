"""Finds the column that gives each row's split, and divides a table by it."""

import collections
import itertools
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from input_pipeline.formats.dataset import Request
from input_pipeline.formats.listing import has_image_suffix
from input_pipeline.formats.split_names import UNASSIGNED, among_siblings, is_split, named_splits, split_in
from input_pipeline.formats.tables.survey import Column, distinct, is_missing, number_in
from input_pipeline.formats.tables.table import Array, Batch, Table, arrow, plain
from input_pipeline.schema import AmbiguityError, DataError, unknown_name

# Decides which of a table's columns hold its images and its labels. It refuses to guess.


_IMAGE_NAMES = (  # the likeliest first
    re.compile(r"(images?|img|photo|picture|file|path|fname)(_?(file|name|path|id))*"),
    re.compile(r"id|id_code|name"),
)
_LABEL_NAMES = ("label", "labels", "class", "cls", "target")
_CAPTION = re.compile(r"(.*_)?(captions?|text|txt|prompt|description|transcript)(_.*)?")
# These describe an image's file or its row, so they are no candidates for the label.
_BOOKKEEPING = re.compile(
    r"(unnamed_\d+|((image|img|photo|file|original)_?)?(id|idx|index|key|uuid|url|path|name|width|height)"
    r"|md5|sha\d+|split|k?fold)"
)
_MOST_WORDS_IN_A_CLASS, _ENOUGH_TO_REPEAT, _MOST_DISTINCT_SHARE = 4, 20, 0.9
_MOST_CALLS = 6


def is_same_name(one: str, other: str) -> bool:
    return plain(one).replace("_", "") == plain(other).replace("_", "")


def find(given: str, columns: Collection[str]) -> str | None:
    """Returns the column that a name means, in any letter case."""
    return given if given in columns else next((x for x in columns if is_same_name(x, given)), None)


def named(given: str, columns: Collection[str], role: str) -> str:
    if (found := find(given, columns)) is None:
        raise unknown_name(f"{role} column", given, columns)
    return found


def is_named_image(name: str) -> bool:
    return any(names.fullmatch(plain(name)) for names in _IMAGE_NAMES)


def is_named_label(name: str) -> bool:
    return plain(name) in _LABEL_NAMES


def image_column(fitting: Sequence[str], given: str | None, file: object) -> str:
    """Returns the one that the user named, or the only one, or the only one that is named as an image is."""
    if not fitting:
        raise DataError(
            f"{file} has no column of images. An image is a file's bytes, or an array of shape (H, W, C) or "
            "(H, W)."
        )
    if given:
        return named(given, fitting, "image")
    for names in _IMAGE_NAMES:
        fitting = [name for name in fitting if names.fullmatch(plain(name))] or fitting
    if len(fitting) > 1:
        fixes = ((f"If it is {name!r}", {"image": name}) for name in fitting[:_MOST_CALLS])
        raise AmbiguityError(f"In {file}, any of {_listed(fitting)} could be the image.", *fixes)
    return fitting[0]


def given_labels(given: str | Sequence[str], columns: Collection[str]) -> list[str]:
    """Returns the names in `load`'s `label`."""
    if isinstance(given, str):
        given = [given] if given and find(given, columns) else given.split(",")
    return [name.strip() for name in map(str, given) if name.strip()]


def label_candidates(columns: Mapping[str, Column], declared: Collection[str]) -> tuple[list[str], bool]:
    """Returns the columns that could be the label, and whether the table proves that it is the only one."""
    by_name = [name for name in columns if is_named_label(name) or name in declared]
    if by_name:
        return by_name, len(by_name) == 1
    others = {k: v for k, v in columns.items() if v.kind != "empty" and not k.startswith("unnamed")}
    fitting = [name for name, column in others.items() if _may_be_label(name, column)]
    is_the_only_other = len(fitting) == len(others) == 1
    return fitting, is_the_only_other and not _may_describe_each_image(others[fitting[0]])


def label_column(columns: Mapping[str, Column], declared: Collection[str], file: object) -> list[str]:
    """Returns the label's column, or none if no column could be it.

    Raises:
        AmbiguityError: If nothing proves which it is.
    """
    fitting, is_proven = label_candidates(columns, declared)
    if is_proven and holds_images(columns[fitting[0]]):
        raise AmbiguityError(
            f"In {file}, the column {fitting[0]!r} holds images.",
            ("If they are masks", {"roles": {fitting[0]: "label_map"}}),
            ("If they pair with the other images", {"roles": {fitting[0]: "image"}}),
            ("To leave them out", {"label": ""}),
        )
    if is_proven or not fitting:
        return fitting
    fixes: list[tuple[str, dict[str, object]]] = [
        (f"If it is {name!r}", {"label": name}) for name in fitting[:_MOST_CALLS]
    ]
    numeric = [name for name in fitting if columns[name].kind in ("int", "float")]
    if len(numeric) > 1:
        fixes.append(("If it is a row of numbers", {"label": numeric}))
    subject = f"any of {_listed(fitting)}" if len(fitting) > 1 else _listed(fitting)
    raise AmbiguityError(f"In {file}, {subject} could be the label.", *fixes, ("For none", {"label": ""}))


def holds_images(column: Column) -> bool:
    names = [value for value in column.counts if isinstance(value, str)]
    return column.kind == "file" or (bool(names) and all(map(has_image_suffix, names)))


def _may_be_label(name: str, column: Column) -> bool:
    if holds_images(column):
        return not is_named_image(name)
    if column.kind == "other" or _BOOKKEEPING.fullmatch(plain(name)) or _CAPTION.fullmatch(plain(name)):
        return False
    if column.kind in ("array", "list"):
        return any(isinstance(value, str) for value in column.counts) or len(column.shape) == 1
    words = sum(len(str(value).split()) for value in column.counts)
    return words <= _MOST_WORDS_IN_A_CLASS * len(column.counts)


def _may_describe_each_image(column: Column) -> bool:
    """Whether it holds phrases that hardly repeat, as short captions do, or lists of numbers."""
    if column.kind == "array":
        return True
    total = column.counts.total()
    is_text = column.kind == "text" and not holds_images(column)
    hardly_repeats = total >= _ENOUGH_TO_REPEAT and len(column.counts) > _MOST_DISTINCT_SHARE * total
    return is_text and hardly_repeats and any(len(str(value).split()) > 1 for value in column.counts)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


# Finds the column that gives each row's split, and divides a table by it.


_NAMES = ("split", "partition", "set", "subset", "data_set", "dataset", "usage", "phase", "mode", "stage")
_ONLY_FOR_SPLITS = re.compile(r"(.*_)?(split|partition)(_.*)?|set|subset")
# Without its "is", a flag may mean something else: the result of a test, or whether a row is valid.
FLAG = re.compile(
    r"(?:(?P<is>(?:is|in)_?)|(?:used?_?)?(?:in|for)_?)?"
    r"(?P<split>train|val|valid|test|eval|dev|h[eo]ld_?out)(?:ing|ation)?(?:_im(?:g|age)|_set)?"
)
_TRUTHS = {"yes": 1, "y": 1, "t": 1, "no": 0, "n": 0, "f": 0}
_MOST_SPLITS = 8


class SplitColumn:
    """A column's name, and the split that each of its values stands for."""

    def __init__(self, name: str, splits: Mapping[Any, str]) -> None:
        self.name, self._splits = name, splits
        self.splits = list(dict.fromkeys(splits.values()))

    def of_rows(self, array: Array) -> np.ndarray:
        values, rows = distinct(array)
        return np.array([self._splits[_key(value)] for value in values], object)[rows]


def _key(value: Any) -> Any:
    return None if is_missing(value) else value


def split_column(
    first: Mapping[str, Array], read: Callable[[str], Iterable[Array]], request: Request, file: object
) -> SplitColumn | None:
    """Returns the column that gives the splits, if there is one.

    Args:
        first: The columns of the table's first rows, which show the candidates.
        read: Yields all of a column.
        request: Its `splits` may name the column, or be "" for none.
        file: For messages.
    """
    if isinstance(request.splits, str):
        names = [named(request.splits, first, "split")] if request.splits else []
    else:
        labels = given_labels(request.label or (), first)
        names = [name for name in first if _is_candidate(name, first[name]) and not find(name, labels)]
    for name in names:
        values = list(dict.fromkeys(_key(value) for array in read(name) for value in distinct(array)[0]))
        if splits := _splits_of(name, values, is_given=bool(request.splits)):
            return SplitColumn(name, splits)
        if FLAG.fullmatch(plain(name)) and len({*values} - {None}) == 2:
            raise AmbiguityError(
                f"In {file}, the column {name!r} may say which split each row is in.",
                ("If it does", {"splits": name}),
                ("If it does not", {"splits": ""}),
            )
        has_splits = len({split_in(_text(value)) for value in values if is_split(_text(value))}) > 1
        if (_ONLY_FOR_SPLITS.fullmatch(plain(name)) or has_splits) and 1 < len(values) <= _MOST_SPLITS:
            raise AmbiguityError(
                f"In {file}, the column {name!r} holds {', '.join(map(repr, values))}, so it is not known "
                "which rows are for training. Write train, validation and test there.",
                ("Or for a split of each name", {"splits": name, "split": _text(values[0])}),
                ("If they are not splits", {"splits": ""}),
            )
    return None


def _is_candidate(name: str, array: Array) -> bool:
    types = arrow().types
    if types.is_nested(array.type) or types.is_binary(array.type) or is_named_label(name):
        return False
    if plain(name) in _NAMES or _ONLY_FOR_SPLITS.fullmatch(plain(name)) or FLAG.fullmatch(plain(name)):
        return True
    values = distinct(array[:1024])[0] if types.is_string(array.type) else []
    return len(values) <= _MOST_SPLITS and any(value and among_siblings([value]) for value in values)


def _text(value: Any) -> str:
    return (
        UNASSIGNED if value is None else unicodedata.normalize("NFKC", str(value)).strip().removesuffix(".")
    )


def _splits_of(name: str, values: list[Any], *, is_given: bool) -> dict[Any, str]:
    flag = FLAG.fullmatch(plain(name))
    truths = {value: _TRUTHS.get(_text(value).lower(), number_in(value)) for value in values}
    is_true_or_false = all(truth in (0, 1) or value is None for value, truth in truths.items())
    if flag and (flag["is"] or is_given) and is_true_or_false:
        marked = str(split_in(flag["split"]))
        other = "test" if marked == "train" else "train"
        splits = {1: marked, 0: other, None: UNASSIGNED}
        return {value: splits[truth] for value, truth in truths.items()}  # type: ignore[index]
    texts = {_text(value) for value in values} - {UNASSIGNED}
    # Under any other name, a column is taken for the splits only if it holds nothing else, and several.
    has_only_splits = bool(texts) and len(among_siblings(texts)) == len(texts)
    if plain(name) in _NAMES or _ONLY_FOR_SPLITS.fullmatch(plain(name)):
        are_splits = has_only_splits or any(map(is_split, texts))
    else:
        are_splits = has_only_splits and len(set(map(split_in, texts))) > 1
    if not (are_splits or is_given):
        return {}
    spellings = {_text(value).lower(): _text(value) for value in values}
    by_spelling = {own.lower(): split.lower() for split, own in named_splits(spellings.values()).items()}
    return {value: by_spelling[_text(value).lower()] for value in values}


def with_split_columns(tables: Mapping[str, Table], request: Request) -> dict[str, Table]:
    """Returns the tables by split, where a column of theirs goes before the names of their files."""
    parts = collections.defaultdict(list)
    for split, table in tables.items():
        for name, part in _by_split_column(split, table, request).items():
            parts[name].append(part)
    return {split: own[0] if len(own) == 1 else _Joined(own) for split, own in parts.items()}


def _by_split_column(split: str, table: Table, request: Request) -> dict[str, Table]:
    """Returns a table's rows by their split, or the table as `split` if no column gives one."""
    images = table.image_columns()
    first = next((x.values for x in table.batches(images, with_files=False) if x.values), {})

    def read(name: str) -> Iterator[Array]:
        good = (batch for batch in table.batches(images, with_files=False) if batch.values)
        return (_column_of(batch, name) for batch in good)

    column = split_column(first, read, request, table.sources[0])
    if column is None or (len(column.splits) == 1 and not request.splits):
        return {split: table}
    return {name: _Rows(table, column, name) for name in column.splits}


def _column_of(batch: Batch, name: str) -> Array:
    return batch.values[name] if name in batch.values else arrow().nulls(batch.size, arrow().string())


class _Rows(Table):
    """The rows of a table that are in one split. A file that cannot be read is reported in each."""

    def __init__(self, table: Table, column: SplitColumn, split: str) -> None:
        self._table, self._column, self._split = table, column, split
        self.sources, self.class_names = table.sources, table.class_names
        self.label, self.keeps_types = table.label, table.keeps_types

    def image_columns(self) -> list[str]:
        return self._table.image_columns()

    def batches(self, images: Collection[str], *, with_files: bool) -> Iterator[Batch]:
        for batch in self._table.batches(images, with_files=with_files):
            if batch.values:
                splits = self._column.of_rows(_column_of(batch, self._column.name))
                values = {name: array for name, array in batch.values.items() if name != self._column.name}
                batch = batch._replace(values=values).take(np.flatnonzero(splits == self._split))
            yield batch


class _Joined(Table):
    """Several tables of one format, end to end."""

    def __init__(self, tables: list[Table]) -> None:
        self._tables, first = tables, tables[0]
        self.sources = [file for table in tables for file in table.sources]
        self.class_names, self.label, self.keeps_types = first.class_names, first.label, first.keeps_types

    def image_columns(self) -> list[str]:
        return self._tables[0].image_columns()

    def batches(self, images: Collection[str], *, with_files: bool) -> Iterator[Batch]:
        return itertools.chain.from_iterable(x.batches(images, with_files=with_files) for x in self._tables)
