"""Counts how many of a diffusion run's samples a classifier assigns to the class that was asked for.

```sh
python -m train.main --workdir=runs/diffusion --mode=sample --num_samples=500
python -m benchmarks.sample_accuracy runs/diffusion/sampled.npz runs/mnist
```
"""

import argparse
from pathlib import Path

import numpy as np

import input_pipeline as ip
from train.restore import open_run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("samples", type=Path, help="the sampled.npz that --mode=sample wrote")
    parser.add_argument("classifier", type=Path, help="the workdir of a finished classification run")
    args = parser.parse_args()
    task, learner, state = open_run(args.classifier.resolve())
    samples = ip.from_arrays(dict(np.load(args.samples)))
    task.data = ip.recipes.classification({"train": task.data.train.source, "test": samples})
    scores = learner.evaluate(state, ["test"])["test"]
    print(f"{scores['accuracy']:.1%} of {scores['count']} samples read as the class asked for")


if __name__ == "__main__":
    main()
