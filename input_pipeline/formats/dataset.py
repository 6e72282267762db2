"""A format is a module in `input_pipeline/formats/` with one entry in `FORMATS` in `formats/load.py`.

The entry names a function, as `"module:function"`. `load` checks its arguments, puts them in a `Request`, and
calls each function in turn. The function returns one of these:

- `None`, if the data is not in its format.
- A `Dataset`, which has the names of its `splits` and a method that opens one of them.
- Another `Request`, which is offered to all the formats again. An archive does this for its unpacked folder.

To open a split, a data set calls `request.prepare`, which finds the split's store in the cache or writes it
once for all processes. Locking, split strings, saved positions, `prepare --out` and `--beam` then work with
no further code. The store is written from *pieces*, which are functions that each return a chunk of rows.
Pieces must be picklable, because they can run on other machines, in any order and more than once.

This format reads a `.pixels` file of 8 x 8 gray images:

```python
import functools

import numpy as np

from input_pipeline.formats.dataset import READER_VERSION, Dataset
from input_pipeline.io.resources import ranges
from input_pipeline.store.shards import Chunk, Contents, Input


def recognise(request):
    return Pixels() if request.path and request.path.suffix == ".pixels" else None


class Pixels(Dataset):
    splits = ("train",)

    def open(self, split, request):
        file, stat = request.path, request.path.stat()
        size = stat.st_size // 64

        def read():
            pieces = (functools.partial(read_rows, file, rows) for rows in ranges(size, 1000))
            return Contents(pieces, size, label_names={}, origin=str(file))

        identity = [READER_VERSION, str(file)]
        found = Input(f"{stat.st_size} {stat.st_mtime_ns}", read)  # The first argument is the stamp.
        return request.prepare(file.stem, split, identity, fetch=lambda: found, check=request.check_input)


def read_rows(file, rows):
    pixels = np.fromfile(file, np.uint8, 64 * len(rows), offset=64 * rows.start)
    return Chunk({"image": pixels.reshape(-1, 8, 8, 1)})
```

For image files, `formats/image_contents.py` makes the pieces. A format with columns only needs to define a
`Table` that yields batches of Arrow arrays, as `formats/parquet.py` does. `formats/tables/` then chooses the
columns, numbers the labels and reports the bad rows.

**Rules.**

- Existing stores must still be found. A store's path is a hash of the `identity`, and the store is rebuilt
  when the *stamp* of its input files changes. A new option can be added to either only when it is not at its
  default value.
- When you correct a reader of users' files, increase `READER_VERSION` in `formats/dataset.py`, so that the
  stores that the old reader wrote are not reused.
- Never guess. If the files could mean several things, raise an `AmbiguityError` with the arguments that
  select each meaning.

**Smaller additions.** A published folder layout is a `Layout` in `LAYOUTS` in `formats/layouts/published.py`.
A named data set is a subclass of `Published` in `formats/named/`, listed in `formats/named/catalogue.py`.
"""

import abc
import contextlib
import dataclasses
import functools
import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import filelock
import numpy as np

from input_pipeline.formats.image_files import TRANSIENT_NOTE, PhotoOptions
from input_pipeline.formats.listing import Listing, files_matching, in_number_order, is_pattern
from input_pipeline.formats.templates import any_of
from input_pipeline.hashing import digest_of
from input_pipeline.images.masks import Palette
from input_pipeline.io.files import cache_folder, explaining_write_errors
from input_pipeline.io.paths import AnyPath
from input_pipeline.schema import STORED_KINDS, DataError, Kind, Range
from input_pipeline.sources.arrays import ColumnSource, stored_source
from input_pipeline.sources.roles import Roles, checked_roles
from input_pipeline.sources.source import Source
from input_pipeline.store.format import MANIFEST
from input_pipeline.store.shards import Input
from input_pipeline.store.writing import write_store

if TYPE_CHECKING:
    from upath import UPath

Templates = Mapping[str, Sequence[str]]

