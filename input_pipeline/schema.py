"""Describes data: the kinds of field, a source's `Info`, and the library's errors.

Every field has a shape, a dtype and a kind. The kind is the field's class, such as `ImageField`, and it says
how the field is stored, how it is padded into a batch, and how it follows a geometric transform. No other
code decides what a field means.

| Kind | Role | Under a geometric transform | Padding |
|---|---|---|---|
| `ImageField`, `EncodedImageField` | "image" | Interpolated | 0 |
| `LabelMapField`, `EncodedLabelMapField` | "label_map" | Sampled at the nearest pixel | 255 |
| `ValueMapField` | "value_map" | Interpolated | 0 |
| `BoxesField`, `KeypointsField` | "boxes", "keypoints" | Mapped and clipped, in transforms/boxes.py | 0 |
| `BoxLabelField` | Inferred | Dropped with its box | -1 |
| `PerBoxField` | Inferred | Dropped with its box | 0 |
| `ClassLabelField` | Inferred | Unchanged | -1 |
| `TextField`, `TextListField` | Inferred | Unchanged. It never leaves the host | |
| `TensorField` | "tensor" | Unchanged | 0 |
| `Field`, for other numbers | None | Unchanged, or rejected if it `looks_spatial` | 0 |
"""

import dataclasses
import difflib
import math
import numbers
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import jax
import numpy as np

if TYPE_CHECKING:
    from upath import UPath

Rows = dict[str, np.ndarray]  # Each field of some examples, stacked along a first axis.
Range = tuple[float, float]  # The pixel values of black and white.

BYTES: Range = (0, 255)
NO_LABEL = -1  # The class of an unlabelled example, and of a padding row.
UNLABELLED = 255  # The class of an unlabelled pixel in a label map.
PART = "part"  # The field that `concat` adds.
CAPTION = "caption"  # The field in which every format gives an image's captions.
LATENT_MEAN, LATENT_STD = "latent_mean", "latent_std"  # The fields of a cache of latents.
BOXES, BOX_LABELS, KEYPOINTS = "boxes", "box_labels", "keypoints"
ORIGINAL_SIZE = "original_size"  # An image's height and width before `store_size` shrank it and its boxes.

_TEXT_DTYPES = "USTO"
_MIN_MAP_SIDE = 8  # A smaller array is more likely a matrix, such as a camera's.
_COORDINATE_NAME = re.compile(
    r"(?<![a-z])(b?box(es)?|key_?points?|kpts?|landmarks?|joints|polygons?|points|coord(inate)?s)(?![a-z])"
)
_CORNER_NAME = re.compile(r"(?<![a-z])([xy]_?(min|max)|b?box_?[xy]\d?)(?![a-z])")
_MAP_NAME = re.compile(r"(?<![a-z])(masks?|seg|segmentations?|depth|heat_?maps?)(?![a-z])")


class DataError(Exception):
    """Raised when data is missing, damaged or ambiguous, or cannot be read or written.

    An invalid argument raises `ValueError` instead.
    """


class AmbiguityError(DataError):
    """A `DataError` for data that could mean several things, where an argument would settle which.

    Args:
        cause: What was found, as full sentences.
        *fixes: A pair for each possible meaning. It has a condition such as `"If gt/ holds masks"`, and a
            dict of the arguments that select that meaning.

    Attributes:
        cause: The `cause` argument.
        fixes: The tuple of fixes.
        function: The name of the function that the message tells the user to call.
        call: The positional arguments of that call, or an empty tuple if they are unknown.
    """

    def __init__(self, cause: str, *fixes: tuple[str, Mapping[str, Any]]) -> None:
        super().__init__(cause, *fixes)
        self.cause, self.fixes = cause, fixes
        self.function = "ip.load"
        self.call: tuple[Any, ...] = ()

    def written(self, write: Callable[[Mapping[str, Any]], str]) -> str:
        """Returns the message with the fixes in another notation, such as command-line flags.

        Args:
            write: Formats the dict of arguments of one fix.
        """
        return self.cause + "".join(f"\n{when}: {write(arguments)}" for when, arguments in self.fixes)

    def __str__(self) -> str:
        start = "".join(f"{argument!r}, " for argument in self.call)
        return self.written(
            lambda given: f"{self.function}({start}{_keywords(given)})" if start else _keywords(given)
        )


