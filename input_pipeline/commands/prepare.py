"""Preparing a data set: in the cache, or as stores of the user's."""

import pickle
import re
from argparse import Namespace
from collections.abc import Callable

from input_pipeline.base import buckets
from input_pipeline.commands.describe import each_split
from input_pipeline.commands.targets import load_options, source_of
from input_pipeline.datasets.load import request_for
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
    for split, source in each_split(args, _publisher(args) if args.out else source_of):
        place = source.info.store or f"{source.info.origin}, which is read in place"
        place = buckets.shown(buckets.local_path(args.out) / split) if args.out else place
        print(f"{source.info.name} {split}: {len(source):,} examples in {place}")


def _publisher(args: Namespace) -> Callable[[Namespace, str], Source]:
    out, request = buckets.local_path(args.out), request_for(args.name, **load_options(args))
    if args.split and (args.split == "all" or not re.fullmatch(r"[\w-]+", args.split)):
        raise ValueError("--out takes whole splits. Name one, or none for each; slice it when you load it.")
    if out == request.path or out.is_file() or buckets.read_file(out / MANIFEST) is not None:
        raise ValueError(
            f"--out gets a folder for each split, but {args.out} is the input, a file or a single store. "
            "Choose a new or an empty folder."
        )
    writers = Writers(cuts_arrays=True)
    if args.beam is not None:  # workers that share a disk with this machine are taken to see the input too
        writers = on_beam(args.beam, pickled_with_files if buckets.address_of(out) else pickle.dumps)
    return lambda _, split: publish(request, split, out / split, writers)
