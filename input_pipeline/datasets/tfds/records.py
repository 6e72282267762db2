"""A TFDS split's examples in order, a shard at a time, with the images still encoded."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.base import buckets
from input_pipeline.base.errors import DataError
from input_pipeline.base.folders import cache_folder
from input_pipeline.base.packages import require
from input_pipeline.base.schema import Rows
from input_pipeline.interop.quiet_tensorflow import import_tensorflow

tf = import_tensorflow()
tfds = require("tensorflow_datasets")

_EXAMPLES_PER_CHUNK = 128


def features_of(info: Any) -> dict[str, Any]:
    """Each feature under its path, such as "attributes/Smiling"."""
    nested = (tfds.features.FeaturesDict,)

    def walk(features: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        for name, feature in features.items():
            yield from (
                walk(feature, f"{prefix}{name}/")
                if isinstance(feature, nested)
                else [(prefix + name, feature)]
            )

    return dict(walk(info.features, "")) if isinstance(info.features, nested) else {}


def image_field(info: Any) -> str:
    """The feature called "image", else the supervised input, else the first image of bytes."""
    features = features_of(info)
    for name in ("image", *(info.supervised_keys or ())[:1], *features):
        feature: Any = features.get(name) if isinstance(name, str) and "/" not in name else None
        is_tensor = type(feature) is tfds.features.Tensor and name == "image" and None not in feature.shape
        is_image = isinstance(feature, tfds.features.Image) or is_tensor
        if is_image and feature.np_dtype == np.uint8 and len(feature.shape) == 3:
            return name
    raise DataError(
        f"{info.name} is not an image data set: none of its features ({', '.join(features)}) is one uint8 "
        "image. Choose another, or wrap your own reader in as_source."
    )


def read_chunks(info: Any, folder: Path, split: str, names: Mapping[str, str]) -> Iterator[Rows]:
    """Yields the features that are `names`'s values, under its keys."""
    image = names["image"]
    encoded = isinstance(info.features[image], tfds.features.Image)
    decoders = {image: tfds.decode.SkipDecoding()} if encoded else None

    def parse(record: Any) -> dict[str, Any]:
        example = info.features.deserialize_example(record, decoders=decoders)
        return {ours: _at(example, theirs) for ours, theirs in names.items()}

    shards = zip(info.splits[split].filenames, info.splits[split].shard_lengths, strict=True)
    for filename, length in shards:
        count, advice = 0, f"Prepare or copy {buckets.shown(folder)} again."
        with _on_disk(folder / filename) as shard:
            try:
                examples = _records(shard, info.file_format).map(parse).batch(_EXAMPLES_PER_CHUNK)
                for chunk in examples.prefetch(1).as_numpy_iterator():
                    count += len(chunk["image"])
                    yield chunk
            except (tf.errors.OpError, RuntimeError) as error:
                reason = getattr(error, "message", str(error)).rpartition("}} ")[2].splitlines()[0]
                raise DataError(f"The shard {filename} is missing or damaged: {reason}. {advice}") from None
        if count != length:
            raise DataError(f"The shard {filename} has {count:,} examples, not {length:,}. {advice}")


def _at(example: Any, path: str) -> Any:
    if path in example:
        return example[path]
    head, _, rest = path.partition("/")
    return _at(example[head], rest)


def _records(shard: Path, file_format: Any) -> Any:
    formats = tfds.core.FileFormat
    if file_format != formats.ARRAY_RECORD:
        adapter = tfds.core.file_adapters.ADAPTER_FOR_FORMAT[file_format or formats.TFRECORD]
        return adapter.make_tf_data(str(shard))
    from array_record.python.array_record_module import ArrayRecordReader

    with contextlib.closing(ArrayRecordReader(str(shard))) as reader:
        return tf.data.Dataset.from_tensor_slices(tf.constant(reader.read_all(), tf.string))


@contextlib.contextmanager
def _on_disk(shard: Path) -> Iterator[Path]:
    """A bucket's shard is kept only while it is read."""
    if shard.exists() or buckets.address_of(shard) is None:
        yield shard
        return
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        buckets.fetch_file(shard, Path(folder, shard.name))
        yield Path(folder, shard.name)
