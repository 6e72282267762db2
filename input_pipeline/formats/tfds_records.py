"""Reads a TFDS split into a store's contents, and has TFDS download and prepare a data set that is missing.

Importing this module imports TensorFlow, so other modules import it only when they need it.
"""

import contextlib
import difflib
import functools
import logging
import math
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.formats.download import download_folder
from input_pipeline.formats.image_contents import checked_with_boxes
from input_pipeline.formats.image_files import PhotoFile, PhotoOptions, checked_photos, refuse_bad_files
from input_pipeline.formats.tfds_files import Name, Prepared
from input_pipeline.images.decode import open_image
from input_pipeline.io.files import cache_folder
from input_pipeline.io.packages import import_tensorflow, require
from input_pipeline.io.paths import AnyPath, download_file, local_folder
from input_pipeline.schema import BOX_LABELS, BOXES, KEYPOINTS, ORIGINAL_SIZE, DataError, Rows, unknown_name
from input_pipeline.sources.boxes import Annotation, BoxCoding, keys_in
from input_pipeline.store.shards import Chunk, Contents, Piece

tf = import_tensorflow()
tfds = require("tensorflow_datasets")

_EXAMPLES_PER_CHUNK = 128
_MAX_PIXELS_TO_DECODE = 128 * 128  # Larger colour images stay encoded, as photos do.
_PILLOW_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_RESERVED_NAMES = {"id": "source_id", "mask": "source_mask", "image": "source_image"}
_COUNT = "<boxes>"  # How many of an example's slots in a padded chunk hold boxes.
_FILE_NAME_FEATURES = ("file_name", "image/filename", "filename")

_log = logging.getLogger(__name__)


def read_contents(
    prepared: Prepared,
    split: str,
    options: PhotoOptions,
    shape: tuple[int, ...] | None,
    only_labels: bool,
    with_boxes: bool = False,
) -> Contents:
    """Returns the contents of a store that holds a TFDS split.

    With `shape` and `only_labels`, a named data set's TFDS copy gives the same store as its own files.

    Args:
        prepared: The TFDS folder.
        split: The split's name.
        options: How images that stay encoded are stored.
        shape: The images' shape, if it is known although TFDS does not declare it.
        only_labels: Whether to leave out all fields other than the image and the class labels.
        with_boxes: Whether to read a list of objects that have boxes, if there is one.

    Raises:
        DataError: If TFDS cannot open the folder, or it is not an image data set.
    """
    origin = str(prepared.origin)
    try:
        info = tfds.builder_from_directory(prepared.folder).info
    except Exception as error:  # Damaged metadata can raise anything.
        reason = _one_line(error)[:200]
        raise DataError(f"TFDS cannot open {origin}: {reason}. Prepare or copy it again.") from error
    features, names = _flat_features(info), _kept_features(info)
    label_names = {ours: features[x].names for ours, x in names.items() if _is_class_label(features[x])}
    others = [name for name in names if name != "image" and (name in label_names or not only_labels)]
    size = info.splits[split].num_examples

    image = features[names["image"]]
    shape = shape or image.shape
    stays_encoded = None in shape or (shape[2] == 3 and math.prod(shape[:2]) > _MAX_PIXELS_TO_DECODE)
    # TFDS ignores EXIF tags, so by default they are ignored here too.
    options = options._replace(use_exif=bool(options.use_exif), keeps_gray_fill=True)
    check = (
        functools.partial(checked_photos, options) if stays_encoded else functools.partial(_decoded, shape)
    )

    coding, box_features = _box_features(features) if with_boxes else (None, {})
    if coding:
        check = functools.partial(checked_with_boxes, check, options, coding)
        label_names |= coding.label_names

    def pieces() -> Iterator[Piece]:
        start = 0
        for chunk in _read_chunks(info, prepared.origin, split, names | box_features):
            rows = range(start, start + len(chunk["image"]))
            start = rows.stop
            fields = {name: _as_stored(chunk[name], is_label=name in label_names) for name in others}
            if not isinstance(image, tfds.features.Image):  # A plain tensor holds the pixels themselves.
                yield functools.partial(Chunk, {"image": chunk["image"], **fields})
                continue
            file_names = next((chunk[name] for name in _FILE_NAME_FEATURES if name in chunk), None)
            paths = (f"{split}[{row}]" for row in rows) if file_names is None else map(_as_text, file_names)
            files = [PhotoFile(path, len(x), data=x) for path, x in zip(paths, chunk["image"], strict=True)]
            if coding:
                files = [
                    file._replace(annotation=_annotation(chunk, box_features, n))
                    for n, file in enumerate(files)
                ]
            yield functools.partial(check, files, fields)

    # Among decoded images the only faults are empty files, which are always left out.
    refuse = functools.partial(refuse_bad_files, options, size) if stays_encoded or coding else lambda _: None
    undigested = [*coding.dtypes, ORIGINAL_SIZE] if coding else []  # Saved positions predate the boxes.
    return Contents(pieces(), size, label_names, origin, "Decoding", refuse, undigested=undigested)


