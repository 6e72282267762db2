"""Holds examples out without leaking: stratified, hashed, and with related examples kept together."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import xxhash

from input_pipeline import hashing
from input_pipeline.hashing import digest_of
from input_pipeline.images.decode import JPEG, bytes_to_decode, decode
from input_pipeline.images.photo import PHOTO, Encoding, Photo, unstacked
from input_pipeline.io.files import cache_folder, replacing
from input_pipeline.io.resources import in_threads, progress_bar, ranges, room_to_decode
from input_pipeline.schema import NO_LABEL, PART, AmbiguityError, DataError, unknown_name
from input_pipeline.sources.classes import class_numbers, has_classes
from input_pipeline.sources.source import Redescribed, Source
from input_pipeline.sources.split import groups_of

# Gives each image a key that identical images share, so that they can be found without comparing pixels.


_RECORD = np.dtype([("key", "<u8"), ("size", "<i8"), ("is_jpeg", "?")])
_BYTES_PER_READ, _PHOTOS_PER_READ = 8 << 20, 64
_METADATA = {*range(0xE0, 0xEE), 0xEF, 0xFE}  # JPEG's markers. 0xEE says how its colours are coded.


def image_keys(sources: Sequence[Source]) -> list[np.ndarray]:
    """Returns a 64-bit key for each image of each source.

    Images with the same pixels have the same key, whatever their files' names, formats and metadata. A JPEG
    is known by its coded data, and is decoded only if an image of its size is in another format.
    """
    records = [_records(source, ()) for source in sources]
    sizes = np.unique(np.concatenate([own["size"][~own["is_jpeg"]] for own in records]))
    decoded = [np.intersect1d(own["size"][own["is_jpeg"]], sizes).tolist() for own in records]
    return [
        (_records(source, wanted) if wanted else own)["key"]
        for source, own, wanted in zip(sources, records, decoded, strict=True)
    ]


def _records(source: Source, decoded: Collection[int]) -> np.ndarray:
    """Those of a store in the cache, or of a saved one, are kept in the cache."""
    if not source.info.store or source.info.is_user_object:
        return _read_records(source, decoded)
    file = (
        cache_folder()
        / "stores"
        / source.info.name
        / "image-keys"
        / f"{digest_of(str(source.info.store), source.digest, decoded)}.npy"
    )
    with contextlib.suppress(OSError, ValueError, EOFError):
        if (records := np.load(file)).dtype == _RECORD and len(records) == len(source):
            return records
    records = _read_records(source, decoded)
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as partial, partial.open("wb") as opened:
            np.save(opened, records)
    return records


def _read_records(source: Source, decoded: Collection[int]) -> np.ndarray:
    def read(rows: range) -> np.ndarray:
        images = source.read(np.asarray(rows), ["image"])["image"]
        if images.dtype == PHOTO:
            return np.array([_of_photo(photo, sizes) for photo in unstacked(images)], _RECORD)
        return np.array(list(map(_of_pixels, images)), _RECORD)

    sizes, info = set(decoded), source.info
    step = _PHOTOS_PER_READ if info.encoded else 1 + _BYTES_PER_READ // max(info.fields["image"].nbytes, 2048)
    jobs = (functools.partial(read, rows) for rows in ranges(len(source), source.rows_at_once(step)))
    parts = []
    with progress_bar("Comparing images", len(source)) as bar:
        # A user's own object may not be thread-safe.
        for part in (job() for job in jobs) if info.is_user_object else in_threads(jobs):
            parts.append(part)
            bar.update(len(part))
    return np.concatenate(parts)


def _size(height: int, width: int) -> int:
    return height << 32 | width


def _of_pixels(pixels: np.ndarray) -> tuple[int, int, bool]:
    is_gray = (
        pixels.shape[2] == 3 and (pixels[0, 0] == pixels[0, 0, 0]).all() and not np.ptp(pixels, axis=2).any()
    )
    data = np.ascontiguousarray(pixels[..., :1] if is_gray else pixels)
    size = _size(*pixels.shape[:2])
    return xxhash.xxh3_64_intdigest(data.data, seed=size), size, False


def _of_photo(photo: Photo, decoded: Collection[int]) -> tuple[int, int, bool]:
    size = _size(photo.height, photo.width)
    if photo.kind != Encoding.PIXELS and size not in decoded and bytes(photo.data[:2]) == JPEG:
        data, start = memoryview(photo.data)[: photo.index_at or None], len(JPEG)
        while start + 4 < len(data) and data[start] == 0xFF and data[start + 1] in _METADATA:
            start += 2 + int.from_bytes(data[start + 2 : start + 4], "big")
        return xxhash.xxh3_64_intdigest(data[start:]), size, True
    with room_to_decode(bytes_to_decode(photo)):
        return _of_pixels(decode(photo))


# Holds examples out without leaking: stratified, hashed, and with related examples kept together.


_NOUNS = (
    "patient|subject|person|participant|individual|donor|case|study|series|lesion|slide|specimen|animal|mouse"
    "|video|clip|track|sequence|scene|session|visit|user|writer|group"
)
_LIKE_A_GROUP = re.compile(
    rf"(source_)?({_NOUNS})[\W_]?((instance_?)?u?id|no|num|number|name|code|key)?"
    r"|[ps]id|(?!source_id|.*(class|categ|label|image|img|photo|file)).*[\W_]id",
    re.IGNORECASE,
)
GROUP_FOLDER = re.compile(rf"({_NOUNS}).*\d.*", re.IGNORECASE)


def with_group(source: Source, group: str | None) -> Source:
    """Returns the source with `info.group` set to the field that `group` names, in any letter case."""
    if group is None:
        return source
    fields = [name for name, field in source.info.fields.items() if not field.shape]
    alike = [name for name in fields if _folded(name) in (_folded(group), _folded(f"source_{group}"))]
    if group and not alike:
        raise unknown_name("field for group:", group, fields)
    return Redescribed(source, dataclasses.replace(source.info, group=group and min(alike, key=len)))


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
    keys = image_keys([source])[0] if _can_compare(source) else _row_keys(len(source))
    order = np.arange(len(source)) if takes_last else np.argsort(keys, kind="stable")
    units, left = _units(source, keys), 1.0
    strata, is_unlabelled = _strata(source, shares[0] if takes_last else None)
    can_go = ~np.isin(units, units[is_unlabelled])
    parts, is_held = [], np.zeros(len(source), bool)
    for share in shares:
        rows = order[can_go[order] & ~is_held[order]]
        held = rows[_last_of_each(strata[rows], units[rows], share / left)]
        is_held[held], left = True, left - share
        parts += [source.select(np.sort(held))] if len(held) else []
    if not parts:
        raise DataError(
            f"Nothing can be held out of {source.info.name}: no class has two examples that are not "
            "identical images or of one group. Add examples, or a test split."
        )
    return [source.select(~is_held), *parts]


def _can_compare(source: Source) -> bool:
    """Comparing the images of a store that is read in place would download all of it."""
    return "image" in source.info.fields and not source.remotes


def _row_keys(size: int) -> np.ndarray:
    return hashing.bits(hashing.named_key("hold_out"), np.arange(size, dtype=np.uint32))  # No two are equal.


def _units(source: Source, keys: np.ndarray) -> np.ndarray:
    """Numbers the sets of examples that must stay together."""
    images = np.unique(keys, return_inverse=True)[1]
    if source.info.group is None:
        _check_no_groups(source)
    if not source.info.group:
        return images
    from scipy.sparse import coo_array, csgraph  # It is slow to import.

    groups, count = _group_numbers(source.column(source.info.group)), images.max() + 1
    size = count + groups.max() + 1
    links = coo_array((np.ones(len(images), bool), (images, count + groups)), shape=(size, size))
    return csgraph.connected_components(links, directed=False)[1][images]


def _group_numbers(values: np.ndarray) -> np.ndarray:
    """An example with no value is a group of its own."""
    is_blank = values == "" if values.dtype.kind == "U" else values != values
    numbers = np.unique(values.astype(str) if values.dtype.hasobject else values, return_inverse=True)[1]
    return np.where(is_blank, len(values) + np.arange(len(values)), numbers)


def _check_no_groups(source: Source) -> None:
    for name in (
        k for k, field in source.info.fields.items() if not field.shape and _LIKE_A_GROUP.fullmatch(k)
    ):
        groups = _group_numbers(source.column(name))
        count = len(np.unique(groups))
        is_the_label = has_classes(source.info) and count == len(np.unique(class_numbers(source))) == len(
            np.unique(np.column_stack([groups, class_numbers(source)]), axis=0)
        )
        if 1 < count < len(source) and not is_the_label:
            raise AmbiguityError(
                f"{source.info.name} has no test split, and its {name!r} repeats, so one that is held out at "
                "random could share those with training. Pass group= to load or to recipes.split_sources.",
                (f"To keep each {name} on one side", {"group": name}),
                ("If that does not matter", {"group": ""}),
            )


def _strata(source: Source, last_share: float | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns each example's stratum, and whether it has no label.

    Where the `last_share` is to be held out, rows of 0 and 1 get strata only if that would miss a class.
    """
    strata, is_unlabelled = np.zeros(len(source), np.int64), np.zeros(len(source), bool)
    if has_classes(source.info):
        strata = class_numbers(source).astype(np.int64)
        is_unlabelled = (strata == NO_LABEL) & bool(
            (strata == 0).any() or source.info.label_names.get("label")
        )
    elif "label" in source.info.fields and (labels := source.column("label")).dtype.kind in "biuf":
        if labels.size == len(labels) and not (labels % 1).any():
            strata = np.unique(labels, return_inverse=True)[1].ravel()
        elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and _need_strata(labels, last_share):
            strata = np.where(labels, labels.sum(axis=0), np.inf).argmin(axis=1)  # its rarest class
    counts = np.unique(strata, return_counts=True)[1]
    if "label" not in source.info.label_names and 2 * (counts == 1).sum() > len(source):
        strata = np.zeros_like(strata)  # Numbers that hardly repeat are amounts.
    if PART in source.info.fields and source.unselected.part_sizes:
        strata = strata * len(source.unselected.part_sizes) + source.column(PART)
    return strata, is_unlabelled


