"""Warping and editing uint8 images, and what moves with them, in compiled loops."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from input_pipeline.execution.array_warp import warp_arrays, warp_label_arrays
from input_pipeline.execution.fused.stages import PIXELS_SCALED_AT_ONCE
from input_pipeline.execution.photo_workers import PhotoWorkers
from input_pipeline.execution.workers import WithWorkers
from input_pipeline.io.resources import Buffers
from input_pipeline.native.binding import Loop
from input_pipeline.schema import Field, ImageField, Kind, LabelMapField, Rows
from input_pipeline.transforms.color import grayscale, normalize
from input_pipeline.transforms.edits import MOVES
from input_pipeline.transforms.links import Link, warp_of
from input_pipeline.transforms.rng import blank_keys
from input_pipeline.transforms.view_fields import gathered, without_originals

_EDIT = {ImageField: Loop("color.edit_image"), LabelMapField: Loop("color.edit_label_map")}
_SCALE_VIEW = Loop("arrays.scale_view")
_MOST_BLUR_MARGIN = 256  # over twice the radius of the widest blur that is allowed


class HostStage(WithWorkers):
    """`fields` are those that it gives."""

    advice = "It is compiled already. Use smaller images, or more cores."

    def __init__(
        self, fields: Mapping[str, Field], roles: Mapping[str, Kind], num_threads: int | None
    ) -> None:
        super().__init__(num_threads)
        self.fields, self._roles = (
            dict(fields),
            {name: role for name, role in roles.items() if name in fields},
        )
        self.row_bytes = sum(field.nbytes for field in fields.values())


class WarpArrays(HostStage):
    name = "crop and resize"

    def __init__(
        self,
        links: Sequence[Link],
        fields: Mapping[str, Field],
        roles: Mapping[str, Kind],
        threads: int | None,
    ) -> None:
        self._links, self._size = links, fields["image"].shape[:2]
        size = tuple(map(int, warp_of(links, self._size[0], self._size[1], blank_keys())[:2]))
        moved = {k: Field((*size, *v.shape[2:]), v.dtype) for k, v in fields.items() if k in roles}
        super().__init__({**fields, **moved}, roles, threads)

    def work(self, workers: PhotoWorkers, rows: Rows, keys: np.ndarray) -> Rows:
        keys = keys[: len(rows["image"])]
        warp = warp_of(self._links, self._size[0], self._size[1], keys)
        axes, rows = warp.table(len(keys)), dict(rows)
        for name, role in self._roles.items():
            out = np.empty((len(keys), *self.fields[name].shape), self.fields[name].dtype)
            if len(out) and role is ImageField:
                warp_arrays(workers, rows[name], axes, [each.resampling for each in warp.passes], out)
            elif len(out):
                warp_label_arrays(workers, rows[name], axes, out)
            rows[name] = out
        return rows


class EditArrays(HostStage):
    """In place. If there is a `grayscale` among the links, it is the last."""

    name = "augment"

    def __init__(
        self,
        links: Sequence[Link],
        fields: Mapping[str, Field],
        roles: Mapping[str, Kind],
        threads: int | None,
    ) -> None:
        self._links, (shape, dtype) = links, fields["image"]
        gray = {"image": Field((*shape[:2], 1), dtype)} if isinstance(links[-1].step, grayscale) else {}
        super().__init__({**fields, **gray}, roles, threads)

    def work(self, workers: PhotoWorkers, rows: Rows, keys: np.ndarray) -> Rows:
        (count, height, width, _), rows = (shape := rows["image"].shape), dict(rows)
        if count:
            edits = np.concatenate([x.step.edits(shape, x.rng(keys[:count])) for x in self._links], axis=1)
            moves = edits * np.isin(edits[..., :1], MOVES) if len(self._roles) > 1 else edits
        for name, role in self._roles.items() if count else ():
            rows[name] = np.require(rows[name], requirements=("C", "W"))
            pictures, table = rows[name].reshape(count, height, -1), edits if name == "image" else moves
            room = pictures[0].nbytes + 4 * (height + 12) * (width + 2 * _MOST_BLUR_MARGIN)
            workers.run_all(_EDIT[role], count, room, pictures, pictures.shape[2] // width, table)
        return {**rows, "image": np.ascontiguousarray(rows["image"][..., : self.fields["image"].shape[2]])}


class MakeViews(HostStage):
    """`stages` are those of each view of each kind.

    With `decoded`, the rows have each view's fields already, under that view's scope.
    """

    name = "views"

    def __init__(
        self,
        stages: Mapping[str, Mapping[str, Sequence[HostStage]]],
        fields: Mapping[str, Field],
        roles: Mapping[str, Kind],
        threads: int | None,
        *,
        decoded: bool,
    ) -> None:
        super().__init__(fields, roles, threads)
        self._stages, self._roles, self._decoded = stages, dict(roles), decoded
        self.slow = any(x.slow for kind in stages.values() for own in kind.values() for x in own)
        self._scaling: dict[str, tuple[Buffers, list[np.ndarray]]] = {}

    def normalizing(self, step: normalize) -> Self:
        """It also does `step` to its uint8 views, in place of stacking them."""
        both = copy.copy(self)
        scaling = {
            name: (Buffers(), step.repeated(self.fields[name].shape[-1], PIXELS_SCALED_AT_ONCE))
            for name in self._stages
        }
        vars(both).update(_scaling=scaling, name="views and normalize")
        both.row_bytes += 3 * sum(math.prod(self.fields[name].shape) for name in scaling)
        return both

    def _scaled(self, workers: PhotoWorkers, name: str, views: list[np.ndarray]) -> np.ndarray:
        (buffers, scaling), count = self._scaling[name], len(views[0])
        out = buffers.take((count, *self.fields[name].shape), np.float32)
        for number, images in enumerate(views):
            flat = np.ascontiguousarray(images).reshape(count, -1)
            workers.run_all(_SCALE_VIEW, count, 0, flat, *scaling, out.reshape(count, len(views), -1), number)
        return out

    def work(self, workers: PhotoWorkers, rows: Rows, keys: np.ndarray) -> Rows:
        scopes = tuple(scope for kind in self._stages.values() for scope in kind)
        shared, made = (
            without_originals({k: v for k, v in rows.items() if not k.startswith(scopes)}, self._roles),
            {},
        )
        for name, kind in self._stages.items():
            views = []
            for scope, stages in kind.items():
                view = one_view(rows, scope if self._decoded else "", self._roles) | shared
                for stage in stages:
                    view = stage.work(workers, view, keys)
                views.append(view)
            if self._scaling:
                made[name] = self._scaled(workers, name, [view.pop("image") for view in views])
            made |= gathered(name, views, shared, self._roles, np)
        return shared | made


def one_view(rows: Rows, scope: str, roles: Mapping[str, Kind]) -> Rows:
    """What it starts from, which its stages may change in place."""
    return {
        name: rows[scope + name] if scope else rows[name].copy() for name in roles if scope + name in rows
    }
