"""Compares our autoencoder with that of `diffusers`, and our loader of latents with a `DataLoader`.

```sh
python -m benchmarks.latents PHOTOS --peers PYTHON
```

`PYTHON` is that of an environment with torch, diffusers and Pillow. The published figures used PyTorch 2.13,
`diffusers` 0.44 and 147 ImageNet photos.

**Agreement.** `sd-vae-ft-mse` encodes and decodes four photos at 256 pixels. The largest values were 35 for a
mean, 0.012 for a standard deviation and 1.2 for a decoded pixel. Our crop is also compared with ADM's in
Pillow. They differ only for photos that ADM halves first, because we average once, by area, where Pillow
halves repeatedly and rounds the boxes of an odd side to whole pixels.

**Speed.** Each loader gives shuffled batches of 256 latents of 32 x 32 x 4, sampled, mirrored and scaled. The
data is the float32 moments of those four photos, repeated to 8,192 rows, in the page cache. The `DataLoader`
reads one PyTorch or `.npy` file for each image. It has its best number of workers, and is spared the
conversion to JAX. A rate is the median of five turns of two seconds.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

import input_pipeline as ip
from benchmarks.peer_race import Peer, Timing, add_common_options, peer_in, race
from train import models

_SIZE, _BATCH_SIZE, _PHOTOS_ENCODED, _ROWS = 256, 256, 4, 8192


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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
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
