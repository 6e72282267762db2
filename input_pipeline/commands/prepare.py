"""Preparing a data set: in the cache, or as stores of the user's."""

import pickle
import re
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from input_pipeline.base import buckets
from input_pipeline.commands.describe import each_split
from input_pipeline.commands.targets import dataset_of, source_of, splits_of
from input_pipeline.datasets.photo_files import pickled_with_files
from input_pipeline.datasets.publishing import publish
from input_pipeline.sources.source import Source
from input_pipeline.stores.beam import on_beam
from input_pipeline.stores.manifest import MANIFEST
from input_pipeline.stores.writing import Writers


def prepare(args: Namespace) -> None:
    """download and store a data set ahead of training"""
    if args.beam is not None and not args.out:
        raise ValueError("--beam needs a place that its workers reach. Give --out ADDRESS before it.")
    for flag in (each.partition("=")[0] for each in args.beam or () if each.startswith("--")):
        if flag[2:].replace("-", "_") in vars(args):
            raise ValueError(f"All that follows --beam goes to Beam. Put {flag} before it.")
    for split, source in each_split(args, _publisher(args) if args.out else source_of):
        print(f"{source.info.name} {split}: {len(source):,} examples in {_place(args, split, source)}")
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


def _place(args: Namespace, split: str, source: Source) -> str:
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
