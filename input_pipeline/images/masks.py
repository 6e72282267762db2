"""Each mask becomes a label map, which holds a class number for each pixel.

What the values mean is inferred from 32 masks of each split, or from more if those are blank. Every mask is
then checked against the result. The same rules apply to folders, tables, `from_files` and `as_source`.

These masks need no arguments:

| The masks hold | The classes are |
|---|---|
| Class numbers, as 8-bit or 16-bit gray or only in an alpha channel | Those numbers. 255 means unlabelled |
| Indices into a palette that all the files share | Those indices |
| Only 0 and 255 | 0 and 1. This also applies to `from_arrays` |

These masks raise `DataError` until you pass `palette`:

- Colours, or indices into palettes that differ between files.
- Gray levels, such as 0, 128 and 255. Values count as gray levels if they are all at least 16 apart, or if
  the largest is above 34 and fewer than an eighth of the numbers up to it are used. If such values really are
  class numbers, pass `class_names` with a name for every number up to the largest.
- Black and white masks that have soft edges or are JPEGs. With a palette of two classes, each blended pixel
  gets the nearer class.
- Masks of which some hold 1 and others hold 255. The 255 could mean the same class, or unlabelled.

**Palettes.** `palette` maps each class's name to its colour or gray level. The classes are numbered in the
palette's order. The name `""` marks unlabelled pixels.

```python
ip.load("fields", palette={"soil": (0, 0, 0), "crop": (0, 255, 0), "": (255, 255, 255)})
```

A mask that holds a value outside the palette is a bad file. So is a mask whose size is neither its image's,
nor the same whole multiple of it in every example. `store_size` shrinks an image and its mask together.

**EXIF orientation.** An image and its mask are each turned by their own EXIF tag. If only the image has a tag
and the sizes would match either way, you must say how the masks were drawn. Pass `use_exif=True` if they were
drawn on the upright images, and `use_exif=False` otherwise.
"""

# A sample of the masks gives a `MaskCoding`, which then converts and checks each mask as it is read.

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from input_pipeline.images.check import MAX_PIXELS
from input_pipeline.images.decode import (
    NPY,
    PILLOW_BYTES_PER_PIXEL,
    failure_reason,
    lost_pages,
    npy_array,
    open_image,
)
from input_pipeline.io.resources import room_to_decode
from input_pipeline.schema import UNLABELLED, AmbiguityError, DataError

# Pairs of a class's name and its gray level or (red, green, blue). The name "" marks unlabelled pixels.
Palette = tuple[tuple[str, Any], ...]

_SAMPLE_SIZE = 32  # The number of masks that are sampled from each split.
_MIN_GRAY_STEP = 16  # Values that are all this far apart were chosen to be seen, and are not class numbers.
_MAX_SPARSE_CLASS = 34  # A sample may miss most of the classes up to this one, as with Cityscapes.
_MAX_USUAL_CLASS = 182  # COCO-Stuff has this many classes.
_MAX_COLOURS = 64
_MIN_BLENDS = 4  # Soft edges leave at least this many shades between two colours.
_BLACK_AND_WHITE = {"background": 0, "foreground": 255}
_USE_PALETTE = "Say which value is which class with palette={NAME: GRAY LEVEL OR COLOUR, ...}."


class Mask(NamedTuple):
    """A decoded mask.

    Attributes:
        values: (H, W) numbers or palette indices, or (H, W, 3) colours that are not all gray.
        colours: The file's own palette, as three bytes for each index, if it has one.
        is_lossy: Whether it was a JPEG.
    """

    values: np.ndarray
    colours: bytes = b""
    is_lossy: bool = False


def checked_palette(palette: Any) -> Palette | None:
    """Returns a user's dict or pairs as a `Palette`, or raises a ValueError."""
    if palette is None:
        return None
    try:
        pairs = [(str(name), np.asarray(value)) for name, value in dict(palette).items()]
    except (TypeError, ValueError):
        pairs = []
    if not pairs or any(x.dtype.kind not in "iu" or x.shape not in ((), (3,)) for _, x in pairs):
        raise ValueError(
            f"palette must give each class a gray level or a colour, such as {{'soil': (0, 0, 0), "
            f"'crop': (0, 255, 0)}}, not {palette!r:.200}."
        )
    codes = [_code(value) for _, value in pairs]
    if len(set(codes)) < len(codes):
        raise ValueError("palette gives one colour to two classes. Give each class its own.")
    return tuple((name, tuple(x.tolist()) if x.shape else x.item()) for name, x in pairs)


