"""Compares the `siglip` recipe's batches with those of `transformers`, and its speed with `webdataset`.

```sh
python -m benchmarks.image_text COCO --peers PYTHON
```

`PYTHON` is that of an environment with torch, transformers, sentencepiece, protobuf and webdataset. The
published figures used 50 photos of COCO's val2017, with their 250 captions. Pixels are compared with those of
the Pillow processor of `transformers`.

For speed, each loader reads 4,000 pairs that repeat those, from the original JPEGs, in batches of 64. It
resizes them to 224 x 224, scales them, and tokenizes with SigLIP's vocabulary. `webdataset` is timed with
Pillow's resize and with PyTorch's, each at its best number of workers, and is spared the conversion to JAX. A
rate is the median of five turns of two seconds.
"""

import argparse
import functools
import io
import json
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import input_pipeline as ip
from benchmarks.peer_race import Peer, add_common_options, peer_in, race
from input_pipeline.transforms.tokenizers import SIGLIP

Pairs = list[tuple[Path, str]]

_BATCH_SIZE, _ROWS, _SHARDS = 64, 4000, 8


def _pairs(coco: Path) -> Pairs:
    """Returns each caption of val2017 whose photo is present, after that photo's path."""
    listed = json.loads((coco / "annotations/captions_val2017.json").read_text())
    paths = {each["id"]: coco / "val2017" / each["file_name"] for each in listed["images"]}
    pairs = [(paths[each["image_id"]], each["caption"]) for each in listed["annotations"]]
    return [pair for pair in pairs if pair[0].exists()][:_ROWS]


def _compare_processors(pairs: Pairs, peer: Peer, folder: Path) -> None:
    paths, captions = map(list, zip(*pairs[:250], strict=True))
    classes = peer("process_for_siglip", SIGLIP, folder, paths, captions)
    source = ip.from_files(paths, fields={"caption": captions})
    recipe = ip.recipes.siglip({"train": source, "test": source}, batch_size=len(source))
    batch = next(iter(ip.eval_batches(source, len(source), transform=recipe.train.transform)))
    are_equal = (np.asarray(batch["tokens"]) == np.load(folder / "their_tokens.npy")).all(axis=1)
    levels = 127.5 * np.abs(np.asarray(batch["image"]) - np.load(folder / "their_pixels.npy"))
    print(
        f"Against {classes} of {peer('versions', 'transformers', 'pillow')}: the tokens of {are_equal.sum()} "
        f"of {len(captions)} captions are equal. The pixels of {len(set(paths))} photos differ by at most "
        f"{levels.max():.2f} levels, and by {levels.mean():.4f} on average."
    )


def _write_shards(pairs: Pairs, folder: Path) -> list[Path]:
    """Repeats the pairs. A number makes each caption unique, so that no cache of tokens can help."""
    folder.mkdir()
    shards = [folder / f"train-{number:03}.tar" for number in range(_SHARDS)]
    for shard, rows in zip(shards, np.array_split(np.arange(_ROWS), _SHARDS), strict=True):
        with tarfile.open(shard, "w", format=tarfile.USTAR_FORMAT) as archive:
            for row in rows:
                path, caption = pairs[row % len(pairs)]
                for suffix, data in (("jpg", path.read_bytes()), ("txt", f"{caption} {row}".encode())):
                    member = tarfile.TarInfo(f"{row:06}.{suffix}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
    return shards


def _compare_loaders(pairs: Pairs, peer: Peer, folder: Path, args: Any) -> None:
    shards = _write_shards(pairs, folder / "shards")
    source = ip.load(folder / "shards", label="")
    recipe = ip.recipes.siglip({"train": source, "test": source}, batch_size=_BATCH_SIZE)
    print(
        f"{_ROWS:,} pairs, in batches of {_BATCH_SIZE}; {peer('versions', 'webdataset', 'torch', 'pillow')}"
    )
    time_peer = functools.partial(peer, "time_webdataset", shards, SIGLIP)
    peers = {
        f"webdataset, with {resizer}'s resize": functools.partial(time_peer, resizer, _BATCH_SIZE)
        for resizer in ("Pillow", "PyTorch")
    }
    race({"input_pipeline": recipe.train}, peers, args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "coco", type=Path, help="holds annotations/captions_val2017.json and some of val2017/"
    )
    add_common_options(parser)
    args = parser.parse_args()
    pairs = _pairs(args.coco)
    with tempfile.TemporaryDirectory() as folder, peer_in(args.peers) as peer:
        if args.only != "speed":
            _compare_processors(pairs, peer, Path(folder))
        if args.only != "agreement":
            _compare_loaders(pairs, peer, Path(folder), args)


if __name__ == "__main__":
    main()
