"""What an epoch of a very large store would ask of its bucket, from reading the start of one.

The store is one full-size shard of real photos, which its manifest lists over and over.
"""

import json
import math
from typing import Any

import numpy as np

import input_pipeline as ip
from benchmarks.streaming.bench import BATCH_SIZE, READER, Bench
from input_pipeline.io.resources import ranges
from input_pipeline.store.format import MANIFEST, as_text
from input_pipeline.store.ranges import MAX_SHARED_BYTES
from input_pipeline.store.remote import SMALL_SECTION_BYTES
from input_pipeline.store.shards import write_shard
from input_pipeline.store.writing import MAX_SHARD_BYTES

_SIZES, _STEPS = (1_281_167, 10**9), 100
_DOLLARS_A_REQUEST = 0.4e-6  # Cloud Storage's Standard class
_HEADINGS = ("Photos", "Order", "First batch", "Requests a photo", "Requests", "Bytes", "Cost")


def _shard(bench: Bench) -> tuple[dict[str, Any], dict[str, Any]]:
    source, rows = ip.load(bench.local), min(bench.size, MAX_SHARD_BYTES * bench.size // bench.bytes)
    (folder := bench.local.with_name("large")).mkdir()
    chunks = (source.read(np.asarray(ids), list(source.info.fields)) for ids in ranges(rows, 128))
    shard, fields = write_shard(folder / "shard", 0, chunks)
    (folder / "shard").rename(folder / shard["file"])
    return shard, fields


def costs(bench: Bench) -> str:
    (shard, fields), manifest = _shard(bench), json.loads((bench.local / "train" / MANIFEST).read_bytes())
    del manifest["checksum"]
    lines = [" | ".join(_HEADINGS), " | ".join(["---"] * len(_HEADINGS))]
    for size in _SIZES:
        count = round(size / shard["rows"])
        large = {"size": count * shard["rows"], "fields": fields, "shards": [shard] * count}
        (bench.local.with_name("large") / MANIFEST).write_bytes(as_text(manifest | large))
        for order in ("default", "blocks"):
            (run,) = bench.run(
                [*READER, "gs://b/large", "--cache-limit=0", f"--order={order}", f"--steps={_STEPS}"],
                store="large",
            )
            requests, fetched = _for_an_epoch(bench.server.sent, shard, count, size)
            cells = (
                f"{size:,}",
                order,
                f"{run['first']:.1f} s",
                f"{requests / size:.2f}",
                f"{float(f'{requests:.2g}'):,.0f}",
            )
            lines.append(
                " | ".join([*cells, f"{fetched / 1e9:,.0f} GB", f"${requests * _DOLLARS_A_REQUEST:,.2f}"])
            )
    return "".join(f"| {line} |\n" for line in lines)


def _for_an_epoch(sent: list[range], shard: dict[str, Any], count: int, size: int) -> tuple[float, float]:
    """Requests and bytes grow with the photos, except that small columns which fit in memory come once."""
    (_, photo_bytes, _), *small = shard["sections"]
    scale, sent = size / (_STEPS * BATCH_SIZE), sent[1:]  # the first is the manifest
    photos, others = ([len(x) for x in sent if (x.start < photo_bytes) == wanted] for wanted in (True, False))
    requests, fetched = len(others) * scale, sum(others) * scale
    if (small_bytes := count * (shard["bytes"] - photo_bytes)) < MAX_SHARED_BYTES:
        ranges_of = (
            math.ceil(shard["rows"] / n) if length * count > SMALL_SECTION_BYTES else 1
            for _, length, n in small
        )
        requests, fetched = count * (1 + sum(ranges_of)), small_bytes
    return len(photos) * scale + requests, sum(photos) * scale + fetched
