"""A source with boxes has these fields. An image has n boxes, and n may be 0.

| Field | Shape and dtype | Holds |
|---|---|---|
| `boxes` | `(n, 4)` float32 | Left, top, right and bottom, as pixel edges. A whole image is `0, 0, W, H` |
| `box_labels` | `(n,)` int32 | Each box's class. The names are in `info.label_names["box_labels"]` |
| `box_crowd` | `(n,)` bool | COCO's crowd flag. Flagged boxes are kept |
| `box_difficult` | `(n,)` bool | Pascal VOC's difficult flag. Flagged boxes are kept |
| `box_area` | `(n,)` float32 | The annotated area, which for COCO is the mask's. No transform changes it |
| `keypoints` | `(n, K, 3)` float32 | x, y and visibility. An absent point is `0, 0, 0` |
| `original_size` | `(2,)` int32 | The file's height and width. It exists only with `store_size` |

`boxes` and `box_labels` are always present. The keypoints' names are in `info.label_names["keypoints"]`, and
`info.category_ids` has COCO's own id for each class. `store_size` shrinks the boxes together with their
image.

**In a batch,** every image has N slots, so `boxes` has the shape `(B, N, 4)`. N is the largest number of
boxes of any image in the source, so no box is ever cut off. Splits may differ in N. An unused slot has the
label -1, and zeros in the other fields.

**Box formats.** `box_format` says what the four numbers in your data mean. It also overrides the format that
COCO, Pascal VOC or YOLO files imply.

| `box_format` | The four numbers |
|---|---|
| `"xyxy"`, the default for arrays | Left, top, right, bottom |
| `"xywh"` or `"coco"` | Left, top, width, height |
| `"cxcywh"` | Centre x, centre y, width, height |
| `"yxyx"` | Top, left, bottom, right |
| `"rel_xyxy"`, `"rel_xywh"`, `"rel_cxcywh"`, `"rel_yxyx"` | The same, as fractions of the image's size |
| `"yolo"` | The same as `"rel_cxcywh"` |
| `"tfds"` | The same as `"rel_yxyx"` |
| `"voc"` | Like `"xyxy"`, but pixels count from 1 and both ends are included |
| `""` | No boxes are read. Recipes and configs that do not use boxes pass this |

Boxes in `"voc"` or in a relative format are clipped to the image. All others stay as they were written.

**Boxes from arrays.** `from_arrays`, `from_files` and `Source.with_columns` take a list with one array for
each image. `as_source` takes the same fields in each example, or torchvision's `(image, target)` pairs.

```python
ip.from_files(paths, fields={"boxes": list_of_arrays, "box_labels": list_of_arrays})
```

- Labels may be integers or strings, and torchvision's name `labels` is accepted too. `class_names` sets the
  order of string labels, or names integer labels. A box with the label -1 is left out.
- Any other field whose name starts with `box_` has one value for each box.
- Keypoints may have only x and y. A point then counts as absent if it is at `0, 0` or has a negative
  coordinate.
- In `from_arrays` and `from_files`, `roles={"bbox": "boxes"}` renames a field to `boxes`.
- Coordinates refer to the upright image, after any EXIF orientation has been applied.

**Bad annotations.** An image with a bad annotation is reported with its file and the line, object or id. With
`skip_bad_files=True`, such images are left out. An annotation is bad if:

- a box is not four finite numbers, has a negative size, or lies wholly outside its image;
- a class is unknown;
- a relative coordinate is more than 0.01 outside the range 0 to 1;
- the format is in pixels, but all of an image's coordinates look like fractions;
- a COCO file declares a size that is not the image's.

`python -m input_pipeline check` also lists boxes that have no area, that reach outside their image or that
repeat, and keypoints that lie outside their image.
"""

# Every reader gives an `Annotation` for each image, and one `BoxCoding` that says what their numbers mean.

