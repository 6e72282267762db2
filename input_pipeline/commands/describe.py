"""Saying what a data set holds."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from input_pipeline.base.buckets import shown
from input_pipeline.base.errors import AmbiguityError, DataError
from input_pipeline.commands.cache import size_on_disk
from input_pipeline.commands.flags import as_flags
from input_pipeline.commands.targets import source_of, splits_of
from input_pipeline.sources.classes import class_numbers
from input_pipeline.sources.labels import has_classes
from input_pipeline.sources.source import Source

_CLASSES_LISTED = 100


def info(args: Namespace) -> None:
    """print each split's size, shapes, class counts, size on disk and origin"""
    for split, source in each_split(args):
        about = source.info
        fields = (f"{k} {v.dtype.name} {v.shape}".replace("None", "any") for k, v in about.fields.items())
        lines = {
            "fields": ", ".join(fields),
            "classes": _class_counts(source),
            "pixels": about.pixel_range and "{:g} to {:g}".format(*about.pixel_range),
            "left out": about.skipped and f"{len(about.skipped):,}, such as {min(about.skipped.values())}",
            "origin": about.origin,
            "store": about.store and _place(about.store, source),
            "digest": source.digest,
        }
        print(f"{about.name} {split}: {len(source):,} examples")
        print("".join(f"  {name:<10}{line}\n" for name, line in lines.items() if line), end="")


def _place(store: Path, source: Source) -> str:
    return f"{shown(store)}, read in place" if source.remotes else f"{store} ({size_on_disk(store)} on disk)"


def each_split(
    args: Namespace, load: Callable[[Namespace, str], Source] = source_of
) -> Iterator[tuple[str, Source]]:
    """A split that cannot be loaded does not hide the others, but is still an error."""
    faults = []
    for split in splits_of(args):
        try:
            source = load(args, split)
        except DataError as error:
            faults.append(error.written(as_flags) if isinstance(error, AmbiguityError) else str(error))
        else:
            yield split, source
    if faults:
        raise DataError("\n".join(dict.fromkeys(faults)))


def class_counts(source: Source) -> dict[str, int]:
    """Empty where the source has no single label for each example."""
    if (names := source.info.class_names) is None or not has_classes(source.info):
        return {}
    column = class_numbers(source)
    return dict(zip(names, np.bincount(column[column >= 0], minlength=len(names)).tolist(), strict=False))


def _class_counts(source: Source) -> str:
    if not (counts := class_counts(source)):
        return ", ".join(source.info.label_names.get("label", ())[:_CLASSES_LISTED])  # a row's columns
    if len(counts) > _CLASSES_LISTED:
        fewest, most = (
            f"{counts[k]:,} ({k})"
            for k in (min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__))
        )
        return f"{len(counts):,}, of {fewest} to {most} examples"
    return ", ".join(f"{name}: {count:,}" for name, count in counts.items())
