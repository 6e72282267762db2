"""A saved store can be in a bucket or on a web server. Give its address wherever you would give its path.

| Address | Install | Credentials |
|---|---|---|
| `gs://bucket/folder` | Nothing more | A VM's own, or `gcloud auth application-default login` |
| `s3://bucket/folder` | `pip install '.[s3]'` | The usual AWS variables, profiles or roles |
| `az://container/folder` | `pip install '.[azure]'` | A connection string, or an account name and a login |
| `https://host/folder` | Nothing more | None. It is read-only |
| `hf://datasets/user/name`, `memory://` and others | fsspec's client for the scheme | The client's own |

- **Cloud Storage** uses Google's application default credentials.
- **S3.** Set `AWS_ENDPOINT_URL` to use another service, such as MinIO or R2.
- **Azure.** Set `AZURE_STORAGE_CONNECTION_STRING`. Or set `AZURE_STORAGE_ACCOUNT_NAME`, and use a key, a SAS
  token or `az login`.
- **Web servers.** Streaming needs a server that answers range requests, which `python -m http.server` does
  not. The server does not have to list its folders. `load` asks it for `SPLIT/manifest.json` for the split
  that you name, and for `train`, `training`, `val`, `valid`, `validation`, `test` and `testing`.

A workdir must be on a disk or at a `gs://` address, wherever the data is.

**Clients.** fsspec's client for the scheme finds the credentials, lists folders, writes files and reads small
files. fsspec's settings therefore apply, such as `FSSPEC_S3_ANON=true` for a public bucket.

For the first four schemes, obstore reads the byte ranges of shards, with the same endpoint and credentials.
fsspec's client reads them instead in a forked process, and for a bucket that needs a setting that only fsspec
has, such as requester pays. It uses more CPU, and has its own limit on connections.
"""

# A local path is a `pathlib.Path`. An address is a `upath.UPath`, which has the same methods. Use those
# methods only to build paths, and use the functions here to reach a bucket. They follow the retry policy, and
# treat only a "not found" answer as absence. Any other failure raises `UnreachableError`.

import asyncio
import contextlib
import errno
import functools
import itertools
import os
import re
from collections.abc import Callable
from concurrent.futures import CancelledError
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Union

from input_pipeline.io.files import DISK_FULL, StrPath, cache_folder, replacing, temporary_path
from input_pipeline.io.packages import require
from input_pipeline.io.retry import Failure, Retries, describe, status_of, with_retries
from input_pipeline.schema import DataError

if TYPE_CHECKING:
    from upath import UPath

T = TypeVar("T")
AnyPath: TypeAlias = Union[Path, "UPath"]
PathOrAddress: TypeAlias = Union[StrPath, "UPath"]

# For each scheme, the module of its fsspec client.
CLIENTS = {
    **dict.fromkeys(["gs", "gcs"], "gcsfs"),
    **dict.fromkeys(["s3", "s3a"], "s3fs"),
    **dict.fromkeys(["az", "abfs", "abfss"], "adlfs"),
    **dict.fromkeys(["http", "https"], "aiohttp"),
    "hf": "huggingface_hub",
}
_CREDENTIALS = {
    "gcsfs": "your credentials (gcloud auth application-default login)",
    "s3fs": "your credentials (aws configure, or AWS_PROFILE)",
    "adlfs": "your credentials (AZURE_STORAGE_ACCOUNT_NAME, and az login)",
    "aiohttp": "that the server lets you read it",
    "huggingface_hub": "your token (hf auth login, or HF_TOKEN)",
}
_SCHEMES = "|".join([*CLIENTS, "memory"])
_MISTYPED_ADDRESS = re.compile(rf"\s+\w+://|({_SCHEMES})(//|:(?!//))")
# In seconds, for the first tries of a small read and for the later ones. A stalled request would never end.
_EARLY_TIMEOUTS, _LAST_TIMEOUT = (3, 6), 300

_have_answered: set[str] = set()  # These buckets and hosts exist, so a failed connection is temporary.


class UnreachableError(DataError):
    """A bucket refused a request or did not answer. This says nothing about what the bucket holds."""


def as_path(path: PathOrAddress) -> AnyPath:
    """Returns an absolute `pathlib.Path` for a local path, and a `upath.UPath` for an address.

    `AnyPath` is the type of either result.

    Args:
        path: A local path, or an address such as `"gs://bucket/folder"`. No request is made.

    Raises:
        ValueError: If the address is malformed, or fsspec has no client for its scheme.
        DataError: If a package that addresses need is not installed.
    """
    if hasattr(path, "storage_options"):
        return path  # type: ignore[return-value]
    if is_mistyped_address(os.fspath(path)):
        raise ValueError(
            f"{os.fspath(path)!r} looks like a mistyped address. Write it like gs://bucket/folder, and as a "
            "str: as a Path, it lacks a slash. For a local folder of that name, put ./ before it."
        )
    scheme, is_address, rest = os.fspath(path).partition("://")
    if not is_address:
        return Path(path).expanduser().resolve()
    if not rest.strip("/") or ".." in rest.split("/"):
        raise ValueError(f"Cannot read the address {path}. Write it like gs://bucket/folder, with no '..'.")
    path_type = require("upath").UPath
    try:
        return path_type(f"{scheme.lower()}://{re.sub('/+', '/', rest).rstrip('/')}")
    except (ValueError, ImportError) as error:
        raise ValueError(
            f"Cannot read the address {path}: {error}. Give gs://, s3://, az://, https:// or another scheme "
            "that fsspec has a client for."
        ) from None


