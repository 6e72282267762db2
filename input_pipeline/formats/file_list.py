"""Makes a source from a list of image paths, with other fields given as arrays."""

import dataclasses
import functools
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from input_pipeline.formats.dataset import READER_VERSION, open_or_prepare, split_roles, without_skipped
from input_pipeline.formats.image_contents import WOULD_CROP_BOXES, coding_of, file_contents
from input_pipeline.formats.image_files import PhotoFile, PhotoOptions, stamp_of
from input_pipeline.hashing import digest_of
from input_pipeline.images.check import unchecked_photo
from input_pipeline.images.masks import checked_palette, class_names_in, spread_first
from input_pipeline.io.files import StrPath
from input_pipeline.schema import ORIGINAL_SIZE, LabelMapField, Range, checked_range, unknown_name
from input_pipeline.sources.arrays import ColumnSource, box_source, from_arrays, with_pixel_range
from input_pipeline.sources.boxes import box_rows, checked_format, split_boxes
from input_pipeline.sources.roles import Roles, field_for, with_roles
from input_pipeline.sources.source import Source
from input_pipeline.store.shards import Contents, Input


def from_files(
    paths: Iterable[StrPath],
    *,
    fields: Mapping[str, Any] | None = None,
    class_names: Sequence[str] | None = None,
    store_size: int | None = None,
    skip_bad_files: bool = False,
    use_exif: bool | None = None,
    pixel_range: Range | None = None,
    roles: Roles | None = None,
    palette: Mapping[str, Any] | None = None,
    box_format: str | None = None,
    keypoint_names: Sequence[str] | None = None,
) -> Source:
    """Makes a source from a list of image files.

    The first call checks the images and copies them into a store in the cache, as `load` does. The store is
    rebuilt when a file changes. Labels, boxes and other arrays are not part of the store, so changing them
    copies no image.

    Args:
        paths: The image files, in the order of the examples.
        fields: Further fields, each with a row for every file, such as `{"label": y}`. Labels can be
            integers, strings, floats or multi-hot rows. `"boxes"`, `"box_labels"` and `"keypoints"` are lists
            with an array for each image, as for `from_arrays`. Their coordinates refer to the upright images.
        class_names: The class names of `"label"`. If there is no such field, they name the classes of the
            boxes, or else of the label maps.
        store_size: The short side to which larger images are shrunk in the store, as for `load`.
        skip_bad_files: Whether to leave out the files that cannot be used, as for `load`. Their rows of
            `fields` are left out too.
        use_exif: Whether to turn images upright according to their EXIF tag, which is the default.
        pixel_range: The pixel values of black and white. If it is given, the files keep their own bit depth
            and channels, as for `load`.
        roles: The roles of some `fields`, as for `from_arrays`. Give a `"label_map"` or an `"image"` as a
            list of paths, or as a list of arrays that can differ in size.
        palette: The colour or gray level of each class in the masks, as for `load`.
        box_format: What the four numbers of a box are, as for `from_arrays`. The default is `"xyxy"`.
        keypoint_names: The names of the keypoints, as for `from_arrays`.

    Returns:
        A source with the field `"image"` and the given `fields`.

    Raises:
        ValueError: If there are no paths, or a field does not have a row for each path.
        DataError: If files are missing or damaged, or the values in the masks could mean several things.

    Example:
        paths = sorted(Path("photos").rglob("*.jpg"))
        source = ip.from_files(paths, fields={"label": [path.parent.name for path in paths]})
    """
    if isinstance(paths, str | os.PathLike):
        raise ValueError("from_files takes a list of paths. For a folder, use load(folder).")
    files = list(map(_file_at, paths))
    if not files:
        raise ValueError("The list of paths is empty. Give at least one file.")

    fields = dict(fields or {})
    spatial_kinds, other_kinds = split_roles(roles)
    box_format = checked_format(box_format)
    fields, per_box, other_kinds = split_boxes(fields, other_kinds, box_format)
    box_names = None
    if (per_box or box_format) and "label" not in fields:
        box_names, class_names = class_names, None
    kinds = {field_for(name): kind for name, kind in spatial_kinds.items()}
    partners = {field_for(name): _partner_files(name, fields, files) for name in spatial_kinds}
    for row, own in enumerate(zip(*partners.values(), strict=True)):
        files[row] = files[row]._replace(partners=own)
    fields = {name: values for name, values in fields.items() if name not in spatial_kinds}

    colours = checked_palette(palette)
    label_maps = [name for name, kind in kinds.items() if kind is LabelMapField]
    if colours and not label_maps:
        raise ValueError('palette is for masks. Give their field the role "label_map".')
    mask_names = None
    if label_maps and "label" not in fields:
        mask_names, class_names = class_names, None
    if colours:
        mask_names = class_names_in(colours)
    label_names = dict.fromkeys(label_maps, mask_names) if mask_names else {}

    extra: Any = from_arrays(fields, class_names=class_names, box_format="") if fields else None
    if extra is not None and (len(extra) != len(files) or "image" in extra.info.fields):
        raise ValueError(
            f"fields must have a row for each of the {len(files):,} paths, and no 'image' of its own."
        )
    pixel_range = checked_range(pixel_range)
    options = PhotoOptions(store_size, skip_bad_files, use_exif, keep_depth=pixel_range is not None).checked()

    def read() -> Contents:
        codings: dict[str, Any] = dict.fromkeys(kinds)
        for name in label_maps:
            sample = (partners[name][row] for row in spread_first(len(files)))
            codings[name] = coding_of([sample], colours, len(mask_names or ()))
        return file_contents(
            files, options, origin="a list of files", label_names=label_names, partners=codings
        )

    all_files = [file for own in (files, *partners.values()) for file in own]
    checksums = [file.version for file in all_files if file.data is not None]
    found = Input(digest_of(stamp_of(file.path for file in all_files), checksums), read)
    identity: list[Any] = [READER_VERSION, [file.path for file in files], options.identity, colours]
    for name, own_files in partners.items():
        identity.append(
            [name, kinds[name].role, [x.path for x in own_files], list(label_names.get(name, ()))]
        )
    whole = open_or_prepare("files", "list", identity, fetch=lambda: found)
    if per_box or box_format:
        if store_size and not whole.info.encoded:
            raise ValueError(WOULD_CROP_BOXES)
        stored = whole.image_sizes(np.arange(len(whole))).tolist()
        sizes: list[Any] = [None if row in whole.info.skipped else size for row, size in enumerate(stored)]
        if store_size:
            sizes = [size and _original_size(x, options) for x, size in zip(files, sizes, strict=True)]
        rows, names = box_rows(
            per_box, sizes, box_format, box_names, keypoint_names, stored, whole.info.skipped
        )
        if store_size:
            rows[ORIGINAL_SIZE] = np.array([size or (0, 0) for size in sizes], np.int32)
        whole = _with_fields(whole, box_source(rows, names))
    if extra is not None:
        whole = _with_fields(whole, extra)
    source = with_roles(without_skipped(whole, range(len(whole))), other_kinds)
    return with_pixel_range(source, pixel_range)


