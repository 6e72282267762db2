"""Turns image files, and the rows that go with them, into the pieces that a store is written from.

A *partner* is a field that moves with the image: a label map or a paired image. Each partner is checked
against its image and stored beside it. It may be a whole multiple of the image's size, as in super-resolution
pairs, if that multiple is the same for every example.
"""

import collections
import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from input_pipeline.formats.image_files import (
    PhotoFile,
    PhotoOptions,
    bytes_per_photo,
    center_square,
    checked_arrays,
    checked_photos,
    most_common_field,
    original_pixels,
    refuse_bad_files,
    resized_bands,
)
from input_pipeline.images import masks
from input_pipeline.images.check import as_file, check_photo, indexed, resize_photo, unchecked_photo
from input_pipeline.images.decode import JPEG
from input_pipeline.images.masks import MaskCoding
from input_pipeline.images.photo import PHOTO, Encoding, Photo, as_runs, shrunk, stacked
from input_pipeline.schema import (
    BOXES,
    ORIGINAL_SIZE,
    AmbiguityError,
    DataError,
    Field,
    ImageField,
    Kind,
    LabelMapField,
    Rows,
    size_multiple,
)
from input_pipeline.sources.boxes import BoxCoding
from input_pipeline.sources.fields import as_photo
from input_pipeline.store.shards import Chunk, Contents, Piece

WOULD_CROP_BOXES = "store_size would crop these images, and so cannot be used with their boxes."

T = TypeVar("T")
Check = Callable[[Sequence[PhotoFile], Rows], Chunk]
# Each partner's name. A label map has the coding of its masks, and a paired image has None.
Partners = Mapping[str, MaskCoding | None]

_BYTES_PER_PIECE = 16 << 20
_MAX_IMAGES_PER_PIECE = 128
_EXAMPLES_SAMPLED = 9  # They decide each partner's size multiple, dtype and channels.


class _Partner(NamedTuple):
    """Says how one partner is stored.

    Attributes:
        name: The field's name.
        coding: How its masks hold their classes, or None for a paired image.
        multiple: How many times as high and as wide as its image it is.
        field: Its shape and dtype if the images are stored as arrays, and otherwise None.
    """

    name: str
    coding: MaskCoding | None
    multiple: int
    field: Field | None


def file_contents(
    files: Sequence[PhotoFile],
    options: PhotoOptions,
    *,
    origin: str,
    labels: np.ndarray | None = None,
    label_names: Mapping[str, Sequence[str]] | None = None,
    partners: Mapping[str, MaskCoding | None] = {},
) -> Contents:
    """Returns the contents of a store that has one example for each image file."""

    def stack(rows: Sequence[int]) -> Rows:
        return {} if labels is None else {"label": labels[list(rows)].astype(np.int32)}

    are_arrays = options.keep_depth or all(file.path.lower().endswith(".npy") for file in files)
    form = most_common_field(files, options) if are_arrays else None
    return Contents(
        image_pieces(zip(files, range(len(files)), strict=True), stack, options, form, partners),
        len(files),
        label_names or {},
        origin,
        "Checking photos",
        functools.partial(refuse_bad_files, options, len(files)),
        bytes_per_photo=None if form else bytes_per_photo(files, options),
        roles=partner_kinds(partners),
    )


