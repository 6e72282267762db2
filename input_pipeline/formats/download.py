"""CIFAR, MNIST and Fashion-MNIST are downloaded if they are not in `data_dir`.

A file is put in `data_dir/NAME/` only when it is complete and matches the publisher's checksum. If `data_dir`
is read-only, the file goes into the cache instead.

| Environment variable | Sets | Default |
|---|---|---|
| `TFDS_DATA_DIR` | The default `data_dir` | `~/tensorflow_datasets` |
| `INPUT_PIPELINE_CACHE` | The folder of the cache | The user's cache folder |
| `INPUT_PIPELINE_MIRROR` | A server to download from, as `MIRROR/NAME/FILE` | The publisher |

The cache holds copies of your data, so its subfolders are accessible only to you (mode 700). To share
prepared data, use `python -m input_pipeline prepare --out`.

**Retries.** An interrupted download resumes where it stopped, even in a later run. Once some bytes have
arrived, it waits up to a minute for a stalled connection, and retries until ten minutes pass without
progress.

Until the first bytes arrive, it gives up sooner, because the machine may have no network: after 5 seconds
without a connection, 20 seconds without a response, or three other failures. The exception is HTTP status
429, which is retried for ten minutes.
"""

import hashlib
import os
import shutil
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

import filelock

from input_pipeline.io.files import cache_folder, replacing
from input_pipeline.io.packages import require
from input_pipeline.io.paths import AnyPath, download_file, local_folder
from input_pipeline.io.resources import progress_bar, sleep
from input_pipeline.io.retry import Retries, WrongBytesError, status_of
from input_pipeline.schema import DataError

_CONNECT_SECONDS = 5
# A server that has sent nothing yet may not exist. One that has sent something gets more patience.
_SILENCE_SECONDS, _PATIENT_SILENCE_SECONDS = 20, 60
_BYTES_PER_READ = 1 << 20


class Remote(NamedTuple):
    """A file to download, with its checksum."""

    url: str
    sha256: str

    @property
    def filename(self) -> str:
        return self.url.rsplit("/", 1)[1]


class _FetchError(Exception):
    """One attempt failed.

    Attributes:
        status: The response's HTTP status, if that is the cause.
        is_worth_retrying: False where a server that has sent nothing yet should not get another try.
    """

    def __init__(self, reason: str, *, status: int | None = None, is_worth_retrying: bool = True) -> None:
        super().__init__(reason)
        self.status, self.is_worth_retrying = status, is_worth_retrying


def download(name: str, remotes: Sequence[Remote], data_dir: AnyPath) -> None:
    """Downloads a data set's files into `data_dir/name`, or into the cache if that is read-only.

    The files come from `$INPUT_PIPELINE_MIRROR/name/` if that variable is set. If `data_dir` is in a bucket
    that already has a file, it is copied from there.

    Raises:
        DataError: If a file cannot be downloaded. The message says where to put it by hand.
    """
    mirror = os.environ.get("INPUT_PIPELINE_MIRROR", "").rstrip("/")
    folder = download_folder(local_folder(data_dir) / name, name)
    unfinished = spare_folder("unfinished")
    unfinished.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{spare_folder(name)}.lock"):
        for remote in remotes:
            target, arrived = folder / remote.filename, unfinished / remote.sha256
            in_bucket = [] if isinstance(data_dir, Path) else [data_dir / name, data_dir]
            if any(download_file(each / remote.filename, target) for each in in_bucket):
                continue
            url = f"{mirror}/{name}/{remote.filename}" if mirror else remote.url
            try:
                _fetch(url, remote.sha256, arrived)
            except (_FetchError, WrongBytesError) as error:
                files = ", ".join(each.filename for each in remotes)
                publisher = remote.url.removesuffix(remote.filename)
                message = (
                    f"{name} is not in {data_dir}, and downloading {url} failed: {error}. Get {files} from "
                    f"{publisher} into {data_dir / name}, or set data_dir to your copy."
                )
                if arrived.exists() and (size := arrived.stat().st_size):
                    message += f" The next try goes on from the {size:,} bytes that have arrived."
                else:
                    arrived.unlink(missing_ok=True)
                raise DataError(message) from None
            folder.mkdir(parents=True, exist_ok=True)
            with replacing(target) as partial:
                shutil.move(arrived, partial)


