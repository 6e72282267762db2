"""Tries inputs that could make time, memory or disk reads grow too fast, at their full size and at a tenth.

```sh
python -m benchmarks.growth --data-dir DATA --photos PHOTOS
```

It needs Linux. Every input is made from the real data, and each figure comes from a fresh process with the
default memory budgets. `--only` chooses cases, and `--checkout` measures another checkout's library. Compare
times only within a row.

- Most cases give the rise in peak resident size, which also counts mapped files and libraries that load
  meanwhile. They cover many classes, 24-megapixel JPEGs, 64 threads and very large batches.
- `cold_rows` and `cold_photos` read ten shuffled batches from a store that is not in the page cache. They
  give the bytes that left the disk, over the bytes of the rows that were read.
- The `map_` cases give the whole process's peak resident size. Their function is one jitted matrix product,
  so nearly all of the time is `map`'s own. Their published figures are medians of three runs.
"""

import argparse
import gc
import io
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

_HERE = Path(__file__).resolve().parents[1]
_THREADS = 64


class Setting(NamedTuple):
    ip: Any  # the checkout's input_pipeline
    scratch: Path
    photos: list[Path]
    data_dir: str | None
    share: float  # of the case's size

    def scaled(self, size: int) -> int:
        return round(size * self.share)


Work = Callable[[], Any]


def _large_jpeg(setting: Setting, **options: Any) -> bytes:
    """A mosaic of the photos, of 24 megapixels."""
    width, height = (round(side * setting.share**0.5) for side in (6000, 4000))
    mosaic, corners = Image.new("RGB", (width, height)), np.ndindex(width // 400 + 1, height // 400 + 1)
    for number, (x, y) in enumerate(corners):
        mosaic.paste(
            Image.open(setting.photos[number % len(setting.photos)]).resize((400, 400)), (400 * x, 400 * y)
        )
    mosaic.save(file := io.BytesIO(), "JPEG", quality=90, **options)
    return file.getvalue()


def _links(setting: Setting, targets: list[Path], count: int, classes: int) -> Path:
    for number in range(count):
        (folder := setting.scratch / f"photos/{number % classes}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.jpg").symlink_to(targets[number % len(targets)])
    return setting.scratch / "photos"


def _drain(loader: Any, steps: int, pause: float = 0) -> None:
    for batch in loader.iterate(stop=steps):
        batch["image"].block_until_ready()
        time.sleep(pause)
        pause = 0


def _cold(setting: Setting, store: Path, transform: Any, batch_size: int) -> Work:
    """Its figure is the bytes that left the disk, over those of the rows that were read."""
    steps, files = setting.scaled(10), list(store.glob("*.bin"))

    def read() -> int:
        _drain(loader := setting.ip.Loader(setting.ip.load(store), batch_size, transform=transform), steps)
        return len(loader.source)

    def work() -> str:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        share = steps * batch_size / read()
        moved = 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before)
        return f"{moved / (share * sum(file.stat().st_size for file in files)):.1f} times the bytes"

    read()  # This loads all the code.
    gc.collect()  # Pages that are still mapped, or not yet written, would stay in the cache.
    os.sync()
    for file in files:
        with file.open("rb") as handle:
            os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return work


def cold_rows(setting: Setting) -> Work:
    """10 batches of 256 from a cold store of 500,000 rows of 3 kB"""
    cifar = setting.ip.load("cifar10", data_dir=setting.data_dir)
    cifar.select(np.arange(setting.scaled(500_000)) % len(cifar)).save(store := setting.scratch / "store")
    return _cold(setting, store, setting.ip.normalize(), 256)


def cold_photos(setting: Setting) -> Work:
    """10 batches of 32 from a cold store of 10,000 photos"""
    photos = setting.ip.from_files(setting.photos)
    photos.select(np.arange(setting.scaled(10_000)) % len(photos)).save(store := setting.scratch / "store")
    return _cold(setting, store, setting.ip.random_resized_crop(224), 32)


def _loading(setting: Setting, classes: int) -> Work:
    Image.open(setting.photos[0]).resize((8, 8)).save(small := setting.scratch / "small.jpg")
    setting.ip.load(folder := _links(setting, [small], setting.scaled(21_000), classes))
    return lambda: setting.ip.load(folder)