def class_names_in(palette: Palette) -> list[str]:
    """Returns the palette's class names in order, without the entry for unlabelled pixels."""
    return [name for name, _ in palette if name]


def open_mask(data: Any, *, use_exif: bool = True) -> Mask:
    """Decodes an array, a Pillow image or a file's bytes. Raises a ValueError if it cannot be read."""
    if not isinstance(data, bytes | bytearray | memoryview):
        return _from_pillow(data, use_exif) if isinstance(data, Image.Image) else Mask(np.asarray(data))
    try:
        if bytes(data[: len(NPY)]) == NPY:
            return Mask(npy_array(data))
        image = open_image(data)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        pages = lost_pages(image)
        with room_to_decode(PILLOW_BYTES_PER_PIXEL * image.width * image.height):
            mask = _from_pillow(image, use_exif)
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise many exception types.
        raise ValueError(failure_reason(data, error)) from None
    if pages:
        raise ValueError(f"it has {pages}. Save one page that holds each pixel's class")
    return mask


def _from_pillow(image: Image.Image, use_exif: bool) -> Mask:
    is_lossy = image.format in ("JPEG", "MPO")
    image = ImageOps.exif_transpose(image) if use_exif else image
    values, colours = np.asarray(image), bytes(image.getpalette() or b"")
    if values.ndim == 2:
        return Mask(values, colours, is_lossy)
    if image.mode in ("LA", "RGBA") and np.ptp(values[..., -1]) and not np.ptp(values[..., :-1]):
        return Mask(values[..., -1])  # It is drawn in the alpha channel.
    is_gray = image.mode in ("LA", "PA") or (values[..., 1:3] == values[..., :1]).all()
    return Mask(values[..., 0] if is_gray else values[..., :3], colours, is_lossy)


def _has_colours(mask: Mask) -> bool:
    return mask.values.shape[2:] == (3,)


class MaskCoding(NamedTuple):
    """How one field's masks hold their classes.

    Attributes:
        palette: The user's palette, which settles every question.
        is_black_and_white: Whether they hold only 0 and 255, for the classes 0 and 1.
        is_zero_and_one: Whether the sample held only 0 and 1.
        colours: The palette that the files share, if they have one.
    """

    palette: Palette | None = None
    is_black_and_white: bool = False
    is_zero_and_one: bool = False
    colours: bytes = b""

    def labels(self, mask: Mask) -> np.ndarray:
        """Returns the class of each pixel.

        Raises:
            ValueError: If this mask is a bad file.
            DataError: If it shows that the sample was misleading, so that no mask can be trusted.
        """
        if self.palette:
            return _apply_palette(mask, self.palette)
        if mask.is_lossy:
            raise ValueError("it is a JPEG, which blends labels at their edges. Save the original as a PNG")
        if _has_colours(mask):
            raise ValueError("it holds colours, not class numbers. Name each colour's class with palette=")
        values = mask.values
        if mask.colours and mask.colours != self.colours:
            _check_same_colours(mask, self.colours)
        if self.is_black_and_white and values.dtype != bool:
            others = values[(values != 0) & (values != UNLABELLED)]
            if len(others):
                raise DataError(f"it holds {others[0]}, but other masks hold only 0 and 255. {_USE_PALETTE}")
            return (values != 0).astype(values.dtype)
        if self.is_zero_and_one and values.max() == UNLABELLED and not (values == 1).any():
            raise DataError(f"it holds 255 where other masks hold 1. {_USE_PALETTE}")
        return values


def _check_same_colours(mask: Mask, shared: bytes) -> None:
    """Raises DataError if an index that the mask uses means another colour in the shared palette."""
    for index in np.unique(mask.values).tolist():
        own, theirs = _colour_at(mask.colours, index), _colour_at(shared, index)
        if own and shared and own != theirs and (theirs or own in _triples(shared)):
            raise DataError(f"its palette is not that of the other masks. {_USE_PALETTE}")


def _colour_at(colours: bytes, index: int) -> bytes:
    return colours[3 * index : 3 * index + 3]


def _triples(colours: bytes) -> list[bytes]:
    return [colours[start : start + 3] for start in range(0, len(colours), 3)]


def spread_first(size: int) -> Iterator[int]:
    """Yields every row once, starting with an evenly spaced sample."""
    step = 1 + size // _SAMPLE_SIZE
    return itertools.chain.from_iterable(range(start, size, step) for start in range(step))


