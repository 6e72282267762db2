"""Divides a source at random: into parts, into folds for cross-validation, or into a few-shot subset."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from input_pipeline import hashing
from input_pipeline.io.resources import ranges
from input_pipeline.schema import PerBoxField, one_value_each, whole_number
from input_pipeline.sources.classes import check_named, class_numbers, has_classes
from input_pipeline.sources.source import Source

_IDS_PER_CHUNK = 1 << 22


def split(
    source: Source, shares: Sequence[float], *, stratify: str | None = None, group: Any = None, seed: int = 0
) -> tuple[Source, ...]:
    """Divides a source into parts at random.

    Args:
        source: The source to divide.
        shares: Each part's fraction of the examples, such as `[0.8, 0.2]`. They must add up to 1.
        stratify: The name of a field, such as `"label"`. The examples with each of its values are then
            divided in the same shares, to within one example.
        group: The name of a field, such as `"patient"`, or an array with a value for each example. Examples
            with the same value go to the same part. The shares and the stratification are then kept as
            closely as whole groups allow.
        seed: The random seed. A seed gives the same parts in every release.

    Returns:
        A source for each share. Its examples are in a random order, so any slice of it is a fair sample.

    Raises:
        ValueError: If the shares are not valid, or if a part would be empty.

    Example:
        train, test = ip.split(scans, [0.8, 0.2], stratify="label", group="patient")
    """
    given = list(shares) if isinstance(shares, Sequence | np.ndarray) else []
    if not (all(isinstance(each, numbers.Real) and each > 0 for each in given) and np.isclose(sum(given), 1)):
        raise ValueError(f"shares must be above 0 and add up to 1, such as [0.8, 0.2], not {shares!r}.")
    _check_arguments(source, stratify)
    shuffled, parts = _assign_parts(source, given, stratify, group, seed)
    return tuple(source.select(shuffled[parts == part]) for part in range(len(given)))


def folds(
    source: Source, count: int, *, stratify: str | None = None, group: Any = None, seed: int = 0
) -> list[tuple[Source, Source]]:
    """Divides a source into folds at random, for cross-validation.

    Args:
        source: The source to divide.
        count: The number of folds, which must be at least 2.
        stratify: The name of a field whose values are spread evenly over the folds, as for `split`.
        group: The examples to keep together, as for `split`.
        seed: The random seed.

    Returns:
        A `(train, held_out)` pair of sources for each fold, with their examples in a random order. Each
        example is held out exactly once.

    Raises:
        ValueError: If a fold would be empty.

    Example:
        for train, held_out in ip.folds(scans, 5, stratify="label", group="patient"):
            print(len(train), len(held_out))
    """
    _check_arguments(source, stratify)
    count = whole_number("count", count, least=2, below=len(source) + 1)
    shuffled, parts = _assign_parts(source, [1 / count] * count, stratify, group, seed)
    return [(source.select(shuffled[parts != n]), source.select(shuffled[parts == n])) for n in range(count)]


def _check_arguments(source: Source, stratify: str | None) -> None:
    if not (isinstance(source, Source) and isinstance(stratify, str | None)):
        raise ValueError('Give a source, and for stratify the name of one of its fields, such as "label".')


def _assign_parts(
    source: Source, given: list[float], stratify: str | None, group: Any, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids in a random order, and the part that each of them goes to."""
    size = len(source)
    key = hashing.named_key(f"split/{whole_number('seed', seed)}")
    shuffled = np.argsort(hashing.bits(key, np.arange(size, dtype=np.uint32)))  # No two hashes are equal.
    classes = np.zeros(size) if stratify is None else _example_values("stratify", stratify, source)[shuffled]
    shares = np.array(given) / sum(given)
    if group is None:
        parts = _assign_examples(classes, shares)
    else:
        parts = _assign_groups(_example_values("group", group, source)[shuffled], classes, shares)
    sizes = np.bincount(parts, minlength=len(shares))
    if not sizes.all():
        raise ValueError(f"A share of {given[sizes.argmin()]} of {size:,} examples is empty. Raise it.")
    return shuffled, parts


def _example_values(argument: str, given: Any, source: Source) -> np.ndarray:
    """Returns one value for each example, from a field's name or from the values themselves."""
    if isinstance(given, str) and isinstance(source.info.fields.get(given), PerBoxField):
        raise ValueError(f"{argument} needs one value per example, but {given!r} has one for each box.")
    values = np.asarray(source.column(given) if isinstance(given, str) else given)
    single = one_value_each(values) if values.shape[:1] == (len(source),) else None
    if single is None:
        found = f"{given!r} has {values.shape[1:]}" if isinstance(given, str) else f"has {values.size:,}"
        raise ValueError(f"{argument} needs one value per example, but {found}. One-hot rows also work.")
    return single.astype(str) if single.dtype.hasobject else single