def _keywords(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())


def unknown_name(kind: str, name: object, choices: Iterable[str]) -> ValueError:
    """Returns a `ValueError` for a mistyped name, which suggests the nearest match and lists the choices.

    Args:
        kind: What the name should have referred to, such as `"split"`.
        name: The name that was given.
        choices: The valid names.
    """
    choices = list(choices)
    near = difflib.get_close_matches(str(name).lower(), choices, n=1)
    guess = f" Did you mean {near[0]!r}?" if near else ""
    return ValueError(f"Unknown {kind} {name!r}.{guess} Choose from: {', '.join(choices)}.")


def whole_number(name: str, value: object, *, least: int = 0, below: int | None = None) -> int:
    """Checks that a value is an integer in a range, and returns it as an `int`.

    Args:
        name: The argument's name, for the error message.
        value: A Python or NumPy integer, or an integer array with no axes. Booleans are rejected.
        least: The smallest value that is allowed.
        below: If given, the value must be smaller than this.

    Raises:
        ValueError: If the value is not an integer in the range.
    """
    if getattr(value, "shape", None) == ():  # such as a step counter kept in a jax.Array
        value = value.item()  # type: ignore[attr-defined]
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if least <= number and (below is None or number < below):
            return number
    bound = f"of at least {least}" if below is None else f"from {least} to {below - 1}"
    raise ValueError(f"{name} must be a whole number {bound}, not {value!r}.")


class _ShapeAndDtype(NamedTuple):
    shape: tuple[Any, ...]
    dtype: np.dtype


class Field(_ShapeAndDtype):
    """The shape and dtype of one example's value. It unpacks and compares as the pair `(shape, dtype)`.

    A height and width of None mean that they differ between examples. This base class is for numbers whose
    meaning nobody has declared, and each subclass is one kind of field.

    Attributes:
        role: The name by which `roles=` declares this kind, or None if the kind is inferred.
        is_spatial: Whether the field is a grid of pixels that follows the image's geometric transforms.
        follows_image: Whether geometric transforms change it, as they do such grids and boxes.
        is_interpolated: Whether resizing blends its pixels. Otherwise each new pixel copies one old one.
        is_encoded: Whether each example is stored as a file's bytes, and decoded when a batch needs it.
        padding: The value of a padding row, and of the pixels that a geometric transform leaves empty.
    """

    role: ClassVar[str | None] = None
    is_spatial: ClassVar[bool] = False
    follows_image: ClassVar[bool] = False
    is_interpolated: ClassVar[bool] = False
    is_encoded: ClassVar[bool] = False
    padding: ClassVar[int] = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def holds_padding(self) -> bool:
        """Whether the dtype has room for `padding`. A user's function may have narrowed it."""
        return np.array(self.padding).astype(self.dtype).item() == self.padding

    def as_kind(self, kind: "Kind") -> "Field":
        """Returns a field of this shape and dtype that has another kind."""
        return self if isinstance(self, kind) else kind(*self)

    def in_batch(self, name: str) -> Self:
        """Returns the field as a batch holds it, before any transform."""
        return self._replace(dtype=batch_dtype(name, self.dtype) if is_numeric(self.dtype) else self.dtype)


class TensorField(Field):
    """Numbers that the user has declared to be independent of the image's geometry."""

    role = "tensor"


class TextField(Field):
    """Strings or bytes. `map_numpy` sees them on the host, but they never reach a device."""


class TextListField(TextField):
    """Any number of texts for each example, such as an image's captions. Each value is a tuple of strings."""


