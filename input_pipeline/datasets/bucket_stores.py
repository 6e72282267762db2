"""Opening a store that lies in a bucket: as a copy on this host, or in place."""

import contextlib
import functools
import logging
from pathlib import Path

from input_pipeline.base import buckets
from input_pipeline.base.disk import free_bytes, in_words
from input_pipeline.base.errors import DataError
from input_pipeline.base.folders import matching
from input_pipeline.sources.source import Source
from input_pipeline.sources.stored import StreamedSource, stored_source
from input_pipeline.stores import manifest as manifests
from input_pipeline.stores.locking import locked, remove_all_but
from input_pipeline.stores.remote import cache
from input_pipeline.stores.remote.cache import Caching
from input_pipeline.stores.remote.copying import copy_files, sizes_of

_SHARE_OF_FREE_DISK = 0.5

_log = logging.getLogger(__name__)


def open_in_bucket(folder: Path, root: Path, cache_limit: float | None) -> Source:
    """`folder` is a stand-in that has its manifest. `root` is that of the address that was loaded."""
    with locked(folder):
        if cache_limit is not None:
            if matching(folder, manifests.DATA_FILES):
                message = "cache_limit does not count the copy in %s, which is not read. You may delete it."
                _log.warning(message, folder)
            return in_place(folder, Caching(buckets.shown(root), cache_limit))
        with contextlib.suppress(DataError):
            return stored_source(folder)
        _, layout = _described(folder)
        sizes = {file.name: file.stat().st_size for file in matching(folder, manifests.DATA_FILES)}
        # Files are named by their content, so those that are here whole are right.
        absent = [entry for entry in layout.files if sizes.get(entry["file"]) != entry["bytes"]]
        remove_all_but(
            folder, {folder / x["file"] for x in layout.files} - {folder / x["file"] for x in absent}
        )
        if (needed := sum(entry["bytes"] for entry in absent)) <= (free := free_bytes(folder)):
            copy_files(folder, absent, folder)
            return stored_source(folder)
        limit = max(
            (free + (kept := cache.size_on_disk(root))) * _SHARE_OF_FREE_DISK, kept + cache.spare_bytes(root)
        )
        message = (
            "%s needs %s, but %s is free, so it is read in place. Set cache_limit to keep other than %s."
        )
        _log.warning(message, buckets.shown(folder), *map(in_words, (needed, free, limit)))
        return in_place(folder, Caching(buckets.shown(root), limit))


def in_place(folder: Path, caching: Caching | None) -> Source:
    return StreamedSource(buckets.shown(folder), *_described(folder), caching)


def _described(folder: Path) -> tuple[manifests.Manifest, manifests.Layout]:
    try:
        manifest = manifests.parsed((folder / manifests.MANIFEST).read_bytes(), buckets.shown(folder))
        return manifest, manifests.layout_of(manifest, functools.partial(sizes_of, folder))
    except manifests.SIGNS_OF_DAMAGE as error:
        raise manifests.damaged(buckets.shown(folder), error) from error
