"""The class that one of ImageNet's photos has, by its name."""

import functools
import importlib.util
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from input_pipeline.base.errors import DataError

_TRAIN = re.compile(r"(n\d{8})_.*")
_VALIDATION = re.compile(r"(ILSVRC2012_val_(\d{8}))(?:_n\d{8})?(\..*)")
_FROM_THE_HUB = re.compile(r"(?:ILSVRC2012_val|n\d{8})_\d+_(n\d{8})\..*")  # Hugging Face appends the class


def wnid_of(name: str, split: str) -> str | None:
    if split == "train":
        return match[1] if (match := _TRAIN.fullmatch(name)) else None
    if not (match := _VALIDATION.fullmatch(name)):
        return None
    return appended_wnid(name) or _answers().get(match[2])


def appended_wnid(name: str) -> str | None:
    return match[1] if (match := _FROM_THE_HUB.fullmatch(name)) else None


def classes_of(names: Iterable[str], known: Collection[str | None]) -> list[str | None]:
    """Returns the classes of photos that lie in no class folder, if their names tell. `known` are train's."""
    names = iter(names)
    first = next(names)
    if appended_wnid(first):
        wnids = list(map(appended_wnid, [first, *names]))
        return wnids if all(wnids) else []
    if not is_of(first, "validation") or not any(known):
        return []
    wnids = [wnid_of(name, "validation") for name in (first, *names)]
    return wnids if all(wnids) and not set(wnids).isdisjoint(known) else []


def is_of(name: str, split: str) -> bool:
    return bool((_TRAIN if split == "train" else _VALIDATION).fullmatch(name))


def official_name(name: str) -> str:
    return _VALIDATION.sub(r"\1\3", name)


def wnids() -> list[str]:
    return _shipped_with_tfds("labels.txt")


@functools.cache
def _answers() -> dict[str, str]:
    return {f"{line:08}": wnid for line, wnid in enumerate(_shipped_with_tfds("validation_labels.txt"), 1)}


def _shipped_with_tfds(name: str) -> list[str]:
    """Reads one of TFDS's text files without importing it."""
    package = importlib.util.find_spec("tensorflow_datasets")
    if package is None or package.origin is None:
        raise DataError("ImageNet's labels come with TFDS: pip install tensorflow-datasets")
    return (Path(package.origin).parent / "datasets/imagenet2012" / name).read_text().split()