def _box_features(features: Mapping[str, Any]) -> tuple[BoxCoding | None, dict[str, str]]:
    """Returns the coding of the first list of objects that have boxes, and each per-box field's feature."""
    for name in sorted(features, key=lambda name: name != "objects"):
        item = features[name].feature if isinstance(features[name], tfds.features.Sequence) else None
        members = dict(item.items()) if isinstance(item, tfds.features.FeaturesDict) else {}
        keys = {field: key for field, key in keys_in(members).items() if field != KEYPOINTS}
        if isinstance(members.get(keys.get(BOXES, "")), tfds.features.BBoxFeature):
            if not _is_class_label(label := members.get(keys.get(BOX_LABELS, ""))):
                keys.pop(BOX_LABELS, None)
            names = label.names if label and BOX_LABELS in keys else ["object"]
            others = {
                x: np.dtype("f4" if x == "box_area" else bool) for x in keys if x not in (BOXES, BOX_LABELS)
            }
            coding = BoxCoding("rel_yxyx", {n: n for n in range(len(names))}, names, others, is_upright=True)
            return coding, {field: f"{name}/{key}" for field, key in keys.items()}
    return None, {}


def _annotation(chunk: Rows, fields: Collection[str], row: int) -> Annotation:
    return Annotation({name: chunk[name][row][: chunk[_COUNT][row]] for name in fields})


