"""Compares our autoencoder with diffusers', and our batches of latents with a PyTorch DataLoader's.

--peers is the Python of an environment with torch, diffusers and Pillow.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

import input_pipeline as ip
from benchmarks.runner import batches_a_second
from input_pipeline.io.resources import usable_cores
from train import models

Peer = Callable[..., Any]
Timing = tuple[float, float, float]  # Examples a second, and the mean and the deviation of a batch.

_SIZE, _BATCH_SIZE, _PHOTOS_ENCODED, _ROWS = 256, 256, 4, 8192


@contextlib.contextmanager
def peer_in(python: str) -> Iterator[Peer]:
    """Yields a function that calls one of torch_peers.py's, by its name, in another environment."""
    command = [python, "-P", str(Path(__file__).with_name("torch_peers.py"))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def call(*request: Any) -> Any:
            assert process.stdin and process.stdout
            print(json.dumps(request, default=str), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield call


def time_ours(loader: ip.Loader, seconds: float) -> Timing:
    batches = iter(loader)
    first = np.array(next(batches)["image"])
    batches_a_second(batches, 1.0)
    rate = batches_a_second(batches, seconds) * loader.batch_size
    batches.close()
    return rate, float(first.mean()), float(first.std())


def race(
    ours: Mapping[str, ip.Loader], peers: Mapping[str, Callable[[int, float], Timing]], args: Any
) -> None:
    """Prints the median rates of some turns. Each peer gets its best number of workers, in a first round."""
    workers = {}
    for name, peer in peers.items():
        rates = [peer(count, args.seconds)[0] for count in range(usable_cores() + 3)]
        workers[name] = int(np.argmax(rates))
        print(f"{name}, with 0, 1, ... workers: {', '.join(f'{rate:,.0f}' for rate in rates)}", flush=True)
    turns: dict[str, list[Timing]] = {name: [] for name in (*ours, *peers)}
    for _ in range(args.turns):
        for name, loader in ours.items():
            turns[name].append(time_ours(loader, args.seconds))
        for name, peer in peers.items():
            turns[name].append(peer(workers[name], args.seconds))
    medians = {name: statistics.median(rate for rate, _, _ in own) for name, own in turns.items()}
    print("| Loader | Workers | Examples a second | Range | First row against it | A batch's mean, std |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, own in turns.items():
        (least, *_), (most, mean, std) = min(own), max(own)
        print(
            f"| {name} | {workers.get(name, '')} | {medians[name]:,.0f} | {least:,.0f} to {most:,.0f} | "
            f"{medians[next(iter(ours))] / medians[name]:.1f}x | {mean:.2f}, {std:.2f} |"
        )


def add_common_options(parser: argparse.ArgumentParser, *more_parts: str) -> None:
    parser.add_argument("--peers", metavar="PYTHON", required=True, help="an environment with the peers")
    parser.add_argument("--only", choices=["agreement", "speed", *more_parts])
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0, help="the length of a turn")


def _all_pixels(source: ip.Source, transform: ip.Transform) -> np.ndarray:
    return np.array(next(iter(ip.eval_batches(source, len(source), transform=transform)))["image"])


def _cropped_by_pillow(path: Path) -> np.ndarray:
    """Follows ADM's description of its crop, after turning the photo upright as we do."""
    photo = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    while min(photo.size) >= 2 * _SIZE:
        photo = photo.resize((photo.width // 2, photo.height // 2), Image.Resampling.BOX)
    width, height = (round(side * (_SIZE / min(photo.size))) for side in photo.size)
    top, left = (height - _SIZE) // 2, (width - _SIZE) // 2
    pixels = np.asarray(photo.resize((width, height), Image.Resampling.BICUBIC))
    return pixels[top : top + _SIZE, left : left + _SIZE]


def _compare_crops(paths: list[Path]) -> None:
    ours = _all_pixels(ip.from_files(paths), ip.support.adm_crop(_SIZE))
    errors = np.abs(ours.astype(np.int16) - [_cropped_by_pillow(path) for path in paths])
    is_halved = np.array([min(Image.open(path).size) >= 2 * _SIZE for path in paths])
    for name, own in (("not halved", errors[~is_halved]), ("halved", errors[is_halved])):
        if len(own):
            print(
                f"ADM's crop of {len(own)} photos that are {name}: {(~own.any(axis=(1, 2, 3))).sum()} are "
                f"identical; pixels differ by {own.mean():.3f} levels on average, and by at most {own.max()}."
            )


def _compare_autoencoders(model: models.Autoencoder, images: np.ndarray, peer: Peer, folder: Path) -> None:
    mean, std = map(np.asarray, model.encode(images))
    ours = {"mean": mean, "std": std, "decoded": np.asarray(model.decode(mean))}
    np.save(folder / "images.npy", images)
    np.save(folder / "latents.npy", mean)
    peer("autoencode", models.DEFAULT_AUTOENCODER, folder)
    print(f"{len(images)} photos at {_SIZE} px, against {peer('versions', 'diffusers', 'torch')}:")
    for name, values in ours.items():
        theirs = np.load(folder / f"their_{name}.npy")
        error, sizes = np.abs(values - theirs).max(), np.abs(theirs)
        print(f"  {name}: differs by at most {error:.1e}; sizes are {sizes.min():.1e} to {sizes.max():.1e}")
    for dtype in ("float16", "bfloat16"):
        mean_error = np.abs(mean.astype(dtype).astype(np.float32) - mean).max()
        std_error = np.abs(std.astype(dtype).astype(np.float32) / std - 1).max()
        print(f"  {dtype} changes a mean by at most {mean_error:.1e}, and a std by {std_error:.2%}")


def _compare_loaders(
    model: models.Autoencoder, images: np.ndarray, peer: Peer, folder: Path, args: Any
) -> None:
    sides = [np.concatenate(model.encode(side), axis=-1) for side in (images, images[:, :, ::-1])]
    moments = np.stack(sides, axis=1).astype(args.dtype)
    np.save(folder / "moments.npy", moments)
    peer("write_latents", folder, _ROWS)
    rows = np.arange(_ROWS)
    mean, std = np.split(moments[rows % len(moments)], 2, axis=-1)
    source = ip.from_arrays({"latent_mean": mean, "latent_std": std, "label": rows % 1000})
    source.map(dict, folder / "store")  # This writes shards, as train.latents does.
    loader = ip.Loader(ip.load(folder / "store"), _BATCH_SIZE, seed=0, transform=ip.sample_latents())

    def with_files(suffix: str) -> Callable[[int, float], Timing]:
        return lambda *more: peer("time_latents", folder, _ROWS, suffix, _BATCH_SIZE, *more)

    print(f"{_ROWS:,} rows of {args.dtype}, in batches of {_BATCH_SIZE}; {peer('versions', 'torch')}")
    peers = {"DataLoader, a .pt file an image": with_files("pt"), "The same, with .npy": with_files("npy")}
    race({"input_pipeline": loader}, peers, args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder with JPEGs, at any depth")
    parser.add_argument("--dtype", choices=["float32", "float16"], default="float32", help="of both caches")
    add_common_options(parser)
    args = parser.parse_args()
    paths = sorted(path for path in args.photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    few = ip.from_files(paths[:: max(len(paths) // _PHOTOS_ENCODED, 1)][:_PHOTOS_ENCODED])
    images = _all_pixels(few, ip.chain(ip.support.adm_crop(_SIZE), ip.normalize()))
    model = models.load_autoencoder()
    with tempfile.TemporaryDirectory() as folder, peer_in(args.peers) as peer:
        if args.only != "speed":
            _compare_crops(paths)
            _compare_autoencoders(model, images, peer, Path(folder))
        if args.only != "agreement":
            _compare_loaders(model, images, peer, Path(folder), args)


if __name__ == "__main__":
    main()
