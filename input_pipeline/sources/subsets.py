"""Subsets that take care of the classes."""

import numbers
from collections.abc import Sequence

import numpy as np

from input_pipeline.base import hashing
from input_pipeline.base.errors import whole_number
from input_pipeline.sources.classes import class_numbers
from input_pipeline.sources.labels import NO_LABEL, has_classes
from input_pipeline.sources.source import Source


def few_shot(source: Source, per_class: int, *, seed: int = 0) -> Source:
    """`per_class` examples of each class, class by class: the ones Big Transfer picks for `seed`."""
    per_class = whole_number("per_class", per_class, least=1)
    # NumPy has frozen RandomState's stream for good, so a seed keeps its subset.
    generator = np.random.RandomState(whole_number("seed", seed, below=2**32))
    if not has_classes(source.info):
        labels = source.column("label")
        raise ValueError(f"few_shot needs one class an example, not {labels.dtype} {labels.shape}.")
    labels = class_numbers(source)
    classes, chosen = {int(labels[members[0]]): members for members in _groups(labels)}, []
    for label, name in enumerate(source.info.class_names or range(max(classes) + 1)):
        if len(members := classes.get(label, labels[:0])) < per_class:
            raise ValueError(
                f"Class {name!r} has {len(members)} examples, fewer than per_class={per_class}. "
                "Ask for fewer, or use a larger split."
            )
        chosen.append(generator.choice(members, per_class, replace=False))
    return source.select(np.concatenate(chosen))


def hold_out(source: Source, share: float) -> tuple[Source, Source]:
    """Splits off the last `share` of each class: at least one example, unless it has only one."""
    one_class = np.zeros(len(source))
    labels = source.column("label") if "label" in source.info.fields else one_class
    if labels.size > len(labels):
        held = _last_of_each(one_class, share)
        if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and _is_lopsided(labels, held, share):
            held = _last_of_each(np.where(labels, labels.sum(axis=0), np.inf).argmin(axis=1), share)  # rarest
    elif labels.dtype.kind == "f" and (labels % 1).any():  # these are amounts, not classes
        held = _last_of_each(one_class, share)
    else:
        held = _last_of_each(labels := labels.ravel(), share)
        if labels.dtype.kind == "i" and (labels == 0).any():
            held &= labels != NO_LABEL  # they could not be scored
    if not held.any():
        raise ValueError("No class has two examples, so none can be held out. Add photos, or a test folder.")
    return source.select(~held), source.select(held)


def _last_of_each(classes: np.ndarray, share: float) -> np.ndarray:
    held = np.zeros(len(classes), bool)
    for members in _groups(classes):
        held[members[len(members) - max(round(share * len(members)), len(members) > 1) :]] = True
    return held


def _is_lopsided(multi_hot: np.ndarray, held: np.ndarray, share: float) -> bool:
    """Whether a class that is large enough for both sides lies all on one, as in a sorted list."""
    is_on_both = multi_hot[held].any(axis=0) & multi_hot[~held].any(axis=0)
    return bool((~is_on_both & (multi_hot.sum(axis=0) * share >= 0.5)).any())


def split(
    source: Source, shares: Sequence[float], *, stratify: str | None = None, seed: int = 0
) -> tuple[Source, ...]:
    """Deals the examples at random into parts, each in a random order.

    Args:
        source: The examples.
        shares: Each part's, such as `[0.8, 0.2]`. They add up to 1.
        stratify: A field, such as "label". Each of its values is then shared out as the whole is.
        seed: Which examples go where. It means the same in every release.
    """
    if not (isinstance(source, Source) and isinstance(stratify, str | None)):
        raise ValueError(
            'split takes a source, and for stratify the name of one of its fields, such as "label".'
        )
    given = list(shares) if isinstance(shares, Sequence | np.ndarray) else []
    if not (all(isinstance(each, numbers.Real) and each > 0 for each in given) and np.isclose(sum(given), 1)):
        raise ValueError(f"shares must be above 0 and add up to 1, such as [0.8, 0.2], not {shares!r}.")
    key = hashing.named_key(f"split/{whole_number('seed', seed)}")
    shuffled = np.argsort(hashing.bits(key, np.arange(len(source), dtype=np.uint32)))  # no two are equal
    values = np.zeros(len(source)) if stratify is None else source.column(stratify)
    if values.size != len(source):
        raise ValueError(f"stratify needs one value an example, but {stratify!r} has {values.shape[1:]}.")
    parts, dealt = np.empty(len(source), int), np.zeros(len(given), int)
    for members in _groups(values.ravel()[shuffled]):
        counts = _counts(np.array(given) / sum(given), len(members), dealt)
        parts[members], dealt = np.arange(len(given)).repeat(counts), dealt + counts
    if not dealt.all():
        raise ValueError(
            f"A share of {given[dealt.argmin()]} of {len(source):,} examples is empty. Raise it."
        )
    return tuple(source.select(shuffled[parts == part]) for part in range(len(given)))


def _counts(shares: np.ndarray, size: int, dealt: np.ndarray) -> np.ndarray:
    """Each part's share of a group, rounded down. What is left goes to those furthest behind in all."""
    counts = (shares * size + 1e-6).astype(int)
    behind = (shares * (dealt.sum() + size) - dealt - counts).round(6)
    counts[np.argsort(-behind, kind="stable")[: size - counts.sum()]] += 1
    return counts


def _groups(values: np.ndarray) -> list[np.ndarray]:
    """The rows of each value, in order."""
    rows = np.argsort(values, kind="stable")
    return np.split(rows, np.flatnonzero(values[rows[1:]] != values[rows[:-1]]) + 1)