import functools
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from input_pipeline.schema import (
    BOX_LABELS,
    BOXES,
    KEYPOINTS,
    NO_LABEL,
    BoxesField,
    DataError,
    KeypointsField,
    Kind,
    Rows,
    is_named_per_box,
    unknown_name,
)
from input_pipeline.sources.classes import in_class_order

Size = Sequence[int]  # A height and a width.
Classes = tuple[dict[Any, int], list[str]]  # Each label's class, and the classes' names.

# "rel_" before a layout says that the numbers are fractions of the image's width and height.
_LAYOUTS = ("xyxy", "xywh", "cxcywh", "yxyx")
_ALIASES = {"coco": "xywh", "yolo": "rel_cxcywh", "tfds": "rel_yxyx"}
BOX_FORMATS = (*_LAYOUTS, *(f"rel_{layout}" for layout in _LAYOUTS), "voc", *_ALIASES)
_FRACTION_TOLERANCE = 0.01  # A fraction may lie this far outside 0 to 1.
_MAX_CLASSES = 1 << 20
_COORDINATES = np.dtype((np.float32, (4,)))
# The names that tables and records have for each per-box field, with the likeliest first.
_KEYS = {
    BOXES: ("boxes", "bbox", "bboxes", "box"),
    BOX_LABELS: (
        *("boxlabels", "category", "categories", "label", "labels", "class", "classes", "classname"),
        *("categoryname", "labelname", "categoryid", "classid"),
    ),
    "box_area": ("boxarea", "area"),
    "box_crowd": ("boxcrowd", "iscrowd", "crowd", "isgroupof"),
    "box_difficult": ("boxdifficult", "difficult", "isdifficult"),
    KEYPOINTS: ("keypoints",),
}
_FLAGS = ("box_crowd", "box_difficult")


class Annotation(NamedTuple):
    """One image's objects, as they were written.

    Attributes:
        values: A list with an item for each box, by the name of its field.
        place: What messages put before a box's number, such as "a.txt, line".
        numbers: Each box's number for messages, if that is not its index.
        size: The image's size, if the file declares it.
        fault: Why the annotation cannot be used, if that is already known.
    """

    values: Mapping[str, Any]
    place: str = "box"
    numbers: Sequence[Any] = ()
    size: Size | None = None
    fault: str = ""


