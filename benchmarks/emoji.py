"""Splits the emoji data set for retrieval, and scores a SigLIP run on it.

```sh
python -m benchmarks.emoji split EMOJI emoji.csv
python -m train.main --config=configs/siglip.py --config.dataset=emoji.csv --workdir=runs/siglip
python -m benchmarks.emoji score emoji.csv runs/siglip
```

`EMOJI` has `captions.csv`, with a row for each of 1,906 emoji in the styles `google` and `twitter`, at 64
pixels. The test split is the `twitter` picture of every fourth emoji, from the first on. Training has all the
other pictures, so it sees each test caption with one picture in another style. Settings were chosen with
`split --tuning`, which scores another quarter of the `twitter` pictures and leaves the test pictures out.

Nine test pictures are identical to training pictures of other emoji. A run leaves them out of its own score,
so that score is among 468. `score` takes all 477, as the split defines them.
"""

import argparse
import csv
from pathlib import Path

import numpy as np

import input_pipeline as ip
import train
from train.tasks.retrieval import Embeddings, recalls

_EVERY = 4
_TEST_OFFSET, _VALIDATION_OFFSET = 0, 2


def write_split(folder: Path, output: Path, *, tuning: bool = False) -> None:
    """Writes the CSV. With `tuning`, the test pictures are left out, and as many others are held out."""
    with (folder / "captions.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    places = {code: number % _EVERY for number, code in enumerate(dict.fromkeys(row["code"] for row in rows))}
    held_out = {_TEST_OFFSET: None, _VALIDATION_OFFSET: "validation"} if tuning else {_TEST_OFFSET: "test"}
    with output.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file_name", "caption", "split"])
        for row in rows:
            split = held_out.get(places[row["code"]], "train") if row["vendor"] == "twitter" else "train"
            if split:
                writer.writerow([folder.resolve() / row["file_name"], row["caption"], split])


def score(table: Path, workdir: Path) -> None:
    """Prints a run's recalls among every picture of the table's test split."""
    test, run = ip.load(table, "test"), train.load(workdir)
    images = run.predict(test.paths(slice(None)))
    texts = run.embed_texts(test.column("caption").tolist())
    print(f"Among {len(test)} pictures:")
    for name, value in recalls(Embeddings(images, texts, np.arange(len(test)))).items():
        print(f"  {name} {value:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    splitting, scoring = commands.add_parser("split"), commands.add_parser("score")
    splitting.add_argument("folder", type=Path, help="the folder that has captions.csv")
    splitting.add_argument("table", type=Path, help="the CSV to write")
    splitting.add_argument("--tuning", action="store_true", help="hold out other pictures, for tuning")
    scoring.add_argument("table", type=Path, help="the CSV that split wrote")
    scoring.add_argument("workdir", type=Path, help="a finished siglip run")
    args = parser.parse_args()
    if args.command == "split":
        write_split(args.folder, args.table, tuning=args.tuning)
    else:
        score(args.table, args.workdir)


if __name__ == "__main__":
    main()
