"""Preparing a split straight into a store of the user's, on a disk or in a bucket, and not in the cache."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path

from input_pipeline.base import buckets
from input_pipeline.base.errors import DataError
from input_pipeline.base.hashing import digest_of
from input_pipeline.datasets.bucket_stores import in_place
from input_pipeline.datasets.load import OpenDataset
from input_pipeline.sources.source import Source
from input_pipeline.sources.stored import stored_source
from input_pipeline.stores.contents import NO_STAMP, Contents, Input
from input_pipeline.stores.manifest import MANIFEST, SIGNS_OF_DAMAGE, parsed
from input_pipeline.stores.saving import copy_of
from input_pipeline.stores.writing import Writers, check_holds_only_a_store, write_store


def publish(dataset: OpenDataset, split: str, folder: Path, writers: Writers) -> Source:
    """Afterwards, loading `folder` gives what loading the split does."""
    check_holds_only_a_store(folder)
    request, written = dataset.request, list[Source]()

    def prepare(name: str, _: str, identity: object, *, fetch: Callable[[], Input], **how: object) -> Source:
        found = fetch()

        def read() -> Contents:
            return dataclasses.replace(found.read(), pixel_range=request.pixel_range)

        stamp = digest_of(found.stamp, identity, request.pixel_range)
        if not _is_up_to_date(folder, stamp):
            write_store(folder, name, Input(stamp, read), writers)
        written.append(in_place(folder, None) if buckets.address_of(folder) else stored_source(folder))
        return written[0]

    try:
        source = dataset.load(split, prepare)
        if not (written and written[0].info == source.info):  # it is read where it lies, or has more fields
            _copy(source, folder, writers, has_stamp=not written)
    except OSError as error:
        raise DataError(f"Could not prepare {buckets.shown(folder)}: {error}.") from error
    return source


def _copy(source: Source, folder: Path, writers: Writers, *, has_stamp: bool) -> None:
    """The rows that were skipped keep their places, so that slices fall where they did."""
    whole, info = source.unselected, source.info
    contents = copy_of(whole.read, len(whole), info, whole.digest, len(whole))
    # A saved object's digest may be the user's word, but its manifest names its shards by their content.
    content = (info.store / MANIFEST).read_text() if info.store else whole.digest
    stamp = (
        digest_of(
            content, info.label_names, info.pixel_range, sorted(info.roles), *filter(None, [info.group])
        )
        if has_stamp
        else NO_STAMP
    )
    if not (has_stamp and _is_up_to_date(folder, stamp)):
        found = Input(stamp, lambda: dataclasses.replace(contents, skipped=info.skipped))
        write_store(folder, info.name, found, writers)


def _is_up_to_date(folder: Path, stamp: str) -> bool:
    """If so, this host has its manifest."""
    with contextlib.suppress(DataError, *SIGNS_OF_DAMAGE):
        if not buckets.address_of(folder):
            return bool(stored_source(folder, stamp=stamp))
        if buckets.fetch_file(file := folder / MANIFEST):
            manifest = parsed(file.read_bytes(), folder)
            present = buckets.children(folder).keys()
            return manifest["input_stamp"] == stamp and {x["file"] for x in manifest["shards"]} <= present
    return False
