"""From a TFDS split to a store's contents: which fields are kept, and how its images are."""

import contextlib
import difflib
import functools
import logging
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.formats.download import download_folder
from input_pipeline.formats.image_files import PhotoFile, PhotoOptions, checked_photos, refuse_bad_files
from input_pipeline.formats.tfds_files import Name, Prepared
from input_pipeline.images.decode import open_image
from input_pipeline.io import buckets
from input_pipeline.io.files import cache_folder
from input_pipeline.io.packages import import_tensorflow, require
from input_pipeline.schema import DataError, Rows, unknown_name
from input_pipeline.store.shards import Chunk, Contents, Piece

# A TFDS split's examples in order, a shard at a time, with the images still encoded.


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


# Having TFDS download and prepare a data set that is not on disk.


_log = logging.getLogger(__name__)


def download_and_prepare(name: Name, data_dir: Path, our_names: Sequence[str]) -> Path:
    """Returns the prepared folder. `our_names` are offered too, where `name` is unknown."""
    with _without_googles_bucket():
        builder = _builder(name, download_folder(data_dir, "tfds"), our_names)
        image_field(builder.info)
        manual_dir = data_dir / "downloads/manual"
        by_hand = " ".join((builder.MANUAL_DOWNLOAD_INSTRUCTIONS or "").split())
        needs_hand = f"{name} needs a manual download, into {manual_dir}. TFDS says: {by_hand}"
        if by_hand and not any(manual_dir.glob("*")):
            raise DataError(needs_hand)
        _log.info("TFDS is downloading and preparing %s in %s", name, builder.data_path)
        config = tfds.download.DownloadConfig(manual_dir=manual_dir, try_download_gcs=False)
        try:
            builder.download_and_prepare(download_config=config)
        except Exception as error:  # a builder can raise anything
            advice = f"Mend that, or copy a prepared {name.dataset}/ folder into {buckets.shown(data_dir)}."
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
            raise DataError(
                f"TFDS could not download and prepare {name}: {reason}. {needs_hand if by_hand else advice}"
            ) from error
    return Path(builder.data_path)


def _builder(name: Name, data_dir: Path, our_names: Sequence[str]) -> Any:
    # Asked for a name that it lacks, TFDS would search the network for a near match.
    known = tfds.list_builders(with_community_datasets=False)
    if name.dataset not in known:
        near = difflib.get_close_matches(name.dataset, {*our_names, *known}, n=1)
        others = f"Try {', '.join(our_names)}, or see the TFDS catalogue."
        guess = f"Did you mean {near[0]!r}?" if near else others
        raise ValueError(f"Unknown data set '{name}': it is no folder, and no name that TFDS knows. {guess}")
    kind = tfds.builder_cls(name.dataset)
    if name.config and name.config not in kind.builder_configs:
        raise unknown_name(
            f"config of {name.dataset}", name.config, list(kind.builder_configs)[:50] or ["none"]
        )
    try:
        return kind(data_dir=data_dir, config=name.config, version=name.version)
    except (ValueError, AssertionError, TypeError) as error:
        raise ValueError(f"TFDS has no {name}: {' '.join(str(error).split())[:400]}") from None


@contextlib.contextmanager
def _without_googles_bucket() -> Iterator[None]:
    """Merely making a builder asks that bucket for statistics, which takes minutes to fail offline."""
    switches = tfds.core.utils.gcs_utils
    before, switches._is_gcs_disabled = switches._is_gcs_disabled, True
    try:
        yield
    finally:
        switches._is_gcs_disabled = before


# From a TFDS split to a store's contents: which fields are kept, and how its images are.


_MOST_PIXELS_TO_UNPACK = 128 * 128  # larger colour images stay encoded, as photos do
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_RESERVED = {"id": "source_id", "mask": "source_mask", "image": "source_image"}
_FILE_NAMES = ("file_name", "image/filename", "filename")


