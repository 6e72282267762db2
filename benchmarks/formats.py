"""Times preparing each format, and compares our loader with those of `datasets` and `webdataset`.

```sh
python -m benchmarks.formats PHOTOS --page docs/reference/benchmark-tables.md
```

It needs Linux and `torch`. `PHOTOS` holds class folders of JPEGs, which are repeated to make up the rows. The
published figures used 147 ImageNet photos. `datasets` and `webdataset` write their own files.

The first table times the random resized crop without antialiasing, at batch 64, on 10,000 original JPEGs. A
rate is the median of nine turns of two seconds. Each peer reads its own files under a `DataLoader` with a
worker for each core, and decodes with libjpeg-turbo and OpenCV, which is faster than its usual Pillow. Our
preparing decodes and indexes every photo once.

In the second table the photos are 96 x 96. Each figure is one fresh process's time in `load`, or its peak
memory. That includes pandas, which pyarrow imports where it is installed.
"""

import argparse
import importlib.util
import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image, ImageOps

from benchmarks.forms import FORMS, Photos
from benchmarks.pages import write_block
from benchmarks.report import Result
from benchmarks.throughput import compare
from benchmarks.workloads import FROM_FORMS, OURS, Job
from input_pipeline.support import photos_under

_FEW, _MANY = 10_000, 100_000
_SIDE = 96  # of the photos whose preparing is timed
_PREPARE = """
import sys, time
import input_pipeline as ip
from benchmarks.runner import peak_bytes
start = time.perf_counter()
print(len(ip.load(sys.argv[1])), time.perf_counter() - start, peak_bytes())
"""


def repeated(folder: Path, count: int, *, side: int | None = None) -> Photos:
    paths = list(map(Path, photos_under(folder)))
    files = [_shrunk(path, side) if side else path.read_bytes() for path in paths]
    names = sorted({path.parent.name for path in paths})
    rows, labels = [row % len(paths) for row in range(count)], [names.index(x.parent.name) for x in paths]
    return Photos([files[row] for row in rows], [labels[row] for row in rows], names)


def _shrunk(path: Path, side: int) -> bytes:
    ImageOps.fit(Image.open(path).convert("RGB"), (side, side)).save(file := io.BytesIO(), "JPEG", quality=95)
    return file.getvalue()


def prepared(path: Path, cache: Path, rows: int) -> tuple[float, float]:
    """Returns the seconds that a fresh process takes to load `path`, and its peak megabytes."""
    variables = os.environ | {"INPUT_PIPELINE_CACHE": str(cache)}
    ran = subprocess.run(
        [sys.executable, "-c", _PREPARE, path], env=variables, capture_output=True, text=True
    )
    if ran.returncode or int(ran.stdout.split()[0]) != rows:
        sys.exit(f"{path} did not give {rows:,} rows.\n{ran.stdout}{ran.stderr}")
    return float(ran.stdout.split()[1]), int(ran.stdout.split()[2]) / 1e6


def growth(form: str, folder: Path) -> str:
    figures = []
    for rows in (_FEW // 10, _FEW, _MANY):  # The first is a warm-up.
        with tempfile.TemporaryDirectory() as scratch:
            path = FORMS[form](repeated(folder, rows, side=_SIDE), Path(scratch, "data"))
            figures.append(prepared(path, Path(scratch, "cache"), rows))
    (short, small), (long, large) = figures[1:]
    return (
        f"| {form} | {short:.1f} s | {long:.1f} s | {long / short:.1f}x "
        f"| {small:,.0f} MB | {large:,.0f} MB | {large / small:.2f}x |"
    )


def speed(form: str, folder: Path, scratch: Path, args: argparse.Namespace) -> str:
    (peer,) = FROM_FORMS[form].others
    if not importlib.util.find_spec("torch"):
        return f"| {form} | `{peer}` needs torch, which is not installed | | | | |"
    from benchmarks.contenders.their_formats import arrow_copy

    os.environ["INPUT_PIPELINE_CACHE"] = str(scratch / "cache")
    job = Job(form, None, None, str(FORMS[form](repeated(folder, _FEW), scratch / "data")), scratch)
    seconds, _ = prepared(scratch / "data", scratch / "cache", _FEW)
    theirs, start = "None", time.perf_counter()
    if peer == "datasets":
        arrow_copy(job)
        theirs = f"{time.perf_counter() - start:.1f} s"
    ours, other = map(compare(job, [peer], args).__getitem__, (OURS, peer))
    if not (isinstance(ours, Result) and isinstance(other, Result)):
        sys.exit(f"{OURS}: {ours}; {peer}: {other}")
    rates = f"{ours.rate:,.0f} | `{peer}`: {other.rate:,.0f} | {ours.rate / other.rate:.2f}x"
    return f"| {form} | {rates} | {seconds:.1f} s | {theirs} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", nargs="+", choices=list(FORMS), default=list(FORMS))
    parser.add_argument("--repeats", type=int, default=9, help="turns for each loader")
    parser.add_argument("--seconds", type=float, default=2.0, help="the length of a turn")
    parser.add_argument("--page", type=Path, help="a Markdown page to put the tables in")
    parser.set_defaults(starts=1)
    args, lines = parser.parse_args(), list[str]()

    def say(*more: str) -> None:
        lines.extend(more)
        print(*more, sep="\n", flush=True)

    say("| Form | Ours, images a second | Its own loader | Ours is | Our preparing | Its preparing |")
    say("|---|--:|--:|--:|--:|--:|")
    for form in (form for form in args.only if form in FROM_FORMS):
        with tempfile.TemporaryDirectory() as scratch:
            say(speed(form, args.photos, Path(scratch), args))
    say(
        "",
        f"| Form | Preparing {_FEW:,} rows | {_MANY:,} | Ratio | Memory for {_FEW:,} | {_MANY:,} | Ratio |",
    )
    say("|---|--:|--:|--:|--:|--:|--:|")
    for form in args.only:
        say(growth(form, args.photos))
    if args.page:
        write_block(args.page, "formats", "\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
