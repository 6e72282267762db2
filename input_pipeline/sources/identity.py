"""Gives each image a key that identical images share, so that they can be found without comparing pixels."""

import contextlib
import functools
from collections.abc import Collection, Sequence

import numpy as np
import xxhash

from input_pipeline.base.folders import cache_folder
from input_pipeline.base.hashing import digest_of
from input_pipeline.base.memory import room_to_decode
from input_pipeline.base.parallel import in_threads, progress_bar, ranges
from input_pipeline.base.writing import replacing
from input_pipeline.photos.causes import JPEG
from input_pipeline.photos.decode import bytes_to_decode, decode
from input_pipeline.photos.photo import PHOTO, Kind, Photo, unstacked
from input_pipeline.sources.source import Source

_RECORD = np.dtype([("key", "<u8"), ("size", "<i8"), ("is_jpeg", "?")])
_BYTES_PER_READ, _PHOTOS_PER_READ = 8 << 20, 64
_METADATA = {*range(0xE0, 0xEE), 0xEF, 0xFE}  # JPEG's markers. 0xEE says how its colours are coded.


def image_keys(sources: Sequence[Source]) -> list[np.ndarray]:
    """Returns a 64-bit key for each image of each source.

    Images with the same pixels have the same key, whatever their files' names, formats and metadata. A JPEG
    is known by its coded data, and is decoded only if an image of its size is in another format.
    """
    records = [_records(source, ()) for source in sources]
    sizes = np.unique(np.concatenate([own["size"][~own["is_jpeg"]] for own in records]))
    decoded = [np.intersect1d(own["size"][own["is_jpeg"]], sizes).tolist() for own in records]
    return [
        (_records(source, wanted) if wanted else own)["key"]
        for source, own, wanted in zip(sources, records, decoded, strict=True)
    ]


def _records(source: Source, decoded: Collection[int]) -> np.ndarray:
    """Those of a store in the cache, or of a saved one, are kept in the cache."""
    if not source.info.store or source.info.in_place:
        return _read_records(source, decoded)
    file = (
        cache_folder()
        / "stores"
        / source.info.name
        / "image-keys"
        / f"{digest_of(str(source.info.store), source.digest, decoded)}.npy"
    )
    with contextlib.suppress(OSError, ValueError, EOFError):
        if (records := np.load(file)).dtype == _RECORD and len(records) == len(source):
            return records
    records = _read_records(source, decoded)
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as partial, partial.open("wb") as opened:
            np.save(opened, records)
    return records


def _read_records(source: Source, decoded: Collection[int]) -> np.ndarray:
    def read(rows: range) -> np.ndarray:
        images = source.read(np.asarray(rows), ["image"])["image"]
        if images.dtype == PHOTO:
            return np.array([_of_photo(photo, sizes) for photo in unstacked(images)], _RECORD)
        return np.array(list(map(_of_pixels, images)), _RECORD)

    sizes, info = set(decoded), source.info
    step = _PHOTOS_PER_READ if info.encoded else 1 + _BYTES_PER_READ // max(info.fields["image"].nbytes, 2048)
    jobs = (functools.partial(read, rows) for rows in ranges(len(source), source.rows_at_once(step)))
    parts = []
    with progress_bar("Comparing images", len(source)) as bar:
        # A user's own object may not be thread-safe.
        for part in (job() for job in jobs) if info.in_place else in_threads(jobs):
            parts.append(part)
            bar.update(len(part))
    return np.concatenate(parts)


def _size(height: int, width: int) -> int:
    return height << 32 | width


def _of_pixels(pixels: np.ndarray) -> tuple[int, int, bool]:
    is_gray = (
        pixels.shape[2] == 3 and (pixels[0, 0] == pixels[0, 0, 0]).all() and not np.ptp(pixels, axis=2).any()
    )
    data = np.ascontiguousarray(pixels[..., :1] if is_gray else pixels)
    size = _size(*pixels.shape[:2])
    return xxhash.xxh3_64_intdigest(data.data, seed=size), size, False


def _of_photo(photo: Photo, decoded: Collection[int]) -> tuple[int, int, bool]:
    size = _size(photo.height, photo.width)
    if photo.kind != Kind.PIXELS and size not in decoded and bytes(photo.data[:2]) == JPEG:
        data, start = memoryview(photo.data)[: photo.index_at or None], len(JPEG)
        while start + 4 < len(data) and data[start] == 0xFF and data[start + 1] in _METADATA:
            start += 2 + int.from_bytes(data[start + 2 : start + 4], "big")
        return xxhash.xxh3_64_intdigest(data[start:]), size, True
    with room_to_decode(bytes_to_decode(photo)):
        return _of_pixels(decode(photo))
