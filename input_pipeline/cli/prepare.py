"""Preparing a data set: in the cache, or as stores of the user's."""

import contextlib
import os
import pickle
import re
import shutil
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import numpy as np

from input_pipeline.cli.arguments import as_flags, dataset_of, source_of, splits_of
from input_pipeline.formats.image_files import pickled_with_files
from input_pipeline.formats.saved import publish
from input_pipeline.io import buckets
from input_pipeline.io.buckets import shown
from input_pipeline.io.files import cache_folder, matching
from input_pipeline.schema import AmbiguityError, DataError, unknown_name
from input_pipeline.sources.classes import class_numbers, has_classes
from input_pipeline.sources.source import Source
from input_pipeline.store.beam import on_beam
from input_pipeline.store.format import MANIFEST
from input_pipeline.store.writing import Writers

# Listing and clearing what is kept in the cache folder.


def cache(args: Namespace) -> None:
    """list the cache, or clear a data set's stores or all of it"""
    root = cache_folder()
    # Only our own folders: the cache may have been pointed at one that holds other things.
    entries = [
        each
        for pattern in ("stores/*/*", "downloads/*", "unpacked/*/*", "buckets/*/*")
        for each in matching(root, pattern)
    ]
    names = {each: each.relative_to(root).parts[1] for each in entries if each.is_dir()}
    if args.name and args.name not in names.values():
        raise unknown_name("data set in the cache", args.name, dict.fromkeys(names.values()))
    if args.action == "clear" and not (args.name or args.all):
        raise ValueError("Name the data set to clear, or pass --all.")
    print(f"The cache is {root}" if names else f"The cache is {root}, and is empty.")
    doing = "Removing " if args.action == "clear" else ""
    for folder in (each for each, name in names.items() if args.name in (None, name)):
        print(f"{doing}{size_on_disk(folder):>10}  {folder.relative_to(root)}")
        if args.action == "clear":
            with filelock.FileLock(f"{folder}.lock"):  # it may be being written
                shutil.rmtree(folder, ignore_errors=True)


def size_on_disk(folder: Path) -> str:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # it may be being written
                size += Path(parent, name).stat().st_size
    return next(
        f"{size / 1000**n:.1f} {unit}"
        for n, unit in ((3, "GB"), (2, "MB"), (1, "kB"))
        if size >= 1000**n or n == 1
    )


# Saying what a data set holds.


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


# Preparing a data set: in the cache, or as stores of the user's.


def prepare(args: Namespace) -> None:
    """download and store a data set ahead of training"""
    if args.beam is not None and not args.out:
        raise ValueError("--beam needs a place that its workers reach. Give --out ADDRESS before it.")
    for flag in (each.partition("=")[0] for each in args.beam or () if each.startswith("--")):
        if flag[2:].replace("-", "_") in vars(args):
            raise ValueError(f"All that follows --beam goes to Beam. Put {flag} before it.")
    for split, source in each_split(args, _publisher(args) if args.out else source_of):
        print(
            f"{source.info.name} {split}: {len(source):,} examples in {_prepare_place(args, split, source)}"
        )
    if args.out and not args.split:
        out, own = buckets.local_path(args.out), splits_of(args)
        if others := [name for name in buckets.names_in(out) if name not in own and _is_store(out / name)]:
            print(f"{args.out} also holds {', '.join(others)}, which load takes for splits of this data set.")


def _is_store(folder: Path) -> bool:
    return (
        bool(buckets.size_of(folder / MANIFEST))
        if buckets.address_of(folder)
        else (folder / MANIFEST).exists()
    )


def _prepare_place(args: Namespace, split: str, source: Source) -> str:
    if args.out:
        return buckets.shown(buckets.local_path(args.out) / split)
    if (store := source.info.store) and not source.remotes:
        return str(store)
    return f"{buckets.shown(store) if store else source.info.origin}, which is read in place"


def _publisher(args: Namespace) -> Callable[[Namespace, str], Source]:
    out = buckets.local_path(args.out)
    if args.split and (args.split == "all" or not re.fullmatch(r"[\w-]+", args.split)):
        raise ValueError("--out takes whole splits. Name one, or none for each; slice it when you load it.")
    if out == buckets.local_path(args.name) or out.is_file() or buckets.read_file(out / MANIFEST) is not None:
        raise ValueError(
            f"--out gets a folder for each split, but {args.out} is the input, a file or a single store. "
            "Choose a new or an empty folder."
        )
    writers = Writers(cuts_arrays=True)
    if args.beam is not None:  # workers that share a disk with this machine are taken to see the input too
        writers = on_beam(args.beam, pickled_with_files if buckets.address_of(out) else pickle.dumps)
    return lambda _, split: publish(dataset_of(args), split, out / split, writers)
