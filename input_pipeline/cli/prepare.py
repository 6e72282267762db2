"""The commands that deal with stores: `prepare` writes them, `info` describes them, `cache` clears them."""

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

from input_pipeline.cli.arguments import dataset_of, source_of, splits_of
from input_pipeline.display.summary import Line, describe
from input_pipeline.formats.flags import as_flags
from input_pipeline.formats.image_files import pickled_with_files
from input_pipeline.formats.publishing import stage_split
from input_pipeline.io import paths
from input_pipeline.io.files import cache_folder, matching
from input_pipeline.io.paths import AnyPath
from input_pipeline.schema import BOX_LABELS, AmbiguityError, DataError, unknown_name
from input_pipeline.sources.classes import class_numbers, has_classes
from input_pipeline.sources.source import Source
from input_pipeline.store.beam import on_beam
from input_pipeline.store.format import MANIFEST
from input_pipeline.store.writing import Transaction, Writers

# Only these folders are ours. The user may have pointed the cache at a folder that holds other things.
_CACHE_ENTRIES = ("stores/*/*", "downloads/*", "unpacked/*/*", "buckets/*/*")


def prepare(args: Namespace) -> None:
    """Downloads a data set if necessary, and writes its stores ahead of training.

    By default the stores go in the cache, where `ip.load` finds them.

    **Writing to a folder or a bucket.** With `--out`, each split becomes a store under that address, which
    `ip.load` can then open. Writing to a bucket needs local disk space for one shard, of up to about 1 GiB.

    The splits are published together or not at all. If one fails, any splits that were already there stay as
    they were. To publish a single split, pass its name as `--split`. A slice of a split is not accepted.

    **Resuming.** If the command is killed or interrupted, running it again continues from the finished
    shards, provided that the input's paths and modification times are the same. With `--out`, this works even
    on another machine. If a split fails, the shards of the other splits are kept. Until the command has
    finished, loading a new split that it has begun raises an error that says so, also from a recipe.

    **Apache Beam.** With `--beam`, Beam's workers decode, check and resize the images, and write the shards.
    This needs the package's `beam` extra. See docs/reference/storage.md.
    """
    if args.beam is not None and not args.out:
        raise ValueError("--beam needs a place that its workers can reach. Give --out ADDRESS before it.")
    for argument in args.beam or ():
        flag = argument.split("=")[0]
        if flag.startswith("--") and flag[2:].replace("-", "_") in args:
            raise ValueError(f"Every argument after --beam goes to Beam. Put {flag} before it.")
    if args.out:
        _prepare_into(args, paths.as_path(args.out))
        return
    for split, source in _load_each_split(args):
        place = str(source.info.store or source.info.origin)
        if source.remotes:
            place += ", which is streamed"
        elif not source.info.store:
            place += ", which is memory-mapped"
        print(f"{source.info.name} {split}: {len(source):,} examples in {place}")


def _prepare_into(args: Namespace, out: AnyPath) -> None:
    """Writes a store for each split under `out`. None of them appears unless all of them do."""
    if args.split and (args.split == "all" or not re.fullmatch(r"[\w-]+", args.split)):
        raise ValueError("--out takes whole splits. Name one, or none for each; slice it when you load it.")
    is_file = isinstance(out, Path) and out.is_file()
    if out == paths.as_path(args.name) or is_file or paths.size_of(out / MANIFEST) is not None:
        raise ValueError(
            f"--out gets a folder for each split, but {args.out} is the input, a file or a single store. "
            "Choose a new or an empty folder."
        )
    writers = Writers(shard_arrays=True)
    if args.beam is not None:
        # Workers that can write to this machine's disk are assumed to see the input files too.
        writers = on_beam(args.beam, pickled_with_files if paths.is_remote(out) else pickle.dumps)
    lines = []
    with Transaction() as transaction:

        def stage(args: Namespace, split: str) -> Source:
            return stage_split(transaction, dataset_of(args), split, out / split, writers)

        try:
            for split, source in _load_each_split(args, stage):
                lines.append(f"{source.info.name} {split}: {len(source):,} examples in {out / split}")
        except DataError as error:
            if not lines:
                raise
            raise DataError(
                f"{error}\nNo split was published in {out}. Running the command again keeps the shards that "
                "are finished. To publish one split without the others, pass --split."
            ) from None
        transaction.commit(out)
    print("\n".join(lines))
    if not args.split:
        others = [
            x for x in paths.names_in(out) if x not in splits_of(args) and paths.size_of(out / x / MANIFEST)
        ]
        if others:
            print(f"{args.out} also holds {', '.join(others)}, which load takes for splits of this data set.")


