"""Finds the boxes in the examples of a user's object, such as torchvision's or Hugging Face's data sets."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from input_pipeline.io.resources import progress_bar
from input_pipeline.schema import BOX_LABELS, BOXES, is_named_per_box
from input_pipeline.sources.boxes import keys_in, values_in


def read_boxes(obj: Any, box_format: str | None) -> tuple[dict[str, list[Any]], list[str]]:
    """Returns every example's per-box values, and the keys that they come from.

    All the examples are read now, because the number of slots in a batch depends on all of them.
    """

    def example(index: int) -> Any:
        own = obj[index]  # torchvision gives an image and its target.
        return {"label": own[1]} if isinstance(own, tuple | list) and len(own) == 2 else own

    first = example(0) if len(obj) and (box_format or not hasattr(obj, "dataset_info")) else None
    if not isinstance(first, Mapping):
        return {}, []
    label_key = "labels" if BOX_LABELS not in first else BOX_LABELS
    records = [x for x in ("objects", "target", "label") if isinstance(first.get(x), Mapping | list)]
    record = records[0] if records and BOXES not in first else None
    objects = first[record] if record else first
    is_labelled = isinstance(objects, Mapping) and not objects.keys().isdisjoint((BOX_LABELS, "labels"))
    if not (box_format or (is_labelled and BOXES in objects)):
        return {}, []
    if not record and BOXES not in first:
        raise ValueError(
            f"box_format needs examples with 'boxes' or 'objects', but they have {', '.join(first)}."
        )
    keys = [k for k, v in first.items() if (is_named_per_box(k) or k == label_key) and np.ndim(v)]
    fields = {BOX_LABELS if key == label_key else key: key for key in keys}
    with progress_bar("Reading boxes", len(obj), unit=" examples") as bar:
        found = []
        for own in map(example, range(len(obj))):
            values = values_in(own[record]) if record else {name: own[key] for name, key in fields.items()}
            found.append(copy.deepcopy(values))
            bar.update(1)
    names = dict.fromkeys(name for values in found for name in values)
    return {name: [values.get(name, ()) for values in found] for name in names}, [record] if record else keys


def declared_classes(feature: Any) -> Sequence[str] | None:
    """Returns the names that a `datasets.Dataset` has for the classes, given its column of objects."""
    record = getattr(feature, "feature", feature)
    label = record.get(keys_in(record).get(BOX_LABELS)) if isinstance(record, Mapping) else None
    return getattr(getattr(label, "feature", label), "names", None)
