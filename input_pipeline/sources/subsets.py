"""Class-balanced subsets."""

import numpy as np

from input_pipeline.base.errors import whole_number
from input_pipeline.sources.source import Source


def few_shot(source: Source, per_class: int, *, seed: int = 0) -> Source:
    """`per_class` examples of each class, class by class: the ones Big Transfer picks for `seed`."""
    per_class = whole_number("per_class", per_class, least=1)
    # NumPy has frozen RandomState's stream for good, so a seed keeps its subset.
    generator = np.random.RandomState(whole_number("seed", seed, below=2**32))
    labels = source.column("label")
    if labels.ndim != 1 or labels.dtype.kind not in "iu":
        raise ValueError(f"few_shot needs one integer label an example, not {labels.dtype} {labels.shape}.")
    chosen = []
    for label, name in enumerate(source.info.class_names or range(labels.max() + 1)):
        members = np.flatnonzero(labels == label)
        if len(members) < per_class:
            raise ValueError(
                f"Class {name!r} has {len(members)} examples, fewer than per_class={per_class}. "
                "Ask for fewer, or use a larger split."
            )
        chosen.append(generator.choice(members, per_class, replace=False))
    return source.select(np.concatenate(chosen))


def hold_out(source: Source, share: float) -> tuple[Source, Source]:
    """Splits off the last `share` of each class: at least one example, unless it has only one."""
    labels = source.column("label") if "label" in source.info.fields else np.zeros(len(source), int)
    held = np.zeros(len(source), bool)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        held[members[len(members) - max(round(share * len(members)), len(members) > 1) :]] = True
    if not held.any():
        raise ValueError("No class has two examples, so none can be held out. Add photos, or a test folder.")
    return source.select(~held), source.select(held)
