"""Compares streaming from a bucket with a local store, LitData and MosaicML Streaming, and prices it.

```sh
python -m benchmarks.streaming PHOTOS --peers PYTHON --page docs/reference/benchmark-tables.md
```

`PYTHON` is that of an environment with litdata, mosaicml-streaming, simplejpeg and opencv-python-headless.

No real bucket is used. The server is local, adds 30 ms to each request and has no TLS. It takes about a
twelfth of the two cores, which a real bucket would not, but TLS would cost the client more. The local store
is in the page cache. The photos are 147 from ImageNet, repeated to make 10,000, and the work is a random
resized crop to 224 and a flip, in batches of 256.

Each figure is from a fresh process with an empty cache, and a first batch counts from before `load`. Ratios
are medians, with their range, of seven turns of two epochs, or of three against the peers. LitData 0.2.78 and
MosaicML Streaming 0.13 read the same JPEGs from `s3://` in shards of 8 MiB, under the same cache limit, with
libjpeg-turbo and OpenCV in two workers.

For the cost, it reads 100 steps of two much larger stores, whose manifests list one real 1 GiB shard many
times. It scales that to an epoch of one host with no cache. The price is Cloud Storage's $0.40 for a million
reads of the Standard class, and bytes cost nothing within a region. At ImageNet's size the small columns stay
in memory. At a billion photos they do not, so under the default order a photo's label, path, size and
checksums are separate requests.
"""

import argparse
import itertools
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import input_pipeline as ip
from benchmarks.pages import write_block
from benchmarks.photo_folder import enlarged
from benchmarks.streaming.bench import BATCH_SIZE, READER, Bench, Figures
from benchmarks.streaming.costs import costs
from benchmarks.streaming.reader import ORDERS
from benchmarks.streaming.server import FAULTS, serving

_DELAY_SECONDS, _HOSTS, _TURNS, _FAULTY_SHARE, _SMALL_ROWS = 0.03, 4, 7, 0.05, 10**8
_TURNS_OF_PEERS = 3
_SCHEMES = ("gs", "s3")
_PEERS = {"litdata": "LitData", "mosaic": "MosaicML Streaming"}

Rows = Iterator[tuple[str, str]]


def _sameness(bench: Bench) -> Rows:
    across = f"--start={bench.epoch - 6}", "--steps=12", "--fingerprint"
    local = {order: bench.one(f"--order={order}", *across, scheme=None)["fingerprint"] for order in ORDERS}
    same = [bench.one(f"--order={order}", *across)["fingerprint"] == local[order] for order in ORDERS]
    yield "Orders whose batches are the local store's, across an epoch's end", f"{sum(same)} of {len(ORDERS)}"
    bench.server.spoil(_FAULTY_SHARE)
    runs = {order: bench.one(f"--order={order}", *across) for order in ORDERS}
    bench.server.spoil(0)
    faults = ", ".join(f"{sum(run.get(kind, 0) for run in runs.values())} {kind}" for kind in FAULTS)
    count = sum(runs[order]["fingerprint"] == local[order] for order in ORDERS)
    yield f"The same, when {_FAULTY_SHARE:.0%} of requests go wrong", f"{count} of {len(ORDERS)} ({faults})"


