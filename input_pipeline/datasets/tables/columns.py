"""Decides which of a table's columns hold its images and its labels. It refuses to guess."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from input_pipeline.base.errors import AmbiguityError, DataError, unknown_name
from input_pipeline.datasets.listing import has_image_suffix
from input_pipeline.datasets.tables.survey import Column
from input_pipeline.datasets.tables.table import plain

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