def image_pieces(
    rows: Iterable[tuple[PhotoFile, T]],
    stack: Callable[[Sequence[T]], Rows],
    options: PhotoOptions,
    form: Field | None,
    partners: Mapping[str, MaskCoding | None] = {},
    boxes: BoxCoding | None = None,
) -> Iterator[Piece]:
    """Yields pieces that each check some consecutive image files and return their rows.

    Args:
        rows: Each image file, with a value that stands for the example's other fields.
        stack: Turns several of those values into stacked fields.
        options: How the images are read and stored.
        form: The shape and dtype of the images if they are stored as arrays, or None to keep them encoded.
        partners: Describes the entries of each file's `partners`, in the same order.
        boxes: Says what each file's `annotation` means, if the images have boxes.
    """
    check: Check = functools.partial(checked_photos, options)
    if form:
        check = functools.partial(checked_arrays, form, options)
    if partners:
        rows = iter(rows)
        first = list(itertools.islice(rows, _EXAMPLES_SAMPLED))
        rows = itertools.chain(first, rows)
        sample = [file for file, _ in first if file.partners]
        check = functools.partial(_with_partners, check, options, _planned(partners, sample, form, options))
    if boxes:
        if form and options.store_size:
            raise ValueError(WOULD_CROP_BOXES)
        check = functools.partial(checked_with_boxes, check, options, boxes)

    files, others, size = list[PhotoFile](), list[T](), 0
    array_bytes = form.nbytes if form else 0
    for file, other in rows:
        files.append(file)
        others.append(other)
        size += max(file.size, array_bytes)
        if size >= _BYTES_PER_PIECE or len(files) == _MAX_IMAGES_PER_PIECE:
            yield functools.partial(check, files, stack(others))
            files, others, size = [], [], 0
    if files:
        yield functools.partial(check, files, stack(others))


def partner_kinds(partners: Partners) -> dict[str, Kind]:
    """Returns the kind of each partner."""
    return {name: ImageField if coding is None else LabelMapField for name, coding in partners.items()}


def coding_of(
    splits: Iterable[Iterable[PhotoFile]], palette: masks.Palette | None, classes: int
) -> MaskCoding:
    """Returns the coding that `infer_coding` finds in the first few mask files of each split."""
    readers = ((functools.partial(_read_mask, file, use_exif=True) for file in split) for split in splits)
    return masks.infer_coding(readers, palette=palette, classes=classes)


def _planned(
    partners: Partners, sample: Sequence[PhotoFile], form: Field | None, options: PhotoOptions
) -> list[_Partner]:
    """Decides from a sample of the images how each partner is stored, so that all pieces agree."""
    planned = []
    for index, (name, coding) in enumerate(partners.items()):
        counts = collections.Counter[int | None]()
        for image in sample:
            with contextlib.suppress(OSError, ValueError):  # A bad file is reported when it is stored.
                file = image.partners[index]
                if coding is None:
                    size = _original_size(file, form, options)
                else:
                    size = _read_mask(file, use_exif=options.turns_upright).values.shape
                counts[size_multiple(size, _original_size(image, form, options))] += 1
        # The most common multiple wins, and the smallest wins a tie.
        multiple = max(sorted(filter(None, counts)), key=counts.__getitem__, default=1)
        field = None
        if form:
            field = Field(_multiplied(form.shape, multiple), np.dtype(np.int32))
            if coding is None:
                usual = most_common_field((image.partners[index] for image in sample), options)
                field = Field((*field.shape, usual.shape[2]), usual.dtype)
        planned.append(_Partner(name, coding, multiple, field))
    return planned


def _original_size(file: PhotoFile, form: Field | None, options: PhotoOptions) -> tuple[int, ...]:
    """Returns an image's height and width before `store_size` applies. A photo is not decoded for this."""
    if form or file.is_array:
        return original_pixels(file, options).shape[:2]
    return unchecked_photo(file.read(), use_exif=options.turns_upright)[1:3]


def _multiplied(size: Sequence[int], multiple: int) -> tuple[int, int]:
    return multiple * size[0], multiple * size[1]


def _with_partners(
    check: Check,
    options: PhotoOptions,
    partners: Sequence[_Partner],
    images: Sequence[PhotoFile],
    fields: Rows,
) -> Chunk:
    """Returns the chunk that `check` gives, with a column added for each partner."""
    chunk = check(images, fields)
    rows, faults = dict(chunk.rows), dict(chunk.faults)
    for index, partner in enumerate(partners):
        if partner.field:
            column = np.zeros((len(images), *partner.field.shape), partner.field.dtype)
        else:
            encoding = Encoding.JPEG if partner.coding is None else Encoding.RUNS
            column = stacked([Photo(b"", 0, 0, 0, encoding)] * len(images))
        for row, image in enumerate(images):
            if row in faults or image.is_repeat:
                continue
            file = image.partners[index]
            try:
                if partner.field:
                    column[row] = _as_array(partner, file, image, rows["image"].shape[1:3], options)
                else:
                    column[row] = _as_encoded(
                        partner, file, image, Photo(*rows["image"][row].item()), options
                    )
            except (OSError, ValueError) as error:
                faults[row] = file.fault_line(error)
        rows[partner.name] = column
    return Chunk(rows, faults)


