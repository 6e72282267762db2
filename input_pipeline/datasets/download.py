"""Fetching a publisher's files: checksummed, retried, and never kept unless whole."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import filelock

from input_pipeline.base import buckets
from input_pipeline.base.errors import DataError
from input_pipeline.base.folders import cache_folder
from input_pipeline.base.writing import replacing
from input_pipeline.datasets.fetching import FetchError, fetch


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
