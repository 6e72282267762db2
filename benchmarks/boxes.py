"""Compares boxes with torchvision's, times large-scale jitter, and reads annotations of COCO's size.

```sh
python -m benchmarks.boxes COCO --peers PYTHON
```

`PYTHON` is that of an environment with the peers. The published figures used torchvision 0.28, Albumentations
2.0.8, OpenCV 5.1 and SPDL 0.8, and 50 photos of COCO's val2017. `--only` chooses one part:

- `agreement` draws 200 chains of two to four geometric steps, and gives torchvision's functions the same
  draws. We drop a box when too little of it is left. Boxes that we drop while torchvision keeps at least a
  pixel are counted separately, and were 290 beside the 7,762 compared.
- `speed` has each loader flip and jitter the original JPEGs with their boxes, to uint8 batches of 16. A rate
  is the median of five turns of two seconds. Each peer reads its files from memory, and has its best number
  of workers. The peers are torchvision, Albumentations, tf.data, and hand-written OpenCV under a `DataLoader`
  and in SPDL's threads. The OpenCV code resizes only the part of the photo that the crop keeps.
- `reading` repeats the real annotations, with their polygons, to the size of COCO's train split: 118,287
  images and 860,001 boxes in 538 MB. Every photo is one blank JPEG. Each figure is from a fresh process.
"""

import argparse
import contextlib
import functools
import json
import math
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

import input_pipeline as ip
from benchmarks.peer_race import Peer, Timing, add_common_options, peer_in, race
from benchmarks.runner import batches_a_second, peak_bytes
from input_pipeline.io.packages import import_tensorflow
from input_pipeline.transforms.base import geometry_of, links_of
from input_pipeline.transforms.warp import Geometry

_INSTANCES = "annotations/instances_val2017.json"
_CHAINS, _BATCH_SIZE, _ROWS = 200, 16, 2000
_COCO_IMAGES, _COCO_BOXES = 118_287, 860_001
_STEPS = (
    ip.random_flip(),
    ip.random_vertical_flip(),
    ip.random_crop(200, pad=16, pad_if_needed=True),
    ip.center_crop((150, 260), pad_if_needed=True),
    ip.resize((180, 300)),
    ip.random_resized_crop(224),
    ip.random_rotate(45),
    ip.chain(ip.resize(200), ip.random_quarter_turn()),
    ip.chain(ip.random_scale(0.5, 2), ip.random_crop(224, pad_if_needed=True)),
    ip.resize_with_pad((200, 320)),
    ip.large_scale_jitter(320),
)


def _torchvision_calls(transform: ip.Transform, size: Sequence[int], key: np.ndarray) -> list[Any]:
    """Returns torchvision's calls for what the steps draw for one example. It never looks at our matrices."""
    calls: list[Any] = []

    def numbers(*values: Any) -> list[int]:
        return [int(np.ravel(value)[0]) for value in values]

    def cropped(_: Geometry, top: Any, left: Any, size: Any, pad: int = 0, **__: Any) -> None:
        calls.extend([("pad", [pad]), ("crop", numbers(top, left, *size))])

    def flipped(_: Geometry, down: Any = False, across: Any = False) -> None:
        calls.extend(
            (name, []) for name, x in (("vertical_flip", down), ("horizontal_flip", across)) if np.any(x)
        )

    def resized(geometry: Geometry, size: Any, _: Any, box: Any = None) -> None:
        calls.append(("resized_crop", [*numbers(*box or (0, 0, *geometry[:2])), numbers(*size)]))

    def rotated(_: Geometry, cos: Any, sin: Any, __: Any) -> None:
        calls.append(("rotate", [math.degrees(math.atan2(*numbers(sin, cos)))]))

    def recording(record: Any, method: Any) -> Any:
        return lambda *args, **options: record(*args, **options) or method(*args, **options)

    with contextlib.ExitStack() as stack:
        for record in (cropped, flipped, resized, rotated):
            method = recording(record, getattr(Geometry, record.__name__))
            stack.enter_context(mock.patch.object(Geometry, record.__name__, method))
        geometry_of(links_of(transform), size[0], size[1], key[None])
    return calls


