"""Lets the rest of the library treat addresses such as gs://bucket/folder as paths.

Each address has a stand-in: a local path in the cache, which holds any local copies of its objects. Other
code passes stand-ins around as ordinary paths, and these functions turn them into requests to the bucket.

Only a "not found" answer counts as absence. A refusal or a timeout raises `UnreachableError`.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from input_pipeline.io.files import StrPath, cache_folder, replacing
from input_pipeline.io.packages import require
from input_pipeline.schema import DataError

# In seconds. Without a timeout, a client would wait for a stalled request forever.
_EARLY_TIMEOUTS, _LAST_TIMEOUT = (3, 6), 300


class UnreachableError(DataError):
    """A bucket refused a request or did not answer. This says nothing about what the bucket holds."""


def local_path(path: StrPath) -> Path:
    """Returns the absolute form of a local path, or the stand-in for an address.

    Args:
        path: A local path, or an address such as "gs://bucket/folder". Nothing is downloaded.

    Raises:
        ValueError: If the address is malformed.
    """
    scheme, is_address, rest = os.fspath(path).partition("://")
    if not is_address and scheme.startswith(("gs:/", "s3:/")):
        raise ValueError(f"{path} lacks a slash. Write it like gs://bucket/folder, as a str: Path drops one.")
    if not is_address:
        return Path(path).expanduser().resolve()
    if not rest.strip("/") or ".." in rest.split("/"):
        raise ValueError(f"Cannot read the address {path}. Write it like gs://bucket/folder, with no '..'.")
    return cache_folder() / "buckets" / scheme / rest.strip("/")


def address_of(path: Path) -> str | None:
    """Returns the address that a stand-in represents, or None for an ordinary path."""
    root = cache_folder() / "buckets"
    if not path.is_relative_to(root):
        return None
    scheme, *rest = path.relative_to(root).parts
    return f"{scheme}://{'/'.join(rest)}"


def shown(path: Path) -> str:
    """Returns the path for use in a message: a stand-in's address, or else the path itself."""
    return address_of(path) or str(path)


def fetch_file(path: Path, target: Path | None = None) -> bool:
    """Downloads a remote object.

    Args:
        path: The object's stand-in.
        target: Where to put the copy. The default is `path`.

    Returns:
        Whether it was downloaded. That is False if there is no such object, or if `path` is an ordinary path.
    """
    if address_of(path) is None or _object_info(path) is None:
        return False
    target = target or path
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as partial, client(path) as (filesystem, name):
        filesystem.get_file(name, str(partial))
    return True


def publish_file(path: Path, source: Path | None = None) -> None:
    """Uploads a local file.

    Args:
        path: The stand-in of the object to write. If it is an ordinary path, nothing happens.
        source: The file to upload. The default is `path`.
    """
    if address_of(path) is not None:
        with client(path) as (filesystem, name):
            filesystem.put_file(str(source or path), name)


def read_file(path: Path) -> bytes | None:
    """Returns the content of a small local file or remote object, or None if it does not exist."""
    if address_of(path):
        return _call(path, "cat_file")
    with contextlib.suppress(FileNotFoundError):
        return path.read_bytes()
    return None


def write_file(path: Path, content: bytes) -> None:
    """Writes a file completely or not at all, even if others are writing it. A stand-in is uploaded too."""
    if address_of(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_bytes(content)
        publish_file(path, partial)  # Upload first, so that a stand-in never holds what its bucket refused.


def remove_file(path: Path) -> None:
    """Deletes the remote object."""
    _call(path, "rm_file")


def size_of(path: Path) -> int:
    """Returns the size of the remote object in bytes, or 0 if it does not exist."""
    info = _object_info(path)
    return info["size"] if info else 0


def names_in(folder: Path) -> list[str]:
    """Returns the sorted names in a local or remote folder. A folder that does not exist has none."""
    if address_of(folder):
        return list(children(folder))
    try:
        return sorted(each.name for each in folder.iterdir())
    except FileNotFoundError:
        return []


def children(folder: Path) -> dict[str, bool]:
    """Returns the sorted names in a remote folder, each mapped to whether it is a folder."""
    with client(folder) as (_, prefix):
        types = {each["name"].strip("/"): each["type"] for each in _call(folder, "ls", detail=True) or ()}
    types.pop(prefix.strip("/"), None)  # A bucket may list the folder itself.
    is_folder = {key.rpartition("/")[2]: value == "directory" for key, value in types.items()}
    return {name: is_folder[name] for name in sorted(is_folder) if name not in (".", "..")}


def listed(folder: Path, wanted: Callable[[str], bool], *, depth: int) -> list[Path]:
    """Finds objects in a remote folder.

    Args:
        folder: The folder's stand-in. An ordinary path gives no results.
        wanted: Returns whether to include the object with a given name.
        depth: How many levels to search. 1 searches only the folder itself.

    Returns:
        The stand-ins of the objects.
    """
    if not (address_of(folder) and depth):
        return []
    found = []
    for name, is_folder in children(folder).items():
        if is_folder:
            found += listed(folder / name, wanted, depth=depth - 1)
        elif wanted(name):
            found.append(folder / name)
    return found


@contextlib.contextmanager
def client(path: Path) -> Iterator[tuple[Any, str]]:
    """Yields fsspec's file system and its name for `path`. Errors in the block become UnreachableError."""
    fsspec = require("fsspec")
    if shown(path).startswith("gs://"):
        require("gcsfs")
    try:
        yield fsspec.url_to_fs(address_of(path), use_listings_cache=False)
    except UnreachableError:
        raise
    except Exception as error:  # Each provider's client raises its own exception types.
        raise unreachable(path, error) from error


def unreachable(path: Path, error: BaseException) -> UnreachableError:
    """Builds the error for a request that failed with `error`."""
    return UnreachableError(
        f"Could not reach {address_of(path)}: {type(error).__name__}: {str(error)[:200]}. Check the "
        "address, and your credentials (gcloud auth application-default login)."
    )


def _object_info(path: Path) -> dict[str, Any] | None:
    info = _call(path, "info")
    return info if info and info["type"] == "file" else None


def _call(path: Path, method: str, **options: Any) -> Any:
    """Calls a file system's method on a stand-in, and returns None only if the bucket says "not found".

    fsspec's own `isfile` and `find` are avoided, because they treat a refusal as absence.
    """
    with client(path) as (filesystem, name), contextlib.suppress(FileNotFoundError):
        call = functools.partial(getattr(filesystem, method), name, **options)
        if not filesystem.async_impl:
            return call()
        for seconds in _EARLY_TIMEOUTS:
            with contextlib.suppress(require("fsspec").FSTimeoutError):
                return call(timeout=seconds)
        return call(timeout=_LAST_TIMEOUT)
    return None
