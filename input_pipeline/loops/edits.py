"""The edits of transforms/edits.py, made in place on bytes. Pictures are (rows, channels * columns)."""

import math

import numpy as np
from numpy import ndarray

from input_pipeline.loops import affine, filters, tones
from input_pipeline.loops.compiling import compiled
from input_pipeline.loops.machine import address
from input_pipeline.loops.space import array_at, take

# As `Edit` has them.
_NOTHING, _MOVE_NEAREST, _MOVE_BILINEAR, _MOVE_BICUBIC, _AUTO_CONTRAST, _EQUALIZE, _POSTERIZE = range(7)
_SOLARIZE, _SOLARIZE_ADD, _SCALE_ABOUT, _CONTRAST, _COLOR, _SHARPNESS, _FILL, _BLUR, _JITTER, _GRAY = range(
    7, 17
)
_UNLABELLED = 255
_SPARE_BYTES = 1 << 13


@compiled
def edit_image(space: ndarray, n: int, images: ndarray, channels: int, table: ndarray) -> None:
    """It raises only before it has changed anything. `channels` is at most 4."""
    image, most = images[n], 0
    for row in table[n]:
        most = max(most, math.ceil(row[1]) if row[0] == _BLUR else 0)
    height, width = len(image), image.shape[1] // channels
    space, _ = take(space, 4 * (height + 12) * (width + 4 + 2 * most) + _SPARE_BYTES, np.uint8)
    for row in table[n]:
        kind, amounts = int(row[0]), row[1:]
        if kind == _MOVE_NEAREST:
            affine.nearest(image, channels, amounts, amounts[6], space)
        elif kind in (_MOVE_BILINEAR, _MOVE_BICUBIC):
            affine.blended(image, channels, amounts, kind == _MOVE_BICUBIC, space)
        elif kind == _SHARPNESS:
            filters.sharpen(image, channels, amounts[0], space)
        elif kind == _BLUR:
            filters.blur(image, channels, amounts[0], space)
        elif kind == _FILL:
            _fill(image, channels, amounts)
        elif kind != _NOTHING:
            _recolor(kind, array_at(address(image), image.size, np.uint8), channels, amounts, space)


@compiled
def edit_label_map(space: ndarray, n: int, maps: ndarray, channels: int, table: ndarray) -> None:
    for row in table[n]:
        if _MOVE_NEAREST <= row[0] <= _MOVE_BICUBIC:
            affine.nearest(maps[n], channels, row[1:], np.float32(_UNLABELLED), space)


@compiled
def _fill(image: ndarray, channels: int, amounts: ndarray) -> None:
    height, width = int(amounts[2]), int(amounts[3])
    top, left = int(amounts[0]) - height // 2, int(amounts[1]) - width // 2
    for y in range(max(top, 0), min(top + height, len(image))):
        for x in range(channels * max(left, 0), min(channels * (left + width), image.shape[1])):
            image[y, x] = amounts[4]


@compiled
def _recolor(kind: int, values: ndarray, channels: int, amounts: ndarray, space: ndarray) -> None:
    amount = amounts[0]
    if kind in (_AUTO_CONTRAST, _EQUALIZE):
        tones.spread(values, channels, kind == _EQUALIZE, space)
    elif kind == _POSTERIZE:
        kept = np.uint8(256 - int(amount))
        for x in range(len(values)):
            values[x] &= kept
    elif kind == _SOLARIZE:
        least = np.int16(math.ceil(amount))
        for x in range(len(values)):
            values[x] = values[x] if values[x] < least else 255 - values[x]
    elif kind == _SOLARIZE_ADD:
        added = np.uint8(amount)
        for x in range(len(values)):
            values[x] += added if values[x] < 128 else np.uint8(0)
    elif kind == _SCALE_ABOUT:
        tones.scale_about(values, amount, amounts[1])
    elif kind == _CONTRAST:
        tones.scale_about(
            values, amount, np.float32(round(tones.mean_gray(values, channels, np.float32(1), space)))
        )
    elif kind == _JITTER:
        tones.jitter(values, channels, amounts, space)
    elif channels == 3:
        tones.color(values, amount if kind == _COLOR else np.float32(0))