def _flat_features(info: Any) -> dict[str, Any]:
    """Returns each feature by its path, such as "attributes/Smiling"."""

    def walk(features: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        for name, feature in features.items():
            if isinstance(feature, tfds.features.FeaturesDict):
                yield from walk(feature, f"{prefix}{name}/")
            else:
                yield prefix + name, feature

    return dict(walk(info.features, "")) if isinstance(info.features, tfds.features.FeaturesDict) else {}


def _image_feature(info: Any) -> str:
    """Returns the name of a uint8 image feature, preferring "image" and then the supervised input."""
    features = _flat_features(info)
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


def _kept_features(info: Any) -> dict[str, str]:
    """Returns TFDS's names for the image and each feature of a fixed shape, by their names as fields."""
    features, image = _flat_features(info), _image_feature(info)
    target = (info.supervised_keys or (None,))[-1]
    label = "label" if "label" in features or not isinstance(target, str) else target
    renamed = _RESERVED_NAMES | {image: "image"}
    if _is_class_label(features.get(label)):
        renamed[label] = "label"
    kept = [name for name, feature in features.items() if name == image or _has_fixed_shape(feature)]
    return {renamed.get(name, name): name for name in kept}


def _is_class_label(feature: Any) -> bool:
    return isinstance(feature, tfds.features.ClassLabel) and bool(feature.num_classes)


def _has_fixed_shape(feature: Any) -> bool:
    """Returns whether a feature is numbers of one shape, or a single string."""
    tensor = feature.get_tensor_info()
    if not isinstance(tensor, tfds.features.TensorInfo) or tensor.sequence_rank or None in tensor.shape:
        return False
    return not tensor.shape or np.dtype(tensor.np_dtype).kind not in "OSU"


def _as_stored(values: np.ndarray, *, is_label: bool) -> np.ndarray:
    if values.dtype.hasobject:
        return np.array(list(map(_as_text, values)), str)
    return values.astype(np.int32) if is_label else values


def _as_text(value: bytes) -> str:
    return value.decode(errors="surrogateescape")


def _decoded(shape: tuple[int, ...], files: Sequence[PhotoFile], fields: Rows) -> Chunk:
    """Returns `fields` with an "image" column of the files' pixels."""
    images, faults = np.zeros((len(files), *shape), np.uint8), {}
    for row, file in enumerate(files):
        if not file.size:
            faults[row] = f"{file.path}: the file is empty"
            continue
        try:
            image = open_image(file.data)
            if (image.height, image.width) != shape[:2]:
                raise ValueError(f"it is {image.height} x {image.width}, not {shape[0]} x {shape[1]}")
            images[row] = np.asarray(image.convert(_PILLOW_MODES[shape[2]])).reshape(shape)
        except Exception as error:  # Decoders raise many kinds of error.
            raise DataError(f"Cannot decode {file.path}: {error}. Prepare the TFDS copy again.") from None
    return Chunk({"image": images, **fields}, faults)


def _read_chunks(info: Any, folder: AnyPath, split: str, names: Mapping[str, str]) -> Iterator[Rows]:
    """Yields a split's examples in order, with the images still encoded. `names` maps fields to features."""
    image = names["image"]
    is_encoded = isinstance(info.features[image], tfds.features.Image)
    decoders = {image: tfds.decode.SkipDecoding()} if is_encoded else None
    advice = f"Prepare or copy {folder} again."

    def parse(record: Any) -> dict[str, Any]:
        example = info.features.deserialize_example(record, decoders=decoders)
        values = {field: _value_at(example, path) for field, path in names.items()}
        return values | ({_COUNT: tf.shape(values[BOXES])[0]} if BOXES in values else {})

    for filename, length in zip(info.splits[split].filenames, info.splits[split].shard_lengths, strict=True):
        count = 0
        with _on_disk(folder / filename) as shard:
            try:
                examples = _records(shard, info.file_format).map(parse).padded_batch(_EXAMPLES_PER_CHUNK)
                for chunk in examples.prefetch(1).as_numpy_iterator():
                    count += len(chunk["image"])
                    yield chunk
            except (tf.errors.OpError, RuntimeError) as error:
                # TensorFlow starts its message with the failed node's name, in double braces.
                message = getattr(error, "message", str(error))
                reason = message.rpartition("}} ")[2].splitlines()[0]
                raise DataError(f"The shard {filename} is missing or damaged: {reason}. {advice}") from None
        if count != length:
            raise DataError(f"The shard {filename} has {count:,} examples, not {length:,}. {advice}")


def _value_at(example: Any, path: str) -> Any:
    """Returns a value from nested dicts. A key may itself contain slashes."""
    if path in example:
        return example[path]
    head, _, rest = path.partition("/")
    return _value_at(example[head], rest)


def _records(shard: Path, file_format: Any) -> Any:
    """Returns a `tf.data.Dataset` of a shard's serialized examples."""
    formats = tfds.core.FileFormat
    if file_format != formats.ARRAY_RECORD:
        adapter = tfds.core.file_adapters.ADAPTER_FOR_FORMAT[file_format or formats.TFRECORD]
        return adapter.make_tf_data(str(shard))
    from array_record.python.array_record_module import ArrayRecordReader

    with contextlib.closing(ArrayRecordReader(str(shard))) as reader:
        return tf.data.Dataset.from_tensor_slices(tf.constant(reader.read_all(), tf.string))


@contextlib.contextmanager
def _on_disk(shard: AnyPath) -> Iterator[Path]:
    """Yields a local path for a shard. One that is copied from a bucket is deleted afterwards."""
    if isinstance(shard, Path):
        yield shard
        return
    with tempfile.TemporaryDirectory(dir=cache_folder("downloads")) as folder:
        download_file(shard, Path(folder, shard.name))
        yield Path(folder, shard.name)


def download_and_prepare(name: Name, data_dir: AnyPath, our_names: Sequence[str]) -> Path:
    """Has TFDS download and prepare a data set, and returns its folder.

    Raises:
        ValueError: If TFDS does not know the name. The message suggests one of its names or of `our_names`.
        DataError: If it is not an image data set, needs a manual download, or cannot be prepared.
    """
    with _without_googles_bucket():
        builder = _builder(name, download_folder(local_folder(data_dir), "tfds"), our_names)
        _image_feature(builder.info)  # A data set without images is refused before it is downloaded.
        manual_dir = local_folder(data_dir) / "downloads/manual"
        advice = f"Fix that, or copy a prepared {name.dataset}/ folder into {data_dir}."
        if instructions := _one_line(builder.MANUAL_DOWNLOAD_INSTRUCTIONS or ""):
            advice = f"{name} needs a manual download, into {manual_dir}. TFDS says: {instructions}"
            if not any(manual_dir.glob("*")):
                raise DataError(advice)
        _log.info("TFDS is downloading and preparing %s in %s", name, builder.data_path)
        config = tfds.download.DownloadConfig(manual_dir=manual_dir, try_download_gcs=False)
        try:
            builder.download_and_prepare(download_config=config)
        except Exception as error:  # A builder can raise anything.
            reason = f"{type(error).__name__}: {_one_line(error)[:400]}"
            raise DataError(f"TFDS could not download and prepare {name}: {reason}. {advice}") from error
    return Path(builder.data_path)


def _builder(name: Name, data_dir: Path, our_names: Sequence[str]) -> Any:
    # If TFDS were asked for a name that it lacks, it would search the network for a near match.
    known = tfds.list_builders(with_community_datasets=False)
    if name.dataset not in known:
        near = difflib.get_close_matches(name.dataset, {*our_names, *known}, n=1)
        others = f"Try {', '.join(our_names)}, or see the TFDS catalogue."
        guess = f"Did you mean {near[0]!r}?" if near else others
        raise ValueError(f"Unknown data set '{name}': it is no folder, and no name that TFDS knows. {guess}")
    builder_class = tfds.builder_cls(name.dataset)
    configs = list(builder_class.builder_configs)
    if name.config and name.config not in configs:
        raise unknown_name(f"config of {name.dataset}", name.config, configs[:50] or ["none"])
    try:
        return builder_class(data_dir=data_dir, config=name.config, version=name.version)
    except (ValueError, AssertionError, TypeError) as error:
        raise ValueError(f"TFDS has no {name}: {_one_line(error)[:400]}") from None


@contextlib.contextmanager
def _without_googles_bucket() -> Iterator[None]:
    """Stops a new builder from asking Google's bucket for statistics, which takes minutes to fail offline."""
    gcs_utils = tfds.core.utils.gcs_utils
    was_disabled = gcs_utils._is_gcs_disabled
    gcs_utils._is_gcs_disabled = True
    try:
        yield
    finally:
        gcs_utils._is_gcs_disabled = was_disabled


def _one_line(text: object) -> str:
    return " ".join(str(text).split())
