"""From image files, and the rows that go with them, to a store's pieces."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from input_pipeline.base.schema import Field, Rows
from input_pipeline.datasets.array_images import checked_arrays, usual_form
from input_pipeline.datasets.partners import roles_of, with_partners
from input_pipeline.datasets.photo_files import (
    PhotoFile,
    PhotoOptions,
    bytes_per_photo,
    checked_photos,
    refuse_bad_files,
)
from input_pipeline.photos.masks import MaskCoding
from input_pipeline.stores.contents import Contents, Piece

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
