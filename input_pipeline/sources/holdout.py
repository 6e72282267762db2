"""Holds examples out of training without leaking any of them back in.

A held-out part is stratified by class, and is picked by a hash of the images. Identical images and the
examples of one group stay on the same side. Identical images are found by a key that they share, so no two
images are ever compared.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import xxhash

from input_pipeline import hashing
from input_pipeline.images.decode import JPEG, bytes_to_decode, decode
from input_pipeline.images.photo import PHOTO, Encoding, Photo, unstacked
from input_pipeline.io.files import cache_folder, replacing
from input_pipeline.io.resources import in_threads, progress_bar, ranges, room_to_decode
from input_pipeline.schema import LATENT_MEAN, NO_LABEL, PART, AmbiguityError, DataError, unknown_name
from input_pipeline.sources.classes import class_numbers, has_classes
from input_pipeline.sources.source import Source, WithInfo
from input_pipeline.sources.split import rows_by_value

_GROUP_NOUNS = (
    "patient|subject|person|participant|individual|donor|case|study|series|lesion|slide|specimen|animal|mouse"
    "|video|clip|track|sequence|scene|session|visit|user|writer|group"
)
# These match the names of folders and fields that seem to identify groups, such as "patient_07".
GROUP_FOLDER = re.compile(rf"({_GROUP_NOUNS}).*\d.*", re.IGNORECASE)
_GROUP_FIELD = re.compile(
    rf"(source_)?({_GROUP_NOUNS})[\W_]?((instance_?)?u?id|no|num|number|name|code|key)?"
    r"|[ps]id|(?!source_id|.*(class|categ|label|image|img|photo|file)).*[\W_]id",
    re.IGNORECASE,
)

# An image's key, its packed height and width, and whether the key hashes JPEG data instead of pixels.
_RECORD = np.dtype([("key", "<u8"), ("size", "<i8"), ("is_jpeg", "?")])
_BYTES_PER_READ, _PHOTOS_PER_READ = 8 << 20, 64
_JPEG_METADATA_MARKERS = {*range(0xE0, 0xEE), 0xEF, 0xFE}  # 0xEE is absent, as it says how colours are coded.


def with_group(source: Source, group: str | None) -> Source:
    """Returns the source with `info.group` set to the field that `group` names, in any letter case."""
    if group is None:
        return source
    fields = [name for name, field in source.info.fields.items() if not field.shape]
    alike = [name for name in fields if _folded(name) in (_folded(group), _folded(f"source_{group}"))]
    if group and not alike:
        raise unknown_name("field for group:", group, fields)
    return WithInfo(source, dataclasses.replace(source.info, group=min(alike, key=len) if group else group))


def _folded(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def hold_out(source: Source, shares: Sequence[float], *, takes_last: bool = False) -> list[Source]:
    """Returns the examples to train on, and then a held-out part for each share that is not empty.

    Each part has its share of every class, and at least one example of a class that can spare one. Identical
    images, and the examples of a group, stay together. Examples with no label are not held out.

    Args:
        source: The examples.
        shares: Each held-out part's share of the whole.
        takes_last: Whether to hold out the last of each class, and not those that a hash of the images picks.

    Raises:
        DataError: If nothing can be held out, or if a field looks like groups and `info.group` is not set.
    """
    if _can_compare_images(source):
        keys = image_keys([source])[0]
    else:  # No two of these keys are equal.
        keys = hashing.bits(hashing.named_key("hold_out"), np.arange(len(source), dtype=np.uint32))
    order = np.arange(len(source)) if takes_last else np.argsort(keys, kind="stable")
    units = _inseparable_units(source, keys)
    strata, is_unlabelled = _strata(source, shares[0] if takes_last else None)
    is_eligible = ~np.isin(units, units[is_unlabelled])
    is_held = np.zeros(len(source), bool)
    remaining_share = 1.0
    parts = []
    for share in shares:
        rows = order[is_eligible[order] & ~is_held[order]]
        held = rows[_last_of_each_stratum(strata[rows], units[rows], share / remaining_share)]
        is_held[held] = True
        remaining_share -= share
        if len(held):
            parts.append(source.select(np.sort(held)))
    if not parts:
        raise DataError(
            f"Nothing can be held out of {source.info.name}: no class has two examples that are not "
            "identical images or of one group. Add examples, or a test split."
        )
    return [source.select(~is_held), *parts]


def _can_compare_images(source: Source) -> bool:
    """Returns whether the source has images at hand. Comparing a streamed store's would download it all."""
    return _image_field(source) in source.info.fields and not source.remotes


