"""CSV, JSON Lines, Parquet, WebDataset, NumPy and HDF5 files all have columns, and follow the same rules.

The examples keep the order of the rows. Files are often sorted by class, so use `ip.split` instead of a slice
such as `train[:10%]` to take a fair sample. Arguments that name a column ignore letter case and punctuation.

**The image column** is the only column that holds or names images, or else the only such column with a usual
name, such as `image` or `file_name`. Otherwise, name it with `image=`.

**The label column** is named with `label=`, which takes one column, several columns, or `""` for none.
Without that argument, a column is the label in two cases:

1. It is the only column that is a Hugging Face `ClassLabel` or is called `label`, `labels`, `class`, `cls` or
   `target`.
2. It is the only column apart from the image, the split and the group, and it does not hold captions.

Otherwise, `load` raises a `DataError` that lists the candidates. It also does so for a single column of lists
of numbers, or of short phrases that rarely repeat. Ids, folds, URLs, sizes and captions are never candidates,
so a table with only those has no label. A column counts as captions here if `caption=` names it, if it has a
name such as `caption` or `text`, or if its strings average more than four words. A held-out split uses the
same label column as the train split.

**The split column** is named with `splits="COLUMN"`, and `splits=""` says that there is none. Without that
argument, these columns give the splits:

- A column that holds several split names and nothing else.
- A column called `split`, `partition`, `set`, `subset`, `dataset`, `usage`, `phase`, `mode` or `stage` that
  holds at least one split name. Each of its values becomes a split, and empty cells become `unassigned`.
- A boolean column called `is_valid`, `is_test` or `is_train`. The other rows are in `train`, or in `test` for
  `is_train`.

Two kinds of column are ambiguous, and raise a `DataError` until you pass `splits`. One is called `split`,
`partition` or `set` and has a few values that are not split names. The other is called `train`, `valid`,
`test` or `for_training` and has two values.

**Other columns** become fields if they hold numbers, strings, lists of strings, or arrays of one shape.

- Numbers are included in batches. A missing number is NaN. In a text file, it can also be written as `n/a`,
  `NULL`, `None`, `?` or `-`.
- Strings are not included in batches, and neither are integers that a batch could not hold exactly. Look them
  up with `source.column("name", batch["id"])`.
- A column that `roles` declares as a label map or an image can take any form that the image column can.
- A column called `id` becomes the field `source_id`. The prefix `source_` is also added to a `mask` column
  that is not a label map, and to an `image` or `label` column that was not chosen.
"""

import collections
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from input_pipeline.formats.dataset import Request
from input_pipeline.formats.listing import has_image_suffix, in_number_order
from input_pipeline.formats.split_names import UNASSIGNED, is_split, named_splits, split_in, split_names_among
from input_pipeline.formats.tables.summary import ColumnSummary, distinct, is_missing, parse_number
from input_pipeline.formats.tables.table import Array, Batch, Table, arrow, plain
from input_pipeline.schema import AmbiguityError, DataError, unknown_name

