"""From a recipe's first argument to a source for each split."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from input_pipeline.base.folders import StrPath
from input_pipeline.base.schema import PART, Info, Role
from input_pipeline.datasets.load import is_path, load, split_names
from input_pipeline.datasets.named.catalogue import NAMES
from input_pipeline.datasets.split_words import standard_split
from input_pipeline.sources.classes import class_numbers, widest, with_shared_classes
from input_pipeline.sources.fields import is_numeric
from input_pipeline.sources.labels import as_numbers, has_classes
from input_pipeline.sources.source import Source
from input_pipeline.sources.subsets import hold_out

Data = StrPath | Source | Mapping[str, Source]

# Validation examples are never trained on.
STANDARD_SPLITS = {"train": "train[:90%]", "validation": "train[90%:]", "test": "test"}
IMAGENET_SPLITS = {"train": "train[:99%]", "validation": "train[99%:]", "test": "validation"}
THREE_WAY_SLICES = {"train": "[:80%]", "validation": "[80%:90%]", "test": "[90%:]"}
_HELD_OUT_SHARE = 0.2
_LABELS_LOOKED_AT = 2000

_log = logging.getLogger(__name__)


class SplitSources(dict[str, Source]):
    """A source for each split, "train" among them."""

    @property
    def image_shape(self) -> tuple[Any, ...]:
        """(H, W, C), where H and W are None unless every split's images have one size."""
        if "image" not in (fields := self["train"].info.fields):
            raise ValueError(f"This recipe needs the field 'image', but the source has {', '.join(fields)}.")
        shapes = {source.info.fields["image"].shape for source in self.values()}
        return fields["image"].shape if len(shapes) == 1 else (None, None, fields["image"].shape[-1])

    @property
    def are_photos(self) -> bool:
        """Whether they need a photo's crops. Thumbnails of one size are treated as arrays are."""
        return not is_small(self.image_shape) and any(source.info.encoded for source in self.values())


def split_sources(data: Data, splits: Mapping[str, str] | None = None, **load_options: Any) -> SplitSources:
    """The sources that a recipe makes of `data`, for when you need them first or have options for `load`.

    `data` is a name, a folder, one source to divide, or already a source for each split.
    """
    if isinstance(data, Source):
        sources = {split: data.select(part) for split, part in (splits or THREE_WAY_SLICES).items()}
        _doubt_order(data)
    elif isinstance(data, Mapping):
        sources = dict(data)
    elif isinstance(data, tuple | list):
        raise ValueError("Say which split each source is, in a dict: {'train': ..., 'test': ...}.")
    elif splits or data in NAMES:
        splits = splits or (IMAGENET_SPLITS if data == "imagenet2012" else STANDARD_SPLITS)
        sources = {split: load(data, part, **load_options) for split, part in splits.items()}
        if "[" in splits.get("train", "") and is_path(data):  # stores and tables keep their rows' order
            _doubt_order(sources["train"])
    else:
        sources = _own_splits(data, load_options)
    if "train" not in sources or not all(isinstance(source, Source) for source in sources.values()):
        raise ValueError(
            "A recipe needs a source for each split, 'train' among them: {'train': ..., 'test': ...}."
        )
    return SplitSources(with_shared_classes(sources, joining=False))


def _doubt_order(source: Source) -> None:
    """Warns if a sample of the labels is sorted."""
    _doubt_parts(source)
    label = source.info.fields.get("label")
    if not (label and len(label.shape) <= 1 and (has_classes(source.info) or is_numeric(label.dtype))):
        return
    most = _LABELS_LOOKED_AT // (10 if source.info.in_place else 1)
    sample = (
        np.random.RandomState(0).randint(len(source), size=most) if len(source) > most else range(len(source))
    )
    labels = source.read(np.unique(sample), ["label"])["label"]
    if _is_sorted(as_numbers(labels, source.info) if has_classes(source.info) else labels):
        _log.warning(
            "%s is sorted by class, so cutting it in order trains on some classes and tests on others. Use "
            'train, test = ip.split(source, [0.8, 0.2], stratify="label"), and give the recipe '
            '{"train": train, "test": test}.',
            source.info.name,
        )


