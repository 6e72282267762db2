"""Which of a table's columns hold its images and its labels."""

import itertools
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from input_pipeline.base.errors import DataError, unknown_name
from input_pipeline.datasets.photo_files import PhotoFile
from input_pipeline.datasets.tables.survey import Tally, number_in
from input_pipeline.datasets.tables.table import Table, plain

_ROWS_LOOKED_AT = 16
_IMAGE_NAMES = (  # the likeliest first
    re.compile(r"(images?|img|photo|picture|file|path|fname)(_?(file|name|path|id))*"),
    re.compile(r"id|id_code|name"),
)
_LABEL_NAMES = ("cls", "label", "labels")
_LIKELY = re.compile(r"(^|_)(labels?|class(es)?|targets?|category)(id|index|name)?(_|$)")
_ABOUT_A_LABEL = re.compile(r"(^|_)(weight|source|confidence|count)(_|$)")
_BOOKKEEPING = re.compile(
    r"(^|_)(image|img|photo|patient)?(id|index|idx|unnamed|key|uid|uuid|split|k?fold|is_?valid|weight)(_|$)"
)
_UNLIKELY = re.compile(
    r"(^|_)(image|img)?(url|path|file|filename|captions?|text|txt|prompt|title|description|notes?|comments?"
    r"|remarks?|width|height|size|source|license|author|date|time|timestamp|status|error|exif|hash|md5|sha\d*"
    r"|bbox|mask|similarity|nsfw|punsafe|pwatermark|aesthetic)(_|$)"
)
_ENOUGH_TO_REPEAT, _MOST_DISTINCT_SHARE, _MOST_WORDS_IN_A_CLASS = 20, 0.9, 4
_MOST_CLASSES_OF_ONE = 1000  # as in a sample of a data set


def named(given: str, columns: Collection[str], role: str) -> str:
    alike = [name for name in columns if name == given] or [x for x in columns if is_same_name(x, given)]
    if not alike:
        raise unknown_name(f"{role} column", given, columns)
    return alike[0]


def is_same_name(one: str, other: str) -> bool:
    return plain(one).replace("_", "") == plain(other).replace("_", "")


def image_column(table: Table, given: str | None, partners: Collection[str] = ()) -> str:
    if table.image:
        return table.image
    rows = list(itertools.islice((row for row in table.rows() if row.values), _ROWS_LOOKED_AT))
    if not rows:
        faults = "".join(f"\n  {row.place}: {row.fault}" for row in table.rows())
        raise DataError(f"{table.files[0]} holds no rows. Fetch or write it again.{faults}")
    values = [each for row in rows for each in row.values.items() if each[0] not in partners]
    columns = dict.fromkeys(name for name, _ in values)
    if given:
        return named(given, columns, "image")
    files = {name for name, value in values if isinstance(value, PhotoFile)}
    arrays = {name for name, value in values if isinstance(value, np.ndarray) and value.ndim in (2, 3)}
    if fitting := [name for name in columns if name in (files or arrays)]:
        return one_image_column(fitting, table.files[0])
    raise DataError(
        f"{table.files[0]} has no images among {_listed(columns)}. An image is a file's bytes, or an array "
        "of shape (H, W, C) or (H, W)."
    )


def one_image_column(fitting: Sequence[str], file: Path) -> str:
    for names in _IMAGE_NAMES:
        fitting = [name for name in fitting if names.fullmatch(plain(name))] or fitting
    if len(fitting) > 1:
        raise DataError(f"In {file}, any of {_listed(fitting)} could be the image. Choose with image=.")
    return fitting[0]


def is_named_image(name: str) -> bool:
    return any(names.fullmatch(plain(name)) for names in _IMAGE_NAMES)


def given_labels(given: str | Sequence[str], columns: Collection[str]) -> list[str]:
    if isinstance(given, str):
        given = [given] if any(is_same_name(given, name) for name in columns) else given.split(",")
    return [name.strip() for name in map(str, given) if name.strip()]


def is_named_label(name: str) -> bool:
    return (own := plain(name)) in _LABEL_NAMES or bool(
        _LIKELY.search(own) and not _ABOUT_A_LABEL.search(own)
    )


def evident_label(tallies: Mapping[str, Tally]) -> str | None:
    return next((name for own in _LABEL_NAMES for name in tallies if plain(name) == own), None)


def label_columns(table: Table, tallies: Mapping[str, Tally]) -> list[str]:
    """One; several of 0 and 1, or of floats; or none."""
    if evident := evident_label(tallies):
        return [evident]
    usable = {name: x for name, x in tallies.items() if x.forms and "other" not in x.forms}
    declared = [name for name in usable if name in table.class_names]
    likely = list(filter(is_named_label, usable))
    of_images = [name for name in usable if not _BOOKKEEPING.search(plain(name))]
    others = [
        name for name in of_images if not _UNLIKELY.search(plain(name)) and _may_be_labels(usable[name])
    ]
    repeating = [name for name in others if not _are_distinct(usable[name])]
    one_each = [name for name in others if len(usable[name].values) <= _MOST_CLASSES_OF_ONE]
    if len(fitting := declared or likely or repeating or one_each) < 2:
        return fitting
    if not declared and all(_is_0_or_1(usable[name]) for name in fitting):
        return likely or [name for name in of_images if _is_0_or_1(usable[name])]  # "mask" may be a class
    if not declared and all(_is_floats(usable[name]) for name in fitting):
        return fitting
    raise DataError(
        f"In {table.files[0]}, any of {_listed(fitting)} could be the label. Choose with "
        f'label={fitting[0]!r}, name several in a list, or pass label="" for none.'
    )


def _may_be_labels(tally: Tally) -> bool:
    """Not captions or arrays."""
    if tally.has_lists:
        return "words" in tally.forms
    words = sum(len(str(value).split()) for value in tally.values) / len(tally.values)
    return tally.has_fractions or (tally.has_every_value and words <= _MOST_WORDS_IN_A_CLASS)


def _are_distinct(tally: Tally) -> bool:
    """As ids and names are."""
    count = tally.values.total()
    return (
        not tally.has_fractions
        and count >= _ENOUGH_TO_REPEAT
        and len(tally.values) > count * _MOST_DISTINCT_SHARE
    )


def _is_0_or_1(tally: Tally) -> bool:
    return _mostly(tally, lambda number: number in (0, 1))


def _is_floats(tally: Tally) -> bool:
    return tally.has_fractions and _mostly(tally, lambda number: number is not None)


def _mostly(tally: Tally, holds: Callable[[float | None], bool]) -> bool:
    """A few words among the numbers are bad rows, and do not change what the column is."""
    numbers = [(number_in(value), count) for value, count in tally.values.items()]
    fit = all(holds(number) for number, _ in numbers if number is not None and math.isfinite(number))
    return fit and not tally.has_lists and 2 * sum(n for x, n in numbers if x is None) < tally.values.total()


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