def _image_field(source: Source) -> str:
    """Returns the field that tells images apart. In a cache of latents, identical images have one mean."""
    return "image" if "image" in source.info.fields else LATENT_MEAN


def _inseparable_units(source: Source, keys: np.ndarray) -> np.ndarray:
    """Returns a number for each example, which the examples that must stay together share."""
    images = np.unique(keys, return_inverse=True)[1]
    if source.info.group is None:
        _check_no_groups(source)
    if not source.info.group:
        return images
    from scipy.sparse import coo_array, csgraph  # It is slow to import.

    # The graph's nodes are the distinct images and then the groups. Each example is an edge between two.
    group_nodes = images.max() + 1 + _group_numbers(source.column(source.info.group))
    size = group_nodes.max() + 1
    graph = coo_array((np.ones(len(images), bool), (images, group_nodes)), shape=(size, size))
    return csgraph.connected_components(graph, directed=False)[1][images]


def _group_numbers(values: np.ndarray) -> np.ndarray:
    """Numbers the distinct values. An example whose value is "" or NaN is a group of its own."""
    is_blank = values == "" if values.dtype.kind == "U" else values != values
    numbers = np.unique(values.astype(str) if values.dtype.hasobject else values, return_inverse=True)[1]
    return np.where(is_blank, len(values) + np.arange(len(values)), numbers)


def _check_no_groups(source: Source) -> None:
    """Raises AmbiguityError if a field is named like a group and its values repeat."""
    for name, field in source.info.fields.items():
        if field.shape or not _GROUP_FIELD.fullmatch(name):
            continue
        groups = _group_numbers(source.column(name))
        if 1 < len(np.unique(groups)) < len(source) and not _are_the_classes(groups, source):
            raise AmbiguityError(
                f"{source.info.name} has no test split, and its {name!r} repeats, so one that is held out at "
                "random could share those with training. Pass group= to load or to recipes.split_sources.",
                (f"To keep each {name} on one side", {"group": name}),
                ("If that does not matter", {"group": ""}),
            )


def _are_the_classes(groups: np.ndarray, source: Source) -> bool:
    """Returns whether the groups match the source's classes one to one."""
    if not has_classes(source.info):
        return False
    classes = class_numbers(source)
    pairs = np.unique(np.column_stack([groups, classes]), axis=0)
    return len(pairs) == len(np.unique(groups)) == len(np.unique(classes))


