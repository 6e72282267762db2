"""From a TFDS split to a store's contents: which fields are kept, and how its images are."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from input_pipeline.base import buckets
from input_pipeline.base.errors import DataError
from input_pipeline.base.schema import Rows
from input_pipeline.datasets.photo_files import PhotoFile, PhotoOptions, checked_photos, refuse_bad_files
from input_pipeline.datasets.tfds.prepared import Prepared
from input_pipeline.datasets.tfds.records import features_of, image_field, read_chunks, tfds
from input_pipeline.photos.viewing import open_image
from input_pipeline.stores.contents import Chunk, Contents, Piece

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
