"""From image files, and the rows that go with them, to a store's pieces."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from input_pipeline.formats.image_files import (
    PhotoFile,
    PhotoOptions,
    bytes_per_photo,
    checked_arrays,
    checked_photos,
    pixels_of,
    refuse_bad_files,
    usual_form,
)
from input_pipeline.images import masks
from input_pipeline.images import photo as label_maps
from input_pipeline.images.check import as_file, check_photo, indexed, shrink_photo, unchecked_photo
from input_pipeline.images.decode import JPEG
from input_pipeline.images.masks import MaskCoding
from input_pipeline.images.photo import PHOTO, Encoding, Photo, stacked
from input_pipeline.schema import (
    AmbiguityError,
    DataError,
    Field,
    ImageField,
    Kind,
    LabelMapField,
    Rows,
)
from input_pipeline.sources.fields import as_photo
from input_pipeline.store.shards import Chunk, Contents, Piece

# Label maps and paired images, checked against their images and stored beside them.


Check = Callable[[Sequence[PhotoFile], Rows], Chunk]
# The fields that move with the image. A label map has its coding, and a paired image has None.
Partners = Mapping[str, MaskCoding | None]


def roles_of(partners: Partners) -> dict[str, Kind]:
    return {name: ImageField if coding is None else LabelMapField for name, coding in partners.items()}


def coding_of(
    splits: Iterable[Iterable[PhotoFile]], palette: masks.Palette | None, classes: int
) -> MaskCoding:
    """Returns `infer_coding` of the first few mask files of each split."""
    readers = ((functools.partial(_opened, file, True) for file in split) for split in splits)
    return masks.infer_coding(readers, palette=palette, classes=classes)


def _opened(file: PhotoFile, use_exif: bool) -> masks.Mask:
    return masks.open_mask(file.read(), use_exif=use_exif)


def with_partners(
    check: Check,
    options: PhotoOptions,
    partners: Partners,
    forms: Mapping[str, Field],
    files: Sequence[PhotoFile],
    fields: Rows,
) -> Chunk:
    """Returns `check`'s chunk with a column for each partner.

    Where the images are stored as arrays, `forms` has the shape and type of each paired image.
    """
    rows, faults = check(files, fields)
    images, faults, columns = rows["image"], dict(faults), dict[str, Any]()
    are_photos = images.dtype == PHOTO
    for number, (name, coding) in enumerate(partners.items()):
        if are_photos:
            column = stacked(
                [Photo(b"", 0, 0, 0, Encoding.JPEG if coding is None else Encoding.RUNS)] * len(files)
            )
        else:
            shape, dtype = forms.get(name, (images.shape[1:3], np.int32))
            column = np.zeros((len(files), *shape), dtype)
        for row in (row for row in range(len(files)) if row not in faults and not files[row].is_repeat):
            file, partner = files[row], files[row].partners[number]
            try:
                if are_photos:
                    column[row] = _beside_photo(partner, coding, file, Photo(*images[row].item()), options)
                else:
                    size = images.shape[1:3]
                    column[row] = _beside_array(partner, coding, file, size, column[row], options)
            except (OSError, ValueError) as error:
                faults[row] = partner.blamed(error)
        columns[name] = column
    return Chunk(rows | columns, faults)


def _labels(file: PhotoFile, coding: MaskCoding, options: PhotoOptions) -> np.ndarray:
    try:
        return coding.labels(_opened(file, options.use_exif is not False))
    except DataError as error:
        raise DataError(file.blamed(error)) from None


def _check_turn(mask: PhotoFile, file: PhotoFile, photo: Photo, options: PhotoOptions) -> None:
    """Refuses to turn a photo by its EXIF tag where nothing shows which way up its mask was drawn."""
    sizes_tell = photo.orientation > 4 and photo.height != photo.width
    if photo.orientation == 1 or sizes_tell or options.use_exif is not None:
        return
    if np.array_equal(_opened(mask, True).values, _opened(mask, False).values):
        raise AmbiguityError(
            f"An EXIF tag turns {file.path} but not its mask, and their sizes fit either way.",
            ("If the masks were drawn on the upright photos", {"use_exif": True}),
            ("If they were drawn on the pixels as stored", {"use_exif": False}),
        )


def _beside_photo(
    partner: PhotoFile, coding: MaskCoding | None, file: PhotoFile, stored: Photo, options: PhotoOptions
) -> Photo:
    use_exif, path = options.use_exif is not False, os.fsencode(partner.path)
    original = unchecked_photo(file.read(), use_exif=use_exif) if options.store_size else stored
    if coding is not None:
        labels = _labels(partner, coding, options)
        _need_size(labels.shape[:2], original[1:3], file, is_turned=original.orientation > 4)
        _check_turn(partner, file, original, options)
        if original[1:3] != stored[1:3]:
            labels = label_maps.shrunk(labels, stored.height, stored.width)
        return label_maps.as_runs(labels, path)
    if isinstance(held := partner.read(), np.ndarray):
        try:
            photo = as_file(as_photo(held, ImageField, partner.path))
        except DataError as error:
            raise ValueError(str(error)) from None
    else:
        photo = check_photo(held, use_exif=use_exif)
    _need_size(photo[1:3], original[1:3], file, is_turned=original.orientation > 4)
    return indexed(shrink_photo(photo, options.store_size) if options.store_size else photo)._replace(
        path=path
    )


def _beside_array(
    partner: PhotoFile,
    coding: MaskCoding | None,
    file: PhotoFile,
    size: tuple[int, ...],
    blank: np.ndarray,
    options: PhotoOptions,
) -> np.ndarray:
    if coding is None:
        _need_size((pixels := pixels_of(partner, options)).shape[:2], size, file)
        if (pixels.shape, pixels.dtype) != (blank.shape, blank.dtype):
            raise ValueError(f"it is {pixels.dtype} of shape {pixels.shape}, unlike the first")
        return pixels
    labels = _labels(partner, coding, options)
    if not isinstance(held := file.read(), np.ndarray) and held.startswith(JPEG):
        _check_turn(partner, file, unchecked_photo(held, use_exif=True), options)
    if options.store_size and not isinstance(file.data, np.ndarray):  # as its image, to the middle square
        _need_size(labels.shape[:2], pixels_of(file, options._replace(store_size=None)).shape[:2], file)
        top, left = ((side - min(labels.shape[:2])) // 2 for side in labels.shape[:2])
        labels = label_maps.shrunk(
            labels[top:, left:][: min(labels.shape[:2]), : min(labels.shape[:2])], *size
        )
    _need_size(labels.shape[:2], size, file)
    label_maps.as_runs(labels)  # which refuses what are no labels
    return labels.reshape(size)


def _need_size(own: Sequence[int], size: Sequence[int], file: PhotoFile, *, is_turned: bool = False) -> None:
    if tuple(own) != tuple(size):
        was_drawn_unturned = is_turned and tuple(own) == tuple(size)[::-1]
        advice = " once its EXIF tag has turned it. Pass use_exif=False (a config's photos.use_exif)"
        raise ValueError(
            f"it is {' x '.join(map(str, own))}, but its image {file.path} is {size[0]} x {size[1]}"
            + (advice if was_drawn_unturned else "")
        )


# From image files, and the rows that go with them, to a store's pieces.


T = TypeVar("T")

_BYTES_PER_PIECE, _MOST_IMAGES_PER_PIECE = 16 << 20, 128
_FIRST_FEW = 9


def image_pieces(
    rows: Iterable[tuple[PhotoFile, T]],
    stack: Callable[[Sequence[T]], Rows],
    options: PhotoOptions,
    form: Field | None,
    partners: Mapping[str, MaskCoding | None] = {},
) -> Iterator[Piece]:
    """With a `form`, images are stored as arrays of it. `stack` makes fields of what comes with them.

    `partners` describes those of each file, in order.
    """
    check = (
        functools.partial(checked_arrays, form, options)
        if form
        else functools.partial(checked_photos, options)
    )
    if partners:
        first = list(itertools.islice(rows := iter(rows), _FIRST_FEW))
        paired = [(n, name) for n, (name, coding) in enumerate(partners.items()) if form and coding is None]
        forms = {
            name: usual_form((x.partners[n] for x, _ in first if x.partners), options) for n, name in paired
        }
        check, rows = (
            functools.partial(with_partners, check, options, partners, forms),
            itertools.chain(first, rows),
        )
    files, others, size = list[PhotoFile](), list[T](), 0
    for file, other in rows:
        files.append(file)
        others.append(other)
        size += max(file.size, math.prod(form.shape) * form.dtype.itemsize if form else 0)
        if size >= _BYTES_PER_PIECE or len(files) == _MOST_IMAGES_PER_PIECE:
            yield functools.partial(check, files, stack(others))
            files, others, size = [], [], 0
    if files:
        yield functools.partial(check, files, stack(others))


def file_contents(
    files: Sequence[PhotoFile],
    options: PhotoOptions,
    *,
    origin: str,
    labels: np.ndarray | None = None,
    label_names: Mapping[str, Sequence[str]] | None = None,
    partners: Mapping[str, MaskCoding | None] = {},
) -> Contents:
    def stack(rows: Sequence[int]) -> Rows:
        return {} if labels is None else {"label": labels[list(rows)].astype(np.int32)}

    are_arrays = options.keep_depth or all(file.path.lower().endswith(".npy") for file in files)
    form = usual_form(files, options) if are_arrays else None
    pieces = image_pieces(zip(files, range(len(files)), strict=True), stack, options, form, partners)
    refuse = functools.partial(refuse_bad_files, options, len(files))
    stored = None if form else bytes_per_photo(files, options)
    return Contents(
        pieces,
        len(files),
        label_names or {},
        origin,
        "Checking photos",
        refuse,
        bytes_per_photo=stored,
        roles=roles_of(partners),
    )