class ClassLabelField(Field):
    """One class for each example, as an integer, a boolean or a string."""

    padding = NO_LABEL

    def in_batch(self, name: str) -> Self:
        is_integer = self.dtype.kind != "b"
        return self._replace(dtype=np.dtype(np.int32)) if is_integer else self


class ImageField(Field):
    """Pixels of shape (H, W, C): the field "image" itself, or an image that is paired with it."""

    role = "image"
    is_spatial = follows_image = is_interpolated = True

    def in_batch(self, name: str) -> Self:
        dtype = np.dtype(np.uint8) if self.dtype == bool else super().in_batch(name).dtype
        return self._replace(shape=(*self.shape, 1)[:3], dtype=dtype)


class LabelMapField(Field):
    """A class number for each pixel of the image."""

    role = "label_map"
    is_spatial = follows_image = True
    padding = UNLABELLED

    def in_batch(self, name: str) -> Self:
        # The dtype must be able to hold UNLABELLED.
        return self._replace(dtype=np.promote_types(super().in_batch(name).dtype, np.uint8))


class ValueMapField(Field):
    """A real number for each pixel of the image, such as a depth or a heat map. It is never scaled."""

    role = "value_map"
    is_spatial = follows_image = is_interpolated = True

    def in_batch(self, name: str) -> Self:
        dtype = super().in_batch(name).dtype if self.dtype.kind == "f" else np.dtype(np.float32)
        return self._replace(shape=(*self.shape, 1)[:3], dtype=dtype)


class EncodedImageField(ImageField):
    """Images that are stored as their files' bytes. They decode to 8-bit RGB, and may differ in size."""

    is_encoded = True


class EncodedLabelMapField(LabelMapField):
    """Label maps that belong to encoded images. They are run-length encoded, and decode to int32."""

    is_encoded = True


class PerBoxField(Field):
    """A value for each of an image's boxes, such as a flag. It is dropped when its box is.

    In a source, the first axis of its shape is None, and its rows are an array of arrays. In a batch, that
    axis is the largest number of boxes of any image in the source.
    """

    role = "per_box"
    follows_image = True

    @property
    def nbytes(self) -> int:
        """The size of a batch's slots. For a source, it is the size of one box's value."""
        shape = self.shape[1:] if self.shape[0] is None else self.shape
        return math.prod(shape) * self.dtype.itemsize


class BoxesField(PerBoxField):
    """Each box's left, top, right and bottom edge, in pixels."""

    role = BOXES


class BoxLabelField(PerBoxField):
    """Each box's class. In a batch, NO_LABEL marks an unused slot."""

    role = BOX_LABELS
    padding = NO_LABEL


class KeypointsField(PerBoxField):
    """The x, y and visibility of each box's keypoints. A visibility of 0 marks a point that is absent."""

    role = KEYPOINTS


Kind = type[Field]

# The kinds that `roles=` can declare. Stores and workdirs keep these names.
_DECLARED: list[Kind] = [ImageField, LabelMapField, ValueMapField, TensorField]
_DECLARED += [PerBoxField, BoxesField, BoxLabelField, KeypointsField]
KINDS = {str(kind.role): kind for kind in _DECLARED}
# These change how a field is read from files and stored.
STORED_KINDS: tuple[Kind, ...] = (ImageField, LabelMapField)

ANY_PHOTO = EncodedImageField((None, None, 3), np.dtype(np.uint8))
ANY_LABEL_MAP = EncodedLabelMapField((None, None), np.dtype(np.int32))
TEXT_LIST = TextListField((), np.dtype(object))


class Picked(NamedTuple):
    """Stands for `array[rows]`, so that a kernel can read the rows without copying them first."""

    array: np.ndarray
    rows: np.ndarray