def _compare_with_torchvision(source: ip.Source, peer: Peer) -> None:
    source = source.select(np.array(list(map(len, source.column("boxes")))) > 0)
    generator, errors, dropped = np.random.default_rng(0), [], 0
    for seed in range(_CHAINS):
        steps = [_STEPS[n] for n in generator.integers(len(_STEPS), size=generator.integers(1, 4))]
        transform = ip.chain(*steps, _STEPS[generator.choice([2, 4, 5, 9, 10])])  # These give one size.
        batch, draws = ip.Loader(source, 8, seed=seed, transform=transform).raw(0)
        ids, examples = np.asarray(batch["id"], np.int64), []
        for index, size, key in zip(
            ids, source.image_sizes(ids).tolist(), np.asarray(draws.keys), strict=True
        ):
            examples.append(
                (source.column("boxes", index).tolist(), size, _torchvision_calls(transform, size, key))
            )
        results = zip(
            peer("move_boxes", examples),
            *(np.asarray(batch[x]) for x in ("boxes", "box_labels")),
            strict=True,
        )
        for theirs, ours, labels in results:
            is_kept = labels[: len(theirs)] >= 0
            errors += np.abs(ours[: len(theirs)] - theirs)[is_kept].max(axis=1).tolist()
            dropped += sum(min(r - x, b - y) >= 1 for x, y, r, b in np.array(theirs)[~is_kept])
    print(
        f"Against {peer('versions', 'torchvision')}, in {_CHAINS} drawn chains: {len(errors):,} boxes "
        f"differ by at most {max(errors):.4f} pixels. We drop {dropped:,} more that it leaves a pixel of."
    )


def _time_tf_data(examples: list[Any], size: int, threads: int, seconds: float) -> Timing:
    """Follows TensorFlow's own detection models, which resize the whole photo and then crop it."""
    tf, slots = import_tensorflow(), max(len(labels) for _, _, labels in examples)

    def jitter(data: Any, boxes: Any, labels: Any) -> Any:
        image = tf.io.decode_jpeg(data, 3, dct_method="INTEGER_FAST")
        sides = tf.cast(tf.shape(image)[:2], tf.float32)
        if tf.random.uniform(()) < 0.5:
            image, boxes = image[:, ::-1], tf.gather(boxes, [2, 1, 0, 3], axis=1) * [-1, 1, -1, 1]
            boxes += [sides[1], 0, sides[1], 0]
        scale = tf.random.uniform((), 0.1, 2.0) * size / tf.reduce_max(sides)
        image = tf.image.resize(image, tf.cast(tf.round(sides * scale), tf.int32))
        offset = tf.floor(tf.maximum(sides * scale - size, 0) * tf.random.uniform((2,)))
        top, left = tf.unstack(tf.cast(offset, tf.int32))
        image = tf.cast(image[top : top + size, left : left + size], tf.uint8)
        boxes = tf.clip_by_value(boxes * scale - tf.tile(offset[::-1], [2]), 0, size)
        labels = tf.where(tf.reduce_min(boxes[:, 2:] - boxes[:, :2], axis=1) >= 1, labels, -1)
        return tf.image.pad_to_bounding_box(image, 0, 0, size, size), boxes, labels

    files = [Path(path).read_bytes() for path, _, _ in examples]
    boxes = np.array([[*own, *[[0] * 4] * (slots - len(own))] for _, own, _ in examples], np.float32)
    labels = [[*own, *[-1] * (slots - len(own))] for _, _, own in examples]
    dataset = tf.data.Dataset.from_tensor_slices((files, boxes, labels)).shuffle(len(files)).repeat()
    dataset = dataset.map(jitter, threads or tf.data.AUTOTUNE, deterministic=False).batch(_BATCH_SIZE)
    batches: Iterator[Any] = iter(dataset.prefetch(2))
    first = next(batches)[0].numpy()
    batches_a_second(batches, 1.0)
    return batches_a_second(batches, seconds) * _BATCH_SIZE, float(first.mean()), float(first.std())