def _need_strata(rows: np.ndarray, share: float | None) -> bool:
    if share is None:
        return True
    count = round(share * len(rows))
    is_on_both = rows[len(rows) - count :].any(axis=0) & rows[: len(rows) - count].any(axis=0)
    return bool((~is_on_both & (rows.sum(axis=0) * share >= 0.5)).any())


def _last_of_each(strata: np.ndarray, units: np.ndarray, share: float) -> np.ndarray:
    """Marks whole units from the end of each stratum. A unit belongs to the rarest stratum that it has."""
    if not len(strata):
        return np.zeros(0, bool)
    _, strata, counts = np.unique(strata, return_inverse=True, return_counts=True)
    _, firsts, units, sizes = np.unique(units, return_index=True, return_inverse=True, return_counts=True)
    rarest = np.full(len(sizes), np.iinfo(np.int64).max)
    np.minimum.at(rarest, units, counts[strata] * len(counts) + strata)
    from_the_end, is_held = np.argsort(-firsts), np.zeros(len(sizes), bool)
    for members in (from_the_end[each] for each in groups_of(rarest[from_the_end]) if len(each) > 1):
        totals = sizes[members].cumsum()
        is_held[members[: 1 + np.abs(totals[:-1] - round(share * totals[-1])).argmin()]] = True
    return is_held[units]


