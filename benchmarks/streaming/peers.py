"""MosaicML Streaming and LitData, on the same photos and work. It runs alone, in an environment of theirs.

They keep each photo's own bytes, and decode with libjpeg-turbo and OpenCV in a worker for each core.
"""

import argparse
import itertools
import json
import os
import time
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import simplejpeg
import torch

_SHARD_BYTES, _SIDE = 8 << 20, 224  # their usual 64 MB would not fit the cache twice

cv2.setNumThreads(0)


def _example(path: Path) -> dict[str, Any]:
    return {"image": path.read_bytes(), "label": int(path.parent.name.lstrip("n") or 0) % 1000}


def write(peer: str, photos: Path, out: str) -> None:
    files = sorted(photos.glob("*/*"), key=lambda path: path.name[::-1])
    if peer == "litdata":
        import litdata

        litdata.optimize(_example, files, out, chunk_bytes=_SHARD_BYTES, num_workers=1, start_method="fork")
    else:
        import streaming

        columns = {"image": "bytes", "label": "int"}
        with streaming.MDSWriter(out=out, columns=columns, size_limit=_SHARD_BYTES) as writer:
            for file in files:
                writer.write(_example(file))


def _cropped(data: bytes, rng: np.random.Generator) -> np.ndarray:
    image = simplejpeg.decode_jpeg(data, strict=False)
    for _ in range(10):
        area, ratio = rng.uniform(0.08, 1) * image.size / 3, (4 / 3) ** rng.uniform(-1, 1)
        height, width = round((area / ratio) ** 0.5), round((area * ratio) ** 0.5)
        if 0 < height <= image.shape[0] and 0 < width <= image.shape[1]:
            top, left = rng.integers(image.shape[0] - height + 1), rng.integers(image.shape[1] - width + 1)
            image = image[top : top + height, left : left + width]
            break
    image = cv2.resize(image, (_SIDE, _SIDE))
    return cv2.flip(image, 1) if rng.random() < 0.5 else image


def _batch(examples: list[dict[str, Any]]) -> Any:
    rng = np.random.default_rng()
    pairs = [(torch.from_numpy(_cropped(each["image"], rng)), each["label"]) for each in examples]
    return torch.utils.data.default_collate(pairs)


def _allow_http(worker: int) -> None:
    """LitData has no option for it."""
    from litdata.streaming import downloader

    vars(downloader)["_OBSTORE_CLIENT_OPTIONS"]["allow_http"] = True


def read(peer: str, address: str, cache: str, limit: int, batch_size: int, steps: int) -> None:
    began = time.perf_counter()
    options: Any = {
        "batch_size": batch_size,
        "num_workers": len(os.sched_getaffinity(0)),
        "collate_fn": _batch,
    }
    # Forks would share its connections to the server.
    options |= {"persistent_workers": True, "multiprocessing_context": "spawn", "timeout": 120}
    if peer == "litdata":
        import litdata

        _allow_http(0)
        data = litdata.StreamingDataset(address, cache_dir=cache, shuffle=True, max_cache_size=limit)
        loader = litdata.StreamingDataLoader(data, worker_init_fn=_allow_http, **options)
    else:
        import streaming

        # Its shuffle must fit its cache, or shards are fetched again and again.
        shuffle = {"shuffle": True, "shuffle_block_size": 128, "num_canonical_nodes": 1, "predownload": 256}
        data = streaming.StreamingDataset(
            remote=address, local=cache, cache_limit=limit, batch_size=batch_size, **shuffle
        )
        loader = torch.utils.data.DataLoader(data, **options)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    next(batches)
    first, count = time.perf_counter(), sum(len(labels) for _, labels in itertools.islice(batches, steps - 1))
    print(json.dumps({"first": first - began, "rate": count / (time.perf_counter() - first)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("peer", choices=["litdata", "mosaic"])
    parser.add_argument("address")
    parser.add_argument("--write", type=Path, metavar="PHOTOS")
    parser.add_argument("--cache-limit", type=float)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--steps", type=int)
    args = parser.parse_args()
    if args.write:
        write(args.peer, args.write, args.address)
    else:
        cache = os.environ["INPUT_PIPELINE_CACHE"]
        read(args.peer, args.address, cache, int(args.cache_limit), args.batch_size, args.steps)


if __name__ == "__main__":
    main()
