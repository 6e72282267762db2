"""Times the default crop on baseline and progressive JPEG, PNG and WebP, on one thread and on every core.

```sh
python -m benchmarks.image_encodings PHOTOS --page docs/reference/benchmark-tables.md
```

It needs `py-spy`. It saves 64 photos in each encoding, the lossy ones at quality 90, and tiles them to make
the large ones. It times the crop with `raw=True` at batch 64.

One over the share of CPU time under the GIL is the most cores that one process could keep busy. At this batch
size, most of the baseline JPEGs' share is spent once for each batch, as `benchmarks.gil` shows.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import input_pipeline as ip
from benchmarks.gil import time_under_gil
from benchmarks.pages import write_block
from benchmarks.runner import batches_a_second
from input_pipeline.io.resources import usable_cores

_BATCH_SIZE, _SECONDS_A_TURN, _SECONDS_TO_SETTLE = 64, 3, 1.5
_MOST_PHOTOS = 64


class Encoding(NamedTuple):
    suffix: str
    options: dict[str, Any]
    # Tiling a photo to this height and width keeps its density of detail.
    size: tuple[int, int] | None = None


_ENCODINGS = {
    "Baseline JPEG": Encoding("jpg", {"quality": 90}),
    "Baseline JPEG of 12 megapixels": Encoding("jpg", {"quality": 90}, (3000, 4000)),
    "Progressive JPEG": Encoding("jpg", {"quality": 90, "progressive": True}),
    "PNG": Encoding("png", {}),
    "WebP": Encoding("webp", {"quality": 90}),
}


def _saved(photos: list[str], encoding: Encoding, folder: Path) -> ip.Source:
    paths = [folder / f"{number}.{encoding.suffix}" for number in range(len(photos))]
    for photo, path in zip(photos, paths, strict=True):
        pixels = np.asarray(Image.open(photo).convert("RGB"))
        height, width = encoding.size or pixels.shape[:2]
        tiled = np.tile(pixels, (-(-height // len(pixels)), -(-width // pixels.shape[1]), 1))
        Image.fromarray(tiled[:height, :width]).save(path, **encoding.options)
    return ip.from_files(paths)


def _row(name: str, source: ip.Source, repeats: int, scratch: Path) -> str:
    def rate(threads: int) -> float:
        with ip.Loader(source, _BATCH_SIZE, transform=transform, num_threads=threads).iterate(
            raw=True
        ) as batches:
            batches_a_second(batches, _SECONDS_TO_SETTLE)
            return batches_a_second(batches, _SECONDS_A_TURN) * _BATCH_SIZE

    transform = ip.chain(ip.random_resized_crop(224), ip.random_flip())
    turns = [(rate(1), rate(usable_cores())) for _ in range(repeats)]
    alone, together = map(statistics.median, zip(*turns, strict=True))
    with ip.Loader(source, _BATCH_SIZE, transform=transform).iterate(raw=True) as batches:
        batches_a_second(batches, _SECONDS_TO_SETTLE)
        share, _ = time_under_gil(batches, _BATCH_SIZE, scratch)
    return f"| {name} | {alone:,.0f} | {together:,.0f} | {together / alone:.2f} | {share:.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "photos", type=Path, help="a folder of photos, which are saved again in each encoding"
    )
    parser.add_argument("--repeats", type=int, default=3, help="turns for each")
    parser.add_argument("--page", type=Path, help="a Markdown page to put the table in")
    args = parser.parse_args()
    photos = ip.support.photos_under(args.photos.resolve())[:_MOST_PHOTOS]
    lines = [
        f"| Photos | A second, on one thread | On {usable_cores()} | Ratio | CPU time under the GIL |",
        "|---|--:|--:|--:|--:|",
    ]
    print(*lines, sep="\n")
    for name, encoding in _ENCODINGS.items():
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["INPUT_PIPELINE_CACHE"] = str(Path(scratch, "cache"))
            lines.append(_row(name, _saved(photos, encoding, Path(scratch)), args.repeats, Path(scratch)))
        print(lines[-1], flush=True)
    if args.page:
        write_block(args.page, "image_encodings", "\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
