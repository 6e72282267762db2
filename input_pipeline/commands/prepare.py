"""Preparing a data set: in the cache, or as stores of the user's."""

import functools
import re
from argparse import Namespace

from input_pipeline.base import buckets
from input_pipeline.commands.describe import each_split
from input_pipeline.commands.targets import load_options, source_of
from input_pipeline.datasets.load import request_for
from input_pipeline.datasets.publishing import publish
from input_pipeline.sources.source import Source
from input_pipeline.stores.beam import on_beam
from input_pipeline.stores.writing import Writers


def prepare(args: Namespace) -> None:
    """download and store a data set ahead of training"""
    if args.beam is not None and not args.out:
        raise ValueError("--beam needs a place that its workers reach. Give --out ADDRESS before it.")
    if args.out and args.split and (args.split == "all" or not re.fullmatch(r"[\w-]+", args.split)):
        raise ValueError(
            "--out takes whole splits. Name one, or none for each; and slice it when you load it."
        )
    writers = Writers(cuts_arrays=True) if args.beam is None else on_beam(args.beam)
    for split, source in each_split(args, functools.partial(_published, writers) if args.out else source_of):
        place = source.info.store or f"{source.info.origin}, which is read in place"
        place = buckets.shown(buckets.local_path(args.out) / split) if args.out else place
        print(f"{source.info.name} {split}: {len(source):,} examples in {place}")


def _published(writers: Writers, args: Namespace, split: str) -> Source:
    request = request_for(args.name, **load_options(args))
    if request.path and not buckets.address_of(request.path) and buckets.local_path(args.out) == request.path:
        raise ValueError("--out is the input's own folder. Choose a new or an empty one.")
    return publish(request, split, buckets.local_path(args.out) / split, writers)
