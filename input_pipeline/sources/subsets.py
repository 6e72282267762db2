"""Subsets that take care of the classes."""

import numpy as np

from input_pipeline.base.errors import whole_number
from input_pipeline.base.parallel import ranges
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


def groups_of(values: np.ndarray) -> list[np.ndarray]:
    """The rows of each value, in order."""
    rows = np.argsort(values, kind="stable")
    return np.split(rows, np.flatnonzero(values[rows[1:]] != values[rows[:-1]]) + 1)