@dataclasses.dataclass(frozen=True)
class Info:
    """Describes what a source holds. Every source has one, as `source.info`.

    Attributes:
        name: The data set's name, for logs and results.
        fields: Maps each field's name to a `(shape, dtype)` pair for one example, which also has those two
            attributes. An axis of None differs between examples.
        num_classes: The number of classes of `"label"`, or None if it is not known.
        label_names: The class names of each field that has them.
        origin: Where the data came from.
        generated: Whether this library generated the data, instead of reading a publisher's files.
        is_user_object: Whether the examples are read from an `as_source` object, so they have not been
            checked in advance.
        skipped: Maps the index of each skipped example in the whole split to its file and the reason.
        store: The folder of the store that the examples are read from, if any. For a streamed store, it is a
            `upath.UPath`.
        pixel_range: The values of black and white, if they were given.
        label_column: The table's column that `"label"` was read from, if it came from a single column.
        group: The field whose values a held-out split never divides. `""` means that there is no such field,
            and None that it was not specified.
        duplicates: How many images a recipe left out of this held-out split because the train split has them
            too.
        category_ids: COCO's id for each class of `"box_labels"`, if the boxes came from a COCO file.
    """

    name: str
    fields: Mapping[str, Field]
    num_classes: int | None = None
    label_names: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    origin: str = ""
    generated: bool = False
    is_user_object: bool = False
    skipped: Mapping[int, str] = dataclasses.field(default_factory=dict)
    store: "Path | UPath | None" = None
    pixel_range: Range | None = None
    label_column: str | None = None
    group: str | None = None
    duplicates: int = 0
    category_ids: Sequence[int | str] | None = None

    def __post_init__(self) -> None:
        fields = {name: infer_kind(name, field, self.label_names) for name, field in self.fields.items()}
        object.__setattr__(self, "fields", fields)

    def without(self, names: Collection[str]) -> "Info":
        """Returns a copy that lacks some fields and their class names.

        Args:
            names: The fields to leave out.
        """
        fields = {name: field for name, field in self.fields.items() if name not in names}
        label_names = {name: classes for name, classes in self.label_names.items() if name not in names}
        return dataclasses.replace(self, fields=fields, label_names=label_names)

    @property
    def kinds(self) -> dict[str, Kind]:
        """The `Field` subclass of each field that has a role. For the roles' names, use `roles`."""
        return {name: KINDS[field.role] for name, field in self.fields.items() if field.role}

    @property
    def roles(self) -> dict[str, str]:
        """The role of each field that has one, in the form that `roles=` takes."""
        return {name: field.role for name, field in self.fields.items() if field.role}

    @property
    def encoded(self) -> bool:
        """Whether the images are encoded, so that each is decoded and cropped when it is read."""
        return "image" in self.fields and self.fields["image"].is_encoded

    @property
    def in_place(self) -> bool:
        """The same as `is_user_object`."""
        return self.is_user_object

    @property
    def class_names(self) -> list[str] | None:
        """The names of the classes of `"label"`, or None if the classes are not known.

        Classes that have no names are given as their numbers: `"0"`, `"1"` and so on.
        """
        if "label" in self.label_names:
            return list(self.label_names["label"])
        return None if self.num_classes is None else [str(n) for n in range(self.num_classes)]


def infer_kind(name: str, field: Field, label_names: Mapping[str, Sequence[str]]) -> Field:
    """Returns the field with the kind that its name and dtype imply, unless it has a declared one."""
    if isinstance(field, PerBoxField) and name in (BOXES, BOX_LABELS, KEYPOINTS):
        return field.as_kind(KINDS[name])
    if field.role or isinstance(field, TextListField):
        return field
    if name == "image":
        return ImageField(*field)
    is_single = field.shape in ((), (1,))
    if field.dtype.kind in _TEXT_DTYPES:
        is_named_class = is_single and name == "label" and name in label_names
        return ClassLabelField(*field) if is_named_class else TextField(*field)
    if is_single and field.dtype.kind in "iub" and name.endswith("label"):
        return ClassLabelField(*field)
    return Field(*field)


