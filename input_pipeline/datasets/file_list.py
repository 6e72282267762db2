"""Photos from a list of paths, with labels from anywhere."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from input_pipeline.base.folders import StrPath
from input_pipeline.base.hashing import digest_of
from input_pipeline.base.schema import Range, checked_range
from input_pipeline.datasets.image_contents import file_contents
from input_pipeline.datasets.photo_files import PhotoFile, PhotoOptions, stamps_of
from input_pipeline.datasets.preparing import open_or_prepare, without_skipped
from input_pipeline.sources.arrays import from_arrays
from input_pipeline.sources.source import Source
from input_pipeline.sources.stored import ColumnSource, with_pixel_range
from input_pipeline.stores.contents import Input


def from_files(
    paths: Iterable[StrPath],
    *,
    fields: Mapping[str, Any] | None = None,
    class_names: Sequence[str] | None = None,
    store_size: int | None = None,
    skip_bad_files: bool = False,
    use_exif: bool = True,
    pixel_range: Range | None = None,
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
    """
    if isinstance(paths, str | os.PathLike):
        raise ValueError("from_files takes a list of paths. For a folder, use load(folder).")
    files = [PhotoFile.at(os.path.abspath(os.path.expanduser(path))) for path in paths]  # noqa: PTH100, PTH111
    if not files:
        raise ValueError("The list of paths is empty. Give at least one file.")
    extra: Any = from_arrays(fields, class_names=class_names) if fields else None
    if extra is not None and (len(extra) != len(files) or "image" in extra.info.fields):
        raise ValueError(
            f"fields must have a row for each of the {len(files):,} paths, and no 'image' of its own."
        )
    pixel_range, origin = checked_range(pixel_range), "a list of files"
    options = PhotoOptions(store_size, skip_bad_files, use_exif, pixel_range is not None).checked()
    found = Input(digest_of(stamps_of(files)), lambda: file_contents(files, options, origin=origin))
    identity = [[file.path for file in files], options.identity]
    photos = open_or_prepare("files", "list", identity, fetch=lambda: found)
    source = without_skipped(photos if extra is None else _with_fields(photos, extra), range(len(photos)))
    return with_pixel_range(source, pixel_range)


def _with_fields(photos: ColumnSource, extra: ColumnSource) -> ColumnSource:
    """They are kept out of the store, so that new labels need no new copy of the photos."""
    about: Any = {"num_classes": extra.info.num_classes, "label_names": extra.info.label_names}
    return ColumnSource(
        {**photos.columns, **extra.columns},
        dataclasses.replace(photos.info, fields={**photos.info.fields, **extra.info.fields}, **about),
        digest_of(photos.digest, extra.digest),
        reopen=functools.partial(_with_fields, photos, extra),
    )
