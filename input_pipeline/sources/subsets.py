"""Subsets that take care of the classes."""

import numpy as np

from input_pipeline.base.errors import whole_number
from input_pipeline.base.parallel import ranges
from input_pipeline.base.schema import NO_LABEL
from input_pipeline.sources.classes import class_numbers
from input_pipeline.sources.labels import has_classes
from input_pipeline.sources.source import Source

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
    for members in groups_of(classes):
        held[members[len(members) - max(round(share * len(members)), len(members) > 1) :]] = True
    return held


def _is_lopsided(multi_hot: np.ndarray, held: np.ndarray, share: float) -> bool:
    """Whether a class that is large enough for both sides lies all on one, as in a sorted list."""
    is_on_both = multi_hot[held].any(axis=0) & multi_hot[~held].any(axis=0)
    return bool((~is_on_both & (multi_hot.sum(axis=0) * share >= 0.5)).any())


def groups_of(values: np.ndarray) -> list[np.ndarray]:
    """The rows of each value, in order."""
    rows = np.argsort(values, kind="stable")
    return np.split(rows, np.flatnonzero(values[rows[1:]] != values[rows[:-1]]) + 1)
