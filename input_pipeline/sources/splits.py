"""TFDS's split strings, without TFDS."""

import re
from collections.abc import Callable, Sequence

from input_pipeline.base.errors import unknown_name

_PART = re.compile(r"([\w-]+)\s*(\[.*\])?", re.ASCII)
_BOUND = r"\s*(-?\d{1,18}(?:_\d{3})*|-?(?:\d{1,3}(?:\.\d{0,18})?|\.\d{1,18})%)?\s*"
_SLICE = re.compile(rf"\[{_BOUND}:{_BOUND}\]", re.ASCII)


def parse_split(
    split: str, names: Sequence[str], *, standard: Callable[[str], str] = str
) -> list[tuple[str, str]]:
    """Cuts "train[:90%]+test" into [("train", "[:90%]"), ("test", "[:]")]; `standard` respells names."""
    parts = []
    for part in str(split).split("+"):
        match = _PART.fullmatch(part.strip())
        if not match:
            raise ValueError(
                f"Cannot read the split {split!r}. Write it like 'train', 'train[:90%]', "
                "'train[100:200]' or 'train+test'."
            )
        name, selection = match[1] if match[1] in names else standard(match[1]), match[2] or "[:]"
        _bounds(selection)  # a typing mistake should not have to wait for a download
        if name == "all" and not match[2]:
            parts += [(each, selection) for each in names]
        elif name in names:
            parts.append((name, selection))
        else:
            raise unknown_name("split", name, names)
    return parts


def is_split_string(text: object) -> bool:
    """Whether it is written as "train[:90%]+test" is, and not as a path or a pattern."""
    return isinstance(text, str) and all(_PART.fullmatch(part.strip()) for part in text.split("+"))


def parse_slice(selection: str, size: int) -> range:
    """The indices that a slice such as "[-10%:]" picks out of `size` examples."""
    start, stop = _bounds(selection)
    indices = range(_index(start, size, default=0), _index(stop, size, default=size))
    if not (0 <= indices.start <= size and 0 <= indices.stop <= size):
        raise ValueError(f"The slice {selection} reaches outside the {size:,} examples. Narrow it.")
    if not indices:
        raise ValueError(f"The slice {selection} of {size:,} examples is empty. Widen it.")
    return indices


def _bounds(selection: str) -> tuple[str | None, str | None]:
    match = _SLICE.fullmatch(selection.strip())
    if not match:
        raise ValueError(
            f"Cannot read the slice {selection!r}. Write it like '[:90%]', '[-10%:]' or '[100:200]'."
        )
    if len({bound.endswith("%") for bound in match.groups() if bound and bound != "0"}) > 1:
        raise ValueError(f"The slice {selection} mixes a percentage with a count. Use one for both ends.")
    return match[1], match[2]


def _index(bound: str | None, size: int, default: int) -> int:
    if bound is None:
        return default
    index = round(float(bound[:-1]) * size / 100) if bound.endswith("%") else int(bound)
    # The sign is read before rounding, or "[-1%:]" of 40 examples would be all of them.
    return size + index if float(bound.rstrip("%")) < 0 else index
