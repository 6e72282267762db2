"""Paths such as gs://bucket/folder. Each has a stand-in in the cache, which the rest of the code uses."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from input_pipeline.base.errors import DataError
from input_pipeline.base.folders import StrPath, cache_folder
from input_pipeline.base.packages import require


def local_path(path: StrPath) -> Path:
    """The absolute path, or for an address its stand-in, which starts out empty."""
    scheme, is_address, rest = os.fspath(path).partition("://")
    if not is_address and scheme.startswith(("gs:/", "s3:/")):
        raise ValueError(f"{path} lacks a slash. Write it like gs://bucket/folder, as a str: Path drops one.")
    if not is_address:
        return Path(path).expanduser().resolve()
    if not rest.strip("/") or ".." in rest.split("/"):
        raise ValueError(f"Cannot read the address {path}. Write it like gs://bucket/folder, with no '..'.")
    return cache_folder() / "buckets" / scheme / rest.strip("/")


def address_of(path: Path) -> str | None:
    """What `path` stands in for, if anything."""
    if not path.is_relative_to(root := cache_folder() / "buckets"):
        return None
    scheme, *rest = path.relative_to(root).parts
    return f"{scheme}://{'/'.join(rest)}"


def shown(path: Path) -> str:
    """As the user wrote it."""
    return address_of(path) or str(path)


def fetch_file(path: Path, target: Path | None = None) -> bool:
    """Copies what `path` stands in for to it, or to `target`. Returns whether there was such a file."""
    if address_of(path) is None:
        return False
    target = target or path
    with _bucket(path) as (files, name):
        if not files.isfile(name):
            return False
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f"{target.name}.{os.getpid()}.partial")
        try:
            files.get_file(name, str(partial))
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    return True


def size_of(path: Path) -> int:
    """The bytes of the file that `path` stands in for, or 0 if there is none."""
    with _bucket(path) as (files, name):
        return files.size(name) if files.isfile(name) else 0


def listed(folder: Path, wanted: Callable[[str], bool], *, depth: int) -> list[Path]:
    """The stand-ins of the files in a bucket's folder whose names are `wanted`."""
    if address_of(folder) is None:
        return []
    with _bucket(folder) as (files, name):
        found = [folder / file.removeprefix(name).lstrip("/") for file in files.find(name, maxdepth=depth)]
    return [path for path in found if wanted(path.name)]


def publish_file(path: Path) -> None:
    """Copies a stand-in to its bucket. It does nothing to an ordinary path."""
    if address_of(path) is not None:
        with _bucket(path) as (files, name):
            files.put_file(str(path), name)


@contextlib.contextmanager
def _bucket(path: Path) -> Iterator[tuple[Any, str]]:
    fsspec = require("fsspec")
    if shown(path).startswith("gs://"):
        require("gcsfs")
    try:
        yield fsspec.url_to_fs(address_of(path), use_listings_cache=False)
    except Exception as error:  # each provider's client raises its own kinds
        raise DataError(
            f"Could not reach {address_of(path)}: {type(error).__name__}: {str(error)[:200]}. Check the "
            "address, and your credentials (gcloud auth application-default login)."
        ) from error
