"""Dealing a source's examples at random into parts: for one split, or for cross-validation."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from input_pipeline import hashing
from input_pipeline.io.resources import ranges
from input_pipeline.schema import one_value_each, whole_number
from input_pipeline.sources.classes import class_numbers, has_classes
from input_pipeline.sources.source import Source

# Subsets that take care of the classes.


_IDS_AT_ONCE = 1 << 22


def count_shared(large: Source, small: Source) -> int:
    """Counts the examples of `large` that `small` has too, as the same rows of the same store or object."""
    theirs, count = small.origins(np.arange(len(small))), 0
    for rows in ranges(len(large), _IDS_AT_ONCE):
        for origin, ids in large.origins(np.arange(rows.start, rows.stop)):
            count += sum(int(np.isin(ids, others).sum()) for key, others in theirs if key == origin)
    return count


def few_shot(source: Source, per_class: int, *, seed: int = 0) -> Source:
    """`per_class` examples of each class, class by class: the ones Big Transfer picks for `seed`."""
    per_class = whole_number("per_class", per_class, least=1)
    # NumPy has frozen RandomState's stream for good, so a seed keeps its subset.
    generator = np.random.RandomState(whole_number("seed", seed, below=2**32))
    if not has_classes(source.info):
        labels = source.column("label")
        raise ValueError(f"few_shot needs one class an example, not {labels.dtype} {labels.shape}.")
    labels = class_numbers(source)
    classes, chosen = {int(labels[members[0]]): members for members in groups_of(labels)}, []
    for label, name in enumerate(source.info.class_names or range(max(classes) + 1)):
        if len(members := classes.get(label, labels[:0])) < per_class:
            raise ValueError(
                f"Class {name!r} has {len(members)} examples, fewer than per_class={per_class}. "
                "Ask for fewer, or use a larger split."
            )
        chosen.append(generator.choice(members, per_class, replace=False))
    return source.select(np.concatenate(chosen))


def groups_of(values: np.ndarray) -> list[np.ndarray]:
    """The rows of each value, in order."""
    rows = np.argsort(values, kind="stable")
    return np.split(rows, np.flatnonzero(values[rows[1:]] != values[rows[:-1]]) + 1)


# Dealing a source's examples at random into parts: for one split, or for cross-validation.


def split(
    source: Source, shares: Sequence[float], *, stratify: str | None = None, group: Any = None, seed: int = 0
) -> tuple[Source, ...]:
    """Deals the examples at random into parts, each in a random order.

    Args:
        source: The examples.
        shares: Each part's, such as `[0.8, 0.2]`. They add up to 1.
        stratify: A field, such as "label". Each of its values is then shared out as the whole is.
        group: A field, such as "patient", or a value for each example. Examples that share a value go to
            one part, so the shares are kept only as nearly as whole groups allow.
        seed: Which examples go where. It means the same in every release.
    """
    given = list(shares) if isinstance(shares, Sequence | np.ndarray) else []
    if not (all(isinstance(each, numbers.Real) and each > 0 for each in given) and np.isclose(sum(given), 1)):
        raise ValueError(f"shares must be above 0 and add up to 1, such as [0.8, 0.2], not {shares!r}.")
    shuffled, parts = _dealt(source, given, stratify, group, seed)
    return tuple(source.select(shuffled[parts == part]) for part in range(len(given)))


def folds(
    source: Source, count: int, *, stratify: str | None = None, group: Any = None, seed: int = 0
) -> list[tuple[Source, Source]]:
    """`count` pairs of (train, held out), such that each example is held out once. See `split`."""
    count = whole_number("count", count, least=2, below=len(_checked(source, stratify)) + 1)
    shuffled, parts = _dealt(source, [1 / count] * count, stratify, group, seed)
    return [(source.select(shuffled[parts != n]), source.select(shuffled[parts == n])) for n in range(count)]


def _checked(source: Source, stratify: str | None) -> Source:
    if not (isinstance(source, Source) and isinstance(stratify, str | None)):
        raise ValueError('Give a source, and for stratify the name of one of its fields, such as "label".')
    return source


def _dealt(
    source: Source, given: list[float], stratify: str | None, group: Any, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """The ids in a random order, and the part of each."""
    key, size = hashing.named_key(f"split/{whole_number('seed', seed)}"), len(_checked(source, stratify))
    shuffled = np.argsort(hashing.bits(key, np.arange(size, dtype=np.uint32)))  # no two are equal
    classes = np.zeros(size) if stratify is None else _values("stratify", stratify, source)[shuffled]
    shares = np.array(given) / sum(given)
    if group is None:
        parts = _singly(classes, shares)
    else:
        parts = _by_group(_values("group", group, source)[shuffled], classes, shares)
    if not (dealt := np.bincount(parts, minlength=len(shares))).all():
        raise ValueError(f"A share of {given[dealt.argmin()]} of {size:,} examples is empty. Raise it.")
    return shuffled, parts


def _values(argument: str, given: Any, source: Source) -> np.ndarray:
    values = np.asarray(source.column(given) if isinstance(given, str) else given)
    single = one_value_each(values) if values.shape[:1] == (len(source),) else None
    if single is None:
        found = f"{given!r} has {values.shape[1:]}" if isinstance(given, str) else f"has {values.size:,}"
        raise ValueError(f"{argument} needs one value an example, but {found}. One-hot rows will do too.")
    return single.astype(str) if single.dtype.hasobject else single


def _singly(classes: np.ndarray, shares: np.ndarray) -> np.ndarray:
    parts, dealt = np.empty(len(classes), int), np.zeros(len(shares), int)
    for members in groups_of(classes):
        counts = _counts(shares, len(members), dealt)
        parts[members], dealt = np.arange(len(shares)).repeat(counts), dealt + counts
    return parts


def _counts(shares: np.ndarray, size: int, dealt: np.ndarray) -> np.ndarray:
    """Each part's share of a class, rounded down. What is left goes to those furthest behind in all."""
    counts = (shares * size + 1e-6).astype(int)
    behind = (shares * (dealt.sum() + size) - dealt - counts).round(6)
    counts[np.argsort(-behind, kind="stable")[: size - counts.sum()]] += 1
    return counts


def _by_group(values: np.ndarray, classes: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Each group goes to the part that is furthest behind, in its classes and in all. Large ones go first."""
    _, values = np.unique(values, return_inverse=True)  # NaNs are one group
    _, classes = np.unique(classes, return_inverse=True)
    if len(groups := groups_of(values)) < len(shares):
        raise ValueError(f"{len(groups)} group(s) cannot fill {len(shares)} parts. Ask for fewer parts.")
    # Sizes count only to within a factor of two, or the seed would hardly matter.
    groups.sort(key=lambda members: (-len(members).bit_length(), members[len(members) // 2]))
    parts, behind = np.empty(len(values), int), np.zeros((len(shares), classes.max() + 1))
    behind_in_all, is_empty = np.zeros(len(shares)), np.ones(len(shares), bool)
    for number, members in enumerate(groups):
        own, counts = np.unique(classes[members], return_counts=True)
        behind[:, own] += shares[:, None] * counts
        behind_in_all += shares * len(members)
        need = ((behind[:, own] * counts).sum(axis=1) / len(members) + behind_in_all).round(6)
        is_last_chance = len(groups) - number == is_empty.sum()
        parts[members] = part = np.where(is_empty | ~is_last_chance, need, -np.inf).argmax()
        behind[part, own] -= counts
        behind_in_all[part] -= len(members)
        is_empty[part] = False
    return parts