class BoxCoding(NamedTuple):
    """Says how a split's annotations become its per-box fields.

    Attributes:
        box_format: What a box's four numbers are.
        classes: The number of each class, by the value that the annotations have for it.
        class_names: The classes' names.
        others: The dtype and shape of one box's value in each further field.
        keypoint_names: The keypoints' names, if they are known.
        category_ids: The id that COCO's file has for each class.
        is_upright: Whether the format's tools show a photo upright, so that its boxes are drawn on that.
        size_rule: What it means if an annotation's `size` is not its image's. "exact" refuses that. "stale"
            ignores it. "unscaled" ignores it unless the image seems to have been resized since.
    """

    box_format: str
    classes: Mapping[Any, int]
    class_names: Sequence[str]
    others: Mapping[str, np.dtype] = {}
    keypoint_names: Sequence[str] | None = None
    category_ids: Sequence[int | str] | None = None
    is_upright: bool = False
    size_rule: Literal["exact", "stale", "unscaled"] = "stale"

    @property
    def dtypes(self) -> dict[str, np.dtype]:
        return {BOXES: _COORDINATES, BOX_LABELS: np.dtype(np.int32), **self.others}

    @property
    def label_names(self) -> dict[str, Sequence[str]]:
        keypoints = {KEYPOINTS: self.keypoint_names} if self.keypoint_names else {}
        return {BOX_LABELS: self.class_names, **keypoints}

    def stacked(self, examples: Sequence[Rows | None]) -> Rows:
        """Returns the rows of the per-box fields, given results of `example`. None stands for no boxes."""
        empty = {name: np.zeros(0, dtype) for name, dtype in self.dtypes.items()}
        return {name: np.fromiter(((x or empty)[name] for x in examples), object) for name in empty}

    def example(self, annotation: Annotation, size: Size | None, stored_size: Size | None = None) -> Rows:
        """Returns one image's per-box fields, in the pixels of `stored_size` if it was shrunk from `size`.

        Raises:
            ValueError: If the annotation is bad. The message starts with the place of the box.
        """
        if annotation.fault:
            raise ValueError(annotation.fault)

        def refuse_where(is_bad: Any, name: str, problem: str) -> None:
            if is_bad.any():
                index = int(is_bad.argmax())
                number = annotation.numbers[index] if annotation.numbers else index
                value = np.asarray(annotation.values[name][index], object).tolist()
                raise ValueError(f"{annotation.place} {number}: {name!r} has {value!r:.80}, {problem}")

        count, rows = len(annotation.values.get(BOXES, ())), Rows()
        for name, dtype in self.dtypes.items():
            values = annotation.values.get(name, np.zeros(count, dtype))
            if len(values) != count:
                raise ValueError(f"it has {count} boxes, but {len(values)} values in {name!r}")
            if name == BOX_LABELS:
                values = [self.classes.get(_hashable(value), NO_LABEL) for value in values]
                refuse_where(
                    np.less(values, 0), name, f"which is none of the {len(self.class_names)} classes"
                )
            if (array := _as_array(name, values, dtype)) is None:
                is_bad = np.array([_as_array(name, [value], dtype) is None for value in values])
                refuse_where(is_bad, name, f"but needs finite numbers of the shape {dtype.shape}")
                raise ValueError(f"its values in {name!r} differ in shape")
            rows[name] = array
        boxes, is_relative = rows[BOXES], self.box_format.startswith("rel_")
        sides = np.array([*size[::-1]] * 2) if size is not None else None
        if is_relative:
            if sides is None and count:
                raise ValueError(f"box_format={self.box_format!r} needs the field 'image', for its size")
            is_out_of_range = (abs(boxes - 0.5) > 0.5 + _FRACTION_TOLERANCE).any(axis=1)
            refuse_where(is_out_of_range, BOXES, "which are not fractions on 0 to 1")
        elif count and boxes.max() <= 1 and (boxes % 1).any():
            refuse_where(np.ones(1, bool), BOXES, "which seem to be fractions. Use a box_format with 'rel_'")
        edges = _as_edges(boxes, self.box_format) * (sides if is_relative and sides is not None else 1)
        read_as = f"as {self.box_format!r}"
        refuse_where((edges[:, 2:] < edges[:, :2]).any(axis=1), BOXES, f"whose size is negative {read_as}")
        if sides is not None:
            is_outside = ((edges[:, :2] > sides[:2]) | (edges[:, 2:] < 0)).any(axis=1)
            refuse_where(is_outside, BOXES, f"which {read_as} is outside its {sides[0]} x {sides[1]} image")
            if is_relative or self.box_format == "voc":
                edges = edges.clip(0, sides)
        shrink = np.divide(stored_size, size)[::-1] if stored_size is not None and size else np.ones(2)
        rows[BOXES] = edges * np.tile(shrink, 2)
        if KEYPOINTS in rows:
            rows[KEYPOINTS][..., :2] *= shrink * (sides[:2] if is_relative and sides is not None else 1)
        return {name: rows[name].astype(dtype.base) for name, dtype in self.dtypes.items()}


def _hashable(value: Any) -> Any:
    return value if isinstance(value, str | int | float | np.generic) else repr(value)


def _as_array(name: str, values: Any, dtype: np.dtype) -> np.ndarray | None:
    """Returns a field's values for some boxes, or None if they are not finite numbers of the right shape."""
    try:
        array = np.array(values, np.float64 if name != BOX_LABELS and dtype.base.kind in "fb" else dtype.base)
        if name == KEYPOINTS and len(array):
            array = array.reshape(len(array), dtype.shape[0], -1)
            if array.shape[2] == 2:  # Without a visibility, such a position marks a missing point.
                is_visible = (array >= 0).all(axis=2) & array.any(axis=2)
                array = np.dstack([array, 2 * is_visible])
            array = np.where(array[..., 2:] > 0, array, 0)
    except (ValueError, TypeError, OverflowError):
        return None
    if not len(array):
        return array.reshape(0, *dtype.shape)
    return array if array.shape[1:] == dtype.shape and np.isfinite(array).all() else None