def many_classes(setting: Setting) -> Work:
    """`load` of 21,000 prepared files, a class each"""
    return _loading(setting, setting.scaled(21_000))


def few_classes(setting: Setting) -> Work:
    """The same files in 100 classes"""
    return _loading(setting, 100)


def few_shot(setting: Setting) -> Work:
    """`few_shot` on 21,000 classes of 50"""
    source = setting.ip.from_arrays({"label": np.tile(np.arange(setting.scaled(21_000)), 50)})
    return lambda: setting.ip.few_shot(source, 5)


def _object(setting: Setting, **options: Any) -> Any:
    data = _large_jpeg(setting)
    return setting.ip.as_source([{"image": data, "label": n % 2} for n in range(256)], **options)


def object_batch(setting: Setting) -> Work:
    """`as_source` on 24-megapixel JPEG bytes: a batch of 256"""
    loader = setting.ip.Loader(
        _object(setting, mixed_sizes=True), 256, transform=setting.ip.random_resized_crop(224)
    )
    return lambda: _drain(loader, 1)


def object_batch_of_one_size(setting: Setting) -> Work:
    """The same without `mixed_sizes`"""
    loader = setting.ip.Loader(_object(setting), 256, transform=setting.ip.random_resized_crop(224))
    return lambda: _drain(loader, 1)


def object_state(setting: Setting) -> Work:
    """Its `get_state`"""
    return iter(
        setting.ip.Loader(_object(setting, mixed_sizes=True), 8, transform=setting.ip.resize(8))
    ).get_state


def object_labels(setting: Setting) -> Work:
    """Its `column("label")`"""
    source = _object(setting, mixed_sizes=True)
    return lambda: source.column("label")


