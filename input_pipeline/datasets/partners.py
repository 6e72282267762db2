"""Label maps and paired images, checked against their images and stored beside them."""

import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.base.errors import DataError
from input_pipeline.base.schema import UNLABELLED, Field, Role, Rows
from input_pipeline.datasets.array_files import pixels_of
from input_pipeline.datasets.photo_files import PhotoFile, PhotoOptions
from input_pipeline.photos import label_maps
from input_pipeline.photos.check import (
    as_file,
    check_photo,
    doubt_about,
    indexed,
    shrink_photo,
    unchecked_photo,
)
from input_pipeline.photos.photo import PHOTO, Kind, Photo, stacked
from input_pipeline.sources.object_images import as_photo
from input_pipeline.stores.contents import Chunk

Check = Callable[[Sequence[PhotoFile], Rows], Chunk]

_log = logging.getLogger(__name__)


def with_partners(
    check: Check,
    options: PhotoOptions,
    roles: Mapping[str, Role],
    forms: Mapping[str, Field],
    files: Sequence[PhotoFile],
    fields: Rows,
) -> Chunk:
    """`check`'s chunk, with a column for each role. Beside arrays, `forms` has those of the paired images."""
    rows, faults, doubts = check(files, fields)
    images, faults, columns = rows["image"], dict(faults), dict[str, Any]()
    for number, (name, role) in enumerate(roles.items()):
        are_photos = images.dtype == PHOTO
        if are_photos:
            column = stacked(
                [Photo(b"", 0, 0, 0, Kind.RUNS if role is Role.LABEL_MAP else Kind.JPEG)] * len(files)
            )
        else:
            shape, dtype = forms.get(name, (images.shape[1:3], np.int32))
            column = np.zeros((len(files), *shape), dtype)
        for row in (row for row in range(len(files)) if row not in faults):
            file, partner = files[row], files[row].partners[number]
            try:
                if are_photos:
                    column[row] = _beside_photo(partner, role, file, Photo(*images[row].item()), options)
                    doubt = doubt_about(Photo(*column[row].item()))
                    doubts = [*doubts, partner.blamed(doubt)] if doubt else doubts
                else:
                    column[row] = _beside_array(partner, role, file, images.shape[1:3], column[row], options)
            except (DataError, OSError, ValueError) as error:
                faults[row] = partner.blamed(error)
        columns[name] = column
    return Chunk(rows | columns, faults, doubts)


def labels_of(file: PhotoFile, options: PhotoOptions) -> np.ndarray:
    labels = label_maps.labels_in(file.read(), use_exif=options.use_exif is not False)
    if file.is_black_and_white and labels.dtype != bool:
        if len(others := np.setdiff1d(labels, (0, UNLABELLED))):
            raise ValueError(f"it holds {others[0]}, but the other masks hold only 0 and {UNLABELLED}")
        return labels != 0
    return labels


def _beside_photo(
    partner: PhotoFile, role: Role, file: PhotoFile, stored: Photo, options: PhotoOptions
) -> Photo:
    use_exif, path = options.use_exif is not False, os.fsencode(partner.path)
    original = unchecked_photo(file.read(), use_exif=use_exif) if options.store_size else stored
    if role is Role.LABEL_MAP:
        labels = labels_of(partner, options)
        _need_size(labels.shape[:2], original[1:3], file, is_turned=original.orientation > 4)
        if original.orientation > 1 and np.array_equal(
            labels, labels_of(partner, options._replace(use_exif=False))
        ):
            _doubt_turn(Path(file.path).parent)
        if original[1:3] != stored[1:3]:
            labels = label_maps.shrunk(labels, stored.height, stored.width)
        return label_maps.as_runs(labels, path)
    if isinstance(held := partner.read(), np.ndarray):
        photo = as_file(as_photo(held, role, partner.path))
    else:
        photo = check_photo(held, use_exif=use_exif)
    _need_size(photo[1:3], original[1:3], file, is_turned=original.orientation > 4)
    return indexed(shrink_photo(photo, options.store_size) if options.store_size else photo)._replace(
        path=path
    )


def _beside_array(
    partner: PhotoFile,
    role: Role,
    file: PhotoFile,
    size: tuple[int, ...],
    blank: np.ndarray,
    options: PhotoOptions,
) -> np.ndarray:
    if role is Role.IMAGE:
        _need_size((pixels := pixels_of(partner, options)).shape[:2], size, file)
        if (pixels.shape, pixels.dtype) != (blank.shape, blank.dtype):
            raise ValueError(f"it is {pixels.dtype} of shape {pixels.shape}, unlike the first")
        return pixels
    labels = labels_of(partner, options)
    if options.store_size and not isinstance(file.data, np.ndarray):  # as its image, to the middle square
        _need_size(labels.shape[:2], pixels_of(file, options._replace(store_size=None)).shape[:2], file)
        top, left = ((side - min(labels.shape[:2])) // 2 for side in labels.shape[:2])
        labels = label_maps.shrunk(
            labels[top:, left:][: min(labels.shape[:2]), : min(labels.shape[:2])], *size
        )
    _need_size(labels.shape[:2], size, file)
    label_maps.as_runs(labels)  # which refuses what are no labels
    return labels.reshape(size)


@functools.cache
def _doubt_turn(folder: Path) -> None:
    _log.warning(
        "In %s, an EXIF tag turns some photos but not their masks. That is right if the masks were drawn on "
        "the upright photos. If not, pass use_exif=False, or in a config photos.use_exif=False.",
        folder,
    )


def _need_size(own: Sequence[int], size: Sequence[int], file: PhotoFile, *, is_turned: bool = False) -> None:
    if tuple(own) != tuple(size):
        was_drawn_unturned = is_turned and tuple(own) == tuple(size)[::-1]
        raise ValueError(
            f"it is {' x '.join(map(str, own))}, but its image {file.path} is {size[0]} x {size[1]}"
            + " once its EXIF tag has turned it. Pass use_exif=False (a config's photos.use_exif)"
            * was_drawn_unturned
        )