def _strata(source: Source, last_share: float | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns each example's stratum, and whether it has no label.

    Args:
        source: The examples.
        last_share: The share that will be held out from the end, or None if a hash picks the examples.
    """
    strata, is_unlabelled = np.zeros(len(source), np.int64), np.zeros(len(source), bool)
    if has_classes(source.info):
        strata = class_numbers(source).astype(np.int64)
        if (strata == 0).any() or source.info.label_names.get("label"):  # Otherwise -1 may be a class.
            is_unlabelled = strata == NO_LABEL
    elif "label" in source.info.fields and (labels := source.column("label")).dtype.kind in "biuf":
        if labels.size == len(labels) and not (labels % 1).any():
            strata = np.unique(labels, return_inverse=True)[1].ravel()
        elif (
            labels.ndim == 2 and np.isin(labels, (0, 1)).all() and _multi_hot_needs_strata(labels, last_share)
        ):
            strata = np.where(labels, labels.sum(axis=0), np.inf).argmin(axis=1)  # Each row's rarest class.
    counts = np.unique(strata, return_counts=True)[1]
    if "label" not in source.info.label_names and 2 * (counts == 1).sum() > len(source):
        strata = np.zeros_like(strata)  # Numbers that hardly repeat are regression targets.
    if PART in source.info.fields and source.unselected.part_sizes:
        strata = strata * len(source.unselected.part_sizes) + source.column(PART)
    return strata, is_unlabelled


def _multi_hot_needs_strata(rows: np.ndarray, last_share: float | None) -> bool:
    """Returns True, unless a plain cut of the `last_share` has every common class on both of its sides."""
    if last_share is None:
        return True
    cut = len(rows) - round(last_share * len(rows))
    is_on_both_sides = rows[cut:].any(axis=0) & rows[:cut].any(axis=0)
    return bool((~is_on_both_sides & (rows.sum(axis=0) * last_share >= 0.5)).any())


def _last_of_each_stratum(strata: np.ndarray, units: np.ndarray, share: float) -> np.ndarray:
    """Marks whole units from the end of each stratum. A unit belongs to the rarest stratum that it has."""
    if not len(strata):
        return np.zeros(0, bool)
    _, strata, counts = np.unique(strata, return_inverse=True, return_counts=True)
    _, firsts, units, sizes = np.unique(units, return_index=True, return_inverse=True, return_counts=True)
    rarest = np.full(len(sizes), np.iinfo(np.int64).max)
    np.minimum.at(rarest, units, counts[strata] * len(counts) + strata)
    last_first = np.argsort(-firsts)
    is_held = np.zeros(len(sizes), bool)
    for rows in rows_by_value(rarest[last_first]):
        if len(rows) > 1:
            members = last_first[rows]
            totals = sizes[members].cumsum()
            count = 1 + np.abs(totals[:-1] - round(share * totals[-1])).argmin()
            is_held[members[:count]] = True
    return is_held[units]


def without_training_images(sources: Mapping[str, Source]) -> dict[str, Source]:
    """Leaves out of each held-out split the images that "train" has too, and counts them in its `info`.

    Raises:
        DataError: If that would leave a split empty, or if it shares a group with "train".
    """
    held_out = {split: source for split, source in sources.items() if split != "train"}
    for split, source in held_out.items():
        _check_groups_apart(sources["train"], split, source)
    kept = dict(sources)
    if not held_out or not all(map(_can_compare_images, sources.values())):
        return kept
    keys = dict(zip(sources, image_keys(list(sources.values())), strict=True))
    for split, source in held_out.items():
        is_shared = np.isin(keys[split], keys["train"])
        if is_shared.all():
            raise DataError(
                f"Every image in the {split} split of {source.info.name} is identical to one in train, so a "
                "score on it would mean nothing. Replace it, or leave it out with ignore=."
            )
        if is_shared.any():
            info = dataclasses.replace(source.info, duplicates=int(is_shared.sum()))
            kept[split] = WithInfo(source.select(~is_shared), info)
    return kept


def _check_groups_apart(train: Source, split: str, source: Source) -> None:
    name = train.info.group
    if not name or name not in source.info.fields:
        return
    shared = np.intersect1d(train.column(name).astype(str), source.column(name).astype(str))
    shared = np.setdiff1d(shared, ["", "nan"])
    if len(shared):
        raise DataError(
            f"The {name} {str(shared[0])!r} is in both train and {split} of {train.info.name}, "
            "though group= says that none may be. Move its rows to one split, or leave group out."
        )


def image_keys(sources: Sequence[Source]) -> list[np.ndarray]:
    """Returns a 64-bit key for each image of each source.

    Images with the same pixels have the same key, whatever their files' names, formats and metadata. A JPEG
    is known by its coded data, and is decoded only if an image of its size is in another format.
    """
    all_records = [_cached_records(source, ()) for source in sources]
    other_sizes = np.unique(np.concatenate([records["size"][~records["is_jpeg"]] for records in all_records]))
    keys = []
    for source, records in zip(sources, all_records, strict=True):
        sizes_to_decode = np.intersect1d(records["size"][records["is_jpeg"]], other_sizes).tolist()
        keys.append((_cached_records(source, sizes_to_decode) if sizes_to_decode else records)["key"])
    return keys


def _cached_records(source: Source, sizes_to_decode: Collection[int]) -> np.ndarray:
    """Returns a `_RECORD` for each image. If the source is a store, they are kept in the cache folder."""
    if not source.info.store or source.info.is_user_object:
        return _compute_records(source, sizes_to_decode)
    name = hashing.digest_of(str(source.info.store), source.digest, sizes_to_decode)
    file = cache_folder("stores") / source.info.name / "image-keys" / f"{name}.npy"
    with contextlib.suppress(OSError, ValueError, EOFError):
        records = np.load(file)
        if records.dtype == _RECORD and len(records) == len(source):
            return records
    records = _compute_records(source, sizes_to_decode)
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as partial, partial.open("wb") as opened:
            np.save(opened, records)
    return records


def _compute_records(source: Source, sizes_to_decode: Collection[int]) -> np.ndarray:
    sizes, info, name = set(sizes_to_decode), source.info, _image_field(source)

    def read(rows: range) -> np.ndarray:
        images = source.read(np.asarray(rows), [name])[name]
        if images.dtype == PHOTO:
            return np.array([_photo_record(photo, sizes) for photo in unstacked(images)], _RECORD)
        if name == LATENT_MEAN:
            images = images.reshape(len(images), -1, 1, 1).astype(np.float32)
        return np.array(list(map(_pixels_record, images)), _RECORD)

    step = _PHOTOS_PER_READ if info.encoded else 1 + _BYTES_PER_READ // max(info.fields[name].nbytes, 2048)
    jobs = (functools.partial(read, rows) for rows in ranges(len(source), source.rows_at_once(step)))
    # A user's own object may not be thread-safe.
    results = (job() for job in jobs) if info.is_user_object else in_threads(jobs)
    chunks = []
    with progress_bar("Comparing images", len(source)) as bar:
        for chunk in results:
            chunks.append(chunk)
            bar.update(len(chunk))
    return np.concatenate(chunks)


def _packed_size(height: int, width: int) -> int:
    return height << 32 | width


def _pixels_record(pixels: np.ndarray) -> tuple[int, int, bool]:
    """Hashes an image's pixels. A gray image has the same key with one channel as with three."""
    may_be_gray = pixels.shape[2] == 3 and (pixels[0, 0] == pixels[0, 0, 0]).all()
    if may_be_gray and not np.ptp(pixels, axis=2).any():
        pixels = pixels[..., :1]
    size = _packed_size(*pixels.shape[:2])
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(pixels).data, seed=size), size, False


def _photo_record(photo: Photo, sizes_to_decode: Collection[int]) -> tuple[int, int, bool]:
    """Hashes a JPEG's data from the end of its metadata, and any other photo's pixels."""
    size = _packed_size(photo.height, photo.width)
    if photo.kind != Encoding.PIXELS and size not in sizes_to_decode and bytes(photo.data[:2]) == JPEG:
        data = memoryview(photo.data)[: photo.index_at or None]
        start = len(JPEG)
        while start + 4 < len(data) and data[start] == 0xFF and data[start + 1] in _JPEG_METADATA_MARKERS:
            start += 2 + int.from_bytes(data[start + 2 : start + 4], "big")
        return xxhash.xxh3_64_intdigest(data[start:]), size, True
    with room_to_decode(bytes_to_decode(photo)):
        return _pixels_record(decode(photo))
