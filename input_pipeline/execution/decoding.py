"""Decoding a batch of photos in threads, following the chain's leading geometric transforms."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cv2
import numpy as np
from PIL import Image

from input_pipeline.base.buffers import Buffers
from input_pipeline.base.prefetch import THREAD_NAME
from input_pipeline.photos.decode import FORM, Form, decode
from input_pipeline.sources.source import Field, Source
from input_pipeline.transforms.base import Transform
from input_pipeline.transforms.geometry import TooSmallError
from input_pipeline.transforms.moves import Crop, Flip, Move, Resize

_UNLIKE_FORMS = np.array([[1 << 15, 1 << 14], [1 << 14, 1 << 15]])


class PhotoCropper:
    """Refuses at the start a transform that some photo of the source would not fit."""

    def __init__(self, source: Source, transform: Transform) -> None:
        self._transform, self._buffers = transform, Buffers()
        # An object's sizes cannot be had without reading it all, so there two made-up ones stand for them.
        forms = _UNLIKE_FORMS if source.info.in_place else source._column(FORM)
        _, ids = np.unique(forms[:, 0].astype(np.int64) << 32 | forms[:, 1], return_index=True)
        try:
            moves = self._moves(forms[ids], np.zeros((len(ids), 4), np.uint32))
        except TooSmallError as error:
            raise ValueError(f"{source.paths(ids[error.row])}: {error}") from None
        heights, widths = moves[-1][:2] if moves else forms[ids].T[:2]
        if np.ptp(heights) or np.ptp(widths):
            raise ValueError(
                "The photos differ in size, so the transform must start by bringing them to one: with "
                "resize(n), random_resized_crop(n), or resize(short_side=n) and then a crop."
            )
        self.steps_done = len(moves)
        dtype = np.float32 if moves and getattr(moves[0], "exact", False) else np.uint8
        self.field = Field((int(np.max(heights)), int(np.max(widths)), 3), np.dtype(dtype))

    def _moves(self, forms: np.ndarray, keys: np.ndarray) -> list[Move]:
        return self._transform.leading_moves(forms[:, 0].astype(np.int64), forms[:, 1].astype(np.int64), keys)

    def __call__(self, blobs: np.ndarray, forms: np.ndarray, keys: np.ndarray, threads: int) -> np.ndarray:
        count = len(blobs)
        images = self._buffers.take((count, *self.field.shape), self.field.dtype)
        moves = [_by_image(move, count) for move in self._moves(forms, keys)] if count else []
        jobs = iter(list(zip(images, blobs, map(Form._make, forms.tolist()), *moves, strict=True)))

        def work() -> None:
            for out, data, form, *own_moves in jobs:  # shared: each thread takes the next photo
                _decode_into(out, data, form, own_moves)

        with ThreadPoolExecutor(threads, thread_name_prefix=THREAD_NAME) as pool:
            helpers = [pool.submit(work) for _ in range(min(threads, count) - 1)]
            work()
            for helper in helpers:
                helper.result()
        return images


def _by_image(move: Move, count: int) -> Iterable[Move]:
    return map(type(move), *(np.broadcast_to(values, count).tolist() for values in move))


def _decode_into(out: np.ndarray, data: Any, form: Form, moves: Sequence[Move]) -> None:
    first = moves[0] if moves else None
    if isinstance(first, Resize):
        # With antialiasing, the filter is left at least a factor of two to work on.
        shrink = min(first.box_height // first.height, first.box_width // first.width) // (
            1 + first.antialias
        )
        box = first.top, first.left, first.top + first.box_height, first.left + first.box_width
        pixels = (
            decode(data, form, box).astype(np.float32)
            if first.exact
            else decode(data, form, box, shrink=shrink)
        )
        moves = [first._replace(top=0, left=0, box_height=len(pixels), box_width=pixels.shape[1]), *moves[1:]]
    elif isinstance(first, Crop) and not first.pad:
        box = first.top, first.left, first.top + first.height, first.left + first.width
        pixels, moves = decode(data, form, box), moves[1:]
    else:
        pixels = decode(data, form)
    for move, following in zip(moves, [*moves[1:], None], strict=False):
        if isinstance(move, Resize):
            pixels = _resize(pixels, move)
        elif isinstance(move, Flip):
            pixels = cv2.flip(pixels, 1, None if following else out) if move.flipped else pixels
        else:
            padded = np.pad(pixels, [(move.pad, move.pad)] * 2 + [(0, 0)]) if move.pad else pixels
            pixels = padded[move.top : move.top + move.height, move.left : move.left + move.width]
    if pixels is not out:
        out[...] = pixels


def _resize(pixels: np.ndarray, move: Resize) -> np.ndarray:
    box = pixels[move.top : move.top + move.box_height, move.left : move.left + move.box_width]
    if move.antialias and (move.box_height > move.height or move.box_width > move.width):
        return np.asarray(Image.fromarray(box).resize((move.width, move.height), Image.Resampling.BILINEAR))
    return cv2.resize(box, (move.width, move.height), interpolation=cv2.INTER_LINEAR)
