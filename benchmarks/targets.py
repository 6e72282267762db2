"""Multi-hot and float targets on real data, against guessing without a look at the image.

python -m benchmarks.targets --data-dir DATA [--out FOLDER]

Each is saved as an .npz and named as a shipped config's `dataset`, so the labels' form chooses the loss.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

import input_pipeline as ip
import train

_MOST_DEGREES = 45  # further, a 6 and a 9 or a 1's own slant make the angle ambiguous

Arrays = dict[str, Any]


def fine_and_coarse(data_dir: Path) -> Arrays:
    arrays: Arrays = {}
    for split in ("train", "test"):
        rows = ip.load("cifar100", split, data_dir=data_dir)[:]
        hot = np.eye(100, dtype=np.uint8)[rows["label"]], np.eye(20, dtype=np.uint8)[rows["coarse_label"]]
        arrays |= {f"x_{split}": rows["image"], f"y_{split}": np.hstack(hot)}
    return arrays


def rotated_digits(data_dir: Path) -> Arrays:
    arrays, generator = Arrays(), np.random.default_rng(0)
    for split in ("train", "test"):
        digits = ip.load("mnist", split, data_dir=data_dir)[:]["image"][..., 0]
        angles = generator.uniform(-_MOST_DEGREES, _MOST_DEGREES, len(digits)).astype(np.float32)
        turned = [
            Image.fromarray(digit).rotate(angle, Image.Resampling.BILINEAR)
            for digit, angle in zip(digits, angles, strict=True)
        ]
        arrays |= {f"x_{split}": np.array(turned), f"y_{split}": angles}
    return arrays


def _prior(arrays: Arrays) -> float:
    """A constant score's average precision is the share of examples that its class applies to."""
    shares = arrays["y_test"].mean(axis=0)
    return float(shares[shares > 0].mean())


def _constant_guess(arrays: Arrays) -> float:
    """The median is the constant with the least mean error."""
    return float(np.abs(arrays["y_test"] - np.median(arrays["y_train"])).mean())


def _measure(
    config: ConfigDict, arrays: Arrays, folder: Path, metric: str, blind: Callable[[Arrays], float]
) -> str:
    folder.parent.mkdir(parents=True, exist_ok=True)
    np.savez(file := folder.with_suffix(".npz"), **arrays)
    config.dataset = str(file)
    scores = train.train_and_evaluate(config, folder)["eval"]["test"]
    ours, theirs, sizes = scores[metric], blind(arrays), f"{len(arrays['y_train'])} + {scores['count']}"
    return f"{folder.name}, {sizes}: {metric} {ours:.4g}; blind {theirs:.4g}; ratio {ours / theirs:.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True, help="holds CIFAR-100 and MNIST")
    parser.add_argument("--out", type=Path, help="keeps the data and the workdirs")
    args = parser.parse_args()
    cifar, mnist = train.shipped_config("cifar100:convnet"), train.shipped_config("mnist")
    cifar.num_steps = 1000
    with tempfile.TemporaryDirectory() as scratch:
        out = args.out or Path(scratch)
        lines = [
            _measure(
                cifar, fine_and_coarse(args.data_dir), out / "multi_hot", "mean_average_precision", _prior
            ),
            _measure(
                mnist, rotated_digits(args.data_dir), out / "angle", "mean_absolute_error", _constant_guess
            ),
        ]
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