_IMAGE_NAMES = (  # The likelier pattern comes first.
    re.compile(r"(images?|img|photo|picture|file|path|fname)(_?(file|name|path|id))*"),
    re.compile(r"id|id_code|name"),
)
_LABEL_NAMES = ("label", "labels", "class", "cls", "target")
_CAPTION_NAME = re.compile(r"(.*_)?(captions?|text|txt|prompt|description|transcript)(_.*)?")
# The names of the columns that become "caption", in order of preference. Only the last may be a label's too.
_CAPTION_CHOICES = (
    re.compile(r"caption"),
    re.compile(r"captions(_json)?"),
    re.compile(r"caption_(txt|json)|text|txt|prompt"),
    re.compile(r"texts|prompts|comments?|sentences?|json"),
)
_NUMBERED_CAPTION = re.compile(r"caption_?\d+")
_CAPTION_COUNTER = re.compile(
    r"(?P<counted>caption|comment|sent|sentence|text)_?(number|num|no|id|idx|index)"
)
_ROW_COUNTER = re.compile(r"unnamed_\d+|((row|ann|annotation)_?)?(id|idx|index)|key|uuid|index_level_0")
# These columns describe an image's file or its row, so they are not candidates for the label.
_BOOKKEEPING_NAME = re.compile(
    r"(unnamed_\d+|((image|img|photo|file|original)_?)?(id|idx|index|key|uuid|url|path|name|width|height)"
    r"|md5|sha\d+|split|k?fold)"
)
_SPLIT_NAME = re.compile(r"(.*_)?(split|partition)(_.*)?|set|subset")
_POSSIBLE_SPLIT_NAMES = ("data_set", "dataset", "usage", "phase", "mode", "stage")
# This matches a boolean column that marks one split, such as "is_train". Without its "is", such a column may
# mean something else: the result of a test, or whether a row is valid.
SPLIT_FLAG = re.compile(
    r"(?:(?P<is>(?:is|in)_?)|(?:used?_?)?(?:in|for)_?)?"
    r"(?P<split>train|val|valid|test|eval|dev|h[eo]ld_?out)(?:ing|ation)?(?:_im(?:g|age)|_set)?"
)
_YES_OR_NO = {"yes": 1, "y": 1, "t": 1, "no": 0, "n": 0, "f": 0}
_MAX_WORDS_PER_CLASS = 4
_MIN_ROWS_TO_SHOW_REPEATS = 20
_MAX_DISTINCT_FRACTION = 0.9
_MAX_SPLITS = 8
_MAX_FIXES = 6


def find(name: str, columns: Collection[str]) -> str | None:
    """Returns the column with this name, ignoring letter case and punctuation, or None."""
    if name in columns:
        return name
    return next((column for column in columns if _squeezed(column) == _squeezed(name)), None)


def find_or_raise(name: str, columns: Collection[str], purpose: str) -> str:
    """Returns the column that `find` gives, or raises a ValueError about the "`purpose` column"."""
    if (found := find(name, columns)) is None:
        raise unknown_name(f"{purpose} column", name, columns)
    return found


def _squeezed(name: str) -> str:
    return plain(name).replace("_", "")


def is_named_image(name: str) -> bool:
    """Returns whether a column has a name that is usual for images, such as "file_name" or "id"."""
    return any(pattern.fullmatch(plain(name)) for pattern in _IMAGE_NAMES)


def is_named_label(name: str) -> bool:
    """Returns whether a column has a name that is usual for labels, such as "class" or "target"."""
    return plain(name) in _LABEL_NAMES


def image_column(candidates: Sequence[str], given: str | None, file: object) -> str:
    """Returns the column that the user named, or the only candidate, or the only one with a usual name.

    Args:
        candidates: The columns that could hold the images.
        given: `load`'s `image` argument.
        file: The table's file, for messages.

    Raises:
        DataError: If there is no candidate, or several remain.
        ValueError: If `given` is not a candidate.
    """
    if not candidates:
        raise DataError(
            f"{file} has no column of images. An image is a file's bytes, or an array of shape (H, W, C) or "
            "(H, W)."
        )
    if given:
        return find_or_raise(given, candidates, "image")
    for pattern in _IMAGE_NAMES:
        candidates = [name for name in candidates if pattern.fullmatch(plain(name))] or candidates
    if len(candidates) > 1:
        fixes = ((f"If it is {name!r}", {"image": name}) for name in candidates[:_MAX_FIXES])
        raise AmbiguityError(f"In {file}, any of {_quoted(candidates)} could be the image.", *fixes)
    return candidates[0]


def given_labels(given: str | Sequence[str], columns: Collection[str]) -> list[str]:
    """Returns the names in `load`'s `label` argument. A string that names no column is split at commas."""
    if isinstance(given, str):
        given = [given] if given and find(given, columns) else given.split(",")
    return [name.strip() for name in map(str, given) if name.strip()]


def caption_columns(columns: Mapping[str, ColumnSummary]) -> list[str]:
    """Returns the columns whose names and values show that they hold the captions, if there are any.

    Those are one column, or a series such as "caption_0" and "caption_1". Between two that have equally good
    names, such as "text" and "prompt", it chooses neither.
    """
    texts = [
        name
        for name, column in columns.items()
        if (column.type == "text" or column.has_text_lists) and not _may_be_label(name, columns)
    ]
    if "caption" not in texts and (series := [x for x in texts if _NUMBERED_CAPTION.fullmatch(plain(x))]):
        return sorted(series, key=in_number_order)
    for pattern in _CAPTION_CHOICES:
        if names := [name for name in texts if pattern.fullmatch(plain(name))]:
            return names if len(names) == 1 else []
    return []