def _file_at(path: StrPath) -> PhotoFile:
    return PhotoFile.at(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def _original_size(file: PhotoFile, options: PhotoOptions) -> Sequence[int]:
    return unchecked_photo(file.read(), use_exif=options.turns_upright)[1:3]


def _partner_files(name: str, fields: Mapping[str, Any], images: Sequence[PhotoFile]) -> list[PhotoFile]:
    """Returns a field's paths or arrays as PhotoFiles. An array's version is its checksum."""

    def as_file(value: Any, image: PhotoFile) -> PhotoFile:
        if isinstance(value, str | os.PathLike):
            return _file_at(value)
        array = np.asarray(value)
        return PhotoFile(f"{name!r} of {image.path}", array.nbytes, zlib.crc32(array.tobytes()), data=array)

    if name not in fields:
        raise unknown_name("field for a role:", name, fields)
    if isinstance(fields[name], str | os.PathLike) or len(values := list(fields[name])) != len(images):
        raise ValueError(
            f"{name!r} must be a list with a path or an array for each of the {len(images):,} paths."
        )
    return list(map(as_file, values, images))


def _with_fields(photos: ColumnSource, extra: ColumnSource) -> ColumnSource:
    """Joins the arrays to the photos. They stay out of the store, so new labels need no new copy of it."""
    info = dataclasses.replace(
        photos.info,
        fields={**photos.info.fields, **extra.info.fields},
        num_classes=extra.info.num_classes,
        label_names={**photos.info.label_names, **extra.info.label_names},
    )
    digest = digest_of(photos.digest, extra.digest)
    reopen = functools.partial(_with_fields, photos, extra)
    return ColumnSource({**photos.columns, **extra.columns}, info, digest, reopen)