def without_training_images(sources: Mapping[str, Source]) -> dict[str, Source]:
    """Leaves out of each held-out split the images that "train" has too, and counts them in its `info`.

    Raises:
        DataError: If that would leave a split empty, or if it shares a group with "train".
    """
    train, kept = sources["train"], dict(sources)
    for split, source in sources.items():
        if split != "train" and train.info.group:
            _check_groups_apart(train, split, source)
    if len(sources) == 1 or not all(map(_can_compare, sources.values())):
        return kept
    keys = dict(zip(sources, image_keys(list(sources.values())), strict=True))
    for split, source in sources.items():
        if split == "train" or not (is_shared := np.isin(keys[split], keys["train"])).any():
            continue
        if is_shared.all():
            raise DataError(
                f"Every image in the {split} split of {source.info.name} is identical to one in train, so a "
                "score on it would mean nothing. Replace it, or leave it out with ignore=."
            )
        info = dataclasses.replace(source.info, duplicates=int(is_shared.sum()))
        kept[split] = Redescribed(source.select(~is_shared), info)
    return kept


def _check_groups_apart(train: Source, split: str, source: Source) -> None:
    name = str(train.info.group)
    if name in source.info.fields:
        shared = np.intersect1d(*(each.column(name).astype(str) for each in (train, source)))
        if len(shared := np.setdiff1d(shared, ["", "nan"])):
            raise DataError(
                f"The {name} {str(shared[0])!r} is in both train and {split} of {train.info.name}, "
                "though group= says that none may be. Move its rows to one split, or leave group out."
            )
