"""Damages stored JPEGs and their indexes in many ways. Decoding each must give pixels or a `DataError`.

```sh
python -m benchmarks.mutations PHOTOS
```

A crash ends the program. Each JPEG lies against a memory page that may not be read, so a read past either end
is a crash too.
"""

import argparse
import collections
import contextlib
import ctypes
import faulthandler
import mmap
import random
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import input_pipeline as ip
from input_pipeline.execution.warping import located
from input_pipeline.images.check import check_photo, indexed
from input_pipeline.images.photo import Encoding, Photo, stacked

PARTS = ("the JPEG", "the index", "both", "the JPEG, before it is indexed")

_HEADER_BYTES = 700
_CHAINS = (
    ip.chain(ip.random_resized_crop(224, antialias=False), ip.random_flip(), ip.normalize()),
    ip.random_resized_crop(32),
    ip.chain(ip.resize(short_side=64, antialias=False), ip.center_crop(56)),
    ip.views(image=(ip.random_resized_crop(48, scale=(0.05, 0.5)), 2)),
)


def outcomes(source: ip.Source, count: int, seed: int = 0) -> Iterator[tuple[str, str]]:
    """For each mutation, what was damaged, and "pixels" or "DataError". Any other fault is raised."""
    device = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    runners = [ip.Loader(source, 1, transform=each, sharding=device).runner() for each in _CHAINS]

    def damaging(stage: str, run: Any) -> Any:
        rows = run()
        if stage == "read":
            photo = _damaged(located(rows["image"]).read(0), part, generator)
            rows["image"] = stacked([photo._replace(data=_fenced(photo.data, generator))])
        return rows

    for number in range(count):
        part, generator = PARTS[number % len(PARTS)], random.Random(f"{seed}/{number}")
        try:
            generator.choice(runners).make(number, damaging)
        except ip.DataError:
            yield part, "DataError"
        else:
            yield part, "pixels"


def _damaged(photo: Photo, part: str, generator: random.Random) -> Photo:
    at = photo.index_at or len(photo.data)
    jpeg, index = bytes(photo.data[:at]), bytes(photo.data[at:])
    jpeg = _mutated(jpeg, generator) if part != "the index" or not index else jpeg
    index = _mutated(index, generator) if part in ("the index", "both") and index else index
    if part == PARTS[-1]:
        with contextlib.suppress(ValueError):  # preparing refuses it; it is decoded all the same
            if (found := indexed(check_photo(jpeg, use_exif=True)))[1:3] == photo[1:3]:
                return found
        return photo._replace(data=jpeg, kind=Encoding.JPEG, index_at=0)
    return photo._replace(data=jpeg + index, index_at=len(jpeg) if index else 0)


def _mutated(data: bytes, generator: random.Random) -> bytes:
    """Half of the faults fall near the start, where the sizes and tables are."""
    changed = bytearray(data)
    for _ in range(generator.choice([1, 1, 2, 8])):
        at = generator.randrange(min(len(changed), generator.choice([_HEADER_BYTES, len(changed)])))
        length = generator.choice([1, 2, 4, 64, 2000])
        match generator.randrange(8):
            case 0 | 1 | 2:
                changed[at] ^= 1 << generator.randrange(8)
            case 3:
                changed[at : at + length] = generator.randbytes(len(changed[at : at + length]))
            case 4:
                changed[at : at + length] = generator.choice([b"\0", b"\xff"]) * len(
                    changed[at : at + length]
                )
            case 5:
                changed[at : at + 2] = 0xFF, generator.randrange(0xC0, 0x100)  # a marker
            case 6:
                del changed[at + 1 : generator.choice([at + 1 + length, None])]
            case 7:
                changed[at:at] = generator.randbytes(length)
    return bytes(changed)


def _fenced(data: bytes, generator: random.Random) -> memoryview:
    inside = -(-len(data) // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, inside + 2 * mmap.PAGESIZE), np.uint8)
    start = mmap.PAGESIZE + generator.choice([0, inside - len(data)])
    (view := pages.data[start : start + len(data)])[:] = data
    for fence in (pages, pages[-mmap.PAGESIZE :]):
        if ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), mmap.PAGESIZE, 0):
            raise OSError("The pages around a photo could not be locked.")
    return view


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", help="class folders of JPEGs")
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    faulthandler.enable()
    warnings.filterwarnings("ignore", module="PIL")  # about damaged EXIF
    counts = collections.Counter(outcomes(ip.load(args.photos), args.count, args.seed))
    print("| Damaged | Pixels | DataError |\n|---|--:|--:|")
    for part in PARTS:
        print(f"| {part} | {counts[part, 'pixels']:,} | {counts[part, 'DataError']:,} |")


if __name__ == "__main__":
    main()
