"""A field's role says how it changes when `"image"` is cropped, flipped, resized or rotated.

The geometric operations of policies such as `rand_augment` follow roles too. Colour transforms and erasing
change only `"image"`.

| Role | Use it for | Resizing | Empty areas hold | `normalize` |
|---|---|---|---|---|
| `"label_map"` | Integer classes or instances | Nearest pixel | 255, for unlabelled | Skips it |
| `"image"` | A paired image or a clean target | Like the image | 0 | Scales it like the image |
| `"value_map"` | Depth or a heat map | Like the image, in floats | 0 | Skips it |
| `"tensor"` | Numbers that must not move | None | | Skips it |

Use `"tensor"` for numbers that only look spatial, or that you move yourself. Boxes and keypoints have the
roles `"boxes"` and `"keypoints"`.

**Declaring roles.** Pass `roles=` where you make the source. Recipes and `map_examples`, `map_batch` and
`map_numpy` take it too. `Source.save` keeps the roles.

```python
ip.from_arrays({"image": images, "segmentation": masks}, roles={"segmentation": "label_map"})
ip.from_files(paths, fields={"segmentation": mask_paths}, roles={"segmentation": "label_map"})
ip.load("rows.csv", roles={"mask": "label_map"})  # The column "mask" becomes "segmentation".
```

The `"segmentation"` field of a folder of images and masks already has its role. In a config, `mask=COLUMN`
names a table's column of masks.

**Sizes.** A label map, paired image or value map has the height and width of its image, or a whole multiple
of them, as a super-resolution target does. The multiple must be the same for every example. If the field is
four times the image's size, `random_crop(48)` cuts the matching 192 x 192 pixels from it.

**Dtypes.** With `from_arrays`, label maps and paired images keep their channels and their dtype. Beside
encoded images they are more limited:

- A label map has the shape `(H, W)` and labels from 0 to 65,535, and is read as int32. It may be at most
  65,535 pixels wide.
- A paired image is read as 8-bit RGB.
- Value maps are not supported. They need images that are arrays of one size.

`normalize` requires a source's paired image to be uint8, or to have the same dtype and channels as `"image"`.
In a uint8 paired image, a policy fills empty areas with its own fill value instead of 0.

**Fields without a role.** A geometric transform raises `ValueError` if a field has no role and looks spatial,
because that field would no longer match its image. A field looks spatial if its first two axes have the
image's aspect ratio, or if it is an array with a name such as `bbox`, `keypoints` or `depth`.

**Limits.** `mixup` and `cutmix` reject a batch that has a field which moves with the image. TFDS masks of
mixed sizes are not read.
"""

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
    """Checks these kinds, and returns the source with them. They do not change its digest."""
    kinds = {field_for(name): kind for name, kind in roles.items()}
    if kinds.items() <= source.info.kinds.items():
        return source
    return WithInfo(source, info_with_kinds(source.info, kinds))


def info_with_kinds(info: Info, kinds: Mapping[str, Kind]) -> Info:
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
            f"{name!r} cannot be a value_map, because encoded images can be paired only with 8-bit images "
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