def infer_coding(
    splits: Iterable[Iterable[Callable[[], Mask]]], *, palette: Palette | None = None, classes: int = 0
) -> MaskCoding:
    """Returns the coding that a sample of the masks proves.

    Args:
        splits: For each split, functions that open its masks. Only the first few are called.
        palette: The user's palette.
        classes: How many classes are known to exist. A smaller value is certainly a class number.

    Raises:
        AmbiguityError: If the values could mean several things. It suggests a palette.
    """
    if palette:
        return MaskCoding(palette)
    counts = np.zeros(2**16, np.int64)
    value_sets: list[set[int]] = []  # The values in each mask that holds numbers.
    pictures: list[Mask] = []  # The masks that hold colours, or are JPEGs.
    palettes: set[bytes] = set()
    entries: set[tuple[int, bytes]] = set()  # The (index, colour) pairs that the masks use.
    for split in splits:
        for number, read in enumerate(split):
            if number >= _SAMPLE_SIZE and (pictures or counts[1:].any()):  # Blank masks prove nothing.
                break
            with contextlib.suppress(OSError, ValueError, TypeError):  # A bad mask is reported later.
                mask = read()
                if mask.is_lossy or _has_colours(mask):
                    pictures.append(mask._replace(values=_distinct_codes(mask.values)))
                    continue
                mask_counts = np.bincount(mask.values.astype(np.uint16).ravel(), minlength=len(counts))
                counts += mask_counts
                value_sets.append(set(np.flatnonzero(mask_counts).tolist()))
                if mask.colours:
                    palettes.add(mask.colours)
                    entries |= {(index, _colour_at(mask.colours, index)) for index in value_sets[-1]}
    values = set[int]().union(*value_sets)
    if len(pictures) > len(value_sets) or (pictures and values <= {0}):
        raise _colours_error(pictures)
    index_has_two_colours = len(dict(entries)) < len(entries)
    colour_has_two_indices = len({colour for _, colour in entries}) < len(entries)
    if index_has_two_colours or (len(palettes) > 1 and colour_has_two_indices):
        raise _palette_error("The masks' palettes differ", sorted({tuple(colour) for _, colour in entries}))
    if values == {0, 1, UNLABELLED} and not any({1, UNLABELLED} <= each for each in value_sets):
        cause = "Some masks hold 1 and others 255, which could be the same class or mean unlabelled."
        raise AmbiguityError(
            f"{cause} If they are one class, save all with the same value.",
            ("If 255 is unlabelled", {"palette": {"class0": 0, "class1": 1, "": UNLABELLED}}),
        )
    if not palettes:
        check_class_numbers(counts, classes)
    elif len(entries) > _SAMPLE_SIZE and all(len({*colour}) == 1 for _, colour in entries):
        # The palette only lists gray levels, as that of a gray GIF does.
        levels = np.zeros_like(counts)
        np.add.at(levels, [colour[0] for _, colour in entries], counts[[index for index, _ in entries]])
        check_class_numbers(levels, classes)
    is_black_and_white = UNLABELLED in values and values <= {0, UNLABELLED}
    return MaskCoding(None, is_black_and_white, values == {0, 1}, max(palettes, key=len, default=b""))


def check_class_numbers(counts: np.ndarray, classes: int = 0) -> None:
    """Raises an AmbiguityError if masks with these counts of each value look like pictures of the classes."""
    values = np.flatnonzero(counts)
    between = values[(values != 0) & (values != UNLABELLED)]
    if between.max(initial=0) < max(classes, 1):
        return
    numbered = ("If they are class numbers", {"class_names": range(between.max() + 1)})
    is_two_tone = min(counts[0], counts[UNLABELLED]) > counts[between].max()
    is_two_tone |= min(counts[0], counts[UNLABELLED]) > 0 and counts[between].sum() < 0.1 * counts.sum()
    if is_two_tone and len(between) >= _MIN_BLENDS and _MAX_USUAL_CLASS < between.max() < UNLABELLED:
        raise AmbiguityError(
            f"The masks are black and white with {len(between)} shades between, as soft edges leave.",
            ("To give each pixel the nearer of the two classes", {"palette": _BLACK_AND_WHITE}),
            numbered,
        )
    is_sparse = between.max() > max(_MAX_SPARSE_CLASS, 8 * len(between))
    if is_sparse or np.diff(between, prepend=0).min() >= _MIN_GRAY_STEP:
        cause = f"The masks hold {', '.join(map(str, values))}, which look like gray levels"
        raise _palette_error(cause, values.tolist(), numbered)


