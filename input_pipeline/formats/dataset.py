"""What `load` tells a format, and what a format gives back."""

import abc
import contextlib
import dataclasses
import functools
import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import filelock
import numpy as np

from input_pipeline.execution.warping import precompile
from input_pipeline.formats import listing as patterns
from input_pipeline.formats.image_files import MAY_PASS, PhotoOptions
from input_pipeline.formats.listing import Listing
from input_pipeline.formats.templates import any_of
from input_pipeline.hashing import digest_of
from input_pipeline.images.masks import Palette
from input_pipeline.io import buckets
from input_pipeline.io.files import cache_folder
from input_pipeline.schema import DataError, Kind, Range
from input_pipeline.sources.arrays import ColumnSource, stored_source
from input_pipeline.sources.source import Source
from input_pipeline.store.format import MANIFEST
from input_pipeline.store.shards import Input
from input_pipeline.store.writing import write_store

# The cache of stores: finding an input's store there, or preparing it once for all processes.


# It is part of the key of every store of a user's own files. Raise it whenever a reader is corrected.
READER_VERSION = 2

_LEAST_TO_PRECOMPILE_FOR = 1000  # examples; preparing fewer is otherwise instant

_log = logging.getLogger(__name__)


def open_or_prepare(
    name: str,
    split: str,
    identity: object,
    *,
    fetch: Callable[[], Input],
    find: Callable[[], Input | None] | None = None,
    check: bool = True,
) -> ColumnSource:
    """Opens a split's store, first building it if it is missing, damaged or out of date.

    Args:
        name: The data set's name.
        split: The split's.
        identity: Tells apart inputs of one name, such as two users' folders. It is hashed as JSON
            into the store's path, so a change in its form orphans every store that users have.
        fetch: Gets the input, or says how to.
        find: Looks for the input on disk, where `fetch` would do more. A whole store outlives its input.
        check: Whether to compare an existing store with its input.
    """
    path, find = cache_folder() / "stores" / name / f"{split}-{digest_of(identity)[:16]}", find or fetch
    found = find() if check else None
    with contextlib.suppress(DataError):
        return _current_store(path, found)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{path}.lock"):
            found = found or find()  # whoever held the lock may have downloaded it
            try:
                return _current_store(path, found)
            except DataError as error:
                fault = f"{error} " if (path / MANIFEST).exists() else ""
            try:
                found = found or fetch()
            except DataError as error:
                if not fault:
                    raise
                raise DataError(f"{fault}{error}") from None
            _log.info("%sPreparing %s in %s", fault, name, path)
            write_store(path, name, found)
            source = stored_source(path)
    except OSError as error:
        raise DataError(
            f"Could not prepare {name} in {path.parent}: {error}. If the disk is full or read-only, "
            "set INPUT_PIPELINE_CACHE to another folder."
        ) from error
    if len(source) >= _LEAST_TO_PRECOMPILE_FOR:
        precompile(source)
    return source


def _current_store(path: Path, found: Input | None) -> ColumnSource:
    """Opens a store. Raises a DataError if it is damaged, or if its input could now give another."""
    source = stored_source(path, stamp=found.stamp if found else None)
    if found and any(reason.endswith(MAY_PASS) for reason in source.info.skipped.values()):
        raise DataError(f"Some files could not be read when the store {path} was made.")
    return source


def remove_from_cache(source: Source) -> None:
    """Deletes the store that was prepared for a source, for one that will not be wanted again."""
    if (store := source.info.store) and Path(store).is_relative_to(cache_folder() / "stores"):
        with filelock.FileLock(lock := Path(f"{store}.lock")):
            shutil.rmtree(store, ignore_errors=True)
            with contextlib.suppress(OSError):  # Windows keeps a file that is open
                lock.unlink()


def without_skipped(whole: Source, rows: range) -> Source:
    skipped = {row: file for row, file in whole.info.skipped.items() if row in rows}
    if not skipped:
        return whole.select(slice(rows.start, rows.stop))
    message = "%s: left out %d file(s), listed in info.skipped, such as %s"
    _log.warning(message, whole.info.name, len(skipped), min(skipped.values()))
    return whole.select(np.setdiff1d(rows, list(skipped)))


# What `load` tells a format, and what a format gives back.


Templates = Mapping[str, Sequence[str]]


@dataclasses.dataclass(frozen=True)
class Request:
    """`load`'s arguments, after they have been checked."""

    name: str
    path: Path | None  # where the name is a file, a folder, a pattern or an address
    data_dir: Path
    options: PhotoOptions = PhotoOptions()  # noqa: RUF009 (it is a tuple)
    class_names: Sequence[str] | None = None
    check_input: bool = True
    image: str | None = None
    label: str | Sequence[str] | None = None
    pixel_range: Range | None = None
    roles: Mapping[str, Kind] = dataclasses.field(default_factory=dict)
    cache_limit: float | None = None
    templates: Templates | None = None  # `files`
    splits: Templates | str | None = None
    ignore: Sequence[str] = ()
    palette: Palette | None = None
    encoding: str | None = None
    group: str | None = None
    # Where a split's store is found or written. It takes `open_or_prepare`'s arguments.
    prepare: Callable[..., Source] = open_or_prepare

    @property
    def file_options(self) -> PhotoOptions:
        """The options for image files that can be stored at their own depth."""
        return self.options._replace(keep_depth=self.pixel_range is not None)

    @property
    def split_patterns(self) -> Templates:
        """Each split's lists or patterns, if `splits` gives those and not a column."""
        return self.splits if isinstance(self.splits, Mapping) else {}

    @functools.cached_property
    def listing(self) -> Listing | None:
        """The files that are not ignored, if the path is a folder on a disk."""
        if not self.path or buckets.address_of(self.path) or not self.path.is_dir():
            return None
        return Listing(self.path, any_of(self.ignore) if self.ignore else None)

    def files(self, suffixes: tuple[str, ...]) -> list[Path]:
        """Returns the files of these kinds: the one that was named, a pattern's matches, or a folder's."""
        if listing := self.listing:
            files = listing.with_suffix(suffixes)
            if self.templates:
                files = list(filter(any_of(self.templates["image"]), files))
            return [listing.root / file for file in sorted(files, key=patterns.in_number_order)]
        return [file for file in self._named_files if file.name.lower().endswith(suffixes)]

    @functools.cached_property
    def _named_files(self) -> list[Path]:
        if not self.path or buckets.address_of(self.path):
            return []
        if self.path.exists():
            return [self.path]
        return patterns.matches(self.name) if patterns.is_pattern(self.name) else []


class Dataset(abc.ABC):
    """Data that a format has recognised."""

    splits: Sequence[str]
    aliases: Mapping[str, str] = {}  # other names for the splits
    is_users_files = False  # whether it takes the arguments that describe files, such as `label`
    is_hashed = False  # whether its examples are in the order of a hash of their names
    reads_in_place = False

    def every_split(self) -> Sequence[str]:
        """Returns `splits`, for a caller that takes the lack of one to mean something."""
        return self.splits

    def check_no_groups(self) -> None:  # noqa: B027
        """Raises an AmbiguityError if its paths show groups of examples that no field gives."""

    @abc.abstractmethod
    def open(self, split: str, request: Request) -> Source:
        """Returns a whole split. As a rule, that is what `request.prepare` gives."""
