"""Finding the faults in a data set that would spoil a run or its score."""

import contextlib
import functools
import itertools
import os
from argparse import Namespace
from collections.abc import Iterator, Mapping

import numpy as np

from input_pipeline.cli.arguments import source_of, splits_of
from input_pipeline.cli.prepare import class_counts
from input_pipeline.images.check import loss_in
from input_pipeline.images.photo import unstacked
from input_pipeline.io.resources import in_threads, ranges
from input_pipeline.schema import DataError, ImageField
from input_pipeline.sources.holdout import image_keys
from input_pipeline.sources.source import Source
from input_pipeline.store.reading import damaged_files

_SHOWN = 10
_BYTES_PER_READ, _MOST_ROWS_PER_READ = 16 << 20, 1 << 16


def check(args: Namespace) -> None:
    """look for bad files and rows, classes that differ between splits, shared images and damage"""
    sources, faults = {}, []
    for split in splits_of(args):
        try:
            sources[split] = source_of(args, split)
        except DataError as error:
            faults.append(f"{split}: {error}")
            with contextlib.suppress(DataError):  # the files that can be read are still compared
                sources[split] = source_of(args, split, skip_bad_files=True)
    for split, source in list(sources.items()):
        if source.remotes and (fault := _fault_in_bucket(source)):
            faults.append(f"{split}: {fault}")
            del sources[split]
        elif source.info.store and not source.remotes and (damaged := damaged_files(source.info.store)):
            advice = f"Delete {source.info.store}, then prepare or save it again."
            faults.append(f"{split}: the store is damaged: {', '.join(damaged)} changed. {advice}")
            del sources[split]
    faults += [f"{split}: {fault}" for split, source in sources.items() for fault in _bad_pixels(source)]
    faults += [*_missing_classes(sources), *_shared_images(sources)]
    if faults:
        print("\n".join(faults))
        raise DataError(f"{len(faults)} fault(s) found in {args.name}.")
    print(f"No faults in {', '.join(f'{split} ({len(each):,})' for split, each in sources.items())}.")


def _fault_in_bucket(source: Source) -> str:
    """Each range is checked as it arrives."""
    step = max(round(_BYTES_PER_READ / max(remote.row_bytes for remote in source.remotes)), 1)
    ids = (np.arange(rows.start, rows.stop) for rows in ranges(len(source), min(step, _MOST_ROWS_PER_READ)))
    try:
        for _ in in_threads(functools.partial(source.read, some, list(source.info.fields)) for some in ids):
            pass
    except DataError as error:
        return str(error)
    return ""


def _bad_pixels(source: Source) -> Iterator[str]:
    """Describes a saved store's or a benchmark's incomplete photos, and values outside the pixel range."""
    info = source.info
    is_deep = "image" in info.fields and info.fields["image"].dtype != np.uint8
    low, high = info.pixel_range or (np.finfo(np.float32).min, np.finfo(np.float32).max)
    outside, paired = [], [k for k, role in info.kinds.items() if role is ImageField and k != "image"]
    for rows in ranges(len(source), 16) if info.encoded or is_deep else ():
        images = source.read(np.asarray(rows), ["image"])["image"]
        if info.encoded:
            columns = images, *source.read(np.asarray(rows), paired).values()
            losses = ((photo.path, loss_in(photo)) for column in columns for photo in unstacked(column))
            yield from (f"{os.fsdecode(bytes(path))}: {loss}" for path, loss in losses if loss)
        else:
            is_inside = ((images >= np.float32(low)) & (images <= np.float32(high))).all(axis=(1, 2, 3))
            outside += np.asarray(rows)[~is_inside].tolist()
    if outside:
        fault = "outside pixel_range" if info.pixel_range else "that are not finite"
        yield f"{len(outside):,} image(s) have values {fault}, such as rows {outside[:_SHOWN]}."


def _missing_classes(sources: Mapping[str, Source]) -> Iterator[str]:
    present = {split: {k for k, n in class_counts(each).items() if n} for split, each in sources.items()}
    everywhere = set().union(*present.values())
    for split, classes in present.items():
        if classes and (missing := sorted(everywhere - classes)):
            listed = ", ".join(missing[:_SHOWN])
            yield f"{split}: no examples of {len(missing)} class(es) that another split has: {listed}"


def _shared_images(sources: Mapping[str, Source]) -> Iterator[str]:
    with_images = {
        k: source for k, source in sources.items() if "image" in source.info.fields and len(sources) > 1
    }
    hashes = (
        dict(zip(with_images, image_keys(list(with_images.values())), strict=True)) if with_images else {}
    )
    for first, second in itertools.combinations(hashes, 2):
        _, *rows = np.intersect1d(hashes[first], hashes[second], return_indices=True)
        if len(rows[0]):
            pairs = sorted(zip(*rows, strict=True))[:_SHOWN]
            listed = "".join(
                f"\n  {_place(first, sources, a)} = {_place(second, sources, b)}" for a, b in pairs
            )
            yield f"{len(rows[0]):,} identical image(s) in {first} and {second}. Keep each in one:{listed}"


def _place(split: str, sources: Mapping[str, Source], row: int) -> str:
    return sources[split].paths(row) if sources[split].info.encoded else f"{split}[{row}]"
