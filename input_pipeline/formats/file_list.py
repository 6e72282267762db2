"""Photos from a list of paths, with labels from anywhere."""

import dataclasses
import functools
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from input_pipeline.formats.dataset import READER_VERSION, open_or_prepare, without_skipped
from input_pipeline.formats.image_contents import coding_of, file_contents
from input_pipeline.formats.image_files import PhotoFile, PhotoOptions, stamp_of
from input_pipeline.hashing import digest_of
from input_pipeline.images.masks import checked_palette, class_names_in, spread_first
from input_pipeline.io.files import StrPath
from input_pipeline.schema import LabelMapField, Range, checked_range, unknown_name
from input_pipeline.sources.arrays import ColumnSource, from_arrays, with_pixel_range
from input_pipeline.sources.roles import Roles, checked_roles, field_for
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
) -> Source:
    """A source over photo files, in the order given.

    Args:
        paths: The files.
        fields: Arrays with a row for each file, such as `{"label": y}`. They may be float or multi-hot.
        class_names: The names of "label"'s classes.
        store_size: As for `load`.
        skip_bad_files: As for `load`. A skipped file's row is left out of `fields` too.
        use_exif: As for `load`.
        pixel_range: As for `load`.
        roles: The `fields` that move with the image, as for `from_arrays`. Each is a list of paths, or of
            arrays that may differ in size.
        palette: As for `load`.
    """
    if isinstance(paths, str | os.PathLike):
        raise ValueError("from_files takes a list of paths. For a folder, use load(folder).")
    files = list(map(_file_at, paths))
    if not files:
        raise ValueError("The list of paths is empty. Give at least one file.")
    moving, fields = checked_roles(roles), dict(fields or {})
    partners = {field_for(name): _partners(name, fields, files) for name in moving}
    moving, fields = (
        {field_for(k): v for k, v in moving.items()},
        {k: v for k, v in fields.items() if k not in moving},
    )
    for row, own in enumerate(zip(*partners.values(), strict=True)):
        files[row] = files[row]._replace(partners=own)
    colours, maps = checked_palette(palette), [name for name in moving if moving[name] is LabelMapField]
    if colours and not maps:
        raise ValueError('palette is for masks. Give their field the role "label_map".')
    names_are_the_masks = bool(maps) and "label" not in fields
    mask_names = class_names_in(colours) if colours else class_names if names_are_the_masks else None
    names = dict.fromkeys(maps, mask_names) if mask_names else {}
    extra: Any = None
    if fields:
        extra = from_arrays(fields, class_names=None if names_are_the_masks else class_names)
    if extra is not None and (len(extra) != len(files) or "image" in extra.info.fields):
        raise ValueError(
            f"fields must have a row for each of the {len(files):,} paths, and no 'image' of its own."
        )
    pixel_range, origin = checked_range(pixel_range), "a list of files"
    options = PhotoOptions(store_size, skip_bad_files, use_exif, pixel_range is not None).checked()

    def read() -> Contents:
        codings: dict[str, Any] = dict.fromkeys(moving)
        for name in maps:
            sample = (partners[name][row] for row in spread_first(len(files)))
            codings[name] = coding_of([sample], colours, len(mask_names or ()))
        return file_contents(files, options, origin=origin, label_names=names, partners=codings)

    every = [file for own in (files, *partners.values()) for file in own]
    arrays = [file.version for file in every if file.data is not None]
    found = Input(digest_of(stamp_of(file.path for file in every), arrays), read)
    identity: list[Any] = [READER_VERSION, [file.path for file in files], options.identity, colours]
    identity += [
        [k, moving[k].role, [x.path for x in v], list(names.get(k, ()))] for k, v in partners.items()
    ]
    photos = open_or_prepare("files", "list", identity, fetch=lambda: found)
    source = without_skipped(photos if extra is None else _with_fields(photos, extra), range(len(photos)))
    return with_pixel_range(source, pixel_range)


def _file_at(path: StrPath) -> PhotoFile:
    return PhotoFile.at(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def _partners(name: str, fields: Mapping[str, Any], files: Sequence[PhotoFile]) -> list[PhotoFile]:
    def as_file(value: Any, image: PhotoFile) -> PhotoFile:
        if isinstance(value, str | os.PathLike):
            return _file_at(value)
        array = np.asarray(value)
        version = zlib.crc32(array.tobytes())
        return PhotoFile(f"{name!r} of {image.path}", array.nbytes, version, data=array)

    if name not in fields:
        raise unknown_name("field for a role:", name, fields)
    if isinstance(fields[name], str | os.PathLike) or len(values := list(fields[name])) != len(files):
        raise ValueError(
            f"{name!r} must be a list with a path or an array for each of the {len(files):,} paths."
        )
    return list(map(as_file, values, files))


def _with_fields(photos: ColumnSource, extra: ColumnSource) -> ColumnSource:
    """They are kept out of the store, so that new labels need no new copy of the photos."""
    about: Any = {
        "num_classes": extra.info.num_classes,
        "label_names": {**photos.info.label_names, **extra.info.label_names},
    }
    return ColumnSource(
        {**photos.columns, **extra.columns},
        dataclasses.replace(photos.info, fields={**photos.info.fields, **extra.info.fields}, **about),
        digest_of(photos.digest, extra.digest),
        reopen=functools.partial(_with_fields, photos, extra),
    )