def _doubt_parts(source: Source) -> None:
    if (bounds := PART in source.info.fields and source.bounds(PART)) and bounds[0] != bounds[1]:
        _log.warning(
            "%s has parts, and what is held out comes from its end, so from the last. Split each part, and "
            "concat one source for train and one for test.",
            source.info.name,
        )


def _is_sorted(labels: np.ndarray) -> bool:
    _, ranks, counts = np.unique(labels, axis=0, return_inverse=True, return_counts=True)
    steps = np.diff(ranks.ravel())
    changes, by_chance = np.count_nonzero(steps), len(steps) * (1 - ((counts / len(labels)) ** 2).sum())
    goes_one_way = (steps >= 0).all() or (steps <= 0).all()
    each_class_is_one_run = changes == len(counts) - 1 and 2 * changes < len(steps)
    return bool(changes and (goes_one_way or each_class_is_one_run or changes < by_chance / 10))


def _own_splits(folder: StrPath, load_options: Mapping[str, Any]) -> dict[str, Source]:
    """A folder's or a TFDS data set's. "test" falls back to "validation", then to a part of train."""
    train = load(folder, "train", **load_options)
    sources = {"train": train}
    own = split_names(folder, **load_options)
    names = {standard_split(name): name for name in own} | {name: name for name in own}
    for split in (split for split in ("validation", "test") if split in names):
        source = load(folder, names[split], **load_options)
        if _is_labelled(source) or not _is_labelled(train):
            sources[split] = source
        else:
            _log.warning("The %s split has no labels, so it cannot be scored.", split)
    if sources.keys() == {"train", "test"} and not is_path(folder):  # as the data sets that we know
        sources = {
            "train": train.select("[:90%]"),
            "validation": train.select("[90%:]"),
            "test": sources["test"],
        }
    if "test" not in sources and "validation" in sources:
        sources["test"] = sources["validation"]
    elif "test" not in sources:
        _doubt_parts(train)
        sources["train"], sources["test"] = hold_out(train, _HELD_OUT_SHARE)
        _log.info("%s has no test split, so %d of its images are held out.", folder, len(sources["test"]))
    return sources


def _is_labelled(source: Source) -> bool:
    """TFDS gives a split whose labels are secret -1 throughout."""
    if Role.LABEL_MAP in source.info.roles.values():
        return True
    if "label" not in source.info.fields:
        return False
    return min(source.bounds("label") or [-1]) >= 0 or bool((source.column("label") != -1).any())


def is_small(shape: tuple[Any, ...]) -> bool:
    """Big Transfer's line between thumbnails and photos."""
    return shape[0] is not None and shape[0] * shape[1] < 96 * 96


def class_info(sources: Mapping[str, Source]) -> Info:
    """The train split's info with every split's classes, counted from the labels where it does not say."""
    info = sources["train"].info
    if "label" not in info.fields:
        raise ValueError(
            f"This recipe needs labels, but {info.name} has none. Put each class's photos in a folder, "
            "or name a list's or table's column with label=."
        )
    labelled = [source for source in sources.values() if "label" in source.info.fields]
    if info.num_classes == 2 and not info.in_place and has_classes(info):
        _doubt_minus_one(sources["train"])
    if info.num_classes is not None:
        return widest([info, *(source.info for source in labelled)])
    if not (has_classes(info) or is_numeric(info.fields["label"].dtype)):
        raise ValueError(f"This recipe needs labels that are numbers or words, not {info.fields['label']}.")
    labels = [class_numbers(each) if has_classes(each.info) else each.column("label") for each in labelled]
    if labels[0].ndim == 2:
        return dataclasses.replace(info, num_classes=labels[0].shape[1])
    if not all(np.array_equal(each, np.floor(each)) and np.isfinite(each).all() for each in labels):
        return info  # values to regress, which have no classes
    return dataclasses.replace(info, num_classes=max(int(each.max()) for each in labels) + 1)


def _doubt_minus_one(source: Source) -> None:
    if np.unique(class_numbers(source)).tolist() == [-1, 1]:
        _log.warning(
            "The labels are -1 and 1, but -1 means no label. For two classes, use (labels + 1) // 2."
        )