def checked_with_boxes(
    check: Check, options: PhotoOptions, coding: BoxCoding, images: Sequence[PhotoFile], fields: Rows
) -> Chunk:
    """Returns the chunk that `check` gives, with the per-box fields in the stored images' pixels."""
    chunk = check(images, fields)
    faults, stored = dict(chunk.faults), chunk.rows["image"]
    examples, sizes = list[Rows | None]([None] * len(images)), np.zeros((len(images), 2), np.int32)
    for row, image in enumerate(images):
        if row in faults:
            continue
        try:
            size = stored_size = stored.shape[1:3]
            if stored.dtype == PHOTO:
                photo = Photo(*stored[row].item())
                stored_size = photo[1:3]
                if options.store_size:
                    photo = unchecked_photo(image.read(), use_exif=options.turns_upright)
                _check_drawn_on(photo, image, coding, options)
                size = photo[1:3]
            examples[row], sizes[row] = coding.example(image.annotation, size, stored_size), size
        except (OSError, ValueError) as error:
            faults[row] = image.fault_line(error)
    original = {ORIGINAL_SIZE: sizes} if options.store_size and stored.dtype == PHOTO else {}
    return Chunk(chunk.rows | coding.stacked(examples) | original, faults)


def _check_drawn_on(photo: Photo, image: PhotoFile, coding: BoxCoding, options: PhotoOptions) -> None:
    """Refuses boxes that were, or may have been, drawn on the photo at another size or another way up."""
    size, annotation = photo[1:3], image.annotation
    declared, is_turned = tuple(annotation.size or size), photo.orientation > 4 and size[0] != size[1]
    if declared != size and (coding.size_rule == "exact" or (is_turned and declared == size[::-1])):
        reason = f"it is {size[1]} x {size[0]}, but its annotations are for {declared[1]} x {declared[0]}"
        raise ValueError(
            f"{reason}, as it is before its EXIF tag turns it. Pass use_exif=False" if is_turned else reason
        )
    if coding.size_rule == "unscaled" and declared != size and _has_same_aspect(declared, size):
        raise AmbiguityError(
            f"{image.path} is {size[1]} x {size[0]}, but its annotations say {declared[1]} x {declared[0]}. "
            "If it was resized after they were drawn, load the original photos, or scale the boxes.",
            ("If the boxes fit the photos as they are", {"box_format": coding.box_format}),
        )
    is_known = coding.is_upright or options.use_exif is not None or (is_turned and annotation.size == size)
    if photo.orientation != 1 and len(annotation.values.get(BOXES, ())) and not is_known:
        raise AmbiguityError(
            f"An EXIF tag turns {image.path}, and nothing shows which way up its boxes were drawn.",
            ("If they were drawn on the upright photos", {"use_exif": True}),
            ("If they were drawn on the pixels as stored", {"use_exif": False}),
        )


def _has_same_aspect(declared: Sequence[float], size: Sequence[int]) -> bool:
    are_sides = all(isinstance(side, int | float) and side > 1 for side in declared)
    return are_sides and abs(declared[0] / declared[1] * size[1] - size[0]) <= 0.01 * size[0]


