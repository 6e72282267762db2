"""Fields that move with the image: label maps, and paired images."""

import dataclasses
import os
from collections.abc import Mapping

import numpy as np

from input_pipeline.images.photo import PHOTO, stacked
from input_pipeline.schema import (
    KINDS,
    DataError,
    Field,
    ImageField,
    Info,
    Kind,
    size_multiple,
    unknown_name,
)
from input_pipeline.sources.fields import as_photo
from input_pipeline.sources.source import Redescribed, Source

Roles = Mapping[str, str]  # as users give them

SEGMENTATION = "segmentation"


def checked_roles(roles: Roles | None) -> dict[str, Kind]:
    """Those of other fields than "image"."""
    if not isinstance(roles := {} if roles is None else roles, Mapping):
        raise ValueError(f"roles is a dict, such as {{'segmentation': 'label_map'}}; not {roles!r}.")
    for name, role in roles.items():
        if not isinstance(role, str) or role not in KINDS:
            raise unknown_name("role", role, KINDS)
        if name == "image" and role != ImageField.role:
            raise ValueError("'image' is always an image. Give a label map another name.")
    return {name: KINDS[role] for name, role in roles.items() if name != "image"}


def field_for(column: str) -> str:
    """Batches keep "mask" for marking padding."""
    return SEGMENTATION if column == "mask" else column


def with_roles(source: Source, roles: Mapping[str, Kind]) -> Source:
    """They are no part of the content. Raises ValueError for a field that could not move with the image."""
    roles = {field_for(name): role for name, role in roles.items()}
    if roles.items() <= source.info.kinds.items():
        return source
    return Redescribed(source, described(source.info, roles))


def described(info: Info, kinds: Mapping[str, Kind]) -> Info:
    """Returns `info` with these kinds, or raises ValueError for a field that cannot have its kind."""
    fields = dict(info.fields)
    for name, kind in kinds.items():
        if name not in fields:
            raise unknown_name("field for a role:", name, fields)
        if fields[name].is_encoded and not isinstance(fields[name], kind):
            raise ValueError(f"{name!r} was stored as {fields[name].role}, and cannot take another role.")
        if kind.is_spatial:
            _check_spatial(name, kind, fields)
        fields[name] = fields[name].as_kind(kind)
    return dataclasses.replace(info, fields=fields)


def _check_spatial(name: str, kind: Kind, fields: Mapping[str, Field]) -> None:
    if "image" not in fields:
        raise unknown_name("field for a role:", "image", fields)
    (shape, dtype), size = fields[name], fields["image"].shape[:2]
    sizes_are_known = None not in (*size, *shape)
    if len(shape) not in (2, 3) or (sizes_are_known and not size_multiple(shape, size)):
        raise ValueError(
            f"{name!r} has the shape {shape}, but to move with the image it must be as high and as wide, "
            f"{size}, or a whole multiple of that, and then have any channels. Resize it; a label map to its "
            "nearest pixels. If it is the smaller, call it 'image' and give the larger one the role."
        )
    if dtype.kind not in ("biuf" if kind.is_interpolated else "biu"):
        raise ValueError(f"{name!r} is {dtype}, which is no {kind.role}'s type. Convert it with astype.")


def beside_photos(rows: np.ndarray, name: str, role: Kind, images: np.ndarray) -> np.ndarray:
    """A field's rows as photos, each of which has its image's size."""
    paths = images["path"]
    if rows.dtype != PHOTO:
        rows = stacked(
            as_photo(row, role, os.fsdecode(bytes(path))) for row, path in zip(rows, paths, strict=True)
        )
    for row in np.flatnonzero((rows["height"] != images["height"]) | (rows["width"] != images["width"])):
        own, theirs = (f"{each['height'][row]} x {each['width'][row]}" for each in (rows, images))
        raise DataError(
            f"{name!r} of {os.fsdecode(bytes(paths[row]))} is {own}, but its image is {theirs}. "
            "Give them one size."
        )
    return rows
