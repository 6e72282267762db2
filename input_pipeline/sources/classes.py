"""A source's classes as a whole: whether they fit a step, and whether two sources agree on them."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from input_pipeline.base.errors import DataError
from input_pipeline.base.parallel import ranges
from input_pipeline.base.schema import NO_LABEL, Info, is_plus_or_minus_one
from input_pipeline.sources.labels import as_numbers, has_classes, has_words, in_class_order
from input_pipeline.sources.source import Redescribed, Source

PLUS_OR_MINUS_ONE = (
    "The labels are -1 and 1, but -1 means no label. Make them 0 and 1, with (labels + 1) // 2."
)

_LABELS_PER_READ = 1 << 16


def class_numbers(source: Source) -> np.ndarray:
    """Every example's, from a source that `has_classes`."""
    return as_numbers(source.column("label"), source.info)


def in_parts(source: Source) -> Iterator[np.ndarray]:
    """The same, in bounded memory."""
    for rows in ranges(len(source), source.rows_at_once(_LABELS_PER_READ)):
        yield as_numbers(source.read(np.arange(rows.start, rows.stop), ["label"])["label"], source.info)


class LabelCheck:
    """Refuses class numbers of `source` that `step` has no place for."""

    def __init__(self, source: Source, step: str, num_classes: int) -> None:
        self._source, self._step, self._num_classes = source, step, num_classes
        self._knows_minus_one = False

    def __call__(self, numbers: np.ndarray) -> None:
        least, most = int(numbers.min(initial=0)), int(numbers.max(initial=0))
        if least < NO_LABEL:
            raise self._error(least, f"Only {NO_LABEL} means no label: renumber it.")
        if most >= self._num_classes:
            raise self._error(
                most, f"Subtract 1 if they count from 1; use {NO_LABEL} for no label; or add classes."
            )
        if least == NO_LABEL and not self._knows_minus_one:
            self._check_minus_one()
            self._knows_minus_one = True

    def _check_minus_one(self) -> None:
        """It means no label among named classes, beside a class 0, or where no example has a label."""
        found: set[int] = set()
        if "label" in self._source.info.label_names:
            return
        for numbers in in_parts(self._source.unselected):
            if 0 in (found := found.union(np.unique(numbers).tolist())):
                return
        if is_plus_or_minus_one(list(found)):
            raise self._error(-1, PLUS_OR_MINUS_ONE)
        if found != {NO_LABEL}:
            raise self._error(
                -1, "It has no class 0, so -1 may be a class. If it means no label, pass class_names."
            )

    def _error(self, label: int, mend: str) -> ValueError:
        return ValueError(
            f"{self._step} takes labels from 0 to {self._num_classes - 1}, but {self._source.info.name} has "
            f"the label {label}. {mend}"
        )


def with_shared_classes(sources: Mapping[str, Source]) -> dict[str, Source]:
    """The sources, such that a class has one number in all. Words are renumbered; numbers must agree."""
    given = [
        source.info.label_names["label"] for source in sources.values() if "label" in source.info.label_names
    ]
    in_words = {key: source for key, source in sources.items() if has_words(source.info)}
    if in_words:
        words = {name for source in in_words.values() for name in source.info.label_names["label"]}
        names = [*given[0], *in_class_order(words - set(given[0]))]
        others = {
            key: each for key, each in sources.items() if key not in in_words and has_classes(each.info)
        }
        numbered = [key for key, each in others.items() if (class_numbers(each) >= 0).any()]
        if numbered and not any("label" in each.info.label_names for each in others.values()):
            raise DataError(
                f"The labels of {next(iter(in_words))} are words, but those of {numbered[0]} are numbers "
                "with no names. Give that one class_names."
            )
        sources = {**sources, **{key: renamed(source, names) for key, source in in_words.items()}}
    infos = {key: source.info for key, source in sources.items()}
    for field in dict.fromkeys(field for info in infos.values() for field in info.label_names):
        named = {
            key: list(info.label_names[field]) for key, info in infos.items() if field in info.label_names
        }
        longest = max(named, key=lambda key: len(named[key]))
        for key, own in named.items():
            _compare(field, (longest, named[longest]), (key, own))
    return dict(sources)


def _compare(field: str, first: tuple[str, list[str]], second: tuple[str, list[str]]) -> None:
    for number, (ours, theirs) in enumerate(zip(first[1], second[1], strict=False)):
        if ours != theirs:
            raise DataError(
                f"The classes differ: {field} {number} is {ours!r} in {first[0]} and {theirs!r} in "
                f"{second[0]}. Make each split with the same class_names."
            )


def widest(infos: Sequence[Info]) -> Info:
    """The first, with the classes of all. Their names must agree."""
    by_length = sorted(
        (each for info in infos[::-1] for each in info.label_names.items()), key=lambda x: len(x[1])
    )
    names, count = dict(by_length), max(info.num_classes or 0 for info in infos)
    if "label" in names and count > len(names["label"]):
        names["label"] = [*names["label"], *map(str, range(len(names["label"]), count))]
    return dataclasses.replace(infos[0], label_names=names, num_classes=count or None)


def renamed(source: Source, first: Sequence[str]) -> Source:
    """A source whose labels are words, numbered by `first` and then by what other words it has."""
    names = [*first, *in_class_order(set(source.info.label_names["label"]) - set(first))]
    if list(source.info.label_names["label"]) == names:
        return source
    label_names = {**source.info.label_names, "label": names}
    return Redescribed(
        source, dataclasses.replace(source.info, num_classes=len(names), label_names=label_names)
    )
