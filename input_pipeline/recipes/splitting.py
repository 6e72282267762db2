"""From a recipe's first argument to a source for each split."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from input_pipeline.base.folders import StrPath
from input_pipeline.base.schema import Info
from input_pipeline.datasets.folder_tree import standard_split
from input_pipeline.datasets.load import is_path, load, split_names
from input_pipeline.datasets.named.catalogue import NAMES
from input_pipeline.sources.classes import class_numbers, widest, with_shared_classes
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
        return not is_small(self.image_shape) and self["train"].info.encoded


def split_sources(data: Data, splits: Mapping[str, str] | None = None, **load_options: Any) -> SplitSources:
    """The sources that a recipe makes of `data`, for when you need them first or have options for `load`.

    `data` is a name, a folder, one source to divide, or already a source for each split.
    """
    if isinstance(data, Source):
        sources = {split: data.select(part) for split, part in (splits or THREE_WAY_SLICES).items()}
        _doubt_order(data)
    elif isinstance(data, Mapping):
        sources = dict(data)
    elif splits or data in NAMES:
        splits = splits or (IMAGENET_SPLITS if data == "imagenet2012" else STANDARD_SPLITS)
        sources = {split: load(data, part, **load_options) for split, part in splits.items()}
        if "[" in splits.get("train", "") and is_path(data):  # a saved store keeps its source's order
            _doubt_order(sources["train"])
    else:
        sources = _own_splits(data, load_options)
    if "train" not in sources or not all(isinstance(source, Source) for source in sources.values()):
        raise ValueError(
            "A recipe needs a source for each split, 'train' among them: {'train': ..., 'test': ...}."
        )
    return SplitSources(with_shared_classes(sources, joining=False))


def _doubt_order(source: Source) -> None:
    """Warns if neighbours are of one class far more often than chance has it. It looks at a sample."""
    if not has_classes(source.info):
        return
    most = _LABELS_LOOKED_AT // (10 if source.info.in_place else 1)
    ids = (
        np.arange(len(source))
        if len(source) <= most
        else np.random.RandomState(0).randint(len(source), size=most)
    )
    labels = as_numbers(source.read(np.unique(ids), ["label"])["label"], source.info).astype(np.int64)
    shares, steps = np.unique(labels, return_counts=True)[1] / len(labels), np.diff(labels)
    changes, by_chance = np.count_nonzero(steps), len(steps) * (1 - (shares**2).sum())
    in_order = changes and (
        (steps >= 0).all() or (steps <= 0).all() or changes == len(shares) - 1 < len(steps) / 2
    )
    if in_order or changes < by_chance / 10:
        _log.warning(
            "%s is sorted by class, so cutting it in order trains on some classes and tests on others. Use "
            'train, test = ip.split(source, [0.8, 0.2], stratify="label"), and give the recipe '
            '{"train": train, "test": test}.',
            source.info.name,
        )


def _own_splits(folder: StrPath, load_options: Mapping[str, Any]) -> dict[str, Source]:
    """A folder's or a TFDS data set's. "test" falls back to "validation", then to a part of train."""
    train = load(folder, "train", **load_options)
    sources = {"train": train}
    names = {standard_split(name): name for name in split_names(folder, load_options.get("data_dir"))}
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
        sources["train"], sources["test"] = hold_out(train, _HELD_OUT_SHARE)
        _log.info("%s has no test split, so %d of its images are held out.", folder, len(sources["test"]))
    return sources


def _is_labelled(source: Source) -> bool:
    """TFDS gives a split whose labels are secret -1 throughout."""
    return "label" in source.info.fields and bool((source.column("label") != -1).any())


def is_small(shape: tuple[Any, ...]) -> bool:
    """Big Transfer's line between thumbnails and photos."""
    return shape[0] is not None and shape[0] * shape[1] < 96 * 96


def class_info(sources: Mapping[str, Source]) -> Info:
    """The train split's info with every split's classes, counted from the labels where it does not say."""
    info = sources["train"].info
    if "label" not in info.fields:
        raise ValueError(
            f"This recipe needs labels, but {info.name} has none. Put each class's photos in a folder."
        )
    labelled = [sources["train"], *(each for each in sources.values() if "label" in each.info.fields)]
    if info.num_classes is not None:
        return widest([each.info for each in labelled])
    if has_classes(info):
        return dataclasses.replace(
            info, num_classes=1 + max(int(class_numbers(x).max()) for x in labelled[1:])
        )
    if info.fields["label"].dtype.kind not in "iubf":
        raise ValueError(f"This recipe needs labels that are numbers or words, not {info.fields['label']}.")
    labels = [source.column("label") for source in labelled[1:]]
    count = labels[0].shape[1] if labels[0].ndim == 2 else max(int(each.max()) for each in labels) + 1
    return dataclasses.replace(info, num_classes=count)