def is_counter(name: str) -> bool:
    """Returns whether a column is named as one that numbers the rows, or the captions of each image."""
    return bool(_CAPTION_COUNTER.fullmatch(plain(name)) or _ROW_COUNTER.fullmatch(plain(name)))


def label_candidates(
    columns: Mapping[str, ColumnSummary], declared: Collection[str]
) -> tuple[list[str], bool]:
    """Returns the columns that could be the label, and whether the only one of them is certainly the label.

    Args:
        columns: The table's columns, other than its images.
        declared: The columns whose class names the file declares.
    """
    by_name = [name for name in columns if is_named_label(name) or name in declared]
    if by_name:
        return by_name, len(by_name) == 1
    others = [name for name in columns if columns[name].type != "empty" and not name.startswith("unnamed")]
    candidates = [name for name in others if _may_be_label(name, columns)]
    is_only_column = len(candidates) == len(others) == 1
    return candidates, is_only_column and not _may_describe_each_image(columns[candidates[0]])


def label_column(columns: Mapping[str, ColumnSummary], declared: Collection[str], file: object) -> list[str]:
    """Returns a list of the label's column, which is empty if no column could be the label.

    Raises:
        AmbiguityError: If it is not certain which column is the label, or if that column holds images.
    """
    candidates, is_certain = label_candidates(columns, declared)
    if is_certain and holds_images(columns[candidates[0]]):
        raise AmbiguityError(
            f"In {file}, the column {candidates[0]!r} holds images.",
            ("If they are masks", {"roles": {candidates[0]: "label_map"}}),
            ("If they pair with the other images", {"roles": {candidates[0]: "image"}}),
            ("To leave them out", {"label": ""}),
        )
    if is_certain or not candidates:
        return candidates
    fixes: list[tuple[str, dict[str, object]]]
    fixes = [(f"If it is {name!r}", {"label": name}) for name in candidates[:_MAX_FIXES]]
    numeric = [name for name in candidates if columns[name].type in ("int", "float")]
    if len(numeric) > 1:
        fixes.append(("If it is a row of numbers", {"label": numeric}))
    if not caption_columns(columns):
        phrases = [name for name in candidates if _may_describe_each_image(columns[name])]
        texts = [name for name in phrases if columns[name].type == "text"]
        fixes += [(f"If {name!r} holds captions", {"caption": name}) for name in texts[:1]]
    subject = f"any of {_quoted(candidates)}" if len(candidates) > 1 else _quoted(candidates)
    raise AmbiguityError(f"In {file}, {subject} could be the label.", *fixes, ("For none", {"label": ""}))


def holds_images(column: ColumnSummary) -> bool:
    """Returns whether a column holds image files, or their names."""
    names = [value for value in column.counts if isinstance(value, str)]
    return column.type == "file" or (bool(names) and all(map(has_image_suffix, names)))


def _may_be_label(name: str, columns: Mapping[str, ColumnSummary]) -> bool:
    column = columns[name]
    if holds_images(column):
        return not is_named_image(name)
    names = (_BOOKKEEPING_NAME, _CAPTION_NAME, _NUMBERED_CAPTION)
    if column.type == "other" or any(pattern.fullmatch(plain(name)) for pattern in names):
        return False
    if _CAPTION_COUNTER.fullmatch(plain(name)) and any(x.type == "text" for x in columns.values()):
        return False  # It numbers the captions in another column.
    counters = filter(None, (_CAPTION_COUNTER.fullmatch(plain(other)) for other in columns))
    if any(counter["counted"] == plain(name) for counter in counters):
        return False  # It is "comment" beside "comment_number", for example.
    if column.type in ("array", "list") and not column.has_text_lists:
        return any(isinstance(value, str) for value in column.counts) or len(column.shape) == 1
    num_words = sum(len(str(value).split()) for value in column.counts)
    return num_words <= _MAX_WORDS_PER_CLASS * len(column.counts)