def field_of(array: np.ndarray, name: str = "") -> Field:
    """Returns the shape and dtype of the array's rows. Strings of any length have the same dtype.

    An array of tuples of strings, as `text_lists` makes, gives a `TextListField`. An array of arrays gives a
    `PerBoxField`, if it has the name of one.
    """
    if array.dtype == object and array.ndim == 1 and len(array):
        if is_named_per_box(name) and isinstance(array[0], np.ndarray) and is_numeric(array[0].dtype):
            return PerBoxField((None, *array[0].shape[1:]), array[0].dtype)
        first = next((row for row in array if not isinstance(row, tuple) or row), ())
        if isinstance(first, tuple) and is_text_list(first):
            return TEXT_LIST
    return Field(array.shape[1:], np.dtype(array.dtype.kind) if array.dtype.kind in "SU" else array.dtype)


def fields_of(rows: Rows) -> dict[str, Field]:
    """Returns the `field_of` each array."""
    return {name: field_of(array, name) for name, array in rows.items()}


def is_named_per_box(name: str) -> bool:
    """Returns whether a field's name is one of those that have a value for each box."""
    return name in (BOXES, KEYPOINTS) or name.startswith("box_")


def mirror_order(names: Sequence[str]) -> tuple[int, ...] | None:
    """Returns the index of each keypoint's partner under a horizontal flip, or None if the names are unclear.

    Partners differ only in "left" and "right", or in "l" and "r". If no names form a pair, they may mark
    sides in some other way. The result is then None, unless there is only one name or all contain "middle".
    """
    normalized = [re.sub(r"\W+", "_", name.lower()) for name in names]
    order = []
    opposites = {"left": "right", "right": "left", "l": "r", "r": "l"}
    for name in normalized:
        swaps = (
            name[: x.start()] + opposites[x[0]] + name[x.end() :]
            for x in re.finditer("|".join(opposites), name)
        )
        partner = next((other for other in swaps if other in normalized), name)
        if partner == name and re.search(r"left|right|(?<![a-z])[lr](?![a-z])", name):
            return None
        order.append(normalized.index(partner))
    has_pair = order != sorted(order)
    is_known = has_pair or len(names) == 1 or all("middle" in name for name in normalized)
    return tuple(order) if names and is_known and len(set(order)) == len(normalized) else None


def is_text_list(value: object) -> bool:
    """Returns whether one example's value is a list, a tuple or a vector that holds nothing but strings."""
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and all(isinstance(item, str) for item in value)
    return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)


def text_lists(name: str, values: Iterable[Any]) -> np.ndarray:
    """Returns the rows of a `TextListField`, given a string or a list of strings for each example.

    Raises:
        DataError: If a value is neither. The message calls the field `name`.
    """

    def as_tuple(value: Any) -> tuple[str, ...]:
        if isinstance(value, str):
            return (str(value),)
        if not is_text_list(value):
            raise DataError(
                f"{name!r} holds lists of strings, but one example has {value!r:.60}. Give each example a "
                "string or a list of strings, which may be empty."
            )
        return tuple(map(str, value))  # NumPy's strings become Python's.

    return np.fromiter(map(as_tuple, values), object)


def is_extension(dtype: np.dtype) -> bool:
    """Returns whether a dtype is one that JAX adds to NumPy, such as bfloat16. Its `kind` means nothing."""
    return dtype.type.__module__ == "ml_dtypes"


def dtype_name(dtype: np.dtype) -> str:
    """Returns text from which `np.dtype` makes this dtype again. For bfloat16, `dtype.str` would not do."""
    return dtype.name if is_extension(dtype) else dtype.str


def is_numeric(dtype: np.dtype) -> bool:
    """Returns whether a batch can hold a field of this dtype.

    Args:
        dtype: A NumPy dtype. Booleans and JAX's extra types, such as bfloat16, count as numeric.
    """
    return dtype.kind in "biuf" or bool(jax.dtypes.issubdtype(dtype, np.number))


