"""Paths such as gs://bucket/folder. Each has a stand-in in the cache, which the rest of the code uses."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from input_pipeline.io.files import StrPath, cache_folder, replacing
from input_pipeline.io.packages import require
from input_pipeline.schema import DataError

_SECONDS_FOR_EARLY_TRIES, _SECONDS_FOR_LAST_TRY = (3, 6), 300  # a client would wait on a stall for ever


class UnreachableError(DataError):
    """A bucket refused, or did not answer. That says nothing of what it holds."""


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
    if address_of(path) is None or _file_entry(path) is None:
        return False
    target = target or path
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as partial, client(path) as (files, name):
        files.get_file(name, str(partial))
    return True


def read_file(path: Path) -> bytes | None:
    """A small file's content, from a disk or from its bucket; or None if there is no such file."""
    if address_of(path):
        return _ask(path, "cat_file")
    with contextlib.suppress(FileNotFoundError):
        return path.read_bytes()
    return None


def remove_file(path: Path) -> None:
    """From its bucket."""
    _ask(path, "rm_file")


def size_of(path: Path) -> int:
    """The bytes of the file that `path` stands in for, or 0 if there is none."""
    return (_file_entry(path) or {"size": 0})["size"]


def listed(folder: Path, wanted: Callable[[str], bool], *, depth: int) -> list[Path]:
    """The stand-ins of the files in a bucket's folder whose names are `wanted`."""
    found = []
    for name, is_folder in children(folder).items() if address_of(folder) and depth else ():
        if is_folder:
            found += listed(folder / name, wanted, depth=depth - 1)
        elif wanted(name):
            found.append(folder / name)
    return found


def names_in(folder: Path) -> list[str]:
    """What a folder holds, on a disk or in its bucket. It is empty only if that is known to be so."""
    if address_of(folder):
        return list(children(folder))
    try:
        return sorted(each.name for each in folder.iterdir())
    except FileNotFoundError:
        return []


def write_file(path: Path, content: bytes) -> None:
    """Whole or not at all, whoever else is writing it; for a stand-in, in its bucket too."""
    if address_of(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_bytes(content)
        publish_file(path, partial)  # first, so that a stand-in never holds what its bucket refused


def publish_file(path: Path, source: Path | None = None) -> None:
    """Copies a stand-in, or `source`, to what it stands in for. It does nothing to an ordinary path."""
    if address_of(path) is not None:
        with client(path) as (files, name):
            files.put_file(str(source or path), name)


def _file_entry(path: Path) -> dict[str, Any] | None:
    entry = _ask(path, "info")
    return entry if entry and entry["type"] == "file" else None


def children(folder: Path) -> dict[str, bool]:
    """Whether each is a folder. A bucket may list the folder itself among them."""
    with client(folder) as (_, own):
        entries = {each["name"].strip("/"): each["type"] for each in _ask(folder, "ls", detail=True) or ()}
    names = {name.rpartition("/")[2]: kind for name, kind in entries.items() if name != own.strip("/")}
    return {name: kind == "directory" for name, kind in sorted(names.items()) if name not in (".", "..")}


def _ask(path: Path, question: str, **options: Any) -> Any:
    """None only where the bucket says "not found". fsspec's `isfile` and `find` take a refusal for that."""
    with client(path) as (files, name), contextlib.suppress(FileNotFoundError):
        ask = functools.partial(getattr(files, question), name, **options)
        for seconds in _SECONDS_FOR_EARLY_TRIES if files.async_impl else ():
            with contextlib.suppress(require("fsspec").FSTimeoutError):
                return ask(timeout=seconds)
        return ask(timeout=_SECONDS_FOR_LAST_TRY) if files.async_impl else ask()
    return None


@contextlib.contextmanager
def client(path: Path) -> Iterator[tuple[Any, str]]:
    """fsspec's, and its name for `path`. What the block raises becomes an UnreachableError."""
    fsspec = require("fsspec")
    if shown(path).startswith("gs://"):
        require("gcsfs")
    try:
        yield fsspec.url_to_fs(address_of(path), use_listings_cache=False)
    except UnreachableError:
        raise
    except Exception as error:  # each provider's client raises its own kinds
        raise unreachable(path, error) from error


def unreachable(path: Path, error: BaseException) -> UnreachableError:
    return UnreachableError(
        f"Could not reach {address_of(path)}: {type(error).__name__}: {str(error)[:200]}. Check the "
        "address, and your credentials (gcloud auth application-default login)."
    )
