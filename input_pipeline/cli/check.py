"""The `check` command, which finds the faults in a data set that would spoil a run or its score."""

import contextlib
import functools
import itertools
import os
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from input_pipeline.cli.arguments import source_of, splits_of
from input_pipeline.cli.prepare import class_counts
from input_pipeline.images.check import describe_loss
from input_pipeline.images.photo import unstacked
from input_pipeline.io.resources import in_threads, ranges
from input_pipeline.schema import BOX_LABELS, BOXES, KEYPOINTS, DataError, EncodedImageField
from input_pipeline.sources.holdout import image_keys
from input_pipeline.sources.source import Source
from input_pipeline.store.reading import damaged_files

_MAX_LISTED = 10
_IMAGES_PER_READ = 16
_BYTES_PER_READ, _MAX_ROWS_PER_READ = 16 << 20, 1 << 16


def check(args: Namespace) -> None:
    """Looks for faults in a data set that would spoil a training run or its score.

    It lists these faults, and exits with status 1 if it finds any:

    - Files and table rows that cannot be read.
    - Encoded images that do not decode completely.
    - High-bit-depth or float images with values that are outside `pixel_range`, or are not finite.
    - Boxes that have no area, reach more than one pixel outside their image, or repeat another box of the
      same class in that image.
    - Keypoints outside their image.
    - Classes that have examples in one split but not in another.
    - Identical images in two splits.
    - Damage to a store, on a disk or in a bucket. The whole store is read for this.

    A split named `trainval` is skipped if there is also a `train`, because in Pascal VOC it only joins two
    other splits.
    """
    sources, faults = {}, []
    splits = splits_of(args)
    for split in splits:
        if split == "trainval" and "train" in splits:  # In Pascal VOC, it only joins two other splits.
            continue
        try:
            sources[split] = source_of(args, split)
        except DataError as error:
            faults.append(f"{split}: {error}")
            with contextlib.suppress(DataError):  # The files that can be read are still compared.
                sources[split] = source_of(args, split, skip_bad_files=True)
    for split, source in list(sources.items()):
        if damage := _damage_in_bucket(source) if source.remotes else _damage_on_disk(source):
            faults.append(f"{split}: {damage}")
            del sources[split]
    for split, source in sources.items():
        found = _incomplete_photos(source) if source.info.encoded else _pixels_out_of_range(source)
        faults += [f"{split}: {fault}" for fault in (*found, *_odd_boxes(source))]
    faults += [*_missing_classes(sources), *_shared_images(sources)]
    if faults:
        print("\n".join(faults))
        raise DataError(f"{len(faults)} fault(s) found in {args.name}.")
    print(f"No faults in {', '.join(f'{split} ({len(each):,})' for split, each in sources.items())}.")


def _damage_on_disk(source: Source) -> str:
    """Describes the files of a local store that have changed, or returns "" if none has."""
    store = source.info.store
    damaged = ", ".join(damaged_files(store)) if isinstance(store, Path) else ""
    if not damaged:
        return ""
    return f"the store is damaged: {damaged} changed. Delete {store}, then prepare or save it again."


def _damage_in_bucket(source: Source) -> str:
    """Reads a whole streamed store, which verifies each range as it arrives. Returns the error, or ""."""
    step = max(round(_BYTES_PER_READ / max(remote.row_bytes for remote in source.remotes)), 1)
    chunks = (np.arange(rows.start, rows.stop) for rows in ranges(len(source), min(step, _MAX_ROWS_PER_READ)))
    try:
        for _ in in_threads(functools.partial(source.read, ids, list(source.info.fields)) for ids in chunks):
            pass
    except DataError as error:
        return str(error)
    return ""


def _incomplete_photos(source: Source) -> Iterator[str]:
    """Describes the photos that do not decode in full, which a saved store or a benchmark may hold."""
    names = [name for name, field in source.info.fields.items() if isinstance(field, EncodedImageField)]
    for rows in ranges(len(source), _IMAGES_PER_READ):
        for photos in source.read(np.asarray(rows), names).values():
            for photo in unstacked(photos):
                if loss := describe_loss(photo):
                    yield f"{os.fsdecode(bytes(photo.path))}: {loss}"