def _race_jitter(source: ip.Source, peer: Peer, args: Any) -> None:
    fields = {name: source.column(name) for name in ("boxes", "box_labels")}
    paths = source.paths(slice(None))
    examples = [(x, y.tolist(), z.tolist()) for x, y, z in zip(paths, *fields.values(), strict=True)]
    rows = np.arange(_ROWS) % len(source)
    repeated = ip.from_files([paths[n] for n in rows], fields={k: v[rows] for k, v in fields.items()})
    print(peer("versions", "torchvision", "albumentations", "opencv-python-headless", "spdl"))
    for size in args.sizes:
        print(f"{size} x {size} uint8, in batches of {_BATCH_SIZE}:")
        jitter = ip.chain(ip.random_flip(), ip.large_scale_jitter(size))
        peers: dict[str, Any] = {
            name: functools.partial(peer, "time_jitter", examples, name.split()[0].lower(), size, _BATCH_SIZE)
            for name in ("torchvision", "Albumentations", "OpenCV by hand")
        }
        peers["SPDL"] = functools.partial(peer, "time_jitter_in_spdl", examples, size, _BATCH_SIZE)
        peers["tf.data"] = functools.partial(_time_tf_data, examples, size)
        race({"input_pipeline": ip.Loader(repeated, _BATCH_SIZE, transform=jitter)}, peers, args)


def _write_coco_sized(coco: Path, folder: Path) -> Path:
    """Repeats the real annotations, with their polygons. Every image is a link to one blank photo."""
    content = json.loads((coco / _INSTANCES).read_text())
    real, images = content["annotations"], []
    (folder / "train2017").mkdir(parents=True)
    for number in range(_COCO_IMAGES):
        path = folder / f"train2017/{number:012}.jpg"
        if number % 50_000:  # A file can have only so many links.
            os.link(path.with_stem(f"{number - number % 50_000:012}"), path)
        else:
            Image.new("L", (640, 640)).save(path)
        images.append(
            content["images"][0] | {"id": number, "file_name": path.name, "width": 640, "height": 640}
        )
    annotations = [
        real[n % len(real)] | {"id": n + 1, "image_id": n % _COCO_IMAGES} for n in range(_COCO_BOXES)
    ]
    (folder / "annotations").mkdir()
    file = folder / "annotations/instances_train2017.json"
    file.write_text(json.dumps(content | {"images": images, "annotations": annotations}))
    return file


def _timed_load(folder: Path, cache: Path, only_annotations: bool) -> str:
    from input_pipeline.formats.load import OpenDataset

    os.environ["INPUT_PIPELINE_CACHE"] = str(cache)
    start = time.perf_counter()
    if only_annotations:
        coding, annotations = OpenDataset(folder).dataset.tables["train"].boxes()  # type: ignore[attr-defined]
        boxes: Any = [coding.example(each, each.size)["boxes"] for each in annotations]
    else:
        boxes = ip.load(folder).column("boxes")
    seconds, count = time.perf_counter() - start, sum(map(len, boxes))
    return f"{len(boxes):,} images and {count:,} boxes in {seconds:.1f} s and {peak_bytes() / 1e9:.2f} GB"


def _read_coco_sized(coco: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, cache = Path(name, "coco"), Path(name, "cache")
        print(f"The file has {_write_coco_sized(coco, folder).stat().st_size / 1e6:.0f} MB.")
        cases = {"Reading and checking it": True, "With storing the photos": False, "A later load": False}
        for case, only_annotations in cases.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(
                    f"{case}: {pool.submit(_timed_load, folder, cache, only_annotations).result()}",
                    flush=True,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("coco", type=Path, help=f"holds {_INSTANCES} and its photos")
    add_common_options(parser, "reading")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1024, 640])
    args = parser.parse_args()
    source = ip.load(args.coco / _INSTANCES)
    with peer_in(args.peers) as peer:
        if args.only in (None, "agreement"):
            _compare_with_torchvision(source, peer)
        if args.only in (None, "speed"):
            _race_jitter(source, peer, args)
    if args.only in (None, "reading"):
        _read_coco_sized(args.coco)


if __name__ == "__main__":
    main()