def _as_path_unresolved(path: PathOrAddress) -> AnyPath:
    """Calls `as_path`, except that a `Path` is returned as it is, without following its links."""
    return path if isinstance(path, Path) else as_path(path)


def is_mistyped_address(text: str) -> bool:
    """Returns whether the text is nearly an address, such as "gs:/bucket" with one slash."""
    return bool(_MISTYPED_ADDRESS.match(text))


def is_remote(path: AnyPath) -> bool:
    return not isinstance(path, Path)


def local_folder(folder: AnyPath) -> Path:
    """Returns where this host keeps copies of a remote folder's files. For a local folder, that is itself."""
    if isinstance(folder, Path):
        return folder
    host = folder.storage_options.get("host") or folder.storage_options.get("account_name") or ""
    return cache_folder("buckets") / folder.protocol / host / str(folder).partition("://")[2].strip("/")


def read_file(path: PathOrAddress) -> bytes | None:
    """Returns the content of a small file, or None if it does not exist.

    In a bucket, only a "not found" answer gives None.

    Args:
        path: A file on a disk or in a bucket.

    Raises:
        DataError: If the bucket refuses the request, or still does not answer after the retries.
    """
    path = _as_path_unresolved(path)
    if isinstance(path, Path):
        with contextlib.suppress(FileNotFoundError):
            return path.read_bytes()
        return None
    return _read(path, "cat_file")


def write_file(path: PathOrAddress, content: bytes, *, replace: bool = True) -> None:
    """Writes a file completely or not at all, even if other processes are writing it too.

    Args:
        path: A file on a disk or in a bucket. Its folder is created if necessary.
        content: The bytes to write.
        replace: Whether to replace a file that already exists.

    Raises:
        FileExistsError: If the file exists and `replace` is False.
        DataError: If the bucket refuses the request, or still does not answer after the retries.
    """
    if not isinstance(content, bytes):
        raise TypeError(f"write_file takes bytes, not {type(content).__name__}.")
    target = _as_path_unresolved(path)
    if not isinstance(target, Path):
        mode = {} if replace else {"mode": "create"}
        _write(target, lambda filesystem: filesystem.pipe_file(target.path, content, **mode))
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) if replace else temporary_path(target.parent) as partial:
        partial.write_bytes(content)
        if not replace:
            os.link(partial, target)


def _write(path: "UPath", call: Callable[[Any], object]) -> None:
    if path.protocol in ("http", "https"):
        raise ValueError(
            f"{path} can only be read. Write to a disk or a bucket, and serve the files from there."
        )
    request(path, call)


def upload_file(file: Path, path: "UPath") -> None:
    """Copies a local file of any size to a bucket."""
    _write(path, lambda filesystem: filesystem.put_file(str(file), path.path))


def download_file(path: "UPath", file: Path) -> bool:
    """Copies an object of any size to a local file, and returns False if there is no such object."""
    if size_of(path) is None:
        return False
    file.parent.mkdir(parents=True, exist_ok=True)
    with replacing(file) as partial:
        request(path, lambda filesystem: filesystem.get_file(path.path, str(partial)))
    return True


def remove_file(path: PathOrAddress) -> None:
    """Deletes a file, if it exists.

    Args:
        path: A file on a disk or in a bucket.

    Raises:
        DataError: If the bucket refuses the request, or still does not answer after the retries.
    """
    target = _as_path_unresolved(path)
    if isinstance(target, Path):
        target.unlink(missing_ok=True)
    else:
        request(target, lambda filesystem: filesystem.rm_file(target.path), may_be_absent=True)


def size_of(path: AnyPath) -> int | None:
    """Returns the size of a file or an object in bytes, or None if it does not exist."""
    if isinstance(path, Path):
        return path.stat().st_size if path.is_file() else None
    info = _read(path, "info")
    return info["size"] if info and info["type"] == "file" else None


def names_in(folder: PathOrAddress) -> list[str]:
    """Returns the sorted names of the files and folders in a folder, or an empty list if it does not exist.

    Args:
        folder: A folder on a disk or in a bucket.

    Raises:
        DataError: If the bucket refuses the request, or still does not answer after the retries.
    """
    folder = _as_path_unresolved(folder)
    if not isinstance(folder, Path):
        return list(children(folder))
    try:
        return sorted(each.name for each in folder.iterdir())
    except FileNotFoundError:
        return []