def _as_edges(boxes: np.ndarray, box_format: str) -> np.ndarray:
    """Converts boxes of shape (n, 4) to left, top, right and bottom."""
    first, second, layout = boxes[:, :2], boxes[:, 2:], box_format.removeprefix("rel_")
    if layout == "xywh":
        return np.hstack([first, first + second])
    if layout == "cxcywh":
        return np.hstack([first - second / 2, first + second / 2])
    if layout == "voc":  # Pixels count from 1, and both ends belong to the box.
        return np.hstack([first - 1, second])
    return boxes[:, [1, 0, 3, 2]] if layout == "yxyx" else boxes


def checked_format(box_format: Any) -> str | None:
    """Returns a user's `box_format` under its usual name. None and "" are returned as they are."""
    if box_format in (None, ""):
        return box_format
    if str(box_format).lower() not in BOX_FORMATS:
        raise unknown_name("box_format", box_format, BOX_FORMATS)
    return _ALIASES.get(box_format.lower(), box_format.lower())


def _numbered_classes(labels: Sequence[Any], names: Sequence[str] | None) -> Classes:
    """Numbers the labels of arrays: strings by `names` or in sorted order, and integers as they are."""
    if strings := {label for label in labels if isinstance(label, str) and label}:
        names = list(map(str, names or in_class_order(strings)))
        return {name: number for number, name in enumerate(names)}, names
    numbers = (x for x in labels if isinstance(x, int | float | np.number | np.bool_) and x >= 0)
    count = len(names) if names else int(min(max(numbers, default=0) + 1, _MAX_CLASSES))
    return {number: number for number in range(count)}, list(map(str, names or range(count)))


def keys_in(names: Iterable[str]) -> dict[str, str]:
    """Returns the name that stands for each per-box field, among those of a table's columns or a record."""
    return dict(_keys_in(tuple(names)))


@functools.lru_cache(16)
def _keys_in(names: tuple[str, ...]) -> dict[str, str]:
    normalized = {re.sub(r"[\W_]", "", name.lower()): name for name in names}
    # The keys are reversed so that the likeliest one is assigned last.
    return {
        field: normalized[key] for field, keys in _KEYS.items() for key in reversed(keys) if key in normalized
    }


def values_in(objects: Any) -> dict[str, Any]:
    """Returns an `Annotation`'s values, given a record of lists or a list of records, as Hugging Face has."""
    if not isinstance(objects, Mapping):
        objects = {key: [each.get(key) for each in objects] for key in objects[0]} if objects else {}
    return {name: objects[key] for name, key in _keys_in(tuple(objects)).items() if objects[key] is not None}


