"""The words for what data holds, which every layer shares."""

import dataclasses
import difflib
import enum
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# The library's exceptions, and the checks that word its common argument errors.


class DataError(Exception):
    """A fault in the data: missing, damaged, or not what it claims to be."""


class AmbiguityError(DataError):
    """The data could mean several things, and an argument would settle which.

    Args:
        cause: What was found, as full sentences.
        fixes: For each reading, a condition such as "If gt/ holds masks", and the arguments that select it.
    """

    def __init__(self, cause: str, *fixes: tuple[str, Mapping[str, Any]]) -> None:
        super().__init__(cause, *fixes)
        self.cause, self.fixes = cause, fixes
        self.call: tuple[Any, ...] = ()  # the positional arguments of the `load` that was refused, if any

    def written(self, write: Callable[[Mapping[str, Any]], str]) -> str:
        """Returns the message, with each fix's arguments as `write` gives them."""
        return self.cause + "".join(f"\n{when}: {write(arguments)}" for when, arguments in self.fixes)

    def __str__(self) -> str:
        start = "".join(f"{argument!r}, " for argument in self.call)
        return self.written(
            lambda given: f"ip.load({start}{_keywords(given)})" if start else _keywords(given)
        )


def _keywords(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())


def unknown_name(kind: str, name: object, choices: Iterable[str]) -> ValueError:
    """Builds the error for a mistyped name, offering the nearest match."""
    choices = list(choices)
    near = difflib.get_close_matches(str(name).lower(), choices, n=1)
    guess = f" Did you mean {near[0]!r}?" if near else ""
    return ValueError(f"Unknown {kind} {name!r}.{guess} Choose from: {', '.join(choices)}.")


def whole_number(name: str, value: object, *, least: int = 0, below: int | None = None) -> int:
    """Returns `value` as an int, or says which range it must lie in."""
    if getattr(value, "shape", None) == ():  # such as a step counter kept in a jax.Array
        value = value.item()  # type: ignore[attr-defined]
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if least <= number and (below is None or number < below):
            return number
    bound = f"of at least {least}" if below is None else f"from {least} to {below - 1}"
    raise ValueError(f"{name} must be a whole number {bound}, not {value!r}.")


# The words for what data holds, which every layer shares.


Rows = dict[str, np.ndarray]
Range = tuple[float, float]

BYTES: Range = (0, 255)
NO_LABEL = -1
PART = "part"  # the field that `concat` adds
UNLABELLED = 255  # in a label map, and its padding


class Field(NamedTuple):
    """The shape and type of one example's value."""

    shape: tuple[Any, ...]  # None for the height and width of photos that differ in size
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Role(enum.Enum):
    """How a field follows the geometric transforms. One that has no role stays as it is."""

    IMAGE = "image"  # it moves, and resizing blends its pixels
    LABEL_MAP = "label_map"  # each new pixel is one old one, or UNLABELLED


class Picked(NamedTuple):
    """Stands for `array[rows]`."""

    array: np.ndarray
    rows: np.ndarray


ANY_PHOTO = Field((None, None, 3), np.dtype(np.uint8))


@dataclasses.dataclass(frozen=True)
class Info:
    """What a source holds.

    Attributes:
        name: The data set's name, for logs and results.
        fields: Each field's shape and dtype.
        num_classes: How many values "label" can take, or None where that is not known.
        label_names: The class names of each label field that has them.
        origin: Where the data came from.
        generated: Whether we made the data, instead of reading a publisher's.
        encoded: Whether the images are photos, which are decoded and cropped one by one when read.
        in_place: Whether the examples are read from a user's object, with nothing known ahead.
        skipped: The files left out and why, by their position in the whole split.
        store: The folder that the examples are read from, if any.
        roles: The fields that geometric transforms move, and how.
        pixel_range: The values of black and white, where they were given.
        label_column: The column that "label" was read from, where that is one column of a table.
        group: The field whose values a held-out split never divides. "" says that there is none.
        duplicates: How many images a recipe left out of this held-out split, as its train split has them too.
    """

    name: str
    fields: Mapping[str, Field]
    num_classes: int | None = None
    label_names: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    origin: str = ""
    generated: bool = False
    encoded: bool = False
    in_place: bool = False
    skipped: Mapping[int, str] = dataclasses.field(default_factory=dict)
    store: Path | None = None
    roles: Mapping[str, Role] = dataclasses.field(default_factory=lambda: {"image": Role.IMAGE})
    pixel_range: Range | None = None
    label_column: str | None = None
    group: str | None = None
    duplicates: int = 0

    @property
    def class_names(self) -> list[str] | None:
        """The names of "label"'s classes, or their numbers where they have none."""
        if "label" in self.label_names:
            return list(self.label_names["label"])
        return None if self.num_classes is None else [str(n) for n in range(self.num_classes)]


def full_range(info: Info) -> Range | None:
    """From black to white. It is None for images deeper than uint8 that were given no range."""
    image = info.fields.get("image")
    return info.pixel_range or (BYTES if image is None or image.dtype == np.uint8 else None)


def checked_range(pixel_range: Any) -> Range | None:
    if pixel_range is None:
        return None
    ends = np.asarray(pixel_range)
    if ends.shape != (2,) or ends.dtype.kind not in "iuf" or not -np.inf < ends[0] < ends[1] < np.inf:
        raise ValueError(f"pixel_range must be (low, high), such as (0, 4095), not {pixel_range!r}.")
    return float(ends[0]), float(ends[1])


def is_plus_or_minus_one(labels: Any) -> bool:
    """Whether the labels are -1 and 1, so that -1 may be a class, and not NO_LABEL."""
    return np.unique(labels).tolist() == [-1, 1]


def one_value_each(values: np.ndarray) -> np.ndarray | None:
    """Returns a column as one value an example, if it can. Rows with exactly one 1 give their classes."""
    if values.size == len(values):
        return values.ravel()
    is_one_hot = values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all()
    return values.argmax(axis=1) if is_one_hot else None


def looks_channels_first(shape: tuple[int, ...]) -> bool:
    """Whether one image's shape is likelier (C, H, W) than (H, W, C)."""
    return len(shape) == 3 and any(shape[0] <= most < min(shape[1:]) for most in (4, 16))


def field_of(array: np.ndarray) -> Field:
    """Text of any length counts as one type."""
    return Field(array.shape[1:], np.dtype(array.dtype.kind) if array.dtype.kind in "SU" else array.dtype)


def fields_of(rows: Rows) -> dict[str, Field]:
    return {name: field_of(array) for name, array in rows.items()}