def _may_describe_each_image(column: ColumnSummary) -> bool:
    """Returns whether a column holds lists of numbers, or phrases that rarely repeat, as captions do."""
    if column.type == "array":
        return True
    total = column.counts.total()
    is_text = column.type == "text" and not holds_images(column)
    rarely_repeats = (
        total >= _MIN_ROWS_TO_SHOW_REPEATS and len(column.counts) > _MAX_DISTINCT_FRACTION * total
    )
    return is_text and rarely_repeats and any(len(str(value).split()) > 1 for value in column.counts)


def _quoted(values: Iterable[object]) -> str:
    return ", ".join(map(repr, values))


class SplitColumn:
    """A column that gives each row's split.

    Attributes:
        name: The column's name.
        splits: The splits that occur in it.
    """

    def __init__(self, name: str, split_by_value: Mapping[Any, str]) -> None:
        self.name, self._split_by_value = name, split_by_value
        self.splits = list(dict.fromkeys(split_by_value.values()))

    def row_splits(self, array: Array) -> np.ndarray:
        """Returns the split of each row in a batch of the column."""
        values, indices = distinct(array)
        return np.array([self._split_by_value[_none_if_missing(value)] for value in values], object)[indices]


def split_column(
    first: Mapping[str, Array], read: Callable[[str], Iterable[Array]], request: Request, file: object
) -> SplitColumn | None:
    """Returns the column that gives each row's split, or None if there is none.

    Args:
        first: The columns of the table's first rows, from which the candidates are chosen.
        read: Yields a whole column, in batches.
        request: `load`'s arguments. Its `splits` may name the column, or be "" to say that there is none.
        file: The table's file, for messages.

    Raises:
        AmbiguityError: If a column may give the splits, but its meaning is not certain.
    """
    if isinstance(request.splits, str):
        names = [find_or_raise(request.splits, first, "split")] if request.splits else []
    else:
        labels = given_labels(request.label or (), first)
        names = [name for name in first if _may_give_splits(name, first[name]) and not find(name, labels)]
    for name in names:
        cells = (value for array in read(name) for value in distinct(array)[0])
        values = list(dict.fromkeys(map(_none_if_missing, cells)))
        if split_by_value := _split_by_value(name, values, is_given=bool(request.splits)):
            return SplitColumn(name, split_by_value)
        if SPLIT_FLAG.fullmatch(plain(name)) and len(set(values) - {None}) == 2:
            raise AmbiguityError(
                f"In {file}, the column {name!r} may say which split each row is in.",
                ("If it does", {"splits": name}),
                ("If it does not", {"splits": ""}),
            )
        has_splits = len({split_in(text) for text in map(_split_text, values) if is_split(text)}) > 1
        if (_SPLIT_NAME.fullmatch(plain(name)) or has_splits) and 1 < len(values) <= _MAX_SPLITS:
            raise AmbiguityError(
                f"In {file}, the column {name!r} holds {_quoted(values)}, so it is not known which rows are "
                "for training. Write train, validation and test there.",
                ("Or for a split of each name", {"splits": name, "split": _split_text(values[0])}),
                ("If they are not splits", {"splits": ""}),
            )
    return None


def _may_give_splits(name: str, array: Array) -> bool:
    types = arrow().types
    if types.is_nested(array.type) or types.is_binary(array.type) or is_named_label(name):
        return False
    if _is_named_split(name) or SPLIT_FLAG.fullmatch(plain(name)):
        return True
    values = distinct(array[:1024])[0] if types.is_string(array.type) else []
    return len(values) <= _MAX_SPLITS and any(value and split_names_among([value]) for value in values)


def _is_named_split(name: str) -> bool:
    return plain(name) in _POSSIBLE_SPLIT_NAMES or bool(_SPLIT_NAME.fullmatch(plain(name)))