# This is part of the cache key of every store of a user's own files. Raise it whenever a reader is corrected.
READER_VERSION = 3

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
    """Opens a split's store in the cache, first building it if it is missing, damaged or out of date.

    Args:
        name: The data set's name.
        split: The split's name.
        identity: Distinguishes inputs of the same name, such as two users' folders. It is hashed as JSON into
            the store's path, so a change in its form orphans every store that users have.
        fetch: Returns the input, or raises a DataError that says how to get it.
        find: Returns the input only if it is on disk. Give it if `fetch` would do more, such as download. A
            complete store then stays usable after its input has been deleted.
        check: Whether to compare an existing store with its input.

    Returns:
        The whole split, including the empty rows of skipped files.

    Raises:
        DataError: If the input is missing or damaged, or the cache cannot be written.
    """
    path = cache_folder("stores") / name / f"{split}-{digest_of(identity)[:16]}"
    find = find or fetch
    found = find() if check else None
    with contextlib.suppress(DataError):
        return _open_if_current(path, found)
    with explaining_write_errors(f"prepare {name} in {path.parent}", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{path}.lock"):
            found = found or find()  # The process that held the lock may have downloaded it.
            try:
                return _open_if_current(path, found)
            except DataError as error:
                why_rebuilt = f"{error} " if (path / MANIFEST).exists() else ""
            try:
                found = found or fetch()
            except DataError as error:
                if not why_rebuilt:
                    raise
                raise DataError(f"{why_rebuilt}{error}") from None
            _log.info("%sPreparing %s in %s", why_rebuilt, name, path)
            write_store(path, name, found)
            return stored_source(path)


def _open_if_current(path: Path, found: Input | None) -> ColumnSource:
    """Opens a store. Raises a DataError if it is damaged, or if its input could give a different one."""
    source = stored_source(path, stamp=found.stamp if found else None)
    if found and any(reason.endswith(TRANSIENT_NOTE) for reason in source.info.skipped.values()):
        raise DataError(f"Some files could not be read when the store {path} was made.")
    return source


def remove_from_cache(source: Source) -> None:
    """Deletes a source's store from the cache. A store that was saved anywhere else is left alone.

    Args:
        source: A source that will not be needed again.
    """
    if isinstance(store := source.info.store, Path) and store.is_relative_to(cache_folder() / "stores"):
        with filelock.FileLock(lock := Path(f"{store}.lock")):
            shutil.rmtree(store, ignore_errors=True)
            with contextlib.suppress(OSError):  # Windows cannot delete a file that is open.
                lock.unlink()


def without_skipped(whole: Source, rows: range) -> Source:
    """Selects `rows` of a whole split, leaving out the rows of skipped files with a warning."""
    skipped = {row: file for row, file in whole.info.skipped.items() if row in rows}
    if not skipped:
        return whole.select(slice(rows.start, rows.stop))
    message = "%s: left out %d file(s), listed in info.skipped, such as %s"
    _log.warning(message, whole.info.name, len(skipped), min(skipped.values()))
    return whole.select(np.setdiff1d(rows, list(skipped)))


def split_roles(roles: Roles | None) -> tuple[dict[str, Kind], dict[str, Kind]]:
    """Checks a user's roles, and returns the kinds that change how a field is stored, and the other kinds.

    The others are applied to the opened source, so no format sees them and they are part of no cache key.
    """
    kinds = checked_roles(roles)
    stored = {name: kind for name, kind in kinds.items() if kind in STORED_KINDS}
    return stored, {name: kind for name, kind in kinds.items() if name not in stored}


@dataclasses.dataclass(frozen=True)
class Request:
    """Holds `load`'s arguments after they have been checked.

    Attributes:
        path: What `name` points to if it is a local file, a folder or a pattern.
        address: What `name` points to if it is in a bucket.
        expected_splits: Splits that will be asked for, for a server that cannot list its folders.
        roles: The kinds of the fields that move with the image. Formats do not see the other roles.
        templates: The argument `files`, with a list of templates for each field.
        prepare: Finds or writes a split's store. It takes the arguments of `open_or_prepare`.
        box_column: The column to which `roles` gives the role "boxes".
        yaml: YOLO's YAML file, if that is what the user named.
    """

    name: str
    path: Path | None
    data_dir: AnyPath
    options: PhotoOptions = PhotoOptions()  # noqa: RUF009 (it is a tuple)
    class_names: Sequence[str] | None = None
    check_input: bool = True
    image: str | None = None
    label: str | Sequence[str] | None = None
    pixel_range: Range | None = None
    roles: Mapping[str, Kind] = dataclasses.field(default_factory=dict)
    cache_limit: float | None = None
    templates: Templates | None = None
    splits: Templates | str | None = None
    ignore: Sequence[str] = ()
    palette: Palette | None = None
    encoding: str | None = None
    group: str | None = None
    caption: str | Sequence[str] | None = None
    caption_lines: bool | None = None
    address: "UPath | None" = None
    expected_splits: Sequence[str] = ()
    prepare: Callable[..., Source] = open_or_prepare
    box_format: str | None = None
    box_column: str | None = None
    keypoint_names: Sequence[str] | None = None
    yaml: Path | None = None

    @property
    def file_options(self) -> PhotoOptions:
        """The options for a format that can store image files at their own bit depth."""
        return self.options._replace(keep_depth=self.pixel_range is not None)

    @property
    def split_patterns(self) -> Templates:
        """Each split's text files or patterns. It is empty if `splits` names a column."""
        return self.splits if isinstance(self.splits, Mapping) else {}

    @functools.cached_property
    def listing(self) -> Listing | None:
        """The files that are not ignored, or None unless the path is a folder on a disk."""
        if not self.path or not self.path.is_dir():
            return None
        return Listing(self.path, any_of(self.ignore) if self.ignore else None)

    def files(self, suffixes: tuple[str, ...]) -> list[Path]:
        """Returns the files with these suffixes: the named file, a pattern's matches, or a folder's files."""
        if listing := self.listing:
            files = listing.with_suffix(suffixes)
            if self.templates:
                files = list(filter(any_of(self.templates["image"]), files))
            return [listing.root / file for file in sorted(files, key=in_number_order)]
        return [file for file in self._named_files if file.name.lower().endswith(suffixes)]

    @functools.cached_property
    def _named_files(self) -> list[Path]:
        if not self.path:
            return []
        if self.path.exists():
            return [self.path]
        return files_matching(self.name) if is_pattern(self.name) else []


class Dataset(abc.ABC):
    """Data that a format has recognised.

    Attributes:
        splits: The names of its splits.
        aliases: Other names for the splits.
        is_users_files: Whether it takes the arguments that describe a user's files, such as `label`.
        is_hashed: Whether its examples are ordered by a hash of their names.
        is_streamable: Whether it can be read from a bucket without a copy, and so takes `cache_limit`.
    """

    splits: Sequence[str]
    aliases: Mapping[str, str] = {}
    is_users_files = False
    is_hashed = False
    is_streamable = False

    def every_split(self) -> Sequence[str]:
        """Returns `splits`, or raises a DataError if there may be more. Use it to test that one is absent."""
        return self.splits

    def check_no_groups(self) -> None:  # noqa: B027
        """Raises an AmbiguityError if the paths show groups of examples that no field records."""

    @abc.abstractmethod
    def open(self, split: str, request: Request) -> Source:
        """Returns a whole split, usually by calling `request.prepare`."""