def read_contents(
    prepared: Prepared, split: str, options: PhotoOptions, shape: tuple[int, ...] | None, only_labels: bool
) -> Contents:
    """A data set that we know sets the last two so as to match its own files.

    `shape` is the images', where TFDS does not declare it. `only_labels` leaves out the other fields.
    """
    origin = buckets.shown(prepared.folder)
    try:
        info = tfds.builder_from_directory(prepared.folder).info
    except Exception as error:  # a damaged description can raise anything
        reason = " ".join(str(error).split())[:200]
        raise DataError(f"TFDS cannot open {origin}: {reason}. Prepare or copy it again.") from error
    features, names = features_of(info), _kept_names(info)
    labels = {ours: features[theirs] for ours, theirs in names.items() if _is_class(features[theirs])}
    others = [name for name in names if name != "image" and (name in labels or not only_labels)]
    image, size = features[names["image"]], info.splits[split].num_examples
    shape, encoded = shape or image.shape, isinstance(image, tfds.features.Image)
    too_large = None in shape or (shape[2] == 3 and math.prod(shape[:2]) > _MOST_PIXELS_TO_UNPACK)
    options = options._replace(use_exif=bool(options.use_exif), keeps_gray_fill=True)  # TFDS ignores the tag
    decode = functools.partial(checked_photos, options) if too_large else functools.partial(_unpacked, shape)

    def pieces() -> Iterator[Piece]:
        start = 0
        for chunk in read_chunks(info, prepared.folder, split, names):
            rows = range(start, start := start + len(chunk["image"]))
            fields = {name: _stored(chunk[name], is_class=name in labels) for name in others}
            if not encoded:
                yield functools.partial(Chunk, {"image": chunk["image"], **fields})
                continue
            named = next((chunk[name] for name in _FILE_NAMES if name in chunk), None)
            paths = (f"{split}[{row}]" for row in rows) if named is None else map(_text, named)
            files = [PhotoFile(path, len(x), data=x) for path, x in zip(paths, chunk["image"], strict=True)]
            yield functools.partial(decode, files, fields)

    # Among arrays the only faults are empty files, which are always left out.
    refuse = functools.partial(refuse_bad_files, options, size) if too_large else lambda _: None
    return Contents(pieces(), size, {k: v.names for k, v in labels.items()}, origin, "Decoding", refuse)


def _kept_names(info: Any) -> dict[str, str]:
    """Our name for each feature of one shape, and TFDS's."""
    features, image = features_of(info), image_field(info)
    target = (info.supervised_keys or (None,))[-1]
    label = "label" if "label" in features or not isinstance(target, str) else target
    special = {image: "image"} | ({label: "label"} if _is_class(features.get(label)) else {})
    return {
        special.get(name) or _RESERVED.get(name, name): name
        for name, feature in features.items()
        if name == image or _has_one_shape(feature)
    }


def _is_class(feature: Any) -> bool:
    return isinstance(feature, tfds.features.ClassLabel) and bool(feature.num_classes)


def _has_one_shape(feature: Any) -> bool:
    tensor = feature.get_tensor_info()
    if not isinstance(tensor, tfds.features.TensorInfo) or tensor.sequence_rank or None in tensor.shape:
        return False
    return not tensor.shape or np.dtype(tensor.np_dtype).kind not in "OSU"


def _stored(values: np.ndarray, *, is_class: bool) -> np.ndarray:
    if values.dtype.hasobject:
        return np.array(list(map(_text, values)), str)
    return values.astype(np.int32) if is_class else values


def _text(value: bytes) -> str:
    return value.decode(errors="surrogateescape")


def _unpacked(shape: tuple[int, ...], files: Sequence[PhotoFile], fields: Rows) -> Chunk:
    images, faults = np.zeros((len(files), *shape), np.uint8), {}
    for row, file in enumerate(files):
        if not file.size:
            faults[row] = f"{file.path}: the file is empty"
            continue
        try:
            image = open_image(file.data)
            if (image.height, image.width) != shape[:2]:
                raise ValueError(f"it is {image.height} x {image.width}, not {shape[0]} x {shape[1]}")
            images[row] = np.asarray(image.convert(_MODES[shape[2]])).reshape(shape)
        except Exception as error:  # decoders raise many kinds
            raise DataError(f"Cannot decode {file.path}: {error}. Prepare the TFDS copy again.") from None
    return Chunk({"image": images, **fields}, faults)