def batch_dtype(name: str, dtype: np.dtype) -> np.dtype:
    """Returns the dtype in which devices hold a numeric field."""
    if dtype.kind in "iu" and name.endswith("label"):
        return np.dtype(np.int32)
    return jax.dtypes.canonicalize_dtype(dtype if dtype.isnative else dtype.newbyteorder("="))


def cast_for_batch(name: str, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Casts a field's values to `dtype`, and raises DataError for an integer that would wrap around."""
    cast = values.astype(dtype, copy=False)
    if values.dtype.kind in "iu" and cast is not values and not np.array_equal(cast, values):
        raise DataError(
            f"{name!r} holds {values[cast != values][0]}, which does not fit a batch's {dtype}. "
            "Renumber it, or keep it outside the source and look it up by 'id'."
        )
    return cast


def size_multiple(shape: Sequence[int], image_shape: Sequence[int]) -> int | None:
    """Returns k if a field is k times as high and k times as wide as the image, and otherwise None."""
    if len(shape) < 2 or not image_shape[0]:
        return None
    multiple = int(shape[0] // image_shape[0])
    is_whole = multiple >= 1 and tuple(shape[:2]) == (multiple * image_shape[0], multiple * image_shape[1])
    return multiple if is_whole else None


def looks_spatial(name: str, shape: Sequence[int], image_shape: Sequence[int | None]) -> bool:
    """Returns whether a numeric field seems to describe places in the image, as masks and boxes do.

    Geometric transforms reject such a field unless it has a role. This is only a guess from the name and the
    shape, so it never decides how a field is transformed.

    Args:
        name: The field's name.
        shape: The shape of one example's value.
        image_shape: The shape of one image. Its height and width are None if they differ between examples.
    """
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if _CORNER_NAME.search(words) or (math.prod(shape) > 1 and _COORDINATE_NAME.search(words)):
        return True
    if len(shape) < 2:
        return False
    if _MAP_NAME.search(words):
        return True
    height, width = image_shape[:2]
    if height is None or width is None:
        return False
    channels_last, channels_first = shape[:2], shape[1:3]
    has_same_aspect = shape[0] * width == shape[1] * height and min(channels_last) >= _MIN_MAP_SIDE
    return has_same_aspect or any(
        size_multiple(each, (height, width)) for each in (channels_last, channels_first)
    )


def holds_latents(info: Info) -> bool:
    """Returns whether a source holds cached latents, which means that it has `LATENT_MEAN` and no image.

    Args:
        info: The source's `info`.
    """
    return LATENT_MEAN in info.fields and "image" not in info.fields


def full_range(info: Info) -> Range | None:
    """Returns the values of black and white, or None for high-bit-depth images that were given no range."""
    image = info.fields.get("image")
    return info.pixel_range or (BYTES if image is None or image.dtype == np.uint8 else None)


def checked_range(pixel_range: Any) -> Range | None:
    """Returns a user's `pixel_range` as two floats, or raises ValueError."""
    if pixel_range is None:
        return None
    ends = np.asarray(pixel_range)
    if ends.shape != (2,) or ends.dtype.kind not in "iuf" or not -np.inf < ends[0] < ends[1] < np.inf:
        raise ValueError(f"pixel_range must be (low, high), such as (0, 4095), not {pixel_range!r}.")
    return float(ends[0]), float(ends[1])


def is_plus_or_minus_one(labels: Any) -> bool:
    """Returns whether the labels are -1 and 1, so that -1 may be a class instead of NO_LABEL."""
    return np.unique(labels).tolist() == [-1, 1]


def one_value_each(values: np.ndarray) -> np.ndarray | None:
    """Returns a column as one value for each example, or None. One-hot rows give their classes."""
    if values.size == len(values):
        return values.ravel()
    is_one_hot = values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all()
    return values.argmax(axis=1) if is_one_hot else None


def looks_channels_first(shape: tuple[int, ...]) -> bool:
    """Returns whether one image's shape is more likely (C, H, W) than (H, W, C)."""
    return len(shape) == 3 and any(shape[0] <= most < min(shape[1:]) for most in (4, 16))
