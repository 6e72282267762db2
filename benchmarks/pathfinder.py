"""Times the Pathfinder generator, and compares its images with those of the published generator.

```sh
python -m benchmarks.pathfinder --data-dir PUBLISHED
python -m benchmarks.pathfinder --data-dir PUBLISHED --workdir RUN
```

The first command times generating and storing each level, and draws both generators' images side by side. It
also looks for shortcuts in hard images, by guessing the label from the amount of ink, from the distance
between the discs, and from both. The guesses are cross-validated nearest neighbours on 1,000 images, and vary
by about 2 points. Ours are means of ten seeds. The second command scores a finished run on both generators.

At 32 pixels, our geometry was fitted to statistics of some 200 of the 4,000 published easy images, with the
gap in accuracy between the two generators in view. So that gap may be a little optimistic. On the hard level
we mark the path whose start is most nearly as far from both ends, and at 32 pixels we redraw an image where
those distances differ by over 1.5 pixels. The published generator does neither.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import input_pipeline as ip
from input_pipeline.formats.named.pathfinder_generator import LEVELS
from train.restore import open_run
from train.tasks.pictures import side_by_side

_FOLDS, _NEIGHBOURS = 5, 0.1  # the share of examples that vote on each


def report_speed() -> None:
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, INPUT_PIPELINE_CACHE=cache):
        for side, size in ((32, 40_000), (128, 4096)):
            for level in LEVELS:
                start = time.perf_counter()
                ip.pathfinder(side, level=level, size=size)
                print(
                    f"{side} px, {level}: {size / (time.perf_counter() - start):,.0f} images a second, stored"
                )


def report_transfer(workdir: Path, data_dir: str) -> None:
    task, learner, state = open_run(workdir)
    ours = learner.evaluate(state, ["test"])["test"]
    published = ip.load("pathfinder32", task.config.level, data_dir=data_dir)
    task.data = ip.recipes.lra({"train": published}, batch_size=task.config.batch_size)
    theirs = learner.evaluate(state, ["train"])["train"]
    for name, scores in (("generated", ours), ("published", theirs)):
        print(f"Trained on generated images, on {scores['count']:,} {name} ones: {scores['accuracy']:.1%}")


def _ink_and_disc_distance(images: np.ndarray) -> np.ndarray:
    """The discs are taken to be the two places, apart, where a whole cross of pixels is brightest."""
    x = np.pad(images[..., 0].astype(float), [(0, 0), (1, 1), (1, 1)])
    cross = np.minimum.reduce(
        [x[:, 1:-1, 1:-1], x[:, :-2, 1:-1], x[:, 2:, 1:-1], x[:, 1:-1, :-2], x[:, 1:-1, 2:]]
    )
    cross, places = cross.reshape(len(x), -1), np.argwhere(np.ones(images.shape[1:3]))
    distances = np.linalg.norm(places - places[cross.argmax(axis=1)][:, None], axis=-1)
    second = np.where(distances > 2, cross, -1).argmax(axis=1)
    return np.column_stack([images.mean(axis=(1, 2, 3)), distances[np.arange(len(x)), second]])


def _held_out_accuracy(features: np.ndarray, labels: np.ndarray) -> float:
    """Cross-validated nearest neighbours, which would find a curved rule too."""
    features = features / features.std(axis=0)
    folds = np.arange(len(labels)) % _FOLDS
    distances = np.linalg.norm(features[:, None] - features, axis=-1) + 1e9 * (folds[:, None] == folds)
    votes = labels[distances.argsort(axis=1)[:, : int(_NEIGHBOURS * len(labels)) | 1]].mean(axis=1)
    return float(np.mean((votes > 0.5) == labels))


def report_shortcuts(data_dir: str, picture: Path) -> None:
    published = ip.load("pathfinder32", "hard", data_dir=data_dir)[:2000]
    size = len(published["label"])
    generated = [ip.pathfinder(32, level="hard", size=size, seed=seed)[:] for seed in range(10)]
    for name, columns in (("ink", [0]), ("disc distance", [1]), ("both", [0, 1])):
        theirs, *ours = (
            _held_out_accuracy(_ink_and_disc_distance(each["image"])[:, columns], each["label"])
            for each in (published, *generated)
        )
        print(f"Hard, {size:,} images, label from {name}: published {theirs:.1%}, ", end="")
        print(f"generated {np.mean(ours):.1%} (sd {np.std(ours):.1%} over {len(ours)} seeds)")
    both = {"published": published["image"], "generated": generated[0]["image"]}
    side_by_side(jax.tree.map(lambda images: images[:24] / 127.5 - 1, both)).save(picture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--data-dir", help="holds published pathfinder32 images; without it, only speed is shown"
    )
    parser.add_argument(
        "--workdir", type=Path, help="a finished run on generated images, to score on both, and no more"
    )
    parser.add_argument("--picture", type=Path, default=Path("pathfinder.png"))
    args = parser.parse_args()
    if args.workdir:
        report_transfer(args.workdir.resolve(), args.data_dir)
        return
    report_speed()
    if args.data_dir:
        report_shortcuts(args.data_dir, args.picture)


if __name__ == "__main__":
    main()