def download_folder(wanted: Path, name: str) -> Path:
    """Returns `wanted` if it can be written or created, and otherwise the data set's `spare_folder`."""
    nearest = next(each for each in (wanted, *wanted.parents) if each.exists())
    return wanted if nearest.is_dir() and os.access(nearest, os.W_OK) else spare_folder(name)


def spare_folder(name: str) -> Path:
    """Returns the folder in the cache that takes a data set's downloads when `data_dir` is read-only."""
    return cache_folder("downloads") / name


def _fetch(url: str, sha256: str, partial: Path) -> None:
    """Completes the file `partial`. If that fails, the bytes that have arrived stay for the next call."""
    partial.touch()
    initial_size = largest_size = partial.stat().st_size
    retries = Retries(url)
    while True:
        silence = _PATIENT_SILENCE_SECONDS if largest_size > initial_size else _SILENCE_SECONDS
        try:
            return _check_complete(partial, sha256, _append_rest(url, partial, silence))
        except (_FetchError, WrongBytesError) as error:
            if (size := partial.stat().st_size) > largest_size:
                retries, largest_size = Retries(url), size
            has_sent = largest_size > initial_size
            # A proxy that has no network answers 503, so only a 429 shows that a silent server exists.
            pause = retries.pause_after(
                error, is_patient=has_sent or status_of(error) == HTTPStatus.TOO_MANY_REQUESTS
            )
            if pause is None or not (has_sent or getattr(error, "is_worth_retrying", True)):
                raise
        sleep(pause)


def _check_complete(partial: Path, sha256: str, total: int | None) -> None:
    """Raises unless the file is whole. Wrong bytes are discarded only if the server said that was all."""
    if total and partial.stat().st_size < total:
        raise _FetchError("the response was cut off")
    with partial.open("r+b") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
            if total is not None:
                file.truncate(0)
            raise WrongBytesError("what arrived does not match the publisher's checksum")


def _append_rest(url: str, partial: Path, silence: float) -> int | None:
    """Requests the bytes that `partial` lacks. Returns the whole file's size if the server states it."""
    requests, urllib3_errors = require("requests"), require("urllib3").exceptions
    start = partial.stat().st_size
    headers = {"Accept-Encoding": "identity"}
    if start:
        headers["Range"] = f"bytes={start}-"
    try:
        with requests.get(url, headers=headers, stream=True, timeout=(_CONNECT_SECONDS, silence)) as response:
            status = response.status_code
            if status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return start
            if not response.ok:
                raise _FetchError(f"HTTP status {status}", status=status)
            if status == HTTPStatus.PARTIAL_CONTENT:
                stated = response.headers.get("Content-Range", "").rpartition("/")[2]
                size = int(stated) if stated.isdecimal() else None
            else:
                size = response.raw.length_remaining
                if size is not None and size < start:
                    raise WrongBytesError(
                        "the response is shorter than what has arrived, so it is not the file"
                    )
                start = 0  # A server may ignore the range, and send the whole file.
            bar = progress_bar(url.rpartition("/")[2], size, unit="B", unit_scale=True, initial=start)
            with bar, partial.open("ab" if start else "wb") as file:
                while data := response.raw.read1(_BYTES_PER_READ):
                    bar.update(file.write(data))
            return size
    except requests.ConnectTimeout:
        raise _FetchError(f"no answer in {_CONNECT_SECONDS} seconds", is_worth_retrying=False) from None
    except (requests.Timeout, urllib3_errors.TimeoutError):
        raise _FetchError(f"no answer in {silence} seconds", is_worth_retrying=False) from None
    except (requests.exceptions.InvalidSchema, requests.exceptions.MissingSchema):
        raise _FetchError(
            "the address must start with http:// or https://", is_worth_retrying=False
        ) from None
    except (requests.RequestException, urllib3_errors.HTTPError):
        raise _FetchError("the connection failed or was cut off") from None