def _threads(setting: Setting, data: bytes, *steps: Any, count: int = 2 * _THREADS) -> Work:
    (file := setting.scratch / "photo").write_bytes(data)
    source, transform = setting.ip.from_files([file]), setting.ip.chain(*steps)
    _drain(setting.ip.Loader(source, 1, transform=setting.ip.center_crop(1)), 1)  # loads the code
    return lambda: _drain(setting.ip.Loader(source, count // 2, transform=transform, num_threads=_THREADS), 2)


def flip_last(setting: Setting) -> Work:
    """128 photos of 24 megapixels on 64 threads: crop, then flip"""
    return _threads(
        setting, _large_jpeg(setting), setting.ip.random_resized_crop(224), setting.ip.random_flip()
    )


def flip_first(setting: Setting) -> Work:
    """The same with the flip first"""
    return _threads(
        setting, _large_jpeg(setting), setting.ip.random_flip(), setting.ip.random_resized_crop(224)
    )


def progressive(setting: Setting) -> Work:
    """The same, progressive"""
    return _threads(setting, _large_jpeg(setting, progressive=True), setting.ip.random_resized_crop(224))


def sliver(setting: Setting) -> Work:
    """A 1 x 30,000 PNG through `resize(short_side=256)` and a crop, twice"""
    Image.open(setting.photos[0]).resize((setting.scaled(30_000), 1)).save(file := io.BytesIO(), "PNG")
    return _threads(
        setting, file.getvalue(), setting.ip.resize(short_side=256), setting.ip.center_crop(224), count=2
    )


def large_batches(setting: Setting) -> Work:
    """CIFAR-10 in batches of 8,192 on 64 threads, for a slow consumer"""
    source, transform = setting.ip.load("cifar10", data_dir=setting.data_dir), setting.ip.normalize()
    loader = setting.ip.Loader(source, setting.scaled(8192), transform=transform, num_threads=_THREADS)
    return lambda: _drain(loader, 200, pause=15)


def _mapping(setting: Setting, source: Any, width: int, **options: Any) -> Work:
    """Its figure is the whole process's peak, and the store's size. The function is compiled beforehand."""
    import jax

    weights = np.random.default_rng(0).normal(size=(48, width)).astype(np.float32)

    @jax.jit
    def encode(batch: Any) -> dict[str, Any]:
        return {"features": batch["image"][:, :4, :4].reshape(-1, 48) @ weights}

    def work() -> str:
        source.map(encode, store := setting.scratch / "store", keep="label", **options)
        size = sum(file.stat().st_size for file in store.iterdir())
        return f"{size / 1e6:,.0f} MB stored, peak of {_kilobytes('self', 'VmHWM') / 1000:,.0f} MB"

    source.select(slice(8)).map(encode, setting.scratch / "first", **options)
    return work


def map_wide_rows(setting: Setting) -> Work:
    """`map` from 50,000 CIFAR-10 images to rows of 32 kB"""
    cifar = setting.ip.load("cifar10", data_dir=setting.data_dir)
    return _mapping(setting, cifar.select(slice(setting.scaled(50_000))), 8192)


def map_many_rows(setting: Setting) -> Work:
    """`map` from 2,000,000 rows, which repeat CIFAR-10, to rows of 512 bytes"""
    cifar = setting.ip.load("cifar10", data_dir=setting.data_dir)
    return _mapping(setting, cifar.select(np.arange(setting.scaled(2_000_000)) % len(cifar)), 128)


def map_photos(setting: Setting) -> Work:
    """`map` from 20,000 photos through `resize(224)` to rows of 32 kB"""
    photos = setting.ip.from_files(setting.photos[:1000])
    source = photos.select(np.arange(setting.scaled(20_000)) % len(photos))
    source = source.with_columns(label=np.arange(len(source)) % 10)
    return _mapping(setting, source, 8192, transform=setting.ip.resize(224), batch_size=64)


_CASES = {
    case.__name__: case
    for case in (
        *(cold_rows, cold_photos, many_classes, few_classes, few_shot),
        *(object_batch, object_batch_of_one_size, object_state, object_labels),
        *(flip_last, flip_first, progressive, sliver, large_batches),
        *(map_wide_rows, map_many_rows, map_photos),
    )
}


def _kilobytes(process: int | str, name: str, file: str = "status") -> int:
    lines = Path(f"/proc/{process}/{file}" if process else f"/proc/{file}").read_text().splitlines()
    return next((int(line.split()[1]) for line in lines if line.startswith(f"{name}:")), 0)


def _measure(args: argparse.Namespace) -> None:
    import input_pipeline

    photos = sorted(
        file for file in args.photos.resolve().rglob("*") if file.suffix.lower() in (".jpg", ".jpeg")
    )
    work = _CASES[args.only[0]](Setting(input_pipeline, args.scratch, photos, args.data_dir, args.share))
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start, cpu = _kilobytes("self", "VmRSS"), time.perf_counter(), time.process_time()
    figure, seconds = work(), time.perf_counter() - start
    memory = (
        f"+{(_kilobytes('self', 'VmHWM') - before) / 1000:,.0f} MB, {time.process_time() - cpu:.2f} s of CPU"
    )
    print(f"{figure}, {seconds:.2f} s" if isinstance(figure, str) else memory)


def _in_a_process(args: argparse.Namespace, name: str, share: float) -> str:
    """It is stopped before the machine runs out of memory."""
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        flags = f"--only={name}", f"--share={share}", f"--scratch={scratch}", f"--photos={args.photos}"
        command = [sys.executable, "-P", __file__, *flags, f"--data-dir={args.data_dir or ''}"]
        variables = os.environ | {
            "PYTHONPATH": str(args.checkout),
            "INPUT_PIPELINE_CACHE": f"{scratch}/cache",
        }
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as process:
            while process.poll() is None:
                if _kilobytes("", "MemAvailable", "meminfo") < 2_000_000:
                    used = _kilobytes(process.pid, "VmRSS")
                    process.kill()
                    return f"stopped at {used / 1000:,.0f} MB"
                time.sleep(0.05)
            return process.communicate()[0].strip() or "failed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-dir", help="holds CIFAR-10")
    parser.add_argument("--photos", type=Path, required=True, help="a folder of JPEGs")
    parser.add_argument("--checkout", type=Path, default=_HERE, help="whose library to measure")
    parser.add_argument("--scratch", type=Path, help="a folder on a real disk, if the temporary one is not")
    parser.add_argument("--only", nargs="+", choices=list(_CASES), default=list(_CASES))
    parser.add_argument("--share", type=float, help=argparse.SUPPRESS)
    if (args := parser.parse_args()).share:
        return _measure(args)
    print("| Case | At its size | At a tenth |\n|---|---|---|")
    for name in args.only:
        print(
            f"| {_CASES[name].__doc__} | {' | '.join(_in_a_process(args, name, x) for x in (1, 0.1))} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
