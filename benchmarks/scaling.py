"""How preparing time and memory grow with a folder, made of links to a few photos. Linux only."""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import jax

import input_pipeline as ip
from input_pipeline.formats.listing import files_under, is_photo

_CLASSES, _CHECKS, _BATCHES_BETWEEN_CHECKS = 100, 4, 50


def own_megabytes() -> int:
    """Resident memory without the file cache, which the kernel takes back at need."""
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the photos to link to")
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    args = parser.parse_args()
    photos = sorted(filter(is_photo, files_under(args.folder.resolve())))
    for count in args.counts:
        process = multiprocessing.get_context("spawn").Process(target=_measure, args=(photos, count))
        process.start()
        process.join()


if __name__ == "__main__":
    main()
