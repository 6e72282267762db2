"""Compares the features of our ViT and DINOv2 with those of the `transformers` package, on real photos.

```sh
python -m benchmarks.vit_features PHOTOS
```

It needs `torch` and `transformers`. It runs `facebook/dinov2-small` and `google/vit-base-patch16-224` on
eight photos at three sizes, and fails if a feature differs by more than 0.001.
"""

import argparse
import sys

import jax
import numpy as np
import torch
import transformers
from flax import nnx

import input_pipeline as ip
from train import models

_WEIGHTS = ("facebook/dinov2-small", "google/vit-base-patch16-224")
_SIZES = ((224, 224), (112, 112), (130, 200))  # the last has pixels past its patches
_TOLERANCE = 1e-3


def gap(weights: str, photos: ip.Source, size: tuple[int, int]) -> float:
    settings = models.vit_settings(weights)
    scaled = ip.chain(
        ip.resize(size, antialias=True), ip.normalize(mean=settings["mean"], std=settings["std"])
    )
    images = next(ip.eval_batches(photos, len(photos), transform=scaled).as_numpy())["image"]
    ours = nnx.eval_shape(
        lambda: models.ClassTokenViT((*size, 3), 1, **settings["arguments"], rngs=nnx.Rngs(0))
    )
    models.load_pretrained(ours, weights, head=False)
    del ours.head
    theirs = transformers.AutoModel.from_pretrained(weights).eval()
    options = {"interpolate_pos_encoding": True} if theirs.config.model_type == "vit" else {}
    with torch.no_grad():
        expected = theirs(torch.from_numpy(images).permute(0, 3, 1, 2), **options).last_hidden_state[:, 0]
    with jax.default_matmul_precision("highest"):
        return float(np.abs(jax.jit(models.ClassTokenViT.features)(ours, images) - expected.numpy()).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", help="a folder")
    parser.add_argument("--count", type=int, default=8)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    photos, gaps = ip.from_files(ip.support.photos_under(args.photos)[: args.count]), []
    for weights in _WEIGHTS:
        for size in _SIZES:
            gaps.append(gap(weights, photos, size))
            print(f"{weights}, {len(photos)} photos at {size}: within {gaps[-1]:.1e}", flush=True)
    if not np.max(gaps) < _TOLERANCE:
        sys.exit(f"The features differ by more than {_TOLERANCE}.")


if __name__ == "__main__":
    main()