def _starts(bench: Bench) -> Rows:
    for order in ("blocks", "default"):
        first, resumed = (bench.one(f"--order={order}", f"--start={n}") for n in (0, 5 * bench.epoch // 2))
        yield f"First batch with {order}", f"{first['first']:.1f} s"
        yield f"First batch with {order}, after resuming", f"{resumed['first']:.1f} s"


def _ratio(runs: Sequence[Figures], others: Sequence[Figures], key: str) -> str:
    ratios = [ours[key] / theirs[key] for ours, theirs in zip(runs, others, strict=True)]
    return f"{statistics.median(ratios):.3g}x ({min(ratios):.2f} to {max(ratios):.2f})"


def _speeds(bench: Bench, peers: str | None) -> Rows:
    steps, runs = f"--steps={2 * bench.epoch}", dict[Any, list[Figures]]()
    for turn in range(_TURNS):
        for order, scheme in itertools.product(("default", "blocks"), (None, *_SCHEMES)):
            runs.setdefault((order, scheme), []).append(bench.one(f"--order={order}", steps, scheme=scheme))
        for peer in _PEERS if peers and turn < _TURNS_OF_PEERS else ():
            runs.setdefault(peer, []).extend(_run_peer(bench, peers, peer, steps))
    for order in ("blocks", "default"):
        for scheme in _SCHEMES:
            streamed, local = runs[order, scheme], runs[order, None]
            case = f"from `{scheme}://` with {order}, against the local store's"
            yield f"Rate {case}", _ratio(streamed, local, "rate")
            yield f"CPU time {case}", _ratio(streamed, local, "cpu")
        photos, first = 2 * bench.epoch * BATCH_SIZE, runs[order, "gs"][0]
        requests, size = first["requests"] / photos, first["bytes"] / photos * bench.size / bench.bytes
        yield f"Requests a photo with {order}", f"{requests:.3f}"
        yield f"Bytes an epoch with {order}", f"{size:.2f} of the store"
    for scheme in _SCHEMES:
        ours = runs["blocks", scheme]
        yield (
            f"Rate from `{scheme}://` with blocks",
            f"{statistics.median(x['rate'] for x in ours):,.0f} photos/s",
        )
        for peer, name in _PEERS.items() if peers else ():
            yield f"That against {name}'s", _ratio(ours[:_TURNS_OF_PEERS], runs[peer], "rate")
    for peer, name in _PEERS.items() if peers else ():
        yield (
            f"Most disk used by {name}",
            f"{max(run['disk'] for run in runs[peer]) / bench.limit:.2f} of the limit",
        )
    yield "Most disk used, in all our runs above", f"{bench.most_disk / bench.limit:.3f} of the limit"


def _peer(python: str | None) -> list[object]:
    return [python, "-P", Path(__file__).with_name("peers.py")]


def _run_peer(bench: Bench, python: str | None, peer: str, steps: str) -> list[Figures]:
    flags = f"--cache-limit={bench.limit}", f"--batch-size={BATCH_SIZE}", steps
    command = [*_peer(python), peer, f"s3://b/{peer}", *flags]
    try:
        return bench.run(command, store=peer)
    except ChildProcessError:  # LitData's workers can crash
        return bench.run(command, store=peer)


def _hosts(bench: Bench) -> Rows:
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", f"--hosts={_HOSTS}"]
    flags += ["--order=blocks", f"--steps={bench.epoch}"]
    fetched = bench.run(*(bench.streamed(*flags, f"--host={host}") for host in range(_HOSTS)))[0]["bytes"]
    yield (
        f"Bytes that {_HOSTS} processes fetch in an epoch, with blocks",
        f"{fetched / bench.bytes:.3f} of the store",
    )


def _small_rows(bench: Bench) -> Rows:
    numbers = np.arange(_SMALL_ROWS, dtype=np.int32)
    fields = {"x": np.broadcast_to(numbers[:, None], (_SMALL_ROWS, 4)), "label": numbers % 10}
    ip.from_arrays(fields).save(local := bench.local.with_name("rows"))
    for place, command in (
        ("on the disk", [*READER, local]),
        ("in the bucket", bench.streamed(store="rows")),
    ):
        (run,) = bench.run(command, store="rows")
        yield (
            f"Opening 10^8 rows of 20 bytes {place}, and the first batch",
            f"{run['first']:.1f} s, {run['memory'] / 1e6:.0f} MB",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos")
    parser.add_argument("--peers", metavar="PYTHON")
    parser.add_argument("--page", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder, "served"), _DELAY_SECONDS) as server:
        photos, bucket = enlarged(args.photos, Path(folder)), server.folder / "b"
        prepare = [sys.executable, "-m", "input_pipeline", "prepare", photos, "--out", bucket / "photos"]
        writers = (
            [*_peer(args.peers), peer, bucket / peer, "--write", photos] for peer in _PEERS if args.peers
        )
        for command in (prepare, *writers):
            subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
        os.sync()
        bench = Bench(server, Path(folder))
        parts = (
            _sameness(bench),
            _starts(bench),
            _speeds(bench, args.peers),
            _hosts(bench),
            _small_rows(bench),
        )
        rows = [f"| {measure} | {figure} |\n" for part in parts for measure, figure in part]
        by_size = costs(bench)
    about = (
        f"{bench.size:,} photos, {bench.bytes / 1e6:,.0f} MB, through a cache of {bench.limit / 1e6:,.0f} MB"
    )
    print(table := f"| {about} | Measured |\n|---|---|\n{''.join(rows)}")
    print(by_size)
    if args.page:
        write_block(args.page, "streaming.costs", by_size)
        write_block(args.page, "streaming", table)


if __name__ == "__main__":
    main()
