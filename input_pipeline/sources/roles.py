"""Checks a user's `roles=`, and gives each field that it names its kind."""

import dataclasses
from collections.abc import Mapping

from input_pipeline.schema import (
    KINDS,
    Field,
    ImageField,
    Info,
    Kind,
    PerBoxField,
    ValueMapField,
    is_numeric,
    size_multiple,
    unknown_name,
)
from input_pipeline.sources.source import Source, WithInfo

Roles = Mapping[str, str]  # A role for each field, as users give them.

SEGMENTATION = "segmentation"


def checked_roles(roles: Roles | None) -> dict[str, Kind]:
    """Returns the kind that `roles` gives each field other than "image", or raises ValueError."""
    if roles is None:
        return {}
    if not isinstance(roles, Mapping):
        raise ValueError(f"roles is a dict, such as {{'segmentation': 'label_map'}}, not {roles!r}.")
    for name, role in roles.items():
        if not isinstance(role, str) or role not in KINDS:
            raise unknown_name("role", role, KINDS)
        if name == "image" and role != ImageField.role:
            raise ValueError(f"'image' is always an image. To make that field a {role}, rename it.")
    return {name: KINDS[role] for name, role in roles.items() if name != "image"}


def field_for(column: str) -> str:
    """Returns the field name for a user's column. "mask" is renamed, as batches use it to mark padding."""
    return SEGMENTATION if column == "mask" else column


def with_roles(source: Source, roles: Mapping[str, Kind]) -> Source:
    """Returns the source with these kinds, as `described` checks them. They do not change its digest."""
    kinds = {field_for(name): kind for name, kind in roles.items()}
    if kinds.items() <= source.info.kinds.items():
        return source
    return WithInfo(source, described(source.info, kinds))


def described(info: Info, kinds: Mapping[str, Kind]) -> Info:
    """Returns `info` with these kinds, or raises ValueError for a field that cannot have its kind."""
    fields = dict(info.fields)
    for name, kind in kinds.items():
        if name not in fields:
            raise unknown_name("field for a role:", name, fields)
        if issubclass(kind, PerBoxField) != isinstance(fields[name], PerBoxField):
            raise ValueError(
                f"{name!r} cannot take the role {kind.role} now. Boxes are declared where a source is made, "
                'with box_format=, and box_format="" leaves them out.'
            )
        if kind.is_spatial:
            _check_spatial(name, kind, fields)
        if fields[name].is_encoded and not isinstance(fields[name], kind):
            raise ValueError(f"{name!r} was stored as {fields[name].role}, and cannot take another role.")
        if not is_numeric(fields[name].dtype):
            raise ValueError(f"{name!r} does not hold numbers, so it is not a {kind.role}. Give it no role.")
        fields[name] = fields[name].as_kind(kind)
    return dataclasses.replace(info, fields=fields)


def _check_spatial(name: str, kind: Kind, fields: Mapping[str, Field]) -> None:
    if "image" not in fields:
        raise unknown_name("field for a role:", "image", fields)
    if kind is ValueMapField and fields["image"].is_encoded:
        raise ValueError(
            f"{name!r} cannot be a value_map, because these images are photos, which carry only 8-bit images "
            "and label maps. Give the images and the maps as arrays of one size, to from_arrays or as_source."
        )
    shape, dtype = fields[name]
    if len(shape) < 2:
        raise ValueError(
            f"{name!r} has the shape {shape}, so it is not a grid of pixels. Boxes and keypoints have the "
            "roles 'boxes' and 'keypoints'. To leave it as it is, give it the role 'tensor'."
        )
    size = fields["image"].shape[:2]
    sizes_are_known = None not in (*size, *shape)
    if len(shape) not in (2, 3) or (sizes_are_known and not size_multiple(shape, size)):
        raise ValueError(
            f"{name!r} has the shape {shape}, but to move with the image it must be as high and as wide, "
            f"{size}, or a whole multiple of that, with any channels last. Move its channels, or "
            "resize it, using nearest pixels for a label map. "
            "If it is the smaller one, call it 'image' and give the larger one the role."
        )
    if dtype.kind not in ("biuf" if kind.is_interpolated else "biu"):
        raise ValueError(
            f"{name!r} is {dtype}, which the role {kind.role} cannot be. Convert it with astype."
        )