def _pixels_out_of_range(source: Source) -> Iterator[str]:
    """Describes the high-bit-depth or float images that are outside the pixel range, or are not finite."""
    info = source.info
    if "image" not in info.fields or info.fields["image"].dtype == np.uint8:
        return
    low, high = info.pixel_range or (np.finfo(np.float32).min, np.finfo(np.float32).max)
    outside = []
    for rows in ranges(len(source), _IMAGES_PER_READ):
        images = source.read(np.asarray(rows), ["image"])["image"]
        is_inside = ((images >= np.float32(low)) & (images <= np.float32(high))).all(axis=(1, 2, 3))
        outside += np.asarray(rows)[~is_inside].tolist()
    if outside:
        fault = "outside pixel_range" if info.pixel_range else "that are not finite"
        yield f"{len(outside):,} image(s) have values {fault}, such as rows {outside[:_MAX_LISTED]}."


def _odd_boxes(source: Source) -> Iterator[str]:
    """Describes the boxes and keypoints that can be loaded, but are probably mistakes."""
    if not {"image", BOXES} <= source.info.roles.keys():
        return
    boxes = source.column(BOXES)
    rows = np.repeat(np.arange(len(source)), list(map(len, boxes)))
    boxes, sides = np.concatenate(boxes.tolist()), source.image_sizes(rows)[:, ::-1]
    is_first = np.zeros(len(rows), bool)
    labels = np.concatenate(source.column(BOX_LABELS).tolist()) if BOX_LABELS in source.info.fields else rows
    is_first[np.unique(np.c_[rows, labels, boxes], axis=0, return_index=True)[1]] = True
    starts, ends = boxes[:, :2], boxes[:, 2:]
    findings = {
        "have no area": (ends <= starts).any(axis=1),
        "reach more than a pixel outside their image": ((starts < -1) | (ends > sides + 1)).any(axis=1),
        "repeat an earlier box of their class": ~is_first,
    }
    if KEYPOINTS in source.info.roles:
        points = np.concatenate(source.column(KEYPOINTS).tolist())[..., :2]
        is_outside = (points < 0) | (points > sides[:, None])
        findings["have a keypoint outside their image"] = is_outside.any(axis=(1, 2))
    for finding, is_found in findings.items():
        if is_found.any():
            listed = "".join(
                f"\n  {_describe(source, int(rows[n]))}: {boxes[n].astype(float).round(1).tolist()}"
                for n in np.flatnonzero(is_found)[:_MAX_LISTED]
            )
            yield f"{is_found.sum():,} box(es) {finding}:{listed}"


def _describe(source: Source, row: int, split: str = "example") -> str:
    return source.paths(row) if source.info.encoded else f"{split}[{row}]"


def _missing_classes(sources: Mapping[str, Source]) -> Iterator[str]:
    present = {split: {k for k, n in class_counts(source).items() if n} for split, source in sources.items()}
    all_classes = set().union(*present.values())
    for split, classes in present.items():
        missing = sorted(all_classes - classes)
        if classes and missing:
            listed = ", ".join(missing[:_MAX_LISTED])
            yield f"{split}: no examples of {len(missing)} class(es) that another split has: {listed}"


def _shared_images(sources: Mapping[str, Source]) -> Iterator[str]:
    splits = [split for split, source in sources.items() if "image" in source.info.fields]
    if len(splits) < 2:
        return
    keys = dict(zip(splits, image_keys([sources[split] for split in splits]), strict=True))
    for first, second in itertools.combinations(splits, 2):
        shared, first_rows, second_rows = np.intersect1d(keys[first], keys[second], return_indices=True)
        if len(shared):
            pairs = sorted(zip(first_rows, second_rows, strict=True))[:_MAX_LISTED]
            listed = "".join(
                f"\n  {_describe(sources[first], a, first)} = {_describe(sources[second], b, second)}"
                for a, b in pairs
            )
            yield f"{len(shared):,} identical image(s) in {first} and {second}. Keep each in one:{listed}"