def coding_for(
    annotations: Sequence[Annotation],
    box_format: str,
    number_classes: Callable[[Sequence[Any]], Classes],
    keypoint_names: Sequence[str] | None,
) -> BoxCoding:
    """Works out the classes and the further fields from the annotations, which are on upright images."""
    others: dict[str, np.dtype] = {}
    for name in dict.fromkeys(name for each in annotations for name in each.values):
        first = np.asarray(next((x.values[name][0] for x in annotations if len(x.values.get(name, ()))), 0.0))
        if name == KEYPOINTS:
            count = len(first) if first.ndim == 2 else len(keypoint_names or range(first.size // 3))
            if len(keypoint_names or range(count)) != count:
                raise ValueError(f"keypoint_names needs a name for each of a box's {count} keypoints.")
            others[name] = np.dtype((np.float32, (count, 3)))
        elif name in _FLAGS or (first.dtype.kind in "biu" and name != "box_area"):
            others[name] = np.dtype((bool if name in _FLAGS else first.dtype, first.shape))
        else:
            others[name] = np.dtype((np.float32, first.shape))
    labels = [label for each in annotations for label in each.values.get(BOX_LABELS, ())]
    others = {name: dtype for name, dtype in others.items() if name not in (BOXES, BOX_LABELS)}
    if not labels:  # Every box then has the class 0.
        labels = [0]
    return BoxCoding(box_format, *number_classes(labels), others, keypoint_names, is_upright=True)


def split_boxes(
    values: Mapping[str, Any], kinds: Mapping[str, Kind], box_format: str | None
) -> tuple[dict[str, Any], dict[str, Any], dict[str, Kind]]:
    """Separates a user's per-box fields from the others.

    A field "boxes" holds boxes if it is a list, comes with "box_labels" or has that role, or if there is a
    `box_format`. Otherwise, and with the format "", it is an ordinary array.

    Returns:
        The other fields, the per-box fields under their standard names, and the `kinds` of the other fields.
    """
    renamed = {name: str(kind.role) for name, kind in kinds.items() if kind in (BoxesField, KeypointsField)}
    if absent := renamed.keys() - values.keys():
        raise unknown_name("field for a role:", min(absent), values)
    others = {renamed.get(name, name): column for name, column in values.items()}
    other_kinds = {name: kind for name, kind in kinds.items() if name not in renamed}
    is_list = BOXES in others and getattr(others[BOXES], "dtype", np.dtype(object)).hasobject
    are_boxes = box_format or renamed or is_list or {BOXES, BOX_LABELS} <= others.keys()
    if BOXES in other_kinds or box_format == "" or not are_boxes:
        return others, {}, other_kinds
    if BOX_LABELS not in others and {BOXES, "labels"} <= others.keys() - other_kinds.keys():
        others[BOX_LABELS] = others.pop("labels")  # This is torchvision's name.
    names = [name for name in others if is_named_per_box(name) and name not in other_kinds]
    per_box = {name: others.pop(name) for name in names if all(hasattr(x, "__len__") for x in others[name])}
    return others, per_box, other_kinds


def box_rows(
    columns: Mapping[str, Any],
    sizes: Sequence[Size | None],
    box_format: str | None,
    class_names: Sequence[str] | None,
    keypoint_names: Sequence[str] | None,
    stored_sizes: Sequence[Size | None] | None = None,
    skipped: Container[int] = (),
) -> tuple[Rows, dict[str, Sequence[str]]]:
    """Returns the rows and the label names of a user's per-box fields. A box labelled -1 is left out.

    Raises:
        ValueError: If there are no boxes, or a field does not have an item for each of the `sizes`.
        DataError: If an example's boxes are bad.
    """
    if BOXES not in columns or any(len(column) != len(sizes) for column in columns.values()):
        raise ValueError(
            f"Boxes need the field 'boxes', with an array of shape (n, 4) for each of the {len(sizes):,} "
            "examples. 'box_labels' and 'keypoints' need an array of n values for each."
        )
    annotations = [
        Annotation({} if row in skipped else _without_unused(dict(zip(columns, own, strict=True))))
        for row, own in enumerate(zip(*columns.values(), strict=True))
    ]
    number_classes = functools.partial(_numbered_classes, names=class_names)
    coding, examples = coding_for(annotations, box_format or "xyxy", number_classes, keypoint_names), []
    for row, arguments in enumerate(zip(annotations, sizes, stored_sizes or sizes, strict=True)):
        try:
            examples.append(coding.example(*arguments))
        except ValueError as error:
            raise DataError(f"The boxes of example {row} cannot be used: {error}.") from None
    return coding.stacked(examples), coding.label_names


def _without_unused(values: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the boxes that are labelled -1, and converts other libraries' tensors to NumPy."""
    values = {name: np.asarray(own) if hasattr(own, "__array__") else own for name, own in values.items()}
    is_used = [label != NO_LABEL for label in values.get(BOX_LABELS, ())]
    if all(is_used) or any(len(own) != len(is_used) for own in values.values()):
        return values
    return {name: [x for x, used in zip(own, is_used, strict=True) if used] for name, own in values.items()}