def children(folder: "UPath") -> dict[str, bool]:
    """Returns the sorted names in a remote folder, each mapped to whether it is a folder."""
    types = {each["name"].strip("/"): each["type"] for each in _read(folder, "ls", detail=True) or ()}
    types.pop(folder.path.strip("/"), None)  # A bucket may list the folder itself.
    is_folder = {key.rpartition("/")[2]: value == "directory" for key, value in types.items()}
    return {name: is_folder[name] for name in sorted(is_folder) if name not in (".", "..")}


def filesystem_of(path: "UPath") -> Any:
    """Returns fsspec's client for a path. `path.fs` would cache listings, and does not survive a fork."""
    if path.protocol in CLIENTS:
        require(CLIENTS[path.protocol])
    options = {**path.storage_options, "use_listings_cache": False}
    return require("fsspec").filesystem(path.protocol, **options)


def request(path: "UPath", call: Callable[[Any], T], *, may_be_absent: bool = False) -> T | None:
    """Calls a function of the path's file system, under the retry policy.

    Args:
        path: The object or folder that the call is about.
        call: Makes one try.
        may_be_absent: Whether a "not found" answer gives None, instead of an error.

    Raises:
        UnreachableError: If the policy gives up.
    """
    host = f"{path.protocol}://{path.anchor}"

    def try_once() -> T | None:
        try:
            return call(filesystem_of(path))
        except FileNotFoundError as error:
            is_absent = Failure.of(error) is Failure.REFUSED and status_of(error) in (None, 404)
            if may_be_absent and is_absent:
                return None
            raise

    def is_patient(error: Exception) -> bool:
        is_local = getattr(error, "errno", None) in (*DISK_FULL, errno.EROFS)
        return not is_local and (host in _have_answered or Failure.of(error) is Failure.BUSY)

    if path.protocol in CLIENTS:
        require(CLIENTS[path.protocol])
    try:
        result = with_retries(try_once, path, is_patient=is_patient)
    except (FileExistsError, CancelledError):
        raise
    except Exception as error:  # Each provider's client raises its own exception types.
        if getattr(error, "errno", None) in DISK_FULL:
            raise
        raise unreachable(path, error) from error
    _have_answered.add(host)
    return result


def _read(path: "UPath", method: str, **options: Any) -> Any:
    """Calls a file system's method that reads a little, and returns None only if the answer is "not found".

    fsspec's own `isfile` and `find` are avoided, because they treat a refusal as absence.
    """
    timeouts = itertools.chain(_EARLY_TIMEOUTS, itertools.repeat(_LAST_TIMEOUT))

    def call(filesystem: Any) -> Any:
        timeout = {"timeout": next(timeouts)} if filesystem.async_impl else {}
        return getattr(filesystem, method)(path.path, **options, **timeout)

    return request(path, call, may_be_absent=True)


def unreachable(path: "UPath", error: BaseException) -> UnreachableError:
    """Builds the error for a request that the retry policy gave up on, with advice that fits the cause."""
    failure = Failure.of(error)
    credentials = _CREDENTIALS.get(CLIENTS.get(path.protocol, ""), "your credentials")
    if failure is Failure.BUSY:
        advice = "The service stayed busy. Run it again later"
        if status_of(error) in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
            advice += ". The order 'blocks' makes far fewer requests than the others do"
    elif failure is Failure.REFUSED:
        advice = f"Check the address, and {credentials}"
    elif f"{path.protocol}://{path.anchor}" in _have_answered:
        advice = "Check the network, and run it again"
    else:
        advice = f"Check the address, the network, and {credentials}"
    return UnreachableError(f"Could not reach {path}: {describe(error)}. {advice}.")


@functools.cache
def make_gcsfs_patient() -> None:
    """Applies this library's retry policy to other libraries' gcsfs clients, such as Orbax's.

    Their requests to a `gs://` bucket are then retried for ten minutes while the service is busy. This also
    turns off their cache of listings, which would hide what other hosts have written. Call it before you
    create a checkpoint manager.
    """
    fsspec, base = require("fsspec"), require("gcsfs").GCSFileSystem

    class PatientFileSystem(base):  # type: ignore[misc, valid-type]
        async def _request(self, *arguments: Any, **options: Any) -> Any:
            retries = Retries("Cloud Storage")
            while True:
                try:
                    return await super()._request(*arguments, **options)
                except Exception as error:
                    pause = retries.pause_after(error) if Failure.of(error) is Failure.BUSY else None
                    if pause is None:
                        raise
                await asyncio.sleep(pause)

    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    # etils asks for "gcs". Our own requests ask for "gs", and already follow the policy.
    fsspec.register_implementation("gcs", PatientFileSystem, clobber=True)
