"""Fetching a publisher's files: checksummed, retried, and never kept unless whole."""

import hashlib
import os
import shutil
import time
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

import filelock

from input_pipeline.io import buckets
from input_pipeline.io.files import cache_folder, replacing
from input_pipeline.io.packages import require
from input_pipeline.io.resources import progress_bar
from input_pipeline.schema import DataError

# Getting one file over HTTP: patiently while bytes come, and from where the last try stopped.


_CONNECT_SECONDS = 5
# A server that has sent nothing yet may be no server at all. One that has is worth waiting for.
_SILENCE_SECONDS, _PATIENT_SILENCE_SECONDS = 20, 60
_TRIES, _PATIENT_TRIES = 3, 8  # in a row that bring nothing new
_FIRST_PAUSE_SECONDS = 0.5  # it doubles
_BYTES_PER_READ = 1 << 20


class FetchError(Exception):
    """It says what went wrong. `passing` is whether another try could do better."""

    def __init__(self, fault: str, *, passing: bool = True) -> None:
        super().__init__(fault)
        self.passing = passing


def fetch(url: str, sha256: str, partial: Path) -> None:
    """Makes `partial` the whole file. If that fails, it keeps what has arrived, for the next call."""
    partial.touch()
    at_first = most = partial.stat().st_size
    failures, silence, tries = 0, _SILENCE_SECONDS, _TRIES
    while True:
        try:
            return _check(partial, sha256, _get_rest(url, partial, silence))
        except FetchError as error:
            if (size := partial.stat().st_size) > most:
                failures, most, silence, tries = 0, size, _PATIENT_SILENCE_SECONDS, _PATIENT_TRIES
            else:
                failures += 1
            if failures >= tries or (most == at_first and not error.passing):
                raise
        time.sleep(_FIRST_PAUSE_SECONDS * (2**failures - 1))


def _check(partial: Path, sha256: str, total: int | None) -> None:
    """What does not match is thrown away only once the server has said that there is no more."""
    if total and partial.stat().st_size < total:
        raise FetchError("the answer was cut off")
    with partial.open("r+b") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
            if total is not None:
                file.truncate(0)
            raise FetchError("what arrived does not match the publisher's checksum")


def _get_rest(url: str, partial: Path, silence: float) -> int | None:
    """Returns the whole file's size, if the server says."""
    requests, faults, start = require("requests"), require("urllib3").exceptions, partial.stat().st_size
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    try:
        with requests.get(url, headers=headers, stream=True, timeout=(_CONNECT_SECONDS, silence)) as answer:
            if (status := answer.status_code) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return start
            if not answer.ok:
                raise FetchError(f"HTTP status {status}", passing=status >= 500 or status in (408, 429))
            if status == HTTPStatus.PARTIAL_CONTENT:
                said = answer.headers.get("Content-Range", "").rpartition("/")[2]
                size = int(said) if said.isdecimal() else None
            elif (size := answer.raw.length_remaining) is not None and size < start:
                raise FetchError("the answer is shorter than what has arrived, so it is not the file")
            else:
                start = 0  # a server may ignore the range
            bar = progress_bar(url.rpartition("/")[2], size, unit="B", unit_scale=True, initial=start)
            with bar, partial.open("ab" if start else "wb") as file:
                while data := answer.raw.read1(_BYTES_PER_READ):
                    bar.update(file.write(data))
            return size
    except requests.ConnectTimeout:
        raise FetchError(f"no answer in {_CONNECT_SECONDS} seconds", passing=False) from None
    except (requests.Timeout, faults.TimeoutError):
        raise FetchError(f"no answer in {silence} seconds", passing=False) from None
    except (requests.exceptions.InvalidSchema, requests.exceptions.MissingSchema):
        raise FetchError("the address must start with http:// or https://", passing=False) from None
    except (requests.RequestException, faults.HTTPError):
        raise FetchError("the connection failed or was cut off") from None


# Fetching a publisher's files: checksummed, retried, and never kept unless whole.


class Remote(NamedTuple):
    url: str
    sha256: str

    @property
    def filename(self) -> str:
        return self.url.rsplit("/", 1)[1]


def spare_folder(name: str) -> Path:
    """Takes the downloads when `data_dir` is read-only."""
    return cache_folder() / "downloads" / name


def download_folder(wanted: Path, name: str) -> Path:
    nearest = next(each for each in (wanted, *wanted.parents) if each.exists())
    return wanted if nearest.is_dir() and os.access(nearest, os.W_OK) else spare_folder(name)


def download(name: str, remotes: Sequence[Remote], data_dir: Path) -> None:
    """Downloads into `data_dir/name`, from `$INPUT_PIPELINE_MIRROR/name/` if that is set."""
    mirror = os.environ.get("INPUT_PIPELINE_MIRROR", "").rstrip("/")
    folder = download_folder(data_dir / name, name)
    (unfinished := spare_folder("unfinished")).mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{spare_folder(name)}.lock"):
        for remote in remotes:
            target = folder / remote.filename
            if any(
                buckets.fetch_file(each / remote.filename, target) for each in (data_dir / name, data_dir)
            ):
                continue
            url = f"{mirror}/{name}/{remote.filename}" if mirror else remote.url
            try:
                fetch(url, remote.sha256, arrived := unfinished / remote.sha256)
            except FetchError as fault:
                files = ", ".join(each.filename for each in remotes)
                publisher = remote.url.removesuffix(remote.filename)
                raise DataError(
                    f"{name} is not in {buckets.shown(data_dir)}, and downloading {url} failed: {fault}. "
                    f"Get {files} from {publisher} into {buckets.shown(data_dir / name)}, "
                    f"or set data_dir to your copy.{_kept(arrived)}"
                ) from None
            folder.mkdir(parents=True, exist_ok=True)
            with replacing(target) as partial:
                shutil.move(arrived, partial)


def _kept(arrived: Path) -> str:
    if size := arrived.exists() and arrived.stat().st_size:
        return f" The next try goes on from the {size:,} bytes that have arrived."
    arrived.unlink(missing_ok=True)
    return ""
