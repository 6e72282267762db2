"""Measures what the `blocks` and `balanced` orders do to accuracy.

```sh
python -m benchmarks.orders --data-dir DATA --page docs/reference/benchmark-tables.md
```

It trains `configs/cifar10.py:convnet` on two altered training sets: one sorted by class, and one with five
classes cut to 2%. Each is trained with the order meant for it and with the default order, and scored on the
whole test split. A cell has the mean of two seeds, and each seed's score.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import input_pipeline as ip
from benchmarks.pages import write_block

_RARE_CLASSES, _RARE_SHARE = range(5, 10), 0.02
_CASES = {"Sorted by class": "blocks", "Five classes cut to 2%": "balanced"}


def _save(case: str, data_dir: str, folder: Path) -> None:
    train = ip.load("cifar10", "train[:98%]", data_dir=data_dir)
    labels = train.column("label")
    if _CASES[case] == "blocks":
        rows = np.argsort(labels, kind="stable")
    else:
        rare = (np.flatnonzero(labels == label) for label in _RARE_CLASSES)
        cut = np.concatenate([own[round(_RARE_SHARE * len(own)) :] for own in rare])
        rows = np.setdiff1d(np.arange(len(train)), cut)
    train.select(rows).save(folder / "train")
    ip.load("cifar10", "test", data_dir=data_dir).save(folder / "test")


def _accuracy(data: Path, order: str, seed: int) -> float:
    workdir = data.with_name(f"{data.name}-{order}-{seed}")
    fields = {"dataset": data, "order": order, "seed": seed}
    flags = [f"--config.{name}={value}" for name, value in fields.items()]
    command = [
        sys.executable,
        "-m",
        "train.main",
        "--config=configs/cifar10.py:convnet",
        f"--workdir={workdir}",
    ]
    subprocess.run([*command, *flags], check=True, stdout=sys.stderr)
    accuracy = json.loads((workdir / "results.json").read_text())["eval"]["test"]["accuracy"]
    print(f"{data.name}, order {order or 'default'}, seed {seed}: {accuracy:.2%}", flush=True)
    return accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-dir", required=True)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--page", type=Path)
    args = parser.parse_args()
    lines = ["| Training set | Order | Its test accuracy | The default order's |", "|---|---|---|---|"]
    with tempfile.TemporaryDirectory() as scratch:
        for case, order in _CASES.items():
            _save(case, args.data_dir, data := Path(scratch, order))
            runs = [[_accuracy(data, each, seed) for each in (order, "")] for seed in range(args.seeds)]
            cells = (f"{x.mean():.1%} ({', '.join(map('{:.1%}'.format, x))})" for x in np.transpose(runs))
            lines.append(f"| {case} | `{order}` | {' | '.join(cells)} |")
    print(table := "\n".join(lines) + "\n")
    if args.page:
        write_block(args.page, "orders", table)


if __name__ == "__main__":
    main()