def _assign_examples(classes: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Gives each part its share of a class, rounded down. The rest go to the parts furthest behind."""
    parts = np.empty(len(classes), int)
    assigned = np.zeros(len(shares), int)
    for members in rows_by_value(classes):
        counts = (shares * len(members) + 1e-6).astype(int)
        deficits = (shares * (assigned.sum() + len(members)) - assigned - counts).round(6)
        counts[np.argsort(-deficits, kind="stable")[: len(members) - counts.sum()]] += 1
        parts[members] = np.arange(len(shares)).repeat(counts)
        assigned += counts
    return parts


def _assign_groups(values: np.ndarray, classes: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Gives each group, largest first, to the part that is furthest behind in its classes and overall."""
    _, values = np.unique(values, return_inverse=True)  # This makes all NaNs one group.
    _, classes = np.unique(classes, return_inverse=True)
    groups = rows_by_value(values)
    if len(groups) < len(shares):
        raise ValueError(f"{len(groups)} group(s) cannot fill {len(shares)} parts. Ask for fewer parts.")
    # Sizes count only to within a factor of two. Otherwise the seed would hardly matter.
    groups.sort(key=lambda members: (-len(members).bit_length(), members[len(members) // 2]))
    parts = np.empty(len(values), int)
    class_deficits = np.zeros((len(shares), classes.max() + 1))
    deficits = np.zeros(len(shares))
    is_empty = np.ones(len(shares), bool)
    for number, members in enumerate(groups):
        present, counts = np.unique(classes[members], return_counts=True)
        class_deficits[:, present] += shares[:, None] * counts
        deficits += shares * len(members)
        need = ((class_deficits[:, present] * counts).sum(axis=1) / len(members) + deficits).round(6)
        if len(groups) - number == is_empty.sum():  # Every remaining group must go to an empty part.
            need[~is_empty] = -np.inf
        parts[members] = part = need.argmax()
        class_deficits[part, present] -= counts
        deficits[part] -= len(members)
        is_empty[part] = False
    return parts


def few_shot(source: Source, per_class: int, *, seed: int = 0) -> Source:
    """Returns a few examples of each class, chosen at random in the same way as Big Transfer (BiT) does.

    Args:
        source: A source with one class label for each example.
        per_class: The number of examples to pick from each class.
        seed: The random seed.

    Returns:
        A source with the chosen examples, ordered by class.

    Raises:
        ValueError: If the labels are not classes, or if a class has too few examples.
        DataError: If a label has no name among the source's classes.
    """
    per_class = whole_number("per_class", per_class, least=1)
    # NumPy has frozen RandomState's stream for good, so a seed keeps its subset.
    generator = np.random.RandomState(whole_number("seed", seed, below=2**32))
    if not has_classes(source.info):
        labels = source.column("label")
        raise ValueError(f"few_shot needs one class per example, not {labels.dtype} {labels.shape}.")
    labels = class_numbers(source)
    classes = {int(labels[members[0]]): members for members in rows_by_value(labels)}
    names = source.info.class_names
    if names:
        check_named(labels, len(names))  # An object's labels have not been checked yet.
    chosen = []
    for label, name in enumerate(names or range(max(classes) + 1)):
        members = classes.get(label, labels[:0])
        if len(members) < per_class:
            raise ValueError(
                f"Class {name!r} has {len(members)} examples, fewer than per_class={per_class}. "
                "Ask for fewer, or use a larger split."
            )
        chosen.append(generator.choice(members, per_class, replace=False))
    return source.select(np.concatenate(chosen))


def rows_by_value(values: np.ndarray) -> list[np.ndarray]:
    """Returns the rows at which each distinct value occurs. The values and their rows are both ascending."""
    rows = np.argsort(values, kind="stable")
    return np.split(rows, np.flatnonzero(values[rows[1:]] != values[rows[:-1]]) + 1)


def count_shared(large: Source, small: Source) -> int:
    """Returns how many examples of one source are also in another.

    Examples count as shared only if they are the same rows of the same store or object. Their contents are
    not compared.

    Args:
        large: The source whose examples are counted. It is processed in chunks.
        small: The source to look for them in. All of its indices are held in memory.
    """
    small_origins = small.origins(np.arange(len(small)))
    count = 0
    for rows in ranges(len(large), _IDS_PER_CHUNK):
        for origin, ids in large.origins(np.arange(rows.start, rows.stop)):
            count += sum(int(np.isin(ids, others).sum()) for key, others in small_origins if key == origin)
    return count
