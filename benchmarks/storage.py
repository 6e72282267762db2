"""Measures the cost of verifying a store, training through a throttling bucket, and a Beam worker's memory.

```sh
python -m benchmarks.storage PHOTOS --data-dir DATA --page docs/reference/benchmark-tables.md
```

`DATA` holds CIFAR-10. It needs the `bench` and `beam` extras, and about 20 GB of temporary disk. The photos
and the server are those of `benchmarks.streaming`. `--only` chooses one part:

- `verifying` times a random resized crop to 224 and a flip over 10,000 photos in the page cache. Each figure
  is the median ratio of 21 turns.
- `throttled` takes 200 steps of `configs/cifar10.py`, streamed with no cache. The 429 replies start after its
  first log line. Its last checkpoint and its scores are compared with those of a run on a local store.
- `beam` uses two workers of the local runner, which are sent the input's bytes as Dataflow's would be.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import psutil
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import input_pipeline as ip
from benchmarks.pages import write_block
from benchmarks.photo_folder import enlarged
from benchmarks.streaming.server import Server, serving
from input_pipeline.formats.image_files import pickled_with_files
from input_pipeline.formats.load import OpenDataset
from input_pipeline.formats.publishing import stage_split
from input_pipeline.store.beam import on_beam
from input_pipeline.store.columns import MappedFiles
from input_pipeline.store.writing import Transaction

_TURNS, _BATCH_SIZE = 21, 256
_STEPS, _THROTTLED_SHARE, _THROTTLED_SECONDS, _DELAY_SECONDS = 200, 0.7, 120, 0.03
_BEAM_SIZES = (10_000, 100_000)

Rows = Iterator[tuple[str, str]]


class ElsewhereRunner(FnApiRunner):
    """Beam's local runner under another name, so that it gets the input's bytes as Dataflow does."""


def _epoch_rates(store: Path, *, verify: bool) -> list[float]:
    """Returns the rates of the first two epochs of a store that is opened afresh."""
    with contextlib.nullcontext() if verify else mock.patch.object(MappedFiles, "_verifier", lambda *_: None):
        source = ip.load(store)
    loader = ip.Loader(source, _BATCH_SIZE, transform=ip.chain(ip.random_resized_crop(224), ip.random_flip()))
    steps, rates = len(source) // _BATCH_SIZE, []
    for start in (0, steps + 1):
        began = time.perf_counter()
        for _ in loader.iterate(start, start + steps + 1):
            pass
        rates.append(steps * _BATCH_SIZE / (time.perf_counter() - began))
    return rates


def _verifying(args: argparse.Namespace, scratch: Path) -> Rows:
    photos = enlarged(args.photos, scratch)
    for name, store_size in (("original photos", None), ("photos of size 256", 256)):
        ip.load(photos, store_size=store_size).save(store := scratch / "store")
        os.sync()
        _epoch_rates(store, verify=True)
        turns = []
        for turn in range(_TURNS):
            order = (True, False) if turn % 2 else (False, True)
            turns.append({verify: _epoch_rates(store, verify=verify) for verify in order})
        first, second = (statistics.median(x[True][n] / x[False][n] for x in turns) for n in range(2))
        yield f"Rate on {name} in the first epoch, against no verifying", f"{first:.3f}x"
        yield f"Rate on {name} in the second epoch, against no verifying", f"{second:.3f}x"


def _train(dataset: object, workdir: Path, server: Server, *flags: str) -> subprocess.Popen[bytes]:
    config = ["--config=configs/cifar10.py", f"--config.dataset={dataset}", f"--config.num_steps={_STEPS}"]
    command = [sys.executable, "-m", "train.main", *config, "--config.log_every=10", f"--workdir={workdir}"]
    variables = os.environ | server.variables | {"INPUT_PIPELINE_CACHE": str(workdir.with_name("cache"))}
    return subprocess.Popen([*command, *flags], env=variables, stdout=sys.stderr)


def _outcome(workdir: Path) -> object:
    """Returns the checksum of the last checkpoint's arrays, and the scores."""
    progress = json.loads((workdir / f"checkpoints/{_STEPS}/progress/metadata").read_text())
    return progress["arrays"], json.loads((workdir / "results.json").read_text())["eval"]


