"""Draws 100,000 batches, and prints memory, threads and open files as it goes, to show that nothing leaks.

```sh
python -m benchmarks.soak cifar10
```

It needs Linux. Memory is the process's own, without the page cache.
"""

import argparse
import threading
from pathlib import Path

import jax

import input_pipeline as ip
from benchmarks.scaling import own_megabytes

_CHECKS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", help="a data set or folder")
    parser.add_argument("--data-dir")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--batches", type=int, default=100_000)
    args = parser.parse_args()
    loader = ip.recipes.classification(args.name, data_dir=args.data_dir, batch_size=args.batch_size).train
    for step, batch in enumerate(loader.iterate(stop=args.batches), 1):
        jax.block_until_ready(batch)
        if step % (args.batches // _CHECKS) == 0:
            files = len(list(Path("/proc/self/fd").iterdir()))
            threads = threading.active_count()
            print(f"{step:>9,} batches: {own_megabytes()} MB, {threads} threads, {files} open files")


if __name__ == "__main__":
    main()