def _as_encoded(
    partner: _Partner, file: PhotoFile, image: PhotoFile, stored: Photo, options: PhotoOptions
) -> Photo:
    """Returns a partner's `file` as it is kept beside `stored`, which is its `image` in the store."""
    original = unchecked_photo(image.read(), use_exif=options.turns_upright) if options.store_size else stored
    is_turned = original.orientation > 4
    size, path = _multiplied(stored[1:3], partner.multiple), os.fsencode(file.path)
    if partner.coding is not None:
        labels = _read_labels(file, partner.coding, options)
        _check_size(labels.shape[:2], partner.multiple, image, original[1:3], is_turned=is_turned)
        _check_orientation(file, image, original, options)
        return as_runs(labels if labels.shape[:2] == size else shrunk(labels, *size), path)
    if file.is_array:
        try:
            photo = as_file(as_photo(file.read(), ImageField, file.path))
        except DataError as error:
            raise ValueError(str(error)) from None
    else:
        photo = check_photo(file.read(), use_exif=options.turns_upright)
    _check_size(photo[1:3], partner.multiple, image, original[1:3], is_turned=is_turned)
    return indexed(photo if photo[1:3] == size else resize_photo(photo, *size))._replace(path=path)


def _as_array(
    partner: _Partner, file: PhotoFile, image: PhotoFile, stored_size: Sequence[int], options: PhotoOptions
) -> np.ndarray:
    """Returns a partner's `file` as it is kept beside an `image` that is stored as an array."""
    if partner.coding is None:
        values = original_pixels(file, options)
    else:
        values = _read_labels(file, partner.coding, options)
        if not image.is_array and (data := image.read()).startswith(JPEG):
            _check_orientation(file, image, unchecked_photo(data, use_exif=True), options)

    is_resized = options.store_size and not image.is_array
    original_size = original_pixels(image, options).shape[:2] if is_resized else stored_size
    _check_size(values.shape[:2], partner.multiple, image, original_size)
    size = _multiplied(stored_size, partner.multiple)
    if is_resized:
        resize = resized_bands if partner.coding is None else shrunk
        values = resize(center_square(values, partner.multiple), *size)

    if partner.coding is not None:
        as_runs(values)  # It raises if the values cannot be class numbers.
        return values.reshape(size)
    if (values.shape, values.dtype) != partner.field:
        raise ValueError(f"it is {values.dtype} of shape {values.shape}, unlike the first")
    return values


def _read_mask(file: PhotoFile, *, use_exif: bool) -> masks.Mask:
    return masks.open_mask(file.read(), use_exif=use_exif)


def _read_labels(file: PhotoFile, coding: MaskCoding, options: PhotoOptions) -> np.ndarray:
    try:
        return coding.labels(_read_mask(file, use_exif=options.turns_upright))
    except DataError as error:
        raise DataError(file.fault_line(error)) from None


def _check_size(
    size: Sequence[int],
    multiple: int,
    image: PhotoFile,
    image_size: Sequence[int],
    *,
    is_turned: bool = False,
) -> None:
    """Raises a ValueError unless a partner's `size` is `multiple` times that of its image."""
    expected = _multiplied(image_size, multiple)
    if tuple(size) == expected:
        return
    reason = (
        f"it is {' x '.join(map(str, size))}, but its image {image.path} is {image_size[0]} x {image_size[1]}"
    )
    if is_turned and tuple(size) == expected[::-1]:
        reason += " once its EXIF tag has turned it. Pass use_exif=False (a config's photos.use_exif)"
    elif multiple > 1 or size_multiple(size, image_size):
        reason += f". To match the first examples, it must be {expected[0]} x {expected[1]}"
    raise ValueError(reason)


def _check_orientation(mask: PhotoFile, image: PhotoFile, photo: Photo, options: PhotoOptions) -> None:
    """Refuses to turn a photo by its EXIF tag if nothing shows which way up its mask was drawn."""
    sizes_show_it = photo.orientation > 4 and photo.height != photo.width
    if photo.orientation == 1 or sizes_show_it or options.use_exif is not None:
        return
    if np.array_equal(_read_mask(mask, use_exif=True).values, _read_mask(mask, use_exif=False).values):
        raise AmbiguityError(
            f"An EXIF tag turns {image.path} but not its mask, and their sizes fit either way.",
            ("If the masks were drawn on the upright photos", {"use_exif": True}),
            ("If they were drawn on the pixels as stored", {"use_exif": False}),
        )
