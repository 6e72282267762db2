"""Semantic segmentation: a class for each pixel."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Sharding

from input_pipeline.images.masks import check_class_numbers
from input_pipeline.images.photo import PHOTO, runs_of, unstacked
from input_pipeline.io.files import StrPath
from input_pipeline.io.resources import ranges
from input_pipeline.orders.order import Order
from input_pipeline.recipes.base import Recipe, with_normalization
from input_pipeline.recipes.splits import Data, split_sources
from input_pipeline.schema import UNLABELLED, DataError, Info, LabelMapField, whole_number
from input_pipeline.sources.roles import SEGMENTATION, Roles
from input_pipeline.sources.source import Source
from input_pipeline.transforms.base import Transform, chain
from input_pipeline.transforms.geometry import center_crop, random_crop, random_flip, random_scale, resize

_MAPS_PER_READ = 64
_MAX_CLASSES = 2**16


class SegmentationRecipe(Recipe):
    """The recipe that `segmentation` returns.

    Attributes:
        field: The name of the label map.
        pixel_counts: How many pixels each class has in the train split.
    """

    field: str
    pixel_counts: np.ndarray


def segmentation(
    name: Data,
    *,
    crop_size: int = 512,
    scale: tuple[float, float] = (0.5, 2.0),
    short_side: int | None = None,
    augment: Transform | None = None,
    antialias: bool | None = None,
    batch_size: int = 16,
    seed: int = 0,
    data_dir: StrPath | None = None,
    roles: Roles | None = None,
    sharding: Sharding | None = None,
    order: Order | None = None,
    splits: Mapping[str, str] | None = None,
) -> SegmentationRecipe:
    """Makes a pipeline for semantic segmentation.

    Training resizes by a random factor, flips, pads if necessary, and crops. Evaluation has whole images,
    padded with unlabelled pixels to the largest height and width, so it counts every pixel once. As in any
    evaluation pass, `"mask"` marks the real examples. Making the recipe reads every label map once.

    Args:
        name: The data, in any form that `split_sources` takes: a name, a path, one source, or a dict with a
            source for each split. It must have a label map, as a folder with `images/` and `masks/` does.
        crop_size: The side of a training crop. If the median short side of the training images is smaller,
            that is used instead.
        scale: The range of the factor by which training resizes.
        short_side: If the median short side of the training images is longer than this, all images are first
            resized to this short side, in evaluation too.
        augment: A transform to apply after the crop in training, such as `color_jitter(brightness=0.4)`.
        antialias: Whether the resize in training antialiases when it shrinks. When `short_side` takes effect,
            both training and evaluation always do.
        batch_size: The number of examples in a batch, over all devices.
        seed: The seed of the training order and of the random draws in training.
        data_dir: Where to look for a named data set, as in `load`.
        roles: The roles of the fields, as in `load`.
        sharding: How batches are placed on the devices, as in `Loader`.
        order: The order of the training examples, as in `Loader`.
        splits: Replaces the default splits, as in `split_sources`.

    Returns:
        A `Recipe` whose batches have `"image"`, as float32 from -1 to 1, and the label map, in which 255
        means unlabelled. Its `info.num_classes` is the number of class names, or without names, one more than
        the highest label.

        Its attribute `field` is the name of the label map: `"segmentation"`, or else the name of the source's
        only label map. Its attribute `pixel_counts` has the number of pixels of each class in the train
        split.

    Raises:
        ValueError: If the data has no label map, or has several and none is called `"segmentation"`. Also if
            the label map has several channels, or a label above 65,535.
        DataError: If the label maps hold only one class, or a class that has no name.
    """
    sources = split_sources(name, splits, data_dir=data_dir, roles=roles, box_format="")
    info = sources["train"].info
    field = _label_map_field(info)
    surveys = {split: _survey(source, field) for split, source in sources.items()}
    sizes = np.concatenate([survey.sizes for survey in surveys.values()])
    median_side = int(np.median(surveys["train"].sizes.min(axis=1)))
    if short_side is not None and whole_number("short_side", short_side, least=1) >= median_side:
        short_side = None

    eval_steps: list[Transform] = []
    if short_side:
        eval_steps.append(resize(short_side=short_side, antialias=True))
        sizes = sizes * short_side // sizes.min(axis=1, keepdims=True)
    if np.ptp(sizes, axis=0).any():
        eval_steps.append(center_crop(tuple(sizes.max(axis=0).tolist()), pad_if_needed=True))
    crop_size = min(whole_number("crop_size", crop_size, least=1), short_side or median_side)
    geometry = chain(
        random_scale(*scale, short_side=short_side, antialias=True if short_side else antialias),
        random_flip(),
        random_crop(crop_size, pad_if_needed=True),
    )
    train_transform, scaling = with_normalization(chain(geometry, augment or chain()))

    names = info.label_names.get(field)
    if not names and "label" not in info.fields:
        names = info.class_names
    all_counts = np.sum([survey.pixel_counts for survey in surveys.values()], axis=0)
    num_classes = _count_classes(all_counts, len(names or ()), info.name)
    recipe = SegmentationRecipe(
        sources,
        info=dataclasses.replace(
            info, num_classes=num_classes, label_names={"label": names} if names else {}
        ),
        train_transform=train_transform,
        eval_transform=chain(*eval_steps, scaling),
        batch_size=batch_size,
        seed=seed,
        sharding=sharding,
        order=order,
    )
    train_counts = surveys["train"].pixel_counts
    train_counts[UNLABELLED] = 0
    recipe.field = field
    recipe.pixel_counts = train_counts[:num_classes]
    return recipe


def _label_map_field(info: Info) -> str:
    maps = [name for name, kind in info.kinds.items() if kind is LabelMapField]
    if SEGMENTATION in maps:
        return SEGMENTATION
    if len(maps) != 1:
        raise ValueError(
            f"This recipe needs label maps in one field, but {info.name} has {', '.join(maps) or 'none'}. "
            "Load a folder that holds folders named images and masks, the latter of PNGs; or name the "
            "masks' column: roles={'COLUMN': 'label_map'}, or in a config, mask=COLUMN."
        )
    return maps[0]


class _Survey(NamedTuple):
    sizes: np.ndarray  # Each label map's height and width.
    pixel_counts: np.ndarray  # How many pixels hold each label.


def _survey(source: Source, field: str) -> _Survey:
    """Reads every label map of a source once."""
    sizes: list[Any] = []
    counts = np.zeros(_MAX_CLASSES, np.int64)
    for ids in ranges(len(source), source.rows_at_once(_MAPS_PER_READ)):
        maps = source.read(np.asarray(ids), [field])[field]
        if maps.dtype == PHOTO:
            run_lengths, labels = np.concatenate([runs_of(each) for each in unstacked(maps)]).T
            sizes += zip(maps["height"], maps["width"], strict=True)
        elif maps.shape[3:] in ((), (1,)) and maps.max() < _MAX_CLASSES:
            run_lengths, labels = None, maps[maps >= 0]
            sizes += [maps.shape[1:3]] * len(maps)
        else:
            raise ValueError(
                f"This recipe takes one label for each pixel, below {_MAX_CLASSES:,}. Convert {field!r} to "
                "one channel of class numbers."
            )
        counts += np.bincount(labels, run_lengths, _MAX_CLASSES).astype(np.int64)
    return _Survey(np.array(sizes, np.int64), counts)


def _count_classes(pixel_counts: np.ndarray, num_names: int, dataset: str) -> int:
    """Returns the number of class names, or without names one more than the highest label."""
    highest = int(np.setdiff1d(np.flatnonzero(pixel_counts), [UNLABELLED]).max(initial=0))
    if num_names:
        if highest >= num_names:
            raise DataError(
                f"{dataset}'s masks hold {highest}, but class_names has {num_names}. Name every class."
            )
        return num_names
    check_class_numbers(pixel_counts)
    if highest < 1:
        raise DataError(
            f"{dataset}'s masks hold one class at most, as 255 means unlabelled. Number the classes "
            "from 0: for black and white, save mask // 255."
        )
    return highest + 1
