"""python -m benchmarks.streaming PHOTOS [--peers PYTHON] [--page docs/large-data.md]

PYTHON is that of an environment with litdata, mosaicml-streaming, simplejpeg and opencv-python-headless.
Every figure comes from a fresh process with an empty cache.
"""

import argparse
import contextlib
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import input_pipeline as ip
from benchmarks.pages import write_block
from benchmarks.photo_folder import enlarged
from benchmarks.streaming.reader import ORDERS
from benchmarks.streaming.server import FAULTS, Server, serving

_DELAY_SECONDS, _BATCH_SIZE, _HOSTS, _TURNS, _FAULTY_SHARE, _SMALL_ROWS = 0.03, 256, 4, 5, 0.05, 10**8
_READER = (sys.executable, "-m", "benchmarks.streaming.reader")
_PEERS = {"litdata": "LitData", "mosaic": "MosaicML Streaming"}

Figures = dict[str, Any]
Rows = Iterator[tuple[str, str]]


class Bench:
    """The store `photos` lies in the server's bucket `b`."""

    def __init__(self, server: Server, scratch: Path) -> None:
        self.server, self._caches, self.local = server, scratch / "caches", server.folder / "b/photos"
        self.bytes, self.size = _bytes_in(self.local), len(ip.load(self.local))
        self.limit, self.epoch, self.most_disk = self.bytes // 10, -(-self.size // _BATCH_SIZE), 0

    def run(self, *commands: Sequence[object]) -> list[Figures]:
        """All at once, each with its own cache."""
        shutil.rmtree(self._caches, ignore_errors=True)
        self.server.counts.clear()
        variables = (
            os.environ
            | self.server.variables
            | {"S3_ENDPOINT_URL": self.server.variables["AWS_ENDPOINT_URL"]}
        )
        started = [
            subprocess.Popen(
                list(map(str, command)),
                env=variables | {"INPUT_PIPELINE_CACHE": str(self._caches / str(number))},
                stdout=subprocess.PIPE,
                text=True,
            )
            for number, command in enumerate(commands)
        ]
        with _watching(self._caches / "0") as sizes:
            outputs = [process.communicate()[0] for process in started]
        if any(process.returncode for process in started):
            sys.exit(f"This failed: {commands}")
        common = {"disk": max(sizes), **self.server.counts}
        found = [
            json.loads([x for x in text.splitlines() if x.startswith("{")][-1]) | common for text in outputs
        ]
        print(*commands[0][2:], found[0], file=sys.stderr)
        return found

    def streamed(self, *flags: object, store: str = "photos") -> list[object]:
        return [*_READER, f"gs://b/{store}", f"--cache-limit={self.limit}", *flags]

    def one(self, *flags: object, is_local: bool = False) -> Figures:
        (figures,) = self.run([*_READER, self.local, *flags] if is_local else self.streamed(*flags))
        self.most_disk = max(self.most_disk, figures["disk"])
        return figures


def _bytes_in(folder: Path) -> int:
    size = 0
    for parent, folders, files in os.walk(folder):
        for name in [*folders, *files]:
            with contextlib.suppress(FileNotFoundError):
                size += max((status := Path(parent, name).stat()).st_size, status.st_blocks * 512)
    return size


@contextlib.contextmanager
def _watching(folder: Path) -> Iterator[list[int]]:
    sizes, over = [0], threading.Event()

    def watch() -> None:
        while not over.wait(0.2):
            sizes.append(_bytes_in(folder))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield sizes
    finally:
        over.set()
        thread.join()
        sizes.append(_bytes_in(folder))


def _sameness(bench: Bench) -> Rows:
    across = f"--start={bench.epoch - 6}", "--steps=12", "--fingerprint"
    local = {order: bench.one(f"--order={order}", *across, is_local=True)["fingerprint"] for order in ORDERS}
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
        yield f"First batch with {order}; after resuming", f"{first['first']:.1f} s; {resumed['first']:.1f} s"


def _ratio(runs: Sequence[Figures], others: Sequence[Figures], key: str) -> str:
    ratios = [ours[key] / theirs[key] for ours, theirs in zip(runs, others, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def _speeds(bench: Bench, peers: str | None) -> Rows:
    steps, runs = f"--steps={2 * bench.epoch}", dict[Any, list[Figures]]()
    for _ in range(_TURNS):
        for key in ((order, is_local) for order in ("default", "blocks") for is_local in (True, False)):
            runs.setdefault(key, []).append(bench.one(f"--order={key[0]}", steps, is_local=key[1]))
        for peer in _PEERS if peers else ():
            flags = f"--cache-limit={bench.limit}", f"--batch-size={_BATCH_SIZE}", steps
            runs.setdefault(peer, []).extend(bench.run([*_peer(peers), peer, f"s3://b/{peer}", *flags]))
    for order in ("blocks", "default"):
        streamed, local = runs[order, False], runs[order, True]
        yield f"CPU time a photo with {order}, against the local store's", _ratio(streamed, local, "cpu")
        yield f"Rate with {order}, against the local store's", _ratio(streamed, local, "rate")
        photos = 2 * bench.epoch * _BATCH_SIZE
        requests, size = (
            streamed[0]["requests"] / photos,
            streamed[0]["bytes"] / photos * bench.size / bench.bytes,
        )
        yield f"Requests a photo with {order}; bytes an epoch", f"{requests:.3f}; {size:.2f} of the store"
    yield (
        "Rate with blocks",
        f"{statistics.median(run['rate'] for run in runs['blocks', False]):,.0f} photos/s",
    )
    for peer, name in _PEERS.items() if peers else ():
        disk = max(run["disk"] for run in runs[peer]) / bench.limit
        ratio = _ratio(runs["blocks", False], runs[peer], "rate")
        yield f"That against {name}'s", f"{ratio}; its disk reached {disk:.2f} of the limit"
    yield "Most disk used, in all our runs above", f"{bench.most_disk / bench.limit:.3f} of the limit"


def _peer(python: str | None) -> list[object]:
    return [python, "-P", Path(__file__).with_name("peers.py")]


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
        ("on the disk", [*_READER, local]),
        ("in the bucket", bench.streamed(store="rows")),
    ):
        (run,) = bench.run(command)
        yield (
            f"Opening 10^8 rows of 20 bytes {place}, and the first batch",
            f"{run['first']:.1f} s, {run['memory'] / 1e6:.0f} MB",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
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
    about = (
        f"{bench.size:,} photos, {bench.bytes / 1e6:,.0f} MB, through a cache of {bench.limit / 1e6:,.0f} MB"
    )
    print(table := f"| {about} | Measured |\n|---|---|\n{''.join(rows)}")
    if args.page:
        write_block(args.page, "streaming", table)


if __name__ == "__main__":
    main()
