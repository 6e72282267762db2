"""Copying a store's files from its bucket to this machine."""

import collections
import contextlib
import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any

from input_pipeline.base import buckets
from input_pipeline.base.parallel import in_threads, ranges
from input_pipeline.base.writing import put_in_place, unfinished_name
from input_pipeline.stores.manifest import MANIFEST, SIGNS_OF_DAMAGE, parsed
from input_pipeline.stores.remote.fetching import (
    MOST_BYTES_PER_REQUEST,
    Fetcher,
    Job,
    WrongBytesError,
    missing,
)
from input_pipeline.stores.shards import is_intact

_TRIES, _REQUESTS_PER_FILE = 4, 8


def manifest_text(folder: Path) -> bytes | None:
    """The bucket's. One that looks damaged is asked for again, as that may have happened on its way."""
    for _ in range(_TRIES):
        text = buckets.read_file(folder / MANIFEST)
        with contextlib.suppress(*SIGNS_OF_DAMAGE):
            if text is None or parsed(text, buckets.shown(folder)):
                break
    return text


def sizes_of(folder: Path, names: Sequence[str]) -> list[int]:
    sizes = list(in_threads(functools.partial(buckets.size_of, folder / name) for name in names))
    for name in (name for name, size in zip(names, sizes, strict=True) if not size):
        raise missing(folder / name)
    return sizes


def copy_files(folder: Path, entries: Sequence[Mapping[str, Any]], target: Path) -> None:
    """Each is checked before it gets its name in `target`."""
    fetcher = Fetcher(folder)

    def copy(entry: Mapping[str, Any]) -> None:
        with unfinished_name(target) as partial:
            for _ in range(_TRIES):
                with partial.open("wb") as file:
                    _receive(fetcher, entry["file"], entry["bytes"], file)
                if is_intact(partial, entry):
                    return put_in_place(partial, target / entry["file"])
        fault = f"{buckets.shown(folder / entry['file'])} is damaged: it does not match its checksum."
        raise WrongBytesError(f"{fault} Save or copy the store again.")

    list(in_threads(functools.partial(copy, entry) for entry in entries))


def _receive(fetcher: Fetcher, name: str, size: int, file: IO[bytes]) -> None:
    started = collections.deque[Job]()

    def write_first() -> memoryview:
        (job := started.popleft()).done.result()
        file.write(job.out)
        return job.out

    for span in ranges(size, MOST_BYTES_PER_REQUEST):
        buffer = write_first() if len(started) == _REQUESTS_PER_FILE else memoryview(bytearray(len(span)))
        started.append(Job(name, span.start, buffer[: len(span)], Future()))
        fetcher.start([started[-1]])
    while started:
        write_first()
