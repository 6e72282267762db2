"""Working out each photo's warp, from its size and its draws."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np

from input_pipeline.execution.stage import Runs, Stage
from input_pipeline.schema import Field, Rows
from input_pipeline.sources.source import Source
from input_pipeline.transforms.geometry import TooSmallError
from input_pipeline.transforms.links import Link, warp_of
from input_pipeline.transforms.rng import blank_keys
from input_pipeline.transforms.warp import Resampling, Warp

# Where sizes cannot be had without reading every photo, these two stand for them.
_UNLIKE_SIZES = np.array([[1 << 15, 1 << 14], [1 << 14, 1 << 15]])
_PHOTOS_LOOKED_AT_IN_BUCKET = 256
_SIZES_DIFFER = (
    "The photos differ in size, so the transform must start by bringing them to one: with "
    "resize(n), random_resized_crop(n), or resize(short_side=n) and then a crop."
)


def give_one_size(links: Sequence[Link]) -> bool:
    """Whatever sizes they start from."""
    heights, widths = _UNLIKE_SIZES.T
    warp = warp_of(links, heights, widths, blank_keys(len(heights)))
    return not (np.ptp(warp.height) or np.ptp(warp.width))


class PlanPhotos(Stage):
    """Refuses at the start `links` that some photo of the source would not fit.

    In a bucket it looks at only a few, and a later photo that does not fit is refused when it is read.

    With `any_size`, they are for what a user's function makes of the photos.

    Attributes:
        scope: That of the view which it plans, if any.
        field: What the photos become.
        resamplings: Each pass's.
        knows_sizes: Whether it can run as a stage. If not, `axes` is for photos that have been read.
    """

    name, runs = "warp", Runs.PLANNING

    def __init__(
        self, source: Source, links: Sequence[Link], scope: str = "", *, any_size: bool = False
    ) -> None:
        self._source, self._links, self.scope = source, links, scope
        looked_at = np.arange(
            min(len(source), _PHOTOS_LOOKED_AT_IN_BUCKET) if source.remotes else len(source)
        )
        known = None if any_size or source.info.is_user_object else source.photo_sizes(looked_at)
        self.knows_sizes = known is not None and not source.remotes
        if not source.info.encoded:
            known = np.array([source.info.fields["image"].shape[:2]])
        heights, widths = (_UNLIKE_SIZES if known is None else known).T
        _, ids = np.unique(heights.astype(np.int64) << 32 | widths, return_index=True)
        try:
            warp = self._warp(heights[ids], widths[ids], blank_keys(len(ids)))
        except TooSmallError as error:
            raise ValueError(
                f"{source.paths(ids[error.row])}: {error}" if source.info.encoded else error
            ) from None
        if np.ptp(warp.height) or np.ptp(warp.width):
            raise ValueError(_SIZES_DIFFER)
        self.resamplings = [each.resampling for each in warp.passes or [warp.last_pass]]
        unrounded = {Resampling.EXACT} if source.info.encoded else {x for x in Resampling if x.blends}
        dtype = np.dtype(np.float32 if unrounded & set(self.resamplings) else np.uint8)
        self.field = Field((int(np.max(warp.height)), int(np.max(warp.width)), 3), dtype)

    @property
    def key(self) -> str:
        """Of the rows' warp, from planning until they are decoded."""
        return f"{self.scope}photo/axes"

    def like(self, links: Sequence[Link], scope: str) -> Self:
        """For the same steps with other draws."""
        vars(other := copy.copy(self)).update(_links=links, scope=scope)
        return other

    def __call__(self, rows: Rows, keys: np.ndarray) -> Rows:
        sizes = self._source.photo_sizes(np.maximum(rows["id"], 0))  # padding takes any photo's
        assert sizes is not None
        return rows | {self.key: self._table(sizes[:, 0], sizes[:, 1], keys)}

    def axes(self, photos: np.ndarray, keys: np.ndarray) -> np.ndarray:
        try:
            return self._table(photos["height"], photos["width"], keys)
        except TooSmallError as error:
            raise ValueError(f"{bytes(photos['path'][error.row]).decode()}: {error}") from None

    def _table(self, heights: np.ndarray, widths: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """(photos, passes, 2, fields of an Axis)."""
        warp = self._warp(heights, widths, keys)
        if np.any(warp.height != self.field.shape[0]) or np.any(warp.width != self.field.shape[1]):
            raise ValueError(_SIZES_DIFFER)
        return warp.table(len(keys))

    def _warp(self, heights: np.ndarray, widths: np.ndarray, keys: np.ndarray) -> Warp:
        return warp_of(self._links, heights.astype(np.int64), widths.astype(np.int64), keys)
