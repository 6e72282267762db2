"""For check_upgrade: prepares or opens a store of each kind, and prints a hash of a batch from each.

It runs under every release, so it uses only what the first one had. The first run also saves a store
and the positions, which later runs then read.
"""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np

import input_pipeline as ip


def main(checkout: Path, data: Path, photos: Path, scratch: Path) -> None:
    if not Path(ip.__file__).is_relative_to(checkout):
        sys.exit(f"Python found {ip.__file__}, which is not in {checkout}.")
    if not (scratch / "saved").exists():
        ip.load(photos, "train[:5]").save(scratch / "saved")
    files = ip.load(photos).paths(np.arange(6))
    sources = {
        "cifar10": ip.load("cifar10", "train[:90%]+test", data_dir=data),
        "mnist": ip.load("mnist", "test", data_dir=data),
        "pathfinder": ip.pathfinder(32, level="easy", size=20),
        "folder": ip.load(photos),
        "smaller": ip.load(photos, store_size=16, skip_bad_files=True),
        "files": ip.from_files(files, fields={"label": np.arange(6)}),
        "saved": ip.load(scratch / "saved"),
    }
    hashes = {}
    for name, source in sources.items():
        crop = (
            ip.random_resized_crop(24, antialias=False) if source.info.encoded else ip.random_crop(24, pad=4)
        )
        loader = ip.Loader(source, 32, seed=3, transform=ip.chain(crop, ip.random_flip()))
        if not (position := scratch / f"{name}.json").exists():
            loader.iterate(start=1234).save(position)
        with loader.iterate() as batches:
            batches.restore(position)
            batch = next(batches)
        hashes[name] = {k: hashlib.sha256(np.asarray(v).tobytes()).hexdigest() for k, v in batch.items()}
    print(json.dumps(hashes))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