def _split_by_value(name: str, values: list[Any], *, is_given: bool) -> dict[Any, str]:
    """Returns the split that each of a column's values stands for, or {} if they are not clearly splits."""
    flag = SPLIT_FLAG.fullmatch(plain(name))
    booleans = {value: _YES_OR_NO.get(_split_text(value).lower(), parse_number(value)) for value in values}
    is_boolean = all(boolean in (0, 1) or value is None for value, boolean in booleans.items())
    if flag and (flag["is"] or is_given) and is_boolean:
        marked = str(split_in(flag["split"]))
        splits: dict[Any, str] = {1: marked, 0: "test" if marked == "train" else "train", None: UNASSIGNED}
        return {value: splits[boolean] for value, boolean in booleans.items()}
    texts = set(map(_split_text, values)) - {UNASSIGNED}
    has_only_splits = bool(texts) and len(split_names_among(texts)) == len(texts)
    if _is_named_split(name):
        are_splits = has_only_splits or any(map(is_split, texts))
    else:  # A column with any other name must hold several splits, and nothing else.
        are_splits = has_only_splits and len(set(map(split_in, texts))) > 1
    if not (are_splits or is_given):
        return {}
    spellings = {text.lower(): text for text in map(_split_text, values)}
    by_spelling = {text.lower(): split.lower() for split, text in named_splits(spellings.values()).items()}
    return {value: by_spelling[_split_text(value).lower()] for value in values}


def _none_if_missing(value: Any) -> Any:
    return None if is_missing(value) else value


def _split_text(value: Any) -> str:
    if value is None:
        return UNASSIGNED
    return unicodedata.normalize("NFKC", str(value)).strip().removesuffix(".")


def with_split_columns(tables: Mapping[str, Table], request: Request) -> dict[str, Table]:
    """Regroups tables by their split columns, which take precedence over the names of their files.

    Args:
        tables: The tables, by the split that their files' names give.
        request: `load`'s arguments.

    Returns:
        A table for each split.
    """
    parts = collections.defaultdict(list)
    for split, table in tables.items():
        for name, part in _divide_by_split_column(split, table, request).items():
            parts[name].append(part)
    return {split: group[0] if len(group) == 1 else _ChainedTable(group) for split, group in parts.items()}


def _divide_by_split_column(split: str, table: Table, request: Request) -> dict[str, Table]:
    """Returns a table's rows by their split, or the whole table as `split` if no column divides it."""

    def read(name: str) -> Iterator[Array]:
        batches = table.batches(table.image_columns(), with_files=False)
        return (batch.column(name) for batch in batches if batch.values)

    column = split_column(table.first_values(), read, request, table.sources[0])
    if column is None or (len(column.splits) == 1 and not request.splits):
        return {split: table}
    return {name: _FilteredTable(table, column, name) for name in column.splits}


class _FilteredTable(Table):
    """The rows of a table that are in one split. A file that cannot be read is reported in every split."""

    def __init__(self, table: Table, column: SplitColumn, split: str) -> None:
        self._table, self._column, self._split = table, column, split
        self.sources, self.class_names = table.sources, table.class_names
        self.label, self.keeps_types = table.label, table.keeps_types
        self.may_have_row_per_caption = table.may_have_row_per_caption

    def image_columns(self) -> list[str]:
        return self._table.image_columns()

    def batches(self, images: Collection[str], *, with_files: bool) -> Iterator[Batch]:
        for batch in self._table.batches(images, with_files=with_files):
            if batch.values:
                splits = self._column.row_splits(batch.column(self._column.name))
                values = {name: array for name, array in batch.values.items() if name != self._column.name}
                batch = batch._replace(values=values).take(np.flatnonzero(splits == self._split))
            yield batch


class _ChainedTable(Table):
    """Several tables of one format, end to end."""

    def __init__(self, tables: list[Table]) -> None:
        self._tables = tables
        self.sources = [file for table in tables for file in table.sources]
        first = tables[0]
        self.class_names, self.label, self.keeps_types = first.class_names, first.label, first.keeps_types
        self.may_have_row_per_caption = first.may_have_row_per_caption

    def image_columns(self) -> list[str]:
        return self._tables[0].image_columns()

    def batches(self, images: Collection[str], *, with_files: bool) -> Iterator[Batch]:
        for table in self._tables:
            yield from table.batches(images, with_files=with_files)