def _throttled(args: argparse.Namespace, scratch: Path) -> Rows:
    with serving(scratch / "served", _DELAY_SECONDS) as server:
        for split in ("train", "test"):
            ip.load("cifar10", split, data_dir=args.data_dir).save(server.folder / "b/cifar10" / split)
        if _train(server.folder / "b/cifar10", scratch / "local", server).wait():
            raise ChildProcessError("The run on the local store failed.")
        for scheme in ("gs", "s3"):
            workdir, chance = scratch / scheme, random.Random(0)
            server.counts.clear()
            run = _train(f"{scheme}://b/cifar10", workdir, server, "--config.cache_limit=0")
            while run.poll() is None and not (workdir / "metrics.jsonl").exists():
                time.sleep(0.1)
            before = server.counts["requests"]
            server.fault = lambda _, draw=chance.random: 429 if draw() < _THROTTLED_SHARE else None  # type: ignore[misc]
            time.sleep(_THROTTLED_SECONDS)
            server.fault = lambda _: None
            was_running, requests = run.poll() is None, server.counts["requests"] - before
            is_same = was_running and not run.wait() and _outcome(workdir) == _outcome(scratch / "local")
            yield (
                f"Training from `{scheme}://`, with {_THROTTLED_SHARE:.0%} of replies 429 for two minutes",
                f"{'Bit for bit' if is_same else 'FAILED'}; {server.counts['429']:,} of {requests:,} "
                f"requests refused; {server.counts['connections']} connections in all, and at most "
                f"{server.counts['most_open']} at once",
            )


@contextlib.contextmanager
def _watching_children() -> Iterator[list[int]]:
    """Yields a list that gets the peak memory of each child process, every so often."""
    peaks, is_over = list[int](), threading.Event()

    def watch() -> None:
        while not is_over.wait(0.2):
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(OSError, IndexError):
                    status = Path(f"/proc/{child.pid}/status").read_text()
                    peaks.append(1024 * int(status.partition("VmHWM:")[2].split()[0]))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield peaks
    finally:
        is_over.set()
        thread.join()


def _beam(args: argparse.Namespace, scratch: Path) -> Rows:
    flags = ["--runner=benchmarks.storage.ElsewhereRunner", "--direct_running_mode=multi_processing"]
    for size in _BEAM_SIZES:
        photos = enlarged(args.photos, scratch / str(size), size)
        writers = on_beam([*flags, "--direct_num_workers=2"], pickled_with_files)
        with _watching_children() as peaks, Transaction() as transaction:
            source = stage_split(
                transaction, OpenDataset(photos, store_size=256), "train", scratch / "out", writers
            )
            transaction.commit()
        yield (
            f"A Beam worker's peak memory, for {len(source):,} photos with `--store-size 256`",
            f"{max(peaks) / 1e6:.0f} MB",
        )


_PARTS = {"verifying": _verifying, "throttled": _throttled, "beam": _beam}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos")
    parser.add_argument("--data-dir")
    parser.add_argument("--only", choices=_PARTS)
    parser.add_argument("--page", type=Path)
    args = parser.parse_args()
    if args.only and args.page:
        parser.error("--page needs every part. Leave out --only.")
    table = "| What | Measured |\n|---|---|\n"
    for name in [args.only] if args.only else _PARTS:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["INPUT_PIPELINE_CACHE"] = str(Path(folder, "cache"))
            table += "".join(f"| {what} | {figure} |\n" for what, figure in _PARTS[name](args, Path(folder)))
    print(table)
    if args.page:
        write_block(args.page, "storage", table)


if __name__ == "__main__":
    main()
