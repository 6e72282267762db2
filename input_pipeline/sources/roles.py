"""Fields that move with the image: label maps, and paired images."""

import dataclasses
import os
from collections.abc import Mapping

import numpy as np

from input_pipeline.images.photo import PHOTO, stacked
from input_pipeline.schema import DataError, Info, Role, unknown_name
from input_pipeline.sources.fields import as_photo
from input_pipeline.sources.source import Redescribed, Source

Roles = Mapping[str, str]  # as users give them

SEGMENTATION = "segmentation"


def checked_roles(roles: Roles | None) -> dict[str, Role]:
    """Those of other fields than "image"."""
    if not isinstance(roles := {} if roles is None else roles, Mapping):
        raise ValueError(f"roles is a dict, such as {{'segmentation': 'label_map'}}; not {roles!r}.")
    known = {each.value: each for each in Role}
    for name, role in roles.items():
        if not isinstance(role, Role) and role not in known:
            raise unknown_name("role", role, known)
        if name == "image" and Role(role) is not Role.IMAGE:
            raise ValueError("'image' is always an image. Give a label map another name.")
    return {name: Role(role) for name, role in roles.items() if name != "image"}


def field_for(column: str) -> str:
    """Batches keep "mask" for marking padding."""
    return SEGMENTATION if column == "mask" else column


def with_roles(source: Source, roles: Mapping[str, Role]) -> Source:
    """They are no part of the content. Raises ValueError for a field that could not move with the image."""
    roles = {field_for(name): role for name, role in roles.items()}
    if roles.items() <= source.info.roles.items():
        return source
    return Redescribed(source, described(source.info, roles))


def described(info: Info, roles: Mapping[str, Role]) -> Info:
    for name, role in roles.items():
        for each in {name, "image"} - info.fields.keys():
            raise unknown_name("field for a role:", each, info.fields)
        (shape, dtype), size = info.fields[name], info.fields["image"].shape[:2]
        if info.roles.get(name, role) is not role and info.encoded:
            raise ValueError(
                f"{name!r} was stored as {info.roles[name].value}, and cannot take another role."
            )
        if len(shape) not in (2, 3) or (None not in size and shape[:2] != size):
            raise ValueError(
                f"{name!r} has the shape {shape}, but to move with the image it must be as high and as wide: "
                f"{size}, then any channels. Resize it; a label map to its nearest pixels."
            )
        if dtype.kind not in ("biu" if role is Role.LABEL_MAP else "biuf"):
            raise ValueError(f"{name!r} is {dtype}, which is no {role.value}'s type. Convert it with astype.")
    return dataclasses.replace(info, roles={**info.roles, **roles})


def beside_photos(rows: np.ndarray, name: str, role: Role, images: np.ndarray) -> np.ndarray:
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
