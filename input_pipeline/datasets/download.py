"""Fetching a publisher's files: checksummed, retried, and never kept unless whole."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import filelock

from input_pipeline.base import buckets
from input_pipeline.base.errors import DataError
from input_pipeline.base.folders import cache_folder
from input_pipeline.base.packages import require

_ATTEMPTS = 3
_FIRST_PAUSE_SECONDS = 0.5
_SILENCE_SECONDS = 5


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
    spare_folder(name).parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{spare_folder(name)}.lock"):
        for remote in remotes:
            target = folder / remote.filename
            if any(
                buckets.fetch_file(each / remote.filename, target) for each in (data_dir / name, data_dir)
            ):
                continue
            url = f"{mirror}/{name}/{remote.filename}" if mirror else remote.url
            fault = _fetch(url, remote.sha256, target)
            if fault:
                files = ", ".join(each.filename for each in remotes)
                publisher = remote.url.removesuffix(remote.filename)
                raise DataError(
                    f"{name} is not in {buckets.shown(data_dir)}, and downloading {url} failed: {fault}. "
                    f"Get {files} from {publisher} into {buckets.shown(data_dir / name)}, "
                    "or set data_dir to your copy."
                )


def _fetch(url: str, sha256: str, target: Path) -> str | None:
    """Returns what went wrong, if anything."""
    pooch, requests = require("pooch"), require("requests")
    pooch.get_logger().setLevel("WARNING")
    downloader = pooch.HTTPDownloader(progressbar=True, timeout=_SILENCE_SECONDS)
    target.parent.mkdir(parents=True, exist_ok=True)
    for attempt in range(_ATTEMPTS):
        time.sleep(attempt * _FIRST_PAUSE_SECONDS)
        try:
            pooch.retrieve(url, f"sha256:{sha256}", target.name, target.parent, downloader=downloader)
            return None
        except requests.Timeout:  # waiting again would only delay the message
            return f"no answer in {_SILENCE_SECONDS} seconds"
        except requests.HTTPError as error:
            status = error.response.status_code if error.response is not None else 500
            fault = f"HTTP status {status}"
            if status < 500 and status != 429:
                break
        except (requests.exceptions.InvalidSchema, requests.exceptions.MissingSchema):
            return "the address must start with http:// or https://"
        except requests.RequestException:
            fault = "the connection failed or was cut off"
        except ValueError:
            fault = "what arrived does not match the publisher's checksum"
    return fault
