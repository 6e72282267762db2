"""Prepares a data set's splits straight into saved stores, for `prepare --out`."""

import contextlib
import dataclasses
from collections.abc import Callable

from input_pipeline.formats.load import OpenDataset
from input_pipeline.hashing import digest_of
from input_pipeline.io import paths
from input_pipeline.io.paths import AnyPath
from input_pipeline.schema import STORED_KINDS, DataError
from input_pipeline.sources.arrays import StoreSource, source_of_manifest
from input_pipeline.sources.source import Source
from input_pipeline.store.copying import copy_of
from input_pipeline.store.format import DAMAGE_ERRORS, MANIFEST, parsed
from input_pipeline.store.shards import NO_STAMP, Contents, Input
from input_pipeline.store.writing import Transaction, Writers


def stage_split(
    transaction: Transaction, dataset: OpenDataset, split: str, folder: AnyPath, writers: Writers
) -> Source:
    """Writes a split's shards. Once the transaction commits, loading `folder` gives what the split does.

    Args:
        transaction: The transaction of all the splits.
        dataset: The data set.
        split: The name of a whole split.
        folder: Where the store goes. A store that is already there and up to date is kept.
        writers: What writes the shards, such as threads or Beam.

    Returns:
        The split's examples.

    Raises:
        ValueError: If the folder holds something other than a store.
        DataError: If the data cannot be read, or the store cannot be written.
    """
    pixel_range = dataset.request.pixel_range
    written: Source | None = None

    def prepare(
        name: str, _: str, identity: object, *, fetch: Callable[[], Input], **unused: object
    ) -> Source:
        nonlocal written
        found = fetch()

        def read() -> Contents:
            return dataclasses.replace(found.read(), pixel_range=pixel_range)

        stamp = digest_of(found.stamp, identity, pixel_range)
        written = _keep_if_current(transaction, folder, stamp)
        if written is None:
            written = source_of_manifest(folder, transaction.stage(folder, name, Input(stamp, read), writers))
        return written

    source = dataset.load(split, prepare)
    # A format may read its files without a store, and loading may add fields or kinds to a store's.
    if written is None or (written.info, written.info.kinds) != (source.info, source.info.kinds):
        stamp = _stamp_of_copy(source) if written is None else NO_STAMP
        if stamp == NO_STAMP or _keep_if_current(transaction, folder, stamp) is None:
            # Skipped rows keep their places, so that a slice selects the same rows.
            contents = dataclasses.replace(
                copy_of(source.unselected, source.info), skipped=source.info.skipped
            )
            # A copy decodes nothing, and its source may be on this machine alone, so threads write it.
            transaction.stage(
                folder, source.info.name, Input(stamp, lambda: contents), Writers(shard_arrays=True)
            )
    return source


def _stamp_of_copy(source: Source) -> str:
    info, whole = source.info, source.unselected
    # A saved object's digest may be one that the user chose, but a store's fingerprint covers its content.
    content = whole.fingerprint if isinstance(whole, StoreSource) else whole.digest
    roles = sorted((name, kind.role) for name, kind in info.kinds.items() if kind not in STORED_KINDS)
    return digest_of(content, info.label_names, info.pixel_range, sorted(info.kinds), info.group, roles)


def _keep_if_current(transaction: Transaction, folder: AnyPath, stamp: str) -> Source | None:
    """Opens and keeps the store in a folder, if it is whole and was made from an input with this stamp."""
    with contextlib.suppress(DataError, *DAMAGE_ERRORS):
        text = paths.read_file(folder / MANIFEST) or b""
        manifest = parsed(text, folder)
        shards = {shard["file"] for shard in manifest["shards"]}
        if manifest["input_stamp"] == stamp and shards <= {*paths.names_in(folder)}:
            source = source_of_manifest(folder, text)
            transaction.keep(folder)
            return source
    return None