def _distinct_codes(values: np.ndarray) -> np.ndarray:
    """Returns the codes of a mask's distinct colours, up to one more than the limit."""
    return np.unique(_code(values if values.ndim == 3 else np.dstack([values] * 3)))[: _MAX_COLOURS + 1]


def _colours_error(masks: Sequence[Mask]) -> DataError:
    if masks[0].is_lossy:
        return AmbiguityError(
            "The masks are JPEGs, which blend classes at their edges.",
            ("If they are black and white", {"palette": _BLACK_AND_WHITE}),
        )
    codes = np.unique(np.concatenate([mask.values for mask in masks])).tolist()
    if len(codes) > _MAX_COLOURS:
        return DataError(
            f"The masks hold more than {_MAX_COLOURS} colours. {_USE_PALETTE} If they are images that pair "
            'with the others, give them the role "image", as in files={"image": ..., "target": ...}.'
        )
    return _palette_error("The masks hold colours", list(map(_colour, codes)))


def _palette_error(cause: str, values: Sequence[Any], *others: tuple[str, Mapping[str, Any]]) -> DataError:
    palette = {f"class{number}": value for number, value in enumerate(values)}
    return AmbiguityError(
        f"{cause}, so their class numbers are not known.",
        ('With your own names and order, and "" as the name of unlabelled pixels', {"palette": palette}),
        *others,
    )


def _code(colour: np.ndarray) -> Any:
    """Packs colours, or one gray level, into integers. A level above 255 gets a code that no colour has."""
    if not colour.shape:
        return int(colour) * 0x010101 if colour <= 255 else -int(colour)
    red, green, blue = np.moveaxis(colour.astype(np.int32), -1, 0)
    return red << 16 | green << 8 | blue


def _colour(code: int) -> tuple[int, ...]:
    """Unpacks a code that `_code` made."""
    return (-code,) if code < 0 else tuple(code.to_bytes(3, "big"))


def _apply_palette(mask: Mask, palette: Palette) -> np.ndarray:
    """Returns the class that the user's palette gives to each pixel."""
    if mask.colours:
        codes = _code(np.frombuffer(mask.colours.ljust(768, b"\0"), np.uint8).reshape(-1, 3))[mask.values]
    elif _has_colours(mask):
        codes = _code(mask.values)
    else:
        gray = np.where(mask.values, 255, 0) if mask.values.dtype == bool else mask.values.astype(np.int32)
        codes = np.where(gray <= 255, gray * 0x010101, -gray).reshape(gray.shape[:2])
    numbers = itertools.count()
    classes = {_code(np.array(value)): next(numbers) if name else UNLABELLED for name, value in palette}
    known = np.array(sorted(classes))
    indices = known.searchsorted(codes).clip(max=len(known) - 1)
    is_unknown = known[indices] != codes
    if is_unknown.any():
        indices[is_unknown] = _nearest(codes, is_unknown, known, mask.is_lossy)
    return np.array([classes[code] for code in known.tolist()], np.uint16)[indices]


def _nearest(codes: np.ndarray, is_unknown: np.ndarray, known: np.ndarray, is_lossy: bool) -> np.ndarray:
    """Returns the index of the nearer of two known colours, for each pixel that blends them.

    Raises:
        ValueError: If the unknown pixels are not such blends, or form an area of a third colour.
    """
    unknown, rows = np.unique(codes[is_unknown], return_inverse=True)
    first = int(unknown[0])
    if len(known) == 2 and min(first, known[0]) >= 0 and (is_lossy or len(unknown) >= _MIN_BLENDS):
        ends, colours = (np.array([_colour(code) for code in each.tolist()]) for each in (known, unknown))
        distances = np.abs(colours[:, None] - ends).max(axis=2)
        is_far = np.zeros(codes.shape, bool)
        is_far[is_unknown] = (distances.min(axis=1) > np.abs(ends[0] - ends[1]).max() / 4)[rows]
        # A soft edge changes from pixel to pixel, and a third class is flat.
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(codes * is_far, (0, 3)), (4, 4))
        is_area = is_far & (windows.all(axis=(2, 3)) if is_lossy else np.ptp(windows, axis=(2, 3)) == 0)
        if not is_area.any():
            return distances.argmin(axis=1)[rows]
        first = int(codes[tuple(np.argwhere(is_area)[0])])
    colour = _colour(first)
    shown = colour[0] if len(set(colour)) == 1 else colour
    raise ValueError(f"it holds {shown}, which is not in palette. If that is a class, add it there")