def _load_each_split(
    args: Namespace, load: Callable[[Namespace, str], Source] = source_of
) -> Iterator[tuple[str, Source]]:
    """Yields every split that can be loaded, and then raises one DataError for any that could not."""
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


def info(args: Namespace) -> None:
    """Prints each split's size, fields, class counts, origin, store and digest.

    A split is prepared first if it has no store yet. For a data set with boxes and no image labels, the class
    counts are counts of boxes. With more than 100 classes, only the rarest and the most common are listed.
    """
    for split, source in _load_each_split(args):
        print(f"{source.info.name} {split}: {len(source):,} examples")
        for heading, text in _description(source):
            print(f"  {heading:<10}{text}")


def _description(source: Source) -> Iterator[Line]:
    """Yields the heading and the text of each line that `info` prints about a source."""
    info = source.info
    yield from describe(info, class_counts(source))
    if info.store and source.remotes:
        yield "store", f"{info.store}, streamed"
    elif isinstance(info.store, Path):
        yield "store", f"{info.store} ({size_on_disk(info.store)} on disk)"
    yield "digest", source.digest


def class_counts(source: Source) -> dict[str, int]:
    """Returns the number of examples of each class, or {} unless each example has a single class.

    For a source that has boxes in place of labels, it counts the boxes.
    """
    if "label" not in source.info.fields and (classes := source.info.label_names.get(BOX_LABELS)):
        labels = np.concatenate(source.column(BOX_LABELS).tolist())
        return dict(zip(classes, np.bincount(labels, minlength=len(classes)).tolist(), strict=True))
    names = source.info.class_names
    if names is None or not has_classes(source.info):
        return {}
    labels = class_numbers(source)
    return dict(zip(names, np.bincount(labels[labels >= 0], minlength=len(names)).tolist(), strict=False))


def cache(args: Namespace) -> None:
    """Lists the contents of the cache, or clears them.

    `cache` lists each store, download, unpacked archive and cached copy of a bucket, with its size.
    `cache clear NAME` deletes those of one data set, and `cache clear --all` deletes them all. Other files in
    the cache's folder are left alone. Set `INPUT_PIPELINE_CACHE` to move the cache.
    """
    root = cache_folder()
    entries = [entry for pattern in _CACHE_ENTRIES for entry in matching(root, pattern)]
    names = {entry: entry.relative_to(root).parts[1] for entry in entries if entry.is_dir()}
    if args.name and args.name not in names.values():
        raise unknown_name("data set in the cache", args.name, dict.fromkeys(names.values()))
    if args.action == "clear" and not (args.name or args.all):
        raise ValueError("Name the data set to clear, or pass --all.")
    print(f"The cache is {root}" if names else f"The cache is {root}, and is empty.")
    prefix = "Removing " if args.action == "clear" else ""
    for folder in (entry for entry, name in names.items() if args.name in (None, name)):
        print(f"{prefix}{size_on_disk(folder):>10}  {folder.relative_to(root)}")
        if args.action == "clear":
            with filelock.FileLock(f"{folder}.lock"):  # Another process may be writing it.
                shutil.rmtree(folder, ignore_errors=True)


def size_on_disk(folder: Path) -> str:
    """Returns the total size of the files under a folder, as text such as "1.5 GB"."""
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # Another process may be replacing it.
                size += Path(parent, name).stat().st_size
    for unit, unit_bytes in (("GB", 10**9), ("MB", 10**6)):
        if size >= unit_bytes:
            return f"{size / unit_bytes:.1f} {unit}"
    return f"{size / 1000:.1f} kB"
