"""Compares `compat.flax_imagenet` with the input module of Flax's ImageNet example, on real photos.

```sh
python -m benchmarks.flax_imagenet FLAX/examples/imagenet/input_pipeline.py PHOTOS
```

The published figures used the example of Flax 0.12.8, TensorFlow 2.22, and 147 ImageNet photos. These are
repeated to make 10,000 training and 1,100 validation examples, in 20 shards each. Batches have 128 images of
224 x 224. `--dtype bfloat16` changes their type.

Evaluation batches are compared twice, in pixel levels of 0 to 255: with the example as it is, and with the
example decoding JPEGs by libjpeg's accurate transform, as we do. The second comparison shows how much of the
difference is the decoder's. On photos of thousands of pixels a side, the resize can add a fraction of a
level, because TensorFlow computes positions in float32 and we compute them exactly.

Training batches are consumed as the example's `train.py` consumes them, through `prefetch_to_device`, with no
model. Each rate is the median of five alternating turns of three seconds. Batches made ahead of a turn do not
count, and neither does preparing the store.
"""

import argparse
import collections
import itertools
import os
import runpy
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from flax import jax_utils

from input_pipeline.compat import flax_imagenet
from input_pipeline.support import photos_under

CreateSplit = Callable[..., Any]

_BATCH_SIZE, _SHUFFLE_BUFFER_SIZE, _PREFETCH = 128, 2048, 10  # These are the example's defaults.
# The train split is far larger than a processor's cache, and too large for TFDS to cache by itself.
_SPLIT_SIZES, _SHARDS = {"train": 10_000, "validation": 1_100}, 20
_BATCHES_MADE_AHEAD = _PREFETCH + 6  # Neither module holds more than this while it waits.
_SECONDS_PER_TURN, _IDLE_SECONDS = 3.0, 0.2


def prepared_builder(photos: str, data_dir: Path) -> Any:
    """Writes a TFDS data set whose splits repeat a folder's photos, and returns its builder."""
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    paths = list(map(Path, photos_under(Path(photos).resolve())))
    if not paths:
        raise SystemExit(f"{photos} has no photos. Give a folder with a subfolder of JPEGs for each class.")
    classes = sorted({path.parent.name for path in paths})

    def examples(count: int) -> Iterator[tuple[int, dict[str, Any]]]:
        for key, path in zip(range(count), itertools.cycle(paths)):
            yield key, {"image": path, "label": path.parent.name}

    features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=classes)}
    return tfds.dataset_builders.store_as_tfds_dataset(
        "photos",
        "1.0.0",
        tfds.features.FeaturesDict(features),
        {split: examples(count) for split, count in _SPLIT_SIZES.items()},
        data_dir=data_dir,
        download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=_SHARDS),
    )


def _decode_accurately(data: Any, window: Any, channels: int) -> Any:
    """Replaces `tf.io.decode_and_crop_jpeg` with libjpeg's default decoding, which gives our pixels."""
    pixels = tf.io.decode_jpeg(data, channels, dct_method="INTEGER_ACCURATE")
    return tf.image.crop_to_bounding_box(pixels, *tf.unstack(window))


def _compare(title: str, ours: Any, theirs: Any) -> None:
    """Prints the differences over one pass of the evaluation batches, and the first batch of the next."""
    largest, means, are_labels_equal = 0.0, [], True
    steps = _SPLIT_SIZES["validation"] // _BATCH_SIZE + 1
    for one, other in zip(*(data.take(steps).as_numpy_iterator() for data in (ours, theirs)), strict=True):
        levels = np.abs(one["image"] - other["image"]) * np.array(flax_imagenet.STDDEV_RGB)
        largest = max(largest, levels.max())
        means.append(levels.mean(dtype=float))
        are_labels_equal &= np.array_equal(one["label"], other["label"])
    print(
        f"{title}: pixel levels differ by at most {largest:.3g}, and by {np.mean(means):.3g} on average. "
        f"Equal labels: {are_labels_equal}. Equal element specs: {ours.element_spec == theirs.element_spec}."
    )


def _on_devices(dataset: Any) -> Iterator[Any]:
    """Consumes a data set as the example's train loop does."""

    def by_device(tensor: Any) -> np.ndarray:
        return tensor._numpy().reshape(jax.local_device_count(), -1, *tensor.shape[1:])  # noqa: SLF001

    return jax_utils.prefetch_to_device((jax.tree.map(by_device, batch) for batch in dataset), 2)


def _turn(batches: Iterator[Any]) -> float:
    """Returns images a second. Batches made ahead do not count, and the turn ends when work on more has."""
    collections.deque(itertools.islice(batches, _BATCHES_MADE_AHEAD), maxlen=0)
    start, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < _SECONDS_PER_TURN:
        jax.block_until_ready(next(batches))
        count += _BATCH_SIZE
    is_busy = True
    while is_busy:
        before = time.process_time()
        time.sleep(_IDLE_SECONDS)
        is_busy = time.process_time() - before > _IDLE_SECONDS / 10
    return count / seconds


def _race(modules: dict[str, CreateSplit], builder: Any, dtype: str, turns: int) -> None:
    options = {
        "dtype": tf.as_dtype(dtype),
        "shuffle_buffer_size": _SHUFFLE_BUFFER_SIZE,
        "prefetch": _PREFETCH,
    }
    streams = {
        name: _on_devices(make(builder, _BATCH_SIZE, True, **options)) for name, make in modules.items()
    }
    rates: dict[str, list[float]] = {name: [] for name in modules}
    for _, name in itertools.product(range(turns), modules):
        rates[name].append(_turn(streams[name]))
    medians = {name: statistics.median(own) for name, own in rates.items()}
    for name, own in rates.items():
        print(f"{name}: {medians[name]:,.0f} images a second, from {min(own):,.0f} to {max(own):,.0f}")
    print(f"Training batches in {dtype} come {medians['ours'] / medians['theirs']:.2f} times as fast.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("module", help="the path of the example's own input_pipeline.py")
    parser.add_argument("photos", help="a folder with a subfolder of JPEGs for each class")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    ours, theirs = flax_imagenet.create_split, runpy.run_path(arguments.module)["create_split"]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["INPUT_PIPELINE_CACHE"] = str(Path(scratch, "cache"))
        builder = prepared_builder(arguments.photos, Path(scratch))
        evaluation = ours(builder, _BATCH_SIZE, False)
        _compare("Evaluation", evaluation, theirs(builder, _BATCH_SIZE, False))
        with mock.patch.object(tf.io, "decode_and_crop_jpeg", _decode_accurately):
            _compare("From the same decoded pixels", evaluation, theirs(builder, _BATCH_SIZE, False))
        _race({"ours": ours, "theirs": theirs}, builder, arguments.dtype, arguments.turns)


if __name__ == "__main__":
    main()
