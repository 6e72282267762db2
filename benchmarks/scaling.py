"""Measures how preparing time and memory grow with the number of photos in a folder.

```sh
python -m benchmarks.scaling PHOTOS
```

It needs Linux. It makes folders of 10,000 and 100,000 links to the photos, and reads 200 batches of 64 from
each. Memory is the process's own, without the page cache.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import jax

import input_pipeline as ip

_CLASSES, _CHECKS, _BATCHES_BETWEEN_CHECKS = 100, 4, 50


def own_megabytes() -> int:
    """Returns resident memory without the page cache, which the kernel can take back."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) // 1024


def _measure(photos: list[str], count: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        os.environ["INPUT_PIPELINE_CACHE"] = f"{name}/cache"
        for number in range(count):
            link = Path(name, f"photos/{number % _CLASSES}/{number}.jpg")
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(photos[number % len(photos)])
        start = time.perf_counter()
        source = ip.load(f"{name}/photos")
        seconds, memory = time.perf_counter() - start, []
        loader = ip.recipes.classification({"train": source}, batch_size=64, antialias=False).train
        for step, batch in enumerate(loader.iterate(stop=_CHECKS * _BATCHES_BETWEEN_CHECKS), 1):
            jax.block_until_ready(batch)
            if step % _BATCHES_BETWEEN_CHECKS == 0:
                memory.append(own_megabytes())
        print(f"{count:,} photos: prepared in {seconds:.1f} s; MB while iterating: {memory}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="the photos to link to")
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    args = parser.parse_args()
    photos = ip.support.photos_under(args.folder.resolve())
    for count in args.counts:
        process = multiprocessing.get_context("spawn").Process(target=_measure, args=(photos, count))
        process.start()
        process.join()


if __name__ == "__main__":
    main()
